"""`blur-faces` with galleries, labels and directories that do not fit together, and with a killed run."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from facecli.anonymization.detection import MaskDetectionStage
from facecli.core.cache_keys import compute_digest
from facecli.core.records import Faces
from recipes.clips import write_clip
from tests import raw_samples
from tests.anonymization.test_policy import COLUMNS, LEFT_BOX, RIGHT_BOX, TEXTURE, list_files, run_with_rows
from tests.anonymization.visibility import BACKGROUND, get_visibility, read_pixels
from tests.helpers import run_command, save_image, write_rows

KILLED_RUN = """
import os, signal
from facecli.anonymization import anonymizer
from facecli.cli import main

def write_and_kill(*arguments, write_video_copy=anonymizer.write_video_copy, **options):
    write_video_copy(*arguments, **options)
    os.kill(os.getpid(), signal.SIGKILL)

anonymizer.write_video_copy = write_and_kill
main(["blur-faces", "a.png", "b.mp4", "-o", "public", "-j", "1"])
"""


@pytest.mark.usefixtures("pair_pixels")
def test_hidden_person_who_is_confirmed_under_another_name_stays_masked(gallery_directory):
    options = "--hide", gallery_directory / "Ann/1.jpg", "--embedder", "faceid-small"
    rows = [["a.png", *LEFT_BOX, "Ann Lee"], ["a.png", *RIGHT_BOX, "Bob"]]
    is_visible, stderr = run_with_rows(rows, *options)
    assert is_visible == [False, True] and "Ann Lee: masked" in stderr
    # The right face stands for one that is not recognized, so that only its label relates it to the gallery.
    assert run_with_rows([rows[0], ["a.png", *RIGHT_BOX, "Ann Lee"]], *options)[0] == [False, False]
    assert run_with_rows([rows[0], ["a.png", *LEFT_BOX, "1", "no"]], *options)[0][0]


@pytest.mark.usefixtures("pair_pixels")
def test_everybody_in_one_subdirectory_is_hidden(gallery_directory):
    shutil.copytree(gallery_directory / "Ann", "people/selfies")
    shutil.copy(gallery_directory / "Bob/1.jpg", "people/selfies/Bob.jpg")
    assert run_with_rows([], "--hide", "people", "--embedder", "faceid-small")[0] == [False, False]


@pytest.mark.parametrize("name", ["Carl/notes.txt", "Carl.mov", "Carl.psd", ".Carl.jpg.icloud", "replaced", "missing"])
def test_hide_fails_if_photo_of_person_is_not_read(probe_images, name):
    save_image(Image.fromarray(BACKGROUND), "a.png")
    save_image(probe_images["Ann"], "people/Ann.png")
    Path("people/Ann.mov").write_bytes(b"\0")  # the video of a Live Photo
    Path("people/@eaDir").mkdir()
    source = "people"
    if name in ("replaced", "missing"):
        save_image(probe_images["Bob"], "replaced.png")
        rows = [["people/Ann.png", "Ann", "yes", ""], [f"{name}.png", "Carl", "yes", compute_digest(b"")]]
        source = write_rows("people.csv", ["path", "label", "verdict", "digest"], rows)
    else:
        Path("people", name).parent.mkdir(exist_ok=True)
        Path("people", name).write_bytes(b"\0")
    result = run_command("blur-faces", "a.png", "-o", "x", "--hide", source, "--embedder", "faceid-small", status=1)
    assert "Error: Carl: no usable face" in result.stderr


@pytest.mark.usefixtures("pair_pixels")
def test_rejection_masks_without_box_and_with_misspelled_name(gallery_directory):
    options = "--keep", gallery_directory, "--embedder", "faceid-small"
    assert run_with_rows([["a.png", "", "", "", "", "Ann", "no"]], *options)[0] == [False, True]
    assert run_with_rows([["a.png", "", "", "", "", "Bob", "no"]], *options)[0] == [True, False]
    assert run_with_rows([["a.png", *LEFT_BOX, "Anne", "no"]], *options)[0] == [False, True]


def test_ignored_stranger_who_is_too_small_to_identify_stays_masked(monkeypatch):
    box = [108, 75, 132, 105]
    save_image(Image.fromarray(TEXTURE), "a.png")
    monkeypatch.setattr(
        MaskDetectionStage, "_run_detector", lambda _, detector, *__: [Faces.of(box, prob=[detector.threshold + 0.01])]
    )
    assert "1 faces hidden" in run_with_rows([["a.png", *box, "", "ignore"]])[1]


def test_drawn_box_masks_duplicate_and_withholds_other_file_of_capture():
    image = Image.fromarray(TEXTURE)
    for name in "a.png", "a (1).png":
        save_image(image, f"album/{name}")
    raw_samples.write_dng("album/a.dng", image)
    arguments = "blur-faces", "album", "-o", "public", "--labels", "labels.csv"
    write_rows("labels.csv", COLUMNS, [])
    assert "3 photos" in run_command(*arguments).stderr
    write_rows("labels.csv", COLUMNS, [["album/a.png", *LEFT_BOX, "Carl"]])
    assert "a.dng: not copied" in run_command(*arguments).stderr and not Path("public/a.dng.jpg").exists()
    assert get_visibility(read_pixels("public/a (1).png"), TEXTURE) == [False, True]
    write_rows("labels.csv", COLUMNS, [[f"album/{name}", *LEFT_BOX, "Carl"] for name in ("a.png", "a.dng")])
    assert "3 photos" in run_command(*arguments).stderr


def test_converted_copy_does_not_take_name_of_another_input():
    save_image(Image.fromarray(BACKGROUND), "album/a.dng.jpg")
    raw_samples.write_dng("album/a.dng", Image.fromarray(TEXTURE))
    for _ in range(2):
        assert "0 had errors" in run_command("blur-faces", "album", "-o", "public").stderr
    assert list_files("public")[2:] == ["a.dng.jpg", "a.dng.jpg.jpg"]
    assert np.ptp(read_pixels("public/a.dng.jpg")) < 3


def test_copy_of_deleted_original_stays_if_it_is_still_an_input():
    for index, name in enumerate(["a.png", "b.png"]):
        save_image(Image.fromarray(BACKGROUND + index), name)
    run_command("blur-faces", "a.png", "b.png", "-o", "public")
    os.unlink("a.png")
    assert "earlier run" in run_command("blur-faces", "a.png", "b.png", "-o", "public").stderr
    assert Path("public/a.png").exists()


def test_originals_inside_output_directory_are_reported():
    save_image(Image.fromarray(BACKGROUND), "party/originals/a.png")
    stderr = run_command("blur-faces", "party/originals", "-o", "party").stderr
    assert "1 photos or videos" in stderr and "originals/a.png" in stderr


def test_new_output_directory_inside_input_is_not_read_despite_system_files():
    save_image(Image.fromarray(BACKGROUND), "party/a.png")
    Path("party/public").mkdir()
    Path("party/public/.DS_Store").touch()
    for _ in range(2):
        assert "1 photos and 0 videos" in run_command("blur-faces", "party", "-o", "party/public").stderr


def test_killed_run_leaves_only_complete_copies_in_output_directory():
    save_image(Image.fromarray(BACKGROUND), "a.png")
    write_clip("b.mp4", [BACKGROUND] * 2)
    assert subprocess.run([sys.executable, "-c", KILLED_RUN], check=False).returncode == -signal.SIGKILL
    assert list_files("public") == [".facecli-made", ".facecli-output", "a.png"]
    assert Path(".public.resume").exists() and list(Path().glob(".public.*.draft"))
    run_command("blur-faces", "a.png", "b.mp4", "-o", "public")
    assert Path("public/b.mp4").exists() and sorted(os.listdir()) == ["a.png", "b.mp4", "public"]
