"""One output directory per identity, with links to its media files or with copies of them."""

import logging
import os
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from facecli.core.cache_keys import parse_digest
from facecli.core.embeddings import Embeddings
from facecli.core.errors import FacecliError
from facecli.io.directory_scan import OUTPUT_MARKER
from facecli.io.file_names import assign_file_names
from facecli.io.hashing import compute_sha256
from facecli.io.images import compute_media_digest, has_content_changed
from facecli.io.locking import lock_for_update
from facecli.io.output_directory import (
    LINKS_KIND,
    MANIFEST_NAME,
    ORPHAN_DIRECTORY,
    SYSTEM_FILE_PATTERN,
    OutputDirectory,
    find_common_directory,
    get_relative_name,
)
from facecli.pipeline.ranking import RankedFace

MIN_RANK_DIGITS = 3
MAX_WARNINGS = 20

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Entry:
    """One media file in the directory of one identity."""

    identity: str
    source: str
    cache_key: str  # from when the identity's face was detected in `source`
    prefix: str = ""  # of the file name


def export_media(path: Path, embeddings: Embeddings, *, copy: bool, kind: str = LINKS_KIND) -> None:
    """Link or `copy` each media file of `embeddings` into the subdirectory of `path` for each identity in it."""
    entries = map(_Entry, embeddings.faces.identity, embeddings.path, embeddings.cache_key, strict=True)
    _export_entries(path, kind, [entry for entry in entries if entry.identity], embeddings.path, copy=copy)


def export_ranked_media(path: Path, ranking: Sequence[RankedFace], input_paths: Iterable[str], *, copy: bool) -> None:
    """Export like `export_media`, with the rank as a prefix. A file has the rank of the identity's best face in it.

    Files are named relative to the common directory of `input_paths`.
    """
    digit_count = max(MIN_RANK_DIGITS, len(str(max((ranked.rank for ranked in ranking), default=0))))
    entries: dict[tuple[str, str], _Entry] = {}
    for ranked in ranking:
        entry = _Entry(ranked.identity, ranked.item.path, ranked.item.cache_key, f"{ranked.rank:0{digit_count}}-")
        entries.setdefault((entry.identity, entry.source), entry)
    _export_entries(path, LINKS_KIND, list(entries.values()), input_paths, copy=copy)


def _export_entries(
    path: Path, kind: str, entries: Sequence[_Entry], input_paths: Iterable[str], *, copy: bool
) -> None:
    _require_sources_outside(path, {entry.source for entry in entries})
    root = find_common_directory(input_paths)
    directory_names = assign_file_names(entry.identity for entry in entries)
    file_names = assign_file_names(get_relative_name(entry.source, root) for entry in entries)
    entry_by_name = {}
    for entry in _drop_changed_sources(entries, copy=copy):
        file_name = entry.prefix + file_names[get_relative_name(entry.source, root)]
        entry_by_name[os.path.join(directory_names[entry.identity], file_name)] = entry
    with lock_for_update(path / MANIFEST_NAME):
        directory = OutputDirectory(path, kind)  # reads the manifest, which a concurrent run may have changed
        directory.require_names_available(entry_by_name)
        get_signature = cache(_compute_source_signature)
        _preserve_orphaned_copies(directory, {entry.source for entry in entry_by_name.values()}, get_signature)
        if copy:
            # Stale files go first, so that an interrupted run leaves none in the directory of a wrong identity.
            pending_entries = _find_pending_copies(directory, entry_by_name, get_signature)
            directory.remove_stale_files()
            _copy_files(OutputDirectory(path, kind), pending_entries)
        else:
            for name, entry in entry_by_name.items():
                directory.create_link(name, entry.source)
            directory.remove_stale_files()
        _report_unexpected_files(path, entry_by_name)


def _require_sources_outside(path: Path, sources: Iterable[str]) -> None:
    """Raise `FacecliError` if one of `sources` is in the output directory `path`, which would remove it."""
    resolved_path = path.resolve()
    for source in sorted(sources) if (path / OUTPUT_MARKER).exists() else ():
        if Path(source).parent.resolve().is_relative_to(resolved_path):
            raise FacecliError(f"{source}: is an input inside the output directory {path}; choose a new directory")


def _drop_changed_sources(entries: Sequence[_Entry], *, copy: bool) -> list[_Entry]:
    """Return the `entries` whose source still has the content that was identified, and for a `copy` is readable."""
    get_digest = cache(compute_media_digest)
    problems = {}
    for entry in entries:
        if copy and not get_digest(entry.source):
            problems[entry.source] = "it cannot be read"
        elif parse_digest(entry.cache_key) and has_content_changed(entry.cache_key, get_digest(entry.source)):
            problems[entry.source] = "it has changed since its faces were found"
    if entries and copy and not any(get_digest(entry.source) for entry in entries):
        # The sources may be on an unmounted drive, so the copies of an earlier run must not be removed as stale.
        raise FacecliError(f"{entries[0].source}: cannot be read, and no other photo to copy is readable")
    for source, problem in sorted(problems.items()):
        log.warning("%s: %s, so it is not %s", source, problem, "copied" if copy else "linked")
    return [entry for entry in entries if entry.source not in problems]


def _compute_source_signature(source: str) -> str:
    """Return the signature that a copy of `source` has, or "" if it is unreadable."""
    try:
        return compute_sha256(Path(source))
    except OSError:
        return ""


def _preserve_orphaned_copies(
    directory: OutputDirectory, sources: Iterable[str], get_signature: Callable[[str], str]
) -> None:
    """Move aside the copies in `directory` whose content is neither at their own source nor in one of `sources`."""
    get_all_signatures = cache(lambda: {get_signature(os.path.abspath(source)) for source in sources})
    orphan_count = directory.move_orphaned_copies(
        lambda source, signature: get_signature(source) == signature or signature in get_all_signatures()
    )
    if orphan_count:
        message = "%s: %d copies were moved here, because their originals are gone or changed; keep or delete them"
        log.warning(message, directory.path / ORPHAN_DIRECTORY, orphan_count)


def _find_pending_copies(
    directory: OutputDirectory, entry_by_name: Mapping[str, _Entry], get_signature: Callable[[str], str]
) -> dict[str, _Entry]:
    """Return the entries without an up-to-date copy in `directory`, and record the others as this run's outputs."""
    return {
        name: entry
        for name, entry in entry_by_name.items()
        if not (directory.path / name).exists()
        or not directory.reuse_file(name, get_signature(os.path.abspath(entry.source)), entry.source)
    }


def _copy_files(directory: OutputDirectory, entry_by_name: Mapping[str, _Entry]) -> None:
    """Copy each entry's source, with its modification time, unless a file of the user's has that name."""
    for name, entry in entry_by_name.items():
        with directory.reserve_temporary_path(name) as temporary_path:
            shutil.copyfile(entry.source, temporary_path)
            if has_content_changed(entry.cache_key, compute_media_digest(str(temporary_path))):
                raise FacecliError(f"{entry.source}: it was modified during this run; run the command again")
            source_status = os.stat(entry.source)
            os.utime(temporary_path, ns=(source_status.st_atime_ns, source_status.st_mtime_ns))
            directory.commit_file(name, temporary_path, entry.source)
            if temporary_path.exists():
                log.warning("%s: not replaced, because you added or edited a file at that path", directory.path / name)


def _report_unexpected_files(path: Path, entry_by_name: Mapping[str, _Entry]) -> None:
    """Log the user's files in the subdirectories of `path`, such as an edited copy whose label was later corrected."""
    files = path.glob("[!.]*/**/*") if (path / OUTPUT_MARKER).exists() else ()
    unexpected_files = sorted(
        file
        for file in files
        if str(file.relative_to(path)) not in entry_by_name
        and not (file.is_dir() or SYSTEM_FILE_PATTERN.match(file.name))
    )
    for file in unexpected_files[:MAX_WARNINGS]:
        log.warning("%s: not part of this result, but kept because you added or edited it; check whom it shows", file)
    if len(unexpected_files) > MAX_WARNINGS:
        log.warning("%s: %d more files that you added or edited are kept", path, len(unexpected_files) - MAX_WARNINGS)
