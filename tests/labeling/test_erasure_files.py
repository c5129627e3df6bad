"""forget-person with other programs' data, backups, kills and other writers."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import h5py
import pytest

from facecli.io.labels_document import LabelsDocument
from facecli.labeling.album import Album
from facecli.labeling.edit_history import StaleRequestError
from tests.helpers import load_stored_embeddings, read_rows, run_command, run_expecting_error, write_rows
from tests.labeling.test_erasure import ANN, BOB, read_directory, read_photo_names, write_faces, write_labels
from tests.labels_writer import create_album


def list_files_containing(content):
    return [path for path in Path().rglob("*") if path.is_file() and content in path.read_bytes()]


def test_foreign_h5_groups_attributes_and_types_are_preserved():
    write_faces("album.h5", ("a.jpg", "Annabel", ANN), ("b.jpg", "Bob", BOB))
    with h5py.File("album.h5", "r+") as file:
        file.attrs["size"] = [112, 96]
        file["owner"] = "archive"
        file.create_dataset("code", data=[b"a1", b"b2"], dtype="S2").attrs["unit"] = "shelf"
        file["camera/lens/length"] = [35, 50]
        file["camera"].attrs["maker"] = "none"
    assert "not searched: camera" in run_command("forget-person", "Annabel", "album.h5", "--yes").stdout
    with h5py.File("album.h5") as file:
        assert file.attrs["size"].tolist() == [112, 96]
        assert file["owner"][()] == b"archive"
        assert (file["code"][()].tolist(), file["code"].dtype, file["code"].attrs["unit"]) == ([b"b2"], "S2", "shelf")
        assert file["camera/lens/length"][()].tolist() == [35, 50]
        assert file["camera"].attrs["maker"] == "none"
    assert read_photo_names("album.h5") == ["b"]
    assert not list_files_containing(b"Annabel")


@pytest.mark.parametrize("line_ending", ["\n", "\r\n"])
def test_csv_changes_only_in_the_affected_rows(line_ending):
    lines = [
        "\ufeffFaces of 2021",
        "",
        "Image;Label;E0;E1;Note;;;Metric;Threshold",
        'a.jpg;Ann;1;0;"two\nlines";;;cosine;0.35',
        "b.jpg;Bob;0;1,0;'=1;x;y;cosine;0.35",
        'c.jpg;Ann;0;1;"one;\nmore";x;y;cosine;0.35',
        "Total;3",
        "",
    ]
    Path("album.csv").write_text(line_ending.join(lines), "utf-8", newline="")
    run_command("forget-person", "Ann", "album.csv", "--labels", write_labels(["c.jpg", "Bob"]), "--yes")
    expected = [*lines[:3], lines[4], lines[5].replace("Ann", ""), *lines[6:]]
    assert Path("album.csv").read_bytes() == line_ending.join(expected).encode()


@pytest.mark.parametrize("suffix", [".h5", ".npz", ".csv"])
def test_identity_is_erased_from_the_backup_that_embed_kept(gallery_directory, suffix):
    Path("store").mkdir()
    output = write_faces(f"store/gallery{suffix}", ("a.jpg", "Annabel", ANN), ("b.jpg", "Bob", BOB))
    photo_list = write_rows("photos.csv", ["path", "label"], [[gallery_directory / "Bob/1.jpg", "Bob"]])
    run_command("embed", photo_list, "-o", output)
    (backup,) = Path("store").glob("gallery.replaced-*")
    users_copy = Path(shutil.copy(backup, f"store/gallery.edited-by-hand{suffix}"))
    Path(f"link{suffix}").symlink_to(output)
    plan = run_command("forget-person", "Annabel", f"link{suffix}", "--yes").stdout
    assert f"{backup.name}: remove 1 faces" in plan
    assert (read_photo_names(backup), read_photo_names(output)) == (["b"], ["1"])
    assert read_photo_names(users_copy) == ["a", "b"]


def test_rerun_after_a_kill_at_any_step_leaves_no_copy_of_the_name(monkeypatch, tmp_path_factory):
    write_faces("album.h5", ("a.jpg", "Annabel", ANN), ("b.jpg", "Bob", BOB))
    shutil.copy("album.h5", "album.replaced-0123abcd.h5")
    Path(".album.h5.resume").write_text("Annabel")
    write_faces("2021.h5", ("a1.jpg", "", ANN), ("b1.jpg", "Bob", BOB))
    labels = write_labels(["a.jpg", "Annabel"])
    command = ["forget-person", "Annabel", "album.h5", "2021.h5", "--labels", labels, "--yes"]
    snapshots = []
    replace_file = os.replace

    def replace_and_snapshot(*paths):
        replace_file(*paths)
        snapshots.append(read_directory())

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace_and_snapshot)
        run_command(*command)
    assert len(snapshots) >= 4
    for snapshot in snapshots:
        monkeypatch.chdir(tmp_path_factory.mktemp("killed"))
        for path, content in snapshot.items():
            path.write_bytes(content)
        run_command(*command, status=0 if b"Annabel" in snapshot[Path("labels.csv")] else 1)
        assert not list_files_containing(b"Annabel")
        assert (read_photo_names("album.h5"), read_photo_names("2021.h5")) == (["b"], ["b1"])


def test_unknown_name_keeps_caches():
    write_faces("album.h5", ("b.jpg", "Bob", BOB))
    Path(".album.h5.resume").write_text("cached faces")
    before = read_directory()
    assert "nobody of that name" in run_expecting_error("forget-person", "Ann", "album.h5", "--yes")
    assert read_directory() == before


def undo_all_edits(album):
    for edit_id in reversed(list(album.history.edits)):
        with suppress(StaleRequestError):
            album.undo_edit(edit_id)


@pytest.mark.parametrize(
    "edit",
    [undo_all_edits, lambda album: album.rename_identity("Annabel", "Anna"), lambda _: None],
    ids=["undo", "rename", "none"],
)
def test_running_labeling_session_does_not_restore_the_erased_identity(edit):
    write_faces("album.h5", ("a.jpg", "", ANN), ("b.jpg", "", BOB))
    album = Album(load_stored_embeddings("album.h5"), LabelsDocument(Path("labels.csv")))
    album.label_faces([0], "yes", "Annabel")
    album.label_faces([1], "yes", "Bob")
    run_command("forget-person", "Annabel", "album.h5", "--labels", "labels.csv", "--yes")
    edit(album)
    album.label_faces([1], "no", "Carl")
    assert [row["label"] for row in read_rows("labels.csv")] == ["Bob", "Carl"]
    undo_all_edits(album)
    assert [row["label"] for row in read_rows("labels.csv")] == ["Bob"]
    assert album.load_user_labels().names.tolist() == ["", "Bob"]


def test_concurrent_erasures_and_decisions_are_all_applied():
    erased_names = [f"Erased {index}" for index in range(5)]
    write_labels(*([f"{name}.jpg", name] for name in erased_names))
    album = create_album(Path("labels.csv"), ["a.jpg"])
    expected_names = []

    def erase_identities():
        for name in erased_names:
            run_command("forget-person", name, "--labels", "labels.csv", "--yes")

    with ThreadPoolExecutor() as executor:
        erasures = executor.submit(erase_identities)
        while not wait([erasures], timeout=0.005).done:
            expected_names.append(f"Person {len(expected_names)}")
            album.label_faces([0], "no", expected_names[-1])
        erasures.result()
    assert expected_names
    assert [row["label"] for row in read_rows("labels.csv")] == expected_names
