"""Files that facecli 0.2.0 wrote open whole and give the values that it gave. See tests/fixtures/v2/README.md."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import h5py
import lmdb
import numpy as np
import pandas as pd
import pytest

import facecli
from facecli.cli import main
from facecli.detection.stage import load_detector
from facecli.runtime import model_registry
from tests.helpers import BOX_COLUMNS, FIXTURES, run_command

RELEASED_DIRECTORY = FIXTURES / "v2"
LANDMARK_COLUMNS = [f"{axis}{index}" for index in range(5) for axis in "xy"]
RELEASED_MODEL_OPTIONS = ("--embedder", "faceid", "--detector", "facebox")
RELEASED_FACEBOX_CHECKSUM = "c764c252693c7236d2159d4957016d1b7d54d2f65bccad44a346f4f12ece5f38"
SENTINEL = 0.875  # written into a cache to detect reuse; no model outputs exactly this value


@pytest.fixture(autouse=True)
def _copy_released_files(tmp_path):
    shutil.copytree(RELEASED_DIRECTORY, tmp_path, dirs_exist_ok=True)


def assert_columns_match(actual_path, expected_path, columns, tolerance=0.0):
    actual, expected = (pd.read_csv(path)[list(columns)] for path in (actual_path, expected_path))
    pd.testing.assert_frame_equal(actual, expected, rtol=0, atol=tolerance)


def read_embedding_matrix(path):
    return np.stack(facecli.read(path).query("status == 'ok'").embedding)


def overwrite_cached_column(cache_path, column, value):
    """Set `column` to `value` in every cache entry that has it, so that reuse shows in a command's output."""
    with closing(sqlite3.connect(cache_path)) as database, database:
        for key, layout, content in database.execute("SELECT stamp, layout, content FROM found").fetchall():
            if column_layout := json.loads(layout).get(column):
                dtype, count, offset, _ = column_layout
                buffer = bytearray(content)
                np.frombuffer(buffer, dtype, count, offset)[:] = value
                database.execute("UPDATE found SET content = ? WHERE stamp = ?", [bytes(buffer), key])


def read_lmdb_entry(path, key):
    with lmdb.open(str(path), readonly=True, lock=False) as environment, environment.begin() as transaction:
        return json.loads(transaction.get(key).partition(b"\n")[0])


def read_model_attribute(path, name):
    with h5py.File(path) as file:
        return json.loads(file["facecli"].attrs[name])


@pytest.mark.parametrize("suffix", ["h5", "npz", "csv"])
def test_embeddings_with_video_tracks_keep_every_column(suffix):
    actual = facecli.read(f"embeddings.{suffix}")
    expected = pd.read_csv("embeddings.csv").sort_values("status", ascending=False, kind="stable")
    assert actual.path.tolist() == expected.path.tolist()
    assert actual.status.tolist() == ["ok", "ok", "ok", "ok", "no face"]
    assert actual.label.tolist() == ["Eileen Collins", "Grace Hopper", "", "", ""]
    assert set(actual.embedder) == {"faceid"}
    columns = ["face", *BOX_COLUMNS, "prob", *LANDMARK_COLUMNS, "copy", "sharpness", "quality", "start", "end", "time"]
    np.testing.assert_allclose(actual[columns][:4].astype(float), expected[columns][:4], atol=1e-4)
    np.testing.assert_allclose(np.stack(actual.embedding[:4]), expected.filter(regex=r"^e\d+$")[:4], atol=1e-6)


@pytest.mark.parametrize("suffix", ["h5", "npz", "csv"])
def test_embeddings_are_comparable_with_new_embeddings(suffix):
    gallery = facecli.Gallery.load(f"embeddings.{suffix}")
    assert list(gallery.name("album/Grace Hopper/hopper.jpg").labels) == ["Grace Hopper"]


@pytest.mark.parametrize("name", ["faces", "points", "tracks", "names", "clusters", "scores"])
def test_result_tables_keep_every_column(name):
    actual = facecli.read(f"{name}.csv")
    expected = pd.read_csv(f"{name}.csv")
    assert list(actual) == list(expected)
    for column in expected:
        if expected[column].dtype == "str":
            assert actual[column].tolist() == expected[column].fillna("").tolist()
        elif expected[column].notna().any():
            np.testing.assert_allclose(actual[column].astype(float), expected[column])


def test_classifier_identifies_the_same_faces():
    run_command("classify-faces", "embeddings.h5", "--classifier", "classifier.h5", "-o", "actual.csv")
    assert_columns_match("actual.csv", "expected/classifier.csv", ["label", "score", "top5", "status"], 0.01)


def test_verifier_gives_the_same_scores():
    embeddings = "--embeddings", "expected/embedder.csv"
    run_command(
        "verify-pairs", "pairs.csv", *embeddings, "--verifier", "verifier.h5", "--min-quality", 0, "-o", "actual.csv"
    )
    columns = ["same", "group", "score", "match", "status", "quality1", "quality2"]
    assert_columns_match("actual.csv", "expected/verifier.csv", columns, 1e-4)


@pytest.mark.parametrize("model", ["embedder.h5", "calibrated.h5", "grid.onnx"])
def test_embedder_gives_the_same_embeddings_and_specification(model):
    expected = f"expected/{Path(model).stem}.csv"
    run_command("embed", "faces.csv", "--embedder", model, "--exact", "-o", "actual.csv")
    image_rows = pd.read_csv("actual.csv").query("time != time")  # a photo's `time` is NaN
    image_rows.to_csv("photos.csv", index=False)
    columns = ["embedder", "checksum", "preprocessing", "metric", "threshold", "calibration", "quality"]
    assert_columns_match("photos.csv", expected, columns, 0.01)
    expected_matrix = read_embedding_matrix(expected)
    errors = np.linalg.norm(read_embedding_matrix("photos.csv") - expected_matrix, axis=1)
    assert (errors < 0.02 * np.linalg.norm(expected_matrix, axis=1)).all()


@pytest.mark.parametrize(("architecture", "option"), [("vgg", ("--min-face", 64)), ("proposal", ("--threshold", 0.3))])
def test_detector_finds_the_same_boxes(architecture, option):
    run_command("window-detect", "album", "--detector", f"detector-{architecture}.h5", *option, "-o", "actual.csv")
    expected = f"expected/detector-{architecture}.csv"
    assert_columns_match("actual.csv", expected, ["status", *BOX_COLUMNS], 2)
    assert_columns_match("actual.csv", expected, ["prob"], 0.05)
    assert_columns_match("actual.csv", expected, ["stamp"])  # the cache key, which includes the model's checksum


def test_landmark_model_gives_the_same_landmarks():
    run_command("predict-landmarks", "points.csv", "--model", "landmarks.h5", "-o", "actual.csv")
    assert_columns_match("actual.csv", "expected/landmarks.csv", LANDMARK_COLUMNS, 0.1)


def test_lmdb_keeps_its_samples_and_its_keys():
    run_command("eval-landmarks", "landmarks.h5", "--truth", "samples.lmdb", "--metrics", "actual.json")
    actual, expected = (json.loads(Path(path).read_text()) for path in ("actual.json", "expected/samples.json"))
    assert {key: actual[key] for key in ("faces", "nme")} == pytest.approx(
        {key: expected[key] for key in ("faces", "nme")}, rel=1e-3
    )
    run_command("build-lmdb", "points.csv", "--size", 32, "--mirror", "-o", "actual.lmdb")
    for key in b"record", b"0000000000":
        assert (
            read_lmdb_entry("actual.lmdb", key).keys()
            >= read_lmdb_entry(RELEASED_DIRECTORY / "samples.lmdb", key).keys()
        )
    assert read_lmdb_entry("actual.lmdb", b"record") == read_lmdb_entry(RELEASED_DIRECTORY / "samples.lmdb", b"record")


def test_labels_file_keeps_every_decision():
    run_command("classify-faces", "embeddings.h5", "--labels", "labels.csv", "-o", "actual.csv")
    assert_columns_match("actual.csv", "expected/labels.csv", ["label", "top5", "status"])
    assert Path("labels.csv").read_bytes() == (RELEASED_DIRECTORY / "labels.csv").read_bytes()


def test_xmp_sidecar_is_imported():
    run_command("import-labels", "album", "--labels", "imported.csv")
    imported = pd.read_csv("imported.csv")
    assert imported.label.tolist() == ["Zoë"]
    np.testing.assert_allclose(imported[list(BOX_COLUMNS)], pd.read_csv("labels.csv")[list(BOX_COLUMNS)][:1], atol=0.05)


def test_output_directory_manifest_allows_removing_outdated_crops():
    assert len(list(Path("clusters").rglob("*.jpg"))) == 2
    run_command("cluster-faces", "embeddings.h5", "--min-faces", 3, "--folders", "clusters")
    assert not list(Path("clusters/group-0000").glob("*.jpg"))


@pytest.mark.parametrize("output", ["embeddings.h5", "embeddings.npz", "embeddings.csv"])
def test_unchanged_photos_and_videos_are_not_embedded_again(output, released_detector):
    assert "4 reused" in run_command("embed", "album", "--videos", *RELEASED_MODEL_OPTIONS, "-o", output).stderr
    np.testing.assert_array_equal(read_embedding_matrix(output), read_embedding_matrix(RELEASED_DIRECTORY / output))


@pytest.fixture
def released_detector(monkeypatch):
    """Cached faces are valid only for the detector that found them, so the bundled one takes that one's identity."""
    detector = model_registry.load_cached(load_detector, "facebox", "cpu")
    monkeypatch.setattr(detector, "checksum", RELEASED_FACEBOX_CHECKSUM)
    monkeypatch.setattr(detector, "threshold", 0.7)


@pytest.fixture
def released_association_embedder(released_detector, monkeypatch):
    """Tracks depend on the embedder that links their faces, so cached ones are valid only for that embedder."""
    monkeypatch.setattr("facecli.tracking.stage.ASSOCIATION_EMBEDDER", "faceid")


def test_photos_are_detected_again_by_a_retrained_detector():
    assert "reused" not in run_command("window-detect", "album", "-o", "faces.csv").stderr


def test_unchanged_photos_are_not_detected_again_but_videos_are_tracked_anew(released_detector):
    assert "3 reused" in run_command("window-detect", "album", "--videos", "-o", "faces.csv").stderr


def test_unchanged_photos_and_videos_are_not_detected_again(released_association_embedder):
    assert (
        "4 reused"
        in run_command("window-detect", "album", "--videos", "--detector", "facebox", "-o", "faces.csv").stderr
    )


def test_interrupted_embedding_resumes_from_its_cache(released_detector):
    overwrite_cached_column(".interrupted.h5.resume", "embedding", SENTINEL)
    run_command("embed", "album", *RELEASED_MODEL_OPTIONS, "-o", "interrupted.h5")
    embeddings = read_embedding_matrix("interrupted.h5")
    assert len(embeddings) == 2
    assert (embeddings == SENTINEL).all()


def test_interrupted_tracking_resumes_from_its_cache(released_association_embedder):
    overwrite_cached_column(".interrupted.csv.resume", "prob", SENTINEL)
    run_command("track-faces", "album/clip.mp4", "--detector", "facebox", "-o", "interrupted.csv")
    assert set(facecli.read("interrupted.csv").prob.dropna()) == {SENTINEL}
    assert_columns_match("interrupted.csv", "tracks.csv", ["track", "frame", *BOX_COLUMNS], 0.01)


def test_identification_reuses_its_cache(released_detector):
    overwrite_cached_column(".names.csv.faces", "quality", SENTINEL)
    run_command("classify-faces", "album", "--videos", "--gallery", "album", *RELEASED_MODEL_OPTIONS, "-o", "names.csv")
    assert facecli.read("names.csv").quality.dropna().tolist() == [SENTINEL] * 4


@pytest.mark.parametrize("name", ["classifier", "verifier", "landmarks", "detector-vgg", "detector-proposal"])
def test_keras_loads_the_model_and_serializes_its_custom_layers_with_the_same_keys(name):
    import facecli.training  # noqa: F401  (registers the custom layers)

    # isort: split
    import keras

    def get_custom_layers(config):
        for layer in config["layers"]:
            if "layers" in layer["config"]:
                yield from get_custom_layers(layer["config"])
            elif (class_name := layer.get("registered_name") or layer["class_name"]).startswith("facecli>"):
                yield class_name, layer["config"]["name"], set(layer["config"])

    with h5py.File(f"{name}.h5") as file:
        stored_config = json.loads(file.attrs["model_config"])["config"]
    network = keras.models.load_model(f"{name}.h5", compile=False)
    assert list(get_custom_layers(network.get_config())) == list(get_custom_layers(stored_config))


def test_training_starts_from_all_weights_of_a_model_and_stores_the_same_keys():
    """`--init` matches weights by layer name, and a layer's default name comes from its class."""
    architecture = "--width", 4, "--input-size", 32, "--subtract-mean", "--structure-weight", 1
    training_options = "--epochs", 1, "--lr", 1e-12, "--val-fraction", 0, "--batch-size", 2
    run_command(
        "train-landmarks", "samples.lmdb", *architecture, *training_options, "--init", "landmarks.h5", "-o", "actual.h5"
    )
    with h5py.File("actual.h5") as actual, h5py.File("landmarks.h5") as expected:
        assert list(actual["model_weights"]) == list(expected["model_weights"])
    actual_settings, expected_settings = (
        read_model_attribute(path, "settings") for path in ("actual.h5", "landmarks.h5")
    )
    assert actual_settings.keys() >= expected_settings.keys()
    assert actual_settings["scheme"] == expected_settings["scheme"]


@pytest.mark.parametrize("name", ["classifier", "verifier", "embedder", "landmarks", "detector-vgg"])
def test_training_commands_keep_the_parameter_names_that_provenance_stores(name):
    command = main.get_command(None, f"train-{name.removesuffix('-vgg')}")
    stored_keys = read_model_attribute(f"{name}.h5", "provenance")["options"].keys()
    assert stored_keys <= {parameter.name for parameter in command.params}
