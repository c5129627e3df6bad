"""`serve-faces` under concurrent clients, and when it or a worker is killed."""

import itertools
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import requests

from facecli.recognition.live_gallery import MAX_FULL_ENROLLMENT_FACES
from tests.helpers import load_stored_embeddings, run_and_parse_csv, run_command, run_expecting_error
from tests.server.harness import Server, find_traces, write_synthetic_gallery

CLIENT_COUNT = 32


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_acknowledged_changes_survive_sigkill(portraits):
    path = write_synthetic_gallery("known.h5", 20)
    enrolled = set()
    erased = set()
    statuses = set()

    def run_client(server, client_id):
        image = portraits[client_id % len(portraits)][0]
        try:
            for step in itertools.count(client_id):
                name = f"client-{client_id}-{step}-"
                if step % 4 == 0:
                    statuses.add(server.send("POST", "/identify", image).status_code)
                    statuses.add(server.send("POST", "/embed", b"text").status_code)
                    continue
                server.send("POST", f"/identities/{name}", image).raise_for_status()
                if step % 4 > 1:
                    enrolled.add(name)
                else:
                    server.send("DELETE", f"/identities/{name}").raise_for_status()
                    erased.add(name)
        except requests.ConnectionError, requests.exceptions.ChunkedEncodingError:
            return
        except requests.HTTPError as error:
            statuses.add(error.response.status_code)

    with ThreadPoolExecutor(CLIENT_COUNT) as executor, Server(path) as server:
        clients = [executor.submit(run_client, server, client_id) for client_id in range(CLIENT_COUNT)]
        while len(erased) < 3 and not all(client.done() for client in clients):
            acknowledged = enrolled.copy()
            assert acknowledged <= set(load_stored_embeddings(path).faces.label)
            time.sleep(0.2)
        children = psutil.Process(server.process.pid).children()
    for client in clients:
        client.result()
    wait_until(lambda: not any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in children))
    assert enrolled and erased and statuses - {503} == {200, 422}
    assert enrolled <= set(load_stored_embeddings(path).faces.label)
    assert not find_traces(".", *(name.encode() for name in erased))


def test_large_gallery_converges_to_the_command_and_stops_cleanly(portraits):
    path = write_synthetic_gallery("known.h5", MAX_FULL_ENROLLMENT_FACES + 1)
    Path(".known.0123abcd.draft.h5").write_text("left by a killed server")
    with Server(path, key="") as server:
        assert len(server.key) >= 32
        server.enroll("Ann", portraits[0][0])
        probes = portraits[0][1], portraits[1][0]
        assert [server.post("/identify", probe)["faces"][0]["label"] for probe in probes] == ["Ann", "unknown"]
        wait_until(lambda: not server.send("GET", "/identities").json()["pending_changes"])

        for child in psutil.Process(server.process.pid).children():
            if "spawn_main" in " ".join(child.cmdline()):
                child.kill()
        for probe in probes:
            (row,) = run_and_parse_csv("classify-faces", probe, "--gallery", path)
            (face,) = server.post("/identify", probe)["faces"]
            assert face["label"] == row["label"] and abs(face["score"] - float(row["score"])) < 1.5e-4

        server.process.terminate()
        assert server.process.communicate() == ("", "") and server.process.returncode == 0
    assert os.listdir() == ["known.h5"]


def test_start_up_errors_create_no_file():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "cannot listen" in run_expecting_error(
            "serve-faces", "--gallery", "a.h5", "--port", listener.getsockname()[1]
        )
    assert "--host is empty" in run_command("serve-faces", "--gallery", "a.h5", "--host", "", status=2).stderr
    assert not os.listdir()
