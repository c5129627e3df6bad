"""Landmark samples in an LMDB directory."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import lmdb
import numpy as np

from facecli.core.errors import FacecliError
from facecli.core.records import Array
from facecli.core.serialization import deserialize_record, serialize_record, stored_as
from facecli.io.arrays import FORMAT_VERSION, check_version
from facecli.io.atomic import atomic_path

FORMAT_DESCRIPTION = "an LMDB directory of samples (build-lmdb makes one)"
INITIAL_MAP_BYTES = 64 * 2**20
COMMIT_BYTES = 16 * 2**20


@dataclass(frozen=True)
class StoredSample:
    """A JPEG crop with its landmarks and its transform to the source image."""

    jpeg: bytes
    path: str = field(metadata=stored_as("path"))
    face: int = field(metadata=stored_as("face"))
    augmented: bool = field(metadata=stored_as("augmented"))
    box: list[float] = field(metadata=stored_as("box"))  # in the photo
    to_image: list[list[float]] = field(metadata=stored_as("to_photo"))  # 3×3, from crop to image pixels
    crop_box: list[float] = field(metadata=stored_as("crop_box"))  # the box in the crop
    # 0 to 1 across `crop_box`; NaN where missing or invisible:
    landmarks: list[list[float]] = field(metadata=stored_as("points"))
    label: str = field(default="", metadata=stored_as("label"))  # the identity, if the source table had one

    def serialize(self) -> bytes:
        return json.dumps(serialize_record(self)).encode() + b"\n" + self.jpeg


class StoreWriter:
    def __init__(self, environment: Any) -> None:
        self._environment = environment
        self._pending_entries: list[tuple[bytes, bytes]] = []
        self._pending_bytes = 0
        self.count = 0

    def add(self, serialized_sample: bytes) -> None:
        self._pending_entries.append((_encode_key(self.count), serialized_sample))
        self.count += 1
        self._pending_bytes += len(serialized_sample)
        if self._pending_bytes > COMMIT_BYTES:
            self._commit()

    def finish(self, metadata: dict[str, Any], mean: Array) -> None:
        metadata = {"format_version": FORMAT_VERSION, "count": self.count, **metadata}
        self._pending_entries += [(b"mean", mean.astype("<f4").tobytes()), (b"record", json.dumps(metadata).encode())]
        self._commit()

    def _commit(self) -> None:
        while self._pending_entries:
            try:
                with self._environment.begin(write=True) as transaction:
                    transaction.cursor().putmulti(self._pending_entries, append=True)
                self._pending_entries = []
                self._pending_bytes = 0
            except lmdb.MapFullError:
                self._environment.set_mapsize(2 * self._environment.info()["map_size"])


@contextmanager
def open_store_for_writing(path: Path) -> Iterator[StoreWriter]:
    if path.exists() and not (path.is_dir() and {file.name for file in path.iterdir()} <= {"data.mdb", "lock.mdb"}):
        raise FacecliError(f"{path}: exists and is not an LMDB directory, so it is not replaced")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with (
            atomic_path(path) as temporary_path,
            lmdb.open(str(temporary_path), INITIAL_MAP_BYTES, sync=False, lock=False) as environment,
        ):
            yield StoreWriter(environment)
    except lmdb.Error as error:
        raise FacecliError(f"{path}: {error}") from error


def is_store(path: Path) -> bool:
    return (path / "data.mdb").is_file()


class SampleStore:
    """Reads samples by index. It is picklable, so each worker process can open the store."""

    def __init__(self, path: Path) -> None:
        path.stat()
        if not is_store(path):
            raise FacecliError(f"{path}: expected {FORMAT_DESCRIPTION}")
        self.path = path
        self._environment_key = path.resolve(), (path / "data.mdb").stat().st_mtime_ns
        self.metadata: dict[str, Any] = json.loads(self._read_value(b"record"))
        check_version(path, self.metadata["format_version"])

    def __len__(self) -> int:
        return int(self.metadata["count"])

    def __getitem__(self, index: int) -> StoredSample:
        header, _, jpeg = self._read_value(_encode_key(index)).partition(b"\n")
        return deserialize_record(StoredSample, json.loads(header), jpeg=jpeg)

    def read_mean_image(self) -> Array:
        """Return the mean image as float32, shape (size, size) if grayscale, or else (size, size, 3)."""
        size = self.metadata["size"]
        return np.frombuffer(self._read_value(b"mean"), "<f4").reshape(
            (size, size) if self.metadata["grey"] else (size, size, 3)
        )

    def _read_value(self, key: bytes) -> bytes:
        try:
            with _open_environment(*self._environment_key).begin() as transaction:
                value = transaction.get(key)
        except lmdb.Error as error:
            raise FacecliError(f"{self.path}: expected {FORMAT_DESCRIPTION}; this one is damaged ({error})") from error
        if value is None:
            raise FacecliError(f"{self.path}: expected {FORMAT_DESCRIPTION}, but it holds no {key.decode()!r}")
        return bytes(value)


@lru_cache(maxsize=32)
def _open_environment(path: Path, _mtime_ns: int) -> Any:
    """Open `path` once per modification time, because LMDB allows a process to open a directory only once."""
    environment = lmdb.open(str(path), readonly=True, lock=False, readahead=False)
    if (environment.info()["last_pgno"] + 1) * environment.stat()["psize"] > (path / "data.mdb").stat().st_size:
        environment.close()
        raise lmdb.Error("data.mdb is truncated")  # reading past its end would crash the process
    return environment


def _encode_key(index: int) -> bytes:
    return b"%010d" % index
