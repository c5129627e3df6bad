"""The gallery: the enrolled identities, and the one function that scores a face against them.

    score(face, identity) = max over its prototypes of (similarity − offset) − cohort term of the face

Some faces resemble many identities, so scores are normalized as in adaptive score normalization (AS-norm), with the
other identities as the cohort. A cohort term is half of the excess, over what the calibration predicts, of the mean
score against the `COHORT_SIZE` nearest other identities. A prototype's offset is its identity's cohort term,
plus one decade for each factor of ten by which the identity outweighs the prototype, as in a mixture model.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Self

import numpy as np

from facecli.core.embedder_spec import EmbedderSpec
from facecli.core.errors import FacecliError
from facecli.core.records import Array, EmbeddingMatrix, Faces
from facecli.recognition.impostor_model import (
    SUSPECT_SCORE,
    ImpostorModel,
    compute_score_per_decade,
    extrapolate_impostor_score,
)
from facecli.recognition.prototypes import Prototypes
from facecli.recognition.similarity import get_top_k_indices, group_indices, iterate_chunks, squared_distance_to_score

# docs/identify.md gives the origin of each constant of the identification rule.
COHORT_SIZE = 10

MAX_SORTED_COLUMNS = 1000  # up to this width, sorting a row is faster than selecting its highest values
MAX_SAMPLE_SIZE = 20_000  # of held-out faces, and of cohort candidates; limits the time of an enrollment
SIMILARITY_TOLERANCE = 1e-4  # exceeds the rounding difference between two matrix products


@dataclass(frozen=True)
class Gallery:
    """K enrolled identities."""

    spec: EmbedderSpec
    names: Array  # (K,), sorted
    prototypes: Prototypes
    offsets: Array  # (P,)
    held_out_scores: Array = field(default_factory=lambda: np.empty(0, np.float32))  # see `ImpostorModel`
    cohorts: Array | None = None  # (K, `COHORT_SIZE` + 1), from `_find_identity_cohorts`; not stored in a classifier
    omitted_count: int = 0  # the identities that `select_identities` left out; they count in every statistic

    @classmethod
    def enroll(
        cls,
        spec: EmbedderSpec,
        faces: Faces,
        duplicate_identities: Iterable[tuple[str, str]] = (),
        hard_negative_count: int = 0,
    ) -> Self:
        """Enroll labeled `faces`, and measure their leave-one-identity-out scores.

        The faces of the label pairs in `duplicate_identities` match each other, and `hard_negative_count` more were
        excluded because they match another identity. They may show relatives, so omitting them would underestimate the
        FPIR. They may also be label errors, so each gets a `SUSPECT_SCORE`, whose effect is limited.
        """
        names, identity_ids = np.unique(faces.label, return_inverse=True)
        prototypes = Prototypes.from_faces(spec, faces, identity_ids)
        cohorts = _find_identity_cohorts(spec, prototypes.centroids, prototypes.centroids)
        gallery = cls._from_cohorts(spec, names, prototypes, cohorts)
        indices = np.random.default_rng(0).permutation(np.flatnonzero(faces.copy == 0))[:MAX_SAMPLE_SIZE]
        duplicate_ids = np.searchsorted(names, np.array(list(duplicate_identities), object).reshape(-1, 2))
        scores = gallery._score_held_out(faces.embedding[indices], identity_ids[indices], duplicate_ids, cohorts[:, -1])
        if len(scores):
            suspect_count = hard_negative_count + np.isin(identity_ids[indices], duplicate_ids).sum()
            scores = np.append(scores, np.full(suspect_count, SUSPECT_SCORE, np.float32))
        return replace(gallery, held_out_scores=-np.sort(-scores))

    @classmethod
    def from_prototypes(cls, spec: EmbedderSpec, names: Array, prototypes: Prototypes) -> Self:
        """Build a gallery without held-out scores."""
        return cls._from_cohorts(
            spec, names, prototypes, _find_identity_cohorts(spec, prototypes.centroids, prototypes.centroids)
        )

    @classmethod
    def _from_cohorts(cls, spec: EmbedderSpec, names: Array, prototypes: Prototypes, cohorts: Array) -> Self:
        offsets = _compute_cohort_terms(spec, cohorts[:, :-1], len(names))[prototypes.identity_ids]
        clusters = prototypes[len(names) :]
        weight_ratios = (prototypes.weights[clusters.identity_ids] / clusters.weights).clip(1)
        offsets[len(names) :] += compute_score_per_decade(spec) * np.log10(weight_ratios)
        return cls(spec, names, prototypes, offsets, cohorts=cohorts)

    @property
    def identity_count(self) -> int:
        return len(self.names) + self.omitted_count

    @property
    def impostor_model(self) -> ImpostorModel:
        return ImpostorModel(self.spec, self.identity_count, self.held_out_scores)

    def rename_identities(self, names: Array) -> Self:
        """Give the K identities new `names`. Equal names merge, and the name "" removes an identity."""
        rows = np.flatnonzero(names[self.prototypes.identity_ids] != "")
        new_names, first_rows, identity_ids = np.unique(
            names[self.prototypes.identity_ids[rows]], return_index=True, return_inverse=True
        )
        order = np.lexsort([identity_ids, np.isin(np.arange(len(rows)), first_rows, invert=True)])
        prototypes = replace(self.prototypes[rows[order]], identity_ids=identity_ids[order])
        return replace(self, names=new_names, prototypes=prototypes, offsets=self.offsets[rows[order]], cohorts=None)

    def replace_identities(self, names: Array, faces: Faces) -> Self:
        """Remove the identities in `names`, then enroll `faces`, whose labels are among `names`. One must remain.

        The prototypes and offsets are those of `enroll`, at a cost linear in K. The held-out scores are unchanged.
        """
        assert self.cohorts is not None
        is_removed = np.zeros(len(self.names), bool)
        is_removed[self._find_enrolled(names)[1]] = True
        added_names, added_ids = np.unique(faces.label, return_inverse=True)
        added = Prototypes.from_faces(self.spec, faces, added_ids) if faces else self.prototypes[:0]
        combined = _concat_prototypes(
            self.prototypes, replace(added, identity_ids=added.identity_ids + len(self.names))
        )
        all_names = np.concatenate([np.where(is_removed, "", self.names), added_names])
        gallery = type(self)(self.spec, all_names, combined, np.zeros(len(combined.means))).rename_identities(all_names)

        is_added = np.zeros(len(gallery.names), bool)
        is_added[np.searchsorted(gallery.names, added_names)] = True
        cohorts = np.full((len(gallery.names), COHORT_SIZE + 1), -np.inf, np.float32)
        cohorts[~is_added] = self.cohorts[~is_removed]
        # A cohort changes only if a removed or an added centroid reaches its lowest similarity.
        centroids = gallery.prototypes.centroids
        changed = _concat_prototypes(self.prototypes[np.flatnonzero(is_removed)], added[: len(added_names)])
        is_stale = is_added.copy()
        for chunk in iterate_chunks(len(changed.means), len(cohorts)):
            similarities = centroids.compute_similarities(self.spec, changed.means[chunk], changed.variances[chunk])
            is_stale |= similarities.max(axis=0) >= cohorts[:, -1] - SIMILARITY_TOLERANCE
        if is_stale.any():
            cohorts[is_stale] = _find_identity_cohorts(self.spec, centroids, centroids[is_stale])
        gallery = self._from_cohorts(self.spec, gallery.names, gallery.prototypes, cohorts)
        return replace(gallery, held_out_scores=self.held_out_scores)

    def find_nearest_identities(self, embeddings: EmbeddingMatrix, count: int) -> Array:
        """Return the (N, `count`) IDs of the identities with the highest scores for `embeddings`, (N, D)."""
        chunks = iterate_chunks(len(embeddings), len(self.offsets))
        return np.concatenate(
            [
                get_top_k_indices(self._subtract_offsets(self._compare_to_prototypes(embeddings[chunk])), count)
                for chunk in chunks
            ]
        )

    def select_identities(self, identity_ids: Array) -> Self:
        """Return the gallery of the sorted `identity_ids`. A face keeps its scores if its cohort is among them."""
        cluster_rows = np.flatnonzero(np.isin(self.prototypes.identity_ids[len(self.names) :], identity_ids))
        rows = np.append(identity_ids, len(self.names) + cluster_rows)
        prototypes = self.prototypes[rows]
        return type(self)(
            self.spec,
            self.names[identity_ids],
            replace(prototypes, identity_ids=np.searchsorted(identity_ids, prototypes.identity_ids)),
            self.offsets[rows],
            self.held_out_scores,
            omitted_count=self.identity_count - len(identity_ids),
        )

    def add_faces(self, faces: Faces) -> Self:
        """Pool `faces` into the centroids of their labels. Faces with other labels are ignored."""
        indices, identity_ids = self._find_enrolled(faces.label)
        return replace(self, prototypes=self.prototypes.add_faces(self.spec, faces[indices], identity_ids))

    def compute_scores(self, embeddings: EmbeddingMatrix, added_faces: Faces | None = None) -> Array:
        """Return the (N, K) normalized scores of `embeddings`, (N, D).

        `added_faces` are the same N faces, if they were given to `add_faces`. None is then compared with itself.
        """
        similarities = self._compare_to_prototypes(embeddings)
        if added_faces is not None:
            indices, identity_ids = self._find_enrolled(added_faces.label)
            similarities[indices, identity_ids] = self.prototypes.subtract_own_contribution(
                self.spec, similarities[indices, identity_ids], identity_ids, added_faces.quality[indices]
            )
        scores = self._subtract_offsets(similarities)
        scores -= _compute_cohort_terms(self.spec, _get_top_scores(scores)[:, 1:], self.identity_count)[:, None]
        return scores

    def compute_min_deductions(self) -> Array:
        """Return the (P,) minimum that `compute_scores` subtracts from a similarity to each prototype."""
        min_cohort_term = _compute_cohort_terms(self.spec, np.full((1, COHORT_SIZE), -np.inf), self.identity_count)
        return np.asarray(self.offsets + min_cohort_term)

    def compute_similarities(self, embeddings: EmbeddingMatrix) -> Array:
        """Return the (N, K) similarities of `embeddings`, (N, D), to each identity's nearest prototype."""
        return self.prototypes.reduce_to_identities(self._compare_to_prototypes(embeddings))

    def compute_paired_similarities(self, embeddings: EmbeddingMatrix, names: Array) -> Array:
        """Return the (N,) similarity of each of `embeddings` to the identity in `names`; NaN if it is not enrolled."""
        similarities = np.full(len(names), np.nan)
        sorted_rows = np.argsort(self.prototypes.identity_ids, kind="stable")
        bounds = np.append(0, np.bincount(self.prototypes.identity_ids).cumsum())
        enrolled_indices, identity_ids = self._find_enrolled(names)
        for group in group_indices(identity_ids) if len(identity_ids) else ():
            indices = enrolled_indices[group]
            identity_id = identity_ids[group[0]]
            prototypes = self.prototypes[sorted_rows[bounds[identity_id] : bounds[identity_id + 1]]]
            similarities[indices] = prototypes.compute_similarities(self.spec, embeddings[indices]).max(axis=1)
        return similarities

    def _compare_to_prototypes(self, embeddings: EmbeddingMatrix) -> Array:
        if embeddings.shape[1] != self.prototypes.means.shape[1]:
            raise FacecliError(f"embeddings of {embeddings.shape[1]} dimensions cannot be compared with the gallery's")
        return self.prototypes.compute_similarities(self.spec, embeddings)

    def _find_enrolled(self, labels: Array) -> tuple[Array, Array]:
        """Return the indices of the `labels` that are enrolled, and their identity IDs."""
        (indices,) = np.nonzero(labels != "")
        identity_ids = np.searchsorted(self.names, labels[indices]).clip(max=len(self.names) - 1)
        is_enrolled = self.names[identity_ids] == labels[indices]
        return indices[is_enrolled], identity_ids[is_enrolled]

    def _subtract_offsets(self, similarities: Array) -> Array:
        """Return each identity's highest similarity minus offset: (N, P) to (N, K). It overwrites `similarities`."""
        similarities -= self.offsets
        return self.prototypes.reduce_to_identities(similarities)

    def _score_held_out(
        self, embeddings: EmbeddingMatrix, identity_ids: Array, duplicate_ids: Array, substitute_scores: Array
    ) -> Array:
        """Return each enrolled face's highest score in a gallery without its identity and that identity's duplicates.

        `substitute_scores`, (K,), are the scores that enter each identity's cohort when a member leaves it.
        """
        centroids = self.prototypes.centroids
        top_scores = [np.empty(0, np.float32)]
        for chunk in iterate_chunks(len(embeddings), len(self.offsets)):
            own_ids = identity_ids[chunk]
            scores = self._subtract_offsets(self._compare_to_prototypes(embeddings[chunk]))
            scores[np.arange(len(scores)), own_ids] = -np.inf
            for identity_id, duplicate_id in (*duplicate_ids, *duplicate_ids[:, ::-1]):
                scores[own_ids == identity_id, duplicate_id] = -np.inf
            nearest = _get_top_scores(scores)
            nearest_ids = scores.argmax(axis=1)
            squared_distances = ((centroids.means[own_ids] - centroids.means[nearest_ids]) ** 2).sum(axis=1)
            squared_distances += centroids.variances[own_ids] + centroids.variances[nearest_ids]
            # The held-out identity must not count in the cohort term of the identity that it is scored against.
            excess = (squared_distance_to_score(self.spec, squared_distances) - substitute_scores[nearest_ids]).clip(0)
            cohort_terms = _compute_cohort_terms(self.spec, nearest[:, 1:], len(self.names))
            top_scores.append(nearest[:, 0] - cohort_terms + excess / COHORT_SIZE / 2)
        scores = np.concatenate(top_scores)
        return np.asarray(scores[np.isfinite(scores)], np.float32)


def _get_top_scores(scores: Array) -> Array:
    """Return the `COHORT_SIZE` + 1 highest of `scores`, (N, K), in descending order, padded with -inf."""
    top_scores = np.full((len(scores), COHORT_SIZE + 1), -np.inf, np.float32)
    if scores.shape[1] > MAX_SORTED_COLUMNS:
        scores = np.take_along_axis(scores, get_top_k_indices(scores, COHORT_SIZE + 1), 1)
    top_scores[:, : scores.shape[1]] = np.sort(scores)[:, : -COHORT_SIZE - 2 : -1]
    return top_scores


def _get_median_score(spec: EmbedderSpec) -> float:
    return float(extrapolate_impostor_score(spec, 0.5))


def _compute_cohort_terms(spec: EmbedderSpec, cohort_scores: Array, identity_count: int) -> Array:
    """Return the (N,) terms of `cohort_scores`, (N, C). The median impostor score replaces lower and missing scores."""
    expected_scores = extrapolate_impostor_score(spec, (np.arange(1, COHORT_SIZE + 1) / identity_count).clip(max=0.5))
    excess = cohort_scores.clip(_get_median_score(spec)).mean(axis=1) - expected_scores.mean()
    return np.asarray(excess / 2, np.float32)


def _concat_prototypes(first: Prototypes, second: Prototypes) -> Prototypes:
    return Prototypes(
        *(np.concatenate([getattr(first, column.name), getattr(second, column.name)]) for column in fields(first))
    )


def _find_identity_cohorts(spec: EmbedderSpec, centroids: Prototypes, queries: Prototypes) -> Array:
    """Return the (Q, `COHORT_SIZE` + 1) highest similarities of each of `queries` to the other `centroids`."""
    candidates = centroids[:: math.ceil(len(centroids.means) / MAX_SAMPLE_SIZE)]
    cohorts = []
    for chunk in iterate_chunks(len(queries.means), len(candidates.means)):
        similarities = candidates.compute_similarities(spec, queries.means[chunk], queries.variances[chunk])
        similarities[queries.identity_ids[chunk, None] == candidates.identity_ids] = -np.inf
        cohorts.append(_get_top_scores(similarities))
    return np.concatenate(cohorts).clip(_get_median_score(spec))
