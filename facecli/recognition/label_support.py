"""Whether groups of faces, such as the photos of each directory, are one identity each."""

from dataclasses import dataclass

import numpy as np

from facecli.core.embedder_spec import EmbedderSpec
from facecli.core.records import Array, EmbeddingMatrix
from facecli.recognition.similarity import compute_squared_distances, squared_distance_to_score, to_metric_space

MIN_SUPPORT = 0.5
OVERLAP_WEIGHT = 2  # two people who recur in an album give an overlap of 0.3 to 0.5, and wrong labels far less
MAX_GROUP_WEIGHT = 4  # in faces, so that one large group does not decide for all
PRIOR_WEIGHT = 2.5  # in consistent faces, so that one false non-match in a tiny set does not decide
MIN_MIXED_GROUP_SIZE = 5
MAX_MIXED_MATCH_RATE = 1 / 3


@dataclass(frozen=True)
class LabelSupport:
    consistency: float  # the fraction of the groups in which one person has more than half of the faces
    overlap: float  # the fraction of the pairs from different groups that match
    mixed_groups: Array  # the IDs of the groups in which no face matches `MAX_MIXED_MATCH_RATE` of the others

    @property
    def is_sufficient(self) -> bool:
        return self.consistency - OVERLAP_WEIGHT * self.overlap >= MIN_SUPPORT


def measure_label_support(spec: EmbedderSpec, embeddings: EmbeddingMatrix, group_ids: Array) -> LabelSupport:
    """Compare all pairs of `embeddings`, (N, D), at the verification threshold. `group_ids` is (N,), from 0.

    Groups of one face count only toward the overlap. With no evidence, the labels are supported.
    """
    vectors = to_metric_space(spec, embeddings)
    is_match = (
        squared_distance_to_score(spec, compute_squared_distances(vectors, vectors)) >= spec.calibration.threshold
    )
    np.fill_diagonal(is_match, False)
    is_same_group = group_ids[:, None] == group_ids
    sizes = is_same_group.sum(axis=1)
    match_counts = (is_match & is_same_group).sum(axis=1)
    has_majority = np.isin(group_ids, group_ids[2 * (match_counts + 1) > sizes])
    weights = sizes.clip(max=MAX_GROUP_WEIGHT) / sizes
    consistency = (weights[has_majority & (sizes > 1)].sum() + PRIOR_WEIGHT) / (weights[sizes > 1].sum() + PRIOR_WEIGHT)
    overlap = weights @ (is_match & ~is_same_group) @ weights / max(weights @ ~is_same_group @ weights, 1)
    mixed_groups = np.setdiff1d(
        group_ids[sizes >= MIN_MIXED_GROUP_SIZE], group_ids[match_counts / (sizes - 1).clip(1) >= MAX_MIXED_MATCH_RATE]
    )
    return LabelSupport(float(consistency), float(overlap), mixed_groups)
