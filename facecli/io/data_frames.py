"""Any result file as a pandas DataFrame."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from facecli.core.errors import FacecliError
from facecli.core.records import OK
from facecli.io.embeddings import is_embeddings, read_embeddings
from facecli.io.faces_csv import BOX_COLUMNS, TIME_COLUMNS, get_landmark_columns
from facecli.io.paths import PathResolver
from facecli.io.tables import Row, Table, read_header

FORMAT_DESCRIPTION = (
    "a result file: embeddings, or a table of faces, landmarks, names, clusters or scores, or a training log"
)
KEY_COLUMNS = ("path", "path1", "epoch", "rowid")
PATH_COLUMNS = ("path", "path1", "path2")
BOOLEAN_COLUMNS = ("same", "match", "left_out")
INTEGER_COLUMNS = ("face", "cluster", "count", "copy", "fold", "epoch", "rowid", "frame", "track", "faces1", "faces2")
FLOAT_COLUMN_PATTERN = re.compile(
    r"[xy]\d+|m(in|ax)_[xy][12]?|threshold|prob|score|quality[12]?|sharpness|location|start|end|time"
)


def read_data_frame(path: Path) -> pd.DataFrame:
    """Read the result file `path`, with media paths relative to the working directory.

    Text columns are not converted, so labels such as 007 and NA are preserved.
    """
    if is_embeddings(path):
        return _read_embeddings_frame(path)
    key_column = next((column for column in KEY_COLUMNS if read_header(path, FORMAT_DESCRIPTION, [column])), None)
    if key_column is None:
        raise FacecliError(f"{path}: expected {FORMAT_DESCRIPTION}")
    table = Table(path, FORMAT_DESCRIPTION, [key_column])
    resolver = PathResolver(path)
    rows = list(table)
    return pd.DataFrame(
        {name: _parse_column(name, rows, resolver, key_column == "epoch") for name in filter(None, table.columns)}
    )


def _parse_column(name: str, rows: list[Row], resolver: PathResolver, is_numeric: bool) -> Any:
    if name in BOOLEAN_COLUMNS:
        return pd.array([row.get_boolean(name) for row in rows], "boolean")
    if name in INTEGER_COLUMNS:
        return pd.array([row.get_integer(name) if row[name] else None for row in rows], "Int64")
    if is_numeric or FLOAT_COLUMN_PATTERN.fullmatch(name):
        return np.array([row.get_float(name, np.nan) for row in rows])
    return pd.array(
        [resolver.resolve(row[name]) if name in PATH_COLUMNS and row[name] else row[name] for row in rows], "str"
    )


def _read_embeddings_frame(path: Path) -> pd.DataFrame:
    """Return one row per face and, as in the CSV, one per image without a face."""
    embeddings = read_embeddings([path])
    faces = embeddings.faces
    columns = {"path": embeddings.path, "face": pd.array(faces.number, "Int64"), "label": faces.label}
    columns |= {"embedding": pd.Series(list(np.array(faces.embedding)), dtype=object)}
    columns |= dict(zip(BOX_COLUMNS, faces.box.T, strict=True)) | {"prob": faces.prob}
    columns |= dict(zip(get_landmark_columns(5), faces.points.reshape(-1, 10).T, strict=True))
    columns |= {"copy": pd.array(faces.copy, "Int64"), "sharpness": faces.sharpness, "quality": faces.quality}
    columns |= dict(zip(TIME_COLUMNS, faces.seconds.T, strict=True)) | {"capture_time": faces.capture_time}
    parts = [pd.DataFrame(columns).assign(status=OK)]
    if embeddings.faceless_items:
        faceless_rows = [(item.path, item.label, item.status) for item in embeddings.faceless_items]
        parts.append(pd.DataFrame(faceless_rows, columns=["path", "label", "status"]))
    frame = pd.concat(parts, ignore_index=True).assign(embedder=embeddings.spec.name)
    return frame.astype(dict.fromkeys(("path", "label", "status"), "str"))
