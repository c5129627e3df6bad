"""Training, validation and test splits that keep related rows together."""

import math

import numpy as np

from facecli.core.embeddings import Embeddings
from facecli.core.records import Array
from facecli.recognition.similarity import group_indices

TRAIN, VALIDATION, TEST = range(3)
PAIR_FOLD_COUNT = 7


def shuffle_groups(groups: Array, seed: int) -> Array:
    """Return, for each row, its group's position in a random order, in [0, 1)."""
    _, first, inverse = np.unique(groups, return_index=True, return_inverse=True)
    by_first_row = first.argsort().argsort()  # so that the groups' names do not matter
    return np.random.default_rng(seed).permutation(len(first))[by_first_row][inverse] / max(len(first), 1)


def assign_group_folds(groups: Array, fold_count: int, seed: int) -> Array:
    """Return each row's fold index. Rows of one group stay together."""
    return (shuffle_groups(groups, seed) * fold_count + 1e-9).astype(int)


def split_by_group(groups: Array, fraction: float, seed: int, min_groups: int = 1) -> tuple[Array, Array]:
    """Return training and validation indices. Rows of one group stay together.

    Each side gets at least `min_groups` groups. Where there are too few for that, none is held out.
    """
    positions, rank = np.unique(shuffle_groups(groups, seed), return_inverse=True)
    validation_count = np.clip((positions < fraction).sum(), min_groups, len(positions) - min_groups)
    is_validation = rank < (validation_count if fraction and len(positions) >= 2 * min_groups else 0)
    return np.flatnonzero(~is_validation), np.flatnonzero(is_validation)


def split_embedder_faces(labels: Array, fraction: float, seed: int) -> tuple[Array, Array]:
    """Return training indices, and validation indices sorted by label. Each subset needs at least two identities."""
    labeled = np.flatnonzero(labels != "")
    unlabeled = np.flatnonzero(labels == "")
    validation = np.concatenate(
        [
            labeled[split_by_group(labels[labeled].astype(str), fraction, seed, 2)[1]],
            unlabeled[split_by_group(unlabeled, fraction, seed)[1]],
        ]
    )
    return np.setdiff1d(np.arange(len(labels)), validation), validation[np.argsort(labels[validation], kind="stable")]


def split_within_identities(embeddings: Embeddings, fraction: float, seed: int) -> Array:
    """Return each face's subset. An identity gives `fraction` of its images to each of test and validation, and keeps
    one to train on. Copies follow their source."""
    rng = np.random.default_rng(seed)
    subsets = np.full(len(embeddings), TRAIN)
    for indices in group_indices(embeddings.faces.label):
        paths, source = np.unique(embeddings.path[indices], return_inverse=True)
        count = len(paths)
        # Stochastic rounding keeps the expected counts unbiased.
        test_count, validation_count = (math.floor(fraction * count + rng.random()) for _ in range(2))
        positions = np.repeat([TEST, VALIDATION, TRAIN], [test_count, validation_count, count])[: count - 1]
        subsets[indices] = rng.permutation(np.append(positions, TRAIN))[source]
    return subsets


def split_pairs(identity_pairs: Array, fraction: float, seed: int) -> tuple[Array, Array]:
    """Return training and validation indices. A pair with an identity from each subset is in neither.

    Paired identities are assigned to the same subset where possible, so that few pairs are dropped.
    """
    from scipy.sparse import coo_array, csgraph

    rng = np.random.default_rng(seed)
    shuffled = rng.permutation(identity_pairs.max() + 1)[identity_pairs]
    graph = coo_array((np.ones(len(identity_pairs)), shuffled.T), shape=(identity_pairs.max() + 1,) * 2).tocsr()
    # Connected components are shuffled. If they were sorted by size, the held-out pairs could all be of one class.
    count, component = csgraph.connected_components(graph, directed=False)
    order = np.lexsort((csgraph.reverse_cuthill_mckee(graph).argsort(), rng.permutation(count)[component]))
    position = order.argsort()[shuffled]
    is_validation = position < np.sort(position.max(axis=1))[int(fraction * len(identity_pairs))]
    return np.flatnonzero(~is_validation.any(axis=1)), np.flatnonzero(is_validation.all(axis=1))


def split_identities[T](identities: list[T], multi_image_count: int, fraction: float) -> tuple[list[T], list[T]]:
    """Return the training and held-out `identities`, of which the first `multi_image_count` have several images.

    Unless `fraction` is 0, each subset gets at least two of those.
    """
    multi_image = identities[:multi_image_count]
    single_image = identities[multi_image_count:]
    multi_end = min(max(2, round(fraction * multi_image_count)), multi_image_count - 2) if fraction else 0
    single_end = round(fraction * len(single_image))
    return multi_image[multi_end:] + single_image[single_end:], multi_image[:multi_end] + single_image[:single_end]


def split_pairs_into_folds(identity_pairs: Array, is_genuine: Array, seed: int) -> list[tuple[Array, Array]]:
    """Return masks of the pairs to fit on and to score. An impostor pair can span two folds, so two are held out."""
    genuine_counts = np.bincount(identity_pairs[is_genuine, 0], minlength=identity_pairs.max() + 1)
    # Identities are assigned round-robin by their number of genuine pairs, so that the folds are balanced.
    order = np.lexsort((np.random.default_rng(seed).random(len(genuine_counts)), genuine_counts))
    folds = order.argsort()[identity_pairs] % PAIR_FOLD_COUNT
    # A pair within one fold is scored when that fold and the next are held out.
    scored_by = np.sort([folds[:, 0], (folds[:, 1] + (folds[:, 0] == folds[:, 1])) % PAIR_FOLD_COUNT], axis=0).T
    return [
        (~np.isin(folds, held_out).any(axis=1), (scored_by == held_out).all(axis=1))
        for held_out in np.unique(scored_by, axis=0)
    ]
