"""Detecting the kind of an existing file from its content, so that no output replaces a file of another kind."""

import json
import mmap
from pathlib import Path

from facecli.core.errors import FacecliError
from facecli.core.file_kinds import FileKind
from facecli.io.arrays import list_array_names, open_h5, translate_format_errors
from facecli.io.directory_scan import UNSUPPORTED_SUFFIXES, is_image
from facecli.io.faces_csv import LABEL_COLUMNS
from facecli.io.model_file import H5_GROUP_NAME
from facecli.io.result_tables import is_unmodified
from facecli.io.tables import read_header
from facecli.io.videos import is_video

CONTACT_SHEET_SOFTWARE = "facecli contact sheet"  # the value of the EXIF Software tag
# Kinds whose container is a general-purpose format: the suffixes, and a byte string that our writer always emits.
SIGNATURES = {
    FileKind.PLOT: ((".png", ".svg", ".pdf"), b"matplotlib.org"),
    FileKind.CONTACT_SHEET: ((".png", ".jpg"), CONTACT_SHEET_SOFTWARE.encode()),
    FileKind.REVIEW_PAGE: ((".html", ".htm"), b"default-src 'none'; img-src data:; style-src 'unsafe-inline'"),
    FileKind.SAMPLE_STORE: ((".mdb",), b'{"format_version": '),
}
DOCUMENT_SUFFIXES = {".xmp", *(suffix for suffixes, _ in SIGNATURES.values() for suffix in suffixes)}
ARRAY_KINDS = {"embedding": FileKind.EMBEDDINGS, "input": FileKind.WINDOWS, "keypoints": FileKind.KEYPOINTS}
TRAINING_LOG_COLUMNS = ("epoch", "loss")
MODEL_KINDS = {
    "detector": FileKind.DETECTOR,
    "landmarks": FileKind.LANDMARK_MODEL,
    "embedder": FileKind.EMBEDDER,
    "classifier": FileKind.CLASSIFIER,
    "verifier": FileKind.VERIFIER,
}


def require_kind(path: Path, expected: FileKind) -> None:
    """Raise `FacecliError` if `path` exists and writing a file of the `expected` kind there would destroy another."""
    actual = detect_kind(path)
    # A labels file is edited in place, so any table can become one without loss.
    if actual not in (None, expected) and (expected, actual) != (FileKind.LABELS, FileKind.TABLE):
        raise FacecliError(
            f"{path}: is {actual.value}, and would be overwritten by {expected.value}; "
            "choose another name, or delete it"
        )


def detect_kind(path: Path) -> FileKind | None:
    """Return the kind of `path`, or None if it is missing, empty, a plain directory or a table that is not UTF-8.

    `write_result_table` keeps a copy of such a table before it replaces it.
    """
    if path.is_dir():
        return detect_kind(path / "data.mdb")
    if not path.is_file() or not path.stat().st_size:
        return None
    suffix = path.suffix.lower()
    for kind, (suffixes, signature) in SIGNATURES.items():
        if suffix in suffixes and _contains_bytes(path, signature):
            return kind
    if is_image(path) or is_video(path) or suffix in UNSUPPORTED_SUFFIXES:
        return FileKind.MEDIA
    if suffix in DOCUMENT_SUFFIXES:
        return FileKind.OTHER
    if suffix in (".h5", ".hdf5", ".npz"):
        return _detect_array_kind(path)
    if suffix == ".json":
        return FileKind.METRICS if _is_metrics_file(path) else FileKind.OTHER
    return _detect_table_kind(path)


def _contains_bytes(path: Path, signature: bytes) -> bool:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.rfind(signature) >= 0


def _detect_array_kind(path: Path) -> FileKind:
    try:
        names = list_array_names(path)
        if H5_GROUP_NAME in names:
            with translate_format_errors(path, "a model"), open_h5(path) as file:
                return MODEL_KINDS[file[H5_GROUP_NAME].attrs["kind"]]
    except FacecliError as error:
        raise FacecliError(f"{error}; choose another name, or delete it") from error
    return next((kind for name, kind in ARRAY_KINDS.items() if name in names), FileKind.OTHER)


def _is_metrics_file(path: Path) -> bool:
    """Return whether `path` is a JSON object with a numeric value, which annotations and photo metadata lack."""
    try:
        document = json.loads(path.read_bytes())
    except ValueError:
        return False
    return isinstance(document, dict) and any(type(value) in (int, float) for value in document.values())


def _detect_table_kind(path: Path) -> FileKind | None:
    try:
        columns = set(read_header(path, "a table", ["path"]) or read_header(path, "a table", TRAINING_LOG_COLUMNS))
    except FacecliError:
        return None if path.suffix.lower() in (".csv", ".tsv", ".txt") else FileKind.OTHER
    if columns.issuperset(TRAINING_LOG_COLUMNS):
        return FileKind.TRAINING_LOG
    if "e0" in columns:
        return FileKind.EMBEDDINGS
    # Results with a label column also have `status`, except for the submission and the list of suspects.
    has_only_labels = not columns.isdisjoint(LABEL_COLUMNS) and "status" not in columns
    if "verdict" in columns or (has_only_labels and not is_unmodified(path)):
        return FileKind.LABELS
    return FileKind.TABLE
