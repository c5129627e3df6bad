"""Downloads of files with a known checksum, with retries."""

import hashlib
import re
from pathlib import Path

import requests
from requests.adapters import HTTPAdapter
from urllib3 import Retry

from facecli.io.atomic import atomic_path
from facecli.runtime.progress import show_progress

RETRY_POLICY = Retry(
    total=3,
    backoff_factor=1.5,  # delays of 0, 3 and 6 seconds
    status_forcelist=(408, 429, 500, 502, 503, 504),
    raise_on_status=False,
    respect_retry_after_header=False,  # a server could block the command for hours
)
TIMEOUT_SECONDS = 30
MEGABYTE = 2**20


class DownloadError(Exception):
    """A failed download. The message never contains the URL, which may contain a password."""


class _IncompleteBodyError(DownloadError):
    """The response body may be truncated, so a retry may succeed."""


def download_file(url: str, checksum: str, target: Path) -> None:
    """Download `url` to `target` atomically. Raise `DownloadError` unless its SHA-256 equals `checksum`.

    The adapter retries connection errors and HTTP statuses. It never sees the body, so a truncated body is retried
    here, from the same retry budget.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    retry = RETRY_POLICY
    while True:
        with requests.Session() as session, _send_request(session, url, retry) as response:
            try:
                return _save_body(response, checksum, target)
            except _IncompleteBodyError:
                retry = response.raw.retries or retry
                if not retry.total:
                    raise
        retry = retry.increment()
        retry.sleep()


def redact_credentials(url: str) -> str:
    """Return `url` without its user name and password. A password may contain any character, so cut at the last @."""
    return re.sub(r"^(\w+://)?.*@", r"\1", url)


def _send_request(session: requests.Session, url: str, retry: Retry) -> requests.Response:
    for prefix in "http://", "https://":
        session.mount(prefix, HTTPAdapter(max_retries=retry))
    try:
        return session.get(url, stream=True, timeout=TIMEOUT_SECONDS)
    except requests.RequestException as error:
        raise DownloadError(type(error).__name__) from None


def _save_body(response: requests.Response, checksum: str, target: Path) -> None:
    if not response.ok:
        raise DownloadError(f"HTTP {response.status_code} {response.reason}")
    content_length = int(response.headers.get("Content-Length", 0))
    digest = hashlib.sha256()
    with atomic_path(target) as temporary_path, temporary_path.open("wb") as file:
        try:
            for chunk in show_progress(response.iter_content(MEGABYTE), -(-content_length // MEGABYTE), "MB"):
                file.write(chunk)
                digest.update(chunk)
        except requests.RequestException as error:
            raise _IncompleteBodyError(type(error).__name__) from None
        if digest.hexdigest() != checksum:
            # Without a Content-Length, the checksum is the only sign of a dropped connection.
            error_type = DownloadError if content_length else _IncompleteBodyError
            raise error_type("its checksum is wrong")
