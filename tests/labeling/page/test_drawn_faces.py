"""The other commands honor a box that was drawn on the labeling page."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.helpers import load_stored_embeddings, parse_box, read_rows, run_and_parse_csv, run_command, save_image
from tests.labeling.page.page_server import LABELS_PATH

DRAWN_BOX = [90, 30, 140, 90]


@pytest.mark.parametrize("has_confirmed_detection", [False, True])
def test_classify_faces_and_find_faces_name_drawn_faces(server, has_confirmed_detection):
    if has_confirmed_detection:
        server.apply("name", faces=[0], name="Ann")
    server.apply("draw", photo=-1, box=DRAWN_BOX, name="Ann")
    server.apply("draw", photo=5, box=DRAWN_BOX, name="Cy")
    result = run_command(
        "classify-faces", "album.h5", "--labels", LABELS_PATH, "-o", "names.csv", "--folders", "sorted"
    )
    assert "found no face" not in result.stderr
    rows = read_rows("names.csv")
    assert [(row["path"], row["face"], row["label"], row["score"]) for row in rows[13:]] == [
        ("album/empty.png", "0", "Ann", "1.0"),
        ("album/b0.png", "1", "Cy", "1.0"),
    ]
    assert parse_box(rows[-1]).tolist() == DRAWN_BOX
    assert [row["label"] for row in rows[:13]].count("Ann") == (5 if has_confirmed_detection else 0)
    assert [path.name for path in Path("sorted/Cy").iterdir()] == ["b0.png"]
    matches = run_and_parse_csv("find-faces", "album.h5", "--labels", LABELS_PATH, "--person", "Cy")
    assert [row["path"] for row in matches] == ["album/b0.png"]


def test_box_in_a_replaced_photo_is_not_a_face(server):
    server.apply("name", faces=[0], name="Ann")
    server.apply("draw", photo=-1, box=DRAWN_BOX, name="Cy")
    LABELS_PATH.write_text(LABELS_PATH.read_text().replace(read_rows(LABELS_PATH)[1]["digest"], "s" + "0" * 16))
    result = run_command("classify-faces", "album.h5", "--labels", LABELS_PATH)
    assert "Cy" not in result.stdout and "1 labels found no face" in result.stderr


def test_export_labels_and_blur_faces_honor_a_drawn_box(start_page_server, hopper_image):
    pixels = np.array(hopper_image.resize((256, 300)).crop((0, 0, 456, 300)))
    pixels[:, 256:] = np.random.default_rng(0).integers(0, 256, (300, 200, 1))
    save_image(Image.fromarray(pixels), "photos/party.png")
    run_command("embed", "photos", "-o", "album.h5", "--embedder", "faceid-small", "-j", 1)
    start_page_server(load_stored_embeddings("album.h5")).apply("draw", photo=0, box=[340, 100, 400, 180], name="Cy")
    run_command("export-labels", LABELS_PATH)
    assert ">Cy<" in Path("photos/party.png.xmp").read_text().replace('"Cy"', ">Cy<")
    run_command("blur-faces", "photos", "--labels", LABELS_PATH, "-o", "public", "-j", 1)
    masked = np.array(Image.open("public/party.png").convert("RGB"))
    assert masked[120:160, 355:385].std() < 20 < masked[:20, -20:].std()
