"""The result cache: an SQLite file beside an output, so that a later run can resume or skip unchanged inputs."""

import glob
import json
import logging
import os
import re
import sqlite3
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np

from facecli.core.cache_keys import parse_digest
from facecli.core.errors import FacecliError
from facecli.core.records import Array, Faces, MediaItem
from facecli.core.serialization import serialize_record
from facecli.io.atomic import is_stream, remove_temporary_files
from facecli.io.result_tables import is_unmodified

COMMIT_INTERVAL_SECONDS = 1.0

log = logging.getLogger(__name__)


class ResultCache:
    """Faces by cache key. A key depends on a file's content and the settings, so it stays valid if the file moves."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._last_commit_time = time.monotonic()
        self._output_faces: dict[str, Faces] = {}
        self._used_keys: set[str] = set()
        self.is_needed = True
        self.key_by_path = {
            os.fsdecode(path): cache_key for path, cache_key in database.execute("SELECT path, stamp FROM seen")
        }

    def add_from_output(self, item: MediaItem) -> None:
        """Register `item`, read from the previous output, as a cached result. It is held in memory only."""
        if parse_digest(item.cache_key):
            self.key_by_path.setdefault(os.path.abspath(item.path), item.cache_key)
            self._output_faces[item.cache_key] = item.detections

    def has_key(self, cache_key: str) -> bool:
        cursor = self._database.execute("SELECT 1 FROM found WHERE stamp = ?", [cache_key])
        return cache_key in self._output_faces or bool(cursor.fetchone())

    def get_faces(self, cache_key: str) -> Faces:
        self._used_keys.add(cache_key)
        return (
            self._output_faces[cache_key]
            if cache_key in self._output_faces
            else Faces.from_arrays(self.get_arrays(cache_key))
        )

    def add_item(self, item: MediaItem) -> None:
        self._used_keys.add(item.cache_key)
        self._database.execute(
            "REPLACE INTO seen VALUES (?, ?)", [os.fsencode(os.path.abspath(item.path)), item.cache_key]
        )
        self.add_arrays(item.cache_key, serialize_record(item.detections))

    def get_arrays(self, key: str) -> dict[str, Array]:
        layout, content = self._database.execute("SELECT layout, content FROM found WHERE stamp = ?", [key]).fetchone()
        return {
            name: np.frombuffer(content, dtype, count, offset).reshape(shape)
            for name, (dtype, count, offset, shape) in json.loads(layout).items()
        }

    def add_arrays(self, key: str, arrays: Mapping[str, Array]) -> None:
        """Store `arrays` under `key`. Unless `key` is an item's cache key, they are pruned when the run completes."""
        layout = {}
        content = b""
        for name, column in arrays.items():
            layout[name] = column.dtype.str, column.size, len(content), column.shape
            content += column.tobytes()
        self._database.execute("REPLACE INTO found VALUES (?, ?, ?)", [key, json.dumps(layout), content])
        if time.monotonic() - self._last_commit_time > COMMIT_INTERVAL_SECONDS:
            self._database.commit()
            self._last_commit_time = time.monotonic()

    def prune(self, *, keep_used: bool) -> list[str]:
        """Delete obsolete entries, and return the cached paths that no longer exist.

        With `keep_used`, this run's entries are retained. So are those of files that may be on an unmounted drive.
        """
        used_digests = set(map(parse_digest, self._used_keys))
        unused_keys = {
            path: cache_key
            for path, cache_key in self.key_by_path.items()
            if parse_digest(cache_key) not in used_digests
        }
        missing_paths = [path for path in unused_keys if not os.path.exists(path)]
        retained_keys = self._used_keys.copy() if keep_used else set()
        for path in filter(_may_be_unmounted, missing_paths):
            self.add_item(MediaItem(path, faces=self.get_faces(unused_keys[path]), cache_key=unused_keys[path]))
            retained_keys.add(unused_keys[path])
        self.is_needed = bool(retained_keys)
        if retained_keys:
            self._database.create_function("kept", 1, retained_keys.__contains__)
            self._database.execute("DELETE FROM found WHERE NOT kept(stamp)")
            self._database.execute("DELETE FROM seen WHERE NOT kept(stamp)")
            self._database.commit()
        return missing_paths


@contextmanager
def open_resume_cache(
    output: Path | None, read_output: Callable[[Path], Iterable[MediaItem]] | None = None
) -> Iterator[ResultCache | None]:
    """Open the cache of an `output` that stores its own faces. The cache file is deleted once `output` is complete.

    `read_output` reads the previous output, whose results are then reused. Yield None if `output` is not a file.
    """
    if output is None or is_stream(output):
        yield None
        return
    with _open_cache(output, "resume", keep_used=False) as cache:
        remove_temporary_files(output)
        if read_output and output.exists() and (output.suffix.lower() in (".h5", ".npz") or is_unmodified(output)):
            with suppress(FacecliError):  # an unreadable output is regenerated
                for item in read_output(output):
                    cache.add_from_output(item)
        yield cache


@contextmanager
def open_persistent_cache(output: Path | None, name: str) -> Iterator[ResultCache | None]:
    """Open the cache `.OUTPUT.name` of an `output` without embeddings. It retains the last complete run's results."""
    if output is None or is_stream(output):
        yield None
        return
    with _open_cache(output, name, keep_used=True) as cache:
        yield cache


def find_cache_files(output: Path) -> list[Path]:
    siblings = output.parent.glob(f".{glob.escape(output.name)}.*")
    return sorted(path for path in siblings if re.fullmatch(r"\.(resume|faces|gallery|labelled)(-\d+)?", path.suffix))


def remove_cache_file(path: Path) -> None:
    path.unlink(missing_ok=True)
    path.with_name(f"{path.name}-journal").unlink(missing_ok=True)


@contextmanager
def _open_cache(output: Path, name: str, *, keep_used: bool) -> Iterator[ResultCache]:
    path = output.with_name(f".{output.name}.{name}")
    cache = None
    try:
        with closing(_open_database(path)) as database:
            cache = ResultCache(database)
            try:
                yield cache
            except BaseException:
                database.commit()
                cache.is_needed = bool(database.execute("SELECT 1 FROM found").fetchone())
                raise
            if missing_paths := cache.prune(keep_used=keep_used):
                hint = ""
                if any(map(_may_be_unmounted, missing_paths)):
                    hint = f"; {path.name} keeps their faces in case they come back, until you delete it"
                log.warning(
                    "%s: %d photos of an earlier run are gone, such as %s%s",
                    output,
                    len(missing_paths),
                    missing_paths[0],
                    hint,
                )
    except sqlite3.Error as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise FacecliError(f"{output}: another run is writing it") from error
        raise FacecliError(f"{path}: {error}; this file caches finished work; delete it to start over") from error
    finally:
        if cache and not cache.is_needed:  # only now, because Windows cannot delete an open file
            remove_cache_file(path)


def _may_be_unmounted(path: str) -> bool:
    """Return whether the missing `path` may be on an unmounted drive: a broken link, or no or an empty directory."""
    directory = Path(path).parent
    return os.path.islink(path) or not directory.is_dir() or not any(directory.iterdir())


def _open_database(path: Path) -> sqlite3.Connection:
    with suppress(FileExistsError):
        path.touch(0o600, exist_ok=False)  # it contains embeddings, and the output may be private
    uri = f"{path.absolute().as_uri()}?nolock={int(not _supports_locks(path.parent))}"
    database = sqlite3.connect(uri, timeout=0, uri=True)
    try:
        database.executescript("""
            PRAGMA locking_mode = EXCLUSIVE;
            PRAGMA secure_delete = ON;
            PRAGMA auto_vacuum = FULL;
            BEGIN EXCLUSIVE;
            CREATE TABLE IF NOT EXISTS found (stamp TEXT PRIMARY KEY, layout TEXT, content BLOB);
            CREATE TABLE IF NOT EXISTS seen (path BLOB PRIMARY KEY, stamp TEXT);
            COMMIT;
        """)
    except sqlite3.Error:
        database.close()
        raise
    return database


def _supports_locks(directory: Path) -> bool:
    """Test a lock in `directory`. Some NFS and Lustre mounts refuse all locks, which SQLite would report as busy."""
    if sys.platform == "win32":
        return True
    import fcntl

    with tempfile.TemporaryFile(dir=directory) as probe:
        try:
            fcntl.lockf(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
    return True
