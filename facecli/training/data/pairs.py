"""Image pairs for training and testing, in subsets with disjoint identities."""

import logging
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from facecli.core.errors import FacecliError
from facecli.core.identity import get_identity_key
from facecli.core.pair_identities import infer_identities
from facecli.core.pairs import Pair
from facecli.core.records import Array
from facecli.recognition.impostor_model import get_min_impostor_count
from facecli.training.data.splits import split_identities

# Doddington's rule of 30: with 30 independent errors, the true rate is within 30% of the measured, at 90% confidence.
TARGET_FALSE_MATCH_COUNT = 30

type PathsByIdentity = Sequence[Sequence[str]]  # each identity's image paths

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PairConfig:
    held_out_fraction: float = 0
    fold_count: int = 10
    max_pairs_per_identity: int = 20  # genuine pairs
    impostor_count: int = 0  # the minimum per group, if that many exist; there is otherwise one per genuine pair
    groups: Mapping[str, str] = field(default_factory=dict)  # by identity key
    seed: int = 0


def make_pairs(paths_by_name: Mapping[str, Sequence[str]], config: PairConfig) -> tuple[list[Pair], list[Pair]]:
    """Return the training pairs and the held-out pairs, each in folds. No pair spans two groups."""
    rng = np.random.default_rng(config.seed)
    names = sorted(paths_by_name)
    # Identities with one image come last, so that those with genuine pairs are spread evenly over the folds.
    names = sorted(
        (names[index] for index in rng.permutation(len(names))), key=lambda name: len(paths_by_name[name]) < 2
    )
    multi_image_count = sum(len(paths) > 1 for paths in paths_by_name.values())
    if multi_image_count < (min_identities := 4 if config.held_out_fraction else 2):
        raise FacecliError(
            f"pairs need {min_identities} people with two photos or more, and there are {multi_image_count}; "
            "give a directory that has a subdirectory per person"
        )
    if config.groups and (ungrouped := [name for name in names if get_identity_key(name) not in config.groups]):
        log.warning("%d of %d people have no group, such as %r", len(ungrouped), len(names), min(ungrouped))

    def make_subset_pairs(subset_names: Sequence[str]) -> list[Pair]:
        identities_by_group = defaultdict(list)
        for name in subset_names:
            identities_by_group[config.groups.get(get_identity_key(name), "")].append(paths_by_name[name])
        return [
            pair
            for group, identities in sorted(identities_by_group.items())
            for pair in _iterate_group_pairs(identities, group, config, rng)
        ]

    training, held_out = split_identities(names, multi_image_count, config.held_out_fraction)
    return make_subset_pairs(training), make_subset_pairs(held_out)


def get_target_impostor_count(far: float) -> int:
    return get_min_impostor_count(far / TARGET_FALSE_MATCH_COUNT)


def validate_impostor_count(pairs: Sequence[Pair], far: float, description: str) -> None:
    """Raise FacecliError if `pairs` cannot measure the FMR `far`, and warn of each group that measures it roughly."""
    counts = Counter(pair.group for pair in pairs if not pair.same)
    if counts.total() < get_min_impostor_count(far):
        raise FacecliError(
            f"the {description} give {counts.total()} impostor pairs, and `far={far:g}` needs "
            f"{get_min_impostor_count(far)}; add people or photos"
        )
    for group in sorted({pair.group for pair in pairs}):
        if counts[group] < get_target_impostor_count(far):
            log.warning(
                "the %s give only %d impostor pairs; a precise measurement of `far=%g` needs %d",
                f"{description} of group {group!r}" if group else description,
                counts[group],
                far,
                get_target_impostor_count(far),
            )


def _iterate_group_pairs(
    identities: PathsByIdentity, group: str, config: PairConfig, rng: np.random.Generator
) -> Iterator[Pair]:
    folds = _split_into_folds(identities, config)
    for fold, members in enumerate(folds):
        genuine_pairs = [
            pair
            for paths in members
            for pair in islice(_iterate_genuine_pairs(paths, rng), config.max_pairs_per_identity)
        ]
        impostor_count = max(len(genuine_pairs), math.ceil(config.impostor_count / len(folds)))
        impostor_pairs = islice(_iterate_impostor_pairs(members, rng), impostor_count)
        yield from (Pair(*pair, True, group, fold) for pair in genuine_pairs)
        yield from (Pair(*pair, False, group, fold) for pair in impostor_pairs)


def _split_into_folds(identities: PathsByIdentity, config: PairConfig) -> list[PathsByIdentity]:
    """Return the most folds that each have two identities with genuine pairs, and their part of the impostor pairs."""
    for fold_count in range(min(config.fold_count, sum(len(paths) > 1 for paths in identities) // 2), 1, -1):
        folds = [identities[fold::fold_count] for fold in range(fold_count)]
        if fold_count * min(map(_count_impostor_pairs, folds)) >= config.impostor_count:
            return folds
    return [identities]


def _count_impostor_pairs(identities: PathsByIdentity) -> int:
    return math.comb(sum(map(len, identities)), 2) - sum(math.comb(len(paths), 2) for paths in identities)


def _iterate_genuine_pairs(paths: Sequence[str], rng: np.random.Generator) -> Iterator[tuple[str, str]]:
    """Yield every pair of `paths` once, in an order that uses all images evenly."""
    order = [paths[index] for index in rng.permutation(len(paths))]
    for step in range(1, len(order)):
        yield from zip(order, order[step:], strict=False)


def _iterate_impostor_pairs(identities: PathsByIdentity, rng: np.random.Generator) -> Iterator[tuple[str, str]]:
    """Yield every impostor pair once, in rounds that each take one pair from every two identities that have one left.

    Pairs of the same two identities have correlated scores, so this order gives the most precise FMR at any length.
    """
    shuffled = [identities[index] for index in rng.permutation(len(identities))]
    # The offsets select the pair of images with which two identities start.
    dyads: Iterable[tuple[Sequence[str], Sequence[str], int]] = (
        (first, second, int(rng.integers(len(first) * len(second))))
        for step in range(1, len(shuffled))
        for first, second in zip(shuffled, shuffled[step:], strict=False)
    )
    round_index = 0
    while dyads:
        remaining_dyads = []
        for first, second, offset in dyads:
            shift, index = divmod((offset + round_index) % (len(first) * len(second)), len(first))
            yield first[index], second[(index + shift) % len(second)]
            if round_index + 1 < len(first) * len(second):
                remaining_dyads.append((first, second, offset))
        dyads = remaining_dyads
        round_index += 1


def infer_pair_identities(pairs: Sequence[Pair]) -> Array:
    """Return the identity indices of `pairs`, shape (N, 2)."""
    pair_paths = [(os.path.abspath(pair.first), os.path.abspath(pair.second)) for pair in pairs]
    paths, path_indices = np.unique(pair_paths, return_inverse=True)
    return infer_identities(paths.tolist(), path_indices, np.array([bool(pair.same) for pair in pairs]))
