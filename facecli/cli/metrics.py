"""Metrics reporting: `--metrics` saves them as JSON, and `--require` sets the exit status for CI jobs."""

import json
import math
import operator
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import click

from facecli.cli.base import print_status
from facecli.io.atomic import write_bytes_atomically

COMPARISONS = {">=": operator.ge, "<=": operator.le, "==": operator.eq, ">": operator.gt, "<": operator.lt}
REQUIREMENT_FAILED_EXIT_CODE = 3

type Condition = tuple[str, str, float]  # metric name, key of COMPARISONS, bound


class Requirement(click.ParamType):
    """A condition such as 'accuracy>=0.99', on a metric that matches one of the globs in `name_patterns`."""

    name = "condition"

    def __init__(self, name_patterns: list[str]) -> None:
        self._name_patterns = name_patterns

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Condition:
        match = re.fullmatch(rf"\s*(\S.*?)\s*({'|'.join(COMPARISONS)})\s*(-?\d*\.?\d+(?:e-?\d+)?)\s*", value)
        if not match:
            self.fail(f"{value!r} is not of the form 'name>=0.99'; quote it to prevent shell redirection", param, ctx)
        if not any(fnmatchcase(match[1], pattern) for pattern in self._name_patterns):
            self.fail(f"unknown metric {match[1]!r}; choose from {', '.join(self._name_patterns)}", param, ctx)
        return match[1], match[2], float(match[3])


@dataclass(frozen=True)
class MetricsReporter:
    """The values of `--metrics` and `--require`."""

    metrics: Path | None
    require: tuple[Condition, ...]

    def report(self, metrics: dict[str, Any], summary: str, *summary_keys: str, scope: str = "") -> None:
        """Save `metrics`, print `summary` with the metrics in `summary_keys`, and exit with 3 if a condition fails.

        With a `scope`, a condition whose name does not start with it applies to every entry of `metrics[scope]`.
        """
        metrics = _to_json_value(metrics)
        if self.metrics:
            write_bytes_atomically(self.metrics, json.dumps(metrics, indent=2).encode() + b"\n")
        formatted_metrics = ", ".join(
            f"{name} {format_metric(metrics[name])}" for name in summary_keys if metrics.get(name) is not None
        )
        print_status(f"{summary}; {formatted_metrics}" if formatted_metrics else summary)
        failures = []
        for name, comparison, bound in self.require:
            qualified_name = name if not scope or name.startswith(f"{scope}.") else f"{scope}.*.{name}"
            failures += [
                f"{name}{comparison}{bound:g} ({path} is {'not measured' if value is None else value})"
                for path, value in _select_metrics(metrics, qualified_name)
                if not (isinstance(value, int | float) and COMPARISONS[comparison](value, bound))
            ]
        if failures:
            print_status(f"Not met: {'; '.join(failures)}")
            raise click.exceptions.Exit(REQUIREMENT_FAILED_EXIT_CODE)


def _select_metrics(metrics: dict[str, Any], name: str) -> list[tuple[str, Any]]:
    """Return the dotted path and value of each metric that `name` selects, as in `groups.*.fmr`.

    Keys may contain dots. A missing metric has the value None, so that a condition never holds for lack of one.
    """
    selected = [
        (f"{key}.{path}", value)
        for key, entry in metrics.items()
        for prefix in (f"{key}.", "*.")
        if isinstance(entry, dict) and name.startswith(prefix)
        for path, value in _select_metrics(entry, name.removeprefix(prefix))
    ]
    return selected or [(name, metrics.get(name))]


def format_metric(value: Any) -> str:
    """Format a metric value or a list of them, with four significant digits for floats."""
    if isinstance(value, list):
        return " ".join(map(format_metric, value))
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def print_metrics(metrics: dict[str, Any]) -> None:
    """Print `metrics` on standard output, as aligned name and value columns."""
    width = max(map(len, metrics))
    click.echo("\n".join(f"{name:{width}}  {format_metric(value)}" for name, value in metrics.items()))


def _to_json_value(value: Any) -> Any:
    """Convert NumPy scalars in `value` to Python numbers, and NaN and infinity to None, recursively."""
    if isinstance(value, dict):
        return {name: _to_json_value(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_to_json_value(item) for item in value]
    value = value.item() if hasattr(value, "item") else value
    return None if isinstance(value, float) and not math.isfinite(value) else value
