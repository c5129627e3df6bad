"""Prototypes: the mean embeddings that represent enrolled identities.

An identity has one centroid. If its faces form several clusters, such as baby photos and adult ones, it also has one
prototype per cluster.
"""

from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np

from facecli.core.embedder_spec import EmbedderSpec
from facecli.core.records import Array, EmbeddingMatrix, Faces
from facecli.recognition.impostor_model import get_cluster_threshold
from facecli.recognition.similarity import (
    compute_group_means,
    compute_norms,
    compute_pair_scores,
    compute_squared_distances,
    get_pooling_weights,
    squared_distance_to_score,
    to_metric_space,
)

MAX_CLUSTERS_PER_IDENTITY = 12  # limits the time of a comparison


@dataclass(frozen=True)
class Prototypes:
    """P prototypes of K identities. Row k is the centroid of identity k; the other rows follow, sorted by identity."""

    identity_ids: Array
    means: Array  # (P, D), in metric space
    variances: Array  # added to squared distances, which removes the Euclidean metric's bias toward large enrollments
    weights: Array  # the sum of the pooled embeddings is `weights` × `means`; inf if unknown

    @classmethod
    def from_faces(cls, spec: EmbedderSpec, faces: Faces, identity_ids: Array) -> Self:
        """Pool `faces`, weighted by quality. `identity_ids`, (N,), must contain each of 0 to K − 1."""
        embeddings = to_metric_space(spec, faces.embedding)
        face_weights = get_pooling_weights(faces.quality)
        centroids = _pool_embeddings(spec, embeddings, face_weights, identity_ids, faces.copy == 0)
        cluster_ids = _cluster_within_identities(spec, embeddings, identity_ids, centroids[0])
        is_split = np.isin(identity_ids, identity_ids[cluster_ids > 0])
        owner_ids = np.arange(len(centroids[0]))
        if not is_split.any():
            return cls(owner_ids, *centroids)
        keys, group_ids = np.unique(
            (identity_ids * MAX_CLUSTERS_PER_IDENTITY + cluster_ids)[is_split], return_inverse=True
        )
        clusters = _pool_embeddings(
            spec, embeddings[is_split], face_weights[is_split], group_ids, faces.copy[is_split] == 0
        )
        return cls(
            np.append(owner_ids, keys // MAX_CLUSTERS_PER_IDENTITY),
            *map(np.concatenate, zip(centroids, clusters, strict=True)),
        )

    def __getitem__(self, indices: Array | slice) -> Self:
        return type(self)(*(getattr(self, column.name)[indices] for column in fields(self)))

    @property
    def centroids(self) -> Self:
        return self[: self.identity_ids.max() + 1]

    def compute_similarities(
        self,
        spec: EmbedderSpec,
        embeddings: EmbeddingMatrix,
        variances: Array | None = None,
        norms: Array | None = None,
    ) -> Array:
        """Return the (N, P) similarities of `embeddings`, (N, D). Prototypes also pass their `variances`.

        `norms` is `compute_norms(embeddings)`, for a caller that compares the same embeddings repeatedly.
        """
        if spec.metric != "euclidean":
            similarities = embeddings @ self.means.T
            similarities /= compute_norms(embeddings) if norms is None else norms  # cheaper than a normalized copy
            return np.asarray(similarities)
        squared_distances = compute_squared_distances(embeddings, self.means)
        squared_distances += self.variances
        if variances is not None:
            squared_distances += variances[:, None]
        return squared_distance_to_score(spec, squared_distances)

    def reduce_to_identities(self, scores: Array) -> Array:
        """Return each identity's maximum of `scores`: (N, P) to (N, K). It overwrites `scores`."""
        identity_count = self.identity_ids.max() + 1
        owner_ids, start_columns = np.unique(self.identity_ids[identity_count:], return_index=True)
        if len(owner_ids):
            cluster_scores = np.maximum.reduceat(scores[:, identity_count:], start_columns, axis=1)
            scores[:, owner_ids] = np.maximum(scores[:, owner_ids], cluster_scores)
        return scores[:, :identity_count]

    def add_faces(self, spec: EmbedderSpec, faces: Faces, identity_ids: Array) -> Self:
        """Return the prototypes with `faces` pooled into the centroids of `identity_ids`, (N,)."""
        has_weight = np.isfinite(self.weights[identity_ids])
        if not has_weight.any():
            return self
        rows, group_ids = np.unique(identity_ids[has_weight], return_inverse=True)
        points = np.vstack([self.means[rows], to_metric_space(spec, faces.embedding[has_weight])])
        point_weights = np.append(self.weights[rows], get_pooling_weights(faces.quality[has_weight]))
        group_ids = np.append(np.arange(len(rows)), group_ids)
        means = self.means.copy()
        weights = self.weights.copy()
        variances = self.variances.copy()
        means[rows], weights[rows] = _compute_weighted_means(spec, points, point_weights, group_ids)
        if spec.metric == "euclidean":
            squared_residuals = ((points - means[rows][group_ids]) ** 2).sum(axis=1)
            squared_residuals[: len(rows)] += variances[rows]
            variances[rows] = np.bincount(group_ids, point_weights * squared_residuals) / weights[rows]
        return replace(self, means=means, weights=weights, variances=variances)

    def subtract_own_contribution(self, spec: EmbedderSpec, similarities: Array, rows: Array, quality: Array) -> Array:
        """Return the (N,) `similarities` of faces to the centroids at `rows`, without each face's own weight."""
        fractions = get_pooling_weights(quality) / self.weights[rows]
        if spec.metric == "euclidean":
            return np.asarray(1 - (1 - similarities) / np.sqrt(1 - fractions))
        norms = np.sqrt((1 - 2 * fractions * similarities + fractions**2).clip(1e-12))
        return np.asarray((similarities - fractions) / norms)


def _compute_weighted_means(
    spec: EmbedderSpec, embeddings: EmbeddingMatrix, weights: Array, group_ids: Array
) -> tuple[Array, Array]:
    """Return each group's mean in metric space, (G, D), and the factor that turns it into the weighted sum, (G,)."""
    sums = compute_group_means(embeddings * weights[:, None], group_ids)
    sums *= np.bincount(group_ids)[:, None]
    totals = np.bincount(group_ids, weights) if spec.metric == "euclidean" else np.linalg.norm(sums, axis=1)
    totals = totals.clip(1e-12).astype(np.float32)
    return sums / totals[:, None], totals


def _pool_embeddings(
    spec: EmbedderSpec, embeddings: EmbeddingMatrix, weights: Array, group_ids: Array, is_original: Array
) -> tuple[Array, Array, Array]:
    """Return the `means`, `variances` and `weights` of one prototype per group."""
    means, totals = _compute_weighted_means(spec, embeddings, weights, group_ids)
    if spec.metric != "euclidean":  # L2 normalization of the means has the effect of the variances
        return means, np.zeros(len(means), np.float32), totals
    variances = np.bincount(group_ids, ((embeddings - means[group_ids]) ** 2).sum(axis=1)) / np.bincount(group_ids)
    # Average the variance over the groups that have the same number of original faces.
    _, size_ids = np.unique(np.bincount(group_ids, is_original), return_inverse=True)
    return means, (np.bincount(size_ids, variances) / np.bincount(size_ids))[size_ids].astype(np.float32), totals


def _cluster_within_identities(
    spec: EmbedderSpec, embeddings: EmbeddingMatrix, identity_ids: Array, centroids: Array
) -> Array:
    """Return each face's cluster within its identity, (N,), by farthest-point clustering of all identities at once.

    The first seed is the face nearest to the centroid. Seeds are added until each face matches one.
    """
    cluster_ids = np.zeros(len(embeddings), int)
    similarities = np.full(len(embeddings), -np.inf)
    indices = np.arange(len(embeddings))
    priorities = compute_pair_scores(spec, embeddings, centroids[identity_ids])
    threshold = get_cluster_threshold(spec)
    for cluster_id in range(MAX_CLUSTERS_PER_IDENTITY):
        indices = indices[np.argsort(-priorities[indices], kind="stable")]
        _, first_positions, group_ids = np.unique(identity_ids[indices], return_index=True, return_inverse=True)
        seed_similarities = compute_pair_scores(
            spec, embeddings[indices], embeddings[indices[first_positions]][group_ids]
        )
        is_nearer = seed_similarities > similarities[indices]
        cluster_ids[indices[is_nearer]] = cluster_id
        similarities[indices[is_nearer]] = seed_similarities[is_nearer]
        priorities = -similarities
        (indices,) = np.nonzero(np.isin(identity_ids, identity_ids[similarities < threshold]))
        if not len(indices):
            break
    return cluster_ids
