"""Time and peak memory as the input grows."""

import json
import math
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np
import requests
from harness import (
    DATA,
    embed_and_load,
    list_images,
    print_metrics,
    run_benchmarks,
    run_facecli,
    run_facecli_uncached,
    write_csv,
    write_path_list,
)

from facecli.core.records import Faces, MediaItem
from facecli.evaluation.clustering_metrics import compute_clustering_metrics
from facecli.io.embeddings import merge_embeddings, write_embeddings
from facecli.pipeline.embedding_loader import load_embeddings
from facecli.recognition import neighbors
from facecli.recognition.clustering import cluster_embeddings
from facecli.recognition.quality_threshold import passes_quality_threshold


def benchmark_embed():
    """Time `embed` and its cache on FDDB's news photos, which vary in size."""
    paths = list_images(DATA / "fddb")
    for count in 2500, 25_000:
        list_path = write_path_list("photos.txt", paths[:count])
        print_metrics(f"embed, {count} photos", vars(run_facecli_uncached("embed", list_path, output="many.h5")))
    print_metrics("the same again", vars(run_facecli("embed", list_path, "-o", "many.h5")))
    Path("moved").unlink(missing_ok=True)
    Path("moved").symlink_to(DATA / "fddb")
    moved_list_path = write_path_list(
        "photos.txt", (Path("moved", path.relative_to(DATA / "fddb")) for path in paths[:count])
    )
    print_metrics("the same under other paths", vars(run_facecli("embed", moved_list_path, "-o", "many.h5")))


def write_synthetic_embeddings(name, identity_ids):
    """Write one face per entry of `identity_ids` to `name`, with LFW's between- and within-identity covariances."""
    lfw = embed_and_load("lfw.h5", DATA / "lfw")
    rng = np.random.default_rng(0)
    faces = lfw.faces[lfw.faces.number == 0]
    (repeat_indices,) = np.nonzero(faces.label[1:] == faces.label[:-1])
    within_covariance = np.cov((faces.embedding[repeat_indices + 1] - faces.embedding[repeat_indices]).T) / 2
    between_covariance = np.cov(faces.embedding.T) - within_covariance

    def sample_gaussian(covariance, count):
        return rng.multivariate_normal(
            np.zeros(len(within_covariance)), covariance, count, check_valid="ignore"
        ).astype("f4")

    centroids = faces.embedding.mean(axis=0) + sample_gaussian(between_covariance, max(20_000, identity_ids.max() + 1))
    synthetic = (
        embedding
        for chunk in np.array_split(identity_ids, 1 + len(identity_ids) // 100_000)
        for embedding in centroids[chunk] + sample_gaussian(within_covariance, len(chunk))
    )
    face_records = (
        Faces.of([0, 0, 99, 99], label=[f"p{identity_id}"], embedding=[embedding], quality=[1])
        for identity_id, embedding in zip(identity_ids, synthetic, strict=True)
    )
    write_embeddings(
        Path(name),
        lfw.spec,
        len(within_covariance),
        (MediaItem(f"{index}.jpg", faces=face) for index, face in enumerate(face_records)),
    )
    return name


def benchmark_large_gallery():
    gallery = write_synthetic_embeddings("100k.h5", np.arange(20_000).repeat(5))
    probes = write_synthetic_embeddings("10k.h5", np.arange(10_000))
    print_metrics(
        "10,000 probes in 100,000 embeddings",
        vars(run_facecli("classify-faces", probes, "--gallery", gallery, "-o", "names.csv")),
    )
    print_metrics("clustering 100,000 faces", vars(run_facecli("cluster-faces", gallery, "-o", "clusters.csv")))


def benchmark_million_faces():
    """Cluster a million faces with Zipf-distributed identity sizes (at most 500), as in an archive."""
    identity_ids = np.arange(1_000_000).repeat(np.random.default_rng(0).zipf(2, 1_000_000).clip(max=500))[:1_000_000]
    usage = run_facecli(
        "cluster-faces",
        write_synthetic_embeddings("million.h5", identity_ids),
        "-o",
        "clusters.csv",
        "--metrics",
        "metrics.json",
    )
    metrics = json.loads(Path("metrics.json").read_text())
    print_metrics("clustering a million faces", vars(usage) | metrics, "seconds", "megabytes", "pairwise_f")
    Path("million.h5").unlink()


def benchmark_approximate_search():
    """Cluster the same faces with Faiss's approximate nearest neighbors and with exact ones."""
    real_embeddings = merge_embeddings([embed_and_load(f"{name}.h5", DATA / name) for name in ("lfw", "pins", "fiw")])
    real_embeddings = real_embeddings[real_embeddings.faces.number == 0]
    real_embeddings = replace(
        real_embeddings,
        faces=real_embeddings.faces.replace_columns(label=list(map(os.path.dirname, real_embeddings.path))),
    )
    synthetic = load_embeddings([Path(write_synthetic_embeddings("100k.h5", np.arange(20_000).repeat(5)))])
    for title, embeddings in ("LFW, Pins and FIW", real_embeddings), ("synthetic", synthetic):
        for search, max_exact_scores in ("approximate", 1e9), ("exact", math.inf):
            neighbors.MAX_EXACT_SCORES = max_exact_scores
            start = time.perf_counter()
            metrics = compute_clustering_metrics(
                cluster_embeddings(embeddings, passes_quality_threshold(embeddings.faces), None, 2),
                embeddings.faces.label,
            )
            print_metrics(
                f"{title}, {search}",
                metrics | {"seconds": time.perf_counter() - start},
                "faces",
                "pairwise_f",
                "seconds",
            )


def measure_labeling_page(album, labeled_identity_count, faces_per_identity):
    """Time the page on `album`, which has 50 faces per identity, with the first faces of some identities confirmed."""
    write_csv(
        "labels.csv",
        ["path", "label"],
        (
            [f"{50 * identity_id + face}.jpg", f"p{identity_id}"]
            for identity_id in range(labeled_identity_count)
            for face in range(faces_per_identity)
        ),
    )
    command = [Path(sys.executable).with_name("label-faces"), album, "--labels", "labels.csv"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server, requests.Session() as session:
        url = server.stdout.readline().strip()
        session.trust_env = False
        state = session.get(f"{url}state").json()
        title = f"label-faces with {labeled_identity_count * faces_per_identity} rows, until the first page"
        print_metrics(title, {"seconds": time.perf_counter() - start})

        def measure_decision_latency(offset):
            request_start = time.perf_counter()
            identity_id = labeled_identity_count + offset
            faces = list(range(50 * identity_id, 50 * identity_id + 20))
            request = {"action": "name", "faces": faces, "name": f"p{identity_id}", "revision": state["revision"]}
            session.post(f"{url}change", json=request).raise_for_status()
            session.get(f"{url}state").raise_for_status()
            return time.perf_counter() - request_start

        def wait_for_background_work(flag):
            while session.get(f"{url}state").json()[flag]:
                time.sleep(0.5)

        print_metrics(
            "a decision and the next page, while clustering",
            {"seconds": median(map(measure_decision_latency, range(5)))},
        )
        wait_for_background_work("isClustering")
        print_metrics("until the clusters are ready", {"seconds": time.perf_counter() - start})
        wait_for_background_work("isSuggesting")
        start = time.perf_counter()
        measure_decision_latency(5)
        wait_for_background_work("isSuggesting")
        print_metrics("a decision and its suggestions", {"seconds": time.perf_counter() - start})
        print_metrics("a decision and the next page", {"seconds": median(map(measure_decision_latency, range(6, 11)))})
        server.terminate()
        print_metrics("the server's peak", {"megabytes": os.wait4(server.pid, 0)[2].ru_maxrss / 1024})


def benchmark_labeling_page():
    """Time the page on 100,000 faces of 2,000 identities, of which 40 have 25 confirmed faces each."""
    album = write_synthetic_embeddings("album.h5", np.arange(2000).repeat(50))
    print_metrics("find-faces", vars(run_facecli("find-faces", album, "--like", list_images(DATA / "lfw")[0])))
    measure_labeling_page(album, 40, 25)


def benchmark_labeled_album():
    """Time the page on the same album with 99,000 of its faces confirmed."""
    measure_labeling_page(write_synthetic_embeddings("album.h5", np.arange(2000).repeat(50)), 1980, 50)


run_benchmarks(
    benchmark_embed,
    benchmark_large_gallery,
    benchmark_million_faces,
    benchmark_approximate_search,
    benchmark_labeling_page,
    benchmark_labeled_album,
)
