"""Content digests and cache keys. A cache key is a file's content digest followed by a digest of the settings."""

import hashlib
import re

CONTENT_DIGEST_LENGTH = 16  # hexadecimal digits
SETTINGS_DIGEST_LENGTH = 12
# A cache key, a content digest, or a full SHA-256. Format 1 cache keys contain no digest, and have another length.
DIGEST_PATTERN = re.compile(r"(?:s|sha256:)?([0-9a-f]{16})(?:[0-9a-f]{12}|[0-9a-f]{48})?")


def compute_digest(content: bytes) -> str:
    """Return the truncated SHA-256 of `content`. The prefix "s" stops spreadsheets from parsing it as a number."""
    return f"s{hashlib.sha256(content).hexdigest()[:CONTENT_DIGEST_LENGTH]}"


def make_cache_key(digest: str, settings: bytes) -> str:
    """Return the cache key for the content `digest` and `settings`, everything else that the result depends on."""
    return digest + hashlib.sha256(settings).hexdigest()[:SETTINGS_DIGEST_LENGTH]


def parse_digest(text: str) -> str:
    """Return the content digest in `text`, a `stamp` or `digest` cell, or "" if it contains none."""
    match = DIGEST_PATTERN.fullmatch(text.casefold())
    return f"s{match[1]}" if match else ""
