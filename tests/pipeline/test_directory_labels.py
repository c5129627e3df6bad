import shutil
from pathlib import Path

import numpy as np
import pytest

from facecli.core.captures import get_capture_stem
from facecli.io.media_lists import collect_media
from facecli.recognition.label_support import measure_label_support
from tests.helpers import (
    list_images_by_identity,
    load_stored_embeddings,
    make_uncalibrated_spec,
    run_and_parse_csv,
    run_command,
)

ASSET_ID = "0CD6396A-62FA-529A-9E7B-BEC1B5EDD991"


@pytest.fixture
def build_album(identity_directory):
    """A function that takes, for each subdirectory of `album`, the index of the identity in each of its photos."""
    photos = list(list_images_by_identity(identity_directory, 6).values())

    def build(identities_by_directory):
        for directory, identities in identities_by_directory.items():
            Path("album", directory).mkdir(parents=True)
            for index in identities:
                path = photos[index].pop()
                shutil.copy(path, f"album/{directory}/{index}-{path.name}")

    return build


def embed_album(*arguments):
    """Return the distinct labels that `embed` stores, and its standard error."""
    stderr = run_command("embed", *(arguments or ["album"]), "-o", "album.h5", "-j", 1).stderr
    return set(load_stored_embeddings("album.h5").faces.label) - {""}, stderr


def create_files(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


@pytest.mark.parametrize(
    ("groups", "is_sufficient"),
    [
        (["aaa", "bbb"], True),
        (["a", "b", "c"], True),  # one photo per identity
        (["ab"], True),  # one false non-match
        (["aaab", "bbbc", "cccd", "ddda", "eeee"], True),  # wrong labels
        (["aaa", "aaa", "bbb", "ccc"], True),  # one identity under two names
        (["abc", "abc"], False),
        (["abcd"], False),
        (["aabb", "ccdd"], False),
        (["aaaab", "bbbba"], False),
        (["a", "a", "a"], False),
    ],
)
def test_support_of_groups(groups, is_sufficient):
    embeddings = np.eye(8)[[ord(letter) - ord("a") for letter in "".join(groups)]]
    group_ids = np.arange(len(groups)).repeat(list(map(len, groups)))
    support = measure_label_support(make_uncalibrated_spec("cosine", 0.5), embeddings, group_ids)
    assert support.is_sufficient == is_sufficient


def test_places_are_not_labels(build_album):
    build_album({"Rome": [0, 1, 2], "Lake Como": [0, 1, 2]})
    labels, stderr = embed_album()
    assert not labels and "not taken as people" in stderr
    assert embed_album("album", "--people")[0] == {"Rome", "Lake Como"}
    run_command("window-detect", "album", "-o", "faces.csv", "-j", 1)
    assert not embed_album("faces.csv")[0]


def test_any_name_labels_one_person_and_a_mixed_directory_is_excepted(build_album):
    build_album({"Lloyd Christmas": [0] * 4, "Trip Hawkins": [1] * 4, "Garden": [0, 2, 3, 4, 5]})
    labels, stderr = embed_album()
    assert labels == {"Lloyd Christmas", "Trip Hawkins"}
    assert "such as Garden" in stderr and "2 subdirectories taken as people" in stderr


def test_shard_is_decided_on_the_whole_input(build_album):
    build_album({"Paris": [0, 0], "Rome": [0, 0]})
    assert [row["label"] for row in run_and_parse_csv("embed", "album", "--shard", "1/2", "-j", 1)] == ["", ""]


def test_append_keeps_stored_labels_where_directories_are_places(build_album):
    build_album({"Ann": [0], "Anne": [0]})
    embed_album("album", "--people")
    assert embed_album("album", "--append")[0] == {"Ann", "Anne"}


@pytest.mark.parametrize(
    ("directories", "expected_labels"),
    [
        (["2019", "2020", "2021-07 Italy", "Rome"], []),
        (["Photos from 2019", "Beach"], []),
        (["DCIM/100APPLE"], []),
        (["101_anna", "Billie Holiday", "Bob 1987"], ["101_anna", "Billie Holiday", "Bob 1987"]),
        (["1998", "1999", "4711"], ["1998", "1999", "4711"]),
    ],
)
def test_dated_and_camera_directories_are_not_labels(directories, expected_labels):
    create_files(*(f"album/{directory}/a.jpg" for directory in directories))
    assert [item.label for item in collect_media([Path("album")]) if item.label] == expected_labels
    assert all(item.label for item in collect_media([Path("album")], people=True))
    assert not any(item.label for item in collect_media([Path("album")], people=False))


@pytest.mark.parametrize("source", [".", "Takeout", "Takeout/Google Fotos"])
def test_google_takeout_has_no_labels(source):
    create_files(*(f"Takeout/Google Fotos/{name}" for name in ("Ann/a.jpg", "Ann/a.jpg.json", "Trash/b.jpg")))
    assert [(Path(item.path).name, item.label) for item in collect_media([Path(source)])] == [("a.jpg", "")]


@pytest.mark.parametrize("source", ["Pictures", "Pictures/A.photoslibrary", "Pictures/A.photoslibrary/originals"])
def test_apple_photos_library_gives_its_originals_without_labels(source):
    names = (f"originals/0/{ASSET_ID}.heic", f"resources/derivatives/0/{ASSET_ID}_1_105_c.jpeg")
    create_files(*(f"Pictures/A.photoslibrary/{name}" for name in names))
    assert [(Path(item.path).suffix, item.label) for item in collect_media([Path(source)])] == [(".heic", "")]


def test_live_photo_of_an_apple_photos_library_is_one_capture():
    assert get_capture_stem(f"{ASSET_ID}_3.mov") == get_capture_stem(f"{ASSET_ID}.heic")
    assert get_capture_stem("IMG_3.mov") != get_capture_stem("IMG.heic")
