"""verify-pairs and its metrics."""

from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from facecli.core.pairs import Pair
from facecli.evaluation.verification_metrics import compute_verification_metrics
from tests.helpers import (
    list_images_by_identity,
    read_rows,
    run_and_parse_csv,
    run_and_parse_metrics,
    run_command,
    run_expecting_error,
    save_image,
    write_rows,
)


@pytest.fixture
def pairs_file(identity_directory):
    photos = [
        (name, path) for name, paths in list_images_by_identity(identity_directory, 3).items() for path in paths[:3]
    ]
    rows = [
        [first_path, second_path, int(first_label == second_label), "odd" if int(first_label[1:]) % 2 else "even"]
        for (first_label, first_path), (second_label, second_path) in combinations(photos, 2)
    ]
    return write_rows("pairs.csv", ["path1", "path2", "same", "group"], rows)


def test_two_photos_give_a_score_and_a_match_decision(collins_image, hopper_image):
    save_image(collins_image, "a.jpg")
    save_image(collins_image.rotate(12).reduce(2), "b.jpg")
    save_image(hopper_image, "c.jpg")
    (genuine,) = run_and_parse_csv("verify-pairs", "a.jpg", "b.jpg")
    (impostor,) = run_and_parse_csv("verify-pairs", "a.jpg", "c.jpg")
    assert (genuine["match"], impostor["match"]) == ("1", "0") and float(genuine["score"]) > 0.7 > 0.2 > float(
        impostor["score"]
    )
    assert run_and_parse_csv("verify-pairs", "a.jpg", "b.jpg", "--threshold", 0.99)[0]["match"] == "0"


def test_stored_embeddings_give_the_same_scores_as_photos(pairs_file, embeddings_path):
    metrics = run_and_parse_metrics("verify-pairs", pairs_file, "-o", "direct.csv", "--plot", "roc.png")
    run_command("verify-pairs", pairs_file, "--embeddings", embeddings_path, "-o", "stored.csv")
    assert read_rows("direct.csv") == read_rows("stored.csv")
    assert [row["path2"] for row in read_rows("direct.csv")] == [row["path2"] for row in read_rows(pairs_file)]
    assert metrics["accuracy"] > 0.99 and metrics["auc"] > 0.995 and metrics["tar_at_far_0.001"] > 0.9
    assert Image.open("roc.png").width > 500


def test_invalid_photos_affect_only_their_own_pairs(hopper_image, faceless_image):
    content = Path(save_image(hopper_image, "good.jpg")).read_bytes()
    save_image(faceless_image, "cup.jpg")
    Path("cut.jpg").write_bytes(content[:3000])
    Path("empty.jpg").touch()
    invalid_rows = [
        ["good.jpg", name, same] for name, same in (("cup.jpg", 0), ("cut.jpg", 0), ("empty.jpg", 1), ("gone.jpg", 0))
    ]
    write_rows("pairs.csv", ["path1", "path2", "same"], [*invalid_rows, *[["good.jpg", "good.jpg", 1]] * 19_996])
    metrics = run_and_parse_metrics("verify-pairs", "pairs.csv", "-o", "scores.csv")
    assert (metrics["no_verdict"], metrics["accuracy"]) == (4, 19_996 / 20_000)
    assert [(row["score"], row["match"], row["status"][:7]) for row in read_rows("scores.csv")[:2]] == [
        ("", "", "no face"),
        ("", "", "unreada"),
    ]
    assert (
        run_and_parse_csv("verify-pairs", "good.jpg", "cup.jpg", "--whole-photo")[0]["status"] == "low quality (path2)"
    )
    assert (
        run_and_parse_csv("verify-pairs", "good.jpg", "cup.jpg", "--whole-photo", "--min-quality", 0)[0]["match"] == "0"
    )


def test_far_sets_the_threshold_and_rates_are_reported_per_group(pairs_file, embeddings_path, identity_directory):
    metrics = run_and_parse_metrics(
        "verify-pairs", pairs_file, "--embeddings", embeddings_path, "--far", 0.01, "-o", "scores.csv"
    )
    assert 0.009 < metrics["far"] <= 0.01
    odd_matches = [
        row["match"] == "1" for row in read_rows("scores.csv") if (row["same"], row["group"]) == ("0", "odd")
    ]
    assert metrics["groups"]["odd"]["far"] == pytest.approx(np.mean(odd_matches))
    pair_metrics = run_and_parse_metrics(
        "verify-pairs", *sorted((identity_directory / "s2").iterdir())[:2], "--far", 0.01, "--known", embeddings_path
    )
    assert pair_metrics["threshold"] == pytest.approx(metrics["threshold"], abs=0.02)


def test_far_without_labels_uses_the_calibration_within_its_range(identity_directory):
    photo_pair = sorted((identity_directory / "s2").iterdir())[:2]
    lenient, default, strict = (
        run_and_parse_metrics("verify-pairs", *photo_pair, "--far", far)["threshold"] for far in (1e-2, 1e-4, 1e-6)
    )
    assert lenient < default == run_and_parse_metrics("verify-pairs", *photo_pair)["threshold"] < strict
    assert "is measured down to" in run_expecting_error("verify-pairs", *photo_pair, "--far", 1e-9)


def test_too_few_impostor_pairs_for_a_rate_are_reported(pairs_file, embeddings_path):
    Path("few.csv").write_text("".join(Path(pairs_file).read_text().splitlines(keepends=True)[:21]))
    assert "too few" in run_expecting_error("verify-pairs", "few.csv", "--far", 1e-4)
    metrics = run_and_parse_metrics("verify-pairs", "few.csv", "--embeddings", embeddings_path)
    assert metrics["tar_at_far_0.0001"] is None and "too few" in metrics["note"]
    run_command(
        "verify-pairs", "few.csv", "--embeddings", embeddings_path, "--require", "tar_at_far_0.0001>=0", status=3
    )


def test_cross_validation_selects_the_threshold_on_the_other_folds():
    # Each fold is separable, but not at the other fold's threshold.
    scores = {0: [(0.9, True), (0.7, False)], 1: [(0.3, True), (0.1, False)]}
    pairs = [Pair("a", "b", same, "", fold, score, True) for fold, samples in scores.items() for score, same in samples]
    assert compute_verification_metrics(pairs, 0.5)[0]["cross_validated_accuracy"] == 0.5


@pytest.mark.parametrize("options", [("--threshold", 0.999), ("--threshold", -1), ("--far", 0.5)])
def test_accuracy_requirement_applies_to_written_decisions(pairs_file, embeddings_path, options):
    command = "verify-pairs", pairs_file, "--embeddings", embeddings_path, *options, "-o", "scores.csv"
    metrics = run_and_parse_metrics(*command, "--require", "cross_validated_accuracy>=0.99")
    expected_accuracy = np.mean([row["match"] == row["same"] for row in read_rows("scores.csv")])
    assert metrics["accuracy"] == metrics["accuracy_at_threshold"] == pytest.approx(expected_accuracy)
    run_command(*command, "--require", "accuracy>=0.99", status=3)


def test_cross_validated_accuracy_is_omitted_without_both_classes():
    metrics, _ = compute_verification_metrics([Pair("a", "b", True, score=0.4, match=False)] * 20, 0.5)
    assert metrics["accuracy"] == 0 and "cross_validated_accuracy" not in metrics


def test_verification_is_accurate_on_lfw_sample(shared_data_directory):
    metrics = run_and_parse_metrics(
        "verify-pairs", shared_data_directory / "lfw/sample-pairs.txt", "--images", shared_data_directory / "lfw/sample"
    )
    assert metrics["accuracy"] >= 0.98 and metrics["no_verdict"] == 0
