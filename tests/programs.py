"""External programs that tests may use for additional checks. The suite must pass without them."""

import os
import shutil

import pytest

OPTIONAL_PROGRAMS = ("chromium", "exiftool", "exiv2", "ffmpeg", "ffprobe")
ORIGINAL_PATH = os.environ["PATH"]


def shadow_optional_programs(directory):
    """Put failing stubs first on PATH, so that a test that calls an optional program by name fails on every machine."""
    for name in OPTIONAL_PROGRAMS:
        stub = directory / name
        stub.write_text(f"#!/bin/sh\necho '{name} is optional: get its path from tests/programs.py' >&2\nexit 127\n")
        stub.chmod(0o755)
    os.environ["PATH"] = f"{directory}{os.pathsep}{os.environ['PATH']}"


def find_program(name):
    """Return the absolute path of the program `name`, or None if it is not installed."""
    return shutil.which(name, path=ORIGINAL_PATH)


def require_program(name):
    """Return the absolute path of the program `name`, or skip the test if it is not installed."""
    return find_program(name) or pytest.skip(f"{name} is not installed")
