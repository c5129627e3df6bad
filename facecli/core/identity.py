"""Identity names. Two names denote one identity if their keys are equal."""

import logging
import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

from facecli.core.errors import FacecliError
from facecli.core.records import UNKNOWN

MAX_NAME_LENGTH = 200
MAX_REPORTED_SPELLINGS = 10

# Zero-width spaces, the soft hyphen and direction marks, which come along when a name is pasted. The zero-width
# joiner and non-joiner are not among them, because they are part of the spelling in Persian and Indic scripts.
_INVISIBLE_CHARACTERS = re.compile(r"[\xad\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]")
# Control characters, surrogates and the two code points that XML does not allow.
_INVALID_CHARACTERS = re.compile(r"[\0-\x1f\ud800-\udfff\ufffe\uffff]")

log = logging.getLogger(__name__)


@lru_cache(maxsize=2**16)
def get_identity_key(name: str) -> str:
    """Return a key that is insensitive to the case, Unicode form and whitespace of `name`. Accents are significant."""
    decomposed = unicodedata.normalize("NFKD", _INVISIBLE_CHARACTERS.sub("", name))
    return " ".join(unicodedata.normalize("NFKC", decomposed.casefold()).split())


def is_identity_name(name: str) -> bool:
    """Return False if `name` is blank or a spelling of the reserved name `unknown`."""
    return get_identity_key(name) not in ("", UNKNOWN)


def validate_identity_name(name: str) -> str:
    """Return `name` stripped and in NFC. Raise FacecliError if it is blank, reserved, too long or not one line."""
    name = unicodedata.normalize("NFC", name.strip())
    if not is_identity_name(name) or len(name) > MAX_NAME_LENGTH or _INVALID_CHARACTERS.search(name):
        raise FacecliError(
            f"a name is one line of at most {MAX_NAME_LENGTH} characters, and cannot be empty or “{UNKNOWN}”"
        )
    return name


def is_same_identity(first_name: str, second_name: str) -> bool:
    return get_identity_key(first_name) == get_identity_key(second_name)


class IdentitySpellings:
    """The canonical spelling of each identity, which is the first one that was registered."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        """Register `names` without a report."""
        self._spelling_by_key = {"": "", UNKNOWN: UNKNOWN}
        for name in names:
            self.canonicalize(name)

    def canonicalize(self, name: str) -> str:
        """Return the canonical spelling of `name`. The name of a new identity is registered."""
        return self._spelling_by_key.setdefault(get_identity_key(name), name)

    def register(self, names: Iterable[str], source: object) -> dict[str, str]:
        """Return the canonical spelling of each of `names` that differs from it, and report those under `source`."""
        replacements = {name: first for name in dict.fromkeys(names) if (first := self.canonicalize(name)) != name}
        if merges := [f"{name!r} into {first!r}" for name, first in replacements.items() if is_identity_name(name)]:
            if len(merges) > MAX_REPORTED_SPELLINGS:
                merges[MAX_REPORTED_SPELLINGS:] = [f"and {len(merges) - MAX_REPORTED_SPELLINGS} more"]
            log.warning("%s: merged spellings of one name: %s", source, ", ".join(merges))
        return replacements
