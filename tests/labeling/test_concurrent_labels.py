"""No acknowledged decision is lost when several processes write one labels file, or are killed."""

import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
import requests

from facecli.core.errors import FacecliError
from facecli.io.labels_document import LabelsDocument
from tests.helpers import ROOT, read_rows, run_command, save_image, start_command, write_rows
from tests.labels_writer import create_album

WRITER_COUNT = 3
KILLS_PER_WRITER = 2
DECISION_COUNT = 30


def run_writer(labels_path, writer_name, should_kill):
    """Return the acknowledged (path, label) pairs of one process. A kill comes at a seeded point of its run."""
    rng = random.Random(writer_name)
    command = [sys.executable, "-m", "tests.labels_writer", labels_path, writer_name, str(DECISION_COUNT)]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        lines = [process.stdout.readline() for _ in range(rng.randint(1, DECISION_COUNT // 2))]
        assert all(lines)
        if should_kill:
            time.sleep(rng.uniform(0, 0.02))
            process.kill()
        lines += process.stdout.readlines()
    assert should_kill or (process.returncode, len(lines)) == (0, DECISION_COUNT)
    return [tuple(line.strip().split(",")) for line in lines]


@pytest.mark.parametrize("seed", range(2))
def test_concurrent_writers_and_kills_lose_no_acknowledged_decision(seed):
    Path("link.csv").symlink_to("labels.csv")

    def run_writers(writer_index):
        labels_path = "labels.csv" if writer_index else "link.csv"
        return [
            decision
            for run_index in range(KILLS_PER_WRITER + 1)
            for decision in run_writer(labels_path, f"{seed}-{writer_index}-{run_index}", run_index < KILLS_PER_WRITER)
        ]

    with ThreadPoolExecutor(WRITER_COUNT) as executor:
        acknowledged = set().union(*executor.map(run_writers, range(WRITER_COUNT)))
    saved = [(row["path"], row["label"]) for row in read_rows("labels.csv") if row["verdict"] == "yes"]
    assert acknowledged <= set(saved)
    assert len(saved) == len(set(saved))
    assert sorted(os.listdir()) == ["labels.csv", "link.csv"]


def test_undo_keeps_another_writers_decision():
    first_album, second_album = (create_album(Path("labels.csv"), ["a.jpg", "b.jpg"]) for _ in range(2))
    first_album.label_faces([0], "yes", "Ann")
    second_album.label_faces([1], "yes", "Bob")
    with pytest.raises(FacecliError, match=r"another program has changed labels\.csv"):
        first_album.undo_edit(first_album.history.revision)
    assert [row["label"] for row in read_rows("labels.csv")] == ["Ann", "Bob"]


def test_edit_with_equal_size_inode_and_timestamp_is_detected():
    path = Path("labels.csv")
    album = create_album(path, ["a.jpg", "b.jpg"])
    album.label_faces([0], "yes", "Ann")
    status = path.stat()
    path.write_bytes(path.read_bytes().replace(b"Ann", b"Amy"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    album.label_faces([1], "yes", "Bob")
    assert [row["label"] for row in read_rows(path)] == ["Amy", "Bob"]


def test_save_does_not_overwrite_an_edit_made_without_the_lock():
    document = LabelsDocument(Path("labels.csv"))
    with document.lock_and_refresh(), pytest.raises(FacecliError, match="another program changed it"):
        document.path.write_text("path,label\na.jpg,Ann\n")
        document.save([])
    assert read_rows(document.path) == [{"path": "a.jpg", "label": "Ann"}]


def test_two_imports_concurrent_with_server_lose_no_decision(hopper_image, collins_image, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name, image in ("Ann", hopper_image), ("Bob", collins_image):
        write_rows("exported.csv", ["path", "label"], [[save_image(image, f"{name}-album/{name}.jpg"), name]])
        run_command("export-labels", "exported.csv")
    run_command("embed", save_image(hopper_image.rotate(2), "page.jpg"), "-o", "page.h5")
    expected_names = {"Ann", "Bob"}
    revision = 1
    with ExitStack() as stack:
        server = stack.enter_context(start_command("label-faces", "page.h5", "--labels", "labels.csv"))
        stack.callback(server.kill)
        url = server.stdout.readline().strip()
        commands = [
            stack.enter_context(start_command("import-labels", directory, "--labels", "labels.csv"))
            for directory in ("Ann-album", "Bob-album")
        ]
        while any(command.poll() is None for command in commands):
            name = f"Person {len(expected_names)}"
            request = {"action": "name", "faces": [0], "name": name, "revision": revision}
            revision = requests.post(f"{url}change", json=request).json()["editId"]
            request = {"action": "reject", "faces": [0], "identity": name, "revision": revision}
            revision = requests.post(f"{url}change", json=request).json()["editId"]
            expected_names.add(name)
        assert [command.returncode for command in commands] == [0, 0]
    assert {row["label"] for row in read_rows("labels.csv")} == expected_names
