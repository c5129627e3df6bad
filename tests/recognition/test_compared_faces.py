"""The result of a verification says how many faces each photo has, and which one was compared."""

import pytest

import facecli
from tests.helpers import (
    BOX_COLUMNS,
    compose_group_image,
    list_images_by_identity,
    read_rows,
    run_command,
    save_image,
    write_rows,
)


def test_result_has_the_face_count_and_the_compared_box(identity_directory, faceless_image):
    bystander, subject, *_ = list_images_by_identity(identity_directory, 2).values()
    save_image(compose_group_image([bystander[0], subject[0]], [1, 1.6]), "two.png")
    save_image(faceless_image, "none.png")
    pairs = [["two.png", subject[1]], ["none.png", "missing.png"]]
    result = run_command("verify-pairs", write_rows("pairs.csv", ["path1", "path2"], pairs), "-o", "scores.csv")
    assert "several faces in two.png" in result.stderr
    rows = read_rows("scores.csv")
    assert [(row["faces1"], row["faces2"]) for row in rows] == [("2", "1"), ("0", "")]
    box = [float(rows[0][f"{column}1"]) for column in BOX_COLUMNS]
    assert box[0] > 230 and rows[0]["match"] == "1"  # the right half of the image
    assert rows[1]["min_x1"] == ""

    verdict = facecli.verify("two.png", "none.png")
    assert verdict.face_counts == (2, 0)
    assert verdict.boxes == (pytest.approx(box, abs=0.01), None)
