"""Shot boundary detection from differences between frame thumbnails."""

import cv2
import numpy as np

from facecli.core.records import Array

# At a cut, the frame difference in gray levels exceeds CUT_MIN_DIFFERENCE plus CUT_RATIO times the largest difference
# among the CUT_CONTEXT_FRAMES frames on each side.
CUT_MIN_DIFFERENCE = 6.0
CUT_RATIO = 2.5
CUT_CONTEXT_FRAMES = 2


def compute_frame_difference(first: Array, second: Array) -> float:
    """Return the 75th percentile of the absolute difference of two thumbnails, which ignores a local change."""
    return float(np.sort(cv2.absdiff(first, second), axis=None)[-first.size // 4])


class ShotCounter:
    """Numbers the shots of a video whose segments are added in order."""

    def __init__(self) -> None:
        self._shot_id = 0
        self._recent_differences = np.empty(0)
        self._last_thumbnail: Array | None = None

    def add_segment(self, differences: Array, end_thumbnails: Array) -> Array:
        """Return the shot ID of each frame, given its difference from its predecessor, shape (F,).

        The first frame's difference is computed here, from `end_thumbnails`: those of the first and the last frame.
        """
        first_difference = (
            0 if self._last_thumbnail is None else compute_frame_difference(self._last_thumbnail, end_thumbnails[0])
        )
        all_differences = np.concatenate([self._recent_differences, [first_difference], differences[1:]])
        shot_ids = self._shot_id + np.cumsum(detect_shot_boundaries(all_differences)[-len(differences) :])
        self._shot_id = shot_ids[-1]
        self._recent_differences = all_differences[-CUT_CONTEXT_FRAMES:]
        self._last_thumbnail = end_thumbnails[1]
        return shot_ids


def detect_shot_boundaries(differences: Array) -> Array:
    """Return whether each frame starts a shot, given `differences`, shape (F,), from each frame's predecessor.

    A flash gives two consecutive large differences, so it is not a boundary.
    """
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(differences, CUT_CONTEXT_FRAMES), 2 * CUT_CONTEXT_FRAMES + 1
    )
    return np.asarray(
        differences > CUT_MIN_DIFFERENCE + CUT_RATIO * np.delete(windows, CUT_CONTEXT_FRAMES, axis=1).max(axis=1)
    )
