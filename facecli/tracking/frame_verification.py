"""Finding the frames in which a track certainly shows its own identity.

A track also holds faces that were assigned by motion alone, and blends of two faces in a crossing or a dissolve. A
decision to leave the track visible must not extend to those.
"""

from collections.abc import Sequence
from itertools import chain, compress

import numpy as np

from facecli.core.records import Array, Boxes
from facecli.tracking.track import Track
from facecli.tracking.tracker import Tracker

BLEND_SECONDS = 1.5  # a track's face can be part of a blend for this long before its start and after its end


def find_verified_frames(tracks: Sequence[Track], frame_times: Array, tracker: Tracker) -> list[Array]:
    """Return the verified frame indices of each of `tracks`, or an empty list if they kept no embeddings.

    A frame is verified if its face has `min_verified_similarity` to the track's pooled embedding, and does not match
    another identity's track whose box intersects its own.
    """
    if not any(track.frames_by_embedding for track in tracks):
        return []
    observations = [track.get_observations() for track in tracks]
    start_times, end_times = frame_times[np.array([rows[[0, -1], 0] for rows in observations], int)].T
    verified_frames = []
    for index, track in enumerate(tracks):
        frame_indices = _find_matching_frames(track, track, tracker, tracker.config.min_verified_similarity)
        is_neighbor = _compute_gaps(start_times, end_times, start_times[index], end_times[index]) <= BLEND_SECONDS
        for other in np.flatnonzero(is_neighbor).tolist():
            times = frame_times[frame_indices]
            is_close = _compute_gaps(times, times, start_times[other], end_times[other]) <= BLEND_SECONDS
            is_close &= _is_intersecting(
                _interpolate_boxes(observations[index], frame_indices),
                _interpolate_boxes(observations[other], frame_indices),
            )
            if other != index and is_close.any():
                frame_indices = frame_indices[~_find_blends(track, tracks[other], frame_indices, is_close, tracker)]
        verified_frames.append(frame_indices)
    return verified_frames


def _find_matching_frames(track: Track, reference: Track, tracker: Tracker, min_similarity: float) -> Array:
    """Return the sorted indices of the frames of `track` whose faces have `min_similarity` to `reference`."""
    pooled_embedding = reference.pooled_face.embedding
    embeddings = np.frombuffer(b"".join(track.frames_by_embedding), np.float16).reshape(-1, pooled_embedding.size)
    is_match = tracker.compute_similarities(pooled_embedding, embeddings.astype(np.float32))[0] >= min_similarity
    return np.sort(np.fromiter(chain.from_iterable(compress(track.frames_by_embedding.values(), is_match)), int))


def _find_blends(track: Track, other: Track, frame_indices: Array, is_close: Array, tracker: Tracker) -> Array:
    """Return which of `frame_indices` of `track` may show `other`'s identity, which `is_close` in those frames."""
    # Rows and columns: the pooled embedding, then the anchor, which predates any blend that entered the pool.
    similarities = tracker.compute_similarities(
        *(np.vstack([member.pooled_face.embedding, member.anchor_face.embedding]) for member in (track, other))
    )
    if similarities.min() >= tracker.config.min_similarity:  # one identity
        return np.zeros_like(is_close)
    if similarities[1, 0] < 0 <= similarities[0, 0]:  # the pooled embedding is a blend, so no decision on it holds
        return np.ones_like(is_close)
    return np.asarray(is_close & np.isin(frame_indices, _find_matching_frames(track, other, tracker, 0)))


def _compute_gaps(start_times: Array, end_times: Array, start_time: float, end_time: float) -> Array:
    """Return the seconds between each of several intervals and one other. It is negative where they overlap."""
    return np.maximum(start_times - end_time, start_time - end_times)


def _interpolate_boxes(observations: Array, frame_indices: Array) -> Boxes:
    """Return a track's box at each of `frame_indices`. Outside the track, that is its first or last box."""
    return np.column_stack([np.interp(frame_indices, observations[:, 0], column) for column in observations.T[1:5]])


def _is_intersecting(first: Boxes, second: Boxes) -> Array:
    return np.asarray(((first[:, :2] < second[:, 2:]) & (second[:, :2] < first[:, 2:])).all(axis=1))
