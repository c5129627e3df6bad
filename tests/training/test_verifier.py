"""`train-verifier`: model selection, and the accuracy of its reported metrics on unseen identities."""

from pathlib import Path

import keras
import numpy as np
import pytest
from scipy.stats import multivariate_normal

from facecli.core.records import Faces, MediaItem
from facecli.evaluation.roc import Roc
from facecli.io.embeddings import write_embeddings
from facecli.recognition.similarity import l2_normalize
from facecli.training.data.splits import split_pairs_into_folds
from facecli.training.plda import Plda
from facecli.training.tasks.verifier_baseline import PairLabels, select_baseline
from tests.helpers import (
    make_uncalibrated_spec,
    read_rows,
    run_and_parse_csv,
    run_and_parse_metrics,
    run_command,
    write_rows,
)


def write_pairs(name, paths, embeddings, first, second, is_genuine):
    photos = [
        MediaItem(path, faces=Faces.of([0, 0, 9, 9], embedding=[embedding]))
        for path, embedding in zip(paths, embeddings, strict=True)
    ]
    write_embeddings(Path(f"{name}.h5"), make_uncalibrated_spec("euclidean", -8), embeddings.shape[1], photos)
    write_rows(
        f"{name}.csv", ["path1", "path2", "same"], zip(paths[first], paths[second], is_genuine.astype(int), strict=True)
    )
    return [f"{name}.csv", "--embeddings", f"{name}.h5"]


def write_disjoint_pairs(name, first, second, is_genuine):
    """Write pairs that share no identity."""
    paths = np.array([f"{name}{row}.jpg" for row in range(2 * len(is_genuine))])
    return write_pairs(
        name, paths, np.vstack([first, second]), slice(len(is_genuine)), slice(len(is_genuine), None), is_genuine
    )


def write_noisy_pairs(name, rng, pair_count):
    """Write `pair_count` pairs in which 8 of the 16 dimensions are dominated by noise."""
    is_genuine = rng.random(pair_count) < 0.36
    first = rng.normal(size=(pair_count, 16))
    identity_centers = np.where(is_genuine[:, None], first, rng.normal(size=(pair_count, 16)))
    return write_disjoint_pairs(
        name, first, identity_centers + rng.normal(size=(pair_count, 16)) * np.repeat([0.3, 3], 8), is_genuine
    )


def write_isotropic_pairs(name, rng, identity_count, dimensions, noise_std):
    """Write 4,000 pairs, with ten photos per identity. The noise is isotropic, so the distance is already optimal."""
    identity_centers = rng.normal(size=(identity_count, 1, dimensions))
    embeddings = identity_centers + rng.normal(0, noise_std, (identity_count, 10, dimensions))
    photo_count = 10 * identity_count
    is_genuine = np.arange(4000) % 2 == 0
    first = rng.integers(photo_count, size=4000)
    genuine_indices = first // 10 * 10 + (first + rng.integers(1, 10, 4000)) % 10
    second = np.where(is_genuine, genuine_indices, (first + rng.integers(10, photo_count - 9, 4000)) % photo_count)
    paths = np.array([f"{name}{row // 10}/{row}.jpg" for row in range(photo_count)])
    return write_pairs(name, paths, embeddings.reshape(-1, dimensions), first, second, is_genuine)


@pytest.mark.parametrize("options", [[], ["--no-rbf", "--slices", 2]])
def test_verifier_outperforms_distance_and_is_symmetric(options):
    rng = np.random.default_rng(0)
    training_arguments = write_noisy_pairs("train", rng, 1500)
    test_arguments = write_noisy_pairs("test", rng, 500)
    run_command("train-verifier", *training_arguments, "-o", "v.h5", "--lr", 0.01, "--epochs", 15, *options)
    verifier_metrics = run_and_parse_metrics("verify-pairs", *test_arguments, "--verifier", "v.h5", "-o", "scores.csv")
    assert (
        verifier_metrics["accuracy"]
        > run_and_parse_metrics("verify-pairs", *test_arguments)["cross_validated_accuracy"] + 0.15
    )
    write_rows("test.csv", ["path2", "path1"], [[row["path1"], row["path2"]] for row in read_rows("scores.csv")])
    swapped_rows = run_and_parse_csv("verify-pairs", *test_arguments, "--verifier", "v.h5")
    assert [row["score"] for row in swapped_rows] == [row["score"] for row in read_rows("scores.csv")]
    layers = {type(layer).__name__ for layer in keras.models.load_model("v.h5").layers}
    assert "NeuralTensor" in layers and ("RadialBasis" in layers) == (not options)


def test_network_is_selected_when_it_outperforms_plda():
    def write_opposite_pairs(name, rng):
        is_genuine = np.arange(2000) % 2 == 0
        (first, other) = rng.normal(size=(2, 2000, 8))
        second = np.where(is_genuine[:, None], first * rng.choice([-1, 1], (2000, 1)), other)
        return write_disjoint_pairs(name, first, second + rng.normal(0, 0.1, first.shape), is_genuine)

    rng = np.random.default_rng(0)
    training_arguments = write_opposite_pairs("train", rng)
    test_arguments = write_opposite_pairs("test", rng)
    training_metrics = run_and_parse_metrics(
        "train-verifier", *training_arguments, "-o", "v.h5", "--lr", 0.02, "--epochs", 20
    )
    test_accuracy = run_and_parse_metrics("verify-pairs", *test_arguments, "--verifier", "v.h5")["accuracy"]
    assert training_metrics["method"] == "network" and test_accuracy > training_metrics["distance_accuracy"] + 0.15
    assert training_metrics["accuracy"] == pytest.approx(test_accuracy, abs=3 * training_metrics["standard_error"])


def test_reported_accuracy_is_not_inflated_by_overfitting():
    rng = np.random.default_rng(0)
    training_arguments = write_isotropic_pairs("train", rng, 30, 64, 1.5)
    test_arguments = write_isotropic_pairs("test", rng, 400, 64, 1.5)
    training_metrics = run_and_parse_metrics("train-verifier", *training_arguments, "-o", "v.h5", "--epochs", 3)
    test_accuracy = run_and_parse_metrics("verify-pairs", *test_arguments, "--verifier", "v.h5")["accuracy"]
    assert training_metrics["standard_error"] < 0.025
    assert training_metrics["accuracy"] == pytest.approx(test_accuracy, abs=2 * training_metrics["standard_error"])
    assert test_accuracy > run_and_parse_metrics("verify-pairs", *test_arguments)["cross_validated_accuracy"] - 0.01


def test_verifier_is_balanced_when_split_drops_impostor_pairs():
    pairs = write_isotropic_pairs("faces", np.random.default_rng(0), 200, 16, 1.5)
    run_command("train-verifier", *pairs, "--val-fraction", 0.3, "--epochs", 1, "-o", "v.h5")
    result_rows = run_and_parse_csv("verify-pairs", *pairs, "--verifier", "v.h5")
    assert np.mean([row["match"] == "1" for row in result_rows]) == pytest.approx(0.5, abs=0.08)


@pytest.mark.parametrize("identity_count", [2, 3])
def test_too_few_identities_give_distance_and_no_metrics(identity_count):
    pairs = write_isotropic_pairs("few", np.random.default_rng(0), identity_count, 8, 1)
    stderr = run_command("train-verifier", *pairs, "-o", "v.h5", "--epochs", 1).stderr
    assert "too few people" in stderr and "plain distance" in stderr and "distance_accuracy" not in stderr


def test_higher_confidence_and_unvalidated_network_are_not_gains():
    pairs = write_isotropic_pairs("easy", np.random.default_rng(0), 40, 64, 0.1)
    for validation_fraction in 0.2, 0:
        training_metrics = run_and_parse_metrics(
            "train-verifier", *pairs, "-o", "v.h5", "--epochs", 3, "--val-fraction", validation_fraction
        )
        assert (training_metrics["method"], training_metrics["accuracy"]) == ("distance", 1)


def test_initial_model_is_kept_and_reports_no_accuracy():
    rng = np.random.default_rng(0)
    large_set_arguments, small_set_arguments, test_arguments = (
        write_noisy_pairs(name, rng, count) for name, count in (("many", 1500), ("few", 40), ("test", 500))
    )
    run_command("train-verifier", *large_set_arguments, "-o", "first.h5", "--epochs", 1)
    assert "accuracy" not in run_and_parse_metrics(
        "train-verifier", *small_set_arguments, "--init", "first.h5", "-o", "second.h5", "--epochs", 1
    )
    first, second = (
        run_and_parse_metrics("verify-pairs", *test_arguments, "--verifier", name) for name in ("first.h5", "second.h5")
    )
    assert second["accuracy"] == pytest.approx(first["accuracy"], abs=0.01)


def test_dominant_identity_has_bounded_weight():
    first, second = np.random.default_rng(0).normal(size=(2, 30, 4))
    identities = np.arange(30)
    repeated_indices = np.append(np.arange(30), [0] * 500)
    balanced, imbalanced = (
        Plda.fit(first[rows], second[rows], identities[rows], 1) for rows in (identities, repeated_indices)
    )
    np.testing.assert_allclose(imbalanced.compute_scores(first, second), balanced.compute_scores(first, second))
    correctness = np.append(np.ones(30), np.zeros(500))
    assert PairLabels(correctness > 0, np.tile(repeated_indices, (2, 1)).T).compute_standard_error(correctness) > 0.5


@pytest.mark.parametrize("is_anisotropic", [False, True])
def test_baseline_is_distance_unless_plda_is_better(is_anisotropic):
    rng = np.random.default_rng(0)
    is_genuine = np.arange(2000) % 2 == 0
    first, other = l2_normalize(rng.normal(size=(2, 2000, 16)))
    noise = rng.normal(0, 0.25, (2000, 16)) * np.where(np.arange(16) < 2, 6 if is_anisotropic else 1, 1)
    second = l2_normalize(np.where(is_genuine[:, None], first, other) + noise)
    labels = PairLabels(is_genuine, np.column_stack([np.arange(2000), np.arange(2000) + 2000 * ~is_genuine]))
    baseline = select_baseline(first[:1000], second[:1000], labels[np.arange(1000)], 0)
    logits = baseline.fit(first[:1000], second[:1000], labels[np.arange(1000)]).compute_scores(first, second)
    distance_scores = -np.linalg.norm(first - second, axis=1)
    gain = (
        Roc.of(logits[1000:], is_genuine[1000:]).compute_auc()
        - Roc.of(distance_scores[1000:], is_genuine[1000:]).compute_auc()
    )
    assert gain > 0.01 if is_anisotropic else baseline.shrinkage is None


@pytest.mark.parametrize("identity_count", [4, 7, 50])
def test_each_pair_is_scored_once_without_its_identities(identity_count):
    identity_pairs = np.random.default_rng(0).integers(identity_count, size=(500, 2))
    splits = split_pairs_into_folds(identity_pairs, identity_pairs[:, 0] == identity_pairs[:, 1], 0)
    assert (sum(validation_mask for _, validation_mask in splits) == 1).all()
    assert all(
        training_mask.any() and set(identity_pairs[training_mask].flat).isdisjoint(identity_pairs[validation_mask].flat)
        for training_mask, validation_mask in splits
    )


def test_more_pairs_of_same_identities_do_not_shrink_standard_error():
    values = np.random.default_rng(0).normal(size=100)
    identity_pairs = np.tile(np.arange(100), (2, 1)).T
    labels = PairLabels(np.ones(100, bool), identity_pairs)
    repeated_indices = np.arange(5000) % 100
    assert labels.compute_standard_error(values) == pytest.approx(values.std(ddof=1) / np.sqrt(99))
    assert labels[repeated_indices].compute_standard_error(values[repeated_indices]) == pytest.approx(
        labels.compute_standard_error(values)
    )


def test_plda_scores_are_the_log_likelihood_ratio():
    rng = np.random.default_rng(0)
    identity_centers, first, second = rng.normal(size=(3, 500, 4)) @ rng.normal(size=(3, 4, 4))
    first = first + identity_centers + 5
    second = second + identity_centers + 5
    pairs = np.hstack([first, second])
    symmetric_pairs = np.vstack([pairs, np.hstack([second, first])])
    mean = symmetric_pairs.mean(axis=0)
    genuine_covariance = np.cov(symmetric_pairs.T, bias=True)
    impostor_covariance = np.kron(np.eye(2), genuine_covariance[:4, :4])
    genuine_log_likelihoods = multivariate_normal(mean, genuine_covariance).logpdf(pairs)
    expected_scores = genuine_log_likelihoods - multivariate_normal(mean, impostor_covariance).logpdf(pairs)
    np.testing.assert_allclose(
        Plda.fit(first, second, np.arange(500), 0).compute_scores(first, second), expected_scores, atol=1e-8
    )
