"""`--hide`, the user's rows, the output directory and the review page of `blur-faces`."""

import errno
import hashlib
import json
import os
from pathlib import Path

import lxml.html
import numpy as np
import pytest
from PIL import Image

from facecli.anonymization import anonymizer
from facecli.anonymization.detection import MaskDetectionStage
from facecli.core.errors import UnreadableMediaError
from facecli.core.records import Faces
from facecli.io.images import compute_media_digest
from recipes.clips import compose_frame, write_clip
from tests.anonymization.visibility import (
    BACKGROUND,
    LEFT_CENTER,
    RIGHT_CENTER,
    get_visibility,
    read_frames,
    read_pixels,
)
from tests.helpers import run_command, save_image, write_rows

BOX_COLUMNS = ["path", "min_x", "min_y", "max_x", "max_y"]
COLUMNS = [*BOX_COLUMNS, "label", "verdict", "digest"]
LEFT_BOX = [85, 50, 155, 140]
RIGHT_BOX = [325, 50, 395, 140]
TEXTURE = np.random.default_rng(0).integers(60, 160, (45, 120, 3), np.uint8).repeat(4, 0).repeat(4, 1)


def run_with_rows(rows, *options, status=0):
    """Copy `a.png` with the labels `rows`. Return the visibility of its left and right sides, and the messages."""
    write_rows("labels.csv", COLUMNS, rows)
    result = run_command("blur-faces", "a.png", "-o", "public", "--labels", "labels.csv", *options, status=status)
    return get_visibility(read_pixels("public/a.png"), read_pixels("a.png")), result.stderr


def list_files(directory):
    return sorted(str(path.relative_to(directory)) for path in Path(directory).rglob("*") if path.is_file())


@pytest.mark.usefixtures("pair_pixels")
def test_hide_masks_only_selected_identities(gallery_directory):
    selfie = gallery_directory / "Ann/1.jpg"
    is_visible, stderr = run_with_rows([], "--hide", selfie)
    assert is_visible == [False, True] and "1 faces hidden" in stderr and "1 kept" in stderr
    assert run_with_rows([], "--hide", selfie, "--hide", gallery_directory / "Bob/1.jpg")[0] == [False, False]
    assert run_with_rows([["a.png", *RIGHT_BOX, "Bob"]], "--hide", selfie, "--person", "Bob")[0] == [True, False]
    assert run_with_rows([["a.png", *RIGHT_BOX, "", "ignore"]], "--hide", selfie)[0] == [False, True]
    rows = [["a.png", *LEFT_BOX, "Carl"], ["a.png", *LEFT_BOX, selfie.stem, "no"], ["a.png", *RIGHT_BOX]]
    assert run_with_rows(rows, "--hide", selfie)[0] == [True, False]
    assert (
        "with --hide"
        in run_command("blur-faces", "a.png", "-o", "x", "--hide", selfie, "--keep", selfie, status=2).stderr
    )


def test_hide_masks_and_counts_face_that_cannot_be_ruled_out(probe_images, gallery_directory):
    blurred_face = probe_images["Bob"].resize((12, 15)).resize((60, 75))
    save_image(Image.fromarray(compose_frame(BACKGROUND, (blurred_face, LEFT_CENTER))), "a.png")
    stderr = run_command("blur-faces", "a.png", "-o", "public", "--hide", gallery_directory / "Ann/1.jpg").stderr
    assert "0 faces hidden, 1 more that could not be ruled out, 0 kept" in stderr


@pytest.mark.usefixtures("pair_pixels")
@pytest.mark.parametrize("name", ["people/Carl/1.png", "people/Carl.png"])
def test_hide_fails_if_person_has_no_face(probe_images, name):
    save_image(probe_images["Ann"], "people/Ann/1.png")
    save_image(Image.fromarray(BACKGROUND), name)
    assert "cannot be hidden" in run_command("blur-faces", "a.png", "-o", "public", "--hide", "people", status=1).stderr
    assert not list(Path("public").glob("[!.]*"))


@pytest.mark.usefixtures("pair_pixels")
def test_row_with_another_digest_never_keeps_or_enrolls(probe_images):
    digest = compute_media_digest(str(save_image(probe_images["Ann"], "ann.png")))
    rows = [["ann.png", "", "", "", "", "Ann", "", digest]]
    assert run_with_rows(rows, "--person", "Ann")[0] == [True, False]
    save_image(probe_images["Bob"], "ann.png")
    is_visible, stderr = run_with_rows(rows, "--person", "Ann")
    assert is_visible == [False, False] and "has changed" in stderr
    assert "no face to enroll" in run_command("blur-faces", "a.png", "-o", "x", "--keep", "labels.csv", status=1).stderr
    rows = [["a.png", *RIGHT_BOX, "Ann", "", digest], ["a.png", *LEFT_BOX, "not a face", "ignore", digest]]
    assert run_with_rows(rows, "--person", "Ann")[0] == [False, False]
    rows = [["a.png", *box, "Carl", "", digest] for box in (LEFT_BOX, RIGHT_BOX)]
    assert run_with_rows(rows, "--hide", "ann.png")[0] == [True, False]


@pytest.mark.parametrize(("columns", "cells"), [([], []), (["label"], [""]), (["label", "verdict"], ["x", "no"])])
def test_box_is_masked_from_input_table_and_from_labels(columns, cells):
    save_image(Image.fromarray(TEXTURE), "a.png")
    write_rows("boxes.csv", [*BOX_COLUMNS, *columns], [["a.png", *LEFT_BOX, *cells]])
    for index, arguments in enumerate([["boxes.csv"], ["a.png", "--labels", "boxes.csv"]]):
        run_command("blur-faces", *arguments, "-o", index, "--style", "solid")
        copy = read_pixels(f"{index}/a.png")
        assert not copy[50:141, 85:156].any() and get_visibility(copy, TEXTURE) == [False, True]


@pytest.mark.usefixtures("pair_pixels")
def test_unlabeled_box_masks_kept_face_unless_later_row_confirms_it():
    confirmation = ["a.png", *LEFT_BOX, "Ann"]
    assert run_with_rows([confirmation, ["a.png", *LEFT_BOX]], "--person", "Ann")[0] == [False, False]
    assert run_with_rows([["a.png", *LEFT_BOX], confirmation], "--person", "Ann")[0] == [True, False]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (["A (1).png", *LEFT_BOX], "line 2: A (1).png matches no original"),
        (["public/a.png", *LEFT_BOX, "x"], "matches no original"),
        (["a.png", 0.1, 0.1, 0.4, 0.4], "not pixels"),
        (["a.png", 900, 900, 990, 990], "outside"),
        (["a.png", "", "", "", "", "x"], "give its box"),
    ],
)
def test_run_fails_if_row_cannot_be_masked(row, message):
    for name in "a.png", "b.png":
        save_image(Image.fromarray(BACKGROUND), name)
    arguments = "blur-faces", "a.png", "b.png", "-o", "public"
    run_command(*arguments)
    write_rows("labels.csv", COLUMNS, [row])
    assert message in run_command(*arguments, "--labels", "labels.csv", status=1).stderr
    assert Path("public/a.png").exists() == ("original" in message)  # a wrong path fails before any change


def test_input_table_with_unmatched_path_fails():
    save_image(Image.fromarray(BACKGROUND), "a.png")
    write_rows("boxes.csv", BOX_COLUMNS, [["a.png", *LEFT_BOX], ["missing.png", *LEFT_BOX]])
    assert "line 3: missing.png" in run_command("blur-faces", "boxes.csv", "-o", "public", status=1).stderr


def test_ignore_row_removes_false_mask_but_not_that_of_stranger(probe_images, monkeypatch):
    save_image(Image.fromarray(compose_frame(TEXTURE, (probe_images["Bob"], RIGHT_CENTER))), "a.png")
    run_detector = MaskDetectionStage._run_detector

    def add_false_detection(stage, detector, *arguments):
        (faces,) = run_detector(stage, detector, *arguments)
        return [Faces.concat([faces, Faces.of(LEFT_BOX, prob=[detector.threshold + 0.01])])]

    monkeypatch.setattr(MaskDetectionStage, "_run_detector", add_false_detection)
    assert run_with_rows([])[0] == [False, False]
    is_visible, stderr = run_with_rows([["a.png", *box, "", "ignore"] for box in (LEFT_BOX, RIGHT_BOX)])
    assert is_visible == [True, False] and "line 3: it is a face" in stderr
    assert run_with_rows([["a.png", *RIGHT_BOX, "Not a face", "ignore"]])[0] == [False, True]


def test_row_with_box_and_time_masks_video_without_track():
    write_clip("a.mp4", [np.full_like(BACKGROUND, 200)] * 30, np.arange(30) / 10)
    rows = [["a.mp4", *LEFT_BOX, "", "", 0.5], ["a.mp4", *RIGHT_BOX, 1.5, 2, ""], ["a.mp4", 230, 80, 250, 100]]
    write_rows("labels.csv", [*BOX_COLUMNS, "start", "end", "time"], rows)
    arguments = "blur-faces", "a.mp4", "-o", "public", "--labels", "labels.csv", "--style", "solid"
    run_command(*arguments)
    is_masked = np.array([frame[90, [120, 360, 240], 0] < 20 for _, frame in read_frames("public/a.mp4")])
    assert [list(np.flatnonzero(column)) for column in is_masked.T] == [
        list(range(*bounds)) for bounds in ((3, 8), (13, 23), (30,))
    ]
    write_rows("labels.csv", [*BOX_COLUMNS, "time"], [["a.mp4", *LEFT_BOX, 99]])
    assert "outside the video" in run_command(*arguments, status=1).stderr and not Path("public/a.mp4").exists()


def test_row_masks_its_whole_interval_although_its_track_is_shorter(probe_images):
    background = np.full_like(BACKGROUND, 200)
    frames = [compose_frame(background, (probe_images["Ann"], LEFT_CENTER)), *[background] * 5]
    write_clip("a.mp4", frames, np.arange(6) / 2)
    write_rows("boxes.csv", [*BOX_COLUMNS, "start", "end", "time"], [["a.mp4", *LEFT_BOX, 0, 2.5, 0]])
    run_command("blur-faces", "boxes.csv", "-o", "public", "--style", "solid")
    assert all(frame[90, 120, 0] < 20 for _, frame in read_frames("public/a.mp4"))


def test_hide_masks_track_in_video(pair_pixels, gallery_directory):
    write_clip("a.mp4", [pair_pixels] * 3)
    run_command("blur-faces", "a.mp4", "-o", "public", "--hide", gallery_directory / "Ann/1.jpg", "--review", "a.html")
    for _, copy in read_frames("public/a.mp4"):
        assert get_visibility(copy, pair_pixels) == [False, True]
    assert len(lxml.html.parse("a.html").xpath("//img")) == 3


def test_stale_copy_is_removed_after_rename_and_otherwise_named():
    for index, name in enumerate(["renamed", "deleted", "unchanged"]):
        save_image(Image.fromarray(BACKGROUND + index), f"secret-album/{name}.png")
    run_command("blur-faces", "secret-album", "-o", "public", "-j", 1)
    Path("secret-album/renamed.png").rename("secret-album/new.png")
    Path("secret-album/deleted.png").unlink()
    stderr = run_command("blur-faces", "secret-album", "-o", "public").stderr
    assert "1 copies from an earlier run" in stderr and ": deleted.png" in stderr
    assert list_files("public") == [".facecli-made", ".facecli-output", "deleted.png", "new.png", "unchanged.png"]
    assert not any(word in Path("public/.facecli-made").read_text() for word in ("secret", "png"))
    Path("secret-album").rename("moved-album")
    assert "2 photos and 0 videos copied" in run_command("blur-faces", "moved-album", "-o", "public").stderr


def test_directory_of_first_release_loses_its_private_files():
    save_image(Image.fromarray(BACKGROUND), "secret-album/a.png")
    old_copy = Path(save_image(Image.fromarray(TEXTURE), "public/a.png")).read_bytes()
    entry = ["a.png", hashlib.sha256(old_copy).hexdigest(), "../secret-album/a.png"]
    Path("public/.facecli-made").write_text(f"\n{json.dumps(entry)}")
    Path("public/.facecli-output").write_text("copies with hidden faces")
    for name in ".blur-faces.resume", ".clip.0123abcd.draft.mp4":
        Path("public", name).write_text("private")
    run_command("blur-faces", "secret-album", "-o", "public")
    assert list_files("public") == [".facecli-made", ".facecli-output", "a.png"]
    assert np.array_equal(read_pixels("public/a.png"), BACKGROUND)
    assert "secret" not in Path("public/.facecli-made").read_text()


def test_directory_has_only_complete_copies_during_run(monkeypatch):
    """What it holds at any moment is what a killed run would leave."""
    save_image(Image.fromarray(BACKGROUND), "a.png")
    write_clip("b.mp4", [BACKGROUND] * 2)
    listings = []
    replace = os.replace

    def list_and_replace(source, target):
        if Path(target).suffix in (".png", ".mp4"):
            listings.append(list_files("public"))
        replace(source, target)

    monkeypatch.setattr(os, "replace", list_and_replace)
    run_command("blur-faces", "a.png", "b.mp4", "-o", "public")
    assert listings == [[".facecli-made", ".facecli-output"], [".facecli-made", ".facecli-output", "a.png"]]
    assert sorted(os.listdir()) == ["a.png", "b.mp4", "public"]


def test_output_directory_may_be_mount_point_in_read_only_directory(monkeypatch):
    save_image(Image.fromarray(BACKGROUND), "a.png")
    Path("public").mkdir()
    replace = os.replace

    def replace_within_directory(source, target):
        if Path(source).resolve().parent != Path(target).resolve().parent:
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace_within_directory)
    monkeypatch.setattr(os, "access", lambda path, _mode: Path(path) != Path.cwd())
    for _ in range(2):
        assert "0 had errors" in run_command("blur-faces", "a.png", "-o", "public").stderr
    assert list_files("public") == [".facecli-made", ".facecli-output", "a.png"]


def test_review_page_has_rows_that_reverse_its_decisions(pair_pixels, probe_images):
    save_image(probe_images["Ann"], "people/<b>Ann/1.png")
    arguments = "blur-faces", "a.png", "-o", "public", "--keep", "people"
    run_command(*arguments, "--review", "check.html")
    page = lxml.html.parse("check.html")
    assert page.xpath("//h2/bdi/text()") == ["Visible as <b>Ann", "Least certain masks"]
    assert page.xpath("//figure/a/@href") == ["public/a.png"] and len(page.xpath("//img")) == 3
    Path("labels.csv").write_text("\n".join(page.xpath("//code/text()")))
    run_command(*arguments, "--labels", "labels.csv", "--review", "check.html")
    assert get_visibility(read_pixels("public/a.png"), pair_pixels) == [False, True]
    assert "must be outside" in run_command(*arguments, "--review", "public/check.html", status=2).stderr


def test_video_write_failure_does_not_affect_other_files(monkeypatch):
    clips = [write_clip(name, [BACKGROUND] * 2) for name in ("a.mp4", "b.mp4")]
    write_video_copy = anonymizer.write_video_copy

    def fail_for_first_clip(source, *arguments, **options):
        write_video_copy(source, *arguments, **options)
        if source == "a.mp4":
            raise UnreadableMediaError("its copy cannot be written")

    monkeypatch.setattr(anonymizer, "write_video_copy", fail_for_first_clip)
    assert "1 had errors" in run_command("blur-faces", *clips, "-o", "public", "-j", 1).stderr
    assert list_files("public") == [".facecli-made", ".facecli-output", "b.mp4"]
    assert sorted(os.listdir()) == [*clips, "public"]
    run_command("blur-faces", *clips, "-o", "public", "--strict", "-j", 1, status=1)
