"""Matching of labels to each other, by the mean score between their faces.

Every threshold is derived from a `ScoreScale`, so no constant is in one embedder's units.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Self

import numpy as np

from facecli.core.embedder_spec import EmbedderSpec
from facecli.core.records import Array, EmbeddingMatrix
from facecli.recognition.duplicates import compute_pair_distances
from facecli.recognition.impostor_model import (
    compute_score_per_decade,
    extrapolate_impostor_score,
    get_verification_threshold,
    interpolate_impostor_score,
)
from facecli.recognition.neighbors import find_nearest_neighbors
from facecli.recognition.similarity import (
    compute_group_means,
    compute_squared_distances,
    score_to_squared_distance,
    squared_distance_to_score,
)

BASE_FMR = 1e-2  # high enough that label errors hardly change the score at this rate
MATCH_FMR = 1e-5  # about that of the bundled embedders' clustering thresholds
UNCALIBRATED_THRESHOLD_FMR = 1e-4  # assumed for a threshold without a measured rate
MIN_SCALE_IDENTITIES = 10  # to measure the impostor scores of a set
MAX_SCALE_IDENTITIES = 1000
FALSE_MATCH_PROBABILITY = 1e-3  # that one face matches any of the identities that it is compared with
# Two large sets of one person's faces have a mean score of at least this fraction of the way from the base score to
# the mean score within a set. Chosen on CelebA and ORL.
MIN_RELATIVE_SCORE = 0.7
CANDIDATE_COUNT = 3  # nearest identities per identity


@dataclass(frozen=True)
class ScoreScale:
    """A log-linear model of the impostor scores in one set of faces."""

    spec: EmbedderSpec
    base_score: float  # at `BASE_FMR`
    score_per_decade: float

    @classmethod
    def fit(cls, spec: EmbedderSpec, representatives: EmbeddingMatrix) -> Self:
        """Fit the scale to the calibration and to `representatives`, (K, D): one face per label, in metric space.

        The set can raise the calibrated scores, as relatives do. Without a calibrated curve, it sets them alone.
        Raise FacecliError if it is too small for that and `spec` has no threshold.
        """
        measured = cls._measure(spec, representatives) if len(representatives) >= MIN_SCALE_IDENTITIES else None
        if spec.calibration.impostor_scores:
            base_score = float(interpolate_impostor_score(spec, BASE_FMR))
            return cls(
                spec, max(base_score, measured.base_score if measured else -math.inf), compute_score_per_decade(spec)
            )
        if measured:
            return measured
        score_per_decade = compute_score_per_decade(spec)
        decades = math.log10(BASE_FMR / UNCALIBRATED_THRESHOLD_FMR)
        return cls(spec, get_verification_threshold(spec) - decades * score_per_decade, score_per_decade)

    @classmethod
    def _measure(cls, spec: EmbedderSpec, representatives: EmbeddingMatrix) -> Self:
        """Fit a normal distribution to the median and the 90th percentile, which label errors do not reach."""
        sample = representatives[:: math.ceil(len(representatives) / MAX_SCALE_IDENTITIES)]
        scores = squared_distance_to_score(spec, compute_squared_distances(sample, sample))
        median, upper_decile = np.percentile(scores[np.triu_indices(len(sample), 1)], (50, 90)).tolist()
        normal = NormalDist(median, max(upper_decile - median, 1e-6) / NormalDist().inv_cdf(0.9))
        base_score = normal.inv_cdf(1 - BASE_FMR)
        return cls(spec, base_score, (normal.inv_cdf(1 - MATCH_FMR) - base_score) / math.log10(BASE_FMR / MATCH_FMR))

    def get_score_at_fmr(self, fmr: float) -> float:
        return self.base_score + self.score_per_decade * math.log10(BASE_FMR / fmr)

    @property
    def match_distance(self) -> float:
        """The squared distance at `MATCH_FMR`."""
        return score_to_squared_distance(self.spec, min(self.get_score_at_fmr(MATCH_FMR), 1))


@dataclass(frozen=True)
class IdentityStatistics:
    """K sets of faces. The mean squared distance between two sets is that of their centroids, plus both variances."""

    centroids: EmbeddingMatrix  # in metric space, and not normalized
    variances: Array
    face_counts: Array

    @classmethod
    def from_faces(cls, embeddings: EmbeddingMatrix, identity_ids: Array) -> Self:
        """Summarize `embeddings`, (N, D), in metric space. `identity_ids`, (N,), must contain each of 0 to K − 1."""
        centroids = compute_group_means(embeddings, identity_ids)
        face_counts = np.bincount(identity_ids)
        mean_squared_norms = np.bincount(identity_ids, np.vecdot(embeddings, embeddings)) / face_counts
        variances = (mean_squared_norms - np.vecdot(centroids, centroids)).clip(0)
        return cls(centroids, variances.astype(np.float32), face_counts)

    @classmethod
    def concat(cls, first: Self, second: Self) -> Self:
        return cls(*(np.concatenate([getattr(first, name), getattr(second, name)]) for name in cls.__match_args__))

    def compute_mean_scores(self, spec: EmbedderSpec, pairs: Array) -> Array:
        """Return the (P,) mean scores between the faces of the identities that `pairs`, (P, 2), index."""
        distances = compute_pair_distances(self.centroids, pairs) + self.variances[pairs].sum(axis=1)
        return squared_distance_to_score(spec, distances)

    def compute_genuine_scores(self, spec: EmbedderSpec) -> Array:
        """Return the (K,) mean scores between the faces of each identity, or NaN where it has one face."""
        correction = self.face_counts / np.where(self.face_counts > 1, self.face_counts - 1, np.nan)
        return squared_distance_to_score(spec, 2 * self.variances * correction)


def find_matching_identities(
    scale: ScoreScale, identities: IdentityStatistics, query_ids: Array, candidate_ids: Array
) -> tuple[Array, Array]:
    """Return the (P, 2) pairs of a query and another, candidate, identity that are one person, and their mean scores.

    The pairs are in descending order of score. A pair must exceed the score that impostors reach among this many
    candidates, and come close to the score within either identity, which relatives and hard negatives do not.
    """
    if not len(query_ids) or not len(candidate_ids):
        return np.empty((0, 2), int), np.empty(0)
    neighbor_ids = find_nearest_neighbors(
        identities.centroids, identities.variances, query_ids, candidate_ids, CANDIDATE_COUNT + 1
    )
    pairs = np.column_stack([query_ids.repeat(neighbor_ids.shape[1]), neighbor_ids.ravel()])
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    scores = identities.compute_mean_scores(scale.spec, pairs)
    genuine_scores = identities.compute_genuine_scores(scale.spec)
    fmr = FALSE_MATCH_PROBABILITY / len(candidate_ids)
    if not scale.spec.calibration.impostor_scores:
        genuine_scores = _impute_genuine_scores(scale.spec, genuine_scores, fmr)
    reference_scores = np.fmax(scale.get_score_at_fmr(fmr), np.fmin(*genuine_scores[pairs].T))
    # The mean of many scores varies less than one score: the weight falls from 1 to `MIN_RELATIVE_SCORE`.
    weights = np.sqrt((MIN_RELATIVE_SCORE + (1 - MIN_RELATIVE_SCORE) / identities.face_counts[pairs]).prod(axis=1))
    (indices,) = np.nonzero(scores >= scale.base_score + weights * (reference_scores - scale.base_score))
    indices = indices[np.argsort(-scores[indices], kind="stable")]
    return pairs[indices], scores[indices]


def _impute_genuine_scores(spec: EmbedderSpec, genuine_scores: Array, fmr: float) -> Array:
    """Return the (K,) `genuine_scores` of an uncalibrated embedder, with missing and low values replaced.

    A fitted normal distribution underestimates the impostor tail, so the genuine scores must set the limit. A single
    face has none, and those of an identity with hard or mislabeled faces are too low. If no identity has one, the
    verification threshold, extrapolated to `fmr`, replaces them.
    """
    if not np.isnan(genuine_scores).all():
        lower_quartile, median = np.nanpercentile(genuine_scores, (25, 50))
        return np.asarray(np.nan_to_num(genuine_scores, nan=median).clip(lower_quartile))
    if math.isnan(spec.calibration.threshold):
        return genuine_scores
    return np.full(len(genuine_scores), extrapolate_impostor_score(spec, fmr))
