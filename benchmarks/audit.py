"""Recall and precision of audit-faces on planted errors, their effect on a calibration, and a set of 100,000 faces.

EMBEDDER selects the embedder. The settings were chosen on CelebA and ORL (the section `development`).
"""

import csv
import os
import resource
from dataclasses import replace
from pathlib import Path

import numpy as np
from harness import (
    DATA,
    embed_and_load,
    print_metrics,
    run_and_load_metrics,
    run_benchmarks,
    run_facecli,
    write_embedding_subset,
)
from people import EMBEDDER, load_main_faces
from PIL import Image, ImageEnhance

from facecli.core.embeddings import Embeddings
from facecli.core.records import Faces
from facecli.embedding.lookup import find_embedder
from facecli.io.embeddings import merge_embeddings
from facecli.pipeline.embedding_loader import load_embeddings
from facecli.recognition.similarity import compute_squared_distances, squared_distance_to_score, to_metric_space

ERROR_FRACTION = 0.03  # of the faces get a wrong label, of the photos a copy, and of the people a second label
EDITS = ("resized", "recompressed", "brightened", "cropped", "combined")
SECOND_LABEL_SUFFIX = " 2"
MIN_SPLIT_FACES = 4  # of a person who gets a second label, or is in both sets


def load_data_set(name):
    """Return the labeled main faces of DATA/`name`. An existing embeddings file is used as it is, even of a subset."""

    def get_label(path):
        return path.stem.partition("_")[0] if name == "celeba" else path.parent.name

    cache_path = Path(f"{Path(EMBEDDER).stem}-{name}.h5")
    embeddings = load_embeddings([cache_path]) if cache_path.exists() else load_main_faces(name, DATA / name)
    embeddings = replace(embeddings[embeddings.faces.number == 0], faceless_items=[])
    return relabel(embeddings, [get_label(Path(path)) for path in embeddings.path])


def relabel(embeddings, labels):
    return replace(embeddings, faces=embeddings.faces.replace_columns(label=labels))


def choose_errors(rng, values):
    return rng.choice(values, max(1, round(ERROR_FRACTION * len(values))), replace=False)


def get_splittable_labels(labels):
    names, counts = np.unique(labels, return_counts=True)
    return names[counts >= MIN_SPLIT_FACES]


def plant_label_errors(rng, true_labels):
    """Return labels with errors, the indices of the wrong ones, and the people who have a second label."""
    labels = true_labels.copy()
    split_labels = choose_errors(rng, get_splittable_labels(labels))
    for label in split_labels:
        labels[np.flatnonzero(labels == label)[1::2]] = label + SECOND_LABEL_SUFFIX
    names = np.unique(true_labels)
    wrong_indices = choose_errors(rng, np.arange(len(labels)))
    labels[wrong_indices] = [rng.choice(names[names != true_labels[index]]) for index in wrong_indices]
    return labels, wrong_indices, split_labels


def write_edited_copy(rng, source_path, output_path, edit):
    image = Image.open(source_path).convert("RGB")
    if edit in ("cropped", "combined"):
        left, top, right, bottom = rng.uniform(0.02, 0.08, 4) * (*image.size, *image.size)
        image = image.crop((left, top, image.width - right, image.height - bottom))
    if edit in ("resized", "combined"):
        image = image.resize((rng.uniform(0.5, 0.8) * np.array(image.size)).astype(int), Image.Resampling.LANCZOS)
    if edit in ("brightened", "combined"):
        image = ImageEnhance.Brightness(image).enhance(rng.uniform(1.1, 1.4))
    image.save(output_path, quality=int(rng.integers(30, 70)) if edit in ("recompressed", "combined") else 90)


def plant_copies(rng, name, embeddings, source_indices):
    """Return the embedded copies of the photos at `source_indices`, and the source path of each copy's path."""
    directory = Path(f"audit-{name}-copies").resolve()
    directory.mkdir(exist_ok=True)
    index_by_path = {}
    for number, index in enumerate(source_indices):
        edit = EDITS[number % len(EDITS)]
        index_by_path[path := str(directory / f"{edit}-{number}.jpg")] = index
        write_edited_copy(rng, embeddings.path[index], path, edit)
    copies = embed_and_load(f"audit-{Path(EMBEDDER).stem}-{name}-copies.h5", *index_by_path, "--embedder", EMBEDDER)
    copies = copies[copies.faces.number == 0]
    copies = relabel(copies, [embeddings.faces.label[index_by_path[path]] for path in copies.path])
    return copies, {path: os.path.abspath(embeddings.path[index]) for path, index in index_by_path.items()}


def run_audit(embeddings, *arguments):
    """Audit `embeddings`, and return the rows of each kind of finding, with absolute paths."""
    run_facecli(
        "facecli",
        "audit-faces",
        write_embedding_subset("audit.h5", embeddings, slice(None)),
        *arguments,
        "-o",
        "findings.csv",
    )
    return read_findings()


def read_findings():
    rows_by_kind = {kind: [] for kind in ("mislabeled", "duplicate", "same_identity", "overlap")}
    with open("findings.csv", newline="") as file:
        for row in csv.DictReader(file):
            row |= {column: os.path.abspath(row[column]) for column in ("path", "other_path")}
            rows_by_kind.setdefault(row["finding"], []).append(row)
    return rows_by_kind


def print_accuracy(title, reported, planted, preexisting=frozenset()):
    """Print the recall and two precisions. `precision_new` omits the findings that the unchanged set has too."""
    hit_count = len(reported & planted)
    metrics = {"planted": len(planted), "recall": hit_count / len(planted)}
    metrics["precision"] = hit_count / max(len(reported), 1)
    metrics["precision_new"] = hit_count / max(len(reported - (preexisting - planted)), 1)
    print_metrics(title, metrics | {"preexisting": len(preexisting)})


def get_paths(rows):
    return {row["path"] for row in rows}


def get_pairs(rows, column):
    return {frozenset((row[column], row[f"other_{column}"])) for row in rows}


def measure_findings(name, embeddings):
    true_labels = embeddings.faces.label
    print_metrics(name, {"faces": len(embeddings), "people": len(set(true_labels))})
    rng = np.random.default_rng(0)
    labels, wrong_indices, split_labels = plant_label_errors(rng, true_labels)
    noisy = relabel(embeddings, labels)
    source_indices = choose_errors(rng, np.setdiff1d(np.arange(len(labels)), wrong_indices))
    copies, source_by_copy = plant_copies(rng, name, noisy, source_indices)
    before = run_audit(embeddings)
    after = run_audit(merge_embeddings([noisy, copies]))
    print_accuracy(
        "  mislabeled",
        get_paths(after["mislabeled"]),
        set(map(os.path.abspath, embeddings.path[wrong_indices])),
        get_paths(before["mislabeled"]),
    )
    print_accuracy(
        "  duplicate",
        get_pairs(after["duplicate"], "path"),
        set(map(frozenset, source_by_copy.items())),
        get_pairs(before["duplicate"], "path"),
    )
    print_accuracy(
        "  same_identity",
        get_pairs(after["same_identity"], "label"),
        {frozenset((label, label + SECOND_LABEL_SUFFIX)) for label in split_labels},
        get_pairs(before["same_identity"], "label"),
    )

    # Divide the people between two sets, and the photos of a fifth of those who have enough.
    shared_labels = set(get_splittable_labels(true_labels)[::5])
    is_shared = np.array([label in shared_labels for label in true_labels])
    is_other = np.where(is_shared, np.arange(len(labels)), np.unique(true_labels, return_inverse=True)[1]) % 2 == 1
    overlaps = run_audit(
        embeddings[~is_other], "--against", write_embedding_subset("audit-other.h5", embeddings, is_other)
    )["overlap"]
    print_accuracy("  overlap", get_pairs(overlaps, "label"), {frozenset([label]) for label in shared_labels})


def benchmark_development():
    for name in "celeba", "orl":
        measure_findings(name, load_data_set(name))


def benchmark_findings():
    for name in "lfw", "pins":
        measure_findings(name, load_data_set(name))


def benchmark_repeated():
    """Leave out LFW's people with one photo. If one of them gets another's label, nothing tells which face is wrong."""
    embeddings = load_data_set("lfw")
    _, identity_ids, counts = np.unique(embeddings.faces.label, return_inverse=True, return_counts=True)
    measure_findings("lfw-repeated", embeddings[counts[identity_ids] > 1])


def benchmark_calibration(far=1e-4):
    """Calibrate on the published labels and on noisy ones, and measure both thresholds with the published labels."""
    for name in "lfw", "pins":
        embeddings = load_data_set(name)
        true_labels = embeddings.faces.label
        metric_embeddings = to_metric_space(embeddings.spec, embeddings.faces.embedding)
        scores = squared_distance_to_score(
            embeddings.spec, compute_squared_distances(metric_embeddings, metric_embeddings)
        )
        is_genuine = true_labels[:, None] == true_labels
        genuine_scores = scores[np.triu(is_genuine, 1)]
        impostor_scores = scores[np.triu(~is_genuine, 1)]
        noisy_labels, _, _ = plant_label_errors(np.random.default_rng(0), true_labels)
        for title, labels in ("published", true_labels), ("noisy", noisy_labels):
            path = write_embedding_subset("audit.h5", relabel(embeddings, labels), slice(None))
            arguments = [path, "--embedder", EMBEDDER, "--far", far, "-o", "audit-calibrated.h5"]
            metrics = run_and_load_metrics("facecli", "calibrate-embedder", *arguments)
            metrics["fmr"] = np.mean(impostor_scores >= metrics["threshold"])
            metrics["fnmr"] = np.mean(genuine_scores < metrics["threshold"])
            print_metrics(f"{name}, {title} labels, far {far:g}", metrics, "threshold", "fmr", "fnmr", "mislabeled")


def benchmark_scale(face_count=100_000, faces_per_identity=5):
    """Audit synthetic embeddings with planted errors. They have no photos, so no pixels are compared."""
    embedder = find_embedder(EMBEDDER)
    rng = np.random.default_rng(0)
    identity_ids = np.arange(face_count) // faces_per_identity
    shape = face_count, embedder.get_dimension_count()
    embedding_matrix = rng.standard_normal(shape, np.float32)[identity_ids]
    embedding_matrix += 0.9 * rng.standard_normal(shape, np.float32)
    labels, wrong_indices, _ = plant_label_errors(rng, identity_ids.astype(str).astype(object))
    copy_indices = choose_errors(rng, np.arange(1, face_count, faces_per_identity))
    copy_indices = copy_indices[labels[copy_indices] == labels[copy_indices - 1]]
    noise = 0.2 * rng.standard_normal(embedding_matrix[copy_indices].shape)
    embedding_matrix[copy_indices] = embedding_matrix[copy_indices - 1] + noise
    paths = np.array([os.path.abspath(f"synthetic/{index}.jpg") for index in range(face_count)], object)
    faces = Faces.of(
        np.tile([0, 0, 99, 99], (face_count, 1)),
        number=np.zeros(face_count),
        label=labels,
        embedding=embedding_matrix,
        quality=np.ones(face_count),
    )
    embeddings = Embeddings(embedder.spec, paths, np.full(face_count, "", object), faces, [])
    path = write_embedding_subset("audit-large.h5", embeddings, slice(None))
    start_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    usage = run_facecli("facecli", "audit-faces", path, "-o", "findings.csv", "--cleaned", "cleaned.csv")
    cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_seconds
    print_metrics(f"{face_count} faces", vars(usage) | {"cpu_seconds": cpu_seconds})
    rows = read_findings()
    print_accuracy("  mislabeled", get_paths(rows["mislabeled"]), set(paths[wrong_indices]))
    planted_pairs = set(map(frozenset, zip(paths[copy_indices], paths[copy_indices - 1], strict=True)))
    print_accuracy("  duplicate", get_pairs(rows["duplicate"], "path"), planted_pairs)


if __name__ == "__main__":
    run_benchmarks(
        benchmark_development, benchmark_findings, benchmark_repeated, benchmark_calibration, benchmark_scale
    )
