"""The tracker: a Kalman filter per track, gating, an appearance cost and a linear assignment in each frame.

As in DeepSORT (Wojke et al., 2017), assignment is a cascade. Detections whose embeddings match a track are assigned
first, and those without a usable embedding are then assigned by motion alone.
"""

from collections.abc import Callable

import numpy as np
from scipy.optimize import linear_sum_assignment

from facecli.core.records import Array, Faces
from facecli.recognition.quality_threshold import passes_quality_threshold
from facecli.tracking.config import TrackerConfig
from facecli.tracking.kalman_filter import KalmanFilter, KalmanState
from facecli.tracking.track import Track

# The cost of leaving a track and a detection unassigned. It keeps two unlikely pairs from displacing a likely one.
UNASSIGNED_COST = 20.0
MIN_GAIN = 1e-3  # of a pair inside the gate that costs more than that

# Returns the similarities, as `TrackerConfig` defines them, of N×D and M×D embeddings.
type SimilarityFunction = Callable[[Array, Array], Array]


class Tracker:
    """Links the detections of consecutive frames. A detection with `confidence_threshold` or more is a hit."""

    def __init__(
        self, config: TrackerConfig, compute_similarities: SimilarityFunction, confidence_threshold: float
    ) -> None:
        self.config = config
        self.confidence_threshold = confidence_threshold
        self.active_tracks: list[Track] = []
        self.compute_similarities = compute_similarities
        self._kalman_filter = KalmanFilter(config)

    def end_tracks(self, previous_time: float, *, is_new_shot: bool) -> list[Track]:
        """Remove and return the tracks that cannot continue into the frame after the one at `previous_time` seconds.

        Age is measured at that earlier frame, so a face that is in every frame of a time-lapse video is never lost.
        """
        ended_tracks = [
            track
            for track in self.active_tracks
            if is_new_shot or previous_time - track.time > self._get_max_age(track)
        ]
        self.active_tracks = [track for track in self.active_tracks if track not in ended_tracks]
        return ended_tracks

    def match_by_motion(self, faces: Faces, time: float) -> dict[int, Track]:
        """Return, by index in `faces`, the track that each would extend if it had no embedding. Change nothing."""
        if not self.active_tracks or not faces:
            return {}
        _, is_gated, costs = self._compare_motion(self._predict_states(time), faces)
        return {face_index: self.active_tracks[index] for face_index, index in _assign(costs, is_gated).items()}

    def update(self, faces: Faces, frame_index: int, time: float) -> list[Track]:
        """Add `faces`, detected in frame `frame_index` at `time` seconds, and return the track of each."""
        track_by_face: dict[int, Track] = {}
        if self.active_tracks and faces:
            predicted_states = self._predict_states(time)
            assignment = self._match_detections(predicted_states, faces)
            states = self._kalman_filter.update(
                predicted_states[list(assignment.values())], faces.box[list(assignment)]
            )
            for row, (face_index, track_index) in enumerate(assignment.items()):
                track_by_face[face_index] = self.active_tracks[track_index]
                track_by_face[face_index].state = states[[row]]
        tracks = []
        for face_index in range(len(faces)):
            face = faces[face_index]
            if not (track := track_by_face.get(face_index)):
                track = Track(self.config, self._kalman_filter.initiate(face.box))
                self.active_tracks.append(track)
            track.add_detection(face, frame_index)
            track.time = time
            track.hit_count += bool(face.prob[0] >= self.confidence_threshold)
            tracks.append(track)
        return tracks

    def _get_max_age(self, track: Track) -> float:
        return self.config.max_age if track.hit_count >= self.config.min_hits else self.config.tentative_max_age

    def _predict_states(self, time: float) -> KalmanState:
        return self._kalman_filter.predict(
            KalmanState.concat([track.state for track in self.active_tracks]),
            np.minimum(time - np.array([track.time for track in self.active_tracks]), self.config.max_age),
        )

    def _compare_motion(self, states: KalmanState, faces: Faces) -> tuple[Array, Array, Array]:
        """Return the distances, whether each pair is inside the motion gate, and the costs; all tracks × faces."""
        distances, squared_mahalanobis, costs = self._kalman_filter.compare_boxes(states, faces.box)
        is_gated = (squared_mahalanobis <= self.config.max_squared_mahalanobis) & (
            distances <= self.config.max_distance
        )
        return distances, is_gated, costs

    def _match_detections(self, states: KalmanState, faces: Faces) -> dict[int, int]:
        """Return the index of the active track for each index in `faces` that is assigned to one."""
        config = self.config
        distances, is_gated, costs = self._compare_motion(states, faces)
        similarities = self._compare_appearance([track.pooled_face for track in self.active_tracks], faces)
        anchor_similarities = self._compare_appearance([track.anchor_face for track in self.active_tracks], faces)
        is_compatible = ~(similarities < config.min_similarity) & ~(anchor_similarities < config.min_anchor_similarity)
        is_match = is_compatible & ~np.isnan(similarities) & (distances <= config.max_matched_distance)
        # The motion cost is capped, because a face can change direction while it is occluded.
        match_costs = np.minimum(costs, UNASSIGNED_COST) - config.similarity_weight * similarities
        assignment = _assign(match_costs, is_match)
        is_gated &= is_compatible
        is_gated[list(assignment.values())] = False
        is_gated[:, list(assignment)] = False
        return assignment | _assign(costs, is_gated)

    def _compare_appearance(self, track_faces: list[Faces], faces: Faces) -> Array:
        """Return the similarities of `track_faces` and `faces`, with NaN where either has no usable embedding."""
        if not (is_usable := passes_quality_threshold(faces)).any():
            return np.full((len(track_faces), len(faces)), np.nan)
        references = Faces.concat(track_faces)
        similarities = self.compute_similarities(references.embedding, faces.embedding)
        return np.where(passes_quality_threshold(references)[:, None] & is_usable, similarities, np.nan)


def _assign(costs: Array, is_allowed: Array) -> dict[int, int]:
    """Return the row for each assigned column, in the assignment of minimum total cost among the allowed pairs."""
    gains = np.where(is_allowed, np.maximum(UNASSIGNED_COST - costs, MIN_GAIN), 0)
    rows, columns = linear_sum_assignment(gains, maximize=True)
    return {column: row for row, column in zip(rows.tolist(), columns.tolist(), strict=True) if is_allowed[row, column]}
