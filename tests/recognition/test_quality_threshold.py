"""A face below the minimum quality is not verified, identified, clustered or enrolled."""

from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFilter

from tests.helpers import (
    BOX_COLUMNS,
    COLLINS_BOX,
    list_images_by_identity,
    load_stored_embeddings,
    run_and_parse_csv,
    run_and_parse_metrics,
    run_command,
    save_image,
    write_rows,
)

DEGRADATIONS = {
    "blurred": lambda image: image.filter(ImageFilter.GaussianBlur(image.width / 25)),
    "dark": lambda image: image.point(lambda value: value // 8),
    "tiny": lambda image: image.reduce(5),
}


def blur_image(image, radius):
    return image.filter(ImageFilter.GaussianBlur(radius))


@pytest.fixture
def embeddings_file(collins_image, hopper_image):
    """Two sharp and two blurred faces of one identity, with given boxes, so that no detection is needed."""
    images = (
        collins_image,
        collins_image.rotate(3),
        blur_image(collins_image, 14),
        blur_image(collins_image.rotate(3), 14),
    )
    lines = [[save_image(image, f"{index}.png"), *COLLINS_BOX, "Eileen"] for index, image in enumerate(images)]
    run_command("embed", write_rows("faces.csv", ["path", *BOX_COLUMNS, "label"], lines), "-o", "faces.h5")
    return "faces.h5"


def test_quality_decreases_with_blur_radius(collins_image):
    lines = [[save_image(blur_image(collins_image, radius), f"{radius}.png"), *COLLINS_BOX] for radius in (0, 3, 6, 12)]
    quality = [
        float(row["quality"])
        for row in run_and_parse_csv("embed", write_rows("faces.csv", ["path", *BOX_COLUMNS], lines))
    ]
    assert quality == sorted(quality, reverse=True) and 1 >= quality[0] > 0.9 and 0 <= quality[-1] < 0.2


def test_low_quality_face_is_not_verified(embeddings_file):
    (pair,) = run_and_parse_csv("verify-pairs", "2.png", "3.png", "--embeddings", embeddings_file)
    assert (pair["match"], pair["score"], pair["status"]) == ("", "", "low quality (path1); low quality (path2)")
    assert float(pair["quality1"]) < 0.2
    assert (
        run_and_parse_csv("verify-pairs", "2.png", "3.png", "--embeddings", embeddings_file, "--min-quality", 0)[0][
            "match"
        ]
        == "1"
    )


def test_low_quality_face_is_not_clustered(embeddings_file):
    results = [
        (row["cluster"], row["status"]) for row in run_and_parse_csv("cluster-faces", embeddings_file, "--min-faces", 1)
    ]
    assert results == [("0", "ok")] * 2 + [("-1", "low quality")] * 2
    assert "-1" not in [
        row["cluster"]
        for row in run_and_parse_csv("cluster-faces", embeddings_file, "--min-faces", 1, "--min-quality", 0)
    ]


def test_low_quality_face_is_not_identified(embeddings_file):
    results = [
        (row["label"], row["top5"], row["status"])
        for row in run_and_parse_csv("classify-faces", embeddings_file, "--gallery", embeddings_file)
    ]
    assert results == [("Eileen", "Eileen", "ok")] * 2 + [("unknown", "", "low quality")] * 2
    metrics = run_and_parse_metrics("classify-faces", embeddings_file, "--gallery", embeddings_file)
    assert (metrics["no_verdict"], metrics["named_right"]) == (2, 0.5)


def test_low_quality_face_is_not_enrolled(embeddings_file):
    header, *lines = Path("faces.csv").read_text().splitlines()
    Path("good.csv").write_text("\n".join([header, *lines[:2]]))
    Path("mixed.csv").write_text("\n".join([header, *lines[:3], lines[3].replace("Eileen", "Smudge")]))
    mixed_result = run_command("classify-faces", embeddings_file, "--gallery", "mixed.csv")
    assert mixed_result.stdout == run_command("classify-faces", embeddings_file, "--gallery", "good.csv").stdout
    assert (
        "2 labeled faces are below the minimum quality" in mixed_result.stderr
        and "Smudge: not enrolled" in mixed_result.stderr
    )


@pytest.mark.parametrize("degradation", DEGRADATIONS)
def test_degraded_impostors_neither_match_nor_cluster(identity_directory, degradation):
    for identity, photos in list_images_by_identity(identity_directory, 2).items():
        save_image(DEGRADATIONS[degradation](Image.open(photos[0])), f"album/{identity}/a.png")
    run_command("embed", "album", "--expect-face", "--min-face", 10, "-o", "album.h5")
    embeddings = load_stored_embeddings("album.h5")
    write_rows("pairs.csv", ["path1", "path2", "same"], [[*pair, 0] for pair in combinations(set(embeddings.path), 2)])
    assert len(embeddings) > 25
    assert run_and_parse_metrics("verify-pairs", "pairs.csv", "--embeddings", "album.h5")["far"] <= 0.01
    assert run_and_parse_metrics("cluster-faces", "album.h5")["clusters"] == 0


def test_external_embeddings_pass_the_quality_threshold_unless_zero():
    embeddings = np.array([[1.0, 0], [1, 0.8], [0, 0], [0, 0]])
    np.savez("foreign.npz", embedding=embeddings, path=list("abcd"), embedder="faceid")
    assert [row["cluster"] for row in run_and_parse_csv("cluster-faces", "foreign.npz")] == ["0", "0", "-1", "-1"]
