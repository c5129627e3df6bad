"""The metrics of eval-detector, the thresholds that are fitted with them, and their annotations."""

import numpy as np
import pytest

from facecli.core.records import Faces
from facecli.evaluation.detection_metrics import compute_detection_metrics, compute_window_metrics
from facecli.io.datasets.box_annotations import Annotation, read_boxes
from facecli.training.detector_thresholds import find_detection_threshold


def test_window_accuracy_is_measured_at_reported_threshold():
    metrics, _ = compute_window_metrics(np.array([0.1, 0.2, 0.6, 0.7]), np.array([0, 0, 1, 1]), threshold=0.9)
    assert (metrics["threshold"], metrics["accuracy"]) == (0.9, 0.5)
    assert (metrics["best_threshold"], metrics["best_accuracy"]) == pytest.approx((0.4, 1))


def make_annotated_detections(true_probs, false_probs):
    """Return one image for each probability, with a detection that hits or misses its only face."""
    annotation = Annotation("a.jpg", Faces.of([0, 0, 10, 10]), np.zeros(1, bool))
    return [
        (annotation, Faces.of(box, prob=[prob]))
        for box, probs in (([0, 0, 10, 10], true_probs), ([50, 50, 60, 60], false_probs))
        for prob in probs
    ]


def test_average_precision_covers_the_whole_curve_and_precision_only_the_threshold():
    metrics, _ = compute_detection_metrics(make_annotated_detections([0.9, 0.7, 0.2], [0.5]), 0.5, {}, threshold=0.7)
    assert (metrics["precision"], metrics["recall"], metrics["false_positives"]) == (1, 0.5, 0)
    assert metrics["ap"] == pytest.approx(0.5 + 0.25 * 0.75)


@pytest.mark.parametrize(
    ("true_probs", "false_probs", "expected"),
    [([0.9, 0.8, 0.4], [0.6, 0.3], 0.7), ([0.99, 0.98], [], 0.5), ([0.1], [0.99], 0.95)],
)
def test_fitted_threshold_separates_faces_from_false_positives(true_probs, false_probs, expected):
    assert find_detection_threshold(make_annotated_detections(true_probs, false_probs)) == pytest.approx(expected)


def test_labelv2_gives_boxes_and_landmarks(tmp_path):
    rows = [
        "# 0--Parade/a b.jpg 100 80",
        "10 20 30 50 11 21 0 12 22 1 13 23 0 14 24 0 15 25 0",
        "1 2 3 4" + " -1" * 15,
        "5 6 7 8 1",
        "# c.jpg 10 10",
    ]
    (tmp_path / "labelv2.txt").write_text("\r\n".join(rows))
    first, second = read_boxes(tmp_path / "labelv2.txt")
    assert first.path.endswith("0--Parade/a b.jpg")
    assert first.faces.box[0].tolist() == [9.5, 19.5, 29.5, 49.5]
    assert first.faces.points[0, 1].tolist() == [11.5, 21.5]
    assert np.isnan(first.faces.points[1:]).all()
    assert first.is_ignored.tolist() == [False, False, True]
    assert not second.faces
