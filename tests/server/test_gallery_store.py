"""The served gallery's file: durability, concurrent writers and readers, and erasure."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest

from facecli.core.errors import FacecliError
from facecli.core.records import Faces, MediaItem
from facecli.io import h5_appender, locking
from facecli.io.embeddings import write_embeddings
from facecli.io.result_tables import save_backup
from facecli.server.gallery_store import GalleryStore
from facecli.server.limits import UnavailableError
from tests.helpers import FIXTURES, load_stored_embeddings
from tests.server.harness import EMBEDDER, find_traces, make_face, write_synthetic_gallery


def open_store(path="known.h5"):
    return GalleryStore(Path(path), EMBEDDER, None, None)


def read_labels(path="known.h5"):
    return load_stored_embeddings(path).faces.label.tolist()


@pytest.mark.parametrize("name", ["known.h5", "known.npz"])
def test_file_holds_each_change_when_it_returns(name):
    store = open_store(name)
    Path(name).chmod(0o640)
    for seed, label in enumerate(["Ann", "Bob", "ANN", "Zoë"]):
        store.enroll(label, make_face(seed))
        np.testing.assert_array_equal(load_stored_embeddings(name).faces.embedding[-1:], make_face(seed).embedding)
    store.erase("bob")
    store.enroll("Cy", make_face(4))
    assert read_labels(name) == ["Ann", "Ann", "Zoë", "Cy"] and store.get_gallery().names == ["Ann", "Cy", "Zoë"]
    assert Path(name).stat().st_mode & 0o777 == 0o640 and not find_traces(".", b"Bob")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reuses the spare")
def test_enrollment_copies_the_file_only_for_a_reader_or_a_hard_link(monkeypatch):
    store = open_store(write_synthetic_gallery("known.h5", 3))
    store.erase("id0")
    copies = []
    copy_file = shutil.copyfile
    monkeypatch.setattr(shutil, "copyfile", lambda *paths: copies.append(copy_file(*paths)))
    monkeypatch.setattr(store, "_rewrite_file", None)
    for seed in range(10, 14):
        store.enroll(f"new{seed}", make_face(seed))
    assert not copies

    content = Path("known.h5").read_bytes()
    with open("known.h5", "rb") as reader:
        store.enroll("a", make_face(20))
        store.enroll("b", make_face(21))
        assert reader.read() == content
    content = Path("known.h5").read_bytes()
    Path("snapshot").hardlink_to("known.h5")
    store.enroll("c", make_face(22))
    store.enroll("d", make_face(23))
    assert Path("snapshot").read_bytes() == content and len(copies) == 2
    assert read_labels() == ["id1", "id2", "new10", "new11", "new12", "new13", *"abcd"]


def test_two_stores_lose_nothing_and_erase_from_both_spares(monkeypatch):
    monkeypatch.setattr(locking, "SILENT_WAIT_SECONDS", 120)  # the lock's timeout, which a busy machine can reach
    stores = open_store(), open_store()
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda seed: stores[seed % 2].enroll(f"person-{seed:02}", make_face(seed)), range(12)))
    stores[1].prepare_next_change()
    stores[0].erase("person-03")
    expected = [f"person-{seed:02}" for seed in range(12) if seed != 3]
    assert not find_traces(".", b"person-03", make_face(3).embedding.tobytes())
    assert sorted(read_labels()) == stores[0].get_gallery().names == stores[1].get_gallery().names == expected


def test_erasure_covers_unlabeled_faces_and_backups():
    store = open_store()
    similar_face = make_face(0).replace_columns(embedding=make_face(0).embedding + 0.3 * make_face(9).embedding)
    items = [
        MediaItem("Annika/a.jpg", faces=Faces.concat([make_face(0).replace_columns(label=["Annika"]), make_face(1)])),
        MediaItem("Annika/blank.jpg", "Annika", Faces.of(), "no face"),
        MediaItem("party.jpg", faces=similar_face),
        MediaItem("other.jpg", faces=make_face(2)),
        MediaItem("Bob/a.jpg", faces=make_face(3).replace_columns(label=["Bob"])),
    ]
    write_embeddings(Path("known.h5"), store.spec, 512, items)
    backup_path = save_backup(Path("known.h5"), "replaced")
    store.prepare_next_change()
    traces = b"Annika", make_face(0).embedding.tobytes(), similar_face.embedding.tobytes()
    assert len(find_traces(".", *traces)) == 3
    store.erase("annika")
    assert not find_traces(".", *traces)
    for path in "known.h5", backup_path:
        assert load_stored_embeddings(path).path.tolist() == ["other.jpg", "Bob/a.jpg"]
    store.erase("Bob")
    assert read_labels() == [""] and open_store().get_gallery().names == []


def test_failed_write_changes_nothing(monkeypatch):
    store = open_store()
    store.enroll("Ann", make_face(0))

    def fail_on_full_disk(_path):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(h5_appender, "sync_file", fail_on_full_disk)
        with pytest.raises(UnavailableError, match="No space"):
            store.enroll("Bob", make_face(1))
    assert os.listdir() == ["known.h5"]
    store.enroll("Cy", make_face(2))
    assert read_labels() == store.get_gallery().names == ["Ann", "Cy"]


def test_moved_file_is_reported_and_not_recreated():
    store = open_store()
    store.enroll("Ann", make_face(0))
    Path("known.h5").rename("moved.h5")
    with pytest.raises(UnavailableError, match="No such file"):
        store.enroll("Bob", make_face(1))
    Path("moved.h5").rename("known.h5")
    store.enroll("Bob", make_face(1))
    assert read_labels() == ["Ann", "Bob"]


def test_released_file_keeps_its_rows_and_embedder():
    path = Path(shutil.copy(FIXTURES / "v1/embeddings.h5", "known.h5"))
    before = load_stored_embeddings(path).faces
    with pytest.raises(FacecliError, match="cannot be compared"):
        open_store()
    store = GalleryStore(path, None, None, None)
    for name in "Ann", "Bob":
        store.enroll(name, before[0].replace_columns(quality=[0.9]))
    assert read_labels() == [*before.label, "Ann", "Bob"]
    np.testing.assert_array_equal(load_stored_embeddings(path).faces.embedding[:-2], before.embedding)


def test_arrays_of_other_programs_are_never_dropped():
    with h5py.File(write_synthetic_gallery("known.h5", 2), "r+") as file:
        file["badge"] = [7, 8]
    store = open_store()
    with pytest.raises(UnavailableError, match="would drop 'badge'"):
        store.enroll("Ann", make_face(5))
    store.erase("id0")
    with h5py.File("known.h5") as file:
        assert file["badge"][()].tolist() == [8]
