"""The command audit-faces, on photos with planted errors."""

import json
import re
import shutil
from pathlib import Path

import pytest
from PIL import Image, ImageEnhance, ImageOps

from recipes import samples
from tests.helpers import (
    list_images_by_identity,
    load_stored_embeddings,
    read_rows,
    run_and_parse_csv,
    run_and_parse_metrics,
    run_command,
    run_expecting_error,
    save_image,
    write_rows,
)

COPY_NAMES = ("brightened", "cropped", "mirrored", "recompressed", "resized")


@pytest.fixture(scope="module")
def audited(identity_directory, tmp_path_factory):
    """A directory with the data sets `train` and `test`, the embeddings of `train`, and the results of its audit."""
    directory = tmp_path_factory.mktemp("audited")
    ann, bob, cy, di, *_ = list_images_by_identity(identity_directory, 6).values()
    layout = {
        "train/Ann": [*ann[:3], bob[3]],
        "train/Bob": bob[:3],
        "train/Cy": cy[:3],
        "train/Cy Young": cy[3:5],
        "test/first": bob[4:6],
        "test/second": di[:2],
    }
    for name, paths in layout.items():
        for number, path in enumerate(paths):
            save_image(Image.open(path), directory / f"{name}/{number}.png")
    portrait = Image.open(samples.get_portrait_paths()["Grace Hopper"]).convert("RGB")
    copies = {
        "0": portrait,
        "brightened": ImageEnhance.Brightness(portrait).enhance(1.3),
        "cropped": ImageOps.crop(portrait, 30),
        "mirrored": ImageOps.mirror(portrait),
        "recompressed": portrait,
        "resized": ImageOps.scale(portrait, 0.5),
    }
    for name, image in copies.items():
        save_image(image, directory / f"train/Grace/{name}.jpg", quality=30 if name == "recompressed" else 90)
    save_image(Image.new("RGB", (99, 99)), directory / "train/Bob/blank.png")
    (directory / "train/Bob/broken.jpg").write_bytes(b"\xff\xd8\xff")
    run_command("embed", directory / "train", "-o", directory / "train.h5", "-j", 1)
    run_command(
        *("audit-faces", directory / "train", "--against", directory / "test", "-j", 1),
        *("-o", directory / "findings.csv", "--cleaned", directory / "cleaned.csv"),
        *("--metrics", directory / "metrics.json"),
    )
    return directory


def shorten_path(path):
    return "/".join(Path(path).with_suffix("").parts[-2:])


def select_findings(rows, kind, *columns):
    return sorted(
        tuple(shorten_path(row[column]) if column.endswith("path") else row[column] for column in columns)
        for row in rows
        if row["finding"] == kind
    )


def test_each_planted_error_is_one_finding(audited):
    rows = read_rows(audited / "findings.csv")
    assert select_findings(rows, "mislabeled", "path", "label", "other_label") == [("Ann/3", "Ann", "Bob")]
    assert select_findings(rows, "duplicate", "path", "other_path") == [
        (f"Grace/{name}", "Grace/0") for name in COPY_NAMES
    ]
    assert select_findings(rows, "same_identity", "label", "other_label") == [("Cy Young", "Cy")]
    assert select_findings(rows, "overlap", "label", "other_label") == [("Bob", "first")]
    assert [
        (path, status.partition(":")[0]) for path, status in select_findings(rows, "no_face", "path", "status")
    ] == [("Bob/blank", "no face"), ("Bob/broken", "unreadable")]
    assert json.loads((audited / "metrics.json").read_text()) == {
        "mislabeled": 1,
        "duplicate": 5,
        "same_identity": 1,
        "overlap": 1,
        "no_face": 2,
        "low_quality": 0,
        "findings": 10,
        "faces": 18,
        "kept": 9,
    }


def test_cleaned_list_is_an_input_without_findings(audited):
    run_command("embed", audited / "cleaned.csv", "-o", "cleaned.h5", "-j", 1)
    assert sorted(load_stored_embeddings("cleaned.h5").faces.label) == [*["Ann"] * 3, *["Cy"] * 5, "Grace"]
    assert not run_and_parse_csv("audit-faces", "cleaned.h5", "--require", "findings==0")


def test_require_fails_for_a_finding_and_for_an_overlap_that_was_not_measured(audited):
    for condition in "mislabeled==0", "overlap==0":
        assert condition in run_command("audit-faces", audited / "train.h5", "--require", condition, status=3).stderr


def test_low_quality_faces_are_findings_and_are_not_kept(audited):
    metrics = run_and_parse_metrics("audit-faces", audited / "train.h5", "--min-quality", 1, "--cleaned", "cleaned.csv")
    assert (metrics["low_quality"], metrics["kept"]) == (18, 0) and not read_rows("cleaned.csv")


def test_stored_embeddings_without_their_photos_are_audited_with_a_warning(audited):
    for name in "a.jpg", "b.jpg":
        shutil.copy(audited / "train/Grace/0.jpg", name)
    run_command("embed", "a.jpg", "b.jpg", "-o", "faces.h5")
    Path("b.jpg").unlink()
    result = run_command("audit-faces", "faces.h5", "--require", "duplicate==1")
    assert "by their embeddings alone" in result.stderr


def test_similar_photos_of_one_person_are_not_duplicates(embeddings_path):
    """Most ORL photos have another within the embedding distance of an edited copy. Only a few are alike in pixels."""
    metrics = run_and_parse_metrics("audit-faces", embeddings_path, "-j", 1)
    assert metrics["duplicate"] < 0.05 * metrics["faces"]
    assert metrics["mislabeled"] == metrics["same_identity"] == 0


def test_review_page_shows_findings_as_pairs(audited):
    run_command("review-faces", audited / "findings.csv", "-o", "page.html", "-j", 1)
    page = Path("page.html").read_text()
    figures = re.findall(r"<figure.*?</figure>", page, re.DOTALL)
    assert [figure.count("<img") for figure in figures] == [2] * 8
    assert "Ann" in figures[0] and "Bob" in figures[0] and "broken.jpg" in page


def test_review_page_accepts_a_table_without_findings():
    write_rows("findings.csv", ["path", "finding"], [])
    assert "shows 0 faces" in run_command("review-faces", "findings.csv", "-o", "page.html").stderr


def test_unknown_kind_of_finding_is_an_error():
    write_rows("findings.csv", ["path", "finding"], [["a.jpg", "blurry"]])
    assert "'blurry'" in run_expecting_error("review-faces", "findings.csv", "-o", "page.html")
