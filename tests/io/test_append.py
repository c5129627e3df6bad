"""`embed --append`, and what `embed` does with an existing file without it."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest

from facecli.io import locking
from tests.helpers import FIXTURES, load_stored_embeddings, run_command, run_expecting_error, start_command, write_rows


@pytest.fixture(autouse=True)
def _create_image_directories(gallery_directory):
    shutil.copytree(gallery_directory / "Ann", "old/Ann")
    shutil.copytree(gallery_directory / "Bob", "new/Bob")


def read_labels_by_path(path):
    embeddings = load_stored_embeddings(path)
    assert len(set(embeddings.path)) == len(embeddings)
    return dict(zip(embeddings.path, embeddings.faces.label, strict=True))


def list_expected_labels(directory, name):
    return {f"{directory}/{name}/{index}.jpg": name for index in (1, 2, 3)}


@pytest.mark.parametrize("output", ["gallery.h5", "gallery.npz", "gallery.csv"])
def test_append_equals_single_run_without_earlier_images(faceless_image, output):
    faceless_image.save("old/Ann/0.jpg")
    run_command("embed", "old", "new", "-o", f"expected-{output}")
    run_command("embed", "old", "-o", output, "--append")
    shutil.rmtree("old")
    for _ in range(2):
        stderr = run_command("embed", "new", "-o", output, "--append").stderr
        assert "Warning" not in stderr
        actual = load_stored_embeddings(output)
        expected = load_stored_embeddings(f"expected-{output}")
        np.testing.assert_equal(actual.faces.columns, expected.faces.columns)
        assert actual.path.tolist() == expected.path.tolist()
        assert actual.spec == expected.spec
        assert [(item.path, item.label) for item in actual.faceless_items] == [("old/Ann/0.jpg", "Ann")]
    assert "3 reused" in stderr


def test_repeated_input_replaces_its_rows():
    run_command("embed", "old", "-o", "gallery.h5")
    shutil.copy("new/Bob/1.jpg", "old/Ann/1.jpg")
    os.rename("old/Ann/2.jpg", "moved.jpg")
    write_rows("labels.csv", ["path", "label"], [["old/Ann/3.jpg", "Anna"]])
    run_command("embed", "old/Ann/1.jpg", "moved.jpg", "labels.csv", "-o", "gallery.h5", "--append")
    assert read_labels_by_path("gallery.h5") == {"old/Ann/1.jpg": "", "moved.jpg": "Ann", "old/Ann/3.jpg": "Anna"}


def test_unlabeled_or_unreadable_inputs_keep_stored_labels():
    run_command("embed", "old", "-o", "gallery.h5")
    Path("old/Ann/2.jpg").write_bytes(b"damaged")
    run_command("embed", "old/Ann", "-o", "gallery.h5", "--append")
    assert read_labels_by_path("gallery.h5") == list_expected_labels("old", "Ann")


def test_append_uses_stored_embedder_and_rejects_another():
    shutil.copy(FIXTURES / "v1/embeddings.h5", "gallery.h5")
    before = load_stored_embeddings("gallery.h5")
    assert "cannot be compared" in run_expecting_error(
        "embed", "new", "-o", "gallery.h5", "--append", "--embedder", "faceid"
    )
    run_command("embed", "new", "-o", "gallery.h5", "--append")
    after = load_stored_embeddings("gallery.h5")
    assert (after.spec.name, len(after)) == (before.spec.name, len(before) + 3)
    np.testing.assert_equal(after.faces[: len(before)].columns, before.faces.columns)


def test_augmentation_counts_stored_faces():
    run_command("embed", "old", "-o", "gallery.h5", "--augment-to", 4)
    run_command("embed", "new", "old/Ann/3.jpg", "-o", "gallery.h5", "--augment-to", 5, "--append")
    assert sorted(load_stored_embeddings("gallery.h5").faces.label) == ["Ann"] * 5 + ["Bob"] * 5


def test_concurrent_appends_keep_all_rows():
    processes = [
        start_command("embed", directory, "-o", "gallery.h5", "--append", "-j", 1) for directory in ("old", "new")
    ]
    outputs = [process.communicate() for process in processes]
    assert [process.returncode for process in processes] == [0, 0], outputs
    assert read_labels_by_path("gallery.h5") == list_expected_labels("old", "Ann") | list_expected_labels("new", "Bob")


def test_embed_does_not_replace_a_file_that_another_command_has_locked(monkeypatch):
    monkeypatch.setattr(locking, "SILENT_WAIT_SECONDS", 0.05)
    shutil.copy(FIXTURES / "v1/embeddings.h5", "gallery.h5")
    Path("link.h5").symlink_to("gallery.h5")
    temporary_path = Path(".gallery.0123abcd.draft.h5")
    with locking.lock_for_update(Path("gallery.h5")), ThreadPoolExecutor() as executor:
        temporary_path.touch()
        error = executor.submit(run_expecting_error, "embed", "new", "-o", "link.h5").result(timeout=120)
    assert "link.h5: another run is writing it" in error
    assert Path("gallery.h5").read_bytes() == (FIXTURES / "v1/embeddings.h5").read_bytes()
    assert temporary_path.exists()


def test_append_rejects_file_with_foreign_attribute():
    with h5py.File(shutil.copy(FIXTURES / "v1/embeddings.h5", "gallery.h5"), "r+") as file:
        file.attrs["owner"] = "archive"
    assert "'owner'" in run_expecting_error("embed", "new", "-o", "gallery.h5", "--append")


def test_unreadable_embeddings_file_is_backed_up_before_it_is_replaced():
    np.savez("gallery.npz", embedding=np.ones((1, 4)), path=["a.jpg"], format_version=99)
    content = Path("gallery.npz").read_bytes()
    stderr = run_command("embed", "new/Bob/1.jpg", "-o", "gallery.npz").stderr
    (backup,) = Path().glob("gallery.replaced-*")
    assert backup.name in stderr
    assert backup.read_bytes() == content


def test_append_rejects_stream_and_incompatible_file():
    assert "needs -o" in run_command("embed", "new", "--append", status=2).stderr
    np.savez("foreign.npz", embedding=np.ones((1, 512)), path=["a.jpg"], embedder="faceid", age=[30])
    assert "'age'" in run_expecting_error("embed", "new", "-o", "foreign.npz", "--append")
    np.savez("foreign.npz", embedding=np.ones((1, 4)), path=["a.jpg"], embedder="faceid")
    assert "4 values" in run_expecting_error("embed", "new", "-o", "foreign.npz", "--append")


@pytest.mark.parametrize("suffix", [".h5", ".npz", ".csv"])
@pytest.mark.parametrize("photos_deleted", [False, True])
def test_dropping_unrelated_images_warns_and_saves_backup(suffix, photos_deleted):
    output = Path(f"gallery{suffix}")
    run_command("embed", "old", "-o", output)
    content = output.read_bytes()
    for image_path in Path("old/Ann").iterdir() if photos_deleted else ():
        image_path.unlink()
    stderr = run_command("embed", "new", "-o", output).stderr
    (backup,) = Path().glob("gallery.replaced-*")
    assert all(text in stderr for text in ("3 photos", "Ann", "--append", backup.name))
    assert backup.read_bytes() == content
    assert read_labels_by_path(output) == list_expected_labels("new", "Bob")


def test_deleted_moved_and_resharded_images_create_no_backup():
    run_command("embed", "old", "new", "-o", "album.h5")
    os.rename("new", "renamed")
    os.unlink("old/Ann/1.jpg")
    run_command("embed", "old", "renamed", "-o", "album.h5")
    os.unlink("old/Ann/2.jpg")
    run_command("embed", "old/Ann/3.jpg", "renamed", "-o", "album.h5")
    run_command("embed", "old", "renamed", "-o", "album.h5", "--shard", "1/2")
    assert len(load_stored_embeddings("album.h5")) == 2
    assert not list(Path().glob("*.replaced-*"))
