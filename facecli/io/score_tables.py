"""Reading score tables: the output of verify-pairs, or any table with the columns `score` and `same`."""

import logging
import math
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd

from facecli.core.errors import FacecliError
from facecli.core.identity import IdentitySpellings
from facecli.core.pair_identities import infer_identities
from facecli.core.records import Array
from facecli.core.score_table import ScoreTable
from facecli.io.atomic import is_stream
from facecli.io.tables import BOOLEAN_VALUES, MISSING_NUMBERS, TOTALS_LABEL_PATTERN, Row, Table, parse_number

FORMAT_DESCRIPTION = "a score table (verify-pairs writes one from labeled pairs)"
NUMBER_COLUMNS = ("score", "threshold")
BOOLEAN_COLUMNS = ("same", "match")
LABEL_COLUMNS = ("label1", "label2")
PATH_COLUMNS = ("path1", "path2")
TEXT_COLUMNS = ("group", *LABEL_COLUMNS, *PATH_COLUMNS)
MAX_GROUP_COUNT = 500

log = logging.getLogger(__name__)


def read_score_table(path: Path) -> ScoreTable:
    """Read the rows of `path` that have a value in `same`."""
    if is_stream(path):  # the header and the rows are read in separate passes
        raise FacecliError(f"{path}: a score table cannot be read from a pipe; save it as a file")
    table = Table(path, FORMAT_DESCRIPTION, ["score", "same"])
    try:
        frame = _parse_columns(table)
    except ValueError:
        frame = _parse_rows(table)
    is_labeled = frame["same"].notna()
    if not frame["score"][is_labeled].notna().any():
        raise FacecliError(f"{path}: no row has both a score and a value in the column same")
    if not is_labeled.all():
        log.warning("%s: %d rows are skipped, because same is empty", path, (~is_labeled).sum())
        frame = frame[is_labeled]
    is_genuine = frame["same"].to_numpy() == 1
    has_matches = "match" in frame and frame["match"].notna().any()
    thresholds = frame["threshold"].dropna().unique() if "threshold" in frame else []
    return ScoreTable(
        name=str(path),
        scores=frame["score"].fillna(-math.inf).to_numpy(),
        is_genuine=is_genuine,
        group_masks=_get_group_masks(frame["group"], path) if "group" in frame else {},
        identities=_get_identities(frame, is_genuine),
        matches=frame["match"].to_numpy() == 1 if has_matches else None,
        threshold=float(thresholds[0]) if len(thresholds) == 1 else None,
    )


def _parse_columns(table: Table) -> pd.DataFrame:
    """Return what `_parse_rows` does, many times as fast. Raise ValueError for a table that needs `_parse_rows`."""
    number_indices = [index for index, column in enumerate(table.columns) if column in NUMBER_COLUMNS]
    cells = pd.read_csv(
        table.path,
        sep=table.delimiter,
        header=None,
        skiprows=table.header_line_number,
        skipinitialspace=True,
        dtype={index: float if index in number_indices else object for index in range(len(table.columns))},
        keep_default_na=False,
        na_values=dict.fromkeys(number_indices, MISSING_NUMBERS),
        compression=None,
    )
    cells.columns = table.columns  # raises ValueError if the rows have another width
    if any(TOTALS_LABEL_PATTERN.fullmatch(str(cell)) for cell in cells.iloc[-1]):
        raise ValueError("the last row may hold totals")
    frame = cells[[column for column in NUMBER_COLUMNS if column in cells]]
    if np.isinf(frame.to_numpy()).any():
        raise ValueError("a number is infinite")
    for column in filter(cells.__contains__, (*BOOLEAN_COLUMNS, *TEXT_COLUMNS)):
        codes, distinct_cells = pd.factorize(cells[column], use_na_sentinel=False)
        texts = [Row(table.path, 0, "", {column: cell}, table.delimiter)[column] for cell in distinct_cells]
        values = np.array(texts, object) if column in TEXT_COLUMNS else np.array(list(map(_parse_boolean, texts)))
        frame[column] = pd.Series(values[codes], dtype=values.dtype)
    if frame["same"].isna().any():
        raise ValueError("a row is blank or unlabeled")
    return frame


def _parse_boolean(text: str) -> float:
    number = parse_number(text)
    value = BOOLEAN_VALUES.get(text.casefold() if number is None else number)
    if text and value is None:
        raise ValueError(f"{text!r} is not a boolean")
    return math.nan if value is None else float(value)


def _parse_rows(table: Table) -> pd.DataFrame:
    """Return the known columns of `table`. Numbers and booleans are floats, with NaN for an empty cell."""
    columns = [column for column in table.columns if column in (*NUMBER_COLUMNS, *BOOLEAN_COLUMNS, *TEXT_COLUMNS)]
    values: dict[str, list[object]] = defaultdict(list)
    for row in table:
        for column in columns:
            if column in NUMBER_COLUMNS:
                values[column].append(row.get_float(column, math.nan))
            else:
                values[column].append(row.get_boolean(column) if column in BOOLEAN_COLUMNS else row[column])
    return pd.DataFrame(
        {column: pd.Series(values[column], dtype=object if column in TEXT_COLUMNS else float) for column in columns}
    )


def _get_group_masks(groups: pd.Series, path: Path) -> dict[str, Array]:
    codes, names = pd.factorize(groups)
    if len(names) > MAX_GROUP_COUNT:
        raise FacecliError(f"{path}: the column group has {len(names)} values, and the limit is {MAX_GROUP_COUNT}")
    canonical_names = np.array(list(map(IdentitySpellings().canonicalize, names)), object)
    return {name: (canonical_names == name)[codes] for name in sorted(set(canonical_names) - {""})}


def _get_identities(frame: pd.DataFrame, is_genuine: Array) -> Array | None:
    for columns in LABEL_COLUMNS, PATH_COLUMNS:
        if not set(columns) <= set(frame):
            continue
        codes, names = pd.factorize(frame[list(columns)].to_numpy().ravel())
        if "" in names:
            continue
        indices = codes.reshape(-1, 2)
        if columns == LABEL_COLUMNS:
            return np.asarray(indices)
        return infer_identities([name.replace("\\", "/") for name in names], indices, is_genuine)
    return None
