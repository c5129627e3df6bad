"""Detection of near-duplicate faces by their embeddings: copies of one photo, and shots from one burst."""

import numpy as np

from facecli.core.records import Array, EmbeddingMatrix
from facecli.recognition.neighbors import find_nearest_neighbors
from facecli.recognition.similarity import iterate_chunks

# Fractions of the squared distance at which faces match, at quality 0 and 1: edits change low-quality embeddings more.
DUPLICATE_RADII = 0.4, 0.07
NEIGHBOR_COUNT = 4  # per face; larger sets of copies are connected through chains of neighbors


def find_neighbor_pairs(embeddings: EmbeddingMatrix, indices: Array) -> Array:
    """Return the (P, 2) unique pairs of each of `indices` and its nearest neighbors among them, lower index first.

    `embeddings`, (N, D), must be in metric space.
    """
    selected = embeddings if len(indices) == len(embeddings) else embeddings[indices]
    positions = np.arange(len(indices))
    neighbors = find_nearest_neighbors(
        selected, np.zeros(len(indices), np.float32), positions, positions, NEIGHBOR_COUNT + 1
    )
    return get_unique_pairs(indices[:, None], indices[neighbors])


def get_unique_pairs(first: Array, second: Array) -> Array:
    """Return the (P, 2) unique pairs of different indices from the broadcast arguments, lower index first."""
    lower = np.minimum(first, second).ravel()
    upper = np.maximum(first, second).ravel()
    base = upper.max(initial=0) + 1
    return np.column_stack(np.divmod(np.unique((lower * base + upper)[lower < upper]), base))


def compute_pair_distances(embeddings: EmbeddingMatrix, pairs: Array) -> Array:
    """Return the (P,) squared distances between the rows of `embeddings` that `pairs`, (P, 2), index."""
    distances = np.zeros(len(pairs), np.float32)
    for chunk in iterate_chunks(len(pairs), 16 * embeddings.shape[1]):
        difference = embeddings[pairs[chunk, 0]] - embeddings[pairs[chunk, 1]]
        distances[chunk] = np.vecdot(difference, difference)
    return distances


def find_duplicate_roots(
    embeddings: EmbeddingMatrix, quality: Array, match_distance: float, candidate_pairs: Array, known_pairs: Array
) -> Array:
    """Return for each of `embeddings`, (N, D), the lowest index among its near-duplicates and itself.

    `candidate_pairs`, (P, 2), are tested by their distance, and `known_pairs` are accepted without a test.
    `match_distance` is the squared distance at which faces of one identity match. A NaN `quality`, (N,), counts as 1.
    """
    radii = np.interp(np.nan_to_num(quality, nan=1), (0, 1), DUPLICATE_RADII) * match_distance

    def is_within_radius(pairs: Array) -> Array:
        return compute_pair_distances(embeddings, pairs) <= radii[pairs].max(axis=1)

    roots = find_component_roots(
        np.vstack([known_pairs, candidate_pairs[is_within_radius(candidate_pairs)]]), len(radii)
    )
    # A chain of near-duplicates can end at a distinct image, so limit the distance to the root too.
    (members,) = np.nonzero(roots != np.arange(len(roots)))
    distinct = members[~is_within_radius(np.column_stack([members, roots[members]])) & ~np.isin(members, known_pairs)]
    roots[distinct] = distinct
    return roots


def find_component_roots(pairs: Array, count: int) -> Array:
    """Return the lowest index in the connected component of each of `count` nodes, for the edges `pairs`, (N, 2).

    `scipy.sparse.csgraph` does the same, but importing it adds about 30% to the CPU time of clustering a small file.
    """
    roots = np.arange(count)
    while (roots[pairs[:, 0]] != roots[pairs[:, 1]]).any():
        np.minimum.at(roots, pairs.ravel(), roots[pairs].min(axis=1).repeat(2))
        roots = roots[roots]
    return roots
