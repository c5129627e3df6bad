"""Atomic appends to an h5 file, in a time that does not depend on its size.

HDF5 cannot be modified in place safely: a kill corrupts the file, and a reader sees half of a change. So the rows go
to a spare copy, which is synced and renamed over the file. The replaced file is kept as the next spare, and lacks only
those rows. A spare is named as a temporary file, so that `forget-person` deletes it.
"""

import os
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np

from facecli.io.arrays import Arrays, append_h5_blocks, open_h5
from facecli.io.atomic import make_temporary_path
from facecli.io.transaction import FileVersion, get_file_version


class H5Appender:
    """Appends to the h5 file at `path`. The caller holds the file's lock during `prepare_spare` and `append`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._spare: Path | None = None
        self._versions: tuple[FileVersion, FileVersion] | None = None  # of the file and the spare, as we left them
        self._missing_blocks: list[Arrays] = []  # the rows of the file that the spare lacks
        self._is_layout_checked = False

    @property
    def has_spare(self) -> bool:
        """Whether there is a spare, and no other writer has changed it or the file."""
        spare = self._spare
        return spare is not None and self._versions == self._get_versions(spare)

    def prepare_spare(self) -> Path:
        """Replace the spare by a new copy of the file, and return its path."""
        self.remove_spare()
        spare = self._spare = make_temporary_path(self._path.resolve())
        try:
            spare.touch(0o600)
            shutil.copyfile(self._path, spare)
            sync_file(spare)
        except OSError:
            self.remove_spare()
            raise
        self._versions = self._get_versions(spare)
        return spare

    def append(self, block: Arrays) -> bool:
        """Append `block` durably. Return False, without a change, if the file's datasets cannot take its arrays."""
        spare = self._spare if self._spare and self.has_spare and _is_unshared(self._spare) else self.prepare_spare()
        if not self._is_layout_checked and not _accepts_block(spare, block):
            return False
        self._is_layout_checked = True
        self._versions = None
        target = self._path.resolve()
        previous = self._spare = make_temporary_path(target)
        try:
            spare.chmod(0o600)
            blocks = [*self._missing_blocks, block]
            append_h5_blocks(spare, [{name: np.concatenate([part[name] for part in blocks]) for name in block}], {})
            sync_file(spare)
            shutil.copymode(target, spare)
            with suppress(OSError):  # without hard links, every append copies the file
                previous.hardlink_to(target)
            os.replace(spare, target)
        except BaseException:
            spare.unlink(missing_ok=True)
            self.remove_spare()
            raise
        sync_directory(target.parent)
        self._missing_blocks = [block]
        self._versions = self._get_versions(previous) if previous.exists() else None
        return True

    def remove_spare(self) -> None:
        if self._spare:
            self._spare.unlink(missing_ok=True)
        self._spare = self._versions = None
        self._missing_blocks = []
        self._is_layout_checked = False

    def _get_versions(self, spare: Path) -> tuple[FileVersion, FileVersion]:
        return get_file_version(self._path), get_file_version(spare)


def sync_file(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def sync_directory(path: Path) -> None:
    """Make the renames in the directory `path` survive a power failure, on the systems that can sync a directory."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _accepts_block(path: Path, block: Arrays) -> bool:
    """Return whether the datasets of `path` are those of `block`, resizable, and of the same shapes and types."""
    with open_h5(path) as file:
        return set(file) == set(block) and all(
            getattr(file[name], "maxshape", None) == (None, *rows.shape[1:]) and file[name].dtype == rows.dtype
            for name, rows in block.items()
        )


def _is_unshared(path: Path) -> bool:
    """Return whether `path` has no other hard link, and no process has it open. Only Linux can tell the latter."""
    if sys.platform != "linux":
        return False
    import fcntl

    try:
        with path.open("rb") as file:
            # The kernel grants a write lease only to a file's sole opener. Until the file is closed, another opener
            # signals the holder, by default with SIGIO, which would terminate it.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)  # a child being spawned may share the descriptor
            return os.fstat(file.fileno()).st_nlink == 1
    except OSError:
        return False
