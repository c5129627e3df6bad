"""Running the tracker over the detections of a whole video, one segment at a time."""

import math
from array import array
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from facecli.core.numeric import round_for_output
from facecli.core.records import Array, Faces
from facecli.core.tracks import Tracks
from facecli.tracking.frame_verification import find_verified_frames
from facecli.tracking.shot_boundaries import ShotCounter
from facecli.tracking.track import Track
from facecli.tracking.tracker import Tracker


def link_segments(tracker: Tracker, segments: Iterable[Mapping[str, Array]]) -> Tracks:
    """Link `segments`, the results of `VideoDetector.detect_segment` in order. Only one is in memory at a time."""
    frame_times = array("d")
    tracks: list[Track] = []

    def add_confirmed_tracks(ended_tracks: list[Track]) -> None:
        for track in ended_tracks:
            if _is_confirmed(track, frame_times, tracker):
                track.release_pool()
                tracks.append(track)

    previous_shot_id = 0
    for faces, frame_index, shot_id in _iterate_frames(segments, frame_times):
        previous_time = frame_times[max(0, frame_index - 1)]
        add_confirmed_tracks(tracker.end_tracks(previous_time, is_new_shot=shot_id != previous_shot_id))
        tracker.update(faces, frame_index, frame_times[frame_index])
        previous_shot_id = shot_id
    add_confirmed_tracks(tracker.active_tracks)
    return _build_tracks(_sort_tracks(tracks), np.array(frame_times), tracker)


def _iterate_frames(
    segments: Iterable[Mapping[str, Array]], frame_times: array[float]
) -> Iterator[tuple[Faces, int, int]]:
    """Yield (faces, frame index, shot ID) for each frame with a detection.

    The times of all frames are appended to `frame_times`, a segment at a time.
    """
    shot_counter = ShotCounter()
    for segment in segments:
        if not len(times := segment["frame_times"]):
            continue
        frame_offset = len(frame_times)
        frame_times.extend(times.tolist())
        shot_ids = shot_counter.add_segment(segment["changes"], segment["end_thumbnails"])
        faces = Faces.from_arrays(segment)
        faces = faces.replace_columns(seconds=np.repeat(times[segment["frame"], None], 3, axis=1))
        for index in np.unique(segment["frame"]).tolist():
            yield faces[segment["frame"] == index], frame_offset + index, shot_ids[index]


def _is_confirmed(track: Track, frame_times: array[float], tracker: Tracker) -> bool:
    """Return whether `track` has `min_hits`, or has a hit in a frame that is displayed too long for another to follow.

    The video's last frame is taken to be displayed as long as the one before it.
    """
    if track.hit_count >= tracker.config.min_hits:
        return True
    observations = track.get_observations()
    index = min(int(observations[observations[:, 5].argmax(), 0]), len(frame_times) - 2)
    duration = frame_times[index + 1] - frame_times[index] if index >= 0 else math.inf
    return track.hit_count > 0 and duration > tracker.config.tentative_max_age


def _sort_tracks(tracks: list[Track]) -> list[Track]:
    """Return the main track, which has the largest size × frame count, and then the rest by their first frames."""
    tracks = sorted(tracks, key=lambda track: tuple(track.get_observations()[0, :2]))
    if tracks:
        weights = [track.representative_face.size[0] * (1 + np.ptp(track.get_observations()[:, 0])) for track in tracks]
        tracks.insert(0, tracks.pop(int(np.argmax(weights))))
    return tracks


def _build_tracks(tracks: list[Track], frame_times: Array, tracker: Tracker) -> Tracks:
    observations = [track.get_observations() for track in tracks]
    faces = Faces.concat([track.representative_face for track in tracks])
    pooled_faces = Faces.concat([track.pooled_face for track in tracks])
    spans = frame_times[np.array([rows[[0, -1], 0] for rows in observations], int).reshape(-1, 2)]
    faces = faces.replace_columns(
        number=np.arange(len(tracks)),
        seconds=round_for_output(np.column_stack([spans, faces.time]), 3),
        embedding=pooled_faces.embedding,
        quality=pooled_faces.quality,
        sharpness=pooled_faces.sharpness,
    )
    return Tracks(faces, frame_times, observations, find_verified_frames(tracks, frame_times, tracker))
