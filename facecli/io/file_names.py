"""File and directory names that Linux, macOS, Windows and exFAT all accept."""

import hashlib
import ntpath
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

MAX_NAME_BYTES = 200  # leaves room below the file systems' 255 for a face number and an extension
MAX_TRUNCATED_LENGTH = 45  # characters of up to 4 bytes each, which leaves room for the digest
# The surrogates are bytes of a source name that are not UTF-8. A leading dot would hide the file.
INVALID_CHARACTERS = re.compile(r'[<>:"/\\|?*\0-\x1f\ud800-\udfff]|^\.')
EXTENSION = re.compile(r"(\.[A-Za-z0-9]{1,5})?\Z")


def assign_file_names(texts: Iterable[str]) -> dict[str, str]:
    """Map each text to one path component. No two results are equal on a case-insensitive file system.

    A text is its own name if it is valid and collides with no other. Any other name includes a digest of its text.
    """
    names = {text: text if _is_valid_name(text) else _build_name_with_digest(text) for text in set(texts)}
    counts = Counter(map(_get_collision_key, names.values()))
    return {
        text: name if counts[_get_collision_key(name)] == 1 else _build_name_with_digest(text)
        for text, name in names.items()
    }


def _is_valid_name(text: str) -> bool:
    return not (INVALID_CHARACTERS.search(text) or ntpath.isreserved(text) or len(text.encode()) > MAX_NAME_BYTES)


def _build_name_with_digest(text: str) -> str:
    name = INVALID_CHARACTERS.sub("_", text).rstrip(". ")
    if len(name.encode()) > MAX_NAME_BYTES:
        name = name[-MAX_TRUNCATED_LENGTH:].lstrip(".")
    digest = hashlib.sha256(os.fsencode(text)).hexdigest()[:6]
    name = EXTENSION.sub(rf"-{digest}\g<0>", name, count=1)
    return f"_{name}" if ntpath.isreserved(name) else name  # a device name is reserved before any dot: CON.a-1f.jpg


def _get_collision_key(name: str) -> str:
    """Return a key that equates names as Windows (upper case) and macOS (case-folded, normalized) do."""
    return unicodedata.normalize("NFD", name.upper().casefold())
