"""Open-set identification: the one rule by which every command names a face.

1. `Classifier.compute_margins` gives each identity's score minus the threshold, in decades.
2. High-confidence faces join their identity's centroid as pseudo-labels, and all faces are scored again.
3. Among the faces of one photo, a name goes to the one with the highest margin.
4. A face's score is sigmoid(margin − max(0, runner-up's margin + `MIN_TOP2_MARGIN`)).
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from facecli.core.numeric import round_for_output, sigmoid
from facecli.core.records import IGNORED, LOW_QUALITY, OK, UNKNOWN, Array, Faces
from facecli.recognition.classifier import MIN_TOP2_MARGIN, Classifier
from facecli.recognition.probe_filter import ProbeFilter
from facecli.recognition.quality_threshold import passes_quality_threshold
from facecli.recognition.score_fusion import TOP_K, rank_identities
from facecli.recognition.similarity import group_indices
from facecli.recognition.user_labels import UserLabels

ACCEPTANCE_SCORE = 0.5  # the score at the threshold


@dataclass(frozen=True)
class IdentificationResult:
    """The candidate identities and scores of N faces."""

    top: Array  # N×5: the labels of the nearest identities, in descending order of score
    top_scores: Array = field(repr=False)  # N×5, in [0, 1]; NaN if the face or the label is excluded
    status: Array  # "ok", or the reason why the face has no scores
    similarities: Array = field(repr=False)  # to the first of `top`, in the embedder's units; NaN without a score

    @classmethod
    def make_unknown(cls, face_count: int) -> Self:
        """Return the result of `face_count` faces against an empty gallery."""
        no_scores = np.full((face_count, 1), np.nan)
        return cls(np.full((face_count, 1), "", object), no_scores, np.full(face_count, OK, object), no_scores[:, 0])

    def __getitem__(self, indices: Array) -> Self:
        return type(self)(self.top[indices], self.top_scores[indices], self.status[indices], self.similarities[indices])

    @property
    def scores(self) -> Array:
        return self.top_scores[:, 0]

    @property
    def is_scored(self) -> Array:
        return np.asarray(self.status == OK)

    @property
    def named(self) -> Array:
        return self.scores >= ACCEPTANCE_SCORE

    @property
    def labels(self) -> Array:
        return np.where(self.named, self.top[:, 0], UNKNOWN)

    def get_ranked_labels(self) -> list[list[str]]:
        """Return each face's top five labels, with `unknown` inserted after those that reach the threshold."""
        accepted_counts = (self.top_scores >= ACCEPTANCE_SCORE).sum(axis=1)
        return [
            [*names[:count], UNKNOWN, *names[count:]][:TOP_K]
            for names, count in zip(self.top, accepted_counts, strict=True)
        ]


def identify_probes(
    classifiers: Sequence[Classifier],
    faces: Sequence[Faces],
    paths: Array | None = None,
    *,
    weights: Sequence[float] | None = None,
    min_quality: float | None = None,
    user_labels: UserLabels | None = None,
    adapt: bool = True,
    probe_filter: ProbeFilter | None = None,
) -> IdentificationResult:
    """Identify N faces. `faces` has them once for each of `classifiers`, from that classifier's embedder.

    `paths`, (N,), are their media files; None means that they are all in one image. `weights` are the classifiers'
    voting weights. `adapt` enables pseudo-labels. A face in `user_labels` gets its confirmed name with the score 1, and
    never a rejected one. `probe_filter` requires a single classifier. The faces that it excludes, which cannot be
    identified, get the score 0 and empty names.
    """
    face_count = len(faces[0])
    user_labels = user_labels or UserLabels(face_count)
    passes_quality = np.any([passes_quality_threshold(probes, min_quality) for probes in faces], axis=0)
    is_confirmed = user_labels.names != ""
    is_ignored = user_labels.is_ignored
    is_scored = (passes_quality | is_confirmed) & ~is_ignored
    probes = _Probes(
        faces,
        np.zeros(face_count) if paths is None else paths,
        weights or [1] * len(classifiers),
        user_labels,
        is_scored,
        probe_filter,
    )
    is_calibrated = not any(classifier.is_raw for classifier in classifiers)
    pseudo_labels = _make_empty_names(face_count)
    if adapt and is_calibrated and face_count > 1:
        strict_classifiers = [classifier.with_pseudo_label_threshold(face_count) for classifier in classifiers]
        top, margins = probes.rank(strict_classifiers, pseudo_labels)
        is_selected = (_subtract_runner_up(margins, MIN_TOP2_MARGIN)[:, 0] >= 0) & is_scored & ~is_confirmed
        pseudo_labels[is_selected] = top[is_selected, 0]
    top, margins = probes.rank(classifiers, pseudo_labels)
    scores = sigmoid(_subtract_runner_up(margins, MIN_TOP2_MARGIN if is_calibrated else 0)).round(4)
    similarities = round_for_output(probes.compute_similarities(classifiers, top[:, 0]), 4)
    for index, rejected_names in user_labels.rejected_names.items():
        scores[index, np.isin(top[index], list(rejected_names))] = np.nan
    scores[~is_scored] = similarities[~is_scored] = np.nan
    status = np.array([IGNORED, OK, LOW_QUALITY], object)[np.select([is_ignored, is_scored], [0, 1], 2)]
    return IdentificationResult(top, scores, status, similarities)


def _make_empty_names(shape: int | tuple[int, int]) -> Array:
    names = np.empty(shape, object)
    names.fill("")  # several times as fast as `np.full`, which converts each element
    return names


def _subtract_runner_up(margins: Array, min_top2_margin: float) -> Array:
    """Lower each sorted row of `margins`, so that its first is negative unless it leads by `min_top2_margin`."""
    if margins.shape[1] < 2:
        return margins
    return np.asarray(margins - np.maximum(margins[:, 1:2] + min_top2_margin, 0))


@dataclass(frozen=True)
class _Probes:
    """The arguments of `identify_probes` that its passes share."""

    faces: Sequence[Faces]
    paths: Array
    weights: Sequence[float]
    user_labels: UserLabels
    is_scored: Array
    probe_filter: ProbeFilter | None

    def rank(self, classifiers: Sequence[Classifier], pseudo_labels: Array) -> tuple[Array, Array]:
        """Return each face's top names and margins, after adding the faces that have `pseudo_labels` to the gallery."""
        is_added = pseudo_labels != ""
        adapted = [
            classifier.add_faces(faces[is_added].replace_columns(label=pseudo_labels[is_added]))
            for classifier, faces in zip(classifiers, self.faces, strict=True)
        ]
        if self.probe_filter is None:
            labeled_faces = [faces.replace_columns(label=pseudo_labels) for faces in self.faces]
            top, margins = rank_identities(adapted, self.weights, labeled_faces, self.user_labels.rejected_names)
        else:
            (classifier,) = adapted
            is_selected = self.probe_filter.select_probes(classifier) | is_added
            top, margins = self._rank_subset(classifier, pseudo_labels, np.flatnonzero(is_selected))
        return self._assign_names(classifiers, top, margins)

    def compute_similarities(self, classifiers: Sequence[Classifier], names: Array) -> Array:
        """Return each face's similarity to the identity in `names`, (N,), by the first classifier that enrolls it."""
        similarities = np.full(len(names), np.nan)
        for classifier, faces in zip(classifiers, self.faces, strict=True):
            candidates = classifier.gallery.compute_paired_similarities(faces.embedding, names)
            similarities = np.where(np.isnan(similarities), candidates, similarities)
        return similarities

    def _rank_subset(self, classifier: Classifier, pseudo_labels: Array, indices: Array) -> tuple[Array, Array]:
        """Rank the faces at the sorted `indices`. The others get empty names with the margin -inf."""
        subset = self.faces[0][indices].replace_columns(label=pseudo_labels[indices])
        rejected = self.user_labels.rejected_names
        subset_rejected = {row: rejected[index] for row, index in enumerate(indices.tolist()) if index in rejected}
        shape = len(pseudo_labels), min(TOP_K, len(classifier.names))
        top = _make_empty_names(shape)
        margins = np.full(shape, -np.inf)
        top[indices], margins[indices] = rank_identities([classifier], [1], [subset], subset_rejected)
        return top, margins

    def _assign_names(self, classifiers: Sequence[Classifier], top: Array, margins: Array) -> tuple[Array, Array]:
        """In place, rank confirmed names first, and resolve each name that several faces of a photo would get."""
        confirmed_names = self.user_labels.names
        (rows,) = np.nonzero(confirmed_names != "")
        other_ranks = np.argsort(top[rows] == confirmed_names[rows, None], axis=1, kind="stable")[:, :-1]
        margins[rows, 1:] = np.take_along_axis(margins[rows], other_ranks, 1)
        top[rows, 1:] = np.take_along_axis(top[rows], other_ranks, 1)
        margins[rows, 0] = np.inf
        top[rows, 0] = confirmed_names[rows]
        multi_face_paths = set(self.paths[self.faces[0].number > 0])
        can_conflict = self.is_scored & (margins[:, 0] >= 0)
        can_conflict[can_conflict] = [path in multi_face_paths for path in self.paths[can_conflict]]
        while conflicts := self._find_conflicts(classifiers, top, margins, can_conflict):
            for (index, rank), winning_margin in conflicts.items():
                margins[index, rank] -= winning_margin
            indices = list({index for index, _ in conflicts})
            order = np.argsort(-margins[indices], axis=1, kind="stable")
            top[indices] = np.take_along_axis(top[indices], order, 1)
            margins[indices] = np.take_along_axis(margins[indices], order, 1)
        return top, margins

    def _find_conflicts(
        self, classifiers: Sequence[Classifier], top: Array, margins: Array, can_conflict: Array
    ) -> dict[tuple[int, int], float]:
        """Find the candidates above the threshold whose name a simultaneously visible face has with a higher margin.

        Return that margin by the candidate's (face index, rank).
        """
        rows, ranks = np.nonzero(margins[can_conflict] >= 0)
        indices = np.flatnonzero(can_conflict)[rows]
        keys = np.unique(self.paths[indices], return_inverse=True)[1] * len(indices)
        keys += np.unique(top[indices, ranks], return_inverse=True)[1]
        start_times, end_times = self.faces[0].seconds[:, :2].T
        conflicts = {}
        for group in (group for group in group_indices(keys) if len(group) > 1):
            holders = indices[group][ranks[group] == 0]
            for index, rank in zip(indices[group].tolist(), ranks[group].tolist(), strict=True):
                is_disjoint = (start_times[holders] > end_times[index]) | (end_times[holders] < start_times[index])
                winning_margin = margins[holders[~is_disjoint], 0].max(initial=0)
                if margins[index, rank] < winning_margin and not any(
                    classifier.is_certain_match(faces.embedding[index], top[index, rank])
                    for classifier, faces in zip(classifiers, self.faces, strict=True)
                ):
                    conflicts[index, rank] = winning_margin
        return conflicts
