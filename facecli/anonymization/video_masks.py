"""The masks of a video: along its tracks, and at the boxes and times of the user's rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from facecli.anonymization.mask_rows import MaskRow
from facecli.anonymization.masking import MaskAction, Masks, draw_masks
from facecli.anonymization.video_writer import Plane
from facecli.core import boxes
from facecli.core.errors import UnreadableMediaError
from facecli.core.records import TIME_TOLERANCE_SECONDS, Array, Faces
from facecli.core.tracks import Tracks

PADDING_SECONDS = 0.25  # a track or a row is also masked for this long before its start and after its end
MAX_OVERRUN_SECONDS = 1.0  # a row's time may be this far outside the frames' times


@dataclass(frozen=True)
class VideoMasks:
    """The N masks of a video, sorted by frame index."""

    frame_times: Array  # (F,) seconds
    frame_indices: Array  # (N,)
    masks: Masks
    style: str

    @classmethod
    def from_tracks(cls, tracks: Tracks, actions: Array, box_rows: Sequence[MaskRow], style: str) -> Self:
        """Apply one of `actions` to each of `tracks`, and mask the boxes of `box_rows`."""
        parts = [(np.empty(0, int), Masks.from_boxes(np.empty((0, 4))))]
        parts += [_compute_track_masks(tracks, index, action) for index, action in enumerate(actions.tolist())]
        parts += [_compute_row_masks(tracks.frame_times, row) for row in box_rows]
        frame_indices = np.concatenate([indices for indices, _ in parts])
        order = np.argsort(frame_indices, kind="stable")
        return cls(tracks.frame_times, frame_indices[order], Masks.concat([masks for _, masks in parts])[order], style)

    def __call__(self, time: float, planes: Sequence[Plane]) -> bool:
        """Mask the `planes` of the frame at `time` seconds, in place, and return whether the frame may be written.

        A frame that the detection pass never decoded, as can happen in a corrupt file, must be dropped.
        """
        frame_index = int(np.searchsorted(self.frame_times, time - TIME_TOLERANCE_SECONDS / 4))
        if frame_index == len(self.frame_times) or self.frame_times[frame_index] > time + TIME_TOLERANCE_SECONDS / 4:
            return False
        start, stop = np.searchsorted(self.frame_indices, [frame_index, frame_index + 1])
        for plane in planes if stop > start else ():
            draw_masks(plane, self.masks[start:stop], self.style)
        return True


def _compute_track_masks(tracks: Tracks, track_index: int, action: int) -> tuple[Array, Masks]:
    """Return the frame indices of track `track_index`, and a mask for each."""
    frame_indices, faces = tracks.interpolate_track(track_index)
    if action != MaskAction.UNMASKED:
        frame_indices, faces = _pad_track(tracks.frame_times, frame_indices, faces)
        return frame_indices, Masks.from_faces(faces, np.full(len(frame_indices), action))
    is_verified = tracks.is_verified(track_index, frame_indices)
    actions = np.where(is_verified, MaskAction.UNMASKED, MaskAction.MASK_HIGH_CONFIDENCE)
    return frame_indices, Masks.from_faces(faces, actions)


def _compute_row_masks(frame_times: Array, row: MaskRow) -> tuple[Array, Masks]:
    """Return the frame indices in the interval of `row`, or all if it has none, and a mask of its box for each."""
    start, end = row.interval or frame_times[[0, -1]]
    if start > frame_times[-1] + MAX_OVERRUN_SECONDS or end < frame_times[0] - MAX_OVERRUN_SECONDS:
        raise UnreadableMediaError(f"{row.location}: its time is outside the video's {frame_times[-1]:.1f} seconds")
    frame_indices = _pad_interval(frame_times, start, end)
    return frame_indices, Masks.from_boxes(np.tile(np.array(row.label.box), (len(frame_indices), 1)))


def _pad_interval(frame_times: Array, start: float, end: float) -> Array:
    """Return the indices of the frames from `start` to `end` seconds, padded by `PADDING_SECONDS` or else one frame."""
    first_index, stop_index = np.searchsorted(frame_times, [start - PADDING_SECONDS, end + PADDING_SECONDS])
    first_index = min(first_index, np.searchsorted(frame_times, start) - 1)
    stop_index = max(stop_index, np.searchsorted(frame_times, end, "right") + 1)
    return np.arange(max(0, first_index), min(len(frame_times), stop_index))


def _pad_track(frame_times: Array, frame_indices: Array, faces: Faces) -> tuple[Array, Faces]:
    """Extend a track at each end, and return its frame indices and faces.

    Each added box encloses both the box at that end and its extrapolated position.
    """
    padded_indices = _pad_interval(frame_times, *frame_times[frame_indices[[0, -1]]])
    nearest_indices = padded_indices.clip(frame_indices[0], frame_indices[-1])
    reflected_indices = (2 * nearest_indices - padded_indices).clip(frame_indices[0], frame_indices[-1])
    nearest_faces = faces[nearest_indices - frame_indices[0]]
    displacements = boxes.get_box_centers(nearest_faces.box - faces.box[reflected_indices - frame_indices[0]])
    extrapolated_boxes = nearest_faces.box + np.tile(displacements, 2)
    top_left = np.minimum(nearest_faces.box, extrapolated_boxes)[:, :2]
    bottom_right = np.maximum(nearest_faces.box, extrapolated_boxes)[:, 2:]
    return padded_indices, nearest_faces.replace_columns(box=np.hstack([top_left, bottom_right]))
