"""Benchmarks of the bundled landmark models on whole images, of training on Kaggle's format, and of the loss terms."""

import time
from pathlib import Path

import numpy as np
from harness import (
    COMMON_300W,
    DATA,
    TRAINING_300W,
    print_metrics,
    run_and_load_metrics,
    run_benchmarks,
    run_facecli,
    write_path_list,
)
from keypoints_csv import write_keypoints_csv

from facecli.detection.stage import DetectionStage
from facecli.io.datasets.landmark_annotations import read_landmarks
from facecli.io.images import LazyImage
from facecli.landmarks.predictor import LandmarkStage


def link_common_subset():
    """Create and return a directory of symbolic links to both test sets of the 300-W common subset."""
    Path("common").mkdir(exist_ok=True)
    for file in (file for directory in COMMON_300W for file in directory.iterdir()):
        if not Path("common", file.name).exists():
            Path("common", file.name).symlink_to(file)
    return Path("common")


def benchmark_bundled():
    test_sets = [
        ("face5", DATA / "lfwnet/testImageList.txt"),
        ("face5", DATA / "lfwnet/testing.txt"),
        ("face68", link_common_subset()),
    ]
    for model, truth in test_sets:
        paths = [item.path for item in read_landmarks(truth)]
        run_facecli("predict-landmarks", write_path_list("photos.txt", paths), "--model", model, "-o", "points.csv")
        metrics = run_and_load_metrics(
            "eval-landmarks", "points.csv", "--truth", truth, "--worst", f"worst-{truth.stem}.png"
        )
        metrics["ms_per_face"] = measure_latency_ms(model, paths[:100])
        print_metrics(
            f"{model} on {truth.name}",
            metrics,
            "nme_without_gross",
            "nme",
            "faces",
            "missed",
            "gross_errors",
            "failure_rate",
            "ms_per_face",
        )


def measure_latency_ms(model, paths):
    """Return the median milliseconds per face for cropping and inference, on one core, without decoding."""
    stage = LandmarkStage(model)
    times = []
    for image in map(LazyImage.read, paths):
        if face := DetectionStage().detect_faces(image)[:1]:
            stage([image], [face], "cpu")
            start = time.perf_counter()
            stage([image], [face], "cpu")
            times.append(time.perf_counter() - start)
    return 1000 * float(np.median(times))


def benchmark_kaggle():
    for name, directories, partial_fraction in ("train", TRAINING_300W, 0.7), ("test", COMMON_300W, 0):
        run_facecli(
            "prepare-keypoints", write_keypoints_csv(f"{name}.csv", directories, partial_fraction), "-o", f"{name}.npz"
        )
    for arch in "conv", "mlp":
        usage = run_facecli("train-landmarks", "train.npz", "--arch", arch, "-o", f"{arch}.h5")
        print_metrics(
            arch,
            run_and_load_metrics("eval-landmarks", f"{arch}.h5", "--truth", "test.npz") | vars(usage),
            "rmse",
            "seconds",
        )


def benchmark_loss_terms():
    """Train on LFPW and HELEN, and validate on AFW's harder poses. This selects a default, so it uses no test set."""
    for name, directories in ("easy.lmdb", TRAINING_300W[:2]), ("hard.lmdb", TRAINING_300W[2:]):
        run_facecli("build-lmdb", *directories, "--size", 256, "--margin", 0.4, "--quality", 90, "-o", name)
    arguments = ["train-landmarks", "easy.lmdb", "--val", "hard.lmdb", "--input-size", 64]
    arguments += ["--epochs", 70, "--batch-size", 64, "--lr", 0.005]
    for options in [], ["--structure-weight", 1], ["--context-weight", 0.1]:
        errors = [
            run_and_load_metrics(*arguments, *options, "--seed", seed, "-o", "term.h5")["nme"] for seed in range(3)
        ]
        print_metrics(" ".join(map(str, options)) or "plain", {"nme": np.mean(errors), "deviation": np.std(errors)})


run_benchmarks(benchmark_bundled, benchmark_kaggle, benchmark_loss_terms)
