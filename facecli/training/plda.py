"""Probabilistic linear discriminant analysis (PLDA), also known as the joint Bayesian model, from genuine pairs.

A genuine pair has a smaller difference than an impostor pair, and a larger sum. PLDA learns in which directions
that holds most, so sharing a rare trait counts for more than sharing a common one.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from facecli.core.records import Array

MIN_VARIANCE = 1e-12


@dataclass(frozen=True)
class Plda:
    """A pair's score is a weighted sum of the squares of its projected difference and its projected sum."""

    mean: Array
    projection: Array  # (D, D); projected embeddings have a norm of about 1
    difference_weights: Array
    sum_weights: Array
    offset: float

    @classmethod
    def from_distance(cls, embeddings: Array) -> Self:
        """Return a model whose score is the negative squared distance."""
        size = embeddings.shape[1]
        variance = max(float(embeddings.var(axis=0).sum()), MIN_VARIANCE)
        return cls(
            embeddings.mean(axis=0), np.eye(size) / np.sqrt(variance), np.full(size, -variance), np.zeros(size), 0
        )

    @classmethod
    def fit(cls, first: Array, second: Array, identities: Array, shrinkage: float) -> Self:
        """Fit a log-likelihood ratio to genuine pairs. A higher `shrinkage` is more isotropic, for few pairs."""
        weights = _compute_pair_weights(identities)
        mean = weights @ (first + second) / 2
        sum_covariance, difference_covariance = (
            _estimate_covariance(centered, weights, shrinkage)
            for centered in (first + second - 2 * mean, first - second)
        )
        whitening = np.linalg.inv(
            np.linalg.cholesky(difference_covariance)
        ).T  # gives a genuine pair's difference a variance of 1
        sum_variance, directions = np.linalg.eigh(whitening.T @ sum_covariance @ whitening)
        random_variance = (1 + sum_variance) / 2  # of both the sum and the difference of two random faces
        total = random_variance.sum() / 2
        return cls(
            mean,
            whitening @ directions / np.sqrt(total),
            total / 2 * (1 / random_variance - 1),
            total / 2 * (1 / random_variance - 1 / sum_variance),
            float(np.log(random_variance**2 / sum_variance).sum() / 2),
        )

    def compute_scores(self, first: Array, second: Array) -> Array:
        first, second = ((side - self.mean) @ self.projection for side in (first, second))
        return (first - second) ** 2 @ self.difference_weights + (first + second) ** 2 @ self.sum_weights + self.offset

    def rescale(self, slope: float, offset: float) -> Self:
        return replace(
            self,
            difference_weights=slope * self.difference_weights,
            sum_weights=slope * self.sum_weights,
            offset=slope * self.offset + offset,
        )


def _compute_pair_weights(identities: Array) -> Array:
    """Return weights that sum to 1. No identity exceeds the median weight, or PLDA would overfit to its face."""
    _, identity_indices, counts = np.unique(identities, return_inverse=True, return_counts=True)
    weights = np.minimum(np.median(counts) / counts, 1)[identity_indices]
    return weights / weights.sum()


def _estimate_covariance(centered: Array, weights: Array, shrinkage: float) -> Array:
    weighted = centered * np.sqrt(weights)[:, None]
    covariance = weighted.T @ weighted
    mean_variance = max(covariance.diagonal().mean(), MIN_VARIANCE)
    return (covariance + shrinkage * mean_variance * np.eye(len(covariance))) / (1 + shrinkage)
