"""Edit a labels file, preserving its preamble, columns, delimiter, line endings and unrelated rows."""

import codecs
import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import repeat, zip_longest
from pathlib import Path

from facecli.core.errors import FacecliError
from facecli.core.labels import LabelRow
from facecli.core.records import YES
from facecli.io.atomic import remove_temporary_files, write_bytes_atomically
from facecli.io.faces_csv import BOX_COLUMNS, find_label_column
from facecli.io.labels_file import LABELS_FORMAT, parse_label_row
from facecli.io.locking import lock_for_update
from facecli.io.paths import PathResolver
from facecli.io.tables import Row, Table, format_cell

COLUMNS = ("path", *BOX_COLUMNS, "label", "verdict", "digest")
VIDEO_COLUMNS = (*COLUMNS, "time")

type Cells = tuple[str, ...]  # the unparsed text of one row

BYTE_ORDER_MARK = "\ufeff"


class LabelsDocument:
    """The rows of a labels file in memory. `refresh` loads the changes of other writers."""

    def __init__(self, path: Path, images: Path | None = None, columns: Sequence[str] = COLUMNS) -> None:
        """Load `path`, whose media paths may be below `images`. Any of `columns` that it lacks are added on save."""
        self.path = path
        self.rows: list[Cells] = []
        self._parsed_rows: dict[Cells, LabelRow | None] = {}  # of the last load
        self._resolver = PathResolver(path, images)
        self._required_columns = columns
        self._preamble = ""  # the text before the header
        self._delimiter = ","
        self._line_terminator = "\n"
        self._header = list(columns or COLUMNS)  # as spelled in the file
        self._columns = list(columns or COLUMNS)  # normalized
        self._label_column = "label"
        # The bytes last read or written. Timestamps and inode numbers can repeat, so they cannot detect a change.
        self._content = b""
        self.refresh()

    @property
    def layout(self) -> tuple[str, ...]:
        """The column names and the delimiter, which determine how cells are parsed."""
        return (*self._columns, self._delimiter)

    def require_columns(self, columns: Sequence[str]) -> None:
        """Append those of `columns` that the file lacks. They are written by the next `save`."""
        self._required_columns = columns
        if missing_columns := [column for column in map(self._resolve_column, columns) if column not in self._columns]:
            self._header = self._header + missing_columns
            self._columns = self._columns + missing_columns
            padding = ("",) * len(missing_columns)
            self.rows = [cells + padding for cells in self.rows]
            self._parsed_rows = {cells + padding: row for cells, row in self._parsed_rows.items()}

    def refresh(self) -> bool:
        """Reload `rows` if the file has changed, and return whether it has."""
        if self._read_content() == self._content:
            return False
        with lock_for_update(self.path):  # `_load_rows` opens the file several times
            content = self._read_content()
            if content.removeprefix(codecs.BOM_UTF8).strip():
                self._load_rows()
            else:
                self.rows = []
            self._content = content
        return True

    @contextmanager
    def lock_and_refresh(self) -> Iterator[None]:
        """Hold the file's lock for a read-modify-write. Read `rows` and call `save` within the block."""
        with lock_for_update(self.path):
            self.refresh()
            yield

    def parse_row(self, cells: Cells) -> LabelRow | None:
        """Return the label row in `cells`, or None for a row of totals or one without a path or a label."""
        if cells in self._parsed_rows:
            return self._parsed_rows[cells]
        row = self._make_row(cells)
        if not row["path"] or row.is_totals_row(cells):
            return None
        return parse_label_row(row, self._label_column, self._resolver)

    def format_row(self, row: LabelRow, replaced_cells: Cells = ()) -> Cells:
        """Return the cells of `row`. User-defined columns take their values from `replaced_cells`."""
        label = row.label
        values = dict.fromkeys(BOX_COLUMNS, "")
        values |= zip(BOX_COLUMNS, (f"{value:.2f}" for value in label.box or ()), strict=False)
        values["path"] = format_cell(self._resolver.to_stored_path(row.path))
        values[self._label_column] = format_cell(label.name)
        values["verdict"] = label.verdict or YES
        values["digest"] = row.digest
        if label.time is not None:
            values["time"] = f"{label.time:.3f}"
        old_values = zip_longest(self._columns, replaced_cells, fillvalue="")
        return tuple(values.get(column, old_value) for column, old_value in old_values)

    def has_user_values(self, cells: Cells) -> bool:
        """Return whether `cells` have a value in a user-defined column."""
        standard_columns = (*VIDEO_COLUMNS, self._label_column)
        return any(cell for column, cell in zip(self._columns, cells, strict=True) if column not in standard_columns)

    def get_cell(self, cells: Cells, column: str) -> str:
        """Return the value of `column` in `cells`."""
        return self._make_row(cells)[column]

    def replace_cell(self, cells: Cells, column: str, text: str) -> Cells:
        """Return `cells` with `text` as the value of `column`."""
        index = self._columns.index(self._resolve_column(column))
        return (*cells[:index], format_cell(text), *cells[index + 1 :])

    def serialize(self, rows: Sequence[Cells]) -> bytes:
        """Return the content that `save(rows)` writes."""
        return (self._preamble + self._format_csv([self._header, *rows])).encode(errors="backslashreplace")

    def save(self, rows: list[Cells]) -> None:
        """Replace the file atomically, within `lock_and_refresh`. On failure, neither the file nor `rows` changes."""
        content = self.serialize(rows)
        with lock_for_update(self.path):
            if self._read_content() != self._content:  # an editor takes no lock
                raise FacecliError(f"{self.path}: another program changed it during this update; try again")
            remove_temporary_files(self.path)
            write_bytes_atomically(self.path, content)
        self.rows = rows
        self._content = content

    def _resolve_column(self, column: str) -> str:
        """Return the file's name for `column`: the label column has several accepted names."""
        return self._label_column if column == "label" else column

    def _make_row(self, cells: Cells) -> Row:
        return Row(self.path, 0, "", dict(zip(self._columns, cells, strict=False)), self._delimiter)

    def _format_csv(self, rows: Iterable[Sequence[str]]) -> str:
        buffer = io.StringIO()
        csv.writer(buffer, delimiter=self._delimiter, lineterminator=self._line_terminator).writerows(rows)
        return buffer.getvalue()

    def _read_content(self) -> bytes:
        try:
            return self.path.read_bytes()
        except FileNotFoundError:
            return b""

    def _load_rows(self) -> None:
        table = Table(self.path, LABELS_FORMAT, ["path"])
        label_column = find_label_column(table, required=True)
        # Parsing raises for an invalid file, so that it is never rewritten.
        parsed_rows = {
            tuple(map(row.cells.get, table.columns, repeat(""))): parse_label_row(row, label_column, self._resolver)
            for row in table
        }
        with self.path.open(encoding="utf-8", newline="") as file:
            lines = file.readlines()
        byte_order_mark = BYTE_ORDER_MARK if lines[0].startswith(BYTE_ORDER_MARK) else ""
        lines[0] = lines[0].removeprefix(byte_order_mark)
        header_index = table.header_line_number - 1
        header, *rows = csv.reader(lines[header_index:], delimiter=table.delimiter, skipinitialspace=True)
        self._preamble = byte_order_mark + "".join(lines[:header_index])
        self._delimiter = table.delimiter
        self._line_terminator = "\r\n" if lines[header_index].endswith("\r\n") else "\n"
        self._label_column = label_column
        self._header = header
        self._columns = table.columns
        self._parsed_rows = parsed_rows
        padding = ("",) * len(table.columns)
        self.rows = [(*cells, *padding)[: len(padding)] for cells in rows if cells]
        self.require_columns(self._required_columns)
