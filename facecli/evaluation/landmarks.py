"""Evaluating a landmark model or a points CSV against the ground truth."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from facecli.core.errors import FacecliError
from facecli.core.records import MediaItem
from facecli.detection.stage import DetectionStage
from facecli.evaluation.landmark_metrics import LandmarkComparison
from facecli.io.datasets.landmark_annotations import read_landmarks
from facecli.io.faces_csv import read_faces
from facecli.io.paths import get_path_key, infer_image_directory
from facecli.landmarks.cropping import fill_missing_boxes
from facecli.landmarks.dataset import KaggleDataset, is_dataset, iterate_original_samples, open_dataset, parse_image_id
from facecli.landmarks.predictor import LandmarkStage
from facecli.landmarks.scheme import load_scheme
from facecli.runtime.batch_runner import BatchRunner

TABLE_DESCRIPTION = "a points CSV (predict-landmarks writes one)"


def compare_landmarks(
    subject: str,
    truth_file: Path,
    images: Path | None,
    norm: str,
    scheme_file: Path | None,
    detection_stage: DetectionStage,
    runner: BatchRunner,
) -> LandmarkComparison:
    """Compare `subject`, a points CSV or a model, with `truth_file`. A model gets the true boxes where they exist."""
    is_table = Path(subject).suffix.lower() in (".csv", ".tsv", ".txt")
    predicted_items = read_faces(Path(subject), images, ["path", "x0"], TABLE_DESCRIPTION) if is_table else []
    get_key: Callable[[str], str] = get_path_key
    if is_dataset(truth_file):
        dataset = open_dataset(truth_file)
        true_items = [sample.to_media_item(sample.landmarks) for sample in iterate_original_samples(dataset)]
        scheme = dataset.scheme
        get_key = parse_image_id if isinstance(dataset, KaggleDataset) else get_key
        if not is_table:
            predicted_items = list(LandmarkStage(subject).load(runner.device).predict_dataset(dataset))
    else:
        true_items = read_landmarks(truth_file, images)
        if not images and not truth_file.is_dir() and not Path(true_items[0].path).exists():
            true_items = read_landmarks(
                truth_file,
                infer_image_directory(
                    truth_file, [item.path for item in true_items], [item.path for item in predicted_items]
                ),
            )
        scheme = load_scheme(true_items[0].detections.points.shape[1])
        if not is_table:
            predicted_items = list(
                runner.run([detection_stage, LandmarkStage(subject)], [_clear_landmarks(item) for item in true_items])
            )
        true_items = [replace(item, faces=fill_missing_boxes(item.detections)) for item in true_items]
    if {get_key(item.path) for item in true_items}.isdisjoint(get_key(item.path) for item in predicted_items):
        raise FacecliError(
            f"{subject}: none of its images is in {truth_file}; set `images=` to that file's image directory"
        )
    scheme = load_scheme(scheme.landmark_count, scheme_file) if scheme_file else scheme
    try:
        return LandmarkComparison.from_items(true_items, predicted_items, scheme, norm, get_key)
    except FacecliError as error:
        raise FacecliError(f"{truth_file}: {error}") from error


def _clear_landmarks(item: MediaItem) -> MediaItem:
    return replace(item, faces=item.detections.replace_columns(points=np.full((len(item.detections), 5, 2), np.nan)))
