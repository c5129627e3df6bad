"""Evaluation of a detector or a faces CSV against labeled windows or box annotations."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from facecli.core.errors import FacecliError
from facecli.core.records import MediaItem
from facecli.detection.sliding_window import WindowDetector
from facecli.detection.stage import DetectionStage, load_detector
from facecli.evaluation.detection_ground_truth import load_wider_subsets, pair_with_ground_truth
from facecli.evaluation.detection_metrics import compute_detection_metrics, compute_window_metrics
from facecli.evaluation.roc import Roc
from facecli.io.datasets.box_annotations import read_available_annotations
from facecli.io.datasets.windows import read_windows
from facecli.io.faces_csv import read_faces
from facecli.runtime.batch_runner import BatchRunner
from facecli.runtime.model_registry import load_cached


def evaluate_on_windows(model: str, truth_paths: Sequence[Path], device: str) -> tuple[dict[str, Any], Roc]:
    """Return the metrics and ROC of the window classifier `model` on the windows files `truth_paths`."""
    detector = load_detector(model, device)
    window_sets = [read_windows(path) for path in truth_paths]
    if not isinstance(detector, WindowDetector):
        raise FacecliError(f"{model}: only a vgg detector scores windows; pass box annotations as `truth=`")
    target = np.concatenate([windows.target[:, 0] for windows in window_sets])
    if len(np.unique(target)) < 2:
        raise FacecliError(f"{truth_paths[0]}: the windows must contain both faces and background")
    return compute_window_metrics(
        np.concatenate([detector.classify(windows.input) for windows in window_sets]), target, detector.threshold
    )


def evaluate_on_images(
    model_or_csv: str,
    truth_paths: Sequence[Path],
    images: Path | None,
    iou_threshold: float,
    subset_directory: Path | None,
    runner: BatchRunner,
) -> tuple[dict[str, Any], Roc]:
    """Return the metrics and ROC of a detector, or of the detections in a CSV, on the annotations `truth_paths`.

    A detector runs at a low threshold, so that the curve is complete.
    """
    if Path(model_or_csv).suffix.lower() in (".csv", ".tsv", ".txt"):
        items = read_faces(Path(model_or_csv), images)
        threshold = 0.0
    else:
        detector = load_cached(load_detector, model_or_csv, runner.device)
        threshold = detector.threshold
        items = list(
            runner.run(
                [DetectionStage(model_or_csv, min(threshold, detector.curve_threshold))],
                [MediaItem(annotation.path) for annotation in read_available_annotations(truth_paths, images)],
            )
        )
    return compute_detection_metrics(
        pair_with_ground_truth(items, truth_paths, images),
        iou_threshold,
        load_wider_subsets(truth_paths[0], subset_directory),
        threshold,
    )
