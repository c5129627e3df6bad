"""Tables with one row per face: the faces CSV, the landmarks CSV, and any list with a `path` column."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, islice, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from facecli.core.errors import FacecliError
from facecli.core.records import NO_FACE, OK, Faces, Label, MediaItem
from facecli.io.paths import PathResolver
from facecli.io.result_tables import write_result_table
from facecli.io.tables import Row, Table
from facecli.io.videos import is_video

FORMAT_DESCRIPTION = "a faces CSV (window-detect writes one)"
BOX_COLUMNS = ("min_x", "min_y", "max_x", "max_y")
TIME_COLUMNS = ("start", "end", "time")  # of a track in a video
LABEL_COLUMNS = ("label", "person", "name", "person_name", "identity", "who")

log = logging.getLogger(__name__)


def get_landmark_columns(landmark_count: int) -> list[str]:
    """Return the column names x0, y0, x1, y1, … for `landmark_count` landmarks."""
    return [f"{axis}{index}" for index in range(landmark_count) for axis in "xy"]


def find_numbered_columns(table: Table, prefix: str) -> list[str]:
    """Return the consecutive columns of `table` that are `prefix` and an index from 0, such as e0, e1, …."""
    columns = set(table.columns)
    return list(takewhile(columns.__contains__, (f"{prefix}{index}" for index in count())))


def find_label_column(table: Table, *, required: bool = False) -> str:
    """Return the first of `LABEL_COLUMNS` in `table`, with a warning if it is not `label`."""
    label_column = next((column for column in LABEL_COLUMNS if column in table.columns), None)
    if label_column is None and required:
        raise FacecliError(f"{table.path}: no column names people; head that column `label`")
    if label_column and label_column != "label":
        first_rows = list(islice(table, 5))
        if first_rows and all(row[label_column] == re.split(r"[/\\]", row["path"])[-1] for row in first_rows):
            return "label"  # the column holds file names
        log.warning("%s: the column `%s` is taken for the labels", table.path, label_column)
    return label_column or "label"


def read_faces(
    path: Path,
    images: Path | None = None,
    required: Sequence[str] = ("path", *BOX_COLUMNS),
    description: str = FORMAT_DESCRIPTION,
) -> list[MediaItem]:
    """Return one item per path, in order of first occurrence. A row without a box gives a box of NaN."""
    table = Table(path, description, required)
    resolver = PathResolver(path, images)
    rows_by_path: dict[str, list[Row]] = defaultdict(list)
    label_column = find_label_column(table)
    for row in table:
        row.cells["label"] = row.cells.get(label_column, "")
        row.cells.setdefault("stamp", row["digest"])
        rows_by_path[resolver.resolve(row.get_required("path"))].append(row)
    if {"face", "min_x", "x0"}.isdisjoint(table.columns):
        return [_parse_label_rows(media_path, rows) for media_path, rows in rows_by_path.items()]
    landmark_count = len(find_numbered_columns(table, "x")) or 5
    return [_parse_face_rows(media_path, rows, landmark_count) for media_path, rows in rows_by_path.items()]


def write_faces(
    path: Path | None, items: Iterable[MediaItem], images: Path | None = None, landmark_count: int = 5
) -> None:
    """Write one row per face of `items`, and one per item without a face. A `path` of None is standard output."""
    resolver = PathResolver(path, images)
    numeric_columns = [*BOX_COLUMNS, "prob", *get_landmark_columns(landmark_count)]

    def iterate_rows() -> Iterator[list[Any]]:
        for item in items:
            stored_path = resolver.to_stored_path(item.path)
            faces = item.detections
            for number, box, prob, landmarks, label, seconds in zip(
                faces.number, faces.box, faces.prob, faces.points, faces.label, faces.seconds, strict=True
            ):
                yield [
                    stored_path,
                    number,
                    *box,
                    prob,
                    *landmarks.ravel(),
                    item.status,
                    label,
                    item.cache_key,
                    *seconds,
                ]
            if not faces:
                yield [stored_path, None, *[None] * len(numeric_columns), item.status, item.label, item.cache_key]

    write_result_table(
        path, ["path", "face", *numeric_columns, "status", "label", "stamp", *TIME_COLUMNS], iterate_rows()
    )


def write_counts(path: Path | None, items: Iterable[MediaItem], images: Path | None = None) -> None:
    resolver = PathResolver(path, images)
    rows = (
        [resolver.to_stored_path(item.path), None if item.is_unreadable else len(item.detections), item.status]
        for item in items
    )
    write_result_table(path, ["path", "count", "status"], rows)


def read_box(row: Row) -> list[float]:
    """Return `[min_x, min_y, max_x, max_y]` of `row` in pixels, or four NaNs if it has no box."""
    if not any(row[column] for column in BOX_COLUMNS):
        return [math.nan] * 4
    left, top, right, bottom = map(row.get_float, BOX_COLUMNS)
    if right <= left or bottom <= top:
        raise row.make_error("the box is empty: max_x and max_y must exceed min_x and min_y")
    return [left, top, right, bottom]


def read_seconds(row: Row) -> list[float]:
    """Return a track's start, end and time in seconds. For an image, ignore those columns and return NaNs."""
    if not is_video(row["path"]):
        return [math.nan] * 3
    time = row.get_float("time", math.nan)
    return [row.get_float(column, time) for column in TIME_COLUMNS]


def _parse_label_rows(path: str, rows: list[Row]) -> MediaItem:
    """Return an item without detections. Each of `rows` labels its main face, and the last takes precedence."""
    first_label, *later_labels = [row["label"] for row in rows if row["label"]] or [""]
    return MediaItem(path, first_label, cache_key=rows[0]["stamp"], labels=tuple(map(Label, later_labels)))


def _parse_face_rows(path: str, rows: list[Row], landmark_count: int) -> MediaItem:
    first_row = rows[0]
    label_only_rows = [row for row in rows if not (row["face"] or row["min_x"] or row["x0"])]
    if len(label_only_rows) == len(rows) and not first_row["status"]:
        return _parse_label_rows(path, rows)
    main_labels = tuple(Label(row["label"]) for row in label_only_rows if row["label"])
    rows = [row for row in rows if row not in label_only_rows]
    if not rows:
        return MediaItem(path, first_row["label"], Faces.of(), first_row["status"] or NO_FACE, first_row["stamp"])
    numbers = [row.get_integer("face", index) for index, row in enumerate(rows)]
    if len(set(numbers)) < len(numbers) and first_row["track"]:
        raise first_row.make_error(
            "this table has a row for every frame; give the video itself, or a table from window-detect"
        )
    if len(set(numbers)) < len(numbers):
        raise rows[-1].make_error("a face of this photo is listed twice")
    boxes = [read_box(row) for row in rows]
    probabilities = [row.get_float("prob", 1.0) for row in rows]
    faces = Faces.of(
        boxes,
        prob=probabilities,
        is_whole_image=np.equal(probabilities, 0),
        points=np.reshape(
            [row.get_floats(get_landmark_columns(landmark_count), math.nan) for row in rows], (-1, landmark_count, 2)
        ),
        number=numbers,
        label=[row["label"] for row in rows],
        seconds=list(map(read_seconds, rows)),
    )
    return MediaItem(path, "", faces, OK, first_row["stamp"], main_labels)
