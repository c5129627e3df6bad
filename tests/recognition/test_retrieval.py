"""find-faces with several examples."""

from pathlib import Path

import numpy as np
from PIL import Image

from facecli.recognition.retrieval import group_examples
from tests.helpers import (
    compose_group_image,
    list_images_by_identity,
    make_uncalibrated_spec,
    run_and_parse_csv,
    run_command,
    save_image,
)


def test_examples_of_one_identity_are_alternatives_and_different_identities_must_cooccur(identity_directory):
    for letter, photos in zip("ab", list_images_by_identity(identity_directory, 6).values(), strict=False):
        for index in range(3):
            save_image(Image.open(photos[index]), f"album/{letter}{index}.png")
    save_image(compose_group_image(["album/a2.png", "album/b2.png"], [2, 2]), "album/both.png")
    run_command("embed", "album", "-o", "album.h5")
    command = ["find-faces", "album.h5", "--like", "album/a0.png", "--like", "album/a1.png"]

    results = run_and_parse_csv(*command)
    assert sorted(Path(row["path"]).stem for row in results) == ["a0", "a1", "a2", "both"]
    assert {row["label"] for row in results} == {"a0"}
    assert run_command(*command, "--like", "album/b0.png", "--paths").stdout.split() == ["album/both.png"]


def test_dissimilar_examples_that_find_the_same_faces_are_one_identity():
    matches = np.array([[True, True], [True, True], [True, False]])
    assert group_examples(make_uncalibrated_spec("cosine", 0.3), np.eye(2), matches, np.array(["1", "2", "3"])) == [
        [0, 1]
    ]


def test_similar_examples_that_match_different_faces_of_one_photo_are_two_identities():
    queries = np.array([[1, 0], [0.6, 0.8]])
    paths = np.array(["sisters.jpg", "sisters.jpg"])
    assert group_examples(make_uncalibrated_spec("cosine", 0.3), queries, np.eye(2, dtype=bool), paths) == [[0], [1]]


def test_relatives_that_barely_match_and_find_different_faces_are_two_identities():
    queries = np.array([[1, 0], [0.32, 0.947]])
    matches = np.array([[True, False], [True, False], [True, True], [False, True], [False, True]])
    assert group_examples(make_uncalibrated_spec("cosine", 0.3), queries, matches, np.arange(5)) == [[0], [1]]
