"""Estimates of a verifier's accuracy on unseen identities."""

import logging
import math
from dataclasses import dataclass

from facecli.core.records import Array
from facecli.evaluation.roc import Roc
from facecli.training.tasks.verifier_baseline import Baseline, PairLabels

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ValidationResult:
    """The validation logits of the trained network and of the baseline, both fitted on the same pairs."""

    labels: PairLabels
    trained: Array
    baseline: Array

    @property
    def is_significant_gain(self) -> bool:
        return self.labels.is_significantly_better(self.trained, reference_logits=self.baseline)

    @property
    def is_significant_loss(self) -> bool:
        return self.labels.is_significantly_better(self.baseline, reference_logits=self.trained)


def compute_verifier_metrics(
    labels: PairLabels, baseline: Baseline, validation: ValidationResult | None = None
) -> dict[str, float]:
    """Return the cross-validated metrics of `baseline`, plus the network's gain on `validation`.

    The few validation identities may be easy or hard, which affects their accuracy much more than the gain.
    """
    if baseline.logits is None or baseline.distance_logits is None:
        log.warning("the pairs are of too few people to measure the accuracy on new ones")
        return {}
    correctness = labels.compute_correctness(baseline.logits)
    accuracy = correctness.mean()
    error = labels.compute_standard_error(correctness)
    auc = _compute_auc(baseline.logits, labels)
    if validation:
        validation_labels = validation.labels
        weights = validation.labels.compute_weights(labels.same.mean())
        gain = (
            validation_labels.compute_correctness(validation.trained)
            - validation_labels.compute_correctness(validation.baseline)
        ) * weights
        accuracy = accuracy + gain.mean()
        error = math.hypot(error, validation_labels.compute_standard_error(gain))
        auc += _compute_auc(validation.trained, validation_labels) - _compute_auc(
            validation.baseline, validation_labels
        )
    return {
        "accuracy": min(float(accuracy), 1.0),
        "standard_error": error,
        "auc": min(auc, 1.0),
        "distance_accuracy": float(labels.compute_correctness(baseline.distance_logits).mean()),
        "distance_auc": _compute_auc(baseline.distance_logits, labels),
    }


def _compute_auc(logits: Array, labels: PairLabels) -> float:
    return Roc.of(logits, labels.same).compute_auc()
