"""One track: its detections, its Kalman state and its pooled embedding."""

from array import array
from dataclasses import dataclass

import numpy as np

from facecli.core.numeric import round_for_output
from facecli.core.records import Array, Faces
from facecli.recognition.quality_threshold import passes_quality_threshold
from facecli.tracking.config import TrackerConfig
from facecli.tracking.kalman_filter import KalmanState


@dataclass(frozen=True)
class Template:
    """An embedded face that later detections of its track may reuse."""

    face: Faces
    thumbnail: Array
    time: float


class Track:
    def __init__(self, config: TrackerConfig, state: KalmanState) -> None:
        self._config = config
        self.state = state
        self.time = np.nan  # of the last detection, in seconds
        self.hit_count = 0
        self.templates: list[Template] = []  # oldest first; filled by `TrackEmbedder`
        self.representative_face = Faces.of()  # the largest and most confident detection
        self.pooled_face = Faces.of()  # its embedding and quality are those of the whole track
        self.anchor_face = Faces.of()  # the first detection with a usable embedding, or else the last with any
        self.frames_by_embedding: dict[bytes, list[int]] = {}  # float16; filled only with `config.verifies_frames`
        self._observations = array("d")
        self._best_faces: list[Faces] = []  # by descending quality

    def get_observations(self) -> Array:
        """Return this track's element of `Tracks.observations`."""
        return np.reshape(self._observations, (-1, 7 + self.representative_face.points.size))

    def add_detection(self, face: Faces, frame_index: int) -> None:
        """Append the single `face`, which was detected in frame `frame_index`."""
        self._observations.extend(
            [frame_index, *face.box[0].tolist(), face.prob[0], face.quality[0], *face.points.ravel().tolist()]
        )
        if not self.representative_face or _compute_prominence(face) > _compute_prominence(self.representative_face):
            self.representative_face = face
        if not self.pooled_face:
            self.pooled_face = self.anchor_face = face
        if face.embedding.any():
            if not passes_quality_threshold(self.anchor_face)[0]:
                self.anchor_face = face
            self._pool_embedding(face)
            if self._config.verifies_frames:
                key = face.embedding.astype(np.float16).tobytes()
                self.frames_by_embedding.setdefault(key, []).append(frame_index)

    def release_pool(self) -> None:
        """Free the embeddings that `pooled_face` was computed from. No detection may be added afterward."""
        self._best_faces.clear()

    def _pool_embedding(self, face: Faces) -> None:
        """Add `face` to the quality-weighted mean if it is among the best. A reused embedding counts once."""
        pool_size = self._config.max_pooled_embeddings
        if len(self._best_faces) == pool_size and not face.quality[0] > self._best_faces[-1].quality[0]:
            return
        if any((other.embedding == face.embedding).all() for other in self._best_faces):
            return
        self._best_faces = sorted([*self._best_faces, face], key=lambda other: -other.quality[0])[:pool_size]
        best_faces = Faces.concat(self._best_faces)
        weights = np.nan_to_num(best_faces.quality, nan=1) + 1e-3
        weights /= weights.sum()
        self.pooled_face = self._best_faces[0].replace_columns(
            embedding=[weights @ best_faces.embedding], quality=round_for_output(best_faces.quality[None] @ weights, 3)
        )


def _compute_prominence(face: Faces) -> float:
    """Score `face` by size and detection probability only, so that a track's box is independent of the embedder."""
    return float(face.size[0] / np.sqrt(1.02 - face.prob[0]))
