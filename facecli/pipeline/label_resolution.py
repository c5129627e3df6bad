"""Resolve the rows of a labels file to the faces of a set of embeddings."""

import logging
import os
from collections.abc import Sequence
from itertools import batched

from facecli.core.cache_keys import parse_digest
from facecli.core.embeddings import Embeddings
from facecli.core.labels import LabelRow, find_faces, fold_labels
from facecli.core.records import Label, MediaItem
from facecli.io.paths import MediaIndex
from facecli.recognition.user_labels import UserLabels

MATCH_BATCH_SIZE = 256  # rows; limits the memory for a video with thousands of tracks

log = logging.getLogger(__name__)


class FaceIndex:
    """An index of `embeddings` by media file, to look up the faces that a label row refers to."""

    def __init__(self, embeddings: Embeddings) -> None:
        self._faces = embeddings.faces
        self._indices_by_path: dict[str, list[int]] = {item.path: [] for item in embeddings.faceless_items}
        for index, path in enumerate(embeddings.path):
            self._indices_by_path.setdefault(path, []).append(index)
        cache_keys = dict(zip(embeddings.path, embeddings.cache_key, strict=True))
        cache_keys |= {item.path: item.cache_key for item in embeddings.faceless_items}
        self.media_index = MediaIndex(list(self._indices_by_path), lambda path: parse_digest(cache_keys[path]))

    def get_path_indices(self, path: str) -> list[int]:
        """Return the indices of the faces in `path`, which is spelled as in the embeddings."""
        return self._indices_by_path[path]

    def find_face_indices(self, row: LabelRow) -> list[int]:
        """Return the indices of the face of `row` in every copy of its media file.

        Augmented copies of a face are included, because they share its `number`.
        """
        return self.resolve_rows([row])[0]

    def resolve_rows(self, rows: Sequence[LabelRow]) -> list[list[int]]:
        """Return `find_face_indices` of each of `rows`."""
        numbers = self._faces.number
        matches: list[list[int]] = [[] for _ in rows]
        queries = (
            (row_index, row.label, self._indices_by_path[path])
            for row_index, row in enumerate(rows)
            for path in self.media_index.find_paths(row.path, row.digest)
        )
        for batch in batched(queries, MATCH_BATCH_SIZE, strict=False):
            _, labels, candidates = zip(*batch, strict=True)
            for (row_index, _, indices), match in zip(batch, find_faces(labels, self._faces, candidates), strict=True):
                if match is not None:
                    matches[row_index] += [index for index in indices if numbers[index] == numbers[match]]
        return matches


def resolve_user_labels(rows: Sequence[LabelRow], embeddings: Embeddings) -> UserLabels:
    """Match `rows` to the faces of `embeddings`, and log a warning for each face that gets two different names."""
    if not rows:
        return UserLabels(len(embeddings))
    face_index = FaceIndex(embeddings)
    assignments: list[tuple[int, Label]] = []
    external_rows = []
    unmatched_count = 0
    for row, indices in zip(rows, face_index.resolve_rows(rows), strict=True):
        if indices:
            assignments += [(index, row.label) for index in indices]
        elif face_index.media_index.find_paths(row.path, row.digest):
            unmatched_count += 1
        else:
            external_rows.append(row)
    # A conflict is reported for the original face only, and not again for each augmented copy.
    states = fold_labels(assignments, lambda index: "" if embeddings.faces.copy[index] else embeddings.path[index])
    return UserLabels(len(embeddings), states, external_rows, unmatched_count)


def list_external_media(user_labels: UserLabels) -> list[MediaItem]:
    """Return the labeled media files that exist on disk but are not among the inputs."""
    paths = dict.fromkeys(row.path for row in user_labels.external_rows)
    return [MediaItem(path) for path in paths if os.path.isfile(path)]


def report_unresolved_labels(source: object, count: int) -> None:
    """Log a warning if `count` labels of the file `source` matched no face."""
    if count:
        log.warning("%s: %d labels found no face among these photos; they stay in the file", source, count)
