"""The verifier's baseline: the distance or PLDA, selected and evaluated by cross-validation over identities.

A few thousand pairs are too few to learn a projection by gradient descent, but enough to fit PLDA.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize

from facecli.core.records import Array
from facecli.training.data.splits import split_pairs_into_folds
from facecli.training.plda import Plda

SHRINKAGES = 30.0, 10.0, 3.0, 1.0
MIN_GAIN = 2.0  # standard errors of the loss
DISTANCE_CANDIDATE = 0  # the first candidate; one for each shrinkage follows


@dataclass(frozen=True)
class PairLabels:
    """The labels of N pairs: whether each is genuine, and its two identities."""

    same: Array
    identities: Array  # (N, 2) identity indices

    def __getitem__(self, rows: Array) -> PairLabels:
        return PairLabels(self.same[rows], self.identities[rows])

    @property
    def has_both_classes(self) -> bool:
        return bool(self.same.any() and not self.same.all())

    def compute_weights(self, genuine_fraction: float = 0.5) -> Array:
        """Return a weight per pair, with mean 1. Genuine pairs get `genuine_fraction` of the total."""
        classes = self.same.astype(int)
        return (
            np.where(self.same, genuine_fraction, 1 - genuine_fraction) * len(classes) / np.bincount(classes)[classes]
        )

    def compute_correctness(self, logits: Array) -> Array:
        return np.where((logits >= 0) == self.same, 1.0, 0.0)

    def compute_losses(self, logits: Array) -> Array:
        return np.logaddexp(0, np.where(self.same, -logits, logits)) * self.compute_weights()

    def compute_standard_error(self, pair_values: Array) -> float:
        """Return the jackknife standard error of the mean of `pair_values`. An identity's pairs are correlated."""
        (first, second) = self.identities.T
        count = self.identities.max() + 1
        sums, pairs = (
            np.bincount(first, terms, count) + np.bincount(second, terms * (first != second), count)
            for terms in (pair_values - pair_values.mean(), np.ones(len(pair_values)))
        )
        return float(np.linalg.norm(sums / np.maximum(len(pair_values) - pairs, 1)))

    def is_significantly_better(self, logits: Array, reference_logits: Array) -> bool:
        """Return whether `logits` beat `reference_logits` in loss and accuracy. Scaling alone can lower the loss."""
        if not self.has_both_classes:
            return False
        gain = self.compute_losses(reference_logits) - self.compute_losses(logits)
        correctness_gain = self.compute_correctness(logits) - self.compute_correctness(reference_logits)
        accuracy_gain = correctness_gain @ self.compute_weights()
        return bool(gain.mean() > MIN_GAIN * self.compute_standard_error(gain) and accuracy_gain > 0)


@dataclass(frozen=True)
class Baseline:
    """The selected model, and each pair's cross-validated logit, from a fit without either of its identities."""

    shrinkage: float | None  # None for the plain distance
    line: tuple[float, float]  # the slope and offset that turn a score into a logit
    logits: Array | None = None  # None if there are too few identities to cross-validate
    distance_logits: Array | None = None

    def fit(self, first: Array, second: Array, labels: PairLabels) -> Plda:
        """Return a model whose scores are logits."""
        if self.shrinkage is None:
            return Plda.from_distance(np.vstack([first, second])).rescale(*self.line)
        same = labels.same
        return Plda.fit(first[same], second[same], labels.identities[same, 0], self.shrinkage).rescale(*self.line)


def select_baseline(first: Array, second: Array, labels: PairLabels, seed: int) -> Baseline:
    """Return the distance baseline, unless PLDA is significantly better in cross-validation."""
    distance_scores = Plda.from_distance(np.vstack([first, second])).compute_scores(first, second)
    splits = split_pairs_into_folds(labels.identities, labels.same, seed)
    if not all(labels[training_mask].has_both_classes for training_mask, _ in splits):
        return Baseline(None, _fit_logit_line(distance_scores, labels))
    scores = np.tile(distance_scores, (1 + len(SHRINKAGES), 1))
    for training_mask, validation_mask in splits:
        rows = training_mask & labels.same
        genuine_pairs = first[rows], second[rows], labels.identities[rows, 0]
        scores[1:, validation_mask] = [
            Plda.fit(*genuine_pairs, candidate).compute_scores(first[validation_mask], second[validation_mask])
            for candidate in SHRINKAGES
        ]
    # Selection and threshold are refitted without each split's identities, so that the estimate is unbiased.
    logits, distance_logits = np.empty((2, len(distance_scores)))
    for training_mask, validation_mask in splits:
        best, lines = _select_candidate(scores[:, training_mask], labels[training_mask])
        logits[validation_mask], distance_logits[validation_mask] = (
            np.polyval(lines[candidate], scores[candidate, validation_mask]) for candidate in (best, DISTANCE_CANDIDATE)
        )
    best, lines = _select_candidate(scores, labels)
    return Baseline(
        (None, *SHRINKAGES)[best],
        lines[best],
        distance_logits if best == DISTANCE_CANDIDATE else logits,
        distance_logits,
    )


def _select_candidate(scores: Array, labels: PairLabels) -> tuple[int, list[tuple[float, float]]]:
    """Return the index of the best candidate, and each candidate's slope and offset."""
    lines = [_fit_logit_line(candidate, labels) for candidate in scores]
    logits = list(map(np.polyval, lines, scores, strict=True))
    best = int(np.argmin([labels.compute_losses(candidate).mean() for candidate in logits]))
    return best if labels.is_significantly_better(
        logits[best], reference_logits=logits[DISTANCE_CANDIDATE]
    ) else DISTANCE_CANDIDATE, lines


def _fit_logit_line(scores: Array, labels: PairLabels) -> tuple[float, float]:
    """Return the slope and offset of a logistic regression. The L2 penalty bounds the slope for separable classes."""
    mean = scores.mean()
    deviation = max(scores.std(), 1e-9)
    slope, offset = minimize(
        lambda line: labels.compute_losses(np.polyval(line, (scores - mean) / deviation)).sum() + 0.05 * line[0] ** 2,
        [1.0, 0.0],
    ).x
    return float(slope / deviation), float(offset - slope * mean / deviation)
