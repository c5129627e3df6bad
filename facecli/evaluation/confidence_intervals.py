"""Confidence intervals of error rates over pairs, where pairs that share an identity are dependent.

The interval is Clopper and Pearson's, with the pair count replaced by an effective sample size. That size follows from
the dyadic cluster-robust variance, where a dyad is the set of pairs between the same two identities.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import special

from facecli.core.records import Array

CONFIDENCE_LEVEL = 0.95
UPPER_QUANTILE = (1 + CONFIDENCE_LEVEL) / 2


@dataclass(frozen=True)
class RateEstimate:
    """An error rate with its two-sided interval at `CONFIDENCE_LEVEL`."""

    error_count: int
    pair_count: int
    low: float
    high: float

    @property
    def rate(self) -> float:
        return self.error_count / self.pair_count


@dataclass(frozen=True)
class Dyads:
    """The dependence structure of N pairs in D dyads. A genuine pair's dyad has one identity on both sides."""

    dyad_indices: Array  # (N,)
    identities: Array  # (D, 2)
    sizes: Array  # (D,) pair counts
    identity_count: int

    @classmethod
    def from_identities(cls, pair_identities: Array) -> Self:
        """Group the pairs by `pair_identities`, non-negative integers of shape (N, 2)."""
        base = int(pair_identities.max(initial=0)) + 1
        first, second = pair_identities.astype(np.int64).T
        keys = np.minimum(first, second) * base + np.maximum(first, second)
        distinct_keys, dyad_indices, sizes = np.unique(keys, return_inverse=True, return_counts=True)
        identities = np.column_stack(np.divmod(distinct_keys, base))
        return cls(dyad_indices, identities, sizes, int(np.count_nonzero(np.bincount(identities.ravel()))))

    def estimate_rate(self, is_error: Array) -> RateEstimate:
        """Return the mean of `is_error`, shape (N,) with N > 0, and its interval."""
        error_counts = np.bincount(self.dyad_indices[is_error], minlength=len(self.sizes))
        low = 1 - self._compute_upper_bound(self.sizes - error_counts)
        return RateEstimate(int(error_counts.sum()), len(is_error), low, self._compute_upper_bound(error_counts))

    def _compute_upper_bound(self, event_counts: Array) -> float:
        """Return the upper bound of a rate, from each dyad's `event_counts`, shape (D,).

        Clopper and Pearson's bound is a beta quantile after adding one event to the sample. Here a whole dyad of
        events is added, because a sample with few events does not show how they cluster. Its size is the mean, over
        the pairs, of their dyad's size.
        """
        if self.identity_count < 2 or np.array_equal(event_counts, self.sizes):
            return 1.0
        added_count = np.average(self.sizes, weights=self.sizes)
        pair_count = self.sizes.sum() + added_count
        rate = (event_counts.sum() + added_count) / pair_count
        variance = self._compute_count_variance(event_counts - rate * self.sizes) + (added_count * (1 - rate)) ** 2
        design_effect = max(variance / (pair_count * rate * (1 - rate)), 1)
        # The variance is estimated from the identities, so Student's t applies (Korn and Graubard, 1998).
        t_ratio = special.stdtrit(self.identity_count - 1, UPPER_QUANTILE) / special.ndtri(UPPER_QUANTILE)
        effective_count = pair_count / (design_effect * t_ratio**2)
        bound = special.betaincinv(effective_count * rate, effective_count * (1 - rate), UPPER_QUANTILE)
        return float(max(bound, rate))

    def _compute_count_variance(self, residuals: Array) -> float:
        """Return the sum of `residuals[a] * residuals[b]` over the dyads a and b that share an identity."""
        first, second = self.identities.T
        second_residuals = np.where(first == second, 0, residuals)
        identity_sums = np.bincount(np.append(first, second), np.append(residuals, second_residuals))
        # A dyad of two identities is in two of the sums. Negative covariances are sampling noise.
        variance = np.square(identity_sums).sum() - np.square(second_residuals).sum()
        return float(max(variance, np.square(residuals).sum()))


def widen_interval(estimate: RateEstimate, low: float, high: float) -> RateEstimate:
    """Add an independent source of error, which alone gives the interval from `low` to `high`, to `estimate`."""
    rate = estimate.rate
    return RateEstimate(
        estimate.error_count,
        estimate.pair_count,
        max(rate - math.hypot(rate - estimate.low, rate - low), 0),
        min(rate + math.hypot(estimate.high - rate, high - rate), 1),
    )
