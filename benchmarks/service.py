"""Throughput, enrollment time and a soak test of `serve-faces`, with a large gallery, on 127.0.0.1.

Usage: python benchmarks/service.py [throughput] [enrollment] [soak] [drift] [--seconds N] [--identities N]
"""

import argparse
import http.client
import itertools
import json
import os
import random
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit

import numpy as np
import psutil
from harness import DATA, OPENCV_MODELS, PEERS_SCRIPT, embed_and_load, list_images, print_metrics, write_path_list

from facecli.core.records import Faces, MediaItem
from facecli.embedding.lookup import find_embedder
from facecli.io.embeddings import read_embeddings, write_embeddings
from facecli.pipeline.embedding_loader import load_embeddings
from facecli.recognition.live_gallery import LiveGallery

CLIENT_COUNT = 32
KEY = "benchmark"
HEADERS = {"Authorization": f"Bearer {KEY}", "Content-Type": "multipart/form-data; boundary=facecli-benchmark"}
FACECLI = [sys.executable, "-m", "facecli"]
GALLERY = Path("service/known.h5")
CONNECTION_ERRORS = (OSError, http.client.HTTPException)


def encode_form(content):
    header = b'--facecli-benchmark\r\nContent-Disposition: form-data; name="image"; filename="a.jpg"\r\n\r\n'
    return header + content + b"\r\n--facecli-benchmark--\r\n"


def write_gallery(embedder, identity_count):
    """Replace `GALLERY` by identities with one random embedding each. Matching takes the same time for any values."""
    GALLERY.parent.mkdir(exist_ok=True)
    embeddings = np.random.default_rng(0).normal(size=(identity_count, 1, 512))
    items = (
        MediaItem(
            f"{index}.jpg", faces=Faces.of([0, 0, 9, 9], embedding=embedding, label=[f"id{index}"], quality=[0.9])
        )
        for index, embedding in enumerate(embeddings)
    )
    write_embeddings(GALLERY, find_embedder(embedder).spec, 512, items)


@contextmanager
def start_server(*command):
    """Yield the process of `command`, which prints its base URL, and its address."""
    process = psutil.Popen(list(map(str, command)), stdout=subprocess.PIPE, env=os.environ | {"FACECLI_API_KEY": KEY})
    try:
        yield process, urlsplit(process.stdout.readline().decode().strip()).netloc or sys.exit("the server failed")
    finally:
        with suppress(psutil.NoSuchProcess):
            process.terminate()
        process.wait()


def start_service():
    return start_server(*FACECLI, "serve-faces", "--gallery", GALLERY)


def send_request(connection, method, path, body=None):
    connection.request(method, path, body, HEADERS)
    response = connection.getresponse()
    return response.status, json.loads(response.read())


def get_cpu_seconds(process):
    return sum(sum(member.cpu_times()[:2]) for member in (process, *process.children()))


def measure_requests(process, address, bodies, seconds, client_count):
    """Return the rate of /identify under `client_count` clients, and the CPU time per request."""

    def run_client(client_id, deadline):
        connection = http.client.HTTPConnection(address)
        for count, index in enumerate(itertools.count(client_id, client_count)):
            if count and time.monotonic() > deadline:
                return count
            status, answer = send_request(connection, "POST", "/identify", bodies[index % len(bodies)])
            assert status == 200, answer
        return 0

    with ThreadPoolExecutor(client_count) as executor:
        list(executor.map(run_client, range(client_count), [0] * client_count))  # warm-up
        server_start = get_cpu_seconds(process)
        main_start = sum(process.cpu_times()[:2])
        client_start = time.process_time()
        start = time.monotonic()
        request_count = sum(executor.map(run_client, range(client_count), [start + seconds] * client_count))
    return {
        "per second": request_count / (time.monotonic() - start),
        "server CPU ms": 1000 * (get_cpu_seconds(process) - server_start) / request_count,
        "of which in its main process": 1000 * (sum(process.cpu_times()[:2]) - main_start) / request_count,
        "client CPU ms": 1000 * (time.process_time() - client_start) / request_count,
    }


def measure_embed_command(embedder, paths):
    """Return the rate of `embed` on `paths` and its CPU time per photo, without the start-up that one photo takes."""
    timings = []
    for selected in paths[:1], paths:
        Path("batch.h5").unlink(missing_ok=True)
        start = os.times()
        command = [*FACECLI, "embed", write_path_list("batch.txt", selected), "--embedder", embedder, "-o", "batch.h5"]
        subprocess.run(command, check=True, capture_output=True)
        elapsed = np.subtract(os.times(), start)
        timings.append([elapsed[4], elapsed[2] + elapsed[3]])
    wall_seconds, cpu_seconds = np.subtract(timings[1], timings[0]) / (len(paths) - 1)
    return {
        "per second": 1 / wall_seconds,
        "CPU ms": 1000 * cpu_seconds,
        "per second with start-up": len(paths) / timings[1][0],
    }


def benchmark_throughput(arguments, paths, bodies):
    for embedder in arguments.embedders:
        batch = measure_embed_command(embedder, paths)
        print_metrics(f"embed, {embedder}", batch)
        write_gallery(embedder, arguments.identities)
        with start_service() as (process, address):
            for client_count in arguments.clients:
                served = measure_requests(process, address, bodies, arguments.seconds, client_count)
                fraction = served["per second"] / batch["per second"]
                print_metrics(f"/identify, {embedder}, {client_count} clients", served | {"of embed's rate": fraction})
    peer_script = PEERS_SCRIPT.with_name("peer_service.py")
    with start_server(sys.executable, peer_script, *OPENCV_MODELS, arguments.identities) as (process, address):
        peer = measure_requests(process, address, bodies, arguments.seconds, client_count)
    print_metrics("Flask with OpenCV", peer | {f"speedup of {embedder}": served["per second"] / peer["per second"]})


def benchmark_enrollment(arguments, _paths, bodies):
    write_gallery("faceid-large", arguments.identities)
    with start_service() as (process, address):
        connection = http.client.HTTPConnection(address)
        for title, requests in {
            "enrollment": [("POST", f"/identities/new{index}", body) for index, body in enumerate(bodies[:40])],
            "erasure": [("DELETE", f"/identities/id{index}", None) for index in range(5)],
        }.items():
            milliseconds = []
            cpu_start = get_cpu_seconds(process)
            for request in requests:
                start = time.perf_counter()
                status, answer = send_request(connection, *request)
                assert status in (200, 422), answer
                if status == 200:
                    milliseconds.append(1000 * (time.perf_counter() - start))
            cpu_milliseconds = 1000 * (get_cpu_seconds(process) - cpu_start) / len(requests)
            print_metrics(
                title, {"median ms": median(milliseconds), "slowest ms": max(milliseconds), "CPU ms": cpu_milliseconds}
            )


def benchmark_soak(arguments, _paths, bodies):
    """Mixed requests, with a SIGKILL after the first third. Exit with an error if a guarantee is broken."""
    write_gallery("faceid-small", arguments.identities)
    invalid_bodies = [
        b"",
        b"--facecli-benchmark\r\n\xff",
        encode_form(b"text"),
        bodies[0][:2000],
        encode_form(b"P5 9999 9999 255 "),
    ]
    enrolled = set()  # acknowledged, and no erasure was sent
    erased = set()
    statuses = Counter()

    def run_client(address, seed, deadline):
        rng = random.Random(seed)
        connection = http.client.HTTPConnection(address)
        own_names = []
        with suppress(*CONNECTION_ERRORS):
            for step in itertools.count():
                if time.monotonic() > deadline:
                    return True
                (action,) = rng.choices(["identify", "embed", "invalid", "enroll", "erase"], [78, 5, 10, 5, 2])
                if action == "enroll":
                    name = f"soak-{seed}-{step}-"
                    status, _ = send_request(connection, "POST", f"/identities/{name}", rng.choice(bodies))
                    if status == 200:
                        enrolled.add(name)
                        own_names.append(name)
                elif action == "erase" and own_names:
                    enrolled.remove(name := own_names.pop())
                    status, _ = send_request(connection, "DELETE", f"/identities/{name}")
                    assert status != 404, f"{name} was lost"
                    if status == 200:
                        erased.add(name)
                else:
                    body = rng.choice(invalid_bodies if action == "invalid" else bodies)
                    status, _ = send_request(connection, "POST", "/embed" if action == "embed" else "/identify", body)
                statuses[status] += 1
        return False

    for phase, seconds in enumerate([arguments.seconds / 3, arguments.seconds * 2 / 3]):
        megabytes = []
        with ThreadPoolExecutor(CLIENT_COUNT) as executor, start_service() as (process, address):
            workers = process.children()  # a refresh adds a short-lived process
            deadline = time.monotonic() + seconds
            seeds = range(phase * CLIENT_COUNT, (phase + 1) * CLIENT_COUNT)
            clients = [executor.submit(run_client, address, seed, deadline + 60 * (1 - phase)) for seed in seeds]
            while time.monotonic() < deadline:
                time.sleep(0.2)
                resident = [member.memory_info().rss / 2**20 for member in (process, *workers)]
                megabytes.append([resident[0], sum(resident[1:])])
            if not phase:
                process.kill()
            completed = [client.result() for client in clients]
        labels = set(read_embeddings([GALLERY]).faces.label)
        contents = [path.read_bytes() for path in GALLERY.parent.iterdir()]
        failures = {
            "lost": len(enrolled - labels),
            "erased with a trace": sum(any(name.encode() in content for content in contents) for name in erased),
            "answers of 500": statuses[500],
            "broken connections": completed.count(False) if phase else 0,
        }
        main_sizes, worker_sizes = np.transpose(
            [np.median(part, axis=0) for part in np.array_split(megabytes, 8)]
        ).round()
        counts = {
            "enrolled": len(enrolled),
            "erased": len(erased),
            "statuses": dict(statuses),
            "main MB by eighth": main_sizes,
            "workers' MB by eighth": worker_sizes,
        }
        print_metrics("soak, after SIGTERM" if phase else "soak, after SIGKILL", counts | failures)
        if any(failures.values()):
            sys.exit("the soak test failed")


def benchmark_drift(arguments, _paths, _bodies):
    """Compare the decisions after incremental changes to a gallery of LFW with those after its full enrollment."""
    lfw = load_embeddings([arguments.embeddings]) if arguments.embeddings else embed_and_load("lfw.h5", DATA / "lfw")
    lfw = lfw[lfw.faces.number == 0]
    lfw = replace(lfw, faces=lfw.faces.replace_columns(label=[Path(path).parent.name for path in lfw.path]))
    names, first_indices = np.unique(lfw.faces.label, return_index=True)
    first_indices = np.random.default_rng(0).permutation(first_indices)[: len(names) * 4 // 5]
    probes = [lfw.faces[index] for index in np.delete(np.arange(len(lfw)), first_indices)[::4]]
    changed_count = len(first_indices) // 25
    gallery = LiveGallery(lfw[first_indices[changed_count:]])
    gallery.refresh()
    gallery.replace_rows(lfw[first_indices[:-changed_count]])
    deferred = gallery.identify(probes)
    title = f"{gallery.changed_count} changes among {len(gallery.names)} identities, {len(probes)} probes"
    gallery.refresh()
    pairs = list(zip(deferred, gallery.identify(probes), strict=True))
    differences = {
        "other labels": sum(first.labels[0] != second.labels[0] for first, second in pairs),
        "largest score difference": float(np.nanmax([abs(first.scores - second.scores) for first, second in pairs])),
    }
    print_metrics(title, differences)


def main():
    benchmarks = {
        function.__name__.removeprefix("benchmark_"): function
        for function in (benchmark_throughput, benchmark_enrollment, benchmark_soak, benchmark_drift)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=benchmarks)
    parser.add_argument("--seconds", type=float, help="of each load [default: 15], or of the soak test [default: 300]")
    parser.add_argument("--identities", type=int, default=10_000)
    parser.add_argument("--photos", type=int, default=1000, help="from LFW")
    parser.add_argument("--clients", type=int, nargs="+", default=[CLIENT_COUNT])
    parser.add_argument("--embedders", nargs="+", default=["faceid-large", "faceid-small"])
    parser.add_argument("--embeddings", type=Path, help="the absolute path of LFW's stored embeddings, for drift")
    arguments = parser.parse_args()
    paths = list_images(DATA / "lfw")[::13][: arguments.photos]
    bodies = [encode_form(path.read_bytes()) for path in paths]
    seconds = arguments.seconds
    for name in arguments.names or benchmarks:
        arguments.seconds = seconds or (300 if name == "soak" else 15)
        benchmarks[name](arguments, paths, bodies)


main()
