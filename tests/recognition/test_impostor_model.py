"""Embedder calibration, and the FPIR that identification thresholds achieve."""

from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from facecli.core.embeddings import Embeddings
from facecli.core.errors import FacecliError
from facecli.core.records import Faces, MediaItem
from facecli.embedding.lookup import find_embedder
from facecli.io.embeddings import write_embeddings
from facecli.recognition.classifier import Classifier
from facecli.recognition.clustering import cluster_embeddings
from facecli.recognition.enrollment import prepare_enrollment
from facecli.recognition.gallery import Gallery
from facecli.recognition.identification import identify_probes
from facecli.recognition.impostor_model import compute_score_per_decade, estimate_threshold_at_fmr, get_score_at_rate
from facecli.recognition.similarity import l2_normalize
from facecli.training.calibration import PairScores, calibrate_embedder
from facecli.training.data.calibration_set import CalibrationSet
from tests.helpers import (
    list_images_by_identity,
    load_stored_embeddings,
    make_uncalibrated_spec,
    run_and_parse_csv,
    run_and_parse_metrics,
    run_command,
    run_expecting_error,
)
from tests.tiny_embedder import write_embedder

DIMENSIONS = 64


def make_synthetic_faces(rng, centroids, faces_per_identity):
    identity_ids = np.arange(len(centroids)).repeat(faces_per_identity)
    embeddings = centroids[identity_ids] + rng.normal(0, 0.4, (len(identity_ids), DIMENSIONS))
    return Faces.of(
        [[0, 0, 99, 99]] * len(identity_ids),
        label=[f"p{identity_id}" for identity_id in identity_ids],
        embedding=embeddings,
    )


@pytest.fixture(scope="module")
def spec():
    rng = np.random.default_rng(0)
    uncalibrated_spec = make_uncalibrated_spec("cosine", 0.5)
    faces = make_synthetic_faces(rng, rng.normal(size=(2000, DIMENSIONS)), 2)
    return replace(
        uncalibrated_spec,
        calibration=calibrate_embedder(uncalibrated_spec, CalibrationSet(faces.label, faces.embedding), None, "faces")[
            0
        ],
    )


def measure_tpir_and_fpir(spec, identity_count, far, shared_scale=0.0, trial_count=6):
    """Return the mean (TPIR, FPIR). `shared_scale` scales a component common to all identities, as in a family."""
    rates = []
    for rng in map(np.random.default_rng, range(1, trial_count + 1)):
        centroids = rng.normal(size=(identity_count + 3000, DIMENSIONS)) + shared_scale * rng.normal(size=DIMENSIONS)
        gallery = Gallery.enroll(spec, make_synthetic_faces(rng, centroids[:identity_count], 3))
        probes = make_synthetic_faces(rng, centroids, 1)
        labels = identify_probes([Classifier.from_gallery(gallery, far)], [probes], np.arange(len(probes))).labels
        rates.append(
            [
                np.mean(labels[:identity_count] == probes.label[:identity_count]),
                np.mean(labels[identity_count:] != "unknown"),
            ]
        )
    return np.mean(rates, axis=0)


@pytest.mark.parametrize("far", [0.01, 0.1])
@pytest.mark.parametrize("identity_count", [20, 100, 600])
def test_fpir_is_below_target_by_the_safety_margin_for_any_gallery_size(spec, identity_count, far):
    tpir, fpir = measure_tpir_and_fpir(spec, identity_count, far)
    assert tpir > 0.99 and far / 10 < fpir < far


@pytest.mark.parametrize("identity_count", [1, 2, 5])
def test_fpir_of_small_gallery_is_below_target_and_increases_with_it(spec, identity_count):
    strict_fpir, lenient_fpir = (measure_tpir_and_fpir(spec, identity_count, far)[1] for far in (0.01, 0.1))
    assert strict_fpir < 0.01 and 3 * strict_fpir < lenient_fpir < 0.1


@pytest.mark.parametrize("identity_count", [8, 30, 100])
def test_similar_identities_raise_the_threshold(spec, identity_count):
    tpir, fpir = measure_tpir_and_fpir(spec, identity_count, None, shared_scale=0.6)
    assert tpir > 0.95 and fpir < 0.02


def test_threshold_is_robust_to_outlier_impostor_scores(spec):
    rng = np.random.default_rng(0)
    gallery = Gallery.enroll(spec, make_synthetic_faces(rng, rng.normal(size=(400, DIMENSIONS)), 3))
    with_twins = replace(gallery, held_out_scores=np.append([0.8] * 8, gallery.held_out_scores))
    rise = Classifier.from_gallery(with_twins).threshold - Classifier.from_gallery(gallery).threshold
    assert 0 < rise < 1.1 * compute_score_per_decade(spec)


def test_mislabeled_faces_raise_the_threshold_by_less_than_a_decade(spec):
    rng = np.random.default_rng(0)
    faces = make_synthetic_faces(rng, rng.normal(size=(400, DIMENSIONS)), 4)
    swapped_labels = faces.label.copy()
    swapped_labels[:160:4] = np.roll(swapped_labels[:160:4], 1)
    mislabeled = faces.replace_columns(label=swapped_labels)
    paths = np.arange(len(faces)).astype(str).astype(object)
    clean_threshold = Classifier.from_confirmed(spec, faces).threshold
    for classifier in (
        Classifier.of(prepare_enrollment(Embeddings(spec, paths, paths, mislabeled, []))),
        Classifier.from_confirmed(spec, mislabeled),
    ):
        assert 0 < classifier.threshold - clean_threshold < compute_score_per_decade(spec)


def test_threshold_has_no_jump_as_the_gallery_grows(spec):
    """The mean over several galleries has the rule's discontinuities, but little of one gallery's sampling noise."""
    thresholds = []
    for rng in map(np.random.default_rng, range(6)):
        faces = make_synthetic_faces(rng, rng.normal(size=(60, DIMENSIONS)), 4)
        galleries = (Gallery.enroll(spec, faces[: 4 * count]) for count in range(1, 61))
        thresholds.append([Classifier.from_gallery(gallery).threshold for gallery in galleries])
    steps = np.abs(np.diff(np.mean(thresholds, axis=0))) / compute_score_per_decade(spec)
    expected_steps = np.diff(np.log10(np.arange(1, 61)))  # the FMR is about the FPIR divided by the gallery size
    assert (steps - expected_steps).max() < 0.3


@pytest.mark.parametrize("identity_count", [1, 2, 20, 200])
def test_lower_rate_accepts_a_subset_of_the_faces(spec, identity_count):
    rng = np.random.default_rng(0)
    centroids = rng.normal(size=(identity_count + 500, DIMENSIONS))
    gallery = Gallery.enroll(spec, make_synthetic_faces(rng, centroids[:identity_count], 3))
    probes = make_synthetic_faces(rng, centroids / 2, 2)
    photo_ids = np.arange(len(probes)) // 4
    results = [
        identify_probes([Classifier.from_gallery(gallery, far)], [probes], photo_ids)
        for far in (0.5, 0.1, 0.02, 0.01, 0.009, 0.005, 0.001)
    ]
    for lenient, strict in pairwise(results):
        np.testing.assert_array_equal(strict.labels[strict.named], lenient.labels[strict.named])
    assert results[-1].named.sum() < results[0].named.sum()


def test_large_gallery_measures_fpir_of_uncalibrated_embedder():
    assert 0.002 < measure_tpir_and_fpir(make_uncalibrated_spec("cosine", 0.1), 600, None)[1] < 0.01


def test_score_at_rate_is_an_order_statistic_unless_interpolated():
    scores = np.random.default_rng(0).permutation(100).astype(float)
    assert [get_score_at_rate(scores, rate) for rate in (0, 0.105, 1)] == [99, 89, 0]
    assert get_score_at_rate(scores, 0.5, interpolate=True) == 49.5
    assert np.sum(scores >= estimate_threshold_at_fmr(scores, 0.29)) == 29


def test_rate_below_the_calibrated_range_is_an_error(embeddings_path):
    assert "is measured down to" in run_expecting_error(
        "classify-faces", embeddings_path, "--gallery", embeddings_path, "--far", 1e-9
    )
    items = [
        MediaItem(f"{index}.jpg", faces=Faces.of([0, 0, 9, 9], label=[f"p{index}"], embedding=[[1, index]]))
        for index in (0, 9)
    ]
    write_embeddings(Path("bare.h5"), make_uncalibrated_spec("cosine", 0.5), 2, items)
    assert "no false match rate has been" in run_expecting_error(
        "classify-faces", "bare.h5", "--gallery", "bare.h5", "--far", 0.001
    )
    assert "calibrate the embedder" in run_command("classify-faces", "bare.h5", "--gallery", "bare.h5").stderr
    assert "measures rates down to" in run_expecting_error(
        "calibrate-embedder", embeddings_path, "--far", 1e-9, "-o", "e.h5"
    )


@pytest.mark.parametrize(("photo_count", "required_count"), [(5, 21), (200, 20)])
def test_calibration_on_six_people_is_an_error_with_the_required_count(spec, photo_count, required_count):
    rng = np.random.default_rng(0)
    centroids = rng.normal(size=(required_count, DIMENSIONS))
    faces = make_synthetic_faces(rng, centroids[:6], photo_count)
    with pytest.raises(
        FacecliError, match=f"of 6 people .* at least {required_count} people with {photo_count} photos"
    ):
        calibrate_embedder(spec, CalibrationSet(faces.label, faces.embedding), None, "faces")
    faces = make_synthetic_faces(rng, centroids, min(photo_count, 10))
    assert calibrate_embedder(spec, CalibrationSet(faces.label, faces.embedding), None, "faces")[1]["far"] == 0.001


def measure_fmr(name):
    embeddings = load_stored_embeddings(name)
    scores = PairScores.of(
        embeddings.spec, embeddings.faces.embedding, embeddings.faces.embedding, embeddings.faces.label
    )
    return np.mean(scores.impostor >= embeddings.spec.calibration.threshold), scores


@pytest.mark.parametrize("embedder", ["dlib", "tiny.onnx"])
def test_calibration_reaches_target_fmr_and_preserves_embeddings(identity_directory, embedder):
    write_embedder("tiny.onnx")
    metrics = run_and_parse_metrics(
        "calibrate-embedder", identity_directory, "--embedder", embedder, "--far", 0.003, "-o", "calibrated.h5"
    )
    run_command("embed", identity_directory, "--embedder", embedder, "-o", "before.h5")
    run_command("embed", identity_directory, "--embedder", "calibrated.h5", "-o", "after.h5")
    np.testing.assert_array_equal(
        load_stored_embeddings("before.h5").faces.embedding, load_stored_embeddings("after.h5").faces.embedding
    )
    assert measure_fmr("after.h5")[0] == pytest.approx(0.003, rel=0.1)
    photo_pair = next(iter(list_images_by_identity(identity_directory, 2).values()))[:2]
    stored_metrics = run_and_parse_metrics(
        "verify-pairs", *photo_pair, "--embeddings", "before.h5", "--embedder", "calibrated.h5"
    )
    assert (
        stored_metrics["threshold"]
        == metrics["threshold"]
        != load_stored_embeddings("before.h5").spec.calibration.threshold
    )
    # An uncalibrated embedder estimates quality from sharpness alone.
    assert (
        load_stored_embeddings("after.h5").spec.calibration.quality_weights
        != load_stored_embeddings("before.h5").spec.calibration.quality_weights
    )


def test_cohort_whitening_centers_impostor_scores_and_changes_the_embedder(identity_directory):
    embedder_options = ["--embedder", write_embedder("tiny.onnx")]
    run_command(
        "calibrate-embedder", identity_directory, *embedder_options, "--cohort", identity_directory, "-o", "white.h5"
    )
    run_command("embed", identity_directory, *embedder_options, "-o", "before.h5")
    run_command("embed", identity_directory, "--embedder", "white.h5", "-o", "after.h5")
    before, after = (measure_fmr(name)[1].impostor.mean() for name in ("before.h5", "after.h5"))
    assert abs(after) < before / 3
    assert "preprocessing differs" in run_expecting_error("cluster-faces", "before.h5", "after.h5")


def test_default_embedder_has_low_error_rates_and_records_its_provenance(embeddings_path):
    fmr, scores = measure_fmr(embeddings_path)
    assert fmr < 0.005
    assert np.mean(scores.genuine >= load_stored_embeddings(embeddings_path).spec.calibration.threshold) > 0.99
    assert find_embedder().provenance["started_from"] == f"edgeface-base ({find_embedder('edgeface-base').checksum})"
    assert {index["name"]: index["where"] for index in run_and_parse_csv("fetch-models", "--list")}[
        "faceid-large"
    ] == "bundled"


def test_score_normalization_lowers_scores_in_dense_regions(spec):
    rng = np.random.default_rng(0)
    centroids = l2_normalize(rng.normal(size=(100, DIMENSIONS)))
    centroids[:30] = l2_normalize(centroids[:30] + np.eye(DIMENSIONS)[0])  # 30 mutually similar identities
    faces = make_synthetic_faces(rng, 30 * centroids, 3)
    gallery = Gallery.enroll(spec, faces)
    dense_score, isolated_score = gallery.compute_scores(faces.embedding[[0, -1]]).max(axis=1)
    assert dense_score < isolated_score - 0.1


def test_centroid_is_weighted_by_quality(spec):
    faces = Faces.of([[0, 0, 9, 9]] * 2, label=["Ann"] * 2, embedding=np.eye(2), quality=[0.9, 0.3])
    centroids = Gallery.enroll(spec, faces).prototypes.centroids.means
    np.testing.assert_allclose(centroids, l2_normalize(np.array([[3.0, 1]])), atol=1e-6)


def test_threshold_for_two_face_cluster_rises_with_album_size(spec):
    spec = replace(
        spec, calibration=replace(spec.calibration, cluster_threshold=dict(spec.calibration.impostor_scores)[1e-3])
    )

    def is_pair_clustered(impostor_count):
        score = spec.calibration.cluster_threshold + 0.01
        embeddings = np.eye(impostor_count + 2, dtype=np.float32)
        embeddings[1, :2] = score, np.sqrt(1 - score**2)
        items = (
            MediaItem(str(index), faces=Faces.of([0, 0, 9, 9], embedding=[embedding]))
            for index, embedding in enumerate(embeddings)
        )
        return cluster_embeddings(Embeddings.of(spec, items), np.ones(len(embeddings), bool), None, 2)[0] == 0

    assert is_pair_clustered(5) and not is_pair_clustered(500)
