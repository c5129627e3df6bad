"""Parse the user's labels file: `path,min_x,min_y,max_x,max_y,label,verdict,digest`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from facecli.core.cache_keys import parse_digest
from facecli.core.identity import IdentitySpellings
from facecli.core.labels import LabelRow
from facecli.core.records import IGNORE, NO, YES, Label
from facecli.io.faces_csv import find_label_column, read_box, read_seconds
from facecli.io.paths import PathResolver
from facecli.io.tables import Row, Table

LABELS_FORMAT = "a labels file: a CSV with path and label, and optionally a box, verdict and digest"


def read_labels(path: Path, images: Path | None = None) -> list[LabelRow]:
    """Return the rows of the file, with each identity in its first spelling."""
    return canonicalize_rows(parse_labels(path, images), IdentitySpellings(), path)


def canonicalize_rows(rows: Sequence[LabelRow], spellings: IdentitySpellings, source: object) -> list[LabelRow]:
    """Return `rows` with their names as in `spellings`. `source` names them in the report of merged spellings."""
    replacements = spellings.register((row.label.name for row in rows), source)
    return [
        replace(row, label=replace(row.label, name=replacements[row.label.name]))
        if row.label.name in replacements
        else row
        for row in rows
    ]


def parse_labels(path: Path, images: Path | None = None) -> list[LabelRow]:
    """Return the rows as they are spelled. Rows without a label, such as those copied from a result, are skipped."""
    table = Table(path, LABELS_FORMAT, ["path"])
    resolver = PathResolver(path, images)
    label_column = find_label_column(table, required=True)
    return [label_row for row in table if (label_row := parse_label_row(row, label_column, resolver))]


def parse_label_row(row: Row, label_column: str, resolver: PathResolver) -> LabelRow | None:
    """Parse `row`. Return None if its `label_column` is empty and its verdict is not `ignore`."""
    label = _parse_label(row, row[label_column])
    if not label.name and label.verdict != IGNORE:
        return None
    return LabelRow(resolver.resolve(row.get_required("path")), parse_digest(row["digest"] or row["stamp"]), label)


def _parse_label(row: Row, name: str) -> Label:
    verdict = row["verdict"].casefold()
    if verdict not in (YES, NO, IGNORE):
        is_confirmed = row.parse_boolean(verdict, "verdict", "yes, no or ignore")
        verdict = NO if is_confirmed is False else YES
    if verdict == NO and not name:
        raise row.make_error("verdict is no, but label is empty: give the name to reject")
    coordinates = read_box(row)
    *_, time = read_seconds(row)
    box = None if math.isnan(coordinates[0]) else tuple(coordinates)
    return Label(name, box, row.get_integer("face", 0), verdict, None if math.isnan(time) else time)
