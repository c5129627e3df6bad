"""Mutual exclusion between the writers of one file, across threads and processes."""

import errno
import hashlib
import logging
import os
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from facecli.core.errors import FacecliError
from facecli.io.atomic import is_stream

SILENT_WAIT_SECONDS = 5.0
POLL_INTERVAL_SECONDS = 0.01
LOCKS_UNSUPPORTED_ERRNOS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP)

log = logging.getLogger(__name__)


@contextmanager
def lock_for_update(path: Path, *, fail_on_timeout: bool = False) -> Iterator[None]:
    """Hold the exclusive lock of `path`, which need not exist. The lock is re-entrant within a thread.

    The lock file is beside the resolved `path`, so other accounts and containers share it, and is deleted on release.
    The kernel releases the lock of a killed process. On a file system without locks, the block runs unlocked.
    To lock several files without deadlock, lock them in the sorted order of their resolved paths.
    After `SILENT_WAIT_SECONDS`, log a warning and keep waiting, or raise `FacecliError` if `fail_on_timeout` is true.
    """
    target = path.resolve()
    if is_stream(path) or not os.access(target.parent, os.W_OK):  # no writer can replace such a file
        yield
        return
    lock_path = _get_lock_path(target)
    lock = FileLock(
        lock_path, mode=0o666, is_singleton=True, fallback_to_soft=False, poll_interval=POLL_INTERVAL_SECONDS
    )
    _acquire_lock(lock, path, fail_on_timeout)
    try:
        yield
    finally:
        # Unlink before the release: filelock makes a waiter that locked an unlinked inode retry.
        # Windows refuses to unlink an open file, and there filelock deletes it after the release.
        if lock.lock_counter <= 1:
            with suppress(OSError):
                lock_path.unlink()
        lock.release()


def _get_lock_path(target: Path) -> Path:
    """Return a path with a name of fixed length, equal for names that a case-insensitive file system equates."""
    file_name = unicodedata.normalize("NFC", target.name).casefold()
    digest = hashlib.sha256(file_name.encode(errors="surrogatepass")).hexdigest()
    return target.with_name(f".facecli-{digest[:16]}.lock")


def _acquire_lock(lock: BaseFileLock, path: Path, fail_on_timeout: bool) -> None:
    try:
        lock.acquire(timeout=SILENT_WAIT_SECONDS)
    except Timeout:
        if fail_on_timeout:
            raise FacecliError(f"{path}: another run is writing it") from None
        log.warning("%s: waiting for another command to finish writing it", path)
        lock.acquire()
    except OSError as error:
        if error.errno not in LOCKS_UNSUPPORTED_ERRNOS:
            raise
