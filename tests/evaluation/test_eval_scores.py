"""eval-scores: its rates, confidence intervals, conditions and plot."""

import os
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binomtest

from benchmarks.interval_coverage import measure_coverage
from facecli.evaluation.confidence_intervals import Dyads
from facecli.io.score_tables import read_score_table
from tests.helpers import (
    FIXTURES,
    read_rows,
    run_and_parse_csv,
    run_and_parse_metrics,
    run_command,
    run_expecting_error,
    write_rows,
)


def evaluate_table(path, *arguments):
    return run_and_parse_metrics("eval-scores", path, *arguments)["tables"][str(path)]


@pytest.fixture
def grouped_table():
    """Per group, 100 genuine and 100 impostor pairs. At 0.5, the groups have 0 and 10 errors of each kind."""
    rows = [
        [group, same, 0.2 + 0.6 * (same != (index < error_count))]
        for group, error_count in (("East Asian", 0), ("age>=6.5", 10))
        for same in (0, 1)
        for index in range(100)
    ]
    return write_rows("grouped.csv", ["group", "same", "score"], rows)


def test_fnmr_at_fixed_fmr_counts_ties_and_unscored_pairs_as_rejected():
    rows = [[score, 0] for score in range(1, 1001)] + [[score, 1] for score in ("", 900, 950, 990, 995, *[2000] * 5)]
    metrics = evaluate_table(write_rows("plain.csv", ["score", "same"], rows))
    assert [metrics[f"fnmr_at_fmr_{fmr}"] for fmr in ("0.1", "0.01", "0.001", "0.0001")] == [0.2, 0.4, 0.5, None]
    assert metrics["fnmr_at_fmr_0.001_high"] == 1  # 1,000 pairs do not bound the threshold for that rate
    assert metrics["no_verdict"] == 1
    assert evaluate_table("plain.csv", "--far", 0.01)["fmr"] == 0.01
    assert "needs 10000" in run_expecting_error("eval-scores", "plain.csv", "--far", 0.0001)


def test_conditions_apply_to_named_groups_and_to_every_table(grouped_table):
    def require(condition, status, *other_tables):
        arguments = [grouped_table, *other_tables, "--threshold", 0.5, "--require", condition]
        return run_command("eval-scores", *arguments, status=status).stderr

    require("fmr==0.05", 0)
    require("groups.East Asian.fmr<=0", 0)
    require("groups.age>=6.5.fnmr==0.1", 0)
    assert "groups.age>=6.5.fmr is 0.1" in require("groups.*.fmr<=0.05", 3)
    require("groups.East Asian.fmr_high<=0.01", 3)
    assert "not measured" in require("groups.misspelled.fmr<=1", 3)
    worse_table = write_rows("worse.csv", ["score", "same"], [[0.9, 0], [0.9, 1]])
    assert "worse.csv.fmr is 1" in require("fmr<=0.05", 3, worse_table)
    assert "not measured" in require("groups.*.fmr<=1", 3, worse_table)
    require("tables.grouped.csv.fmr<=0.05", 0, worse_table)


def test_table_without_decisions_passes_no_condition_on_them(grouped_table):
    assert "--threshold" in run_command("eval-scores", grouped_table, "--require", "fmr<=1", status=3).stderr


def test_rates_equal_those_of_verify_pairs_and_groups_pass_through(identity_directory, embeddings_path):
    groups = [
        [directory.name.upper(), f"g{index % 2}"]
        for index, directory in enumerate(sorted(identity_directory.iterdir()))
    ]
    write_rows("groups.csv", ["label", "group"], groups)
    run_command("make-pairs", embeddings_path, "--groups", "groups.csv", "--per-person", 5, "-o", "pairs.csv")
    expected = run_and_parse_metrics(
        "verify-pairs", "pairs.csv", "--embeddings", embeddings_path, "--threshold", 0.15, "-o", "scores.csv"
    )
    metrics = evaluate_table("scores.csv", "-o", "rates.csv", "--plot", "det.svg")
    assert metrics["threshold"] == 0.15
    assert metrics["identities"] == len(
        {Path(row[key]).parent for row in read_rows("pairs.csv") for key in ("path1", "path2")}
    )
    assert list(metrics["groups"]) == ["g0", "g1"]
    for name, group in metrics["groups"].items():
        assert [group["fmr"], group["fnmr"]] == pytest.approx([expected["groups"][name][key] for key in ("far", "frr")])
    assert metrics["fmr_low"] < metrics["fmr"] < metrics["fmr_high"]
    assert "scores.csv, threshold 0.15" in Path("det.svg").read_text()


def test_released_score_table_is_evaluated_by_its_decisions():
    rows = read_rows(FIXTURES / "v2/scores.csv")
    expected = np.mean([row["match"] != "1" for row in rows if row["same"] == "1"])
    assert evaluate_table(FIXTURES / "v2/scores.csv")["fnmr"] == expected


def test_plot_names_each_table_literally(grouped_table):
    other_table = write_rows("_$a^$.csv", ["score", "same"], [[0.1, 0], [0.9, 1]])
    rows = run_and_parse_csv("eval-scores", grouped_table, other_table, "--threshold", 0.5, "--plot", "det.svg")
    assert {row["table"] for row in rows} == {"grouped.csv", "_$a^$.csv"}
    assert all(label in Path("det.svg").read_text() for label in ("grouped.csv", "_$a^$.csv", "East Asian"))


@pytest.mark.parametrize(
    "text",
    [
        "score,same,group\n0.25,0,NA\n,1,007\n0.75,1,NA\n",
        "\ufeffResults\r\nScore;Same;Group\r\n0,25;no;NA\r\n#N/A;yes;007\r\n;;\r\n0,75;TRUE; na \r\nTotal;2;\r\n",
        "group\tsame\tscore\tnote\nNA\tFalse\t0.25\n007\t1.0\nNA\tTrue\t7.5e-1\tx\n",
        "group,score,same\nNA,0.25,0\n007,,1\nNA,0.75,1\nTotal,1,1\n",
    ],
)
def test_table_variants_give_the_same_columns(text):
    Path("scores.csv").write_bytes(text.encode())
    table = read_score_table(Path("scores.csv"))
    assert table.scores.tolist() == [0.25, -np.inf, 0.75]
    assert table.is_genuine.tolist() == [False, True, True]
    assert {name: mask.sum() for name, mask in table.group_masks.items()} == {"007": 1, "NA": 2}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("score,same\n0.5,1\n0,25,0\n", "line 3: 3 cells"),
        ("score,same\n0,25,0\n0,5,1\n", "line 2: 3 cells"),
        ("score,same\n0.5,1\ninf,0\n", "line 3: score is 'inf'"),
        ("score,same\n0.5,1\n0.5,-1\n", "line 3: same is '-1'"),
        ("score,same\n", "no row has both"),
        ("path1,path2,score\na,b,1\n", "no header with score, same"),
    ],
)
def test_invalid_table_error_names_the_cause(text, expected):
    Path("scores.csv").write_text(text)
    assert expected in run_expecting_error("eval-scores", "scores.csv")


def test_pipe_is_refused():
    os.mkfifo("scores.csv")
    assert "pipe" in run_expecting_error("eval-scores", "scores.csv")


def test_distances_are_reported():
    table = write_rows("distances.csv", ["score", "same"], [[0.3, 1], [1.2, 0]])
    assert "negate" in run_command("eval-scores", table).stderr


@pytest.mark.parametrize("error_count", [0, 3, 500])
def test_interval_of_independent_pairs_is_clopper_pearson(error_count):
    estimate = Dyads.from_identities(np.arange(2000).reshape(-1, 2)).estimate_rate(np.arange(1000) < error_count)
    assert [estimate.low, estimate.high] == pytest.approx(binomtest(error_count, 1000).proportion_ci(), rel=0.01)


@pytest.mark.parametrize(("column", "pattern"), [("label", "{person}"), ("path", "{person}/{index}.jpg")])
def test_errors_of_one_person_give_a_wider_interval_than_scattered_errors(column, pattern):
    def get_upper_bound(is_error):
        rows = [
            [
                *(pattern.format(person=person, index=index + side) for side in (0, 1)),
                1,
                int(not is_error(person, index)),
            ]
            for person in range(20)
            for index in range(20)
        ]
        table = write_rows("scores.csv", [f"{column}1", f"{column}2", "same", "score"], rows)
        return evaluate_table(table, "--threshold", 0.5)["fnmr_high"]

    assert get_upper_bound(lambda person, _: person < 5) > get_upper_bound(lambda _, index: index < 5) + 0.1


@pytest.mark.parametrize("photo_counts", [np.full(40, 10), 2 + 30 // np.arange(1, 41)])
def test_intervals_cover_the_true_rates_only_if_they_use_identities(photo_counts):
    assert min(measure_coverage(photo_counts, 4000, 0.01, 100).values()) >= 0.9
    assert max(measure_coverage(photo_counts, 4000, 0.01, 30, use_identities=False).values()) < 0.8
