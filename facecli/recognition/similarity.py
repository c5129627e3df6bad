"""Similarity scores between embeddings of one embedder. A higher score means more similar."""

from collections.abc import Iterator

import numpy as np

from facecli.core.embedder_spec import EmbedderSpec
from facecli.core.records import Array, EmbeddingMatrix

MIN_POOLING_WEIGHT = 0.01
MAX_CHUNK_ELEMENTS = 2**24  # the maximum size of an intermediate score matrix


def compute_norms(embeddings: EmbeddingMatrix) -> Array:
    """Return the lengths along the last axis, which is kept. They are positive, so that they can be divisors."""
    return np.asarray(np.maximum(np.sqrt(np.vecdot(embeddings, embeddings)), 1e-12))[..., None]


def l2_normalize(embeddings: EmbeddingMatrix) -> Array:
    """Scale `embeddings` to unit length along the last axis. A zero vector stays zero."""
    return np.asarray(embeddings / compute_norms(embeddings))


def to_metric_space(spec: EmbedderSpec, embeddings: EmbeddingMatrix) -> Array:
    """Return `embeddings` in the space where Euclidean distance ranks pairs as `spec.metric` does."""
    return embeddings if spec.metric == "euclidean" else l2_normalize(embeddings)


def copy_to_metric_space(spec: EmbedderSpec, embeddings: EmbeddingMatrix, mask: Array) -> Array:
    """Return `embeddings[mask]` in metric space. Normalize in chunks, to allocate only one copy."""
    selected = embeddings[mask]
    for chunk in iterate_chunks(*selected.shape):
        selected[chunk] = to_metric_space(spec, selected[chunk])
    return selected


def squared_distance_to_score(spec: EmbedderSpec, squared_distance: Array) -> Array:
    """Return 1 − distance if `spec.metric` is "euclidean", else the cosine similarity."""
    return 1 - np.sqrt(squared_distance.clip(0)) if spec.metric == "euclidean" else 1 - squared_distance / 2


def score_to_squared_distance(spec: EmbedderSpec, score: float) -> float:
    return (1 - score) ** 2 if spec.metric == "euclidean" else 2 * (1 - score)


def compute_pair_scores(spec: EmbedderSpec, first: Array, second: Array) -> Array:
    """Return the score of each row of `first` with the same row of `second`: (N, D) to (N,)."""
    return squared_distance_to_score(
        spec, ((to_metric_space(spec, first) - to_metric_space(spec, second)) ** 2).sum(axis=-1)
    )


def compute_squared_distances(first: Array, second: Array) -> Array:
    """Return the (N, M) squared Euclidean distances between `first`, (N, D), and `second`, (M, D)."""
    squared_distances = (-2 * first) @ second.T
    squared_distances += np.einsum("ij,ij->i", first, first)[:, None]
    squared_distances += np.einsum("ij,ij->i", second, second)
    return squared_distances


def group_indices(keys: Array) -> list[Array]:
    """Return the indices of each distinct value of `keys`, shape (N,), in sorted order of the values."""
    _, group_ids, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return np.split(np.argsort(group_ids, kind="stable"), np.cumsum(counts)[:-1])


def iterate_chunks(row_count: int, column_count: int) -> Iterator[slice]:
    """Yield slices of `row_count` rows, each with at most `MAX_CHUNK_ELEMENTS` elements or a single row."""
    chunk_size = max(1, MAX_CHUNK_ELEMENTS // max(column_count, 1))
    return (slice(start, min(start + chunk_size, row_count)) for start in range(0, row_count, chunk_size))


def compute_group_means(embeddings: EmbeddingMatrix, group_ids: Array) -> Array:
    """Return the (G, D) means of `embeddings`, (N, D). `group_ids`, (N,), must contain each of 0 to G − 1."""
    counts = np.bincount(group_ids)
    order = np.argsort(group_ids, kind="stable")
    means = np.empty((len(counts), embeddings.shape[1]), np.float32)
    for columns in iterate_chunks(embeddings.shape[1], len(embeddings)):
        means[:, columns] = np.add.reduceat(embeddings[order, columns], np.cumsum(counts) - counts) / counts[:, None]
    return means


def get_pooling_weights(quality: Array) -> Array:
    """Return the weight of each face in a mean embedding: its `quality`, or 1 if that is NaN."""
    return np.asarray(np.nan_to_num(quality, nan=1).clip(MIN_POOLING_WEIGHT))


def get_top_k_indices(scores: Array, count: int) -> Array:
    """Return the column indices of the `count` highest `scores`, (N, M), in each row, in descending order."""
    column_count = scores.shape[1]
    block_size = 64
    if column_count <= 8 * block_size * count:
        return _partition_top_k(scores, count)
    # The top k are in the k strided blocks with the highest maxima, which are cheaper to find than by a partition.
    block_count = column_count // block_size
    top_blocks = _partition_top_k(
        scores[:, : block_size * block_count].reshape(len(scores), block_size, block_count).max(axis=1), count
    )
    candidates = (top_blocks[:, :, None] + np.arange(block_size) * block_count).reshape(len(scores), -1)
    candidates = np.hstack([candidates, np.tile(np.arange(block_size * block_count, column_count), (len(scores), 1))])
    return np.take_along_axis(candidates, _partition_top_k(np.take_along_axis(scores, candidates, 1), count), 1)


def _partition_top_k(scores: Array, count: int) -> Array:
    count = min(count, scores.shape[1])
    best = np.argpartition(scores, -count, axis=1)[:, -count:]
    return np.take_along_axis(best, np.argsort(-np.take_along_axis(scores, best, 1), axis=1, kind="stable"), 1)
