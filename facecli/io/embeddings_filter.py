"""Copying an embeddings file without some of its rows. Whatever other programs added to it is retained."""

import csv
import io
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from facecli.core.records import Array
from facecli.io.arrays import create_resizable_dataset, open_h5, open_h5_for_writing, read_arrays, write_arrays
from facecli.io.embeddings import FORMAT_DESCRIPTION
from facecli.io.tables import Table, format_cell


@dataclass(frozen=True)
class RowFilter:
    """The rows to keep of a file with N faces and M photos without a face."""

    kept_faces: Array  # mask, shape (N,)
    kept_faceless: Array  # mask, shape (M,)
    new_columns: Mapping[str, Array]  # each of shape (N,); they replace the stored columns

    def get_mask(self, name: str, shape: tuple[int, ...] | None) -> Array | None:
        """Return the mask for the array `name` of `shape`, or None unless it has a row per face or faceless photo."""
        mask = self.kept_faceless if name.startswith("faceless_") else self.kept_faces
        return mask if shape and shape[0] == len(mask) else None


def write_filtered_copy(path: Path, row_filter: RowFilter, output_path: Path) -> None:
    """Copy the embeddings file `path`, which must be valid, to the missing or empty file `output_path`."""
    if path.suffix.lower() == ".csv":
        _filter_csv(path, row_filter, output_path)
    elif zipfile.is_zipfile(path):
        _filter_npz(path, row_filter, output_path)
    else:
        _filter_h5(path, row_filter, output_path)


def list_subgroups(path: Path) -> list[str]:
    """Return the names of the h5 groups in the embeddings file `path`. `write_filtered_copy` copies them whole."""
    if path.suffix.lower() == ".csv" or zipfile.is_zipfile(path):
        return []
    import h5py

    with open_h5(path) as file:
        return [name for name, item in file.items() if isinstance(item, h5py.Group)]


def _filter_npz(path: Path, row_filter: RowFilter, output_path: Path) -> None:
    arrays = read_arrays(path, FORMAT_DESCRIPTION, []) | dict(row_filter.new_columns)
    scalars = {name: arrays.pop(name) for name in list(arrays) if not arrays[name].ndim}
    for name, array in arrays.items():
        if (mask := row_filter.get_mask(name, array.shape)) is not None:
            arrays[name] = array[mask]
    write_arrays(output_path, [arrays], {name: scalar.item() for name, scalar in scalars.items()})


def _filter_h5(path: Path, row_filter: RowFilter, output_path: Path) -> None:
    import h5py

    with open_h5(path) as source, open_h5_for_writing(output_path) as (output, _):
        output.attrs.update(source.attrs)
        for name, column in row_filter.new_columns.items():
            rows = column[row_filter.kept_faces]
            if rows.dtype.kind in "OU":
                rows = np.array([text.encode("utf-8", "surrogateescape") for text in rows], h5py.string_dtype())
            create_resizable_dataset(output, name, rows, rows.dtype)
        for name, item in source.items():
            if name not in output:
                mask = row_filter.get_mask(name, item.shape) if isinstance(item, h5py.Dataset) else None
                if mask is None:
                    source.copy(item, output, name)
                    continue
                create_resizable_dataset(output, name, item[()][mask], item.dtype)
            output[name].attrs.update(item.attrs)


def _filter_csv(path: Path, row_filter: RowFilter, output_path: Path) -> None:
    """Copy every line verbatim, title rows and totals included, except for the rows that are removed or changed."""
    table = Table(path, FORMAT_DESCRIPTION, ["path", "e0"])
    with path.open(encoding="utf-8", newline="") as file:
        lines = file.readlines()
    face_indices = iter(range(len(row_filter.kept_faces)))
    faceless_flags = iter(row_filter.kept_faceless)
    for row in table:
        changes = {}
        if row["face"] or row["e0"]:
            face_index = next(face_indices)
            is_kept = row_filter.kept_faces[face_index]
            changes = {
                name: format_cell(column[face_index])
                for name, column in row_filter.new_columns.items()
                if name in row.cells and row[name] != str(column[face_index])
            }
        else:
            is_kept = next(faceless_flags)
        if is_kept and not changes:
            continue
        start = row.line_number - 1
        reader = csv.reader(
            map(lines.__getitem__, range(start, len(lines))), delimiter=table.delimiter, skipinitialspace=True
        )
        cells = [changes.get(name, cell) for name, cell in zip(table.columns, next(reader), strict=False)]
        end = start + reader.line_num  # a quoted cell may span lines
        text = _format_row(cells, table.delimiter, lines[end - 1]) if is_kept else ""
        lines[start:end] = [text, *[""] * (end - start - 1)]
    output_path.write_text("".join(lines), encoding="utf-8", newline="")


def _format_row(cells: list[str], delimiter: str, original_line: str) -> str:
    """Return `cells` as a CSV row with the line ending of `original_line`."""
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter).writerow(cells)
    return buffer.getvalue().removesuffix("\r\n") + original_line.removeprefix(original_line.rstrip("\r\n"))
