"""Metrics of verification on labeled pairs: accuracy, FMR, FNMR and the ROC curve."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from facecli.core.pairs import Pair
from facecli.core.records import Array
from facecli.evaluation.roc import Roc
from facecli.recognition.impostor_model import get_min_impostor_count

FOLD_COUNT = 10
REPORTED_FMRS = (0.1, 0.01, 0.001, 0.0001)


def compute_verification_metrics(pairs: Sequence[Pair], threshold: float) -> tuple[dict[str, Any], Roc | None]:
    """Return the metrics and the ROC curve. `accuracy`, `far` and `frr` are measured at `threshold`.

    A pair without a score counts as an error in the accuracies and as a false non-match, and is not in the curve.
    """
    metrics: dict[str, Any] = {
        "pairs": len(pairs),
        "matches": sum(bool(pair.match) for pair in pairs),
        "no_verdict": sum(pair.match is None for pair in pairs),
        "threshold": threshold,
    }
    labeled_pairs = [pair for pair in pairs if pair.same is not None]
    if not labeled_pairs:
        return metrics, None
    scores = np.array([pair.score for pair in labeled_pairs])
    is_genuine = np.array([pair.same for pair in labeled_pairs])
    is_scored = ~np.isnan(scores)
    groups = np.array([pair.group for pair in labeled_pairs], object)
    metrics |= _compute_error_rates(scores, is_genuine, threshold)
    if groups.any():
        metrics["groups"] = {
            name: _compute_error_rates(scores[groups == name], is_genuine[groups == name], threshold)
            for name in sorted(set(groups))
        }
    roc = Roc.of(scores[is_scored], is_genuine[is_scored])
    if min(roc.positive_count, roc.negative_count) >= 2:  # with fewer, a fold has no pairs to select its threshold on
        metrics |= _cross_validate_accuracy(scores, is_genuine, _assign_folds(labeled_pairs, is_genuine))
    if not roc.positive_count or not roc.negative_count:
        return metrics, None
    metrics |= {
        "auc": roc.compute_auc(),
        "eer": roc.compute_equal_error_rate(),
        "best_threshold": roc.find_best_threshold(),
    }
    for rate in REPORTED_FMRS:
        is_measurable = roc.negative_count >= get_min_impostor_count(rate)
        metrics[f"tar_at_far_{rate:g}"] = roc.get_recall_at(rate * roc.negative_count) if is_measurable else None
    if unmeasurable_rates := [rate for rate in REPORTED_FMRS if roc.negative_count < get_min_impostor_count(rate)]:
        metrics["note"] = (
            f"too few different pairs ({roc.negative_count}) "
            f"for a false-accept rate of {unmeasurable_rates[0]:g} or less"
        )
    return metrics, roc


def _cross_validate_accuracy(scores: Array, is_genuine: Array, folds: Array) -> dict[str, float]:
    """Apply LFW's protocol: score each fold at the threshold that is most accurate on the other folds."""
    is_correct = np.zeros(len(scores), bool)
    fold_accuracies = []
    for fold in np.unique(folds):
        is_test = folds == fold
        is_training = ~is_test & ~np.isnan(scores)
        threshold = Roc.of(scores[is_training], is_genuine[is_training]).find_best_threshold()
        is_correct[is_test] = _is_decision_correct(scores[is_test], is_genuine[is_test], threshold)
        fold_accuracies.append(is_correct[is_test].mean())
    return {
        "cross_validated_accuracy": float(is_correct.mean()),
        "cross_validated_accuracy_std": float(np.std(fold_accuracies)),
    }


def _is_decision_correct(scores: Array, is_genuine: Array, threshold: float) -> Array:
    return ~np.isnan(scores) & ((scores >= threshold) == is_genuine)


def _compute_error_rates(scores: Array, is_genuine: Array, threshold: float) -> dict[str, Any]:
    accepted = scores >= threshold
    accuracy = _is_decision_correct(scores, is_genuine, threshold).mean()
    return {
        "labelled": len(scores),
        "accuracy": accuracy,
        "accuracy_at_threshold": accuracy,
        "far": accepted[~is_genuine].mean() if (~is_genuine).any() else None,
        "frr": 1 - accepted[is_genuine].mean() if is_genuine.any() else None,
    }


def _assign_folds(pairs: Sequence[Pair], is_genuine: Array) -> Array:
    """Return the folds of `pairs` if they define several, else assign each class to folds round-robin."""
    explicit_folds = [pair.fold for pair in pairs]
    if None not in explicit_folds and len(set(explicit_folds)) > 1:
        return np.array(explicit_folds)
    return np.where(is_genuine, np.cumsum(is_genuine), np.cumsum(~is_genuine)) % FOLD_COUNT
