"""Pairs of images: LFW's lists, the pairs CSV and the scores CSV."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from facecli.core.errors import FacecliError
from facecli.core.pairs import Pair
from facecli.core.records import OK
from facecli.core.serialization import serialize_record
from facecli.io.directory_scan import IMAGE_SUFFIXES
from facecli.io.faces_csv import BOX_COLUMNS
from facecli.io.paths import PathResolver
from facecli.io.result_tables import write_result_table
from facecli.io.tables import Line, Table, read_header, read_lines

FORMAT_DESCRIPTION = "pairs: a CSV with path1,path2 and optionally same, or a list in LFW's format"
PAIR_COLUMNS = ("path1", "path2")
FACE_COLUMNS = tuple(f"{column}{side}" for side in (1, 2) for column in ("faces", *BOX_COLUMNS))


def read_pairs(path: Path, images: Path | None = None) -> list[Pair]:
    """Read a pairs CSV, a scores CSV or a list in LFW's format. `images` is the base of relative paths."""
    resolver = PathResolver(path, images)
    if read_header(path, FORMAT_DESCRIPTION, PAIR_COLUMNS):
        table = Table(path, FORMAT_DESCRIPTION, PAIR_COLUMNS)
        truth_column = "label" if "same" not in table.columns and "label" in table.columns else "same"
        resolve_path = cache(resolver.resolve)
        pairs = [
            Pair(
                resolve_path(row.get_required("path1")),
                resolve_path(row.get_required("path2")),
                row.get_boolean(truth_column),
                row["group"],
                row.get_integer("fold") if row["fold"] else None,
                row.get_float("score", math.nan),
                row.get_boolean("match"),
                row["status"] or OK,
                row.get_float("quality1", math.nan),
                row.get_float("quality2", math.nan),
            )
            for row in table
        ]
    else:
        pairs = _read_pair_list(path, resolver)
    if not pairs:
        raise FacecliError(f"{path}: expected {FORMAT_DESCRIPTION}, but found no pairs")
    return pairs


def write_pairs(path: Path | None, pairs: Sequence[Pair], images: Path | None = None) -> None:
    """Write the labeled `pairs`. The column `group` is included only if a pair has one."""
    format_path = cache(PathResolver(path, images).to_stored_path)
    columns = [*PAIR_COLUMNS, "same", "fold"]
    if any(pair.group for pair in pairs):
        columns.append("group")
    rows = (
        [format_path(pair.first), format_path(pair.second), int(bool(pair.same)), pair.fold, pair.group][: len(columns)]
        for pair in pairs
    )
    write_result_table(path, columns, rows)


def write_scores(
    path: Path | None, pairs: Sequence[Pair], images: Path | None = None, threshold: float | None = None
) -> None:
    """Write the scored `pairs`. The columns `same` and `group` are included only if a pair has a value."""
    format_path = cache(PathResolver(path, images).to_stored_path)
    optional_columns = [
        key for key in ("same", "group") if any(serialize_record(pair)[key] not in (None, "") for pair in pairs)
    ]
    columns = [*optional_columns, "score", "match", "status", "quality1", "quality2"]

    def iterate_cells(pair: Pair) -> Iterator[object]:
        yield from map(format_path, (pair.first, pair.second))
        values = serialize_record(pair)
        yield from (int(values[key]) if isinstance(values[key], bool) else values[key] for key in columns)
        yield threshold
        for face in pair.face1, pair.face2:
            yield face.face_count if face else None
            yield from face.box if face and face.box else [None] * len(BOX_COLUMNS)

    rows = (list(iterate_cells(pair)) for pair in pairs)
    write_result_table(path, [*PAIR_COLUMNS, *columns, "threshold", *FACE_COLUMNS], rows)


def _read_pair_list(path: Path, resolver: PathResolver) -> list[Pair]:
    pairs: list[Pair] = []
    counts: list[int] = []
    titles: list[Line] = []
    for line in read_lines(path, FORMAT_DESCRIPTION):
        if pair := _parse_pair(line, resolver):
            pairs.append(pair)
        elif pairs or counts or any(Path(field).suffix.lower() in IMAGE_SUFFIXES for field in line.fields):
            raise line.make_error("expected 'name n1 n2', 'name1 n1 name2 n2', or two photos and an optional 1 or 0")
        elif all(field.isdecimal() for field in line.fields):
            counts = [int(field) for field in line.fields]
        else:
            titles.append(line)
    for title in titles if pairs else ():
        title.skip_as_title()
    if len(counts) == 2 and len(pairs) == 2 * math.prod(counts):  # LFW's header: fold count, pairs per class and fold
        return [replace(pair, fold=index // (2 * counts[1])) for index, pair in enumerate(pairs)]
    return pairs


def _parse_pair(line: Line, resolver: PathResolver) -> Pair | None:
    """Parse `line` as 'name n1 n2', 'name1 n1 name2 n2' or two paths and an optional flag; else return None."""

    def resolve_lfw_path(name: str, number: str) -> str:
        return resolver.resolve(f"{name}/{name}_{int(number):04}.jpg")

    match line.fields:
        case [name, first, second] if first.isdecimal() and second.isdecimal():
            return Pair(resolve_lfw_path(name, first), resolve_lfw_path(name, second), True)
        case [name, first, other, second] if first.isdecimal() and second.isdecimal():
            return Pair(resolve_lfw_path(name, first), resolve_lfw_path(other, second), name == other)
        case [first, second, *flag] if {Path(first).suffix.lower(), Path(second).suffix.lower()} <= IMAGE_SUFFIXES:
            return Pair(
                resolver.resolve(first), resolver.resolve(second), line.parse_boolean(" ".join(flag), "the third field")
            )
    return None
