import shutil
from pathlib import Path

import pytest

import facecli
from tests.helpers import load_stored_embeddings, run_and_parse_csv, run_command, save_image


@pytest.fixture
def selfies(gallery_directory):
    Path("selfies").mkdir()
    for name, file_name in ("Ann", "Ann Lee.jpg"), ("Bob", "Bob Jr..JPG"):
        shutil.copy(gallery_directory / name / "1.jpg", f"selfies/{file_name}")
    return Path("selfies")


def test_each_file_of_a_gallery_is_an_identity(selfies, probe_images):
    paths = [save_image(image, f"{name}.png") for name, image in probe_images.items()]
    rows = run_and_parse_csv("classify-faces", *paths, "--gallery", selfies)
    assert [row["label"] for row in rows] == ["Ann Lee", "Bob Jr."]
    assert facecli.Gallery.load(selfies / "Ann Lee.jpg").people == ["Ann Lee"]


def test_numbered_file_joins_an_identity_only_if_the_faces_match(selfies, gallery_directory, hopper_image):
    shutil.copy(gallery_directory / "Ann/2.jpg", selfies / "Ann Lee (2).jpg")
    save_image(hopper_image.reduce(2), selfies / "Ann Lee 3.jpg")
    assert sorted(facecli.Gallery.load(selfies).people) == ["Ann Lee", "Ann Lee 3", "Bob Jr."]


def test_files_with_one_name_are_one_identity_only_if_the_faces_match(selfies, gallery_directory, hopper_image):
    shutil.copy(gallery_directory / "Ann/2.jpg", selfies / "Ann Lee.jpeg")
    save_image(hopper_image.reduce(2), selfies / "ann lee.png")
    assert sorted(facecli.Gallery.load(selfies).people) == ["Ann Lee", "Bob Jr.", "ann lee.png"]


def test_file_does_not_duplicate_an_identity_that_has_a_directory(selfies, gallery_directory):
    shutil.copytree(gallery_directory / "Ann", selfies / "Ann")
    (selfies / "Ann Lee.jpg").rename(selfies / "cover.jpg")
    assert sorted(facecli.Gallery.load(selfies).people) == ["Ann", "Bob Jr."]


def test_embed_stores_file_names_only_with_the_people_option(selfies):
    run_command("embed", selfies, "-o", "guests.h5")
    assert not load_stored_embeddings("guests.h5").faces.label.any()
    run_command("embed", selfies, "-o", "guests.h5", "--people")
    assert list(load_stored_embeddings("guests.h5").faces.label) == ["Ann Lee", "Bob Jr."]


def test_directory_of_one_person_is_one_identity(gallery_directory):
    assert facecli.Gallery.load(gallery_directory / "Ann").people == ["Ann"]


def test_numbered_files_are_grouped_by_face(gallery_directory):
    Path("agreed").mkdir()
    for number, path in enumerate(sorted(gallery_directory.glob("*/*.jpg"))):
        shutil.copy(path, f"agreed/IMG_{number}.jpg")
    assert sorted(facecli.Gallery.load("agreed").people) == ["IMG_0", "IMG_3"]
