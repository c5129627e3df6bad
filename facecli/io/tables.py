"""Reading and writing delimited tables and lists, in the variants that users and spreadsheets save."""

import csv
import io
import logging
import math
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from facecli.core.errors import FacecliError
from facecli.core.records import Array
from facecli.io.atomic import atomic_path

MAX_LINE_LENGTH = 2**20
MAX_HEADER_LINE_NUMBER = 20  # titles and blank rows may precede the header
DELIMITERS = ",;\t|"
COLUMN_ALIASES = {"image": "path"}
BOOLEAN_VALUES = dict.fromkeys((1, "true", "yes", "y", "same"), True) | dict.fromkeys(
    (0, "false", "no", "n", "different"), False
)
MISSING_NUMBERS = ("", "na", "n/a", "#n/a", "nan", "null")
# A comma is the delimiter if it follows a file name or precedes a space, or if the line has no spaces.
COMMA_DELIMITER_PATTERN = re.compile(r'\.[A-Za-z]\w+"?,|^[^.]*, |^\S*$')
TOTALS_LABEL_PATTERN = re.compile(
    r'[\s"]*((grand |sub-?)?totals?|sum|count|average|summe|gesamt|totale?|totaal|suma):?[\s"]*', re.I
)
NEEDS_ESCAPE_PATTERN = re.compile(r"^'*[=+\-@\s]|\s$")  # a spreadsheet formula, or whitespace that is stripped

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Line:
    """A line of `file`, with its 1-based `line_number` for error messages."""

    file: Path
    line_number: int
    text: str

    def make_error(self, cause: str) -> FacecliError:
        return FacecliError(f"{self.file}, line {self.line_number}: {cause}")

    def skip_as_title(self) -> None:
        log.warning("%s, line %d: taken for a title, and skipped", self.file, self.line_number)

    def is_totals_row(self, cells: Sequence[str]) -> bool:
        """Return whether `cells` are a spreadsheet's totals: they start with a word such as Total and name no file."""
        first_cell = next((cell for cell in cells if cell.strip()), "")
        return bool(TOTALS_LABEL_PATTERN.fullmatch(first_cell)) and not any(
            re.search(r"\.[A-Za-z]", cell) for cell in cells
        )

    def skip_if_total(self, cells: Sequence[str]) -> bool:
        if is_total := self.is_totals_row(cells):
            log.warning("%s, line %d: taken for a row of totals, and skipped", self.file, self.line_number)
        return is_total

    @property
    def fields(self) -> list[str]:
        """The fields of a line in a list without a header. A comma is the delimiter unless it is a decimal mark."""
        text = self.text.strip(" ,;\t")
        delimiter = next(
            (candidate for candidate in ";\t" if candidate in text),
            "," if COMMA_DELIMITER_PATTERN.search(text) else " ",
        )
        return [cell.strip() for cell in next(csv.reader([text], delimiter=delimiter)) if cell.strip()]

    def parse_float(self, text: str, field_name: str = "a field") -> float:
        number = parse_number(text)
        if number is None:
            raise self.make_error(f"{field_name} is {text[:40]!r}, not a number")
        return number

    def parse_boolean(self, text: str, field_name: str, choices: str = "1 or 0") -> bool | None:
        """Parse `text` as a boolean, or return None if it is empty. `field_name` and `choices` appear in the error."""
        number = parse_number(text)
        flag = BOOLEAN_VALUES.get(text.casefold() if number is None else number)
        if text and flag is None:
            raise self.make_error(f"{field_name} is {text[:40]!r}; write {choices}")
        return flag

    def parse_floats(self, texts: Iterable[str]) -> Array:
        return np.array([self.parse_float(text) for text in texts])


@dataclass(frozen=True)
class Row(Line):
    """A row of a table. Indexing by column returns the unescaped cell, or "" if the table lacks the column."""

    cells: dict[str, str]
    delimiter: str

    def __getitem__(self, column: str) -> str:
        cell = self.cells.get(column, "").lstrip()
        return cell[1:] if cell.startswith("'") and NEEDS_ESCAPE_PATTERN.search(cell[1:]) else cell.rstrip()

    def get_required(self, column: str) -> str:
        if not self[column]:
            raise self.make_error(f"{column} is empty")
        return self[column]

    def get_float(self, column: str, default: float | None = None) -> float:
        """Return the finite number in `column`, or `default`, if one is given, for a missing value."""
        text = self[column]
        if default is not None and text.casefold() in MISSING_NUMBERS:
            return default
        if "," in text and self.delimiter == "," and re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text):
            raise self.make_error(
                f"{column} is {text!r}, where the comma may mark decimals or thousands; use a decimal point"
            )
        return self.parse_float(text, column)

    def get_floats(self, columns: Iterable[str], default: float | None = None) -> Array:
        return np.array([self.get_float(column, default) for column in columns])

    def get_integer(self, column: str, default: int | None = None) -> int:
        number = self.get_float(column, default)
        if number != int(number) or abs(number) >= 2**31:
            raise self.make_error(f"{column} is {self[column]!r}, not an integer of at most nine digits")
        return int(number)

    def get_boolean(self, column: str) -> bool | None:
        return self.parse_boolean(self[column], column)


class Table:
    """A table whose header has the `required` columns. `description` names the expected format in errors."""

    def __init__(self, path: Path, description: str, required: Sequence[str]) -> None:
        header = _find_header(path, description, required)
        if header is None:
            raise FacecliError(f"{path}: expected {description}, but found no header with {', '.join(required)}")
        self.path = path
        self._description = description
        self.header_line_number, self.delimiter, self.columns = header
        named_columns = [column for column in self.columns if column]
        if len(set(named_columns)) < len(named_columns):
            raise FacecliError(
                f"{path}, line {self.header_line_number}: "
                f"two columns are named {max(named_columns, key=named_columns.count)}"
            )

    def __iter__(self) -> Iterator[Row]:
        lines = islice(enumerate(_read_raw_lines(self.path, self._description), 1), self.header_line_number, None)
        for line_number, text in lines:
            cells = self._split_cells(Line(self.path, line_number, text), (text for _, text in lines))
            row = Row(self.path, line_number, "", dict(zip(self.columns, cells, strict=False)), self.delimiter)
            if any(map(str.strip, cells[len(self.columns) :])):
                raise row.make_error(
                    f"{len(cells)} cells under {len(self.columns)} columns; quote any {self.delimiter!r} in a cell"
                )
            if any(map(str.strip, cells)) and not row.skip_if_total(cells):
                yield row

    def _split_cells(self, line: Line, following_lines: Iterator[str]) -> list[str]:
        """Split `line` into cells. A quoted cell may continue in `following_lines`."""
        if '"' not in line.text:  # several times as fast on long lines, such as rows of pixels
            return line.text.rstrip("\r\n").split(self.delimiter)
        lines = chain([line.text], following_lines)
        try:
            return next(csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=True))
        except csv.Error as error:
            raise line.make_error(str(error)) from error


def read_header(path: Path, description: str, required: Sequence[str]) -> list[str]:
    """Return the normalized column names of `path` if they include `required`, or else an empty list."""
    header = _find_header(path, description, required)
    return header[2] if header else []


def read_lines(path: Path, description: str) -> Iterator[Line]:
    """Yield the lines of `path`, except blank lines and rows of totals."""
    for line_number, text in enumerate(_read_raw_lines(path, description), 1):
        if text.strip().strip(DELIMITERS):
            line = Line(path, line_number, text.strip())
            if not line.skip_if_total(re.split(r"[,;\t|]| (?=[-\d])", line.text, maxsplit=1)):
                yield line


def parse_number(text: str) -> float | None:
    """Parse `text`, which may have a decimal comma. Return None unless it is a finite number."""
    try:
        number = float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return None
    return number if math.isfinite(number) and "_" not in text else None


def normalize_column_name(heading: str) -> str:
    name = re.sub(r"[\s-]+", "_", heading.strip().casefold())
    return COLUMN_ALIASES.get(name, name)


def write_table(path: Path | None, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write `rows` to `path`, or to standard output if it is None. Short rows, None and NaN give empty cells."""
    if path is None:
        _write_csv(sys.stdout, columns, rows)
        return
    with atomic_path(path) as temporary_path:
        write_rows(temporary_path, columns, rows)


def write_rows(path: Path, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write `rows` to `path` directly. The write is not atomic, so `path` should be a temporary file."""
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        _write_csv(file, columns, rows)


def encode_table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> bytes:
    _write_csv(text := io.StringIO(), columns, rows)
    return text.getvalue().encode(errors="backslashreplace")


def _write_csv(file: TextIO, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    minimal_writer, quoting_writer = (
        csv.writer(file, lineterminator="\n", quoting=quoting) for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL)
    )
    for row in chain([columns], rows):
        cells = [*map(format_cell, row), *[""] * (len(columns) - len(row))]
        (quoting_writer if "\r" in "".join(cells) else minimal_writer).writerow(cells)  # QUOTE_MINIMAL omits a lone CR


def format_cell(value: Any) -> str:
    """Format `value` as a cell, with a leading apostrophe if it matches `NEEDS_ESCAPE_PATTERN`."""
    if isinstance(value, str):
        return f"'{value}" if NEEDS_ESCAPE_PATTERN.search(value) else value
    text = str(value)
    return "" if text in ("None", "nan") else text


def _find_header(path: Path, description: str, required: Sequence[str]) -> tuple[int, str, list[str]] | None:
    """Return the line number, delimiter and columns of the first line with the `required` columns, or None."""
    for line_number, text in enumerate(islice(_read_raw_lines(path, description), MAX_HEADER_LINE_NUMBER), 1):
        delimiter = max(DELIMITERS, key=text.count)
        cells = next(csv.reader([text.rstrip("\r\n")], delimiter=delimiter, skipinitialspace=True), [])
        columns = [normalize_column_name(cell) for cell in cells]
        if set(required) <= set(columns):
            return line_number, delimiter, columns
    return None


def _read_raw_lines(path: Path, description: str) -> Iterator[str]:
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        for line_number, text in enumerate(iter(lambda: file.readline(MAX_LINE_LENGTH + 1), ""), 1):
            if "\0" in text or (not text.isascii() and re.search("[\udc80-\udcff]", text)):
                if text.startswith(("\udc89HDF", "PK\x03")):
                    raise FacecliError(f"{path}: expected {description}, but this is an h5, npz or spreadsheet file")
                raise FacecliError(
                    f"{path}, line {line_number}: not UTF-8 text; expected {description}, saved as UTF-8"
                )
            if len(text) > MAX_LINE_LENGTH:
                raise FacecliError(
                    f"{path}, line {line_number}: longer than the limit of {MAX_LINE_LENGTH:,} characters"
                )
            yield text
