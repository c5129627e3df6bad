"""Suppression of the messages that TensorFlow writes to file descriptor 2, regardless of log settings."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def suppress_stderr() -> Iterator[None]:
    saved_descriptor = os.dup(2)
    logging.disable(logging.WARNING)
    try:
        with open(os.devnull, "w") as null_device, warnings.catch_warnings(action="ignore"):
            os.dup2(null_device.fileno(), 2)
            yield
    finally:
        os.dup2(saved_descriptor, 2)
        os.close(saved_descriptor)
        logging.disable(logging.NOTSET)
