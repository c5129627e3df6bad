"""Constrained average linkage on a nearest-neighbor graph, which needs no distance matrix."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field

import numpy as np

from facecli.core.embedder_spec import EmbedderSpec
from facecli.core.records import Array, EmbeddingMatrix
from facecli.recognition.duplicates import compute_pair_distances, find_duplicate_roots
from facecli.recognition.neighbors import find_nearest_neighbors
from facecli.recognition.similarity import (
    compute_group_means,
    copy_to_metric_space,
    group_indices,
    iterate_chunks,
    score_to_squared_distance,
)

NEIGHBOR_COUNT = 12
MAX_COOCCURRENCE_FRACTION = 0.1  # of a cluster's photos may show its identity twice, as in a mirror
MIRROR_RADIUS = 0.25  # of the squared distance at which clusters merge; for two faces of one identity in one photo


@dataclass(frozen=True)
class Constraints:
    """Must-link and cannot-link constraints. Each mapping is keyed by face index, and omits unconstrained faces."""

    frames: Mapping[int, Set[str]] = field(default_factory=dict)  # the photos or video times shared with other faces
    names: Mapping[int, str] = field(default_factory=dict)
    rejected: Mapping[int, Set[str]] = field(default_factory=dict)
    quality: Array | float = 1  # (N,), or one value for all faces


@dataclass(frozen=True)
class LinkageResult:
    cluster_ids: Array  # the cluster ID of each face, from 0
    is_distinct: Array  # False for all but the first of several near-duplicates
    mean_squared_distances: Array  # per cluster, between its distinct faces


@dataclass
class _ClusterConstraints:
    """The union of the constraints on one cluster's faces."""

    frames: set[str] = field(default_factory=set)
    names: set[str] = field(default_factory=set)
    rejected: set[str] = field(default_factory=set)

    def __or__(self, other: _ClusterConstraints) -> _ClusterConstraints:
        return _ClusterConstraints(self.frames | other.frames, self.names | other.names, self.rejected | other.rejected)

    @property
    def is_consistent(self) -> bool:
        return len(self.names) < 2 and self.names.isdisjoint(self.rejected)


NO_CLUSTER_CONSTRAINTS = _ClusterConstraints()
NO_CONSTRAINTS = Constraints()


def run_average_linkage(
    spec: EmbedderSpec,
    embeddings: EmbeddingMatrix,
    threshold: float,
    mask: Array | None = None,
    constraints: Constraints = NO_CONSTRAINTS,
) -> LinkageResult:
    """Merge clusters while the mean squared distance between their faces is within that of the score `threshold`.

    With `mask`, only `embeddings[mask]` is clustered, and the indices in `constraints` and the result refer to it.
    """
    selected = copy_to_metric_space(spec, embeddings, np.ones(len(embeddings), bool) if mask is None else mask)
    state = _ClusterState(selected, constraints)
    max_distance = score_to_squared_distance(spec, threshold)
    pairs = state.find_neighbor_pairs(np.arange(len(selected)))
    state.merge_duplicates(pairs, max_distance, np.broadcast_to(constraints.quality, len(selected)))
    is_distinct = state.cluster_ids == np.arange(len(selected))
    merged_ids = state.merge_by_label()
    pairs = np.vstack([pairs, state.find_neighbor_pairs(merged_ids)]) if len(merged_ids) else pairs
    # Search again: duplicates fill each other's neighbor lists, and a merged cluster can have new neighbors.
    merged_ids = np.union1d(state.merge_mutual_neighbors(pairs, max_distance), state.cluster_ids[~is_distinct])
    while len(merged_ids):
        merged_ids = state.merge_mutual_neighbors(state.find_neighbor_pairs(merged_ids), max_distance)
    final_ids, cluster_ids = np.unique(state.cluster_ids, return_inverse=True)
    return LinkageResult(cluster_ids, is_distinct, state.compute_mean_squared_distances(final_ids))


class _ClusterState:
    """The clusters during linkage. A cluster's ID is the index of its first face.

    The mean squared distance between two clusters' faces is that between their centroids, plus both variances.
    """

    def __init__(self, embeddings: EmbeddingMatrix, constraints: Constraints) -> None:
        embeddings -= embeddings.mean(axis=0)  # in place, because a million embeddings take 2 GB
        self.cluster_ids = np.arange(len(embeddings))
        self._centroids = embeddings
        self._variances = np.zeros(len(embeddings), np.float32)
        self._sizes = np.ones(len(embeddings), np.float32)
        self._constraints = [NO_CLUSTER_CONSTRAINTS] * len(embeddings)
        for index in {*constraints.frames, *constraints.names, *constraints.rejected}:
            names = {constraints.names[index]} if index in constraints.names else set()
            self._constraints[index] = _ClusterConstraints(
                set(constraints.frames.get(index, ())), names, set(constraints.rejected.get(index, ()))
            )

    def find_neighbor_pairs(self, clusters: Array) -> Array:
        """Return (N, 2) IDs that pair each of `clusters` with its nearest clusters, including itself."""
        neighbor_ids = find_nearest_neighbors(
            self._centroids, self._variances, clusters, np.unique(self.cluster_ids), NEIGHBOR_COUNT + 1
        )
        return np.stack(np.broadcast_arrays(clusters[:, None], neighbor_ids), axis=-1).reshape(-1, 2)

    def compute_mean_squared_distances(self, clusters: Array) -> Array:
        return 2 * self._variances[clusters] * self._sizes[clusters] / np.maximum(self._sizes[clusters] - 1, 1)

    def merge_duplicates(self, pairs: Array, max_distance: float, quality: Array) -> None:
        """Merge each set of near-duplicate faces into a cluster of size 1."""
        distances = self._compute_distances(pairs)
        close_pairs = pairs[(distances <= MIRROR_RADIUS * max_distance) & (pairs[:, 0] != pairs[:, 1])]
        cooccurs = [
            bool(self._constraints[first].frames & self._constraints[second].frames)
            for first, second in close_pairs.tolist()
        ]
        mirror_pairs = close_pairs[np.array(cooccurs, bool)]
        roots = find_duplicate_roots(self._centroids, quality, max_distance, pairs, mirror_pairs)
        (members,) = np.nonzero(np.bincount(roots)[roots] > 1)
        for indices in (members[component] for component in group_indices(roots[members]) if len(component)):
            if (constraints := _union_constraints([self._constraints[index] for index in indices])).is_consistent:
                self.cluster_ids[indices] = indices[0]
                self._centroids[indices[0]] = self._centroids[indices].mean(axis=0)
                self._constraints[indices[0]] = constraints

    def merge_by_label(self) -> Array:
        """Merge the clusters that have the same confirmed label, and return the resulting IDs."""
        labeled_ids = np.array(
            [cluster for cluster in np.unique(self.cluster_ids).tolist() if self._constraints[cluster].names], int
        )
        if not len(labeled_ids):
            return labeled_ids
        identity_ids = np.unique(
            [min(self._constraints[cluster].names) for cluster in labeled_ids], return_inverse=True
        )[1]
        centroids = compute_group_means(self._centroids[labeled_ids], identity_ids)
        id_mapping = np.arange(len(self.cluster_ids))
        merged_ids = []
        for centroid, clusters in zip(
            centroids, (labeled_ids[indices] for indices in group_indices(identity_ids)), strict=True
        ):
            merged_ids.append(target := clusters[0])
            self._variances[target] = ((self._centroids[clusters] - centroid) ** 2).sum(axis=1).mean()
            self._sizes[target] = len(clusters)
            self._centroids[target] = centroid
            self._constraints[target] = _union_constraints([self._constraints[cluster] for cluster in clusters])
            id_mapping[clusters] = target
        self.cluster_ids = id_mapping[self.cluster_ids]
        return np.array(merged_ids)

    def merge_mutual_neighbors(self, pairs: Array, max_distance: float) -> Array:
        """Merge the mutual nearest neighbors among `pairs` until none is left. Return the IDs of merged clusters."""
        count = len(self.cluster_ids)
        merged_ids = [np.empty(0, int)]
        while True:
            pairs = np.sort(self.cluster_ids[pairs], axis=1)
            pairs = np.column_stack(np.divmod(np.unique(pairs[pairs[:, 0] != pairs[:, 1]] @ (count, 1)), count))
            distance = self._compute_distances(pairs)
            pairs = pairs[distance <= max_distance][np.argsort(distance[distance <= max_distance], kind="stable")]
            if not len(pairs):
                return np.unique(self.cluster_ids[np.concatenate(merged_ids)])
            first_pair_indices = np.full(count, len(pairs))
            np.minimum.at(first_pair_indices, pairs.ravel(), np.arange(len(pairs)).repeat(2))
            (mutual_indices,) = np.nonzero((first_pair_indices[pairs] == np.arange(len(pairs))[:, None]).all(axis=1))
            is_forbidden = np.array([self._violates_constraints(*pair) for pair in pairs[mutual_indices]])
            self._merge_clusters(*pairs[mutual_indices[~is_forbidden]].T)
            merged_ids.append(pairs[mutual_indices[~is_forbidden], 0])
            pairs = np.delete(pairs, mutual_indices, axis=0)

    def _violates_constraints(self, first: int, second: int) -> bool:
        first_constraints = self._constraints[first]
        second_constraints = self._constraints[second]
        cooccurs = len(first_constraints.frames & second_constraints.frames) > MAX_COOCCURRENCE_FRACTION * min(
            self._sizes[first], self._sizes[second]
        )
        merged = _ClusterConstraints(
            set(),
            first_constraints.names | second_constraints.names,
            first_constraints.rejected | second_constraints.rejected,
        )
        return bool(cooccurs) or not merged.is_consistent

    def _compute_distances(self, pairs: Array) -> Array:
        return np.asarray(compute_pair_distances(self._centroids, pairs) + self._variances[pairs].sum(axis=1))

    def _merge_clusters(self, targets: Array, sources: Array) -> None:
        for first, second in (
            (targets[chunk], sources[chunk]) for chunk in iterate_chunks(len(targets), self._centroids.shape[1])
        ):
            weight = self._sizes[second] / (self._sizes[first] + self._sizes[second])
            difference = self._centroids[second] - self._centroids[first]
            self._variances[first] += weight * (
                self._variances[second] - self._variances[first] + (1 - weight) * np.vecdot(difference, difference)
            )
            self._centroids[first] += weight[:, None] * difference
        self._sizes[targets] += self._sizes[sources]
        for target, source in zip(targets, sources, strict=True):
            if self._constraints[source] is not NO_CLUSTER_CONSTRAINTS:
                self._constraints[target] |= self._constraints[source]
        id_mapping = np.arange(len(self.cluster_ids))
        id_mapping[sources] = targets
        self.cluster_ids = id_mapping[self.cluster_ids]


def _union_constraints(parts: Sequence[_ClusterConstraints]) -> _ClusterConstraints:
    return _ClusterConstraints(
        *(set().union(*(getattr(part, name) for part in parts)) for name in vars(NO_CLUSTER_CONSTRAINTS))
    )
