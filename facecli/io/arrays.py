"""Named arrays in .h5 and .npz files. Nothing is unpickled, and sizes are checked before anything is allocated."""

import io
import math
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from facecli.core.errors import FacecliError
from facecli.core.records import Array
from facecli.io.atomic import atomic_path

FORMAT_VERSION = 1
MAX_ARRAY_BYTES = 4 * 2**30
MAX_COMPRESSION_RATIO = 1100  # the limit of deflate; a file that declares more is corrupt
MEMMAP_THRESHOLD_BYTES = 64 * 2**20  # larger uncompressed arrays in an npz are memory-mapped
H5_CHUNK_ROWS = 128

type Arrays = dict[str, Array]


class _DeferredErrorFile(io.FileIO):
    """A file that raises a write error only on close, because HDF5 crashes the process after a failed write."""

    deferred_error: OSError | None = None

    def write(self, content: Any) -> int:
        remaining = memoryview(content).cast("B")
        with self._defer_errors():
            while remaining:
                remaining = remaining[super().write(remaining) :]
        return len(content)

    def truncate(self, size: int | None = None) -> int:
        with self._defer_errors():
            super().truncate(size)
        return size or 0

    def __exit__(self, *_: object) -> None:
        self.close()
        if self.deferred_error:
            raise self.deferred_error

    @contextmanager
    def _defer_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.deferred_error = error


def check_version(path: Path, version: Any) -> None:
    """Raise `FacecliError` if the format `version` of `path` is newer than `FORMAT_VERSION`."""
    if int(version) > FORMAT_VERSION:
        raise FacecliError(f"{path}: format version {version} needs a newer facecli")


def list_array_names(path: Path, *, include_attributes: bool = False) -> set[str]:
    """Return the top-level names in the h5 or npz file `path`, or an empty set for any other suffix."""
    if path.suffix.lower() not in (".npz", ".h5", ".hdf5"):
        return set()
    with translate_format_errors(path, "an h5 or npz file"):
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                return {name.removesuffix(".npy") for name in archive.namelist()}
        with open_h5(path) as file:
            return {*file, *file.attrs} if include_attributes else set(file)


def read_arrays(path: Path, description: str, required: Sequence[str]) -> Arrays:
    """Read all arrays of `path`, which must include `required`. `description` names the format in errors.

    Text is returned as arrays of str, and h5 attributes as 0-dimensional arrays.
    """
    with translate_format_errors(path, description):
        if zipfile.is_zipfile(path):
            arrays = _read_npz(path)
        else:
            with open_h5(path) as file:
                arrays = read_h5_group(path, file)
        if missing := [name for name in required if name not in arrays]:
            raise FacecliError(f"{path}: expected {description}, but it holds no {missing[0]!r}")
        check_version(path, arrays.get("format_version", FORMAT_VERSION))
    return arrays


def write_arrays(path: Path, blocks: Iterable[Arrays], attributes: Mapping[str, Any]) -> None:
    """Write the row-wise concatenation of `blocks`, and `attributes`. An h5 file is written block by block."""
    attributes = {"format_version": FORMAT_VERSION, **attributes}
    with atomic_path(path) as temporary_path:
        (_write_npz if path.suffix.lower() == ".npz" else append_h5_blocks)(temporary_path, blocks, attributes)


def open_h5(path: Path) -> Any:
    import h5py

    return h5py.File(path, locking=False)  # writes are atomic, and network drives often lack locks


@contextmanager
def open_h5_for_writing(path: Path) -> Iterator[tuple[Any, _DeferredErrorFile]]:
    """Yield the h5 file at `path`, new or existing, and its stream, whose `deferred_error` reports a full disk."""
    import h5py

    mode = "r+" if path.exists() and path.stat().st_size else "w+"
    with _DeferredErrorFile(path, mode) as stream, h5py.File(stream, mode.replace("w+", "w")) as file:
        yield file, stream


def read_h5_group(path: Path, group: Any) -> Arrays:
    """Return the attributes and datasets of `group`, without subgroups. Reject links and external storage."""
    import h5py

    arrays = {name: np.asarray(value) for name, value in group.attrs.items()}
    for name in group:
        item = group[name] if isinstance(group.get(name, getlink=True), h5py.HardLink) else None
        if isinstance(item, h5py.Group):
            continue
        if item is None or item.is_virtual or item.external:
            raise FacecliError(f"{path}: {name!r} points outside the file, which is not allowed")
        _check_size(path, name, item.shape, item.dtype)
        arrays[name] = np.asarray(item.asstr("utf-8", "surrogateescape")[()] if item.dtype.kind in "OS" else item[()])
    return arrays


@contextmanager
def translate_format_errors(path: Path, description: str) -> Iterator[None]:
    """Convert library errors from a corrupt or foreign file to a `FacecliError` with the expected `description`."""
    path.stat()
    try:
        yield
    except (
        OSError,
        ValueError,
        LookupError,
        TypeError,
        EOFError,
        RuntimeError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        cause = "a directory" if path.is_dir() else f"damaged or another kind of file ({' '.join(str(error).split())})"
        raise FacecliError(f"{path}: expected {description}; this is {cause}") from error


def _check_size(path: Path, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> int:
    """Return the declared size of the array `name` in bytes. Raise `FacecliError` if it exceeds the limits."""
    declared_bytes = math.prod(shape) * dtype.itemsize
    if declared_bytes > min(MAX_ARRAY_BYTES, MAX_COMPRESSION_RATIO * path.stat().st_size):
        raise FacecliError(
            f"{path}: {name!r} declares {declared_bytes:,} bytes; the limit is {MAX_ARRAY_BYTES >> 30} GiB an array, "
            f"and {MAX_COMPRESSION_RATIO} times the file's size"
        )
    return declared_bytes


def _read_npz(path: Path) -> Arrays:
    arrays: Arrays = {}
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            name = entry.filename.removesuffix(".npy")
            with archive.open(entry) as member:
                start = file.tell()
                is_version_1 = np.lib.format.read_magic(member) == (1, 0)
                read_header = (
                    np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
                )
                shape, is_fortran_order, dtype = read_header(member)
                if dtype.hasobject:
                    raise FacecliError(f"{path}: {name!r} holds pickled objects, which are never loaded")
                if (
                    _check_size(path, name, shape, dtype) > MEMMAP_THRESHOLD_BYTES
                    and entry.compress_type == zipfile.ZIP_STORED
                ):
                    arrays[name] = np.memmap(
                        path, dtype, "r", start + member.tell(), shape, "F" if is_fortran_order else "C"
                    )
                else:
                    member.seek(0)
                    arrays[name] = np.lib.format.read_array(member)
    return arrays


def _write_npz(path: Path, blocks: Iterable[Arrays], attributes: Mapping[str, Any]) -> None:
    parts: dict[str, list[Array]] = {}
    for block in blocks:
        for name, rows in block.items():
            parts.setdefault(name, []).append(rows.astype(str) if rows.dtype == object else rows)
    concatenated: dict[str, Any] = {name: np.concatenate(rows) if rows[1:] else rows[0] for name, rows in parts.items()}
    with path.open("wb") as file:
        np.savez(file, **concatenated, **attributes)


def append_h5_blocks(path: Path, blocks: Iterable[Arrays], attributes: Mapping[str, Any]) -> None:
    """Append `blocks` to the datasets of the h5 file `path`, new or existing. This is not atomic."""
    import h5py

    with open_h5_for_writing(path) as (file, stream):
        file.attrs.update(attributes)
        for block in takewhile(lambda _: not stream.deferred_error, blocks):
            for name, rows in block.items():
                if rows.dtype.kind in "OU":
                    rows = np.array([text.encode("utf-8", "surrogateescape") for text in rows], h5py.string_dtype())
                if name not in file:
                    create_resizable_dataset(file, name, rows, rows.dtype)
                elif len(rows):
                    dataset = file[name]
                    dataset.resize(len(dataset) + len(rows), axis=0)
                    dataset[-len(rows) :] = rows


def create_resizable_dataset(file: Any, name: str, rows: Array, dtype: np.dtype[Any]) -> None:
    """Store `rows` in the open h5 `file` as the dataset `name`, to which rows can be appended."""
    shape = rows.shape[1:]
    layout = {"maxshape": (None, *shape), "chunks": (H5_CHUNK_ROWS, *shape)} if all(shape) else {}
    file.create_dataset(name, data=rows, dtype=dtype, **layout)
