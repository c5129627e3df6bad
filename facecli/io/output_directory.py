"""Output directories, in which only unmodified files that facecli created are replaced or removed.

A hidden manifest has one line per file, which is appended before the file is written, so a killed run can be repeated.
A file's signature is its SHA-256, or the target of a symbolic link.
"""

import hashlib
import json
import logging
import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from facecli.core.errors import FacecliError
from facecli.io.atomic import TEMPORARY_FILE_PATTERN, make_temporary_path, write_bytes_atomically
from facecli.io.directory_scan import OUTPUT_MARKER
from facecli.io.hashing import compute_sha256
from facecli.io.paths import make_relative_path

# These values are stored in the output marker.
IMAGES_KIND = "pictures"
LINKS_KIND = "links to photos"
CLUSTERS_KIND = "groups of faces"
CLUSTER_COPIES_KIND = "copies of grouped photos"
ANONYMIZED_KIND = "copies with hidden faces"
MANIFEST_NAME = ".facecli-made"
ORPHAN_DIRECTORY = ".orphans"  # holds the copies whose source no longer has their content
# A new directory may hold these: the lock of another output of the same command, and what file managers and Git add.
NEW_DIRECTORY_FILE_PATTERN = re.compile(r"\.facecli-.*\.lock|\.DS_Store|\.directory|\.gitkeep|Thumbs\.db|desktop\.ini")
SYSTEM_FILE_PATTERN = re.compile(r"\.|Thumbs\.db$|desktop\.ini$")

log = logging.getLogger(__name__)


class OutputDirectory:
    """A directory of generated files. `name` is a path relative to it, and `source` the file's input image."""

    def __init__(self, path: Path, kind: str) -> None:
        path.mkdir(parents=True, exist_ok=True)
        marker = path / OUTPUT_MARKER
        if all(NEW_DIRECTORY_FILE_PATTERN.fullmatch(entry.name) for entry in path.iterdir()):
            (path / MANIFEST_NAME).touch()
            marker.write_text(kind)
        # The marker is briefly empty while another shard writes it.
        if marker.exists() and (stored_kind := marker.read_text()) not in (kind, ""):
            raise FacecliError(f"{path}: holds {stored_kind} from another command; choose a new directory")
        self.path = path
        self._resolved_path = path.resolve()
        self._has_marker = marker.exists()
        self._start_time = time.time()
        if self._has_marker and not (path / MANIFEST_NAME).exists():
            log.warning(
                "%s: an earlier facecli wrote it, so nothing in it is replaced; delete it to regenerate it", path
            )
        self._manifest: dict[str, dict[str, str]] = defaultdict(dict)  # name -> signature -> source path
        self._current_names: set[str] = set()
        self._skipped_names: list[str] = []
        self._load_manifest()

    def require_names_available(self, names: Iterable[str]) -> None:
        """Raise `FacecliError` if the directory has no output marker and a user's file has one of `names`."""
        for name in () if self._has_marker else names:
            if os.path.lexists(self.path / name) and not self._is_owned(name):
                raise FacecliError(f"{self.path / name}: would be overwritten; choose a new directory")

    def contains_only_generated_files(self) -> bool:
        """Return whether every file, other than hidden and system files, is an unmodified file of facecli's."""
        names = (name for name in self._iterate_file_names() if not SYSTEM_FILE_PATTERN.match(Path(name).name))
        return all(self._is_owned(name) or Path(name).is_relative_to(ORPHAN_DIRECTORY) for name in names)

    def write(self, name: str, content: bytes, source: str = "") -> None:
        if self._prepare_write(name, hashlib.sha256(content).hexdigest(), source):
            write_bytes_atomically(self.path / name, content, flush=False)

    @contextmanager
    def reserve_temporary_path(self, name: str) -> Iterator[Path]:
        """Yield a hidden temporary path for a file too large for memory. Pass it to `commit_file` when complete."""
        path = make_temporary_path(self._resolved_path / Path(name).name)
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)

    def commit_file(self, name: str, temporary_path: Path, source: str) -> str:
        """Move `temporary_path` to `name`. Return its signature, with which a later run can call `reuse_file`."""
        if self._prepare_write(name, signature := compute_sha256(temporary_path), source):
            temporary_path.replace(self.path / name)
        return signature

    def reuse_file(self, name: str, signature: str, source: str) -> bool:
        """Return whether `name` exists with `signature`. If so, record it as an output of this run."""
        return self._compute_signature(name) == signature and not self._prepare_write(name, signature, source)

    def create_link(self, name: str, source: str) -> None:
        """Link `name` to `source`, or copy `source` if symbolic links are unavailable, as on unprivileged Windows."""
        target = os.path.realpath(source)
        if self._prepare_write(name, f"-> {target}", source):
            try:
                (self.path / name).symlink_to(target)
            except OSError:
                self.write(name, Path(target).read_bytes(), source)

    def move_orphaned_copies(self, has_original: Callable[[str, str], bool]) -> int:
        """Move the copies for which `has_original(source, signature)` is false to `ORPHAN_DIRECTORY`. Return the count.

        Each may be the only file with its content, so it must be neither replaced nor removed as stale.
        """
        orphans = [
            (Path(name), signature)
            for name, entries in self._manifest.items()
            if (self.path / name).is_file() and not (self.path / name).is_symlink()
            for signature, source in entries.items()
            if not has_original(os.path.normpath(self._resolved_path / source), signature)
            and self._compute_signature(name) == signature
        ]
        for name, signature in orphans:
            os.renames(self.path / name, self.path / ORPHAN_DIRECTORY / name.with_stem(f"{name.stem}-{signature[:8]}"))
        return len(orphans)

    def remove_stale_files(
        self, is_stale: Callable[[str], bool] = lambda _source: True, *, is_only_writer: bool = True
    ) -> None:
        """Remove the outputs of earlier runs that this run did not produce, if `is_stale` holds for their source.

        With `is_only_writer=False`, other processes are appending to the manifest, so it is not compacted.
        """
        sources = {
            name: self._manifest[name].get(self._compute_signature(name) or "")
            for name in self._manifest.keys() - self._current_names
        }
        stale = [
            name
            for name, source in sources.items()
            if source is not None and is_stale(str(self._resolved_path / source))
        ]
        for name in stale:
            self._remove_file(name)
        if is_only_writer:
            for name in self._iterate_file_names():
                if Path(name).match(TEMPORARY_FILE_PATTERN) and (self.path / name).lstat().st_mtime < self._start_time:
                    self._remove_file(name)
        if stale and is_only_writer:
            self._compact_manifest()
        if self._skipped_names:
            log.warning(
                "%s: %d files were not written, because something that facecli did not make, or that was changed, "
                "has the same path, such as %s",
                self.path,
                len(self._skipped_names),
                self._skipped_names[0],
            )

    def _load_manifest(self) -> None:
        self._manifest.clear()
        path = self.path / MANIFEST_NAME
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with suppress(ValueError):  # a killed run may leave a truncated line
                name, signature, source = json.loads(line)
                self._manifest[name][signature] = source

    def _compact_manifest(self) -> None:
        """Rewrite the manifest with the entries of existing files only."""
        for name in [name for name in self._manifest if not os.path.lexists(self.path / name)]:
            del self._manifest[name]
        lines = (
            self._encode_manifest_line(name, *entry)
            for name, entries in self._manifest.items()
            for entry in entries.items()
        )
        write_bytes_atomically(self.path / MANIFEST_NAME, b"".join(lines))

    def _encode_manifest_line(self, name: str, signature: str, source: str) -> bytes:
        return b"\n" + json.dumps([name, signature, source]).encode()

    def _prepare_write(self, name: str, signature: str, source: str) -> bool:
        """Record `name` in the manifest. Return whether to write it: not if it is up to date or the user's file."""
        current_signature = self._compute_signature(name)
        target = self.path / name
        if current_signature not in (None, signature, *self._manifest[name]):
            self._skipped_names.append(name)
            return False
        if current_signature == signature and signature not in self._manifest[name]:
            return False  # an identical file that the user owns
        self._current_names.add(name)
        source = source and self._encode_source(source)
        if self._manifest[name].get(signature) != source:
            self._manifest[name][signature] = source
            with (self.path / MANIFEST_NAME).open("ab") as manifest:
                manifest.write(self._encode_manifest_line(name, signature, source))
        if current_signature != signature:
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)
        return current_signature != signature

    def _encode_source(self, source: str) -> str:
        """Return the path `source` as the manifest stores it."""
        return make_relative_path(os.path.abspath(source), self._resolved_path)

    def _compute_signature(self, name: str) -> str | None:
        """Return the signature of `name`, or None if it is unused. A path through a symlink never matches."""
        target = self._resolved_path / name
        if target.parent.resolve() != target.parent or any(parent.is_file() for parent in target.parents[:-1]):
            return "outside"
        if target.is_symlink():
            return f"-> {target.readlink()}"
        if not target.is_file():
            return "directory" if target.exists() else None
        return compute_sha256(target)

    def _is_owned(self, name: str) -> bool:
        return self._compute_signature(name) in self._manifest.get(name, ())

    def _iterate_file_names(self) -> Iterator[str]:
        for directory, _, names in self.path.walk():
            yield from (str((directory / name).relative_to(self.path)) for name in names)

    def _remove_file(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)
        with suppress(OSError):  # stop at the first directory that is not empty
            for parent in Path(name).parents[:-1]:
                (self.path / parent).rmdir()


def require_no_input(directory: Path, names_by_source: Mapping[str, str]) -> None:
    """Raise `FacecliError` if an output name in `directory` resolves to one of the source paths."""
    output_paths = {os.path.realpath(directory / name) for name in names_by_source.values()}
    if inputs := set(map(os.path.realpath, names_by_source)) & output_paths:
        raise FacecliError(f"{min(inputs)}: is an input, and would be overwritten; choose a new directory")


def get_relative_name(path: str, root: str) -> str:
    """Return `path` relative to `root`. If `root` is "", as across drives, the drive becomes the first component."""
    return os.path.relpath(path, root) if root else os.path.abspath(path).replace(":", "").lstrip("/\\")


def find_common_directory(paths: Iterable[str], sources: Sequence[Path] = ()) -> str:
    """Return the deepest directory that contains `paths` and the directories in `sources`, or "" if there is none."""
    directories = {os.path.dirname(os.path.abspath(path)) for path in paths}
    try:
        return os.path.commonpath([*directories, *(os.path.abspath(source) for source in sources if source.is_dir())])
    except ValueError:
        return ""
