"""`--folders` creates names that every supported file system accepts."""

import ntpath
import os
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from facecli.io.file_names import assign_file_names
from tests.helpers import list_images_by_identity, run_command, write_rows

FRAGMENTS = ["CON", "con", "LPT1", "CONIN$", "Ann", "ANN", ".", " ", ":", "?", "/", "\\", "\n", ".jpg", "😀" * 60]


@given(st.sets(st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=4).map("".join) | st.text(min_size=1)))
@example({"CON", "CON.a.jpg", "NUL .txt", "Ann", "ann", "Ann.", "Ann ", "a:b*?", "a:b?*", ".", "..", "caf\udce9.jpg"})
def test_names_are_valid_visible_and_distinct_ignoring_case(texts):
    names = assign_file_names(texts).values()
    for name in names:
        assert not ntpath.isreserved(f"directory/{name}")
        assert ntpath.basename(name) == name
        assert not name.startswith(".")
        assert 0 < len(name.encode()) < 240
    assert len({name.upper() for name in names}) == len(texts)


def test_valid_names_are_unchanged_and_extensions_are_kept():
    valid_names = ["Ann Lee", "Zoë", "Conan", "IMG_1.jpg"]
    names = assign_file_names([*valid_names, "2020/a.jpg", "CON.jpg"])
    assert [names[name] for name in valid_names] == valid_names
    assert names["2020/a.jpg"].endswith(".jpg")
    assert names["CON.jpg"].endswith(".jpg")


@pytest.mark.parametrize("command", ["classify-faces", "cluster-faces"])
def test_each_identity_gets_a_portable_directory(identity_directory, command):
    labels = dict(
        zip(["CON", "Ann.", "Ann", "a:b*?"], list_images_by_identity(identity_directory, 4).values(), strict=False)
    )
    rows = [[image_path, label] for label, image_paths in labels.items() for image_path in image_paths[:3]]
    run_command("embed", write_rows("labels.csv", ["path", "label"], rows), "-o", "faces.h5")
    run_command(command, "faces.h5", "--labels", "labels.csv", "--folders", "sorted")
    directories = [path for path in Path("sorted").iterdir() if path.is_dir()]
    assert [len(os.listdir(directory)) for directory in directories] == [3] * 4
    assert not any(map(ntpath.isreserved, Path("sorted").rglob("*")))
