"""An embedder's network: import, quantization and fine-tuning."""

import struct
from pathlib import Path

import flatbuffers
import keras
import numpy as np
import pytest

from facecli.embedding import convnet, edgenext_graph
from facecli.embedding.importers import edgeface, esp_dl
from facecli.recognition.similarity import l2_normalize
from facecli.runtime.onnx_session import OnnxSession
from facecli.training.embedder_loss import EmbedderLoss
from facecli.training.export import to_onnx
from facecli.training.quantization.convnet import build_quantized_graph
from facecli.training.quantization.detector import quantize_graph
from facecli.training.tasks.embedder_network import build_network, extract_backbone
from tests.edgenext_samples import make_random_crops, make_state_dict
from tests.helpers import (
    FIXTURES,
    load_stored_embeddings,
    read_rows,
    run_and_parse_csv,
    run_and_parse_metrics,
    run_command,
    run_expecting_error,
    write_rows,
)
from tests.tiny_embedder import write_embedder
from tests.training.untrained_embedder import make_small_network, write_untrained_embedder

FAST_TRAINING_OPTIONS = ["--freeze", 0, "--batch-size", 16, "--val-fraction", 0.25]


def write_espdl(path, layers):
    builder = flatbuffers.Builder()

    def add_table(fields):
        builder.StartObject(max(fields) + 1)
        for index, value in fields.items():
            if isinstance(value, np.int32):
                builder.PrependInt32Slot(index, int(value), 0)
            else:
                builder.PrependUOffsetTRelativeSlot(index, value, 0)
        return builder.EndObject()

    def add_vector(items):
        builder.StartVector(4, len(items), 4)
        for item in reversed(items):
            builder.PrependUOffsetTRelative(item)
        return builder.EndVector()

    def add_tensor(values, shape, dtype="i1"):
        data = builder.CreateNumpyVector((values * 64).astype(dtype).ravel())
        name = f"tensor{len(tensors)}"
        kind = np.int32(3 if dtype == "i1" else 6)
        shape, exponents = (builder.CreateNumpyVector(np.array(numbers, "<i8")) for numbers in (shape, [-6]))
        tensors.append(add_table({0: shape, 1: kind, 6: builder.CreateString(name), 8: data, 13: exponents}))
        return name

    def add_node(operator, *inputs, stride=1):
        strides = add_table(
            {0: builder.CreateString("strides"), 11: builder.CreateNumpyVector(np.array([stride] * 2, "<i8"))}
        )
        names = add_vector([builder.CreateString(name) for name in ("x", *inputs)])
        nodes.append(add_table({0: names, 3: builder.CreateString(operator), 5: add_vector([strides])}))

    nodes = []
    tensors = []
    for layer in layers:
        last = layer is layers[-1]
        kernel = layer.kernel.reshape(len(layer.bias), -1, 1, 1) if last else layer.kernel
        outputs, inputs, height, width = kernel.shape
        declared = [height, width, *((outputs, 1) if inputs == 1 else (inputs, outputs))]
        lanes = np.array([kernel[start : start + 16].transpose(2, 3, 1, 0) for start in range(0, outputs, 16)])
        add_node(
            "Gemm" if last else "Conv",
            add_tensor(lanes, declared),
            add_tensor(layer.bias, [outputs], "<i4"),
            stride=layer.stride,
        )
        if layer.slope is not None:
            add_node("PRelu", add_tensor(layer.slope, [outputs, 1, 1]))
        if layer.residual:
            add_node("Add", "y")
    builder.Finish(add_table({7: add_table({0: add_vector(nodes), 2: add_vector(tensors)})}))
    Path(path).write_bytes(struct.pack("16s", b"EDL2") + builder.Output())
    return Path(path)


@pytest.fixture(scope="module")
def crops():
    return make_random_crops(40)


@pytest.fixture
def untrained_options():
    return ["--init", write_untrained_embedder("untrained.h5"), *FAST_TRAINING_OPTIONS]


def test_espdl_import_restores_layers():
    layers = make_small_network()
    np.testing.assert_equal(
        list(map(vars, esp_dl.load_backbone(write_espdl("a.espdl", layers)))), list(map(vars, layers))
    )


def test_quantized_float_and_keras_outputs_match(crops):
    layers = convnet.unpack_layers(convnet.pack_layers(make_small_network()))
    (exact,) = OnnxSession(convnet.build_float_graph(layers))(crops)
    (rounded,) = OnnxSession(build_quantized_graph(layers, crops))(crops)
    assert np.linalg.norm(rounded - exact) < 0.08 * np.linalg.norm(exact - exact.mean(axis=0))
    network = build_network(layers, 0, bfloat16=False)
    rng = np.random.default_rng(0)
    np.testing.assert_allclose(network(crops), exact, atol=1e-4)
    network.set_weights([rng.normal(0, 0.3, weight.shape) for weight in network.get_weights()])
    np.testing.assert_allclose(
        network(crops), OnnxSession(convnet.build_float_graph(extract_backbone(network)))(crops)[0], atol=1e-3
    )


def test_edgenext_keras_and_onnx_outputs_match_and_frozen_layers_keep_their_weights(crops):
    pretrained = edgeface.convert_state_dict(make_state_dict())
    network = build_network(pretrained, 5, bfloat16=False)
    rng = np.random.default_rng(0)
    for delta in network.trainable_weights:
        delta.assign(rng.normal(0, 0.3, delta.shape))
    tuned = extract_backbone(network)
    np.testing.assert_allclose(network(crops), OnnxSession(edgenext_graph.build_graph(tuned))(crops)[0], atol=1e-3)
    unchanged_names = {name for name in pretrained if np.array_equal(pretrained[name], tuned[name])}
    frozen_prefixes = "stem.", "stages.0.", "stages.1.downsample."
    assert unchanged_names == {name for name in pretrained if name.startswith(frozen_prefixes)}


def test_margin_loss_lowers_eer_on_held_out_identities(identity_directory, untrained_options):
    metrics = run_and_parse_metrics(
        "train-embedder", identity_directory, *untrained_options, "--epochs", 24, "--lr", 0.02, "-o", "mine.h5"
    )
    assert (
        metrics["people"] + metrics["held_out_people"] == len(list(identity_directory.iterdir()))
        and metrics["held_out_people"] > 5
    )
    assert metrics["degraded_eer"] < 0.9 * metrics["start_degraded_eer"]
    assert "margin" in read_rows("mine.log.csv")[0] and "distillation" not in read_rows("mine.log.csv")[0]
    run_command("embed", identity_directory / "s2", "--embedder", "mine.h5", "-o", "e.h5")
    assert (
        load_stored_embeddings("e.h5").spec.name == "mine"
        and load_stored_embeddings("e.h5").faces.embedding.shape[1] == 32
    )


def test_distillation_from_teacher_of_other_dimension_needs_no_labels(identity_directory, untrained_options):
    list_path = write_rows("photos.csv", ["path"], [[path] for path in sorted(identity_directory.glob("s*/*"))])
    assert "no face with a label" in run_expecting_error(
        "train-embedder", list_path, *untrained_options, "-o", "mine.h5"
    )
    teacher = ["--teacher", write_embedder("tiny.onnx", grid=2)]
    run_command("train-embedder", list_path, *untrained_options, *teacher, "--epochs", 6, "--lr", 0.02, "-o", "mine.h5")
    log = read_rows("mine.log.csv")
    assert float(log[-1]["val_distillation"]) < 0.5 * float(log[0]["val_distillation"]) and "margin" not in log[0]


def test_lmdb_input_preserves_identities(identity_directory, untrained_options):
    run_command("window-detect", identity_directory, "-o", "faces.csv")
    run_command("build-lmdb", "faces.csv", "--mirror", "-o", "faces.lmdb")
    metrics = run_and_parse_metrics("train-embedder", "faces.lmdb", *untrained_options, "--epochs", 1, "-o", "mine.h5")
    assert metrics["faces"] + metrics["held_out_faces"] == 250
    assert metrics["people"] + metrics["held_out_people"] == len(list(identity_directory.iterdir()))


def test_fine_tuned_embedder_is_incompatible_with_original(identity_directory, hopper_image):
    list_path = write_rows(
        "few.csv", ["path", "label"], [[path, path.parent.name] for path in sorted(identity_directory.glob("s[2-5]/*"))]
    )
    run_command(
        "train-embedder",
        list_path,
        "--epochs",
        1,
        "--batch-size",
        8,
        "--freeze",
        40,
        "--val-fraction",
        0,
        "-o",
        "mine.h5",
    )
    for name in "faceid-large", "mine.h5":
        run_command("embed", list_path, "--embedder", name, "-o", f"{name}.npz")
    before, after = (
        l2_normalize(load_stored_embeddings(f"{name}.npz").faces.embedding) for name in ("faceid-large", "mine.h5")
    )
    assert 0.9 < (before * after).sum(axis=1).mean() < 0.9999
    assert "cannot be compared" in run_expecting_error("cluster-faces", "faceid-large.npz", "mine.h5.npz")
    photo = read_rows(list_path)[0]["path"]
    assert "--embedder must give the file" in run_expecting_error("classify-faces", photo, "--gallery", "mine.h5.npz")
    assert (
        run_and_parse_csv("classify-faces", photo, "--gallery", "mine.h5.npz", "--embedder", "mine.h5")[0]["label"]
        == "s2"
    )


@pytest.mark.parametrize(("student", "teacher"), [("faceid-small", "faceid"), ("faceid", "dlib")])
def test_metrics_are_valid_with_few_identities_and_unlabeled_images(identity_directory, student, teacher, monkeypatch):
    # On nine held-out faces, the draw of degradations would outweigh the difference that the last assertion measures.
    monkeypatch.setattr("facecli.training.data.embedder_dataset.DEGRADED_FRACTION", 0)
    photos = sorted(identity_directory.glob("s[2-7]/*"))
    labeled_list = write_rows("few.csv", ["path", "label"], [[path, path.parent.name] for path in photos[::2]])
    unlabeled_list = write_rows("more.csv", ["path"], [[path] for path in photos[1::2]])
    options = ["--epochs", 1, "--batch-size", 8, "--freeze", 45, "--init", student, "--teacher", teacher]
    metrics = run_and_parse_metrics("train-embedder", labeled_list, unlabeled_list, *options, "-o", "mine.h5")
    assert metrics["held_out_people"] == 2 and metrics["start_eer"] == 0
    last = read_rows("mine.log.csv")[-1]  # the held-out faces' targets must be about as near as the others'
    assert float(last["val_cosine"]) > 0.85 * float(last["cosine"])


@pytest.mark.parametrize("fraction", [0.1, 0.9])
def test_each_subset_has_at_least_two_identities(identity_directory, untrained_options, fraction):
    list_path = write_rows(
        "few.csv", ["path", "label"], [[path, path.parent.name] for path in identity_directory.glob("s[2-5]/*")]
    )
    metrics = run_and_parse_metrics(
        "train-embedder", list_path, *untrained_options, "--val-fraction", fraction, "--epochs", 1, "-o", "mine.h5"
    )
    assert (metrics["people"], metrics["held_out_people"]) == (2, 2) and "eer" in metrics


def test_held_out_identities_have_no_centroid_in_the_loss(identity_directory, untrained_options, monkeypatch):
    centroid_counts = []

    def make_loss(network, term_weights, whitening, centroids, *arguments):
        centroid_counts.append(len(centroids))
        return EmbedderLoss(network, term_weights, whitening, centroids, *arguments)

    monkeypatch.setattr("facecli.training.tasks.embedder.EmbedderLoss", make_loss)
    list_path = write_rows(
        "few.csv", ["path", "label"], [[path, path.parent.name] for path in identity_directory.glob("s[2-6]/*")]
    )
    metrics = run_and_parse_metrics("train-embedder", list_path, *untrained_options, "--epochs", 1, "-o", "mine.h5")
    assert metrics["held_out_people"] == 2
    assert centroid_counts == [3]


def test_detector_with_zero_biases_is_quantized():
    pixels = keras.Input((32, 32, 3))
    x = keras.layers.Rescaling(1 / 128, -1)(pixels)
    for _ in range(2):
        x = keras.layers.Conv2D(8, 3, strides=2, padding="same", activation="relu")(x)
    network = keras.Model(pixels, x)
    images = np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3), np.uint8)
    expected = np.asarray(network(images.astype(np.float32)))
    (actual,) = OnnxSession(quantize_graph(to_onnx(network), [[images]]))(images)
    np.testing.assert_allclose(actual, expected, atol=0.05 * expected.max())


def test_untrainable_model_is_rejected(identity_directory):
    assert "cannot be trained" in run_expecting_error(
        "train-embedder", identity_directory, "--init", "dlib", "-o", "mine.h5"
    )
    assert "this is a verifier" in run_expecting_error(
        "train-embedder", identity_directory, "--init", FIXTURES / "v1/verifier.h5", "-o", "mine.h5"
    )
