"""Replacement and deletion of several files as one transaction."""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from facecli.core.errors import FacecliError
from facecli.io.atomic import make_temporary_path

type FileWriter = Callable[[Path], object]  # writes a file's new content to the given temporary path
type FileVersion = tuple[int, int, int] | None  # inode, size and modification time; None for a missing file


def get_file_version(path: Path) -> FileVersion:
    if not path.exists():
        return None
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def commit_files(writers: Mapping[Path, FileWriter | None], expected_versions: Mapping[Path, FileVersion]) -> None:
    """Replace each file by its writer's output, in order, or delete it if its writer is None.

    All outputs are on disk before the first file is replaced. If any step fails, or a file in `expected_versions` has
    another version by then, every file keeps its content. Symbolic links are followed.
    """
    with ExitStack() as cleanup:
        replacements: dict[Path, Path] = {}
        for path, writer in writers.items():
            if writer:
                replacements[path] = cleanup.enter_context(_reserve_temporary_path(path))
                with _report_failure(path):
                    _write_replacement(path, replacements[path], writer)
        for path, expected_version in expected_versions.items():
            if get_file_version(path) != expected_version:
                raise FacecliError(f"{path}: modified by another program since it was read; no file was changed")
        backups = []
        with ExitStack() as rollback:
            for path in writers:
                target = path.resolve()
                backup = make_temporary_path(target)
                with _report_failure(path):
                    if path in replacements:
                        _replace_with_backup(target, replacements[path], backup)
                    else:
                        os.replace(target, backup)
                rollback.callback(os.replace, backup, target)
                backups.append(backup)
            rollback.pop_all()
        for backup in backups:
            backup.unlink()


@contextmanager
def _reserve_temporary_path(path: Path) -> Iterator[Path]:
    temporary_path = make_temporary_path(path.resolve()).with_suffix(path.suffix)  # writers select the format by suffix
    try:
        yield temporary_path
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def _report_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, FacecliError) as error:
        cause = error.__cause__ or error  # the messages of `atomic_path` name the temporary file
        raise FacecliError(f"{path}: {getattr(cause, 'strerror', None) or error}; no file was changed") from error


def _write_replacement(path: Path, temporary_path: Path, writer: FileWriter) -> None:
    temporary_path.touch(0o600)
    writer(temporary_path)
    with temporary_path.open("r+b") as file:
        os.fsync(file.fileno())
    shutil.copymode(path, temporary_path)


def _replace_with_backup(target: Path, replacement: Path, backup: Path) -> None:
    """Replace `target` atomically, so that it exists at any time, and keep its old content as `backup`."""
    try:
        try:
            backup.hardlink_to(target)
        except OSError:  # exFAT and some network file systems have no hard links
            shutil.copy2(target, backup)
        os.replace(replacement, target)
    except OSError:
        backup.unlink(missing_ok=True)
        raise
