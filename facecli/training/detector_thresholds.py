"""Fitting a two-stage detector's thresholds on validation images."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from facecli.detection.interface import Detector
from facecli.detection.rotation import ROTATIONS, detect_reoriented
from facecli.detection.stage import DetectionStage
from facecli.detection.two_stage import TwoStageDetector
from facecli.evaluation.detection_metrics import LOOSE_IOU_THRESHOLD, AnnotatedDetections, match_detections
from facecli.io.datasets.box_annotations import Annotation
from facecli.io.images import LazyImage
from facecli.io.model_file import ModelFile
from facecli.training.data.detector_dataset import get_confident_mask

MAX_IMAGE_COUNT = 1000
FALSE_POSITIVE_COST = 2.0  # in missed faces; so at the threshold, two detections in three are faces
THRESHOLD_RANGE = (0.3, 0.95)  # bounds a fit on few images
ROTATED_QUANTILE = 0.99  # this fraction of rotated images have no detection that reaches `upright_confidence`
UPRIGHT_CONFIDENCE_RANGE = (0.95, 0.999)


def fit_thresholds(model: ModelFile, annotations: Sequence[Annotation]) -> dict[str, float]:
    """Return the settings `threshold` and `upright_confidence` for the quantized `model`, fitted on `annotations`."""
    detector = TwoStageDetector(model, "cpu", Path("the trained detector"))
    stage = DetectionStage(threshold=detector.curve_threshold)
    annotated_detections = []
    rotated_probs = []
    for index, annotation in enumerate(annotations[:: 1 + len(annotations) // MAX_IMAGE_COUNT]):
        image = LazyImage.read(annotation.path)
        config = stage.make_config(detector, image)
        truth = replace(annotation, is_ignored=~get_confident_mask(annotation))
        annotated_detections.append((truth, detector.detect(image, config)))
        rotated = detect_reoriented(detector, image, replace(config, threshold=0.5), ROTATIONS[index % len(ROTATIONS)])
        rotated_probs.append(rotated.prob.max(initial=0))
    upright_confidence = np.clip(np.quantile(rotated_probs, ROTATED_QUANTILE), *UPRIGHT_CONFIDENCE_RANGE)
    return {
        "threshold": round(find_detection_threshold(annotated_detections), 2),
        "upright_confidence": round(float(upright_confidence), 4),
    }


def find_detection_threshold(annotated_detections: AnnotatedDetections) -> float:
    """Return the threshold with the lowest cost of errors, midway between the two adjacent probabilities."""
    roc = match_detections(annotated_detections, LOOSE_IOU_THRESHOLD)
    best_index = int(np.argmax(roc.true_positives - FALSE_POSITIVE_COST * roc.false_positives))
    probs = np.append(np.minimum(roc.thresholds, 1), Detector.curve_threshold)
    return float(np.clip(probs[best_index : best_index + 2].mean(), *THRESHOLD_RANGE))
