"""The label audit: near-duplicates within a label, mislabeled faces, and one person under two labels.

Enrollment, calibration and the data set audit all use it.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from facecli.core.embedder_spec import EmbedderSpec
from facecli.core.records import Array, EmbeddingMatrix, Faces
from facecli.recognition.duplicates import find_component_roots, find_duplicate_roots, find_neighbor_pairs
from facecli.recognition.identity_matching import IdentityStatistics, ScoreScale, find_matching_identities
from facecli.recognition.impostor_model import DEFAULT_PAIR_FAR
from facecli.recognition.neighbors import find_nearest_neighbors
from facecli.recognition.similarity import (
    compute_squared_distances,
    group_indices,
    squared_distance_to_score,
    to_metric_space,
)

MISLABEL_MARGIN = 2.0  # in decades of the false match rate; chosen on CelebA and ORL
OWN_LABEL_FMR = 3e-2  # a face below the score at this rate does not match its label; chosen on CelebA and ORL
OUTLIER_MARGIN = 8.0  # decades below its label's median score; it matters for very consistent labels only
OTHER_LABEL_FMR = 1e-2  # that a face matches any other label by chance
MAX_REFERENCE_FACES = 200  # per label


@dataclass(frozen=True)
class Mislabel:
    """A face that does not match the other faces with its label, or that matches another label much better."""

    index: int
    score: float  # against the other faces with its label
    other_index: int  # the most typical face of the label that it matches, or else of its own label
    matches_other: bool
    is_certain: bool  # most of the remaining faces with its label match each other


@dataclass(frozen=True)
class IdentityMatch:
    """Two labels that are one person. Each is given by the index of its most typical face."""

    index: int
    other_index: int
    score: float  # the mean score between their faces


@dataclass(frozen=True)
class LabelAudit:
    """The findings for N faces. An unlabeled face is an identity of its own, and has no finding."""

    scale: ScoreScale
    duplicate_of: Array  # (N,): the first near-duplicate with the same label, or the face's own index
    mislabels: list[Mislabel]  # in ascending order of score
    identity_matches: list[IdentityMatch]  # in descending order of score; `index` is of the label with fewer faces
    merged_labels: Array  # (N,): the labels after matching identities take the one with the most faces
    identities: IdentityStatistics  # of the K identities, before merging, without duplicates and mislabels
    typical_indices: Array  # (K,): each identity's face that is nearest to its centroid


def audit_labels(spec: EmbedderSpec, faces: Faces) -> LabelAudit:
    """Audit the labels of `faces`, which must not be empty or contain augmented copies."""
    embeddings = to_metric_space(spec, faces.embedding)
    labels = faces.identity
    is_labeled = labels != ""
    labeled_indices = np.flatnonzero(is_labeled)
    label_ids = np.unique(labels[labeled_indices], return_inverse=True)[1]
    groups = [labeled_indices[group] for group in group_indices(label_ids) if len(group)]
    scale = ScoreScale.fit(spec, embeddings[[indices[0] for indices in groups]])

    no_pairs = np.empty((0, 2), int)
    pairs = np.vstack([no_pairs, *(find_neighbor_pairs(embeddings, indices) for indices in groups if len(indices) > 1)])
    duplicate_of = find_duplicate_roots(embeddings, faces.quality, scale.match_distance, pairs, no_pairs)
    is_distinct = duplicate_of == np.arange(len(faces))

    groups = [indices[is_distinct[indices]] for indices in groups]
    mislabels = _find_mislabels(scale, embeddings, groups)
    is_trusted = is_distinct.copy()
    is_trusted[[mislabel.index for mislabel in mislabels if mislabel.is_certain]] = False
    groups = [indices[is_trusted[indices]] for indices in groups]
    identities, typical_indices = _summarize_groups(embeddings, [*groups, *np.argwhere(~is_labeled)])

    matches, target_ids = _match_labels(scale, identities, typical_indices, len(groups))
    merged_labels = labels.copy()
    merged_labels[labeled_indices] = labels[typical_indices[target_ids]][label_ids]
    mislabel_by_root = {
        mislabel.index: mislabel
        for mislabel in mislabels
        if not mislabel.matches_other or merged_labels[mislabel.index] != merged_labels[mislabel.other_index]
    }
    mislabels = [  # a copy of a mislabeled face is mislabeled too
        replace(mislabel_by_root[root], index=index)
        for index, root in enumerate(duplicate_of.tolist())
        if root in mislabel_by_root
    ]
    mislabels.sort(key=lambda mislabel: mislabel.score)
    return LabelAudit(scale, duplicate_of, mislabels, matches, merged_labels, identities, typical_indices)


def find_shared_identities(audit: LabelAudit, other_audit: LabelAudit) -> list[IdentityMatch]:
    """Return the best match in `other_audit` of each identity in `audit` that has one, in descending order of score."""
    identity_count = len(audit.typical_indices)
    identities = IdentityStatistics.concat(audit.identities, other_audit.identities)
    scale = max(audit.scale, other_audit.scale, key=lambda scale: scale.base_score)
    pairs, scores = find_matching_identities(
        scale, identities, np.arange(identity_count), np.arange(identity_count, len(identities.centroids))
    )
    typical_indices = np.concatenate([audit.typical_indices, other_audit.typical_indices])
    best_indices = np.sort(np.unique(pairs[:, 0], return_index=True)[1])
    return _make_matches(typical_indices[pairs[best_indices]], scores[best_indices])


def _make_matches(face_pairs: Array, scores: Array) -> list[IdentityMatch]:
    return list(map(IdentityMatch, face_pairs[:, 0].tolist(), face_pairs[:, 1].tolist(), scores.tolist(), strict=True))


def _summarize_groups(embeddings: EmbeddingMatrix, groups: list[Array]) -> tuple[IdentityStatistics, Array]:
    """Return the statistics of `groups`, which are non-empty index arrays, and the most typical face of each."""
    sizes = np.array(list(map(len, groups)))
    indices = np.concatenate(groups)
    identities = IdentityStatistics.from_faces(embeddings[indices], np.arange(len(groups)).repeat(sizes))
    typical_indices = indices[np.cumsum(sizes) - 1]
    for group_id in np.flatnonzero(sizes > 2):
        distances = compute_squared_distances(embeddings[groups[group_id]], identities.centroids[[group_id]])
        typical_indices[group_id] = groups[group_id][distances.argmin()]
    return identities, typical_indices


def _match_labels(
    scale: ScoreScale, identities: IdentityStatistics, typical_indices: Array, label_count: int
) -> tuple[list[IdentityMatch], Array]:
    """Match the first `label_count` identities. Return the matches, and the ID that each of them merges into."""
    # In this order, the lowest position in a set of matching identities is that with the most faces.
    order = np.argsort(-identities.face_counts[:label_count], kind="stable")
    pairs, scores = find_matching_identities(scale, identities, np.arange(label_count), np.arange(label_count))
    positions = order.argsort()
    pairs = np.sort(positions[pairs], axis=1)
    unique_indices = np.sort(np.unique(pairs, axis=0, return_index=True)[1])
    matches = _make_matches(typical_indices[order[pairs[unique_indices, ::-1]]], scores[unique_indices])
    return matches, order[find_component_roots(pairs, label_count)[positions]]


def _compute_label_scores(spec: EmbedderSpec, embeddings: EmbeddingMatrix) -> Array:
    """Return the score of each of one label's `embeddings`, (N, D), against the others. It is infinite if N is 1."""
    if len(embeddings) < 2:
        return np.full(len(embeddings), np.inf)
    references = embeddings[:: math.ceil(len(embeddings) / MAX_REFERENCE_FACES)]
    # Skip the face itself and the nearest fifth, which may have the same label error.
    rank = 1 + len(references) // 5
    return squared_distance_to_score(spec, np.sort(compute_squared_distances(embeddings, references))[:, rank])


def _find_mislabels(scale: ScoreScale, embeddings: EmbeddingMatrix, groups: list[Array]) -> list[Mislabel]:
    """Return the mislabeled faces among `groups`, which hold the indices of each label's distinct faces."""
    scores = np.full(len(embeddings), np.inf)
    for indices in groups:
        scores[indices] = _compute_label_scores(scale.spec, embeddings[indices])
    if np.isinf(scores).all():
        return []
    identities, typical_indices = _summarize_groups(embeddings, groups)
    matched_ids = _match_other_labels(scale, embeddings, groups, identities, scores)
    score_range = scale.get_score_at_fmr(OWN_LABEL_FMR), scale.get_score_at_fmr(DEFAULT_PAIR_FAR)
    may_be_suspect = (matched_ids >= 0) | (scores < score_range[1])
    mislabels = []
    for group_id, indices in enumerate(groups):
        if not may_be_suspect[indices].any():
            continue
        min_score = np.clip(np.median(scores[indices]) - OUTLIER_MARGIN * scale.score_per_decade, *score_range)
        if (matched_ids[indices] < 0).all() and (scores[indices] >= min_score).all():
            continue
        # Score again without the faces of other labels, so that such a face does not implicate a correct one.
        remaining = indices[matched_ids[indices] < 0]
        remaining_scores = _compute_label_scores(scale.spec, embeddings[remaining])
        is_consistent = remaining_scores >= min_score
        is_certain = bool(2 * is_consistent.sum() > len(remaining))
        mislabels += [
            Mislabel(int(index), float(scores[index]), int(typical_indices[matched_ids[index]]), True, is_certain)
            for index in indices[matched_ids[indices] >= 0]
        ]
        if len(remaining):
            reference = typical_indices[group_id] if is_certain else remaining[remaining_scores.argmax()]
            mislabels += [
                Mislabel(int(index), float(score), int(reference), False, is_certain)
                for index, score in zip(remaining[~is_consistent], remaining_scores[~is_consistent], strict=True)
                if index != reference
            ]
    return mislabels


def _match_other_labels(
    scale: ScoreScale, embeddings: EmbeddingMatrix, groups: list[Array], identities: IdentityStatistics, scores: Array
) -> Array:
    """Return for each face the index of the group that it matches `MISLABEL_MARGIN` above its own `scores`, or -1.

    Its own score must be below the midpoint of the base score and the median score, and the other above it. A face that
    matches its own label well is not mislabeled, however similar to another label it is.
    """
    matched_ids = np.full(len(embeddings), -1)
    midpoint = (scale.base_score + np.median(scores[np.isfinite(scores)])) / 2
    (indices,) = np.nonzero(scores < midpoint)
    if not len(indices) or len(groups) < 2:
        return matched_ids
    own_ids = np.zeros(len(embeddings), int)
    own_ids[np.concatenate(groups)] = np.arange(len(groups)).repeat(identities.face_counts)
    probes = IdentityStatistics.from_faces(embeddings[indices], np.arange(len(indices)))
    combined = IdentityStatistics.concat(identities, probes)
    probe_ids = len(groups) + np.arange(len(indices))
    neighbor_ids = find_nearest_neighbors(combined.centroids, combined.variances, probe_ids, np.arange(len(groups)), 2)
    nearest_ids = np.where(neighbor_ids[:, 0] == own_ids[indices], neighbor_ids[:, 1], neighbor_ids[:, 0])
    other_scores = combined.compute_mean_scores(scale.spec, np.column_stack([probe_ids, nearest_ids]))
    min_scores = np.maximum(
        scores[indices] + MISLABEL_MARGIN * scale.score_per_decade,
        max(midpoint, scale.get_score_at_fmr(OTHER_LABEL_FMR / len(groups))),
    )
    is_match = (other_scores >= min_scores) & (nearest_ids < len(groups)) & (nearest_ids != own_ids[indices])
    matched_ids[indices[is_match]] = nearest_ids[is_match]
    return matched_ids
