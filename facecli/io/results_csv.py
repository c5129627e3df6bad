"""The names CSV, the clusters CSV and the AIVIVN contest's submission."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from facecli.core.cache_keys import parse_digest
from facecli.core.embeddings import Embeddings
from facecli.core.errors import FacecliError
from facecli.core.records import UNKNOWN
from facecli.io.faces_csv import BOX_COLUMNS, TIME_COLUMNS
from facecli.io.paths import PathResolver
from facecli.io.result_tables import write_result_table

CONTEST_UNKNOWN = "1000"


def write_face_results(
    path: Path | None,
    embeddings: Embeddings,
    columns: Mapping[str, Any],
    images: Path | None,
    trailing_columns: Mapping[str, Any] | None = None,
) -> None:
    """Write one row per face, then one per faceless item. `columns` has N values per name, and `status` is last.

    `trailing_columns` follow the columns that every result table has.
    """
    trailing_columns = trailing_columns or {}
    resolver = PathResolver(path, images)

    def iterate_rows() -> Iterator[list[Any]]:
        for index, media_path in enumerate(embeddings.path):
            values = [column[index] for column in columns.values()]
            yield [
                resolver.to_stored_path(media_path),
                embeddings.faces.number[index],
                *values,
                *embeddings.faces.box[index],
                embeddings.faces.quality[index],
                parse_digest(embeddings.cache_key[index]),
                *embeddings.faces.seconds[index],
                *(column[index] for column in trailing_columns.values()),
            ]
        for item in embeddings.faceless_items:
            yield [resolver.to_stored_path(item.path), *[None] * len(columns), item.status]

    write_result_table(
        path,
        ["path", "face", *columns, *BOX_COLUMNS, "quality", "digest", *TIME_COLUMNS, *trailing_columns],
        iterate_rows(),
    )


def join_names(names: Sequence[str]) -> str:
    """Join `names` with | into one cell, escaping any | or backslash in a name with a backslash."""
    return "|".join(name.replace("\\", "\\\\").replace("|", "\\|") for name in names)


def split_names(cell: str) -> list[str]:
    """Return the names in `cell`; the inverse of `join_names`."""
    return [re.sub(r"\\(.)", r"\1", name) for name in re.findall(r"(?:\\.|[^|\\])+", cell)]


def write_submission(path: Path, embeddings: Embeddings, candidates: Sequence[Sequence[str]]) -> None:
    """Write the top five `candidates` of each image's main face. For an image without a face, unknown ranks first."""
    frequent_names = [
        name for name, _ in Counter(name for names in candidates for name in names if name != UNKNOWN).most_common(4)
    ]
    labels_by_path = {
        path: [UNKNOWN, *frequent_names]
        for path in (*embeddings.path, *(item.path for item in embeddings.faceless_items))
    }
    labels_by_path |= {
        media_path: list(names)
        for media_path, face, names in zip(embeddings.path, embeddings.faces.number, candidates, strict=True)
        if face == 0
    }
    if names_with_spaces := [name for names in labels_by_path.values() for name in names if len(name.split()) > 1]:
        raise FacecliError(
            f"{path}: the submission puts spaces between labels, so it cannot hold {names_with_spaces[0]!r}"
        )
    rows = (
        [os.path.basename(media_path), " ".join(CONTEST_UNKNOWN if name == UNKNOWN else name for name in names)]
        for media_path, names in labels_by_path.items()
    )
    write_result_table(path, ["image", "label"], rows)
