"""Files that the user edited, created or moved are preserved, and results equal those of a fresh run."""

import csv
import os
import random
import shutil
from pathlib import Path

import pytest
from PIL import Image

from facecli.io import atomic, output_directory
from tests.helpers import (
    BOX_COLUMNS,
    list_images_by_identity,
    load_stored_embeddings,
    read_rows,
    run_and_parse_csv,
    run_command,
    run_expecting_error,
    save_image,
    write_rows,
)

COMMANDS_BY_OUTPUT = {
    "faces.csv": ["window-detect", "album"],
    "counts.csv": ["window-detect", "album", "--count"],
    "vectors.csv": ["embed", "album"],
    "names.csv": ["classify-faces", "album", "--gallery", "people"],
    "clusters.csv": ["cluster-faces", "album"],
}


@pytest.fixture
def album(identity_directory):
    """Create two images each of Ann and Bob in album/, and one more of each in people/."""
    for name, image_paths in zip(("Ann", "Bob"), list_images_by_identity(identity_directory, 6).values(), strict=False):
        save_image(Image.open(image_paths[0]), f"people/{name}/1.png")
        for number in 1, 2:
            save_image(Image.open(image_paths[number]), f"album/{name.lower()}{number}.png")
    return Path("album")


def edit_table(path, rng, text):
    """Apply a random spreadsheet edit with `text` to the CSV at `path`, and return the file's new content."""
    with open(path, newline="", encoding="utf-8") as file:
        header, *lines = csv.reader(file)
    line = rng.choice(lines)
    match rng.choice(["cell", "column", "row"] if len(lines) > 1 else ["cell"]):
        case "cell":
            line[rng.randrange(1, len(line))] = text
        case "column":
            header.append(text)
        case "row":
            lines.remove(line)
    return Path(write_rows(path, header, lines)).read_bytes()


def list_visible_files(directory):
    return sorted(
        str(path.relative_to(directory))
        for path in Path(directory).rglob("[!.]*")
        if path.is_symlink() or path.is_file()
    )


@pytest.mark.parametrize("output", COMMANDS_BY_OUTPUT)
def test_edited_table_is_backed_up_and_not_reused(album, output):
    for _ in range(2):
        assert "Warning" not in run_command(*COMMANDS_BY_OUTPUT[output], "-o", output).stderr
    expected_content = Path(output).read_bytes()
    edits = set()
    for seed in range(6):
        edits.add(edit_table(output, random.Random(seed), "12"))
        stderr = run_command(*COMMANDS_BY_OUTPUT[output], "-o", output).stderr
        assert f"kept as {Path(output).stem}.edited-" in stderr and "--labels" in stderr
        assert Path(output).read_bytes() == expected_content
    edits.add(expected_content.decode().encode("utf-16"))
    Path(output).write_bytes(expected_content.decode().encode("utf-16"))
    run_command(*COMMANDS_BY_OUTPUT[output], "-o", output)
    assert {path.read_bytes() for path in Path().glob("*.edited-*")} == edits


class SimulatedKill(BaseException):
    pass


@pytest.mark.parametrize("seed", range(4))
def test_random_operation_sequence_preserves_user_edits(album, identity_directory, monkeypatch, seed):
    rng = random.Random(seed)
    edited_contents = []
    spare_images = sorted(identity_directory.glob("s3*/*"))
    outputs = rng.sample(sorted(COMMANDS_BY_OUTPUT), 2)

    def make_failing_replace(step, replace=os.replace):
        steps = iter(range(step))
        return lambda *paths: (
            replace(*paths) if next(steps, None) is not None else (_ for _ in ()).throw(SimulatedKill())
        )

    for step in range(25):
        output = rng.choice(outputs)
        image_path = rng.choice(sorted(album.rglob("*.p??")))
        match rng.choice(["run", "run", "edit", "edit", "move", "delete", "replace", "kill"]):
            case "run":
                run_command(*COMMANDS_BY_OUTPUT[output], "-o", output, "--workers", 1)
                assert Path(output).read_text() == run_command(*COMMANDS_BY_OUTPUT[output], "--workers", 1).stdout
            case "edit" if Path(output).exists() and Path(output).read_bytes() not in edited_contents:
                edited_contents.append(edit_table(output, rng, f"typed{step}"))
            case "move":
                os.renames(image_path, album / rng.choice(["", "2020", "2021"]) / f"moved{step}{image_path.suffix}")
            case "delete":
                shutil.copy(spare_images.pop(), album / f"new{step}.pgm")
                image_path.unlink()
            case "replace":
                shutil.copyfile(spare_images.pop(), image_path)
            case "kill":
                with monkeypatch.context() as patch, pytest.raises(SimulatedKill):
                    patch.setattr(atomic.os, "replace", make_failing_replace(rng.randrange(3)))
                    run_command(*COMMANDS_BY_OUTPUT[output], "-o", output, "--workers", 1)
        assert set(edited_contents) <= {path.read_bytes() for path in Path().glob("*.csv")}
    assert {path.read_bytes() for path in Path().glob("*.edited-*")} <= set(edited_contents)


def test_labels_match_faces_by_box_not_index(collins_image, hopper_image):
    canvas = Image.new("RGB", (1100, 600))
    canvas.paste(collins_image, (0, 0))
    canvas.paste(hopper_image, (450, 0))
    boxes = [["two.jpg", 170, 60, 275, 185, "Back"], ["two.jpg", 610, 100, 820, 340, "Main"]]
    save_image(canvas, "two.jpg")
    write_rows("boxes.csv", ["path", *BOX_COLUMNS, "label"], boxes)
    assert [row["label"] for row in run_and_parse_csv("window-detect", "boxes.csv")] == ["Main", "Back"]
    assert [row["label"] for row in run_and_parse_csv("embed", ".", "boxes.csv")] == ["Main", "Back"]


def test_last_label_takes_precedence_and_conflict_is_reported(album):
    write_rows("labels.csv", ["path", "label"], [["people/Ann/1.png", "Anna"]])
    assert "both Ann and Anna" in run_command("embed", "people", "labels.csv", "-o", "both.h5").stderr
    assert load_stored_embeddings("both.h5").faces.label.tolist() == ["Anna", "Bob"]
    run_command("embed", "people", "--augment-to", 3, "-o", "known.h5")
    run_command("embed", "labels.csv", "-o", "fixes.h5")
    result = run_command("classify-faces", "album", "--gallery", "known.h5", "--gallery", "fixes.h5")
    assert "both Ann and Anna" in result.stderr and result.stdout.count(",Anna,") == 2 and "Ann|" not in result.stdout
    gallery_options = ["--gallery", "fixes.h5", "--gallery", "labels.csv", "--gallery", "known.h5"]
    assert run_command("classify-faces", "album", *gallery_options).stdout.count(",Ann,") == 2


def test_labels_follow_content_of_moved_and_swapped_images(album):
    run_command("classify-faces", "album", "--gallery", "people", "-o", "labels.csv")
    os.rename("album/ann1.png", "spare")
    os.rename("album/bob1.png", "album/ann1.png")
    os.renames("spare", "album/2020/x.png")
    expected = {"album/2020/x.png": "Ann", "album/ann1.png": "Bob", "album/ann2.png": "Ann", "album/bob2.png": "Bob"}
    assert {row["path"]: row["label"] for row in run_and_parse_csv("embed", "album", "labels.csv")} == expected
    identified_rows = run_and_parse_csv(
        "classify-faces", "album", "--labels", "labels.csv", "--detector", "mtcnn", "--embedder", "dlib"
    )
    assert {row["path"]: row["label"] for row in identified_rows if row["score"] == "1.0"} == expected


def test_temporarily_missing_images_are_not_embedded_again(album):
    shutil.copytree("people/Ann", "album/drive/Ann")
    run_command("embed", "album", "-o", "e.h5")
    expected_content = Path("e.h5").read_bytes()
    os.rename("album/drive", "away")
    for _ in range(2):
        assert "1 photos of an earlier run are gone" in run_command("embed", "album", "-o", "e.h5").stderr
    os.rename("away", "album/drive")
    assert (
        "5 reused" in run_command("embed", "album", "-o", "e.h5").stderr
        and Path("e.h5").read_bytes() == expected_content
    )
    os.unlink("album/ann1.png")  # a deleted image's embedding must not stay in any cache
    run_command("embed", "album", "-o", "e.h5")
    assert not list(Path().glob(".e.h5*"))


def test_replaced_image_is_not_cropped_with_stale_box(album, hopper_image):
    run_command("embed", "album", "-o", "e.h5")
    run_command("cluster-faces", "e.h5", "-o", "clusters.csv")
    save_image(hopper_image, "album/ann1.png")
    for arguments in (
        ["cluster-faces", "e.h5", "--folders", "clusters"],
        ["review-faces", "clusters.csv", "-o", "page.html"],
    ):
        assert "ann1.png: it has changed" in run_command(*arguments).stderr
    assert len(list(Path("clusters").rglob("*.jpg"))) == Path("page.html").read_text().count("<img") == 3
    run_command("classify-faces", "e.h5", "--gallery", "people", "--folders", "sorted")
    assert list_visible_files("sorted") == ["Ann/ann2.png", "Bob/bob1.png", "Bob/bob2.png"]


def test_user_symlink_identical_to_output_is_not_removed(album):
    run_command("classify-faces", "album/ann1.png", "--gallery", "people", "--folders", "sorted")
    os.symlink(os.path.realpath("album/ann2.png"), "sorted/Ann/ann2.png")
    for image_paths in ["album/ann1.png", "album/ann2.png"], ["album/bob1.png"]:
        run_command("classify-faces", *image_paths, "--gallery", "people", "--folders", "sorted")
    assert list_visible_files("sorted") == ["Ann/ann2.png", "Bob/bob1.png"]


def test_user_images_in_output_directory_are_not_overwritten(album, hopper_image):
    Path("drawn").mkdir()
    run_command("window-detect", "album/ann1.png", "--draw", "drawn")
    user_contents = [Path(save_image(hopper_image, f"drawn/{name}.png")).read_bytes() for name in ("ann1", "bob1")]
    assert "2 files were not written" in run_command("window-detect", "album", "--draw", "drawn").stderr
    assert [Path(f"drawn/{name}.png").read_bytes() for name in ("ann1", "bob1")] == user_contents and len(
        list_visible_files("drawn")
    ) == 4


def test_outputs_of_deleted_image_are_removed(album):
    output_options = ["--draw", "drawn", "--crops", "crops"]
    run_command("window-detect", "album", *output_options)
    os.unlink("album/ann1.png")
    run_command("window-detect", "album/ann2.png", *output_options)
    assert list_visible_files("drawn") == ["ann2.png", "bob1.png", "bob2.png"] and len(list_visible_files("crops")) == 3


def test_only_unmodified_symlinks_inside_output_directory_are_replaced(album):
    classify_command = "classify-faces", "album", "--gallery", "people", "--folders", "sorted"
    run_command(*classify_command)
    os.rename("sorted/Ann", "sorted/Anna")
    os.rename("sorted/Bob", "elsewhere")
    os.symlink("../elsewhere", "sorted/Bob")
    os.symlink("../../people/Ann/1.png", "sorted/Anna/mine.png")
    os.unlink("album/bob1.png")
    run_command(*classify_command)
    os.unlink("album/ann2.png")
    run_command(*classify_command)
    assert list_visible_files("sorted") == ["Ann/ann1.png", "Anna/ann1.png", "Anna/ann2.png", "Anna/mine.png", "Bob"]
    assert list_visible_files("elsewhere") == ["bob1.png", "bob2.png"]


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_interrupted_cluster_directories_can_be_regenerated(album, monkeypatch, error):
    def write_first_file_only(path, content, **_):
        if list_visible_files("clusters"):
            raise error
        path.write_bytes(content)

    with monkeypatch.context() as patch:
        patch.setattr(output_directory, "write_bytes_atomically", write_first_file_only)
        run_command("cluster-faces", "album", "--folders", "clusters", status=1)
    run_command("cluster-faces", "album", "--folders", "clusters")
    assert len(read_rows("clusters/crops.csv")) == len(list_visible_files("clusters")) - 1 == 4
    os.rename("clusters/group-0000", "clusters/Ann")
    assert "your own sorting" in run_expecting_error("cluster-faces", "album", "--folders", "clusters")
