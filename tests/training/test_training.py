"""Each training command, on small data, through to the use of its model."""

import os
from dataclasses import replace
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

from facecli.core import transforms
from facecli.core.records import Faces
from facecli.io.datasets import kaggle
from facecli.io.datasets.box_annotations import Annotation, read_boxes
from facecli.io.datasets.windows import read_windows
from facecli.io.model_file import read_model
from facecli.landmarks.scheme import load_scheme
from facecli.recognition.enrollment import prepare_enrollment
from facecli.runtime import model_registry
from facecli.runtime.onnx_session import OnnxSession
from facecli.training import trainer
from facecli.training.data.detector_dataset import FACE, DetectorDataset
from facecli.training.export import save_model, to_onnx
from facecli.training.grid_sampling import rewrite_with_grid_sample
from facecli.training.layers import sample_bilinear
from facecli.training.quantization.detector import quantize_graph
from facecli.training.tasks.landmarks import LandmarkConfig, LandmarkLoss
from facecli.training.tasks.two_stage_detector import _export_quantized_graphs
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
from tests.recognition.test_identification import write_gallery_and_probes, write_subset
from tests.tiny_embedder import write_embedder


def write_gallery_without_duplicates(embeddings_path, other_path, identity_count, photo_count):
    """Replace the nearly identical frames, which count once, so that all photos are enrolled beside `other_path`."""
    embeddings = load_stored_embeddings(embeddings_path)
    while True:
        paths = write_gallery_and_probes(write_subset("all.h5", embeddings, slice(None)), identity_count, photo_count)
        gallery = load_stored_embeddings(paths[0], other_path)
        excluded_paths = np.setdiff1d(gallery.path, prepare_enrollment(gallery).enrolled.path)
        if not len(excluded_paths):
            return paths
        embeddings = embeddings[~np.isin(embeddings.path, excluded_paths)]


def test_classifier_learns_single_image_identities_and_rejects_impostors(embeddings_path, identity_directory):
    run_command(
        "embed",
        write_rows(
            "one.csv", ["path", "label"], [[identity_directory / "Grace Hopper/grace_hopper.jpg", "Grace Hopper"]]
        ),
        "--augment-to",
        6,
        "-o",
        "one.npz",
    )
    known, probes_path = write_gallery_without_duplicates(embeddings_path, "one.npz", 12, photo_count=5)
    training_metrics = run_and_parse_metrics("train-classifier", known, "one.npz", "-o", "people.h5")
    assert (
        training_metrics["people"],
        training_metrics["test_faces"],
        training_metrics["top1"],
        training_metrics["map5"],
    ) == (13, 12, 1, 1)
    assert training_metrics["network_top1"] > 0.8
    metrics = run_and_parse_metrics("classify-faces", probes_path, "--classifier", "people.h5")
    assert metrics["named_right"] > 0.95 and metrics["strangers_named"] <= 0.02
    assert sum(isinstance(layer, keras.layers.Dense) for layer in keras.models.load_model("people.h5").layers) == 3
    with h5py.File("people.h5", "a") as file:  # as if another Keras release had written it
        file.attrs["model_config"] = "unreadable"
    assert run_and_parse_metrics("classify-faces", probes_path, "--classifier", "people.h5") == metrics


def test_classifier_test_set_includes_enrollment_failures(identity_directory, faceless_image):
    known = list(list_images_by_identity(identity_directory, 5).items())[:4]
    rows = [[path, name] for name, paths in known for path in paths[:5]]
    rows += [[save_image(faceless_image, f"{index}.jpg"), known[0][0]] for index in range(20)]
    run_command("embed", write_rows("known.csv", ["path", "label"], rows), "-o", "known.h5")
    training_metrics = run_and_parse_metrics("train-classifier", "known.h5", "--epochs", 2, "-o", "people.h5")
    assert training_metrics["test_faces"] > 4 and training_metrics["top1"] == pytest.approx(
        4 / training_metrics["test_faces"], abs=1e-3
    )


def test_classifier_ensemble_is_weighted_across_embedders(identity_directory):
    (ann, *_), (bob, *_) = list(list_images_by_identity(identity_directory, 3).values())[:2]
    for name, labels, embedder in ("right", "AB", "faceid"), ("wrong", "BA", write_embedder("tiny.onnx")):
        run_command(
            "embed",
            write_rows("l.csv", ["path", "label"], zip((ann, bob), labels, strict=True)),
            "--embedder",
            embedder,
            "-o",
            f"{name}.npz",
        )
        run_command("train-classifier", f"{name}.npz", "-o", f"{name}.h5", "--epochs", 2)
    classifier_options = ["--classifier", "right.h5", "--classifier", "wrong.h5"]
    for weights, expected_label in ("100,1", "A"), ("1,100", "B"):
        image_result = run_and_parse_csv(
            "classify-faces", ann, *classifier_options, "--embedder", "tiny.onnx", "--weights", weights
        )[0]
        assert image_result["label"] == expected_label
        assert (
            image_result
            == run_and_parse_csv("classify-faces", "wrong.npz", "right.npz", *classifier_options, "--weights", weights)[
                0
            ]
        )
    assert "a classifier needs embedder tiny" in run_expecting_error("classify-faces", "right.npz", *classifier_options)


@pytest.fixture
def keypoints_path():
    """Return a keypoints file from Kaggle-format data: landmarks on a bright square, partly missing in most rows."""
    rng = np.random.default_rng(0)
    images = np.zeros((300, 96, 96), np.uint8)
    lines = []
    for image, (x, y) in zip(images, rng.integers(25, 70, (300, 2)), strict=True):
        image[y - 12 : y + 12, x - 12 : x + 12] = 255
        coordinates = [value for landmark_index in range(15) for value in (x + landmark_index - 7, y)]
        lines.append(
            [
                *coordinates[:8],
                *(coordinates[8:] if rng.random() < 0.3 else [""] * 22),
                " ".join(map(str, image.ravel())),
            ]
        )
    write_rows("training.csv", [*kaggle.KEYPOINT_COLUMNS, "Image"], lines)
    write_rows("test.csv", ["ImageId", "Image"], [[7, lines[0][-1]]])
    run_command("prepare-keypoints", "training.csv", "-o", "k.npz")
    return "k.npz"


def test_mlp_trains_on_kaggle_data_and_writes_submission(keypoints_path):
    run_command("prepare-keypoints", "training.csv", "--complete-only", "-o", "complete.npz")
    assert len(np.load("complete.npz")["image"]) == np.load(keypoints_path)["mask"].all(axis=1).sum() < 150
    training_metrics = run_and_parse_metrics(
        "train-landmarks",
        keypoints_path,
        "--arch",
        "mlp",
        "--epochs",
        60,
        "--batch-size",
        32,
        "--subtract-mean",
        "-o",
        "m.h5",
    )
    assert training_metrics["rmse"] < 3  # the mean shape gives 13, and treating missing landmarks as 0 far more
    assert [weight.shape for weight in keras.models.load_model("m.h5").trainable_weights[::2]] == [
        (9216, 100),
        (100, 30),
    ]
    write_rows(
        "lookup.csv",
        ["RowId", "ImageId", "FeatureName", "Location"],
        [[1, 7, "left_eye_center_y"], [2, 7, "left_eye_center_x"]],
    )
    submission_rows = run_and_parse_csv(
        "predict-landmarks", "test.csv", "--model", "m.h5", "--kaggle-lookup", "lookup.csv"
    )
    np.testing.assert_allclose(
        [float(row["Location"]) for row in submission_rows], np.load(keypoints_path)["keypoints"][0, 0, ::-1], atol=4
    )
    run_command("plot-log", "m.log.csv", "--terms", "loss,points", "--start", 2, "--step", 3, "-o", "loss.png")
    assert Image.open("loss.png").width > 1000
    assert "no term" in run_expecting_error("plot-log", "m.log.csv", "--terms", "context")


def interrupt_training(monkeypatch, after_epochs):
    train_epoch = trainer._train_epoch
    calls = iter(range(99))

    def train_or_interrupt(*arguments):
        if next(calls) == after_epochs:
            raise KeyboardInterrupt
        return train_epoch(*arguments)

    monkeypatch.setattr(trainer, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(trainer, "_train_epoch", train_or_interrupt)


def test_interrupted_training_resumes_to_identical_weights(keypoints_path, monkeypatch):
    command = ["train-landmarks", keypoints_path, "--arch", "mlp", "--hidden", "16,8", "--augment", "--epochs", 6]
    run_command(*command, "-o", "whole.h5")
    interrupt_training(monkeypatch, after_epochs=3)
    run_command(*command, "-o", "broken.h5", status=1)
    assert "resuming after epoch 3" in run_command(*command, "-o", "broken.h5").stderr
    np.testing.assert_equal(*(keras.models.load_model(name).get_weights() for name in ("whole.h5", "broken.h5")))
    assert not list(Path().glob(".*"))


def test_augmented_training_ends_with_resumable_finetuning_stage(keypoints_path, monkeypatch):
    command = ["train-landmarks", keypoints_path, "--arch", "mlp", "--hidden", 8, "--augment", "--epochs", 14]
    run_command(*command, "-o", "whole.h5")
    main_log = read_rows("whole.log.csv")
    finetune_log = read_rows("whole.gentle.log.csv")
    assert (main_log[-1]["epoch"], len(finetune_log)) == ("14", 2) and float(finetune_log[-1]["loss"]) < float(
        main_log[-1]["loss"]
    )
    run_command(
        *command, "--init", "whole.h5", "--lr", 1e-12, "-o", "same.h5"
    )  # no epoch improves on the initial weights
    assert not Path("same.gentle.log.csv").exists()
    interrupt_training(monkeypatch, after_epochs=15)
    run_command(*command, "-o", "broken.h5", status=1)
    assert "gentle.checkpoint.npz: resuming after epoch 1" in run_command(*command, "-o", "broken.h5").stderr
    np.testing.assert_equal(*(keras.models.load_model(name).get_weights() for name in ("whole.h5", "broken.h5")))


def test_cross_validation_early_stopping_and_init_take_effect(keypoints_path):
    options = ["train-landmarks", keypoints_path, "--arch", "mlp", "--hidden", 32, "--batch-size", 32]
    assert (
        len(
            run_and_parse_metrics(*options, "--epochs", 15, "--folds", 2, "-o", "first.h5", "--log-dir", "logs")[
                "fold_rmse"
            ]
        )
        == 2
    )
    assert sorted(os.listdir("logs")) == ["first.fold1.log.csv", "first.fold2.log.csv", "first.log.csv"]
    run_command(*options, "--init", "first.h5", "--lr", 1e-12, "--patience", 2, "--epochs", 9, "-o", "second.h5")
    assert (
        float(read_rows("second.log.csv")[0]["val_loss"])
        < float(read_rows("logs/first.fold1.log.csv")[0]["val_loss"]) / 3
    )
    assert len(read_rows("second.log.csv")) == 3
    assert "do not fit" in run_expecting_error(
        "train-landmarks", keypoints_path, "--init", "first.h5", "-o", "third.h5"
    )


def test_convolutional_network_learns_with_structure_and_context_losses(keypoints_path, monkeypatch):
    rng = np.random.default_rng(0)  # random weights in ResNet-18's layout replace the download
    convs = {"conv1": "bn1", **{f"layer1.{block}.conv{n}": f"layer1.{block}.bn{n}" for block in (0, 1) for n in (1, 2)}}
    weights = {
        f"{name}.weight": rng.normal(0, 0.05, (64, 3, 7, 7) if name == "conv1" else (64, 64, 3, 3)) for name in convs
    }
    weights |= {
        f"{norm}.{part}": np.full(64, value)
        for norm in convs.values()
        for part, value in (("weight", 1.0), ("bias", 0.0), ("running_mean", 0.0), ("running_var", 1.0))
    }
    save_file(weights, "resnet.safetensors")
    monkeypatch.setattr(model_registry, "fetch_model", lambda _: Path("resnet.safetensors"))
    terms = ["--structure-weight", 0.5, "--context-weight", 0.1, "--no-augment"]
    training_metrics = run_and_parse_metrics(
        "train-landmarks",
        keypoints_path,
        "--input-size",
        32,
        "--width",
        8,
        "--epochs",
        30,
        "--lr",
        0.02,
        *terms,
        "-o",
        "m.h5",
    )
    first, *_, last = read_rows("m.log.csv")
    assert training_metrics["rmse"] < 6 and all(
        float(last[name]) < float(first[name]) for name in ("val_structure", "val_context")
    )
    assert float(last["loss"]) == pytest.approx(
        float(last["points"]) + 0.5 * float(last["structure"]) + 0.1 * float(last["context"]), 1e-3
    )


def test_structure_loss_measures_offsets_from_roots():
    network = keras.Sequential([keras.Input((1, 1, 1)), keras.layers.Flatten()])
    loss = LandmarkLoss(network, load_scheme(5), LandmarkConfig("conv", None, 16, (), None, False, 1.0, 0.0))
    truth = np.arange(10, dtype="f").reshape(1, 5, 2)
    known = np.ones((1, 5), "f")
    roots = np.float32([[[1, 2], [4, 5], [7, 8]]])
    step = np.float32([3, 4])
    assert float(loss._compute_structure_loss(truth + step, roots + step, truth, known)) == pytest.approx(5, abs=0.01)
    assert float(loss._compute_structure_loss(truth + step, roots, truth, known)) == pytest.approx(5, abs=0.01)
    assert float(loss._compute_structure_loss(truth, roots, truth, known)) == pytest.approx(0, abs=0.01)


def test_sampling_is_bilinear_with_zero_padding():
    feature_maps = np.float32([[0, 10], [20, 30]]).reshape(1, 2, 2, 1)
    coordinates = np.float32([[[1, 0], [0.5, 0.5], [1.5, 1], [-3, 0]]])
    np.testing.assert_allclose(np.ravel(sample_bilinear(feature_maps, coordinates)), [10, 15, 15, 0])


@pytest.fixture
def annotations_path(identity_directory, faceless_image):
    """Return a faces CSV of faces on cluttered backgrounds, with the default detector's boxes."""
    rng = np.random.default_rng(0)
    Path("scenes").mkdir()
    for index, path in enumerate(sorted(identity_directory.rglob("*.pgm"))[::3]):
        scene = faceless_image.resize((300, 200)).rotate(rng.uniform(0, 360))
        scene.paste(Image.open(path), tuple(rng.integers(0, (200, 85))))
        scene.save(f"scenes/{index}.jpg")
    run_command("window-detect", "scenes", "-o", "truth.csv")
    return "truth.csv"


def test_window_classifier_trains_on_crops_and_detects_faces(annotations_path):
    run_command(
        "prepare-windows",
        annotations_path,
        "--detector",
        "mtcnn",
        "--per-face",
        4,
        "-o",
        "train.npz",
        "--held-out",
        "test.npz",
    )
    train = read_windows(Path("train.npz"))
    test = read_windows(Path("test.npz"))
    assert not set(train.source_image) & set(test.source_image)
    np.savez("plain.npz", input=train.input.astype(float), target=train.target)
    training_metrics = run_and_parse_metrics(
        "train-detector", "plain.npz", "--epochs", 8, "--batch-size", 32, "-o", "vgg.h5"
    )
    assert read_model(Path("vgg.h5")).settings["threshold"] == training_metrics["threshold"]
    assert (
        run_and_parse_metrics("eval-detector", "vgg.h5", "--truth", "test.npz", "--plot", "roc.png")["accuracy"] > 0.93
    )
    test_paths = sorted(set(test.source_image))[:6]
    run_command(
        "window-detect", *test_paths, "--detector", "vgg.h5", "--min-face", 70, "--stride", 4, "-o", "found.csv"
    )
    write_rows(
        "some.csv",
        read_rows(annotations_path)[0],
        [row.values() for row in read_rows(annotations_path) if row["path"] in test_paths],
    )
    assert run_and_parse_metrics("eval-detector", "found.csv", "--truth", "some.csv", "--iou", 0.4)["recall"] > 0.8
    assert all(row["x4"] for row in read_rows("found.csv") if row["face"])
    selective_search_rows = run_and_parse_csv(
        "window-detect", *test_paths, "--detector", "vgg.h5", "--proposals", "selective-search"
    )
    assert sum(row["face"] == "0" for row in selective_search_rows) >= 4


def test_two_stage_training_recovers_perturbed_weights(annotations_path):
    bundled_path = model_registry.resolve_model_path("facebox", "detector")
    network = keras.models.load_model(bundled_path)
    output_bias = network.get_layer("judge").layers[-1].bias
    output_bias.assign_add(np.float32([0] + [0.2, 0] * 7))  # shifts each box and landmark by 30% of the face's size
    batch = DetectorDataset(read_boxes(Path(annotations_path))).get_batch(np.arange(2, 10), None)
    model = read_model(bundled_path)
    save_model(Path("perturbed.h5"), network, replace(model, graphs=_export_quantized_graphs(network, batch)))
    Path("scenes/0.jpg").write_bytes(b"damaged")
    initial_ap = run_and_parse_metrics("eval-detector", "perturbed.h5", "--truth", annotations_path)["ap"]
    run_command(
        "train-detector", annotations_path, "--init", "perturbed.h5", "--epochs", 2, "--lr", 1e-3, "-o", "mine.h5"
    )
    first, *_, last = read_rows("mine.log.csv")
    assert float(last["val_loss"]) < float(first["val_loss"]) * 0.8
    assert read_model(Path("mine.h5")).provenance["stages"]["main"]["best_epoch"] > 0
    assert run_and_parse_metrics("eval-detector", "mine.h5", "--truth", annotations_path)["ap"] > 0.95
    assert initial_ap < 0.5
    assert len(keras.models.load_model("mine.h5").outputs) == 4
    mine = read_model(Path("mine.h5"))
    assert mine.settings["threshold"] == mine.provenance["validation"]["threshold"] != model.settings["threshold"]


def predict_single_image(network, pixels):
    """Return the outputs for `pixels`, (1, H, W, 3). TensorFlow convolves a batch of two far faster than one image."""
    return [np.array(output[:1]) for output in network(pixels.repeat(2, axis=0).astype(np.float32))]


def test_quantized_graph_matches_float_network(collins_image):
    proposal_network = keras.models.load_model(model_registry.BUNDLED_DIRECTORY / "facebox.h5").get_layer("propose")
    pixels = np.asarray(collins_image)[None, :256, 64:416]
    quantized_outputs = OnnxSession(quantize_graph(to_onnx(proposal_network), [[pixels]]))(pixels)
    for actual, expected in zip(quantized_outputs, predict_single_image(proposal_network, pixels), strict=True):
        assert np.abs(actual - expected).mean() < 0.1 * expected.std()


def test_grid_sample_rewrite_matches_network_including_borders(collins_image):
    network = keras.models.load_model(model_registry.BUNDLED_DIRECTORY / "facebox.h5")
    proposal_network = network.get_layer("propose")
    refinement_network = network.get_layer("judge")
    features = predict_single_image(proposal_network, np.asarray(collins_image)[None, :512, :480])[-1]
    regions = np.float32([[160, 60, 330, 230], [-20, -30, 50, 40], [400, 450, 480, 530]])
    inputs = transforms.crop_boxes(np.asarray(collins_image), regions, 48).astype(np.float32), features, regions[None]
    (predictions,) = OnnxSession(rewrite_with_grid_sample(to_onnx(refinement_network), 6))(*inputs)
    assert predictions == pytest.approx(np.array(refinement_network(list(inputs))), abs=1e-3)


def test_augmented_boxes_align_with_faces():
    pixels = np.full((300, 400, 3), (0, 90, 0), np.uint8)
    pixels[100:180, 170:230] = 255, 0, 0
    Image.fromarray(pixels).save("red.png")
    dataset = DetectorDataset([Annotation("red.png", Faces.of([170, 100, 230, 180]), np.zeros(1, bool))])
    batch = dataset.get_batch(np.zeros(300, int), np.random.default_rng(0))
    red_fractions = []
    for sample_index, face_index in np.argwhere(batch["state"] == FACE):
        left, top, right, bottom = batch["box"][sample_index, face_index].clip(0).astype(int)
        red, green, _ = np.moveaxis(batch["image"][sample_index, top:bottom, left:right].astype(int), 2, 0)
        if np.mean((abs(red - green) < 8) & (red > 10)) < 0.3:  # some samples are converted to grayscale
            red_fractions.append(np.mean(red > 1.5 * green))
    assert len(red_fractions) > 250 and np.mean(np.array(red_fractions) > 0.3) > 0.95
