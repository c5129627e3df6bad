"""Embedding only the faces that differ from a recent template of their track."""

from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np

from facecli.core import transforms
from facecli.core.records import Array, Faces
from facecli.io.images import LazyImage
from facecli.recognition.quality_threshold import passes_quality_threshold
from facecli.tracking.track import Template, Track
from facecli.tracking.tracker import Tracker

THUMBNAIL_SIZE = 16  # pixels
HIGH_PASS_SIGMA = 2.0  # pixels


@dataclass(frozen=True)
class TrackEmbedder:
    """Runs `tracker` over one segment while its pixels are in memory, to find the embeddings that can be reused."""

    tracker: Tracker
    embed: Callable[[LazyImage, Faces], Faces]
    dimensions: int  # of an embedding

    def embed_faces(self, image: LazyImage, faces: Faces, frame_index: int, time: float) -> Faces:
        """Return `faces`, detected in `image` at `time` seconds, with new or reused embeddings.

        A face with nothing to reuse that is below the tracker's `confidence_threshold` gets a zero embedding, because
        such a face is nearly always low-quality.
        """
        thumbnails = [_make_thumbnail(image, box) for box in faces.box]
        reused_faces = {
            index: template.face
            for index, track in self.tracker.match_by_motion(faces, time).items()
            if (template := self._find_template(track, thumbnails[index], time))
        }
        is_confident = faces.prob >= self.tracker.confidence_threshold
        new_indices = [index for index in np.flatnonzero(is_confident).tolist() if index not in reused_faces]
        embedded_faces = self.embed(image, faces[new_indices])
        new_faces = {index: embedded_faces[row] for row, index in enumerate(new_indices)}
        faces = self._copy_embeddings(faces, reused_faces | new_faces)
        tracks = self.tracker.update(faces, frame_index, time)
        for index, face in new_faces.items():
            template = Template(face, thumbnails[index], time)
            tracks[index].templates = [*self._list_valid_templates(tracks[index], time), template]
        return faces

    def _list_valid_templates(self, track: Track, time: float) -> list[Template]:
        return [template for template in track.templates if time - template.time <= self.tracker.config.embedding_ttl]

    def _find_template(self, track: Track, thumbnail: Array, time: float) -> Template | None:
        """Return the template of `track` whose embedding may stand for the face with `thumbnail`, if there is one."""
        config = self.tracker.config
        if not (templates := self._list_valid_templates(track, time)):
            return None
        best_template = max(templates, key=lambda template: template.thumbnail @ thumbnail)
        if best_template.thumbnail @ thumbnail >= config.min_correlation:
            return best_template
        is_low_quality = not any(passes_quality_threshold(template.face)[0] for template in templates)
        return templates[-1] if is_low_quality and time - templates[-1].time < config.low_quality_ttl else None

    def _copy_embeddings(self, faces: Faces, source_by_index: dict[int, Faces]) -> Faces:
        """Return `faces` with the embedding stage's columns from `source_by_index`, and zeros in the other rows."""
        columns: dict[str, Array] = {
            "embedding": np.zeros((len(faces), self.dimensions), np.float32),
            "quality": np.zeros(len(faces)),
            "sharpness": np.zeros(len(faces)),
        }
        for index, source in source_by_index.items():
            for name, column in columns.items():
                column[index] = getattr(source, name)[0]
        return faces.replace_columns(**columns)


def _make_thumbnail(image: LazyImage, box: Array) -> Array:
    """Return a flat, zero-mean, unit-length grayscale thumbnail of `box`, so that a dot product is a correlation.

    It is high-pass filtered, because any two faces under the same lighting share their low frequencies.
    """
    crop = image.crop(transforms.make_crop_transform(box, THUMBNAIL_SIZE), THUMBNAIL_SIZE).mean(axis=2)
    thumbnail = (crop - cv2.GaussianBlur(crop, (0, 0), HIGH_PASS_SIGMA)).ravel()
    thumbnail -= thumbnail.mean()
    return np.asarray(thumbnail / max(np.linalg.norm(thumbnail), 1e-6))
