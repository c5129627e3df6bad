"""forget-person beside runs that began before it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from facecli.cli import main
from facecli.io import locking
from facecli.pipeline import identification_csv
from tests.helpers import read_rows, run_expecting_error
from tests.labeling.test_erasure import ANN, BOB, write_faces, write_labels


def invoke_command(command_line):
    """Run a command without `CliRunner`, which replaces the standard streams of all threads."""
    main(command_line.split(), standalone_mode=False)


def test_erasure_waits_for_a_run_that_has_read_the_name(monkeypatch):
    write_faces("album.h5", ("a0.jpg", "", ANN), ("a1.jpg", "", ANN), ("b0.jpg", "", BOB))
    write_labels(["a0.jpg", "Ann"], ["b0.jpg", "Bob"])
    has_read_inputs = threading.Event()
    may_write = threading.Event()
    write_identifications = identification_csv.write_identifications

    def write_when_released(*arguments):
        has_read_inputs.set()
        assert may_write.wait(60)
        write_identifications(*arguments)

    monkeypatch.setattr(identification_csv, "write_identifications", write_when_released)
    monkeypatch.setattr(locking, "SILENT_WAIT_SECONDS", 0.05)
    monkeypatch.setattr(locking.log, "warning", lambda *_: may_write.set())  # forget-person is waiting for a lock
    with ThreadPoolExecutor() as executor:
        run = executor.submit(invoke_command, "classify-faces album.h5 --labels labels.csv -o names.csv")
        assert has_read_inputs.wait(60)
        try:
            invoke_command("forget-person Ann album.h5 names.csv --labels labels.csv --yes")
        finally:
            may_write.set()
        run.result()
    assert "Ann" not in Path("names.csv").read_text()
    assert [row["label"] for row in read_rows("names.csv")] == ["Bob"]


@pytest.mark.parametrize(
    "command_line",
    [
        "train-classifier missing.h5 -o people.h5",
        "train-classifier missing.h5 -o other.h5 --suspects suspects.csv",
        "classify-faces missing.h5 --gallery missing --pseudo-labels pseudo.h5",
        "cluster-faces missing.h5 -o clusters.csv",
        "rank-faces missing.csv -o ranked.csv",
        "embed missing.csv -o faces.h5",
    ],
)
def test_output_is_locked_before_inputs_are_read(command_line, monkeypatch):
    monkeypatch.setattr(locking, "SILENT_WAIT_SECONDS", 0.01)
    arguments = command_line.split()
    with locking.lock_for_update(Path(arguments[-1])), ThreadPoolExecutor() as executor:
        error = executor.submit(run_expecting_error, *arguments).result()
    assert f"{arguments[-1]}: another run is writing it" in error
