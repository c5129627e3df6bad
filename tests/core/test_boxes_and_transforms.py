"""Property tests of transforms, NMS, ROC curves, splits and atomic writes."""

import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from facecli.core import boxes, iou_and_nms, transforms
from facecli.core.iou_and_nms import OverlapMetric
from facecli.evaluation.roc import Roc
from facecli.io.atomic import atomic_path, write_bytes_atomically
from facecli.recognition.impostor_model import estimate_threshold_at_fmr
from facecli.recognition.similarity import get_top_k_indices
from facecli.training.data.splits import split_by_group

generators = st.integers(0, 2**32).map(np.random.default_rng)


def make_random_boxes(rng, count):
    return boxes.cxcywh_to_xyxy(rng.uniform(0, 200, (count, 2)), rng.uniform(5, 60, (count, 2)))


@given(generators, st.floats(-180, 180), st.floats(0.05, 20))
def test_fit_similarity_recovers_transform_and_skips_nan_landmarks(rng, degrees, scale):
    transform = transforms.make_translation(*rng.normal(0, 50, 2)) @ transforms.make_centered_similarity(
        100, degrees, scale
    )
    landmarks = rng.uniform(0, 100, (5, 2))
    transformed = transforms.transform_points(landmarks, transform)
    landmarks[0] = np.nan
    np.testing.assert_allclose(transforms.fit_similarity(landmarks, transformed), transform, atol=1e-6)


def test_fit_similarity_returns_none_for_coincident_landmarks():
    assert transforms.fit_similarity(np.ones((5, 2)), np.arange(10.0).reshape(5, 2)) is None


@given(st.floats(-180, 180), st.floats(0.1, 2), st.booleans())
def test_warp_image_agrees_with_transform_points(degrees, scale, mirror):
    peak = np.array([217.0, 180.0])
    y, x = np.indices((403, 401))
    image = np.exp(-((x - peak[0]) ** 2 + (y - peak[1]) ** 2) / 300).astype(np.float32)
    transform = transforms.make_centered_similarity(256, degrees, scale, mirror=mirror) @ transforms.make_translation(
        -80, -60
    )
    crop = transforms.warp_image(image, transform, 256)
    centroid = (np.indices(crop.shape)[::-1] * crop).sum(axis=(1, 2)) / crop.sum()
    np.testing.assert_allclose(centroid, transforms.transform_points(peak, transform), atol=0.1)


def test_downscaling_does_not_alias():
    stripes = np.tile(np.uint8([0, 255]), (800, 400))
    crop = transforms.warp_image(stripes, transforms.make_crop_transform(np.array([100, 100, 700, 700]), 47), 47)
    assert np.abs(crop.astype(int) - 127).max() < 30


@given(generators, st.integers(0, 300), st.floats(0.05, 0.9))
def test_nms_matches_reference_greedy_implementation(rng, count, threshold):
    candidates = make_random_boxes(rng, count)
    scores = rng.random(count).round(2)
    iou = iou_and_nms.compute_iou(candidates, candidates)
    expected = []
    for index in np.argsort(-scores, kind="stable"):
        if (iou[index, expected] <= threshold).all():
            expected.append(index)
    assert iou_and_nms.non_max_suppression(candidates, scores, threshold).tolist() == expected


def test_iou_matches_precomputed_values():
    first = np.array([[0, 0, 10, 10]])
    second = np.array([[5, 0, 15, 10], [2, 2, 4, 4], [20, 20, 30, 30]])
    np.testing.assert_allclose(iou_and_nms.compute_iou(first, second), [[1 / 3, 0.04, 0]])
    np.testing.assert_allclose(
        iou_and_nms.compute_iou(first, second, overlap_metric=OverlapMetric.IOMIN), [[0.5, 1, 0]]
    )


@given(generators, st.integers(2, 200), st.integers(0, 3))
def test_roc_matches_scikit_learn_with_tied_scores(rng, count, decimals):
    truth = np.r_[True, False, rng.random(count) < 0.4]
    scores = (rng.normal(size=len(truth)) + truth).round(decimals)
    roc = Roc.of(scores, truth)
    false_rate, recall, _ = metrics.roc_curve(truth, scores, drop_intermediate=False)
    np.testing.assert_allclose([roc.false_positive_rate, roc.recall], [false_rate, recall])
    assert roc.compute_auc() == pytest.approx(metrics.roc_auc_score(truth, scores))
    assert roc.compute_average_precision() >= metrics.average_precision_score(truth, scores) - 1e-12
    best = max(metrics.accuracy_score(truth, scores >= threshold) for threshold in [*scores, np.inf])
    assert metrics.accuracy_score(truth, scores >= roc.find_best_threshold()) == best


def test_roc_metrics_for_separable_and_constant_scores():
    truth = np.array([True, True, False, False])
    separable = Roc.of(np.array([0.9, 0.8, 0.2, 0.1]), truth)
    tied = Roc.of(np.ones(4), truth)
    assert (
        separable.compute_auc(),
        separable.compute_equal_error_rate(),
        separable.find_best_threshold(),
        separable.compute_average_precision(),
    ) == (1, 0, 0.5, 1)
    assert (tied.compute_auc(), tied.compute_equal_error_rate(), tied.get_recall_at(0)) == (0.5, 0.5, 0)


@given(generators, st.integers(10, 500).map(lambda per_mille: per_mille / 1000))
def test_threshold_does_not_exceed_target_fmr(rng, fmr):
    impostor_scores = rng.normal(size=300).round(1)
    assert np.mean(impostor_scores >= estimate_threshold_at_fmr(impostor_scores, fmr)) <= fmr


@given(generators, st.integers(1, 9000))
def test_top_k_indices_match_full_sort(rng, column_count):
    scores = rng.random((3, column_count))
    np.testing.assert_array_equal(get_top_k_indices(scores, 5), np.argsort(-scores)[:, :5])


@given(generators, st.floats(0, 0.9))
def test_split_keeps_groups_disjoint(rng, fraction):
    groups = rng.integers(0, 20, 100)
    training_indices, validation_indices = split_by_group(groups, fraction, 0)
    assert len(training_indices) and len(training_indices) + len(validation_indices) == 100
    assert not set(groups[training_indices]) & set(groups[validation_indices])


@pytest.mark.parametrize(
    ("count", "fraction", "expected"), [(0, 0.5, 0), (3, 0.5, 0), (5, 0, 0), (5, 0.01, 2), (5, 0.9, 3), (50, 0.1, 5)]
)
def test_split_respects_min_group_count_or_leaves_validation_empty(count, fraction, expected):
    assert len(split_by_group(np.arange(count), fraction, 0, min_groups=2)[1]) == expected


def test_failed_atomic_write_preserves_original_and_removes_temporary_file():
    target = Path("out.txt")
    target.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_path(target) as temporary_path:
        temporary_path.write_text("half")
        raise KeyboardInterrupt
    assert list(Path().iterdir()) == [target]
    assert target.read_text() == "old"


def test_atomic_write_calls_fsync_before_replace(monkeypatch):
    events = []
    replace = os.replace
    monkeypatch.setattr(os, "fsync", lambda file: events.append(os.fstat(file).st_size))
    monkeypatch.setattr(os, "replace", lambda *paths: (events.append("replace"), replace(*paths)))
    Path("a.bin").touch()
    write_bytes_atomically(Path("a.bin"), b"12345", flush=False)
    assert events == [5, "replace"]
