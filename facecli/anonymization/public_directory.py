"""The directory of anonymized copies, which can be published whole at any moment, also after a killed run.

Its manifest has digests in place of names and source paths. Incomplete copies and the resume cache are beside it.
"""

import errno
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from facecli.core.cache_keys import compute_digest
from facecli.io.atomic import TEMPORARY_FILE_PATTERN, atomic_path, make_temporary_path
from facecli.io.directory_scan import IMAGE_SUFFIXES
from facecli.io.hashing import compute_sha256
from facecli.io.images import compute_media_digest
from facecli.io.output_directory import ANONYMIZED_KIND, OutputDirectory
from facecli.io.videos import is_video
from facecli.runtime.result_cache import ResultCache, open_resume_cache, remove_cache_file

DIGEST_PREFIX = "/"  # no relative path starts with it, so it marks a manifest field as a digest
LEGACY_CACHE_NAME = ".blur-faces.resume"  # the first release stored it in the directory
MAX_REPORTED_NAMES = 100

log = logging.getLogger(__name__)


class PublicDirectory(OutputDirectory):
    """An output directory whose manifest stores a source as the digests of its path and content, joined by a space."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, ANONYMIZED_KIND)
        self.content_digests: Mapping[str, str] = {}  # by source path; set it before the first write
        self._sibling_path = self._resolved_path  # temporary files are created beside this path

    @contextmanager
    def open_for_writing(self) -> Iterator[ResultCache | None]:
        """Exclude other writers, remove the private files of earlier runs, and yield the resume cache."""
        with ExitStack() as stack:
            if not os.access(self._resolved_path.parent, os.W_OK):
                self._sibling_path = Path(stack.enter_context(tempfile.TemporaryDirectory()), self._resolved_path.name)
            cache = stack.enter_context(open_resume_cache(self._sibling_path))
            self._load_manifest()  # another writer may have finished since the constructor
            remove_cache_file(self.path / LEGACY_CACHE_NAME)
            for name in self._iterate_file_names():
                if Path(name).match(TEMPORARY_FILE_PATTERN):
                    self._remove_file(name)
            self._compact_manifest()
            yield cache

    def is_name_available(self, name: str, source: str) -> bool:
        """Return whether `name` is unused, or is a file that facecli generated from the path or content of `source`."""
        if (signature := self._compute_signature(name)) is None:
            return True
        digests = self._manifest[name].get(signature, "").split()
        return self._encode_source(source).split()[0] in digests or compute_media_digest(source) in digests

    def write(self, name: str, content: bytes, source: str = "") -> None:
        with self.reserve_temporary_path(name) as temporary_path:
            temporary_path.write_bytes(content)
            self.commit_file(name, temporary_path, source)

    @contextmanager
    def reserve_temporary_path(self, name: str) -> Iterator[Path]:
        """Yield a temporary path outside the directory. Pass it to `commit_file` when the file is complete."""
        path = make_temporary_path(self._sibling_path)
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)

    def commit_file(self, name: str, temporary_path: Path, source: str) -> str:
        try:
            return super().commit_file(name, temporary_path, source)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
        with atomic_path(self.path / name) as local_path:  # the directory is a mount point
            shutil.copyfile(temporary_path, local_path)
        return compute_sha256(temporary_path)

    def clean_stale_copies(self, input_paths: list[str]) -> None:
        """Remove the earlier copies of `input_paths`, under any name, that this run did not write. Report the others.

        The others stay, because their originals may have been deleted. The user's own media files are reported too.
        """
        existing_paths = filter(os.path.exists, input_paths)
        input_digests = {digest for path in existing_paths for digest in self._encode_source(path).split()}
        remaining_names = []
        foreign_names = []
        for name in sorted(set(self._iterate_file_names()) - self._current_names):
            if self._manifest[name] and (source := self._manifest[name].get(self._compute_signature(name) or "")):
                if input_digests.isdisjoint(source.split()):
                    remaining_names.append(name)
                else:
                    self._remove_file(name)
            elif is_video(name) or Path(name).suffix.lower() in IMAGE_SUFFIXES:
                foreign_names.append(name)
        self._compact_manifest()
        self._report_files(remaining_names, "copies from an earlier run are not of these inputs")
        self._report_files(foreign_names, "photos or videos were added or changed by another program")

    def _report_files(self, names: list[str], description: str) -> None:
        if names:
            message = "%s: %d %s, and may show faces that this run masks: %s"
            log.warning(message, self.path, len(names), description, ", ".join(names[:MAX_REPORTED_NAMES]))

    def _load_manifest(self) -> None:
        super()._load_manifest()
        stored_manifest = dict(self._manifest)
        self._manifest.clear()
        for name in self._iterate_file_names():
            plain_entries = stored_manifest.get(name, {})  # as the first release wrote them
            self._manifest[name] = {signature: _hash_path(source) for signature, source in plain_entries.items()}
            self._manifest[name] |= stored_manifest.get(_hash_path(name), {})

    def _encode_source(self, source: str) -> str:
        return f"{_hash_path(super()._encode_source(source))} {self.content_digests.get(source, '')}"

    def _encode_manifest_line(self, name: str, signature: str, source: str) -> bytes:
        return super()._encode_manifest_line(_hash_path(name), signature, source)


def _hash_path(path: str) -> str:
    return DIGEST_PREFIX + compute_digest(os.fsencode(path))
