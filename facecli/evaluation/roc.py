"""The ROC and precision-recall curves, for pairs, windows and detections."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from facecli.core.records import Array


@dataclass(frozen=True)
class Roc:
    """Counts of accepted samples (score ≥ threshold) at descending thresholds, from none accepted to all."""

    thresholds: Array
    true_positives: Array
    false_positives: Array
    positive_count: int
    negative_count: int

    @classmethod
    def of(cls, scores: Array, targets: Array, positive_count: int | None = None) -> Self:
        """Build the curve, with one step per distinct score. `positive_count` may include unscored misses."""
        order = np.argsort(-scores, kind="stable")
        sorted_scores = scores[order].astype(float)
        is_positive = targets[order].astype(bool)
        step_indices = np.flatnonzero(np.append(sorted_scores[1:] != sorted_scores[:-1], True)[: len(sorted_scores)])
        return cls(
            thresholds=np.append(np.inf, sorted_scores[step_indices]),
            true_positives=np.append(0, np.cumsum(is_positive)[step_indices]),
            false_positives=np.append(0, np.cumsum(~is_positive)[step_indices]),
            positive_count=int(is_positive.sum()) if positive_count is None else positive_count,
            negative_count=int((~is_positive).sum()),
        )

    @property
    def recall(self) -> Array:
        return self.true_positives / max(self.positive_count, 1)

    @property
    def false_positive_rate(self) -> Array:
        return self.false_positives / max(self.negative_count, 1)

    @property
    def precision(self) -> Array:
        return np.append(1.0, self.true_positives[1:] / (self.true_positives + self.false_positives)[1:])

    def compute_auc(self) -> float:
        return float(np.trapezoid(self.recall, self.false_positive_rate))

    def compute_equal_error_rate(self) -> float:
        return float(np.interp(0, self.false_positive_rate - (1 - self.recall), self.false_positive_rate))

    def compute_average_precision(self) -> float:
        """Return the area under the precision envelope, as PASCAL VOC and WIDER FACE define it."""
        envelope = np.maximum.accumulate(self.precision[::-1])[::-1]
        return float(np.diff(self.recall) @ envelope[1:])

    def get_recall_at(self, false_positive_count: float) -> float:
        return float(self.recall[self.false_positives <= false_positive_count + 1e-9][-1])

    def find_best_threshold(self) -> float:
        """Return the threshold with the fewest errors, midway between the two adjacent scores."""
        best_index = int(np.argmax(self.true_positives - self.false_positives))
        adjacent_scores = self.thresholds[best_index : best_index + 2]
        finite_scores = adjacent_scores[np.isfinite(adjacent_scores)]
        return (
            float(finite_scores.mean() + (1e-6 if adjacent_scores[0] == np.inf else 0))
            if len(finite_scores)
            else math.nan
        )
