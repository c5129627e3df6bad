"""rank-faces, and the delivery of copies with --folders --copy."""

import os
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFilter

from facecli.pipeline.ranking import compute_portrait_scores
from recipes import samples
from recipes.clips import write_clip
from tests.cli.test_makefile import run_make
from tests.helpers import read_rows, run_and_parse_csv, run_command, run_expecting_error, write_rows

DELIVER = ("rank-faces", "names.csv", "-j", 1, "-o", "ranked.csv", "--folders", "delivery", "--copy")
BOX = [78, 66, 170, 178]


@pytest.fixture(scope="module")
def portrait_directory(tmp_path_factory):
    """Versions of one portrait, whose face is at `BOX` in all but the small one."""
    directory = tmp_path_factory.mktemp("portraits")
    image = Image.open(samples.get_portrait_paths()["Eileen Collins"]).convert("RGB").crop((100, 0, 356, 256))
    image.save(directory / "sharp.jpg", quality=95)
    image.filter(ImageFilter.GaussianBlur(1)).save(directory / "soft.jpg", quality=95)
    image.filter(ImageFilter.GaussianBlur(3)).save(directory / "blurred.jpg", quality=95)
    image.reduce(3).save(directory / "small.jpg", quality=95)
    return directory


@pytest.fixture(autouse=True)
def _copy_portraits(portrait_directory, tmp_path):
    shutil.copytree(portrait_directory, tmp_path / "photos")


def write_names(**label_by_stem):
    rows = [[f"photos/{stem}.jpg", label, *BOX] for stem, label in label_by_stem.items()]
    write_rows("names.csv", ["path", "label", "min_x", "min_y", "max_x", "max_y"], rows)


def list_delivered_files(directory="delivery"):
    return sorted(path.relative_to(directory).as_posix() for path in Path(directory).glob("[!.]*/*"))


@pytest.mark.parametrize(
    "defect", [{"pose": [45, 0, 0]}, {"pose": [0, -45, 0]}, {"eye_openness": 0.16}, {"sharpness": 0.2}]
)
def test_large_face_with_a_defect_scores_below_a_small_clean_one(defect):
    clean = {"pose": [8, 8, 8], "eye_openness": 0.27, "sharpness": 0.5, "size": 100}
    flawed = {"pose": [0, 0, 0], "eye_openness": 0.4, "sharpness": 1.0, "size": 1000} | defect
    scores = compute_portrait_scores(**{name: np.array([clean[name], flawed[name]]) for name in clean})
    assert 1 > scores[0] > scores[1] > 0


def test_unlabeled_faces_are_ranked_together(faceless_image):
    faceless_image.reduce(4).save("photos/cup.jpg")
    Path("photos/broken.jpg").write_text("not an image")
    rows = run_and_parse_csv("rank-faces", "photos", "-j", 1)
    assert [row["rank"] for row in rows] == ["1", "2", "3", "4", "", ""]
    assert [Path(row["path"]).stem for row in rows[:2]] == ["sharp", "soft"]
    assert [row["status"].partition(":")[0] for row in rows[4:]] == ["unreadable", "no face"]
    assert "no face has a label" in run_expecting_error("rank-faces", "photos", "--folders", "delivery")


def test_pose_follows_mirroring_and_rotation():
    image = Image.open("photos/sharp.jpg")
    image.transpose(Image.Transpose.FLIP_LEFT_RIGHT).rotate(-20, Image.Resampling.BICUBIC).save("changed.png")
    rows = {row["path"]: row for row in run_and_parse_csv("rank-faces", "photos/sharp.jpg", "changed.png")}
    original, changed = (
        np.array([float(rows[path][name]) for name in ("yaw", "pitch", "roll")])
        for path in ("photos/sharp.jpg", "changed.png")
    )
    assert changed == pytest.approx(original * [-1, 1, -1] + [0, 0, 20], abs=3)


def test_directory_and_embeddings_give_the_same_ranking():
    Path("people").mkdir()
    os.rename("photos", "people/Ann")
    run_command("embed", "people", "-j", 1, "--embedder", "faceid-small", "--augment-to", 5, "-o", "faces.h5")
    rows = run_and_parse_csv("rank-faces", "people", "-j", 1, "--top", 2)
    assert [(row["label"], Path(row["path"]).stem) for row in rows] == [("Ann", "sharp"), ("Ann", "soft")]
    assert run_and_parse_csv("rank-faces", "faces.h5", "-j", 1, "--top", 2) == rows


def test_video_track_is_ranked_with_photos():
    Path("people/Ann").mkdir(parents=True)
    write_clip("people/Ann/clip.mp4", [np.asarray(Image.open("photos/sharp.jpg"))] * 5)
    shutil.copy("photos/blurred.jpg", "people/Ann")
    run_command("rank-faces", "people", "--videos", "--folders", "delivery", "--copy")
    assert list_delivered_files() == ["Ann/001-clip.mp4", "Ann/002-blurred.jpg"]


def test_copies_replace_links_and_sort_by_rank():
    write_names(blurred="Ann", sharp="Ann", soft="unknown")
    os.utime("photos/sharp.jpg", (1e9, 1e9))
    run_command(*DELIVER[:-1])
    assert Path("delivery/Ann/001-sharp.jpg").is_symlink()
    run_command(*DELIVER)
    assert list_delivered_files() == ["Ann/001-sharp.jpg", "Ann/002-blurred.jpg"]
    assert [row["label"] for row in read_rows("ranked.csv")] == ["Ann", "Ann"]
    copy = Path("delivery/Ann/001-sharp.jpg")
    status = copy.lstat()
    assert not copy.is_symlink() and status.st_nlink == 1 and status.st_mtime == 1e9
    assert copy.read_bytes() == Path("photos/sharp.jpg").read_bytes()
    assert "2 reused" in run_command(*DELIVER).stderr
    assert copy.lstat().st_ctime_ns == status.st_ctime_ns


def test_rerun_removes_stale_copies_and_keeps_user_files():
    write_names(sharp="Ann", soft="Ann", blurred="Ann")
    run_command(*DELIVER)
    user_files = [Path("delivery/Ann", name) for name in ("001-sharp.jpg", "003-blurred.jpg", "invoice.txt")]
    for path in user_files:
        path.write_text("user data")
    write_names(sharp="Ann", soft="Bob", blurred="Bob")
    stderr = run_command(*DELIVER).stderr
    assert not Path("delivery/Ann/002-soft.jpg").exists()
    assert sorted(os.listdir("delivery/Bob")) == ["001-soft.jpg", "002-blurred.jpg"]
    assert all(path.read_text() == "user data" and str(path) in stderr for path in user_files)


def test_copy_that_was_deleted_and_restored_is_still_removed_when_stale():
    write_names(sharp="Ann", soft="Bob")
    run_command(*DELIVER)
    os.unlink("delivery/Ann/001-sharp.jpg")
    write_names(sharp="Ann")
    run_command(*DELIVER)
    write_names(sharp="unknown")
    run_command(*DELIVER)
    assert list_delivered_files() == []


def test_failed_run_leaves_no_copy_with_a_wrong_identity(monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    write_names(sharp="Ann", soft="Bob")
    run_command(*DELIVER)
    write_names(sharp="Ann", soft="Eve")
    monkeypatch.setattr(shutil, "copyfile", raise_disk_full)
    assert "No space left" in run_expecting_error(*DELIVER)
    assert list_delivered_files() == ["Ann/001-sharp.jpg"]


def test_replaced_photo_is_not_delivered(hopper_image):
    write_names(sharp="Ann", soft="Ann")
    run_command(*DELIVER)
    os.rename("ranked.csv", "names.csv")  # this table has digests
    hopper_image.save("photos/sharp.jpg")
    assert "sharp.jpg: it has changed" in run_command(*DELIVER).stderr
    assert list_delivered_files() == ["Ann/001-soft.jpg"]


@pytest.mark.parametrize("arguments", [DELIVER, DELIVER[:-1]])
def test_only_remaining_copy_of_a_photo_is_not_lost(arguments):
    write_names(sharp="Ann", soft="Ann", blurred="Ann")
    run_command(*DELIVER)
    expected_contents = {Path(f"photos/{stem}.jpg").read_bytes() for stem in ("sharp", "soft")}
    os.unlink("photos/soft.jpg")
    Image.open("photos/blurred.jpg").save("photos/sharp.jpg")
    os.rename("photos/blurred.jpg", "photos/renamed.jpg")
    write_names(sharp="Ann", renamed="Bob")
    assert "2 copies" in run_command(*arguments).stderr
    assert list_delivered_files() == ["Ann/001-sharp.jpg", "Bob/001-renamed.jpg"]
    assert {path.read_bytes() for path in Path("delivery/.orphans").glob("*/*")} == expected_contents
    assert "Warning" not in run_command(*arguments).stderr


def test_input_inside_the_output_directory_is_refused():
    write_names(sharp="Ann")
    run_command(*DELIVER)
    write_rows("names.csv", ["path", "label"], [["delivery/Ann/001-sharp.jpg", "Bob"]])
    assert "is an input inside" in run_expecting_error(*DELIVER)
    assert list_delivered_files() == ["Ann/001-sharp.jpg"]


@pytest.mark.parametrize("command", ["classify-faces", "cluster-faces"])
def test_other_commands_copy_whole_photos(command):
    write_names(sharp="Ann", soft="Ann")
    run_command("embed", "names.csv", "--embedder", "faceid-small", "-o", "faces.h5")
    arguments = [command, "faces.h5", "--labels", "names.csv", "--copy"]
    assert "--copy cannot apply without --folders" in run_command(*arguments, status=2).stderr
    run_command(*arguments, "--folders", "delivery")
    content = Path("photos/sharp.jpg").read_bytes()
    os.rename("photos", "unmounted")
    assert "cannot be read" in run_expecting_error(*arguments, "--folders", "delivery")
    assert list_delivered_files() == ["Ann/sharp.jpg", "Ann/soft.jpg"]
    assert Path("delivery/Ann/sharp.jpg").read_bytes() == content
    if command == "cluster-faces":  # crops would replace the copies
        assert "choose a new directory" in run_expecting_error(*arguments[:-1], "--folders", "delivery")


def test_make_event_delivers_and_follows_corrected_labels(hopper_image, tmp_path):
    def run_event():
        variables = [f"PHOTOS={tmp_path}/my photos", f"GUESTS={tmp_path}/selfies", f"OUT={tmp_path}", "VENV=/venv"]
        for line in run_make("event", *variables, "--dry-run", "--old-file=/venv/with-core").stdout.splitlines():
            if line.startswith("/venv/bin/"):
                run_command(*shlex.split(line.removeprefix("/venv/bin/")), "-j", 1)
        return list_delivered_files("event/delivery")

    for directory in "my photos", "selfies", "event":
        Path(directory).mkdir()
    os.rename("photos/small.jpg", "selfies/Ann Lee.jpg")
    for name in "sharp.jpg", "soft.jpg":
        os.rename(f"photos/{name}", f"my photos/{name}")
    hopper_image.reduce(2).save("my photos/impostor.jpg")
    assert run_event() == ["Ann Lee/001-sharp.jpg", "Ann Lee/002-soft.jpg"]
    write_rows("my photos/labels.csv", ["path", "label", "verdict"], [["sharp.jpg", "Ann Lee", "no"]])
    assert run_event() == ["Ann Lee/001-soft.jpg"]
