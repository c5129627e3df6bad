import csv
import io
import json
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
from click.testing import CliRunner
from PIL import Image

from facecli.cli import main
from facecli.core.embedder_spec import Calibration, EmbedderSpec
from facecli.io.embeddings import read_embeddings

ROOT = Path(__file__).resolve().parents[1]
FIXTURES = ROOT / "tests/fixtures"
COLLINS_BOX = np.array([178, 66, 270, 178])
COLLINS_EYES = np.array([[203, 101], [247, 103]])
BOX_COLUMNS = ("min_x", "min_y", "max_x", "max_y")


def run_command(*arguments, status=0, stdin=None):
    result = CliRunner().invoke(main, list(map(str, arguments)), stdin, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def run_expecting_error(*arguments):
    """Run a command that must exit with status 1, and return its single error line."""
    lines = [line for line in run_command(*arguments, status=1).stderr.splitlines() if not line.startswith("Warning")]
    assert len(lines) == 1, lines
    return lines[0]


def run_and_parse_csv(*arguments):
    return list(csv.DictReader(io.StringIO(run_command(*arguments).stdout, newline="")))


def run_and_parse_metrics(*arguments):
    run_command(*arguments, "--metrics", "metrics.json")
    return json.loads(Path("metrics.json").read_text())


def start_command(*arguments, **options):
    """Start a command as a subprocess, and return its `Popen`."""
    command = [sys.executable, "-m", "facecli", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def count_committed_results(cache_path):
    """Return the number of results in the SQLite file `cache_path` that would survive a kill of its writer.

    The writer holds an exclusive lock, so a copy is read. The rollback file is copied last, which undoes an unfinished
    commit in the copy.
    """
    with tempfile.TemporaryDirectory() as directory, suppress(FileNotFoundError, sqlite3.DatabaseError):
        snapshot = shutil.copy(cache_path, directory)
        with suppress(FileNotFoundError):
            shutil.copy(f"{cache_path}-journal", directory)
        with closing(sqlite3.connect(snapshot)) as database:
            return database.execute("SELECT count(*) FROM found").fetchone()[0]
    return 0


def wait_for_commit(process, cache_path):
    """Return when `process` has committed a result to `cache_path`, however slow the disk is."""
    while not count_committed_results(cache_path):
        assert process.poll() is None, "the process exited before its first commit"
        time.sleep(0.02)


def read_rows(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def write_rows(path, header, lines):
    with open(path, "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *lines])
    return path


def parse_box(row):
    return np.array([float(row[name]) for name in BOX_COLUMNS])


def parse_landmarks(row, count=5):
    return np.array([[float(row[f"x{index}"]), float(row[f"y{index}"])] for index in range(count)])


def load_stored_embeddings(*paths):
    return read_embeddings(list(map(Path, paths)))


def make_uncalibrated_spec(metric, threshold):
    """Return the spec of a fake embedder with only a `threshold`, like one described by a TOML file."""
    return EmbedderSpec("made-up", "1", "", metric, Calibration(threshold))


def save_image(image, path, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def compose_group_image(paths, scales):
    """Return one image with the images at `paths` side by side, each resized by its entry of `scales`."""
    canvas = Image.new("RGB", (230 * len(paths), 300), (60, 60, 60))
    for index, (path, scale) in enumerate(zip(paths, scales, strict=True)):
        face = Image.open(path).convert("RGB")
        face = face.resize((round(face.width * scale), round(face.height * scale)))
        canvas.paste(face, (230 * index + 115 - face.width // 2, 150 - face.height // 2))
    return canvas


def list_images_by_identity(identity_directory, min_image_count):
    paths_by_identity = {
        directory.name: sorted(directory.iterdir()) for directory in sorted(identity_directory.iterdir())
    }
    return {name: paths for name, paths in paths_by_identity.items() if len(paths) >= min_image_count}
