"""The face tracks of one video."""

from dataclasses import dataclass, field

import numpy as np

from facecli.core.records import Array, Faces


@dataclass(frozen=True)
class Tracks:
    faces: Faces  # one face per track
    frame_times: Array  # (F,): the time of every frame, in seconds
    # Per track, an array with a row per detection: frame index, box (4 values), prob, quality, landmarks (2K values).
    observations: list[Array]
    # Per track, the indices of the frames in which the face is known to be the track's identity and no other. The list
    # is empty if the tracker did not verify frames.
    verified_frames: list[Array] = field(default_factory=list)

    def is_verified(self, track_index: int, frame_indices: Array) -> Array:
        """Return whether each of `frame_indices` is among the `verified_frames` of track `track_index`."""
        return np.isin(frame_indices, self.verified_frames[track_index] if self.verified_frames else [])

    def interpolate_track(self, track_index: int) -> tuple[Array, Faces]:
        """Return the frame indices from the start to the end of track `track_index`, and its interpolated faces."""
        observations = self.observations[track_index]
        observed_indices = observations[:, 0].astype(int)
        frame_indices = np.arange(observed_indices[0], observed_indices[-1] + 1)
        values = np.column_stack(
            [
                np.interp(self.frame_times[frame_indices], self.frame_times[observed_indices], column)
                for column in observations.T[1:]
            ]
        )
        landmarks = values[:, 6:].reshape(len(frame_indices), -1, 2)
        return frame_indices, Faces.of(values[:, :4], prob=values[:, 4], quality=values[:, 5], points=landmarks)

    def get_faces_at(self, time: float) -> Faces:
        """Return the tracks that are visible at `time` seconds, each with its box in the nearest frame."""
        visible_faces = self.faces[~self.faces.is_absent_at(time)]
        frame_index = abs(self.frame_times - time).argmin()
        interpolated_boxes = [
            [
                np.interp(frame_index, self.observations[track_index][:, 0], column)
                for column in self.observations[track_index].T[1:5]
            ]
            for track_index in visible_faces.number.tolist()
        ]
        return visible_faces.replace_columns(box=np.reshape(interpolated_boxes, (-1, 4)))
