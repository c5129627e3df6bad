import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

from recipes.samples import DLIB_WEIGHTS_NAME
from tests.helpers import (
    BOX_COLUMNS,
    COLLINS_BOX,
    FIXTURES,
    load_stored_embeddings,
    run_and_parse_csv,
    run_command,
    run_expecting_error,
    save_image,
    write_rows,
)
from tests.tiny_embedder import write_embedder

DLIB_CROP = (149, 50, 299, 200)
MATCH_DISTANCE = 1.2  # the distance between unit-norm embeddings at the threshold


def compute_max_relative_distance(first, second):
    """Return the largest distance between two files' embeddings, relative to their norm."""
    first, second = (load_stored_embeddings(path).faces.embedding for path in (first, second))
    return (np.linalg.norm(first - second, axis=1) / np.linalg.norm(first, axis=1)).max()


def test_embedding_matches_dlib_reference(collins_image):
    reference = np.loadtxt(FIXTURES / "dlib-vector.txt")
    save_image(collins_image.crop(DLIB_CROP), "crop.png")
    run_command("embed", "crop.png", "--embedder", "dlib", "--aligned", "--exact", "-o", "exact.npz")
    run_command("embed", "crop.png", "--embedder", "dlib", "--aligned", "-o", "int8.npz")
    np.testing.assert_allclose(np.load("exact.npz")["embedding"][0], reference, atol=2e-6)
    assert np.linalg.norm(np.load("int8.npz")["embedding"][0] - reference) < 0.05


def test_h5_file_contains_documented_arrays(embeddings_path):
    with h5py.File(embeddings_path) as file:
        assert (file["embedding"].shape, file["embedding"].dtype, file["box"].shape) == (
            (250, 512),
            np.float32,
            (250, 4),
        )
        assert {"path", "face", "label", "prob", "quality"} <= set(file)
        assert (file.attrs["embedder"], file.attrs["metric"], len(file.attrs["checksum"])) == (
            "faceid-large",
            "cosine",
            64,
        )


def test_quantized_embeddings_approximate_float_embeddings(identity_directory):
    for name, options in ("integers.h5", []), ("floats.h5", ["--exact"]):
        run_command(
            "embed",
            identity_directory / "s2",
            identity_directory / "Grace Hopper",
            identity_directory / "Eileen Collins",
            *options,
            "-o",
            name,
        )
    assert 0 < compute_max_relative_distance("floats.h5", "integers.h5") < 0.25  # a cosine of 0.97


def test_all_input_formats_give_same_embedding(collins_image):
    save_image(collins_image.resize((2400, 2400)), "Ann/a.jpg")
    run_command("embed", ".", "-o", "direct.h5")
    run_command("window-detect", ".", "-o", "faces.csv", "--crops", "crops")
    run_command("embed", "faces.csv", "-o", "listed.npz")
    run_command("embed", "crops", "--aligned", "-o", "crops.csv")
    assert (
        compute_max_relative_distance("direct.h5", "listed.npz")
        == compute_max_relative_distance("direct.h5", "crops.csv")
        == 0
    )
    assert (
        load_stored_embeddings("listed.npz").faces.label.tolist()
        == load_stored_embeddings("crops.csv").faces.label.tolist()
        == ["Ann"]
    )
    write_rows("boxes.csv", ["image", *BOX_COLUMNS], [["Ann/a.jpg", *COLLINS_BOX * 2400 / 512]])
    run_command("embed", "boxes.csv", "-o", "boxed.h5")
    assert compute_max_relative_distance("direct.h5", "boxed.h5") < 1 / 3 * MATCH_DISTANCE


def test_embeddings_are_independent_of_workers_and_batch(identity_directory, embeddings_path):
    run_command("embed", identity_directory / "s2", identity_directory / "s3", "-o", "subset.h5", "--workers", 1)
    subset = load_stored_embeddings("subset.h5")
    all_embeddings = load_stored_embeddings(embeddings_path)
    np.testing.assert_array_equal(
        subset.faces.embedding, all_embeddings[np.isin(all_embeddings.path, subset.path)].faces.embedding
    )


def test_flip_averages_in_the_mirror_image(collins_image):
    crop = collins_image.crop(DLIB_CROP).resize((112, 112))
    run_command(
        "embed",
        save_image(crop, "a.png"),
        save_image(crop.transpose(Image.FLIP_LEFT_RIGHT), "b.png"),
        "--aligned",
        "-o",
        "both.h5",
    )
    run_command("embed", "a.png", "--aligned", "--flip", "-o", "mean.h5")
    np.testing.assert_allclose(
        load_stored_embeddings("mean.h5").faces.embedding[0],
        load_stored_embeddings("both.h5").faces.embedding.mean(axis=0),
        atol=1e-6,
    )


@pytest.mark.parametrize("name", ["e.h5", "e.npz", "e.csv"])
def test_special_characters_in_names_round_trip(hopper_image, name):
    labels = sorted(["007", "NA", "=1+1", 'Zoë, "Z"', "李雷", "-x"])
    for label in labels:
        save_image(hopper_image.reduce(3), f"{label}/{label}.jpg")
    run_command("embed", ".", "-o", name)
    assert load_stored_embeddings(name).faces.label.tolist() == labels
    assert load_stored_embeddings(name).path.tolist() == [f"{label}/{label}.jpg" for label in labels]


def test_labels_table_assigns_one_label_per_face(collins_image, hopper_image):
    canvas = Image.new("RGB", (1100, 600))
    canvas.paste(collins_image, (0, 0))
    canvas.paste(hopper_image, (450, 0))
    write_rows(
        "labels.csv",
        ["path", "face", "label"],
        [[save_image(canvas, "two.jpg"), 1, "Collins"], ["two.jpg", 0, "Hopper"]],
    )
    run_command("embed", "labels.csv", "-o", "e.h5")
    faces = load_stored_embeddings("e.h5").faces
    assert faces.label[np.argsort(faces.box[:, 0])].tolist() == ["Collins", "Hopper"]


def test_augment_to_fills_each_identity_with_marked_copies(identity_directory, faceless_image):
    shutil.copytree(identity_directory / "Grace Hopper", "known/Hopper")
    shutil.copytree(identity_directory / "Eileen Collins", "known/unknown")
    save_image(faceless_image, "known/Hopper/cup.jpg")
    for name, seed in ("a.h5", 0), ("b.h5", 0), ("c.h5", 1):
        run_command("embed", "known", "--augment-to", 6, "--seed", seed, "-o", name)
    faces = load_stored_embeddings("a.h5").faces
    assert list(zip(faces.label, faces.copy, strict=True)) == [*(("Hopper", copy) for copy in range(6)), ("unknown", 0)]
    original = faces.embedding[0]
    relative_distances = np.linalg.norm(faces.embedding[1:6] - original, axis=1) / np.linalg.norm(original)
    assert relative_distances.min() > 0.05 * MATCH_DISTANCE and relative_distances.max() < 2 / 3 * MATCH_DISTANCE
    assert compute_max_relative_distance("a.h5", "b.h5") == 0 < compute_max_relative_distance("a.h5", "c.h5")


@pytest.mark.parametrize(("channels", "expected"), [("RGB", [1.0, 0.0, -1.0]), ("BGR", [-1.0, 0.0, 1.0])])
def test_onnx_embedder_input_follows_toml_preprocessing(channels, expected):
    write_embedder("mine.onnx", grid=1, channels=channels)
    run_command(
        "embed",
        save_image(Image.new("RGB", (112, 112), (200, 100, 0)), "a.png"),
        "--aligned",
        "--embedder",
        "mine.onnx",
        "-o",
        "e.h5",
    )
    np.testing.assert_allclose(load_stored_embeddings("e.h5").faces.embedding, [expected], atol=1e-5)


def test_onnx_embedder_requires_valid_toml(hopper_image):
    write_embedder("mine.onnx")
    Path("mine.toml").write_text("size = 112")
    assert "mine.toml: it lacks 'mean'" in run_expecting_error(
        "embed", save_image(hopper_image, "a.jpg"), "--embedder", "mine.onnx"
    )
    Path("mine.toml").write_text("size = 112\ntreshold = 0.4")
    assert "'treshold' is not a field" in run_expecting_error("embed", "a.jpg", "--embedder", "mine.onnx")
    Path("mine.toml").unlink()
    assert "describe it in" in run_expecting_error("embed", "a.jpg", "--embedder", "mine.onnx")


def test_different_embedders_are_never_compared(hopper_image, embeddings_path):
    run_command("embed", save_image(hopper_image, "a.jpg"), "--embedder", write_embedder("mine.onnx"), "-o", "mine.h5")
    assert "cannot be compared" in run_expecting_error("cluster-faces", embeddings_path, "mine.h5")
    assert "cannot be compared" in run_expecting_error("classify-faces", "mine.h5", "--gallery", embeddings_path)
    assert "cannot be compared" in run_expecting_error(
        "classify-faces", "a.jpg", "--gallery", embeddings_path, "--embedder", "mine.onnx"
    )
    assert "cannot be compared" in run_expecting_error(
        "verify-pairs", "a.jpg", "a.jpg", "--embeddings", "mine.h5", "--verifier", FIXTURES / "v1/verifier.h5"
    )


def test_preprocessing_changes_embedder_identity_but_threshold_does_not(hopper_image):
    run_command(
        "embed", save_image(hopper_image, "Grace/a.jpg"), "--embedder", write_embedder("mine.onnx"), "-o", "before.h5"
    )
    description = Path("mine.toml").read_text()
    Path("mine.toml").write_text(description.replace("0.9", "0.8").replace("mean = 100", "mean = [100.0, 100, 100]"))
    run_command("embed", "Grace/a.jpg", "--embedder", "mine.onnx", "-o", "same.h5")
    run_command("cluster-faces", "before.h5", "same.h5")
    Path("mine.toml").write_text(description.replace("RGB", "BGR"))
    assert "reused" not in run_command("embed", "Grace/a.jpg", "--embedder", "mine.onnx", "-o", "same.h5").stderr
    assert "their preprocessing differs" in run_expecting_error("cluster-faces", "before.h5", "same.h5")


@pytest.mark.parametrize(("threshold", "is_match"), [(0.1, True), (0.99, False)])
def test_every_command_uses_toml_threshold(identity_directory, model_directory, threshold, is_match):
    """The weights are a built-in embedder's, whose own thresholds must not be used."""
    Path("mine.dat").symlink_to(model_directory / DLIB_WEIGHTS_NAME)
    Path("mine.toml").write_text(
        f'size = 150\nmean = 0\nscale = 1\ntemplate = "arcface"\nmetric = "euclidean"\nthreshold = {threshold}\n'
    )
    first, second = sorted((identity_directory / "s2").iterdir())[:2]
    if is_match:  # an impostor pair, which the built-in thresholds reject
        second = min((identity_directory / "s3").iterdir())
    embedder_options = ["--embedder", "mine.dat"]
    run_command(
        "embed", write_rows("known.csv", ["path", "label"], [[first, "Ann"]]), *embedder_options, "-o", "known.h5"
    )
    run_command("embed", second, *embedder_options, "-o", "new.h5")
    assert run_and_parse_csv("verify-pairs", first, second, *embedder_options)[0]["match"] == str(int(is_match))
    assert run_and_parse_csv("classify-faces", "new.h5", "--gallery", "known.h5")[0]["label"] == (
        "Ann" if is_match else "unknown"
    )
    assert run_and_parse_csv("cluster-faces", "known.h5", "new.h5", "--min-faces", 1)[1]["cluster"] == (
        "0" if is_match else "1"
    )
