"""The service's stated limits, and the errors that become its HTTP status codes."""

from facecli.core.errors import FacecliError

MAX_BODY_BYTES = 20 * 2**20
MAX_IMAGE_PIXELS = 64_000_000
MAX_FIELD_BYTES = 4096  # of a text field
BODY_TIMEOUT_SECONDS = 30
MIN_QUEUE_SIZE = 64  # requests that are being received, waiting or running
WRITE_QUEUE_TIMEOUT_SECONDS = 10  # that a change waits for earlier changes


class TooLargeError(FacecliError):
    """A body or an image that exceeds its limit."""


class UnavailableError(FacecliError):
    """A request that was valid, and may succeed if it is repeated."""
