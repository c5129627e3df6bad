"""Detection error trade-off (DET) curves: FNMR against FMR, on logarithmic axes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from facecli.evaluation.confidence_intervals import CONFIDENCE_LEVEL
from facecli.evaluation.score_evaluation import SubsetEvaluation, TableEvaluation
from facecli.visualization.plots import create_figure

MAX_LABEL_LENGTH = 48
LINE_STYLES = ("-", "--", ":", "-.")
AXIS_MARGIN = 1.3  # a factor, so that the axes do not cover a curve at a rate of zero
LEGEND_ROW_INCHES = 0.18
COLOR_COUNT = 10  # in Matplotlib's default cycle


def plot_det(path: Path, evaluations: Sequence[TableEvaluation]) -> None:
    """Plot all tables in the first panel, and the groups of each table that has any in a further panel."""
    grouped_tables = [table for table in evaluations if any(group.has_curve for group in table.groups.values())]
    group_names = sorted({name for table in grouped_tables for name in table.groups})
    # A rate of zero is drawn at half of the lowest rate that any table can measure.
    min_fmr = 0.5 / max(1, *(table.overall.roc.negative_count for table in evaluations))
    min_fnmr = 0.5 / max(1, *(table.overall.roc.positive_count for table in evaluations))
    with create_figure(path, 1 + len(grouped_tables)) as panels:
        figure = panels[0].figure
        figure.set_figheight(figure.get_figheight() + LEGEND_ROW_INCHES * (2 + max(len(evaluations), len(group_names))))
        subsets = {_format_table_label(table): table.overall for table in evaluations}
        _draw_panel(panels[0], subsets, list(subsets), min_fmr, min_fnmr)
        has_marker = any("fmr" in table.overall.rates for table in evaluations)
        marker_legend = f"\n● threshold in use, with {CONFIDENCE_LEVEL:.0%} intervals" if has_marker else ""
        panels[0].set_title(f"Detection error trade-off{marker_legend}", fontsize="medium")
        for axes, table in zip(panels[1:], grouped_tables, strict=True):
            _draw_panel(axes, table.groups, group_names, min_fmr, min_fnmr)
            axes.set_title(f"Groups of {_shorten_label(table.name)}", fontsize="medium", parse_math=False)


def _draw_panel(
    axes: Any, subsets: Mapping[str, SubsetEvaluation], style_order: list[str], min_fmr: float, min_fnmr: float
) -> None:
    """Draw a curve for each of `subsets`. The index of its label in `style_order` selects its color and line style."""
    axes.set(xscale="log", yscale="log", xlim=(min_fmr / AXIS_MARGIN, 1), ylim=(min_fnmr / AXIS_MARGIN, 1))
    axes.set(xlabel="false match rate (FMR)", ylabel="false non-match rate (FNMR)")
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter(lambda rate, _: f"{np.format_float_positional(100 * rate, 6, trim='-')}%")
        axis.set_minor_formatter("")
    lines = {}
    for label, subset in subsets.items():
        if not subset.has_curve:
            continue
        style_index, color_index = divmod(style_order.index(label), COLOR_COUNT)
        color = f"C{color_index}"
        (lines[label],) = axes.plot(
            np.maximum(subset.roc.false_positive_rate, min_fmr),
            np.maximum(1 - subset.roc.recall, min_fnmr),
            color=color,
            linestyle=LINE_STYLES[style_index % len(LINE_STYLES)],
        )
        if "fmr" in subset.rates:
            fmr, fnmr = subset.rates["fmr"], subset.rates["fnmr"]
            x = max(fmr.rate, min_fmr)
            y = max(fnmr.rate, min_fnmr)
            axes.plot([max(fmr.low, min_fmr), fmr.high], [y, y], color=color, linewidth=3, alpha=0.35)
            axes.plot([x, x], [max(fnmr.low, min_fnmr), fnmr.high], color=color, linewidth=3, alpha=0.35)
            axes.plot(x, y, "o", color=color, markeredgecolor="black", clip_on=False, zorder=3)
    legend = axes.legend(
        lines.values(), map(_shorten_label, lines), fontsize="small", loc="upper center", bbox_to_anchor=(0.5, -0.15)
    )
    for text in legend.get_texts():
        text.set_parse_math(False)


def _format_table_label(table: TableEvaluation) -> str:
    return table.name if table.threshold is None else f"{table.name}, threshold {table.threshold:.4g}"


def _shorten_label(label: str) -> str:
    return label if len(label) <= MAX_LABEL_LENGTH else f"…{label[1 - MAX_LABEL_LENGTH :]}"
