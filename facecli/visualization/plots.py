"""Curves: ROC, precision and recall, cumulative error, and training logs."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from facecli.core.errors import FacecliError
from facecli.core.records import Array
from facecli.evaluation.roc import Roc
from facecli.io.atomic import atomic_path
from facecli.io.tables import Table

LOG_DESCRIPTION = "a training log (the train commands write NAME.log.csv)"


def plot_roc(path: Path, roc: Roc) -> None:
    with create_figure(path) as (axes,):
        axes.plot(roc.false_positive_rate, roc.recall)
        axes.set_xscale("symlog", linthresh=10 ** -math.ceil(math.log10(max(roc.negative_count, 10))), linscale=0.3)
        axes.set(
            xlabel="false-accept rate", ylabel="true-accept rate", title=f"AUC {roc.compute_auc():.4f}", xlim=(0, 1)
        )


def plot_detections(path: Path, roc: Roc) -> None:
    with create_figure(path, 2) as (left, right):
        left.plot(roc.false_positives, roc.recall)
        left.set(xlabel="false positives", ylabel="recall", title="discrete ROC", ylim=(0, 1))
        right.plot(roc.recall, roc.precision)
        right.set(xlabel="recall", ylabel="precision", title=f"AP {roc.compute_average_precision():.4f}", xlim=(0, 1))


def plot_errors(path: Path, errors: Array, max_error: float, normalization: str) -> None:
    """Plot the cumulative distribution of `errors`, shape (N,), up to `max_error`. NaN errors are skipped."""
    sorted_errors = np.sort(errors[~np.isnan(errors)])
    thresholds = np.linspace(0, max_error, 500)
    with create_figure(path) as (axes,):
        axes.plot(thresholds, np.searchsorted(sorted_errors, thresholds, "right") / max(len(sorted_errors), 1))
        axes.set(xlabel=f"mean error / {normalization}", ylabel="fraction of faces", xlim=(0, max_error), ylim=(0, 1))


def plot_logs(path: Path, log_paths: Sequence[Path], terms: Sequence[str], epochs: range, *, log_scale: bool) -> None:
    """Plot one panel per loss term in `terms`. Each log has a solid training curve and a dashed validation curve."""
    tables = [Table(log_path, LOG_DESCRIPTION, ["epoch"]) for log_path in log_paths]
    available_terms = list(dict.fromkeys(column for table in tables for column in table.columns if column != "epoch"))
    if unknown_terms := [term for term in terms if term not in available_terms]:
        raise FacecliError(f"{log_paths[0]}: no term {unknown_terms[0]!r}; there are {', '.join(available_terms)}")
    selected_rows = [[row for row in table if row.get_integer("epoch") in epochs] for table in tables]
    if not any(selected_rows):
        raise FacecliError(f"{log_paths[0]}: no epoch in that range")
    with create_figure(path, len(terms)) as panels:
        for axes, term in zip(panels, terms, strict=True):
            for color_index, (table, rows) in enumerate(zip(tables, selected_rows, strict=True)):
                for column in filter(table.columns.__contains__, (term, f"val_{term}")):
                    axes.plot(
                        [row.get_integer("epoch") for row in rows],
                        [row.get_float(column, math.nan) for row in rows],
                        f"C{color_index}{'--' if column.startswith('val_') else '-'}{'.' if len(rows) < 30 else ''}",
                        label=f"{column}: {table.path}".replace("$", r"\$"),
                    )
            axes.set(xlabel="epoch", yscale="log" if log_scale else "linear")
            axes.legend(fontsize="small")


@contextmanager
def create_figure(path: Path, panel_count: int = 1) -> Iterator[list[Any]]:
    """Provide the axes of a figure with `panel_count` panels, and then save the figure to `path`."""
    from matplotlib.figure import Figure

    figure = Figure((5.5 * panel_count, 4.2), layout="constrained")
    all_axes = list(figure.subplots(1, panel_count, squeeze=False)[0])
    for axes in all_axes:
        axes.grid(alpha=0.3)
    yield all_axes
    with atomic_path(path) as temporary_path:
        figure.savefig(temporary_path, dpi=120)
