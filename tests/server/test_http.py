"""The requests of `serve-faces`, against one server. Each test starts with an empty gallery."""

import http.client
import io
import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from urllib.parse import quote, urlsplit

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import facecli
from facecli.server.limits import MAX_BODY_BYTES
from tests.helpers import ROOT, compose_group_image, load_stored_embeddings, run_and_parse_csv, run_command, save_image
from tests.programs import find_program
from tests.server.harness import EMBEDDER, KEY, Server

QUEUE_SIZE = 4


@pytest.fixture(scope="module")
def module_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("served") / "known.h5", "--queue-size", QUEUE_SIZE) as server:
        yield server
        server.process.terminate()
        assert server.process.communicate() == ("", "")  # nothing was logged
        assert server.process.returncode == 0
        assert os.listdir(server.gallery_path.parent) == ["known.h5"]


@pytest.fixture
def server(module_server):
    for name in module_server.list_names():
        assert module_server.send("DELETE", f"/identities/{quote(name, safe='')}/").status_code == 200
    return module_server


def encode_image(image, image_format="PNG"):
    buffer = io.BytesIO()
    image.save(buffer, image_format)
    return buffer.getvalue()


def start_upload(server, content_length):
    """Send the headers of a request without its body, and return the connection."""
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=60)
    connection.putrequest("POST", "/detect")
    connection.putheader("Authorization", f"Bearer {KEY}")
    connection.putheader("Content-Type", "multipart/form-data; boundary=b")
    connection.putheader("Content-Length", content_length)
    connection.endheaders()
    return connection


def test_service_api_and_commands_agree(server, portraits):
    for name, paths in zip(("Ann", "Bob", "Zoë/B"), portraits, strict=False):
        for path in paths[:2]:
            assert server.enroll(name, path)["identity"] == name
    probe = save_image(compose_group_image([portraits[index][2] for index in (0, 1, 3)], [1.6, 2, 1.5]), "group.png")

    run_command("embed", probe, "--embedder", EMBEDDER, "-o", "probe.h5")
    expected = load_stored_embeddings("probe.h5").faces
    embedded = server.post("/embed", probe)["faces"]
    for column in "embedding", "box", "prob", "points":
        np.testing.assert_array_equal(np.float32([face[column] for face in embedded]), getattr(expected, column))
    assert [face["box"] for face in server.post("/detect", probe)["faces"]] == [face["box"] for face in embedded]

    identified = [(face["label"], face["score"]) for face in server.post("/identify", probe)["faces"]]
    rows = run_and_parse_csv("classify-faces", "probe.h5", "--gallery", server.gallery_path)
    gallery = facecli.Gallery.load(server.gallery_path)
    result = gallery.name(probe)
    assert identified == [(row["label"], float(row["score"])) for row in rows]
    assert identified == list(zip(result.labels, result.scores, strict=True))
    assert sorted(label for label, _ in identified) == ["Ann", "Bob", "unknown"]

    pair = portraits[0][0], portraits[0][2]
    (row,) = run_and_parse_csv("verify-pairs", *pair, "--embedder", EMBEDDER, "--far", 1e-5)
    verdict = facecli.verify(*pair, embedder=EMBEDDER, far=1e-5)
    expected_verdict = {"match": True, "score": verdict.score, "status": "ok", "threshold": verdict.threshold}
    assert server.post("/verify", *pair, far=1e-5) == expected_verdict
    assert (verdict.score, verdict.threshold) == pytest.approx((float(row["score"]), float(row["threshold"])), abs=1e-6)
    for name, match in ("ann", True), ("Bob", False):
        answer = server.post("/verify", pair[1], identity=name)
        assert (answer["match"], answer["score"]) == (match, gallery.verify(pair[1], name).score)


def test_missing_face_gets_no_decision(server, portraits, faceless_image):
    faceless = encode_image(faceless_image.resize((150, 100)))
    assert server.post("/identify", faceless) == {"faces": []}
    assert [face["label"] for face in server.post("/identify", portraits[0][0])["faces"]] == ["unknown"]
    verdict = server.post("/verify", portraits[0][0], encode_image(Image.new("RGB", (90, 90))))
    assert (verdict["match"], verdict["score"], verdict["status"]) == (None, None, "no face (path2)")
    assert server.send("POST", "/identities/Ann", faceless).status_code == 422
    assert server.list_names() == []


def test_manual_examples_run(server, portraits):
    for name, path in zip(("ann.jpg", "door.jpg"), portraits[0], strict=False):
        save_image(Image.open(path), name)
    (script,) = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/service.md").read_text(), re.DOTALL)
    assignment, *commands = script.splitlines()
    environment = os.environ | {"URL": server.url, "FACECLI_API_KEY": KEY, "no_proxy": "127.0.0.1"}

    def run_with_curl(command):
        return json.loads(subprocess.check_output(["sh", "-c", f"{assignment}; {command}"], env=environment))

    def run_with_requests(command):
        *arguments, url = shlex.split(command)[2:]
        options = list(zip(arguments[::2], arguments[1::2], strict=True))
        fields = [value.split("=") for option, value in options if option == "-F"]
        images = [value.removeprefix("@") for name, value in fields if name == "image"]
        method = dict(options).get("-X", "POST" if fields else "GET")
        headers = {"Authorization": f"Bearer {KEY}"} if ("-H", "$AUTH") in options else {}
        data = [(name, value) for name, value in fields if name != "image"]
        return server.send(method, url.removeprefix("$URL"), *images, data=data, headers=headers).json()

    for run in [run_with_requests, run_with_curl] if find_program("curl") else [run_with_requests]:
        enrolled, listed, identified, claimed, paired, detected, embedded, erased, health = map(run, commands)
        assert enrolled["identity"] == erased["identity"] == identified["faces"][0]["label"] == "Ann Lee"
        assert listed["identities"] == ["Ann Lee"] and claimed["match"] and paired["match"]
        assert len(detected["faces"]) == 1 and len(embedded["faces"][0]["embedding"]) == 512
        assert health == {"status": "ok"} and server.list_names() == []


def test_key_is_required_where_the_schema_says_so(server):
    for path, operations in server.send("GET", "/openapi.json", headers={}).json()["paths"].items():
        for method in operations.keys() - {"parameters"}:
            for authorization in "", "Bearer", f"Bearer {KEY}x", f"Basic {KEY}", KEY, "Bearer é":
                status = server.send(method, path, headers={"Authorization": authorization}).status_code
                assert status == (200 if path in ("/health", "/openapi.json") else 401)
                assert bool(operations[method]["security"]) == (status == 401)


def test_responses_match_the_schema(server, portraits):
    document = server.send("GET", "/openapi.json").json()
    operations = [
        (path, method) for path, item in document["paths"].items() for method in item if method != "parameters"
    ]
    portrait = encode_image(Image.open(portraits[0][0]), "JPEG")
    images = st.sampled_from([portrait, portrait, portrait[:700], b"", encode_image(Image.new("L", (1, 1)))])
    names = st.just("Ann") | st.text(st.characters(codec="utf-8", exclude_characters="."), min_size=1, max_size=220)
    server.enroll("Ann", portrait)

    def generate_values(schema):
        """Return a strategy for the list of a field's values."""
        if schema["type"] == "array":
            return st.lists(images, min_size=schema["minItems"], max_size=schema["maxItems"])
        if schema["type"] == "number":
            return st.tuples(st.floats(1e-6, schema["exclusiveMaximum"], exclude_max=True).map(str))
        return st.tuples(images if schema.get("format") == "binary" else names)

    def check_operation(path, method):
        operation = document["paths"][path][method]
        statuses = set()

        @settings(max_examples=25 if "requestBody" in operation else 5)
        @given(st.data())
        def check_request(data):
            parts = []
            is_valid = True
            if "requestBody" in operation:
                schema = operation["requestBody"]["content"]["multipart/form-data"]["schema"]
                schema = data.draw(st.sampled_from(schema.get("oneOf", [schema])))
                for name, field in schema["properties"].items():
                    if name in schema["required"] or data.draw(st.booleans()):
                        parts += [(name, value) for value in data.draw(generate_values(field))]
                mutation = data.draw(st.sampled_from([None, None, "drop", "repeat", "unknown"]))
                is_valid = mutation is None
                parts = {"drop": parts[1:], "repeat": [*parts, parts[0]], "unknown": [*parts, ("url", "a")]}.get(
                    mutation, parts
                )
            files = [(name, ("file" if isinstance(value, bytes) else None, value)) for name, value in parts]
            name = data.draw(names)
            response = server.send(method, path.format(name=quote(name, safe="")), files=files)
            described = operation["responses"][str(response.status_code)]["content"][response.headers["Content-Type"]]
            jsonschema.validate(response.json(), described["schema"])
            is_name_error = "name" in response.json().get("error", "")
            assert (response.status_code != 400 or is_name_error) if is_valid else response.status_code == 400
            statuses.add(response.status_code)

        check_request()
        assert 200 in statuses, (path, method)

    for path, method in operations:
        check_operation(path, method)


def test_invalid_requests_get_json_errors(server, portraits):
    portrait = portraits[0][0]
    multipart_headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "multipart/form-data; boundary=b"}
    for response, status, message in [
        (server.send("POST", "/detect", files={"image": (None, str(portrait))}), 400, "no path or URL"),
        (server.send("POST", "/detect", json={"image": "a.jpg"}), 400, "multipart/form-data"),
        (server.send("POST", "/detect", data=b"\xff" * 99, headers=multipart_headers), 400, "invalid"),
        (server.send("POST", "/detect?threshold=0.1", portrait), 400, "query"),
        (server.send("POST", "/detect", b"text"), 422, "known format"),
        (server.send("POST", "/verify", portrait, portrait, data={"far": "nan"}), 400, "far='nan'"),
        (server.send("POST", "/verify", portrait, data={"identity": "Nobody"}), 404, "Nobody"),
        (server.send("POST", "/identities/", portrait), 400, "cannot be empty"),
        (server.send("POST", "/identities/Unknown", portrait), 400, "cannot be empty"),
        (server.send("POST", "/identities/M%FCller", portrait), 400, "UTF-8"),
        (server.send("DELETE", "/identities/%20"), 400, "cannot be empty"),
        (server.send("DELETE", "/identities/Nobody"), 404, "Nobody"),
        (server.send("DELETE", "/identities"), 405, "Not Allowed"),
        (server.send("GET", "/missing"), 404, "Not Found"),
    ]:
        assert response.status_code == status and message in response.json()["error"], response.url


def test_limits_are_enforced(server, portraits):
    connection = start_upload(server, MAX_BODY_BYTES + 1)
    assert connection.getresponse().status == 413
    connection.close()
    headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "multipart/form-data; boundary=b"}
    chunks = [b'--b\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n', bytes(MAX_BODY_BYTES)]
    assert server.send("POST", "/detect", data=iter(chunks), headers=headers).status_code == 413
    for side in 8001, 20_000:  # above the service's limit, and above Pillow's
        assert server.send("POST", "/detect", f"P5 {side} {side} 255 ".encode()).status_code == 413

    connections = [start_upload(server, 100) for _ in range(QUEUE_SIZE)]
    while (response := server.send("GET", "/identities")).status_code == 200:  # until the server has read the headers
        pass
    assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
    assert server.send("GET", "/health").status_code == 200
    for connection in connections:
        connection.close()
    while server.send("GET", "/identities").status_code == 503:
        pass
    assert server.post("/detect", portraits[0][0])["faces"]


def test_commands_may_write_the_served_file(server, portraits):
    server.enroll("Ann", portraits[0][0])
    Path("people/Bob").mkdir(parents=True)
    shutil.copy(portraits[1][0], "people/Bob")
    run_command("embed", "people", "--people", "-o", server.gallery_path, "--append")
    assert server.post("/identify", portraits[1][1])["faces"][0]["label"] == "Bob"
    server.enroll("Cy", portraits[2][0])
    run_command("forget-person", "Ann", server.gallery_path, "--yes")
    assert server.post("/identify", portraits[0][0])["faces"][0]["label"] == "unknown"
    server.enroll("Di", portraits[3][0])
    assert (
        load_stored_embeddings(server.gallery_path).faces.label.tolist() == server.list_names() == ["Bob", "Cy", "Di"]
    )
