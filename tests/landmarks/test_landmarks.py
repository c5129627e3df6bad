from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from facecli.core import transforms
from facecli.io.images import LazyImage
from facecli.io.model_file import read_model
from facecli.landmarks.cropping import denormalize_landmarks
from facecli.landmarks.dataset import Sample, open_dataset
from facecli.landmarks.predictor import LandmarkModel
from facecli.landmarks.scheme import load_scheme
from facecli.runtime.model_registry import BUNDLED_DIRECTORY
from facecli.training.data.landmark_dataset import LandmarkDataset, compute_mean_shape
from tests.helpers import (
    BOX_COLUMNS,
    COLLINS_BOX,
    COLLINS_EYES,
    parse_landmarks,
    run_and_parse_csv,
    run_and_parse_metrics,
    run_command,
    run_expecting_error,
    save_image,
    write_rows,
)

DOT_POSITIONS = np.array([[80, 80], [120, 80], [100, 100], [85, 125], [115, 125]])


@pytest.fixture
def dot_annotations():
    """An annotation list with one synthetic face, whose landmarks are white dots."""
    pixels = np.zeros((200, 200), np.uint8)
    for x, y in DOT_POSITIONS:
        pixels[y - 3 : y + 4, x - 3 : x + 4] = 255
    save_image(Image.fromarray(pixels), "dots.png")
    Path("list.txt").write_text(f"dots.png 60 140 55 145 {' '.join(map(str, DOT_POSITIONS.ravel()))}\n")
    return "list.txt"


@pytest.mark.parametrize("count", [5, 15, 19, 68])
def test_mirror_map_swaps_sides_and_is_its_own_inverse(count):
    scheme = load_scheme(count)
    mirror = np.array(scheme.mirror_indices)
    assert mirror[mirror].tolist() == list(range(count))
    assert [sorted(mirror[group]) for group in scheme.five_landmark_groups] == [
        scheme.five_landmark_groups[index] for index in (1, 0, 2, 4, 3)
    ]


def test_augmentation_options_add_samples_with_aligned_landmarks(dot_annotations):
    sample_counts = {"--mirror": 2, "--rotate": 3, "--mirror-rotate": 3, "--mirror --rotate --mirror-rotate": 6}
    for index, (options, count) in enumerate(sample_counts.items()):
        run_command("build-lmdb", dot_annotations, "--size", 224, "--grey", *options.split(), "-o", f"{index}.lmdb")
        dataset = open_dataset(Path(f"{index}.lmdb"))
        assert len(dataset.group_ids) == count
    samples = [dataset[index] for index in range(6)]
    for sample in samples:
        x, y = sample.landmarks.round().astype(int).T
        assert sample.image.shape == (224, 224) and (sample.image[y, x] > 200).all()
        assert x[0] < x[1] and x[3] < x[4]
    np.testing.assert_allclose(
        transforms.transform_points(samples[2].landmarks, samples[2].crop_to_image), DOT_POSITIONS, atol=1e-3
    )
    np.testing.assert_allclose(dataset.get_mean_image(), np.mean([sample.image for sample in samples], axis=0), atol=8)


def test_mean_image_is_independent_of_worker_count():
    for gray_level in range(70):
        save_image(Image.new("L", (40, 40), 3 * gray_level), f"{gray_level}.png")
    Path("0.png").write_bytes(b"damaged")
    Path("list.txt").write_text("".join(f"{gray_level}.png 15 25 15 25 {'17 18 ' * 5}\n" for gray_level in range(70)))
    for workers in 1, 2:
        run_command("build-lmdb", "list.txt", "--size", 16, "--workers", workers, "-o", f"{workers}.lmdb")
        assert (open_dataset(Path(f"{workers}.lmdb")).get_mean_image() == 105).all()
    assert Path("1.lmdb/data.mdb").read_bytes() == Path("2.lmdb/data.mdb").read_bytes()


def test_augmented_batches_preserve_left_right_order(dot_annotations):
    run_command("build-lmdb", dot_annotations, "-o", "a.lmdb")
    dataset = open_dataset(Path("a.lmdb"))
    indices = np.zeros(60, int)
    batch = LandmarkDataset(dataset, 96, compute_mean_shape(dataset, indices, 96)).get_batch(
        indices, np.random.default_rng(0)
    )
    x, y = denormalize_landmarks(batch["points"], 96).round().astype(int).clip(0, 95).T
    assert (x[0] < x[1]).all()
    assert np.mean(batch["image"][np.arange(60), y, x, 0] > batch["image"].mean(axis=(1, 2, 3)) + 10) > 0.9


def test_mirroring_a_custom_scheme_requires_a_mirror_map(dot_annotations):
    Path("three.txt").write_text("dots.png 60 140 55 145 80 80 120 80 100 100\n")
    assert "--scheme" in run_expecting_error("build-lmdb", "three.txt", "--mirror", "-o", "a.lmdb")
    Path("three.toml").write_text("points = 3\nmirror = [1, 2, 0]\n")
    assert "mirroring twice" in run_expecting_error(
        "build-lmdb", "three.txt", "--mirror", "--scheme", "three.toml", "-o", "a.lmdb"
    )
    Path("three.toml").write_text("points = 3\nmirror = [1, 0, 2]\n")
    assert (
        "2 samples"
        in run_command("build-lmdb", "three.txt", "--mirror", "--scheme", "three.toml", "-o", "a.lmdb").stderr
    )


def test_build_lmdb_replaces_only_an_lmdb(dot_annotations):
    save_image(Image.new("L", (4, 4)), "album/keep.png")
    assert "not an LMDB" in run_expecting_error("build-lmdb", dot_annotations, "-o", "album")
    run_command("build-lmdb", dot_annotations, "-o", "a.lmdb")
    run_command("build-lmdb", dot_annotations, "--mirror", "-o", "a.lmdb")
    run_command("inspect-data", "a.lmdb", "-n", 5, "-o", "samples")
    assert len(list(Path("samples").glob("*.png"))) == 2


def test_pts_coordinates_are_one_based(dot_annotations):
    Path("dots.pts").write_text(
        "version: 1\nn_points: 5\n{\n" + "".join(f"{x + 1} {y + 1}\n" for x, y in DOT_POSITIONS) + "}\n"
    )
    write_rows(
        "p.csv", ["path", *(f"{axis}{i}" for i in range(5) for axis in "xy")], [["dots.png", *DOT_POSITIONS.ravel()]]
    )
    assert run_and_parse_metrics("eval-landmarks", "p.csv", "--truth", ".")["rmse"] == 0


def test_metrics_match_known_errors(dot_annotations):
    Path("truth.txt").write_text(
        "".join(Path(dot_annotations).read_text().replace("dots", name) for name in ("dots", "b", "missed"))
    )
    predictions = [
        ["dots.png", *(DOT_POSITIONS + 500).ravel()],
        ["dots.png", *(DOT_POSITIONS + np.array([0, 1])).ravel()],
        ["b.png", *(DOT_POSITIONS + np.array([3, 0])).ravel()],
    ]
    write_rows("p.csv", ["path", *(f"{axis}{i}" for i in range(5) for axis in "xy")], predictions)
    metrics = run_and_parse_metrics(
        "eval-landmarks", "p.csv", "--truth", "truth.txt", "--plot", "ced.png", "--worst", "worst.png"
    )
    expected = {
        "nme": 0.05,
        "rmse": 2.5**0.5,
        "failure_rate": 1 / 3,
        "failure_rate_0.05": 2 / 3,
        "auc": 1 / 3,
        "missed": 1,
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    assert metrics["error_per_point"] == [2] * 5 and "eye" in metrics["normalisation"]
    assert run_and_parse_metrics("eval-landmarks", "p.csv", "--truth", "truth.txt", "--norm", "box")[
        "nme"
    ] == pytest.approx(0.025)
    assert Image.open("worst.png").size == (660, 220)


@pytest.mark.parametrize(("model", "count"), [("face5", 5), ("face68", 68)])
@pytest.mark.parametrize("box_offset", [(0, 0, 0, 0), (-20, -20, 20, 20), (5, 22, -5, 0), (12, 10, 12, 10)])
def test_bundled_models_tolerate_any_box(collins_image, model, count, box_offset):
    write_rows("faces.csv", ["path", *BOX_COLUMNS], [[save_image(collins_image, "a.png"), *(COLLINS_BOX + box_offset)]])
    (face,) = run_and_parse_csv("predict-landmarks", "faces.csv", "--model", model)
    np.testing.assert_allclose(
        load_scheme(count).to_five_landmarks(parse_landmarks(face, count))[:2], COLLINS_EYES, atol=2.5
    )


def test_estimated_bias_corrects_label_offset(collins_image):
    model_file = read_model(BUNDLED_DIRECTORY / "face68.h5", "landmarks")
    image = LazyImage(np.asarray(collins_image))

    def build_model_with_bias(bias):
        return LandmarkModel(replace(model_file, arrays=model_file.arrays | {"bias": bias}))

    labels = build_model_with_bias(np.zeros((68, 2))).predict(image, COLLINS_BOX) + np.array([3, -1])
    sample = Sample(np.asarray(collins_image), COLLINS_BOX, labels, "a.png", 0, np.eye(3))
    bias = build_model_with_bias(np.zeros((68, 2))).estimate_bias([sample] * 20)
    np.testing.assert_allclose(build_model_with_bias(bias).predict(image, COLLINS_BOX), labels, atol=0.3)


def test_a_test_lmdb_is_scored_in_source_pixels(collins_image):
    run_command("predict-landmarks", save_image(collins_image, "a.png"), "-o", "points.csv", "--draw", "drawn")
    run_command("build-lmdb", "points.csv", "--size", 256, "--rotate", "-o", "test.lmdb")
    assert run_and_parse_metrics("eval-landmarks", "points.csv", "--truth", "test.lmdb")["rmse"] < 0.01
    run_command("predict-landmarks", "test.lmdb", "-o", "again.csv")
    metrics = run_and_parse_metrics("eval-landmarks", "face68", "--truth", "test.lmdb", "--worst", "worst.png")
    assert metrics["faces"] == 1 and metrics["rmse"] < 1.5
    assert run_and_parse_metrics("eval-landmarks", "again.csv", "--truth", "points.csv")["rmse"] == pytest.approx(
        metrics["rmse"], abs=0.01
    )


def test_face5_meets_nme_limit_on_lfw_net(shared_data_directory):
    truth = shared_data_directory / "lfwnet/testImageList.txt"
    paths = [
        shared_data_directory / "lfwnet" / line.split()[0].replace("\\", "/") for line in truth.read_text().splitlines()
    ]
    run_command("predict-landmarks", *paths, "--model", "face5", "-o", "points.csv")
    metrics = run_and_parse_metrics("eval-landmarks", "points.csv", "--truth", truth)
    assert metrics["nme_without_gross"] < 0.034 and metrics["missed"] + metrics["gross_errors"] <= 3
