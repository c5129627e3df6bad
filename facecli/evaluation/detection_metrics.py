"""Metrics of detections against box annotations, and of a classifier against labeled windows."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from facecli.core import boxes, iou_and_nms
from facecli.core.records import Array, Boxes, Faces
from facecli.evaluation.roc import Roc
from facecli.io.datasets.box_annotations import Annotation

type AnnotatedDetections = list[tuple[Annotation, Faces]]  # each annotated image with its detections
TARGET_FPPI = 0.1  # false positives per image
LOOSE_IOU_THRESHOLD = 0.4  # lets a detector's box match the box around a whole head
ELLIPSE_COLUMN_COUNT = 256


def compute_window_metrics(prob: Array, target: Array, threshold: float) -> tuple[dict[str, Any], Roc]:
    """Return the metrics and ROC of `prob` against the binary `target`, both of shape (N,)."""
    roc = Roc.of(prob, target)
    best_threshold = roc.find_best_threshold()
    return {
        "windows": len(prob),
        "accuracy": float(np.mean((prob >= threshold) == target)),
        "auc": roc.compute_auc(),
        "threshold": threshold,
        "best_threshold": best_threshold,
        "best_accuracy": float(np.mean((prob >= best_threshold) == target)),
    }, roc


def compute_detection_metrics(
    annotated_detections: AnnotatedDetections,
    iou_threshold: float,
    subsets: dict[str, dict[str, Array]],
    threshold: float = 0,
) -> tuple[dict[str, Any], Roc]:
    """Return the metrics and ROC. `subsets` maps each WIDER subset's name to its face indices by image name.

    `precision`, `recall` and `false_positives` count the detections that reach `threshold`. The others use them all.
    """
    roc = match_detections(annotated_detections, iou_threshold)
    operating_index = np.flatnonzero(roc.thresholds >= np.float32(threshold))[-1]
    max_false_positives = TARGET_FPPI * len(annotated_detections)
    metrics = {
        "photos": len(annotated_detections),
        "faces": roc.positive_count,
        "false_positives": int(roc.false_positives[operating_index]),
        "precision": float(roc.precision[operating_index]),
        "recall": float(roc.recall[operating_index]),
        "ap": roc.compute_average_precision(),
        "recall_at_0.1_fppi": match_detections(annotated_detections, LOOSE_IOU_THRESHOLD).get_recall_at(
            max_false_positives
        ),
    }
    if any(annotation.ellipses is not None for annotation, _ in annotated_detections):
        roc = match_detections(annotated_detections, 0.5, _compute_ellipse_iou)
        metrics |= {f"fddb_recall_at_{count}_fp": roc.get_recall_at(count) for count in (100, 500, 1000)}
    for name, indices_by_image in subsets.items():
        subset_detections = [
            (_restrict_to_subset(annotation, indices_by_image.get(Path(annotation.path).name, np.empty(0))), detections)
            for annotation, detections in annotated_detections
        ]
        metrics[f"ap_{name}"] = match_detections(subset_detections, 0.5, _compute_wider_iou).compute_average_precision()
    return metrics, roc


def _compute_box_iou(detected_boxes: Boxes, annotation: Annotation) -> Array:
    return iou_and_nms.compute_iou(detected_boxes, annotation.faces.box)


def match_detections(
    annotated_detections: AnnotatedDetections,
    iou_threshold: float,
    iou_function: Callable[[Boxes, Annotation], Array] = _compute_box_iou,
) -> Roc:
    """Match detections, by descending probability, to the annotated face with the highest IoU.

    Each face has at most one true positive. A detection that matches an ignored face is neither a true nor a false
    positive.
    """
    scores = [np.empty(0)]
    true_positive_masks = [np.empty(0, bool)]
    for annotation, detections in annotated_detections:
        ranked = detections[np.argsort(-detections.prob, kind="stable")]
        is_true_positive = np.zeros(len(ranked), bool)
        is_counted = np.ones(len(ranked), bool)
        if ranked and annotation.faces:
            ious = iou_function(ranked.box, annotation)
            (matched_indices,) = np.nonzero(ious.max(axis=1) >= iou_threshold)
            truth_indices = ious[matched_indices].argmax(axis=1)
            is_true_positive[matched_indices[np.unique(truth_indices, return_index=True)[1]]] = True
            is_counted[matched_indices] = ~annotation.is_ignored[truth_indices]
        scores.append(ranked.prob[is_counted])
        true_positive_masks.append(is_true_positive[is_counted])
    return Roc.of(
        np.concatenate(scores),
        np.concatenate(true_positive_masks),
        sum(int((~annotation.is_ignored).sum()) for annotation, _ in annotated_detections),
    )


def _restrict_to_subset(annotation: Annotation, face_indices: Array) -> Annotation:
    """Return `annotation` with every face outside `face_indices` ignored."""
    return Annotation(annotation.path, annotation.faces, ~np.isin(np.arange(len(annotation.faces)), face_indices))


def _compute_wider_iou(detected_boxes: Boxes, annotation: Annotation) -> Array:
    """Compute the IoU as WIDER's evaluation does, counting both end pixels of each side."""
    end_pixel = np.array([0, 0, 1, 1])
    return iou_and_nms.compute_iou(detected_boxes + end_pixel, annotation.faces.box + end_pixel)


def _compute_ellipse_iou(detected_boxes: Boxes, annotation: Annotation) -> Array:
    """Compute the IoU of boxes and FDDB ellipses by integrating over thin columns of each ellipse."""
    if annotation.ellipses is None:
        return _compute_box_iou(detected_boxes, annotation)
    major, minor, angle, x, y = annotation.ellipses.T[..., None]
    half_width = boxes.get_box_sizes(annotation.faces.box)[:, :1] / 2
    column_offsets = (np.arange(ELLIPSE_COLUMN_COUNT) + 0.5) / ELLIPSE_COLUMN_COUNT * 2 - 1
    columns = x + column_offsets * half_width
    center_y = y + column_offsets * (major**2 - minor**2) * np.sin(angle) * np.cos(angle) / half_width
    half_height = major * minor / half_width * np.sqrt(1 - column_offsets**2)
    left, top, right, bottom = detected_boxes.T[..., None, None]
    heights = (np.minimum(bottom, center_y + half_height) - np.maximum(top, center_y - half_height)).clip(0)
    intersection = (heights * ((left <= columns) & (columns <= right)) * 2 * half_width / ELLIPSE_COLUMN_COUNT).sum(
        axis=-1
    )
    return intersection / (
        boxes.get_box_sizes(detected_boxes).prod(axis=1)[:, None] + np.pi * (major * minor).T - intersection
    )
