"""The JSON that the labeling page displays."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from facecli.core.captures import format_capture_times
from facecli.core.records import TIME_TOLERANCE_SECONDS, Array
from facecli.labeling.album import Album
from facecli.labeling.page.media import MediaSource, format_path
from facecli.labeling.sections import Section, SectionBuilder
from facecli.recognition.similarity import compute_pair_scores, to_metric_space

MAX_LISTED_CLUSTERS = 200  # smaller clusters appear as the larger ones are labeled
MERGE_CANDIDATE_COUNT = 6
MAX_CENTROID_FACES = 20  # of the highest quality, per identity, when merge candidates are ranked

type Json = dict[str, Any]


class PageViews:
    """Serializes `album`. `sources` are the inputs that it was loaded from."""

    def __init__(self, album: Album, sections: SectionBuilder, media: MediaSource, sources: Sequence[Path]) -> None:
        self._album = album
        self._sections = sections
        self._media = media
        self._modification_times = {source: source.stat().st_mtime_ns for source in sources if source.is_file()}
        self._changed_source: Path | None = None

    def get_state(self, kind: str, key: str, order: str) -> Json:
        """Return the list of sections, and the faces of the one with `kind` and `key`, which may not exist."""
        sections = self._sections.get_sections()
        self._detect_changed_source()
        if photo_count := len(self._media.faceless_items):
            sections = [*sections, Section("faceless", "", -1 - np.arange(photo_count))]
        faces = next((each.face_indices for each in sections if (each.kind, each.key) == (kind, key)), np.zeros(0, int))
        unlisted_keys = {each.key for each in [s for s in sections if s.kind == "cluster"][MAX_LISTED_CLUSTERS:]}
        return {
            "revision": self._album.history.revision,
            "sections": [
                _serialize_section(section)
                for section in sections
                if section.kind != "cluster" or section.key not in unlisted_keys
            ],
            "faces": (self._sort_faces(faces, order) if kind == "person" else faces).tolist(),
            "lowConfidenceFaces": faces[self._sections.is_low_confidence[faces]].tolist()
            if kind == "suggested"
            else [],
            "isClustering": self._sections.is_clustering,
            "isSuggesting": self._sections.is_suggesting,
            "warnings": self.list_warnings(),
            "lostFaceCount": len(self._album.lost_entries),
        }

    def list_warnings(self) -> list[str]:
        warnings = []
        if rows := self._album.unmatched_rows:
            subject = "1 row matches" if len(rows) == 1 else f"{len(rows):,} rows match"
            warnings.append(
                f"{self._album.path.name}: {subject} no face among these photos (first: {format_path(rows[0].path)}). "
                "Such rows stay in the file."
            )
        if self._changed_source:
            warnings.append(f"{self._changed_source.name} has changed. Restart label-faces to see its current faces.")
        return warnings

    def get_tile_details(self, tile_id: int) -> Json:
        item = self._media.get_item(tile_id)
        time = self._media.get_time(tile_id)
        return {
            "id": tile_id,
            "path": format_path(item.path),
            "fileName": format_path(os.path.basename(item.path)),
            "time": None if math.isnan(time) else time,
            "captureTime": next(iter(format_capture_times(item.detections.capture_time)), ""),
        }

    def get_photo(self, tile_id: int, size: tuple[int, int]) -> Json:
        """Return the faces of the photo or video frame of `tile_id`, left to right. `size` is its width and height."""
        self._sections.get_sections()
        table = self._album.table
        path = self._media.get_item(tile_id).path
        drawn_indices = [i for i, item in table.drawn_faces.items.items() if item.path == path and i in table.states]
        faces = []
        for index in table.face_index.get_path_indices(path) + drawn_indices:
            face = self._album.get_face_item(index).detections
            if abs(face.time[0] - self._media.get_time(tile_id)) > TIME_TOLERANCE_SECONDS:
                continue  # a track's box is known in one frame only
            is_drawn = index in drawn_indices
            faces.append(
                {
                    "id": index,
                    "box": face.box[0].tolist(),
                    "name": table.get_state(index).name,
                    "suggestion": "" if is_drawn else self._sections.suggested_names[index],
                    "isIgnored": table.get_state(index).is_ignored,
                    "isDrawn": is_drawn,
                }
            )
        faces.sort(key=lambda face: face["box"])
        return self.get_tile_details(tile_id) | {"size": size, "faces": faces, "revision": self._album.history.revision}

    def list_merge_candidates(self, name: str) -> list[Json]:
        """Return the other identities whose centroids are most similar to that of `name`, most similar first."""
        people = [section for section in self._sections.get_sections() if section.kind == "person"]
        centroids = {
            section.key: self._get_embeddings(section.face_indices[:MAX_CENTROID_FACES]).mean(axis=0)
            for section in people
            if section.face_indices.min() < len(self._album.embeddings)
        }
        own_centroid = centroids.pop(name, None)
        if own_centroid is None or not centroids:
            return []
        scores = compute_pair_scores(self._album.embeddings.spec, np.array(list(centroids.values())), own_centroid)
        others = [section for section in people if section.key in centroids]
        return [_serialize_section(others[index]) for index in np.argsort(-scores)[:MERGE_CANDIDATE_COUNT]]

    def _detect_changed_source(self) -> None:
        """When an input changes, discard the lost decisions: `forget-person` has probably removed them on purpose."""
        for source, modification_time in self._modification_times.items():
            if source.is_file() and source.stat().st_mtime_ns != modification_time:
                self._modification_times[source] = source.stat().st_mtime_ns
                self._changed_source = source
                self._album.lost_entries.clear()

    def _get_embeddings(self, face_indices: Array) -> Array:
        """Return the embeddings in metric space of those of `face_indices` that are not drawn."""
        embeddings = self._album.embeddings
        return to_metric_space(
            embeddings.spec, embeddings.faces.embedding[face_indices[face_indices < len(embeddings)]]
        )

    def _sort_faces(self, face_indices: Array, order: str) -> Array:
        """Sort one identity's faces by `order`. Those with an unknown date or without an embedding come last."""
        embeddings = self._album.embeddings
        is_drawn = face_indices >= len(embeddings)
        detected = face_indices[~is_drawn]
        if order == "date":
            drawn_times = [
                self._album.get_face_item(i).detections.capture_time for i in face_indices[is_drawn].tolist()
            ]
            times = np.concatenate([embeddings.faces.capture_time[detected], *drawn_times])
            indices = np.append(detected, face_indices[is_drawn])
            return np.asarray(indices[np.lexsort([indices, times])])
        if order == "typicality" and len(detected):
            vectors = self._get_embeddings(detected)
            scores = compute_pair_scores(embeddings.spec, vectors, vectors.mean(axis=0))
            return np.append(detected[np.argsort(scores, kind="stable")], face_indices[is_drawn])
        return face_indices


def _serialize_section(section: Section) -> Json:
    indices = section.face_indices
    return {"kind": section.kind, "key": section.key, "count": len(indices), "cover": int(indices[0])}
