"""The user's rows as anonymization reads them: from the labels file, and from input tables that have boxes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from facecli.core.labels import LabelRow, find_face
from facecli.core.records import IGNORE, UNKNOWN, YES, Faces
from facecli.core.tracks import Tracks
from facecli.io.faces_csv import BOX_COLUMNS, find_label_column, read_seconds
from facecli.io.labels_file import LABELS_FORMAT, parse_label_row
from facecli.io.media_lists import LIST_SUFFIXES
from facecli.io.paths import PathResolver
from facecli.io.tables import Table, read_header


@dataclass(frozen=True)
class MaskRow(LabelRow):
    location: str  # the table and the line number, for messages
    interval: tuple[float, float] | None  # in a video, the row's `start` and `end`, or else its `time`, in seconds
    is_forced: bool  # whether the row masks its face, whoever that is; it then neither names nor enrolls it

    def find_face_index(self, faces: Faces, tracks: Tracks | None) -> int | None:
        """Return the index in `faces` that the row refers to. In a video, its box may be in any frame of `tracks`."""
        if tracks is None or self.label.box is None or self.label.time is None:
            return find_face(self.label, faces)
        visible_faces = tracks.get_faces_at(self.label.time)
        index = find_face(self.label, visible_faces)
        return None if index is None else int(visible_faces.number[index])


def read_mask_rows(path: Path, images: Path | None) -> list[MaskRow]:
    """Return the rows of the table `path` that have a label or a box. A box without a label is forced."""
    has_boxes = bool(read_header(path, LABELS_FORMAT, ["path", *BOX_COLUMNS]))
    table = Table(path, LABELS_FORMAT, ["path"])
    label_column = find_label_column(table, required=not has_boxes)
    resolver = PathResolver(path, images)
    rows = []
    for row in table:
        has_box = any(row[column] for column in BOX_COLUMNS)
        if is_forced := has_box and not row[label_column] and row["verdict"].casefold() != IGNORE:
            row.cells.update({label_column: UNKNOWN, "verdict": YES})
        if parsed := parse_label_row(row, label_column, resolver):
            times = [time for time in read_seconds(row) if not np.isnan(time)]
            interval = (min(times), max(times)) if times else None
            location = f"{path}, line {row.line_number}"
            rows.append(MaskRow(parsed.path, parsed.digest, parsed.label, location, interval, is_forced))
    return rows


def read_input_boxes(sources: Sequence[Path], images: Path | None) -> list[MaskRow]:
    """Return the rows with a box, other than `ignore` rows, of the tables among `sources`. All are forced."""
    return [
        replace(row, is_forced=True)
        for table in select_tables(sources, BOX_COLUMNS)
        for row in read_mask_rows(table, images)
        if row.label.box and row.label.verdict != IGNORE
    ]


def select_tables(sources: Sequence[Path], columns: Sequence[str]) -> list[Path]:
    """Return the `sources` that are tables with a `path` column and `columns`."""
    lists = (source for source in sources if source.suffix.lower() in LIST_SUFFIXES and source.is_file())
    return [source for source in lists if read_header(source, LABELS_FORMAT, ["path", *columns])]
