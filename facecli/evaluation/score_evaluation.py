"""Evaluation of a score table: the rates at its threshold, FNMR at fixed FMR, and the same for each group."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from facecli.core.errors import FacecliError
from facecli.core.records import Array
from facecli.core.score_table import ScoreTable
from facecli.evaluation.confidence_intervals import Dyads, RateEstimate, widen_interval
from facecli.evaluation.roc import Roc
from facecli.recognition.impostor_model import estimate_threshold_at_fmr, get_min_impostor_count

FIXED_FMRS = {f"fnmr_at_fmr_{10**-exponent:.{exponent}f}": 10**-exponent for exponent in range(1, 7)}
RATE_NAMES = ("fmr", "fnmr", *FIXED_FMRS)
REPORT_COLUMNS = ("table", "group", "metric", "value", "low", "high", "errors", "pairs")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SubsetEvaluation:
    """The results for all pairs of a table, or for one group's."""

    roc: Roc
    unscored_count: int
    rates: dict[str, RateEstimate]  # those of `RATE_NAMES` that the pairs can measure

    @property
    def has_curve(self) -> bool:
        return bool(self.roc.positive_count and self.roc.negative_count)

    def get_metrics(self) -> dict[str, Any]:
        metrics: dict[str, Any] = {
            "genuine_pairs": self.roc.positive_count,
            "impostor_pairs": self.roc.negative_count,
            "no_verdict": self.unscored_count,
            "eer": self.roc.compute_equal_error_rate() if self.has_curve else None,
        }
        for name in RATE_NAMES:
            estimate = self.rates.get(name)
            values = (estimate.rate, estimate.low, estimate.high) if estimate else (None, None, None)
            metrics |= zip((name, f"{name}_low", f"{name}_high"), values, strict=True)
        return metrics


@dataclass(frozen=True)
class TableEvaluation:
    name: str
    threshold: float | None
    identity_count: int | None
    overall: SubsetEvaluation
    groups: dict[str, SubsetEvaluation]

    def get_metrics(self) -> dict[str, Any]:
        return {
            "threshold": self.threshold,
            "identities": self.identity_count,
            **self.overall.get_metrics(),
            "groups": {name: group.get_metrics() for name, group in self.groups.items()},
        }

    def iterate_report_rows(self) -> Iterator[list[Any]]:
        """Yield a row with `REPORT_COLUMNS` for each measured rate."""
        for group, subset in [("", self.overall), *self.groups.items()]:
            for name, estimate in subset.rates.items():
                rates = (float(f"{rate:.4g}") for rate in (estimate.rate, estimate.low, estimate.high))
                yield [self.name, group, name, *rates, estimate.error_count, estimate.pair_count]


def evaluate_scores(table: ScoreTable, threshold: float | None = None, far: float | None = None) -> TableEvaluation:
    """Evaluate `table` at `threshold`, at the threshold for the FMR `far`, or else by its own decisions."""
    table = _apply_threshold(table, threshold, far)
    if table.identities is None:
        log.warning(
            "%s: without the columns path1,path2 or label1,label2, the intervals assume that no person is in two pairs",
            table.name,
        )
    overall = _evaluate_subset(table, np.ones(len(table.scores), bool))
    if overall.has_curve and overall.roc.compute_auc() < 0.5:
        log.warning("%s: impostor pairs score higher than genuine ones; negate a score that is a distance", table.name)
    return TableEvaluation(
        table.name,
        table.threshold,
        None if table.identities is None else int(np.count_nonzero(np.bincount(table.identities.ravel()))),
        overall,
        {name: _evaluate_subset(table, mask) for name, mask in table.group_masks.items()},
    )


def _apply_threshold(table: ScoreTable, threshold: float | None, far: float | None) -> ScoreTable:
    if far:
        impostor_scores = table.scores[~table.is_genuine & np.isfinite(table.scores)]
        if len(impostor_scores) < (required_count := get_min_impostor_count(far)):
            raise FacecliError(
                f"{table.name}: {len(impostor_scores)} impostor pairs are too few; `far={far:g}` needs {required_count}"
            )
        threshold = estimate_threshold_at_fmr(impostor_scores, far)
    if threshold is None and table.matches is None:
        threshold = table.threshold
        if threshold is None:
            log.warning("%s: it has no column match, so fmr and fnmr need `threshold=` or `far=`", table.name)
    return table if threshold is None else replace(table, threshold=threshold, matches=table.scores >= threshold)


def _evaluate_subset(table: ScoreTable, mask: Array) -> SubsetEvaluation:
    genuine_indices = np.flatnonzero(mask & table.is_genuine)
    impostor_indices = np.flatnonzero(mask & ~table.is_genuine)
    genuine_dyads, impostor_dyads = (
        Dyads.from_identities(np.column_stack([indices] * 2) if table.identities is None else table.identities[indices])
        for indices in (genuine_indices, impostor_indices)
    )
    rates = {}
    if table.matches is not None and len(impostor_indices):
        rates["fmr"] = impostor_dyads.estimate_rate(table.matches[impostor_indices])
    if table.matches is not None and len(genuine_indices):
        rates["fnmr"] = genuine_dyads.estimate_rate(~table.matches[genuine_indices])
    for name, fmr in FIXED_FMRS.items():
        if len(genuine_indices) and len(impostor_indices) >= get_min_impostor_count(fmr):
            rates[name] = estimate_fnmr_at_fmr(
                table.scores[genuine_indices], genuine_dyads, table.scores[impostor_indices], impostor_dyads, fmr
            )
    scores = table.scores[mask]
    return SubsetEvaluation(Roc.of(scores, table.is_genuine[mask]), int(np.isinf(scores).sum()), rates)


def estimate_fnmr_at_fmr(
    genuine_scores: Array, genuine_dyads: Dyads, impostor_scores: Array, impostor_dyads: Dyads, fmr: float
) -> RateEstimate:
    """Return the lowest FNMR at an FMR of at most `fmr`. The interval includes the uncertainty of the threshold."""
    descending_scores = np.sort(impostor_scores)[::-1]

    def get_highest_rejected_score(rate: float) -> float:
        index = math.floor(rate * len(descending_scores) + 1e-9)
        return float(descending_scores[index]) if index < len(descending_scores) else -math.inf

    def compute_fnmr(rate: float) -> float:
        return float(np.mean(genuine_scores <= get_highest_rejected_score(rate)))

    cutoff = get_highest_rejected_score(fmr)
    # The true FMR at `cutoff` is within a factor of the measured one. The inverse factors bound the true threshold.
    measured_fmr = impostor_dyads.estimate_rate(impostor_scores >= cutoff)
    strictest_fmr = fmr * measured_fmr.rate / measured_fmr.high
    loosest_fmr = fmr * measured_fmr.rate / measured_fmr.low if measured_fmr.low else 1
    is_threshold_bounded = strictest_fmr * len(impostor_scores) >= 1
    return widen_interval(
        genuine_dyads.estimate_rate(genuine_scores <= cutoff),
        compute_fnmr(loosest_fmr),
        compute_fnmr(strictest_fmr) if is_threshold_bounded else 1,
    )
