"""Binary files: round trips, limits, and the files of earlier releases."""

import os
import zipfile
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from facecli.core.embedder_spec import Calibration, EmbedderSpec
from facecli.core.pairs import Pair
from facecli.core.records import NO_FACE, Faces, MediaItem
from facecli.embedding.lookup import find_embedder
from facecli.io import arrays
from facecli.io.datasets import kaggle, sample_store
from facecli.io.datasets.windows import Windows, read_windows, write_windows
from facecli.io.embeddings import write_embeddings
from facecli.io.faces_csv import read_faces, write_faces
from facecli.io.model_file import read_model
from facecli.io.pairs import read_pairs, write_scores
from facecli.landmarks.dataset import open_dataset
from facecli.pipeline.embedding_loader import load_embeddings
from facecli.runtime.model_registry import BUNDLED_DIRECTORY
from tests.helpers import (
    FIXTURES,
    load_stored_embeddings,
    run_and_parse_csv,
    run_command,
    run_expecting_error,
    save_image,
)

LABELS = ["007", "NA", "=1+1", 'Zoë, "Z"', "李雷", "'quoted", "@x", ""]
SPEC = EmbedderSpec("test", "abc", "123", "cosine", Calibration(0.4, 0.5, [[0.1, 0.2], [0.01, 0.3]], [-1.0, 2.0, 0.5]))
fixture_settings = settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=15)
rng_strategy = st.integers(0, 2**32).map(np.random.default_rng)


def make_random_items(rng, dimensions):
    def make_item(index, face_count):
        faces = Faces.of(
            np.cumsum(rng.uniform(1, 500, (face_count, 4)), axis=1),
            prob=rng.random(face_count),
            points=rng.normal(0, 100, (face_count, 5, 2)),
            label=rng.choice(LABELS, face_count).astype(object),
            quality=rng.random(face_count) if dimensions else np.full(face_count, np.nan),
            embedding=rng.normal(size=(face_count, dimensions)),
        )
        name = f"{rng.choice(LABELS)}{index}.jpg"
        return (
            MediaItem(name, "", faces, cache_key="s1")
            if face_count
            else MediaItem(name, str(rng.choice(LABELS)), Faces.of(), NO_FACE, "s2")
        )

    return [make_item(index, face_count) for index, face_count in enumerate(rng.integers(0, 3, rng.integers(0, 6)))]


def assert_items_equal(items, expected):
    def to_dict(item):
        return vars(item) | {"faces": vars(item.detections) if item.faces else None}

    np.testing.assert_equal(
        {item.path: to_dict(item) for item in items}, {item.path: to_dict(item) for item in expected}
    )


@fixture_settings
@pytest.mark.parametrize("name", ["e.h5", "e.npz", "e.csv"])
@given(rng_strategy)
def test_embeddings_round_trip(name, rng):
    items = make_random_items(rng, 7)
    write_embeddings(Path(name), SPEC, 7, items)
    assert_items_equal(load_stored_embeddings(name).iterate_media_items(), items)
    assert load_stored_embeddings(name).spec == SPEC or not items


@fixture_settings
@given(rng_strategy)
def test_tables_and_training_arrays_round_trip(rng):
    items = make_random_items(rng, 0)
    write_faces(Path("f.csv"), items)
    assert_items_equal(read_faces(Path("f.csv")), items)
    pairs = [Pair(f"{label}.jpg", "b.jpg", True, label, None, rng.random(), False, "ok", 0.5, 1) for label in LABELS]
    write_scores(Path("s.csv"), pairs)
    assert read_pairs(Path("s.csv")) == pairs
    windows = Windows(rng.integers(0, 256, (3, 64, 64, 3), np.uint8), rng.integers(0, 2, (3, 1)), np.array(LABELS[:3]))
    write_windows(Path("w.npz"), [windows])
    np.testing.assert_equal(vars(read_windows(Path("w.npz"))), vars(windows))
    landmarks = np.where(rng.random((2, 15, 1)) < 0.5, np.nan, rng.random((2, 15, 2)))
    keypoints = kaggle.Keypoints(np.array([4, 9]), rng.integers(0, 256, (2, 96, 96), np.uint8), landmarks)
    kaggle.write_keypoints(Path("k.npz"), keypoints)
    np.testing.assert_equal(vars(kaggle.read_keypoints(Path("k.npz"))), vars(keypoints))


def test_lmdb_map_grows_when_full(monkeypatch):
    monkeypatch.setattr(sample_store, "INITIAL_MAP_BYTES", 2**16)
    samples = [
        sample_store.StoredSample(os.urandom(50_000), label, 0, False, [1], [[2]], [3], [[4]]) for label in LABELS * 5
    ]
    with sample_store.open_store_for_writing(Path("s.lmdb")) as writer:
        for sample in samples:
            writer.add(sample.serialize())
        writer.finish({}, np.zeros(1))
    store = sample_store.SampleStore(Path("s.lmdb"))
    assert [store[index] for index in range(len(store))] == samples


def test_large_npz_array_is_memory_mapped(monkeypatch):
    monkeypatch.setattr(arrays, "MEMMAP_THRESHOLD_BYTES", 1000)
    crops = np.random.default_rng(0).integers(0, 256, (3, 64, 64, 3), np.uint8)
    np.savez("w.npz", target=np.ones((3, 1)), input=crops)
    loaded_crops = read_windows(Path("w.npz")).input
    assert isinstance(loaded_crops, np.memmap) and (loaded_crops == crops).all()


def test_oversized_array_declarations_are_rejected():
    with h5py.File("big.h5", "w") as file:
        file.create_dataset("embedding", (10**9, 128), "f4", chunks=True)
    with zipfile.ZipFile("big.npz", "w") as archive, archive.open("embedding.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False, "shape": (10**6, 128)})
    assert all("the limit is" in run_expecting_error("cluster-faces", name) for name in ("big.h5", "big.npz"))


def test_pickled_objects_and_external_storage_are_rejected():
    np.savez("p.npz", embedding=np.ones((1, 2)), path=np.array(["a"], object))
    assert "pickled" in run_expecting_error("cluster-faces", "p.npz")
    Path("other.bin").write_bytes(bytes(8))
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("embedding", (1, 2), "f4", external=[("other.bin", 0, 8)])
    assert "outside the file" in run_expecting_error("cluster-faces", "x.h5")


@pytest.mark.parametrize(("name", "expected"), [("face5", "3721e9063870224d"), ("face68", "2e6fc7544bb316c8")])
def test_bundled_models_keep_the_checksums_in_stored_cache_keys(name, expected):
    assert read_model(BUNDLED_DIRECTORY / f"{name}.h5").checksum.startswith(expected)


def test_model_checksum_covers_array_names_dtypes_shapes_and_values():
    model = read_model(BUNDLED_DIRECTORY / "face68.h5")
    bias = model.arrays["bias"]
    variants = [{"bias": array} for array in (bias, bias + 0.01, bias.ravel(), bias.view(np.int64))]
    variants.append({"bias2": bias})
    checksums = [
        replace(model, arrays={"template": model.arrays["template"]} | variant).checksum for variant in variants
    ]
    assert checksums[0] == model.checksum
    assert len(set(checksums)) == len(variants)


def test_newer_format_version_is_rejected():
    np.savez("n.npz", embedding=np.ones((1, 2)), path=["a"], format_version=99)
    assert "newer facecli" in run_expecting_error("cluster-faces", "n.npz")


@pytest.mark.parametrize(
    ("arguments", "expected_hint"),
    [
        (["cluster-faces", FIXTURES / "v1/windows.npz"], "embed writes"),
        (["train-classifier", FIXTURES / "v1/classifier.h5", "-o", "m.h5"], "embed writes"),
        (["classify-faces", "a.jpg", "--classifier", FIXTURES / "v1/embeddings.h5"], "train-classifier makes"),
        (["window-detect", "a.jpg", "--detector", FIXTURES / "v1/verifier.h5"], "train-detector makes"),
        (["train-detector", FIXTURES / "v1/keypoints.npz", "-o", "m.h5"], "prepare-windows makes"),
        (["train-landmarks", FIXTURES / "v1/windows.npz", "-o", "m.h5"], "prepare-keypoints makes"),
        (["train-landmarks", FIXTURES / "v1/embeddings.csv", "-o", "m.h5"], "build-lmdb makes"),
    ],
)
def test_wrong_file_kind_error_names_the_producing_command(arguments, expected_hint):
    assert expected_hint in run_expecting_error(*arguments)


@pytest.mark.parametrize("name", ["embeddings.h5", "embeddings.npz", "embeddings.csv"])
def test_version_1_embeddings_open(name, hopper_image):
    embeddings = load_stored_embeddings(FIXTURES / "v1" / name)
    assert (embeddings.faces.label.tolist(), embeddings.faces.embedding.shape) == (
        ["Eileen Collins", "Grace Hopper"],
        (2, 128),
    )
    assert [item.status for item in embeddings.faceless_items] == [NO_FACE]
    assert (
        run_and_parse_csv("classify-faces", save_image(hopper_image, "h.jpg"), "--gallery", FIXTURES / "v1" / name)[0][
            "label"
        ]
        == "Grace Hopper"
    )


def test_version_1_models_run(collins_image, hopper_image):
    released_path = FIXTURES / "v1"
    image_paths = [save_image(collins_image, "c.jpg"), save_image(hopper_image, "h.jpg")]
    identified_rows = run_and_parse_csv("classify-faces", *image_paths, "--classifier", released_path / "classifier.h5")
    assert [row["label"] for row in identified_rows] == ["Eileen Collins", "Grace Hopper"]
    assert (
        run_and_parse_csv("verify-pairs", *image_paths, "--verifier", released_path / "verifier.h5")[0]["match"] == "0"
    )
    landmark_rows = run_and_parse_csv(
        "predict-landmarks", released_path / "samples.lmdb", "--model", released_path / "landmarks.h5"
    )
    assert len(landmark_rows) == 2 and float(landmark_rows[0]["min_x"]) < float(landmark_rows[0]["x2"]) < float(
        landmark_rows[0]["max_x"]
    )


def test_version_1_embeddings_get_their_embedders_calibration_and_a_quality():
    embeddings = load_embeddings([FIXTURES / "v1/embeddings.h5"])
    assert embeddings.spec == find_embedder("dlib").spec and (embeddings.faces.quality > 0.5).all()


def test_version_1_embeddings_merge_only_with_dlib_embeddings(hopper_image):
    released_path = FIXTURES / "v1/embeddings.h5"
    image_path = save_image(hopper_image, "people/Grace Hopper/h.jpg")
    run_command("embed", image_path, "--embedder", "dlib", "-o", "dlib.h5")
    run_command("embed", image_path, "-o", "faceid.h5")
    assert [
        row["cluster"] for row in run_and_parse_csv("cluster-faces", released_path, "dlib.h5", "--min-faces", 1)[:3]
    ] == ["1", "0", "0"]
    assert "embed both with the same --embedder" in run_expecting_error("cluster-faces", released_path, "faceid.h5")
    assert run_and_parse_csv("classify-faces", released_path, "--gallery", "people")[1]["label"] == "Grace Hopper"


def test_version_1_training_data_opens():
    assert open_dataset(FIXTURES / "v1/samples.lmdb")[1].landmarks.shape == (5, 2)
    assert open_dataset(FIXTURES / "v1/keypoints.npz")[0].landmarks[0].tolist() == [12.5, 12.5]
    assert read_windows(FIXTURES / "v1/windows.npz").target.ravel().tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize("path", sorted((FIXTURES / "v1").glob("*.*")), ids=lambda path: path.name)
def test_inspect_data_summarizes_every_stored_file(path):
    assert run_command("inspect-data", path).stdout.startswith("kind ")
