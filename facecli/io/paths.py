"""Media paths in stored files. A relative path is based on the `images` directory, or else on the file's directory."""

import logging
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path

from facecli.io.atomic import is_stream

log = logging.getLogger(__name__)


class PathResolver:
    """Converts between the paths stored in `file` and paths relative to the working directory."""

    def __init__(self, file: Path | None, images: Path | None = None) -> None:
        file_directory = file.parent if file and not is_stream(file) and file.parent != Path("/dev") else Path()
        self._base_directories = [os.path.realpath(directory) for directory in (images, file_directory) if directory]
        self._image_directory = os.path.abspath(images) if images else None
        self._relative_bases = [make_relative_path(directory, os.curdir) for directory in self._base_directories]

    def resolve(self, stored_path: str) -> str:
        """Return a path that opens `stored_path`, searching the `images` directory and then the file's directory."""
        variants = [stored_path]
        if "\\" in stored_path or not stored_path.isascii():
            # Windows lists contain backslashes, and macOS stores file names in Unicode NFD.
            posix_path = stored_path.replace("\\", "/")
            variants = [posix_path, stored_path, *(unicodedata.normalize(form, posix_path) for form in ("NFC", "NFD"))]
            # Tables store the bytes of a name that is not UTF-8 as escaped surrogates.
            variants.append(re.sub(r"\\u(dc[89a-f][0-9a-f])", lambda code: chr(int(code[1], 16)), stored_path))
        candidates = [
            os.path.normpath(os.path.join(directory, name)) for directory in self._relative_bases for name in variants
        ]
        return candidates[0] if len(candidates) == 1 else next(filter(os.path.exists, candidates), candidates[0])

    def to_stored_path(self, path: str) -> str:
        """Return `path` in the form in which the file stores it."""
        if self._image_directory and os.path.abspath(path).startswith(self._image_directory + os.sep):
            return os.path.relpath(path, self._image_directory)
        return path if os.path.isabs(path) else make_relative_path(path, self._base_directories[0])


class MediaIndex:
    """Finds the media files that a table row refers to, by path or else by content digest."""

    def __init__(self, paths: Sequence[str], get_digest: Callable[[str], str]) -> None:
        self._paths = paths
        self._get_digest = cache(get_digest)
        self._reported_paths: set[str] = set()
        self._get_directory_key = cache(get_path_key)
        self._get_key = cache(self._compute_key)
        self._get_groups = cache(self._group_by)  # lazy, because computing digests reads the files

    def find_paths(self, path: str, digest: str) -> list[str]:
        """Return the matching paths. `digest` takes precedence over `path`; a file edited in place matches by path."""
        path_matches = self._get_groups(self._get_key).get(self._get_key(path), []) if self._paths else []
        if not digest or any(self._get_digest(candidate) in (digest, "") for candidate in path_matches):
            return path_matches
        if path_matches and digest not in self._get_groups(self._get_digest) and path not in self._reported_paths:
            self._reported_paths.add(path)
            log.warning("%s: it has changed since it was labeled; if it is another photo now, delete its rows", path)
        return self._get_groups(self._get_digest).get(digest, path_matches)

    def _compute_key(self, path: str) -> str:
        """Return `get_path_key(path)`, with each directory resolved only once."""
        directory, name = os.path.split(path)
        if name in ("", os.curdir, os.pardir) or os.name == "nt" or os.path.islink(path):  # Windows resolves case too
            return get_path_key(path)
        return os.path.join(self._get_directory_key(directory), name)

    def _group_by(self, key: Callable[[str], str]) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {}
        for path in self._paths:
            groups.setdefault(key(path), []).append(path)
        return groups


def make_relative_path(path: str | Path, start: str | Path) -> str:
    """Return `path` relative to `start`, or absolute if that is impossible, as between Windows drives."""
    try:
        return os.path.relpath(path, start)
    except ValueError:
        return os.path.abspath(path)


def get_path_key(path: str | Path) -> str:
    """Return the join key of `path`, which is equal for all paths that resolve to the same file."""
    return os.path.realpath(path)


def infer_image_directory(file: Path, annotated_paths: Iterable[str], result_paths: Iterable[str]) -> Path | None:
    """Infer the base directory of the `annotated_paths` in `file` from the same images' `result_paths`."""
    names = {
        make_relative_path(path, os.path.realpath(file if file.is_dir() else file.parent)) for path in annotated_paths
    }
    for path in result_paths:
        parts = Path(os.path.abspath(path)).parts
        for start in range(1, len(parts)):
            if os.path.join(*parts[start:]) in names:
                return Path(*parts[:start])
    return None
