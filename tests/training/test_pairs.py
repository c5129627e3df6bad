"""make-pairs, and the split by identity that train-verifier validates on."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from facecli.core.pairs import Pair
from facecli.io.pairs import read_pairs
from facecli.training.data.pairs import infer_pair_identities
from facecli.training.data.splits import split_pairs
from tests.helpers import (
    BOX_COLUMNS,
    compose_group_image,
    list_images_by_identity,
    read_rows,
    run_and_parse_csv,
    run_and_parse_metrics,
    run_command,
    run_expecting_error,
    save_image,
    write_rows,
)


def get_identity(path):
    return Path(path).parent.name


@pytest.mark.parametrize("source", ["identity_directory", "embeddings_path"])
def test_identities_are_disjoint_across_folds_and_files(request, source, embeddings_path):
    run_command("make-pairs", request.getfixturevalue(source), "-o", "pairs.csv", "--held-out", "test.csv")
    split_by_identity = {}
    pairs = [(name, row) for name in ("pairs.csv", "test.csv") for row in read_rows(name)]
    for name, row in pairs:
        first = get_identity(row["path1"])
        second = get_identity(row["path2"])
        assert row["same"] == str(int(first == second)) and row["path1"] != row["path2"]
        assert {split_by_identity.setdefault(identity, (name, row["fold"])) for identity in (first, second)} == {
            (name, row["fold"])
        }
    pair_counts = Counter((name, row["fold"], row["same"]) for name, row in pairs)
    assert all(count == pair_counts[name, fold, "0"] for (name, fold, _), count in pair_counts.items())
    assert len({frozenset((row["path1"], row["path2"])) for _, row in pairs}) == len(pairs) > 500
    assert 0.15 < np.mean([name == "test.csv" for name, _ in split_by_identity.values()]) < 0.25
    assert run_and_parse_metrics("verify-pairs", "pairs.csv", "--embeddings", embeddings_path)["accuracy"] > 0.98


def test_few_identities_give_all_pairs_and_too_few_are_rejected():
    list_path = write_rows(
        "list.csv", ["path", "label"], [[f"{index}.jpg", "Ann" if index > 1 else "Bob"] for index in range(9)]
    )
    run_command("make-pairs", list_path, "-o", "pairs.csv")
    assert Counter(row["same"] for row in read_rows("pairs.csv")) == {"1": 21, "0": 14}
    assert "need 4 people" in run_expecting_error("make-pairs", list_path, "--held-out", "test.csv")


@pytest.fixture
def album(identity_directory):
    """Three photos each of Ann and Bob, in album/NAME/INDEX.png."""
    for name, photos in zip(("Ann", "Bob"), list_images_by_identity(identity_directory, 4).values(), strict=False):
        for index, photo in enumerate(photos[:3]):
            save_image(Image.open(photo), f"album/{name}/{index}.png")
    return sorted(map(str, Path("album").glob("*/*.png")))


def get_paired_paths(*sources):
    """Run make-pairs, check every pair against the directory names, and return the paths that occur in pairs."""
    pairs = run_and_parse_csv("make-pairs", *sources)
    assert all(row["same"] == str(int(get_identity(row["path1"]) == get_identity(row["path2"]))) for row in pairs)
    return sorted({row[column] for row in pairs for column in ("path1", "path2")})


@pytest.mark.parametrize("verdict", ["no", "ignore"])
def test_later_verdict_removes_photo_from_pairs(album, verdict):
    labels = [[path, get_identity(path), "yes"] for path in album]
    write_rows("labels.csv", ["path", "label", "verdict"], [*labels, [album[0], "Ann", verdict]])
    assert get_paired_paths("labels.csv") == get_paired_paths("album", "labels.csv") == album[1:]


def test_only_label_of_main_face_counts(album):
    group_photo_path = save_image(compose_group_image([album[0], album[3]], [1.2, 2]), "elsewhere/Bob/group.png")
    bob_box, ann_box = (
        [face[column] for column in BOX_COLUMNS] for face in run_and_parse_csv("window-detect", group_photo_path)
    )
    header = ["path", *BOX_COLUMNS, "label", "verdict"]
    write_rows("secondary.csv", header, [[group_photo_path, *ann_box, "Ann", "yes"]])
    assert get_paired_paths("album", "secondary.csv") == album
    write_rows(
        "main.csv", header, [[group_photo_path, *bob_box, "Bob", "yes"], [group_photo_path, *ann_box, "Bob", "no"]]
    )
    assert get_paired_paths("album", "secondary.csv", "main.csv") == [*album, group_photo_path]

    # The directory name labels the main face as Ann, but the labels file assigns Ann to the other face.
    write_rows(
        "secondary.csv", header, [[shutil.move(group_photo_path, "album/Ann/group.png"), *ann_box, "Ann", "yes"]]
    )
    run_command("embed", "album", "secondary.csv", "-o", "album.h5")
    assert get_paired_paths("album", "secondary.csv") == get_paired_paths("album.h5") == album


def test_duplicates_and_unreadable_files_are_not_paired(album):
    shutil.copy(album[0], "album/Ann/duplicate.png")
    shutil.copy(album[1], "album/Bob/conflict.png")
    Path("album/Ann/empty.jpg").touch()
    Path("album/Bob/truncated.png").write_bytes(Path(album[3]).read_bytes()[:2000])
    run_command("embed", "album", "-o", "album.h5")
    assert get_paired_paths("album") == get_paired_paths("album.h5") == [album[0], *album[2:]]


def test_spellings_of_one_name_are_one_identity(album):
    names = ["Ann Lee", "ann lee", "Ann\N{NO-BREAK SPACE}Lee", "Bob", "Bob", "Bob"]
    assert get_paired_paths(write_rows("list.csv", ["path", "label"], zip(album, names, strict=True))) == album


@pytest.mark.parametrize("layout", ["{identity}/{photo}.jpg", "all/{identity}-{photo}.jpg"])
def test_validation_and_training_identities_are_disjoint(layout):
    rng = np.random.default_rng(0)
    true_identities = np.array(
        [[identity] * 2 for identity in range(200)] * 2 + [rng.choice(200, 2, False) for _ in range(400)]
    )
    photo_number_pairs = [(0, 1)] * 200 + [(2, 3) if "all" not in layout else (1, 2)] * 200 + [(0, 2)] * 400
    pairs = [
        Pair(
            *(
                layout.format(identity=identity, photo=number)
                for identity, number in zip(identity_pair, numbers, strict=True)
            ),
            len({*identity_pair}) == 1,
        )
        for identity_pair, numbers in zip(true_identities, photo_number_pairs, strict=True)
    ]
    training_indices, validation_indices = split_pairs(infer_pair_identities(pairs), 0.2, 0)
    assert set(true_identities[training_indices].ravel()).isdisjoint(true_identities[validation_indices].ravel())
    assert len(training_indices) > 400 and 140 < len(validation_indices) <= 160 and sum(validation_indices >= 400) > 20


def test_folds_from_make_pairs_lose_few_pairs_to_the_split(identity_directory):
    run_command("make-pairs", identity_directory, "-o", "pairs.csv")
    pairs = read_pairs(Path("pairs.csv"))
    assert sum(map(len, split_pairs(infer_pair_identities(pairs), 0.2, 0))) > 0.95 * len(pairs)


def test_both_classes_are_held_out_when_pairs_share_no_identity():
    pairs = [Pair(f"{row}-document.jpg", f"{row}-camera.jpg", row < 500) for row in range(1000)]
    assert np.mean(split_pairs(infer_pair_identities(pairs), 0.2, 0)[1] < 500) == pytest.approx(0.5, abs=0.1)


def test_mixed_directory_does_not_affect_identities_of_other_directories():
    pairs = [
        Pair("ann/1.jpg", "ann/2.jpg", True),
        Pair("ann/3.jpg", "ann/4.jpg", True),
        Pair("x/1.jpg", "x/2.jpg", False),
    ]
    identities = infer_pair_identities(pairs)
    assert len(set(identities[:2].flat)) == 1 and len(set(identities.flat)) == 3
