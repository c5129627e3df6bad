"""Writing result tables, so that a table that the user edited is backed up before it is replaced, and never reused.

A hidden file beside each table holds the SHA-256 of the content that facecli last wrote.
"""

import logging
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from facecli.io.atomic import atomic_path, is_stream, write_bytes_atomically
from facecli.io.hashing import compute_sha256
from facecli.io.tables import write_rows, write_table

log = logging.getLogger(__name__)


def write_result_table(path: Path | None, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write like `write_table`, with a backup if `path` was edited. The check is last, to cover edits during a run."""
    if path is None or is_stream(path):
        write_table(path, columns, rows)
        return
    with atomic_path(path) as temporary_path:
        write_rows(temporary_path, columns, rows)
        new_digest = compute_sha256(temporary_path)
        old_digest = compute_sha256(path) if path.exists() and path.stat().st_size else None
        if old_digest and old_digest not in (new_digest, *_read_recorded_digests(path)):
            _back_up_edited_table(path)
        # Record both digests, because the process may be killed before the table is replaced.
        write_bytes_atomically(_get_digest_path(path), f"{new_digest}\n{old_digest or ''}".encode())
    write_bytes_atomically(_get_digest_path(path), new_digest.encode())


def record_as_written(path: Path) -> None:
    """Record the current content of `path` as facecli's, so that the next run replaces it without a backup."""
    write_bytes_atomically(_get_digest_path(path), compute_sha256(path).encode())


def is_unmodified(path: Path) -> bool:
    """Return whether `path` has the content that facecli last wrote there."""
    return compute_sha256(path) in _read_recorded_digests(path)


def save_backup(path: Path, tag: str) -> Path:
    """Copy `path` to `STEM.TAG-DIGEST.SUFFIX` with the same permissions, and return the copy's path."""
    digest = compute_sha256(path)
    backup_path = path.with_stem(f"{path.stem}.{tag}-{digest[:8]}")
    while backup_path.exists() and compute_sha256(backup_path) != digest:  # the user edited that backup
        backup_path = backup_path.with_stem(f"{backup_path.stem}-1")
    with atomic_path(backup_path) as temporary_path:
        shutil.copy2(path, temporary_path)
    backup_path.chmod(path.stat().st_mode)
    return backup_path


def _back_up_edited_table(path: Path) -> None:
    backup_path = save_backup(path, "edited")
    cause = "it is not as facecli wrote it" if _read_recorded_digests(path) else "nothing records that facecli wrote it"
    log.warning(
        "%s: %s, so it is kept as %s. To use names that you typed, keep those rows, "
        "with the names in a column `label`, and give that file to `labels=`",
        path,
        cause,
        backup_path.name,
    )


def _get_digest_path(path: Path) -> Path:
    resolved = path.resolve()
    return resolved.with_name(f".{resolved.name}.digest")


def _read_recorded_digests(path: Path) -> list[str]:
    return _get_digest_path(path).read_text("ascii", "replace").split() if _get_digest_path(path).exists() else []
