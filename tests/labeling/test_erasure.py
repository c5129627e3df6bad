"""forget-person."""

import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

from facecli.core.records import NO_FACE, Faces, MediaItem
from facecli.io.embeddings import write_embeddings
from facecli.io.locking import lock_for_update
from facecli.labeling import erasure
from tests.helpers import (
    compose_group_image,
    load_stored_embeddings,
    make_uncalibrated_spec,
    read_rows,
    run_and_parse_csv,
    run_command,
    run_expecting_error,
    save_image,
    write_rows,
)

ANN, BOB, CARL, OTHER = np.eye(4)


def write_faces(path, *faces):
    """Write an embeddings file from `(photo_path, label, embedding)` tuples."""
    photos = [
        MediaItem(photo_path, faces=Faces.of([0, 0, 99, 99], embedding=[embedding], label=[label], quality=[1]))
        for photo_path, label, embedding in faces
    ]
    write_embeddings(Path(path), make_uncalibrated_spec("cosine", 0.35), 4, photos)
    return path


def write_labels(*label_rows):
    return write_rows("labels.csv", ["path", "label", "verdict"], label_rows)


def read_photo_names(path):
    return [Path(photo_path).stem for photo_path in load_stored_embeddings(path).path]


def read_directory():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.fixture
def erase_command():
    """The arguments that erase Ann from two embeddings files, a result table and a labels file."""
    for path in ("first.h5", "second.csv"):
        write_faces(path, ("a0.jpg", "", ANN), ("a1.jpg", "", ANN), ("b0.jpg", "", BOB))
    write_labels(["a0.jpg", "Ann"], ["b0.jpg", "Bob"])
    run_command("classify-faces", "first.h5", "--labels", "labels.csv", "-o", "names.csv")
    Path(".names.csv.faces").write_text("cached faces")
    return ["forget-person", "Ann", "first.h5", "second.csv", "names.csv", "--labels", "labels.csv", "--yes"]


def test_no_name_or_embedding_remains_in_any_file(album):
    labels = write_labels(["album/a0.png", "Annabel"], ["album/b0.png", "Bob"], ["album/b1.png", "Annabel", "no"])
    run_command("embed", "album", labels, "-o", "named.csv")
    run_command("train-classifier", album, "--labels", labels, "--epochs", 1, "-o", "people.h5")
    for _ in range(2):  # the second run keeps a copy of the edited table
        run_command("classify-faces", "album", "--labels", labels, "-o", "names.csv")
        Path("names.csv").write_text(Path("names.csv").read_text() + "\n")
    for leftover in ("album.replaced-0123abcd.h5", ".album.0123abcd.draft.h5", ".people.checkpoint.npz"):
        shutil.copy(album, leftover)
    erased_byte_strings = [
        b"Annabel",
        *(embedding.tobytes()[:32] for embedding in load_stored_embeddings(album).faces.embedding[:4]),
    ]
    command = ["forget-person", "Annabel", album, "named.csv", "people.h5", "names.csv", "--labels", labels]
    before = read_directory()

    plan = run_command(*command).stdout
    assert read_directory() == before
    assert run_command(*command, "--yes").stdout == plan

    after = read_directory()
    assert not [
        path for path, content in after.items() if any(byte_string in content for byte_string in erased_byte_strings)
    ]
    changed = {str(path) for path in before if after.get(path) != before[path] and path.suffix != ".digest"}
    assert changed == {line.split(": ")[0] for line in plan.splitlines()}
    assert (
        len(load_stored_embeddings(album))
        == len(load_stored_embeddings("named.csv"))
        == len(read_rows("names.csv"))
        == 8
    )
    assert [row["label"] for row in read_rows(labels)] == ["Bob"]
    assert run_and_parse_csv("classify-faces", album, "--classifier", "people.h5")[2]["label"] == "Bob"
    assert "nobody of that name" in run_expecting_error(*command)


def test_unlabeled_faces_are_erased_and_the_next_embed_restores_them(album):
    save_image(compose_group_image(["album/a1.png", "album/b1.png"], [2, 2]), "album/both.png")
    run_command("embed", "album", "-o", album)
    original_content = Path(album).read_bytes()
    plan = run_command("forget-person", "Ann", album, "--labels", write_labels(["album/a0.png", "Ann"]), "--yes").stdout
    assert "remove 1 faces with that label; remove 4 unlabeled faces" in plan
    assert len(load_stored_embeddings(album)) == 9
    run_command("embed", "album", "-o", album)
    assert Path(album).read_bytes() == original_content


def test_labeled_photos_outside_the_embeddings_file_identify_its_faces(album):
    run_command("embed", "album/a1.png", "album/a2.png", "album/b1.png", "-o", "2021.h5")
    run_command("forget-person", "Ann", "2021.h5", "--labels", write_labels(["album/a0.png", "Ann"]), "--yes")
    assert read_photo_names("2021.h5") == ["b1"]


def test_missing_labeled_photos_are_an_error_unless_another_file_has_their_embeddings():
    write_faces("2020.h5", ("a0.jpg", "", ANN))
    write_faces("2021.h5", ("a1.jpg", "", ANN), ("b1.jpg", "", BOB))
    command = ["forget-person", "Ann", "2021.h5", "--labels", write_labels(["a0.jpg", "Ann"]), "--yes"]
    before = read_directory()
    assert "2021.h5: its 2 unlabeled faces cannot be compared" in run_expecting_error(*command)
    assert read_directory() == before
    run_command(*command, "2020.h5")
    assert read_photo_names("2021.h5") == ["b1"]
    assert read_photo_names("2020.h5") == []


def test_directory_name_alone_erases_nothing():
    faces = {"a0": ANN, "a1": ANN, "b0": BOB, "b1": BOB, "c0": CARL}
    write_faces("album.h5", *((f"Ann/Pictures/{name}.jpg", "", embedding) for name, embedding in faces.items()))
    labels = write_labels(["Ann/Pictures/a0.jpg", "Ann"], ["Ann/Pictures/b0.jpg", "Bob"])
    plan = run_command("forget-person", "Ann", "album.h5", "--labels", labels, "--yes").stdout
    assert "keep 3 other faces in a directory of that name" in plan
    assert read_photo_names("album.h5") == ["b0", "b1", "c0"]
    assert [row["label"] for row in read_rows(labels)] == ["Bob"]


@pytest.mark.parametrize("path", ["album.h5", "album.npz", "album.csv"])
def test_directory_label_is_overridden_by_a_label_or_match_of_another_identity(path):
    faces = {"a0": ANN, "a1": ANN, "a2": ANN, "b0": BOB, "b1": BOB}
    write_faces(path, *((f"Ann/{name}.jpg", "Ann", embedding) for name, embedding in faces.items()))
    run_command("forget-person", "Ann", path, "--labels", write_labels(["Ann/b0.jpg", "Bob"]), "--yes")
    assert read_photo_names(path) == ["b0", "b1"]
    assert load_stored_embeddings(path).faces.label.tolist() == ["", ""]


@pytest.mark.parametrize("name", ["", " ", "\xa0", "\u200b", "unknown", " Unknown"])
def test_blank_or_reserved_name_is_a_usage_error(name, erase_command):
    before = read_directory()
    run_command("forget-person", name, *erase_command[2:], status=2)
    assert read_directory() == before


def test_every_spelling_is_erased():
    write_faces("album.h5", *((f"a{index}.jpg", label, ANN) for index, label in enumerate(["ANN LEE", "", "", ""])))
    labels = write_labels(["a1.jpg", "Ann Lee"], ["a2.jpg", "ann\xa0lee"], ["b0.jpg", "ann  lee", "no"])
    run_command("forget-person", "ann lee", "album.h5", "--labels", labels, "--yes")
    assert read_photo_names("album.h5") == []
    assert read_rows(labels) == []


def test_faces_that_classify_faces_would_not_identify_are_kept():
    ambiguous = 0.40 * ANN + 0.37 * BOB + 0.84 * OTHER
    faces = {"a0": ANN, "b0": BOB, "ambiguous": ambiguous, "rejected": ANN, "ignored": ANN, "a1": ANN}
    write_faces("album.h5", *((f"{name}.jpg", "", embedding) for name, embedding in faces.items()))
    labels = write_labels(
        ["a0.jpg", "Ann"], ["b0.jpg", "Bob"], ["rejected.jpg", "Ann", "no"], ["ignored.jpg", "", "ignore"]
    )
    results = run_and_parse_csv("classify-faces", "album.h5", "--labels", labels)
    expected = [Path(row["path"]).stem for row in results if row["label"] != "Ann"]
    assert "keep 1 similar faces" in run_command("forget-person", "Ann", "album.h5", "--labels", labels, "--yes").stdout
    assert read_photo_names("album.h5") == expected == ["b0", "ambiguous", "rejected", "ignored"]


def test_superseded_label_of_an_erased_face_is_removed():
    write_faces("album.h5", ("a0.jpg", "", ANN), ("b0.jpg", "", BOB))
    labels = write_labels(["a0.jpg", "Bob"], ["a0.jpg", "Ann"], ["b0.jpg", "Ann"], ["b0.jpg", "Bob"])
    run_command("forget-person", "Ann", "album.h5", "--labels", labels, "--yes")
    assert [(row["path"], row["label"]) for row in read_rows(labels)] == [("b0.jpg", "Bob")]
    assert read_photo_names("album.h5") == ["b0"]


def test_result_table_is_evidence_without_a_labels_file(erase_command):
    write_faces("2021.h5", ("a2.jpg", "", ANN), ("b1.jpg", "", BOB))
    run_command("forget-person", "Ann", "first.h5", "2021.h5", "names.csv", "--yes")
    assert read_photo_names("first.h5") == ["b0"]
    assert read_photo_names("2021.h5") == ["b1"]


def test_plan_lists_unchanged_files(erase_command):
    write_faces("others.h5", ("c0.jpg", "Carl", CARL))
    write_rows("boxes.csv", ["path", "prob"], [["Ann/a0.jpg", 1]])
    plan = run_command(*erase_command, "others.h5", "boxes.csv").stdout.splitlines()
    assert "others.h5: nothing to remove" in plan
    assert "boxes.csv: nothing to remove: it has no label column" in plan
    assert len(read_rows("boxes.csv")) == 1


def test_erased_result_table_is_replaced_without_a_backup_by_the_next_run(erase_command):
    run_command(*erase_command)
    run_command("classify-faces", "first.h5", "--labels", "labels.csv", "--threshold", 0.9, "-o", "names.csv")
    assert not list(Path().glob("*.edited-*"))


@pytest.mark.parametrize("path", ["album.h5", "album.csv"])
def test_faceless_photos_are_erased_by_label(path):
    photos = [MediaItem(f"{name}.jpg", name, Faces.of(), NO_FACE) for name in ("Ann", "Bob")]
    write_embeddings(Path(path), make_uncalibrated_spec("cosine", 0.35), 4, photos)
    run_command("forget-person", "Ann", path, "--yes")
    assert [photo.label for photo in load_stored_embeddings(path).faceless_items] == ["Bob"]


def test_foreign_arrays_permissions_and_symbolic_links_are_preserved():
    Path("store").mkdir()
    arrays = {"embedding": [ANN, BOB], "path": ["a.jpg", "b.jpg"], "label": ["Ann", "Bob"], "age": [30, 40]}
    np.savez("store/faces.npz", threshold=0.35, metric="cosine", **arrays)
    Path("store/faces.npz").chmod(0o640)
    Path("link.npz").symlink_to("store/faces.npz")
    run_command("forget-person", "Ann", "link.npz", "store/faces.npz", "--yes")
    assert Path("link.npz").is_symlink()
    assert Path("link.npz").stat().st_mode & 0o777 == 0o640
    with np.load("link.npz") as result:
        assert result["age"].tolist() == [40]
        assert result["path"].tolist() == ["b.jpg"]


@pytest.mark.parametrize("function_name", ["fsync", "replace"])
def test_failure_in_the_last_file_leaves_all_files_unchanged(function_name, erase_command, monkeypatch):
    original_function = getattr(os, function_name)

    def fail_for_labels_file(*arguments):
        is_flushing_labels = function_name == "fsync" and any(Path().glob(".labels.*.draft.csv"))
        if is_flushing_labels or Path(str(arguments[-1])).name == "labels.csv":
            raise OSError(28, "No space left on device")
        return original_function(*arguments)

    before = read_directory()
    monkeypatch.setattr(os, function_name, fail_for_labels_file)
    assert "labels.csv: No space left on device; no file was changed" in run_expecting_error(*erase_command)
    assert read_directory() == before


def test_file_that_is_modified_after_planning_leaves_all_files_unchanged(erase_command, monkeypatch):
    expected = read_directory()
    expected[Path("labels.csv")] += b"c0.jpg,Carl,\n"
    commit_files = erasure.commit_files

    def edit_and_commit(*arguments):
        Path("labels.csv").write_bytes(expected[Path("labels.csv")])
        commit_files(*arguments)

    monkeypatch.setattr(erasure, "commit_files", edit_and_commit)
    assert "labels.csv: modified by another program" in run_expecting_error(*erase_command)
    assert read_directory() == expected


def test_concurrent_writer_waits_from_the_read_to_the_write(erase_command, monkeypatch):
    def append_label():
        with lock_for_update(Path("labels.csv")), open("labels.csv", "a") as file:
            file.write("c0.jpg,Carl,\n")

    writer = threading.Thread(target=append_label)
    select_faces = erasure.select_faces

    def start_writer_and_select(*arguments):
        writer.start()
        writer.join(timeout=0.2)
        return select_faces(*arguments)

    monkeypatch.setattr(erasure, "select_faces", start_writer_and_select)
    run_command(*erase_command)
    writer.join()
    assert [row["label"] for row in read_rows("labels.csv")] == ["Bob", "Carl"]


def test_file_name_near_the_byte_limit_is_replaced():
    path = write_faces(f"{'顔' * 80}.h5", ("a0.jpg", "Ann", ANN), ("b0.jpg", "Bob", BOB))
    run_command("forget-person", "Ann", path, "--yes")
    assert read_photo_names(path) == ["b0"]
