"""Partition an album's faces into the sections of the labeling page."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass

import numpy as np

from facecli.core.records import Array
from facecli.labeling.album import Album
from facecli.labeling.suggestions import suggest_identities
from facecli.recognition.clustering import NO_CLUSTER, cluster_embeddings
from facecli.recognition.identification import ACCEPTANCE_SCORE
from facecli.recognition.probe_filter import ProbeFilter
from facecli.recognition.quality_threshold import passes_quality_threshold
from facecli.recognition.similarity import group_indices
from facecli.recognition.user_labels import UserLabels

HIGH_CONFIDENCE_SCORE = 0.8  # a suggestion with a lower score is marked as low-confidence
MIN_CLUSTER_SIZE = 2
MAX_FACES_TO_AWAIT = 5_000  # in a larger album, the page opens before the clusters and suggestions are ready
SUGGESTION_TIMEOUT_SECONDS = 0.5  # how long a request waits for the suggestions of a larger album


@dataclass(frozen=True)
class Section:
    kind: str  # "suggested", "cluster", "person" (confirmed), "rest", "ignored" or "drawn"
    key: str  # the identity's name, the cluster ID, or ""
    face_indices: Array  # in display order


class SectionBuilder:
    """The sections of `album`, recomputed when its labels change.

    Clustering a large album takes minutes, and identification with many confirmed faces takes seconds. Both run in
    background threads. Until new suggestions are ready, the previous ones that the labels still allow are shown.
    """

    def __init__(self, album: Album, threshold: float | None, min_quality: float | None) -> None:
        embeddings = album.embeddings
        self._album = album
        self._threshold = threshold
        self._min_quality = min_quality
        self._probe_filter = ProbeFilter(embeddings.faces.embedding)
        self._passes_quality = passes_quality_threshold(embeddings.faces, min_quality)
        self._is_small = len(embeddings) <= MAX_FACES_TO_AWAIT
        self._suggestions = np.full(len(embeddings), "", object), np.zeros(len(embeddings))
        self._suggested_labels: UserLabels | None = None  # of the last identification that was started
        self._identification: Future[tuple[Array, Array]] | None = None  # until its result is taken
        self._is_identification_slow = False
        self._cache_key: tuple[object, ...] = ()
        self._sections: list[Section] = []
        self._cluster_ids: Array | None = None
        self.suggested_names = self._suggestions[0]  # "" for a face without a suggestion
        self.is_low_confidence = np.zeros(len(embeddings), bool)
        user_labels = album.load_user_labels()
        self._update_suggestions(user_labels)
        is_usable = self._passes_quality | (user_labels.names != "")
        self._clustering = _start_thread(
            lambda: cluster_embeddings(embeddings, is_usable, None, MIN_CLUSTER_SIZE, user_labels)
        )
        if self._is_small:
            self._clustering.result()

    @property
    def is_clustering(self) -> bool:
        """Whether the last result of `get_sections` lacks the clusters."""
        return self._cluster_ids is None

    @property
    def is_suggesting(self) -> bool:
        """Whether the last result of `get_sections` has outdated suggestions."""
        return self._identification is not None

    def get_sections(self) -> list[Section]:
        """Return the sections in display order, and update `suggested_names` and `is_low_confidence`."""
        user_labels = self._album.load_user_labels()
        self._update_suggestions(user_labels)
        if self._clustering.done():
            self._cluster_ids = self._clustering.result()
        inputs = user_labels, self._suggestions, self._cluster_ids
        if list(map(id, inputs)) != list(map(id, self._cache_key)):
            self._sections = self._build_sections(user_labels)
            self._cache_key = inputs
        return self._sections

    def _update_suggestions(self, user_labels: UserLabels) -> None:
        self._take_suggestions()
        if self._identification or self._suggested_labels is user_labels:
            return
        self._suggested_labels = user_labels
        arguments = self._album.embeddings, user_labels, self._threshold, self._min_quality, self._probe_filter
        self._identification = _start_thread(lambda: suggest_identities(*arguments))
        timeout = SUGGESTION_TIMEOUT_SECONDS / 10 if self._is_identification_slow else SUGGESTION_TIMEOUT_SECONDS
        wait([self._identification], None if self._is_small else timeout)
        self._is_identification_slow = not self._identification.done() and len(user_labels.states) > MAX_FACES_TO_AWAIT
        self._take_suggestions()

    def _take_suggestions(self) -> None:
        if (identification := self._identification) and identification.done():
            self._identification = None
            self._suggestions = identification.result()

    def _find_suggested_faces(self, user_labels: UserLabels, is_unlabeled: Array) -> Array:
        """Return the (N,) mask of the faces whose suggestion is an existing identity that was not rejected for them."""
        names, scores = self._suggestions
        is_suggested = is_unlabeled & self._passes_quality & (scores >= ACCEPTANCE_SCORE)
        is_suggested[is_suggested] = list(map(self._album.history.has_identity, names[is_suggested]))
        for index, rejected_names in user_labels.rejected_names.items():
            is_suggested[index] &= names[index] not in rejected_names
        return np.asarray(is_suggested)

    def _build_sections(self, user_labels: UserLabels) -> list[Section]:
        names = user_labels.names
        is_ignored = user_labels.is_ignored
        quality = np.nan_to_num(self._album.embeddings.faces.quality, nan=1)
        suggested_names, scores = self._suggestions
        is_unlabeled = (names == "") & ~is_ignored
        is_suggested = self._find_suggested_faces(user_labels, is_unlabeled)
        self.suggested_names = np.where(is_suggested, suggested_names, "")
        self.is_low_confidence = is_suggested & (scores < HIGH_CONFIDENCE_SCORE)
        is_remaining = is_unlabeled & ~is_suggested
        cluster_ids = np.where(is_remaining, NO_CLUSTER if self._cluster_ids is None else self._cluster_ids, NO_CLUSTER)
        cluster_sizes = np.bincount(cluster_ids + 1)[cluster_ids + 1]
        is_clustered = (cluster_ids != NO_CLUSTER) & (cluster_sizes >= MIN_CLUSTER_SIZE)
        cluster_sections = _split_by_key("cluster", cluster_ids, is_clustered, quality)
        table = self._album.table
        drawn_indices = [index for index in table.drawn_faces.items if index in table.states]
        all_names = np.append(names, np.array([table.get_state(i).name for i in table.drawn_faces.items], object))
        all_quality = np.pad(quality, (0, len(table.drawn_faces.items)))
        sections = [
            *_split_by_key("suggested", suggested_names, is_suggested, scores),
            *sorted(cluster_sections, key=lambda section: -len(section.face_indices)),
            *_split_by_key("person", all_names, all_names != "", all_quality),
            Section("rest", "", _sort_by_score(is_remaining & ~is_clustered, quality)),
            Section("ignored", "", _sort_by_score(is_ignored, quality)),
            Section("drawn", "", np.array(drawn_indices, int)),
        ]
        return [section for section in sections if len(section.face_indices)]


def _start_thread[T](function: Callable[[], T]) -> Future[T]:
    """Run `function` in a daemon thread. An executor's thread would delay the exit after Ctrl-C."""
    future = Future[T]()

    def run_function() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run_function, daemon=True).start()
    return future


def _sort_by_score(mask: Array, scores: Array) -> Array:
    """Return the indices in `mask`, in order of decreasing `scores`. Both have shape (N,)."""
    return np.flatnonzero(mask)[np.argsort(-scores[mask], kind="stable")]


def _split_by_key(kind: str, keys: Array, mask: Array, scores: Array) -> list[Section]:
    """Return a section for each value of `keys[mask]`, in order of decreasing `scores`. All arrays have shape (N,)."""
    indices = _sort_by_score(mask, scores)
    partitions = group_indices(keys[indices].astype(str) if keys.dtype == object else keys[indices])
    return [Section(kind, str(keys[indices[part[0]]]), indices[part]) for part in partitions if len(part)]
