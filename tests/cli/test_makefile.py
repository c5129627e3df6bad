"""The Makefile: virtual environments, and incremental rebuilds."""

import os
import re
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.helpers import ROOT, save_image

PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()


def run_make(*arguments, status=0):
    """Run make without the flags and variables of a parent `make test`."""
    environment = {"PATH": os.environ["PATH"]}
    result = subprocess.run(["make", "-C", ROOT, *arguments], capture_output=True, text=True, env=environment)
    assert result.returncode == status, result.stderr
    return result


def prepare_environment(directory, status=0):
    """Build the first prerequisite of every pipeline, which creates the environment or accepts an existing one."""
    target = directory / f"uses-python-{PYTHON_VERSION}"
    return run_make(target, f"VENV={directory}", f"PYTHON={sys.executable}", status=status)


def replace_interpreter(directory):
    """Make the environment in `directory` report another Python version."""
    interpreter = directory / "bin/python"
    interpreter.unlink()
    interpreter.write_text("#!/bin/sh\necho 3.9\n")
    interpreter.chmod(0o755)
    (directory / f"uses-python-{PYTHON_VERSION}").unlink(missing_ok=True)


@pytest.fixture
def user_environment(tmp_path):
    """A virtual environment with a file of the user's, and a stub of pip, which is slow to install."""
    directory = tmp_path / "venv"
    venv.create(directory, symlinks=True)
    (next(directory.glob("lib/*/site-packages")) / "pip.py").touch()
    (directory / "notes.txt").write_text("user data")
    return directory


def test_user_environment_is_used_and_never_cleared(user_environment):
    prepare_environment(user_environment)
    assert (user_environment / "notes.txt").exists()
    replace_interpreter(user_environment)
    assert "make did not create it" in prepare_environment(user_environment, status=2).stderr
    assert (user_environment / "notes.txt").exists()


def test_directory_without_environment_is_not_modified(tmp_path):
    (tmp_path / "python-3.14").touch()
    assert "not a virtual environment" in prepare_environment(tmp_path, status=2).stderr
    assert os.listdir(tmp_path) == ["python-3.14"]


def test_own_environment_is_cleared_only_when_its_interpreter_differs(user_environment):
    (user_environment / "python-3.14").touch()  # the marker of earlier releases
    prepare_environment(user_environment)
    assert (user_environment / "notes.txt").exists()
    for _marker in "python-3.14", "pyvenv.cfg":
        (user_environment / "notes.txt").touch()
        replace_interpreter(user_environment)
        prepare_environment(user_environment)
        assert not (user_environment / "notes.txt").exists()
        assert (user_environment / "bin/pip").exists()


def test_make_rebuilds_only_targets_that_depend_on_changed_input(hopper_image, tmp_path):
    variables = [f"PHOTOS={tmp_path}/my photos", f"MODELS={tmp_path}/m", f"VENV={tmp_path}/v"]

    def get_planned_commands():
        output = run_make("people", *variables, "--dry-run").stdout
        return re.findall(r"v/bin/(embed|train-classifier|plot-log)", output)

    def mark_up_to_date():
        """Equal modification times make the result independent of the clock and of the file system's resolution."""
        run_make("people", *variables, "--touch")
        for path in Path("m/people").iterdir():
            os.utime(path, (1e9, 1e9))

    save_image(hopper_image, "my photos/Grace/a.jpg")
    Path("v/bin").mkdir(parents=True)
    Path("m/people").mkdir(parents=True)
    assert get_planned_commands() == ["embed", "train-classifier", "plot-log"]
    mark_up_to_date()
    assert get_planned_commands() == []
    Path("m/people/model.h5").unlink()
    assert get_planned_commands() == ["train-classifier", "plot-log"]
    mark_up_to_date()
    save_image(hopper_image, "my photos/Grace/b.jpg")
    assert get_planned_commands() == ["embed", "train-classifier", "plot-log"]
