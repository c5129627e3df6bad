"""Drawn faces: boxes in a labels file that match no detection. They have no embedding, so they identify nobody else."""

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import replace

import numpy as np

from facecli.core.embeddings import Embeddings
from facecli.core.labels import LabelRow, find_face, fold_labels
from facecli.core.records import OK, Faces, Label, MediaItem
from facecli.io.images import has_content_changed
from facecli.io.videos import is_video
from facecli.pipeline.label_resolution import FaceIndex
from facecli.recognition.identification import IdentificationResult
from facecli.recognition.user_labels import UserLabels


class DrawnFaces:
    """Assigns indices to drawn faces. They continue those of `embeddings`, and are never reused for another box."""

    def __init__(self, embeddings: Embeddings, face_index: FaceIndex) -> None:
        self.items: dict[int, MediaItem] = {}  # by face index, each with one face
        self._embeddings = embeddings
        self._face_index = face_index
        self._faceless_cache_keys = {item.path: item.cache_key for item in embeddings.faceless_items}
        self._indices_by_path: dict[str, dict[object, int]] = defaultdict(dict)  # by path, then by box and time

    def resolve_row(self, row: LabelRow, existing_indices: Container[int]) -> list[int]:
        """Return the indices of the face of `row`, which matches no detection, in each copy of its media file.

        It is the face among `existing_indices` that `row` matches, or else a new one. A row has no face if it lacks a
        box, or the time in a video, or if its digest is that of other content.
        """
        if row.label.box is None:
            return []
        return [
            self._find_or_add_face(path, row.label, existing_indices)
            for path in self._face_index.media_index.find_paths(row.path, row.digest)
            if not has_content_changed(self._get_cache_key(path), row.digest)
            and (row.label.time is not None or not is_video(path))
        ]

    def _get_cache_key(self, path: str) -> str:
        indices = self._face_index.get_path_indices(path)
        return str(self._embeddings.cache_key[indices[0]]) if indices else self._faceless_cache_keys[path]

    def _find_or_add_face(self, path: str, label: Label, existing_indices: Container[int]) -> int:
        drawn_indices = self._indices_by_path[path]
        candidates = [index for index in drawn_indices.values() if index in existing_indices]
        match = find_face(label, Faces.concat([self.items[index].detections for index in candidates]))
        if match is not None:
            return candidates[match]
        index = drawn_indices.setdefault((label.box, label.time), len(self._embeddings) + len(self.items))
        if index not in self.items:
            detections = self._embeddings.faces[self._face_index.get_path_indices(path)]
            face = Faces.of(
                label.box or (),
                number=[detections.number.max(initial=-1) + len(drawn_indices)],
                seconds=[[np.nan if label.time is None else label.time] * 3],
                points=np.full((1, *detections.points.shape[1:]), np.nan),
                embedding=np.zeros((1, detections.embedding.shape[1])),
                capture_time=detections.capture_time[:1] if detections else ["NaT"],
            )
            self.items[index] = MediaItem(path, faces=face, cache_key=self._get_cache_key(path))
        return index


def extract_drawn_faces(rows: Sequence[LabelRow], embeddings: Embeddings) -> tuple[Embeddings, list[LabelRow]]:
    """Return the drawn faces in the media files of `embeddings` that `rows` name, and the rows about other faces."""
    if not any(row.label.box for row in rows):
        return Embeddings.of(embeddings.spec, []), list(rows)
    face_index = FaceIndex(embeddings)
    drawn_faces = DrawnFaces(embeddings, face_index)
    assignments: list[tuple[int, Label]] = []
    other_rows = []
    for row, detected_indices in zip(rows, face_index.resolve_rows(rows), strict=True):
        if not detected_indices and (indices := drawn_faces.resolve_row(row, drawn_faces.items)):
            assignments += [(index, row.label) for index in indices]
        else:
            other_rows.append(row)
    names = UserLabels(len(embeddings) + len(drawn_faces.items), fold_labels(assignments)).names
    items = [
        replace(item, faces=item.detections.replace_columns(label=[names[index]]))
        for index, item in drawn_faces.items.items()
        if names[index]
    ]
    return Embeddings.of(embeddings.spec, items), other_rows


def append_drawn_faces(
    embeddings: Embeddings, result: IdentificationResult, drawn: Embeddings
) -> tuple[Embeddings, IdentificationResult]:
    """Append the `drawn` faces to `embeddings`, and to their `result` with the confirmed name and the score 1."""
    if not drawn:
        return embeddings, result
    top = np.full((len(drawn), result.top.shape[1]), "", object)
    top[:, 0] = drawn.faces.label
    drawn_paths = set(drawn.path)
    return (
        Embeddings(
            embeddings.spec,
            np.concatenate([embeddings.path, drawn.path]),
            np.concatenate([embeddings.cache_key, drawn.cache_key]),
            Faces.concat([embeddings.faces, drawn.faces.replace_columns(label=[""] * len(drawn))]),
            [item for item in embeddings.faceless_items if item.path not in drawn_paths],
        ),
        IdentificationResult(
            np.concatenate([result.top, top]),
            np.concatenate([result.top_scores, np.where(top != "", 1.0, np.nan)]),
            np.concatenate([result.status, np.full(len(drawn), OK, object)]),
            np.concatenate([result.similarities, np.full(len(drawn), np.nan)]),
        ),
    )
