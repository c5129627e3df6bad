"""The files that commands leave beside a file, and that may hold its faces or names."""

import glob
from collections.abc import Iterator
from pathlib import Path

from facecli.io.atomic import find_temporary_files
from facecli.runtime.result_cache import find_cache_files

BACKUP_TAGS = ("edited", "replaced")
HEX_ID_PATTERN = "[0-9a-f]" * 8


def list_aliases(path: Path) -> list[Path]:
    """Return `path`, and its target if it is a symbolic link. Backups and caches are beside the name that was used."""
    return [path, path.resolve()] if path.is_symlink() else [path]


def find_backups(path: Path) -> list[Path]:
    """Return the earlier versions of `path` that commands kept when they replaced it."""
    return _find_siblings(path, [f"{{stem}}.{tag}-{HEX_ID_PATTERN}*{{suffix}}" for tag in BACKUP_TAGS])


def find_caches(path: Path) -> list[Path]:
    """Return the result caches of `path`, with their SQLite journals."""
    cache_files = find_cache_files(path)
    return list(filter(Path.is_file, [*cache_files, *(Path(f"{cache_file}-journal") for cache_file in cache_files)]))


def find_checkpoints(path: Path) -> list[Path]:
    return _find_siblings(path, [".{stem}.*checkpoint.npz"])


def find_leftovers(path: Path) -> Iterator[Path]:
    """Yield the temporary files that killed runs left for `path`, its backups and its hidden files.

    They are matched by name, because a killed `commit_files` may have deleted the file that one was created for.
    """
    for temporary_path in find_temporary_files(path):
        yield temporary_path
        yield from find_temporary_files(temporary_path)
    patterns = [f".{{stem}}.{tag}-*.{HEX_ID_PATTERN}.draft{{suffix}}" for tag in BACKUP_TAGS]
    yield from _find_siblings(path, [*patterns, f"..{{stem}}.*{HEX_ID_PATTERN}.draft*"])


def _find_siblings(path: Path, templates: list[str]) -> list[Path]:
    """Return the files beside `path` that match the glob `templates`, formatted with its `stem` and `suffix`."""
    patterns = [template.format(stem=glob.escape(path.stem), suffix=glob.escape(path.suffix)) for template in templates]
    return sorted(match for pattern in patterns for match in path.parent.glob(pattern) if match.is_file())
