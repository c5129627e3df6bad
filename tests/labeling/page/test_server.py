"""The rules of the labeling page's server, without a browser."""

import io
import mimetypes
import os
import socket
import threading
import webbrowser
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import requests
from PIL import Image
from werkzeug.serving import BaseWSGIServer

from facecli.io.labels_document import VIDEO_COLUMNS, LabelsDocument
from facecli.labeling import sections
from tests.helpers import read_rows, run_and_parse_csv, run_command, run_expecting_error, write_rows
from tests.labeling.page.page_server import LABELS_PATH, create_embeddings, read_saved_labels
from tests.raw_samples import encode_jpeg_xl, write_dng


def test_suggestions_equal_the_names_of_classify_faces(server):
    assert server.list_sections() == [
        ("cluster", "0", 5),
        ("cluster", "1", 4),
        ("cluster", "2", 3),
        ("rest", "", 1),
        ("faceless", "", 1),
    ]
    assert server.apply("name", faces=[0], name="Ann")["message"] == "Named 1 face Ann"
    assert server.apply("reject", faces=[1], identity="Ann")["message"] == "Marked 1 face as not Ann"
    assert sorted(server.get_state(kind="suggested", key="Ann")["faces"]) == [2, 3, 4]
    rows = run_and_parse_csv("classify-faces", "album.h5", "--labels", LABELS_PATH)
    assert [index for index, row in enumerate(rows) if row["label"] == "Ann"] == [0, 2, 3, 4]
    assert server.apply("confirm", faces=[2, 3, 4], identity="Ann")["message"] == "Confirmed 3 faces as Ann"


@pytest.mark.parametrize("action", ["name", "confirm", "reject", "ignore", "restore"])
def test_request_about_a_face_that_changed_since_its_revision_is_rejected(server, action):
    revision = server.apply("name", faces=[0], name="Ann")["editId"]
    server.apply("name", faces=[1], name="Bob")
    fields = {"name": "Ann", "identity": "Ann", "revision": revision}
    response = server.post(action, faces=[1, 2], **fields)
    assert (response.status_code, response.json["isStale"]) == (409, True)
    assert read_saved_labels() == [("a0", "Ann", "yes"), ("a1", "Bob", "yes")]
    server.apply(action, faces=[2], **fields)


@pytest.mark.parametrize("change", ["erase", "rename", "reuse"])
def test_stale_request_cannot_confirm_an_identity_that_is_gone(server, change):
    server.apply("name", faces=[0], name="Ann")
    revision = server.apply("name", faces=[5], name="Bob")["editId"]
    if change == "erase":
        run_command("forget-person", "Ann", "--labels", LABELS_PATH, "--yes")
    else:
        server.apply("rename", identity="Ann", name="Anna")
    if change == "reuse":
        server.apply("rename", identity="Bob", name="Ann")
    content = LABELS_PATH.read_bytes()
    for action in "confirm", "reject", "rename":
        response = server.post(action, faces=[1], identity="Ann", name="Cy", revision=revision)
        assert response.json["error"] == "Ann has been renamed or removed"
    assert LABELS_PATH.read_bytes() == content
    assert not server.get_state()["lostFaceCount"]


def test_undo_reverts_only_its_own_edit(server):
    server.apply("name", faces=[0, 1], name="Ann")
    content = LABELS_PATH.read_bytes()
    first_id = server.apply("ignore", faces=[0])["editId"]
    second_id = server.apply("name", faces=[5], name="Bob")["editId"]
    server.apply("undo", editId=first_id)
    assert read_saved_labels() == [("a0", "Ann", "yes"), ("a1", "Ann", "yes"), ("b0", "Bob", "yes")]
    third_id = server.apply("name", faces=[5], name="Cy")["editId"]
    for edit_id in first_id, second_id:
        assert "another tab" in server.post("undo", editId=edit_id).json["error"]
    for edit_id in third_id, second_id:
        server.apply("undo", editId=edit_id)
    assert LABELS_PATH.read_bytes() == content


def test_external_edit_is_preserved_and_invalid_file_is_not_overwritten(server):
    first_id = server.apply("name", faces=[0], name="Ann")["editId"]
    with LABELS_PATH.open("a") as file:
        file.write("album/b0.png,,,,,Bob\nelsewhere.jpg,,,,,Bob,no\n")
    edits = [server.apply("name", faces=[9], name="Cy"), server.apply("rename", identity="Bob", name="Rob")]
    assert read_saved_labels() == [
        ("a0", "Ann", "yes"),
        ("b0", "Rob", ""),
        ("elsewhere", "Rob", "no"),
        ("c0", "Cy", "yes"),
    ]
    assert ("suggested", "Rob", 3) in server.list_sections()
    for edit in reversed(edits):
        server.apply("undo", editId=edit["editId"])
    assert server.post("undo", editId=first_id).json["error"] == "another program has changed labels.csv since"
    assert read_saved_labels() == [("a0", "Ann", "yes"), ("b0", "Bob", ""), ("elsewhere", "Bob", "no")]
    request = {"action": "name", "faces": [1], "name": "Ann", "revision": server.album.history.revision}
    LABELS_PATH.write_bytes(invalid_content := "path,label\né.jpg,Ann\n".encode("cp1252"))
    with requests.Session() as session:
        session.trust_env = False
        assert "not UTF-8" in session.post(f"{server.url}change", json=request).json()["error"]
    assert LABELS_PATH.read_bytes() == invalid_content


def test_rename_keeps_rejections_and_a_merge_needs_consent(server):
    server.apply("name", faces=[0], name="Ann")
    server.apply("reject", faces=[1], identity="Ann")
    server.apply("name", faces=[5], name="Bob")
    assert server.apply("rename", identity="Ann", name="ANN")["message"] == "Renamed Ann to ANN (1 face)"
    assert server.apply("rename", identity="ANN", name="bob")["mergeTarget"] == "Bob"
    assert read_saved_labels() == [("a0", "ANN", "yes"), ("a1", "ANN", "no"), ("b0", "Bob", "yes")]
    assert server.apply("rename", identity="ANN", name="bob", isMerge=True)["message"] == "Merged ANN into Bob (1 face)"
    assert read_saved_labels() == [("a0", "Bob", "yes"), ("a1", "Bob", "no"), ("b0", "Bob", "yes")]


def test_merge_with_an_identity_of_another_album_needs_consent(server):
    write_rows(LABELS_PATH, ["path", "label"], [["album/a0.png", "Ann"], ["elsewhere.png", "Bob"]])
    assert server.apply("rename", identity="Ann", name="Bob")["mergeTarget"] == "Bob"
    assert server.post("rename", identity="Ann", name="Cy", isMerge=True).json["isStale"]
    server.apply("rename", identity="Ann", name="Bob", isMerge=True)
    assert [label for _, label, _ in read_saved_labels()] == ["Bob", "Bob"]


def test_relabeling_and_restoring_preserve_user_defined_columns(server):
    LABELS_PATH.write_text('path,label,note\nalbum/a0.png,Ann,"Lisbon, 1962"\n')
    server.apply("name", faces=[0], name="Anna")
    assert [(row["label"], row["note"]) for row in read_rows(LABELS_PATH)] == [("Anna", "Lisbon, 1962")]
    server.apply("ignore", faces=[0, 1])
    assert server.apply("restore", faces=[0, 1])["message"] == "Restored 2 faces"
    assert [(row["verdict"], row["note"]) for row in read_rows(LABELS_PATH)] == [("", "Lisbon, 1962")]
    assert ("cluster", "0", 5) in server.list_sections()


def test_unmatched_rows_are_reported_and_typed_rows_get_digests(server):
    write_rows(
        LABELS_PATH, ["path", "label"], [["album/a0.png", "Ann"], ["gone.png", "Bob"], ["album/empty.png", "Cy"]]
    )
    (warning,) = server.get_state()["warnings"]
    assert "2 rows match no face" in warning and "gone.png" in warning
    server.apply("undo", editId=server.apply("ignore", faces=[12])["editId"])
    assert [row["digest"] for row in read_rows(LABELS_PATH)] == [server.album.embeddings.cache_key[0][:17], "", ""]


@pytest.mark.parametrize("older_content", [None, b"label;path\nAnn;album/a0.png\nAnn;album/a1.png\n"])
def test_decisions_that_an_older_version_lacks_can_be_restored(server, older_content):
    server.apply("name", faces=[0, 1], name="Ann")
    older_content = older_content or LABELS_PATH.read_bytes()
    server.apply("name", faces=[1, 5], name="Bob")
    server.apply("draw", photo=-1, box=[5, 5, 40, 40], name="Cy")
    LABELS_PATH.write_bytes(older_content)
    server.apply("name", faces=[9], name="Di")
    assert server.get_state()["lostFaceCount"] == 3
    assert server.apply("restoreLost")["message"] == "Restored your decisions about 3 faces"
    document = LabelsDocument(LABELS_PATH)
    names = {Path(row.path).stem: row.label.name for row in map(document.parse_row, document.rows)}
    assert names == {"a0": "Ann", "a1": "Bob", "b0": "Bob", "c0": "Di", "empty": "Cy"}
    assert len(document.rows) == 5 and not server.get_state()["lostFaceCount"]


def test_erased_identity_is_not_offered_for_restoring(server):
    server.apply("name", faces=[0], name="Ann")
    run_command("forget-person", "Ann", "album.h5", "--labels", LABELS_PATH, "--yes")
    state = server.get_state()
    assert not state["lostFaceCount"] and "album.h5 has changed" in state["warnings"][0]
    assert server.post("restoreLost").status_code == 409 and not read_saved_labels()


def test_drawn_box_is_a_row_that_later_sessions_show(server, start_page_server):
    server.apply("draw", photo=0, box=[100, 30, 400, 80.5], name="Cy")
    (row,) = read_rows(LABELS_PATH)
    assert list(row.values())[:7] == ["album/a0.png", "100.00", "30.00", "159.00", "80.50", "Cy", "yes"]
    for box in [12, 22, 50, 60], [102, 30, 159, 80], [70, 70, 72, 90], [500, 500, 600, 600]:
        assert server.post("draw", photo=0, box=box, name="Di").status_code == 409
    server = start_page_server(server.album.embeddings)
    assert {("person", "Cy", 1), ("drawn", "", 1)} <= set(server.list_sections()) and not server.get_state()["warnings"]
    faces = server.get("photos/0").json["faces"]
    assert [(face["id"], face["name"], face["isDrawn"]) for face in faces] == [(0, "", False), (13, "Cy", True)]
    assert server.get("faces/13.jpg").mimetype == "image/jpeg"
    assert server.post("removeBox", faces=[0]).status_code == 400
    server.apply("name", faces=[13], name="Di")
    assert read_saved_labels() == [("a0", "Di", "yes")]
    server.apply("removeBox", faces=[13])
    assert not read_saved_labels() and len(server.get("photos/0").json["faces"]) == 1


def test_person_is_sorted_by_date_or_typicality_and_merge_candidates_by_similarity(server):
    server.apply("name", faces=[0, 1, 2, 12], name="Ann")
    server.apply("name", faces=[5], name="Bob")
    server.apply("name", faces=[3], name="Mom")
    server.apply("draw", photo=-1, box=[5, 5, 40, 40], name="Ann")
    assert server.get_state(kind="person", key="Ann", order="date")["faces"] == [12, 2, 1, 0, 13]
    assert server.get_state(kind="person", key="Ann", order="typicality")["faces"][::4] == [12, 13]
    assert [person["key"] for person in server.get("merge-candidates", identity="Ann").json] == ["Mom", "Bob"]


def test_video_face_has_its_time(start_page_server):
    embeddings = create_embeddings()
    seconds = np.tile([60, 70, 65.5], (len(embeddings), 1))
    paths = np.array([f"{index}.mp4" for index in range(len(embeddings))], object)
    embeddings = replace(embeddings, path=paths, faces=embeddings.faces.replace_columns(seconds=seconds))
    server = start_page_server(embeddings, LabelsDocument(LABELS_PATH, columns=VIDEO_COLUMNS))
    assert server.get("tiles", id=0).json[0]["time"] == 65.5
    server.apply("name", faces=[0], name="Ann")
    assert read_rows(LABELS_PATH)[0]["time"] == "65.500"


def test_outdated_suggestions_of_a_large_album_obey_the_current_labels(start_page_server, monkeypatch):
    write_rows(LABELS_PATH, ["path", "label"], [["album/a0.png", "Ann"], ["album/b0.png", "Bob"]])
    monkeypatch.setattr(sections, "MAX_FACES_TO_AWAIT", 0)
    monkeypatch.setattr(sections, "SUGGESTION_TIMEOUT_SECONDS", 0.01)
    server = start_page_server(create_embeddings())

    def wait_for_suggestions():
        while server.get_state()["isSuggesting"]:
            pass
        return [section[1:] for section in server.list_sections() if section[0] == "suggested"]

    assert wait_for_suggestions() == [("Ann", 4), ("Bob", 3)]
    may_continue = threading.Event()
    suggest_identities = sections.suggest_identities
    monkeypatch.setattr(sections, "suggest_identities", lambda *args: may_continue.wait() and suggest_identities(*args))
    server.apply("reject", faces=[1], identity="Ann")
    server.apply("rename", identity="Bob", name="Rob")
    assert [section[1:] for section in server.list_sections() if section[0] == "suggested"] == [("Ann", 3)]
    may_continue.set()
    assert wait_for_suggestions() == [("Ann", 3), ("Rob", 3)]


def test_server_rejects_invalid_token_origin_and_fields(server):
    origin, token, _ = server.url.rsplit("/", 2)
    assert origin.startswith("http://127.0.0.1:") and len(token) >= 32
    with requests.Session() as session:
        session.trust_env = False
        for path in "/", "/wrong/state", "/wrong/faces/0.jpg", "/wrong/static/main.js", f"/{token}/faces/13.jpg":
            assert session.get(origin + path).status_code == 404
        for headers in {"Host": "example.com"}, {"Origin": "http://example.com"}:
            assert session.post(f"{server.url}change", json={}, headers=headers).status_code == 403
    for faces in [-1], [13], [], [True], ["0"]:
        assert server.post("name", faces=faces, name="Ann").status_code == 400
    for box in [1, 2, 3], [0, 0, "9", 9], [0, 0, float("nan"), 9]:
        assert server.post("draw", photo=0, box=box, name="Ann").status_code == 400
    assert server.post("name", faces=[0], name=" ").status_code == 409 and not LABELS_PATH.exists()


def test_replaced_or_missing_photo_is_reported_with_its_path(server):
    Image.new("RGB", (99, 99)).save("album/a0.png")
    os.remove("album/a1.png")
    assert "a0.png: it has changed" in server.get("faces/0.jpg").json["error"]
    assert "a1.png: " in server.get("photos/1").json["error"]
    assert server.get("faces/2.jpg").status_code == server.get("faces/-1.jpg").status_code == 200


def test_raw_and_jpeg_xl_photos_are_served_as_upright_jpegs(start_page_server, collins_image):
    photo = collins_image.crop((0, 0, 400, 300)).resize((1200, 900))
    write_dng("a.dng", photo, photo, orientation=6)
    Path("b.jxl").write_bytes(encode_jpeg_xl(photo, "2020:01:02 03:04:05", 6))
    paths = np.array(["a.dng", "b.jxl"], object)
    server = start_page_server(replace(create_embeddings([2]), path=paths, cache_key=np.array(["", ""], object)))
    for face in 0, 1:
        served = Image.open(io.BytesIO(server.get(f"photos/{face}.jpg").data))
        assert served.format == "JPEG" and np.abs(np.subtract(served, photo, dtype=float)).mean() < 5
        assert server.get(f"photos/{face}").json["size"] == [1200, 900]


def test_scripts_have_their_type_whatever_the_system_registers(server, monkeypatch):
    monkeypatch.setattr(mimetypes, "guess_type", lambda *_arguments, **_options: ("text/plain", None))
    types = [server.get(path).mimetype for path in ("", "static/main.js", "static/page.css")]
    assert types == ["text/html", "text/javascript", "text/css"]


def test_command_serves_while_the_browser_runs_and_reports_unmatched_rows(monkeypatch):
    create_embeddings()
    write_rows(LABELS_PATH, ["path", "label"], [["gone.png", "Bob"]])
    status_codes = []

    def run_foreground_browser(url):
        with requests.Session() as session:
            session.trust_env = False
            status_codes.append(session.get(url, timeout=30).status_code)
        has_loaded.set()

    has_loaded = threading.Event()
    monkeypatch.setattr(webbrowser, "open", run_foreground_browser)
    monkeypatch.setattr(BaseWSGIServer, "serve_forever", lambda server: (server.handle_request(), has_loaded.wait(30)))
    result = run_command("label-faces", "album.h5", "--labels", LABELS_PATH, "--open")
    assert status_codes == [200] and "1 row matches no face" in result.stderr


def test_busy_port_is_a_clear_error():
    create_embeddings()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        error = run_expecting_error("label-faces", "album.h5", "--labels", LABELS_PATH, "--port", port)
    assert f"port {port}: another program is using it; choose another --port" in error
