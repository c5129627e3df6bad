"""The findings CSV of a data set audit."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from facecli.core.findings import FaceLocation, Finding, FindingKind
from facecli.io.faces_csv import BOX_COLUMNS
from facecli.io.paths import PathResolver
from facecli.io.result_tables import write_result_table
from facecli.io.tables import Row, Table

FORMAT_DESCRIPTION = "a findings CSV (audit-faces writes one)"
REQUIRED_COLUMNS = ("path", "finding")
OTHER_PREFIX = "other_"
COLUMNS = (
    *("path", *BOX_COLUMNS, "label", "finding", "other_path", "other_label", "score", "status", "digest", "time"),
    *(OTHER_PREFIX + column for column in (*BOX_COLUMNS, "digest", "time")),
)


def write_findings(path: Path | None, findings: Iterable[Finding], images: Path | None) -> None:
    """Write one row per finding. A `path` of None is standard output."""
    resolver = PathResolver(path, images)

    def format_face(face: FaceLocation, prefix: str) -> dict[str, Any]:
        cells = {
            "path": resolver.to_stored_path(face.path),
            "label": face.label,
            "digest": face.digest,
            "time": face.time,
        }
        return {prefix + name: cell for name, cell in (cells | dict(zip(BOX_COLUMNS, face.box, strict=False))).items()}

    def format_row(finding: Finding) -> list[Any]:
        cells = {"finding": finding.kind.value, "score": round(float(finding.score), 4), "status": finding.status}
        cells |= format_face(finding.face, "")
        if finding.other:
            cells |= format_face(finding.other, OTHER_PREFIX)
        return [cells.get(column) for column in COLUMNS]

    write_result_table(path, COLUMNS, map(format_row, findings))


def read_findings(path: Path, images: Path | None) -> list[Finding]:
    resolver = PathResolver(path, images)
    kinds = {kind.value: kind for kind in FindingKind}

    def parse_face(row: Row, prefix: str) -> FaceLocation:
        box_columns = [prefix + column for column in BOX_COLUMNS]
        return FaceLocation(
            resolver.resolve(row.get_required(f"{prefix}path")),
            tuple(row.get_floats(box_columns).tolist()) if any(row[column] for column in box_columns) else (),
            row[f"{prefix}digest"],
            row.get_float(f"{prefix}time") if row[f"{prefix}time"] else None,
            row[f"{prefix}label"],
        )

    def parse_row(row: Row) -> Finding:
        kind = kinds.get(row["finding"].casefold())
        if kind is None:
            raise row.make_error(f"`finding` is {row['finding']!r}; expected one of {', '.join(kinds)}")
        other = parse_face(row, OTHER_PREFIX) if row["other_path"] else None
        return Finding(kind, parse_face(row, ""), other, row.get_float("score", math.nan), row["status"])

    return list(map(parse_row, Table(path, FORMAT_DESCRIPTION, REQUIRED_COLUMNS)))
