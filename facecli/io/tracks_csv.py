"""The tracks CSV: a row for each face in each frame of a video."""

from collections.abc import Iterable, Iterator
from heapq import merge
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from facecli.core.numeric import round_for_output
from facecli.core.records import MediaItem
from facecli.core.tracks import Tracks
from facecli.io.faces_csv import BOX_COLUMNS, get_landmark_columns
from facecli.io.paths import PathResolver
from facecli.io.result_tables import write_result_table

DETECTION_COLUMNS = (*BOX_COLUMNS, "prob", *get_landmark_columns(5))


def write_tracks(path: Path | None, videos: Iterable[tuple[MediaItem, Tracks | None]], images: Path | None) -> None:
    """Write the tracks of `videos` to `path`, in frame order.

    The `face` column is the index within a frame, and `track` equals the `face` column of the other tables.
    """
    resolver = PathResolver(path, images)

    def iterate_rows() -> Iterator[list[Any]]:
        for video, tracks in videos:
            stored_path = resolver.to_stored_path(video.path)
            labels = video.detections.label
            if not tracks or not video.faces:
                yield [stored_path, None, *[None] * len(DETECTION_COLUMNS), video.status, video.label, video.cache_key]
                continue
            detections = merge(*(_iterate_detections(tracks, track_index) for track_index in range(len(labels))))
            for frame_index, faces in groupby(detections, lambda face: face[0]):
                time = round(float(tracks.frame_times[frame_index]), 3)
                for face_index, (_, track_index, values) in enumerate(faces):
                    yield [
                        stored_path,
                        face_index,
                        *values,
                        video.status,
                        labels[track_index],
                        video.cache_key,
                        frame_index,
                        time,
                        track_index,
                    ]

    write_result_table(
        path, ["path", "face", *DETECTION_COLUMNS, "status", "label", "stamp", "frame", "time", "track"], iterate_rows()
    )


def _iterate_detections(tracks: Tracks, track_index: int) -> Iterator[tuple[int, int, list[float]]]:
    """Return (frame index, `track_index`, values of `DETECTION_COLUMNS`) for each frame of a track."""
    frame_indices, faces = tracks.interpolate_track(track_index)
    values = np.column_stack(
        [round_for_output(faces.box), round_for_output(faces.prob, 5), round_for_output(faces.points.reshape(-1, 10))]
    )
    return (
        (int(frame_index), track_index, row.tolist()) for frame_index, row in zip(frame_indices, values, strict=True)
    )
