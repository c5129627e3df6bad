"""Errors that the user can act on. Commands print them as one line, with no traceback."""


class FacecliError(Exception):
    """A failure whose message names the file and the cause."""


class UnreadableMediaError(FacecliError):
    """An image or video that cannot be decoded. The batch runner records the error and continues.

    The message is stored verbatim in a result's `status`, so it must name an option as the command line does.
    """


def describe_os_error(error: OSError) -> str:
    return f"{error.filename}: {error.strerror}" if error.filename else str(error)
