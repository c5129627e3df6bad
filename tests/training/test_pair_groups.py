"""make-pairs with groups, and with impostor pairs for a stated false match rate."""

from collections import Counter
from pathlib import Path

from tests.helpers import read_rows, run_command, run_expecting_error, write_rows


def write_photo_list(photo_counts, get_group=lambda person, index: ""):
    rows = [
        [f"{person}/{index}.jpg", f"person {person}", get_group(person, index)]
        for person, photo_count in enumerate(photo_counts)
        for index in range(photo_count)
    ]
    return write_rows("list.csv", ["path", "label", "group"], rows)


def get_people(row):
    return frozenset(int(Path(row[column]).parent.name) for column in ("path1", "path2"))


def test_each_group_gets_enough_distinct_impostor_pairs_within_its_folds():
    photo_list = write_photo_list([4] * 60, lambda person, _: f"g{person % 2}")
    run_command("make-pairs", photo_list, "--far", 0.01, "-o", "pairs.csv")
    rows = read_rows("pairs.csv")
    assert Counter(row["group"] for row in rows if row["same"] == "0") == {"g0": 3000, "g1": 3000}
    assert len({frozenset((row["path1"], row["path2"])) for row in rows}) == len(rows)
    assert all(row["group"] == f"g{person % 2}" for row in rows for person in get_people(row))
    assert len({(person, row["fold"]) for row in rows for person in get_people(row)}) == 60
    assert {row["fold"] for row in rows} == {"0", "1"}
    assert set(Counter(get_people(row) for row in rows if row["same"] == "0").values()) == {14, 15}


def test_too_few_impostor_pairs_are_all_written_with_a_warning_or_refused():
    photo_list = write_photo_list([6, 4, 9, 1])
    assert "only 133 impostor pairs" in run_command("make-pairs", photo_list, "--far", 0.01, "-o", "pairs.csv").stderr
    assert len({(row["path1"], row["path2"]) for row in read_rows("pairs.csv") if row["same"] == "0"}) == 133
    assert "needs 1000" in run_expecting_error("make-pairs", photo_list, "--far", 0.001, "-o", "other.csv")
    assert not Path("other.csv").exists()


def test_person_in_two_groups_gets_none():
    photo_list = write_photo_list([2, 2, 2], lambda person, index: "b" if person == index == 0 else "a")
    assert "'person 0' is in a and b" in run_command("make-pairs", photo_list, "-o", "pairs.csv").stderr
    assert {row["group"] for row in read_rows("pairs.csv") if 0 in get_people(row)} == {""}
