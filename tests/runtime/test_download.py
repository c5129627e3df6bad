"""Fetching models, from a loopback server that replaces their publishers."""

import bz2
import hashlib
import http.server
import os
import threading
from pathlib import Path

import pytest

from facecli.core.errors import FacecliError
from facecli.runtime import download, model_registry
from recipes.samples import DLIB_WEIGHTS_NAME
from tests.helpers import run_command, run_expecting_error

CONTENT = b"weights" * 1000


@pytest.fixture
def server(monkeypatch):
    """An HTTP server that sends `responses` in order: a status, a body, "truncated", or "empty" without a length."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.requested_paths.append(self.path)
            response = server.responses.pop(0)
            self.send_response(response if isinstance(response, int) else 200)
            if isinstance(response, bytes):
                self.send_header("Content-Length", len(response))
            elif response == "truncated":
                self.send_header("Content-Length", 99)
            self.end_headers()
            self.wfile.write(response if isinstance(response, bytes) else b"")

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.responses = []
        server.requested_paths = []
        server.address = f"127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        monkeypatch.setattr(download, "RETRY_POLICY", download.RETRY_POLICY.new(backoff_factor=0))
        monkeypatch.setenv("FACECLI_MIRROR", f"http://{server.address}")
        monkeypatch.setenv("FACECLI_MODELS", "models")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()
        thread.join()


def make_entry(url=""):
    return model_registry.ModelEntry(
        "small", "features", "MIT", url or "unused", {"a.bin": hashlib.sha256(CONTENT).hexdigest()}, {}
    )


def test_dlib_is_downloaded_verified_converted_and_world_readable(server, model_directory):
    server.responses = [bz2.compress((model_directory / DLIB_WEIGHTS_NAME).read_bytes())]
    umask = os.umask(0o022)
    run_command("fetch-models", "dlib")
    os.umask(umask)
    assert {path.suffix: path.stat().st_mode & 0o777 for path in Path("models").iterdir()} == {
        ".bz2": 0o644,
        ".onnx": 0o644,
    }
    assert f"models/{DLIB_WEIGHTS_NAME}.bz2" in run_command("fetch-models", "--list").stdout


def test_missing_or_corrupt_model_error_names_file_and_directory(server):
    server.responses = [404, b"something else"]
    assert f"(HTTP 404 Not Found); put {DLIB_WEIGHTS_NAME}.bz2 in models" in run_expecting_error("fetch-models", "dlib")
    assert "checksum is wrong" in run_expecting_error("fetch-models", "dlib")
    assert not list(Path("models").iterdir())
    Path("models", DLIB_WEIGHTS_NAME).write_text("something else")
    assert "wrong checksum" in run_expecting_error("fetch-models", "dlib")
    assert "put w600k_r50.onnx in models" in run_expecting_error("fetch-models", "w600k_r50")


def test_transient_failures_are_retried(server):
    server.responses = [503, "truncated", "empty", CONTENT]
    assert model_registry.fetch_model(make_entry()).read_bytes() == CONTENT


def test_retry_budget_is_shared_by_statuses_and_truncated_bodies(server):
    server.responses = [503, "truncated", 503, "truncated", CONTENT]
    with pytest.raises(FacecliError, match="cannot download"):
        model_registry.fetch_model(make_entry())
    assert len(server.requested_paths) == 4
    assert not list(Path("models").iterdir())


def test_error_message_omits_password(server, monkeypatch):
    monkeypatch.setenv("FACECLI_MIRROR", f"http://ann:hunter2@{server.address}")
    server.responses = [503] * 4
    with pytest.raises(FacecliError, match=rf"cannot download http://{server.address}/a.bin \(HTTP 503") as raised:
        model_registry.fetch_model(make_entry())
    assert "hunter2" not in str(raised.value)


def test_hugging_face_urls_pin_commit_and_respect_hf_endpoint(server, monkeypatch):
    monkeypatch.delenv("FACECLI_MIRROR")
    monkeypatch.setenv("HF_ENDPOINT", f"http://{server.address}/")
    server.responses = [CONTENT]
    model_registry.fetch_model(make_entry(model_registry.load_entries()["sface"].url))
    assert server.requested_paths[0].startswith(
        "/opencv/face_recognition_sface/resolve/3d7082438a6e4551e840c9b2bb60b71e8da4b524/"
    )
    assert not [entry for entry in model_registry.load_entries().values() if "/main/" in entry.url]
