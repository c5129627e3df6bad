"""Atomic writes of files and directories."""

import glob
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from facecli.core.errors import FacecliError

TEMPORARY_FILE_PATTERN = ".*.????????.draft*"  # matches the names from `make_temporary_path`


def is_stream(path: Path) -> bool:
    """Return whether `path` is a character device or a pipe, which must be written to and not replaced."""
    return path.is_char_device() or path.is_fifo()


def make_temporary_path(target: Path) -> Path:
    """Return a unique hidden path in the directory of `target`, with the same suffix."""
    return target.with_name(f".{_truncate_stem(target)}.{uuid4().hex[:8]}.draft{target.suffix}")


@contextmanager
def atomic_path(target: Path, *, flush: bool = True) -> Iterator[Path]:
    """Yield a temporary path beside `target`. On success, rename the file or directory there to `target`.

    The content is synced to disk before it replaces anything. With `flush=False`, a new file is not synced.
    """
    if is_stream(target):
        yield target
        return
    resolved = target.resolve()
    temporary_path = make_temporary_path(resolved)
    try:
        yield temporary_path
        if flush or resolved.exists():
            _sync_to_disk(temporary_path)
        if temporary_path.is_dir() and resolved.is_dir():
            previous_directory = resolved.rename(temporary_path.with_suffix(".old"))
            temporary_path.rename(resolved)
            shutil.rmtree(previous_directory)
        else:
            if resolved.exists():
                shutil.copymode(resolved, temporary_path)  # preserve restrictive permissions
            os.replace(temporary_path, resolved)
    except OSError as error:
        if error.filename and temporary_path.name not in str(error.filename):
            raise
        raise FacecliError(f"{target}: {os.strerror(error.errno) if error.errno else error}") from error
    finally:
        shutil.rmtree(temporary_path, ignore_errors=True)
        temporary_path.unlink(missing_ok=True)


def find_temporary_files(target: Path) -> list[Path]:
    """Return the temporary files of `target`, which running or killed writers created."""
    resolved = target.resolve() if target.is_symlink() else target
    pattern = f".{glob.escape(_truncate_stem(resolved))}.????????.draft{glob.escape(resolved.suffix)}"
    return sorted(resolved.parent.glob(pattern))


def remove_temporary_files(target: Path) -> None:
    """Delete the temporary files of `target` that killed runs left. The caller must be its only writer."""
    for temporary_path in find_temporary_files(target):
        temporary_path.unlink()


def write_bytes_atomically(target: Path, content: bytes, *, flush: bool = True) -> None:
    with atomic_path(target, flush=flush) as temporary_path:
        temporary_path.write_bytes(content)


def _truncate_stem(path: Path) -> str:
    """Return at most 100 bytes of the stem of `path`, because file systems limit a name to 255 bytes."""
    return os.fsencode(path.stem)[:100].decode(errors="ignore")


def _sync_to_disk(temporary_path: Path) -> None:
    for path in temporary_path.iterdir() if temporary_path.is_dir() else [temporary_path]:
        with path.open("r+b") as file:
            os.fsync(file.fileno())
