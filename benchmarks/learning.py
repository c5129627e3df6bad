"""Accuracy gains of the verifier, the classifier's network, pseudo-labels and voting on hard tasks, over seeds."""

import csv
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import permutations
from pathlib import Path

import numpy as np
from harness import (
    DATA,
    prepare_mobilefacenet,
    run_and_load_metrics,
    run_benchmarks,
    run_facecli,
    write_csv,
    write_embedding_subset,
)
from people import load_fiw, load_main_faces, load_rof
from PIL import Image

from facecli.io.embeddings import merge_embeddings
from facecli.recognition.similarity import group_indices

SEEDS = range(3)
DOWNSCALED_SIZE = 56  # LFW's faces are about 107 px in photos of 250, so this makes them 24 px
PAIR_COUNT = 6000
ENROLLED_IMAGE_COUNT = 2
MIN_IMAGE_COUNT = 8


def print_mean_and_std(title, runs):
    """Print the mean and standard deviation, in percent, of each list of fractions in the dict `runs`."""
    formatted = (f"{name} {100 * np.mean(values):.1f} ± {100 * np.std(values):.1f}" for name, values in runs.items())
    print(f"{title}:", ", ".join(formatted), flush=True)


def group_paths_by_label(embeddings):
    return {
        embeddings.faces.label[indices[0]]: embeddings.path[indices]
        for indices in group_indices(embeddings.faces.label)
    }


def sample_pairs(name, links, first_paths, second_paths, rng):
    """Write `PAIR_COUNT` pairs, half genuine and half impostor, to the CSV `name`.

    Each of `links` is (group, first label, second label) of a genuine pair. An impostor pair spans two groups.
    `first_paths` and `second_paths` map labels to the image paths for each side of a pair.
    """
    rows = []
    while len(rows) < PAIR_COUNT:
        (group, first, second), (other_group, _, other) = (links[index] for index in rng.integers(len(links), size=2))
        anchor, genuine, impostor = map(rng.choice, (first_paths[first], second_paths[second], second_paths[other]))
        if group != other_group and Path(anchor).name != Path(genuine).name:
            rows += [anchor, genuine, 1], [anchor, impostor, 0]
    return write_csv(name, ["path1", "path2", "same"], rows)


def evaluate_verifier(title, first, second, links=None):
    """Cross-validate the verifier on two group-disjoint folds. The baseline's threshold is from the training fold."""
    first_paths = group_paths_by_label(first)
    second_paths = group_paths_by_label(second)
    runs = defaultdict(list)
    links = [
        link
        for link in links or zip(*[first_paths] * 3, strict=True)
        if link[1] in first_paths and link[2] in second_paths
    ]
    embeddings_option = [
        "--embeddings",
        write_embedding_subset("pair-faces.h5", merge_embeddings([first, second]), slice(None)),
    ]
    verify_command = ("verify-pairs", *embeddings_option, "--min-quality", 0)
    methods = Counter()
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        half = set(rng.permutation(sorted({link[0] for link in links}))[::2])
        halves = (
            sample_pairs(
                f"half{side}.csv", [link for link in links if (link[0] in half) == side], first_paths, second_paths, rng
            )
            for side in (0, 1)
        )
        for train, test in permutations(halves):
            reported = run_and_load_metrics(
                "train-verifier", train, *embeddings_option, "--seed", seed, "-o", "verifier.h5"
            )
            baseline_metrics = run_and_load_metrics(
                *verify_command, test, "--threshold", run_and_load_metrics(*verify_command, train)["best_threshold"]
            )
            verifier_metrics = run_and_load_metrics(*verify_command, test, "--verifier", "verifier.h5")
            runs["distance"].append(baseline_metrics["accuracy"])
            runs["verifier"].append(verifier_metrics["accuracy"])
            runs["reported"].append(reported["accuracy"])
            runs["its standard error"].append(reported["standard_error"])
            methods[reported["method"]] += 1
    gaps = 100 * np.subtract(runs["reported"], runs["verifier"])
    gains = 100 * np.subtract(runs["verifier"], runs["distance"])
    print_mean_and_std(title, runs)
    print(f"  {dict(methods)}; reported minus measured {gaps.round(1)}; gains {gains.round(1)}", flush=True)


def benchmark_verifier_on_lfw():
    lfw = load_main_faces("lfw", DATA / "lfw")
    lfw = replace(lfw, faceless_items=[])[
        [index for indices in group_indices(lfw.faces.label) if len(indices) > 1 for index in indices[:4]]
    ]
    evaluate_verifier("LFW", lfw, lfw)
    for path in map(Path, lfw.path):
        if not (downscaled_path := Path("small", *path.parts[-2:])).exists():
            downscaled_path.parent.mkdir(parents=True, exist_ok=True)
            Image.open(path).resize((DOWNSCALED_SIZE, DOWNSCALED_SIZE), Image.LANCZOS).save(downscaled_path, quality=90)
    evaluate_verifier("LFW, one face at 24 px", lfw, load_main_faces("small", "small"))


def benchmark_verifier_on_masks():
    for embedder in "faceid", "dlib":
        evaluate_verifier(
            f"ROF, one face masked, {embedder}", load_rof("neutral", embedder), load_rof("masked", embedder)
        )


def benchmark_verifier_on_kinship():
    with open(DATA / "fiw/train_relationships.csv", newline="") as file:
        kinship_links = [
            (anchor[:5], anchor.replace("\\", "/"), other.replace("\\", "/")) for anchor, other in csv.reader(file)
        ]
    for embedder in "faceid", "dlib":
        evaluate_verifier(f"FIW, kinship, {embedder}", *[load_fiw(embedder)] * 2, kinship_links)


def assign_roles(embeddings, rng):
    """Return each face's role, shape (N,): "known" (enrolled), "unlabeled" (about half) or "probe".

    Identities with fewer than `MIN_IMAGE_COUNT` images, and a random fifth of the others, are impostors.
    """
    roles = np.full(len(embeddings), "probe", object)
    for indices in map(rng.permutation, group_indices(embeddings.faces.label)):
        roles[indices[: len(indices) // 2]] = "unlabeled"
        if len(indices) >= MIN_IMAGE_COUNT and rng.random() < 0.8:
            roles[indices[:ENROLLED_IMAGE_COUNT]] = "known"
    return roles


def evaluate_classifier(title, embeddings, other):
    """Compare the identification methods on `embeddings`. `other` holds the same faces from a second embedder."""
    runs = defaultdict(lambda: defaultdict(list))
    for seed in SEEDS:
        roles = assign_roles(embeddings, np.random.default_rng(seed))
        gallery, unlabeled, probes = (
            write_embedding_subset(f"{name}.h5", embeddings, roles == name) for name in ("known", "unlabeled", "probe")
        )
        second_gallery, second_probes = (
            write_embedding_subset(f"{name}2.h5", other, roles == name) for name in ("known", "probe")
        )

        def train_classifier(model, *files, seed=seed):
            return run_and_load_metrics("train-classifier", *files, "--seed", seed, "-o", model)

        train_classifier("first.h5", gallery)
        train_classifier("second.h5", second_gallery)
        run_facecli("classify-faces", unlabeled, "--classifier", "first.h5", "--pseudo-labels", "pseudo.h5")
        train_classifier("more.h5", gallery, "pseudo.h5")
        for name, arguments in {
            "gallery": [probes, "--gallery", gallery],
            "with the network": [probes, "--classifier", "first.h5"],
            "with pseudo-labels too": [probes, "--classifier", "more.h5"],
            "the second embedder": [second_probes, "--classifier", "second.h5"],
            "both voting": [probes, second_probes, "--classifier", "first.h5", "--classifier", "second.h5"],
        }.items():
            metrics = run_and_load_metrics("classify-faces", *arguments)
            for key in "named_right", "strangers_named", "top1":
                runs[name][key].append(metrics[key])
    for name, route_runs in runs.items():
        print_mean_and_std(f"{title}, {name}", route_runs)


def benchmark_classifier():
    embeddings, other = (replace(load_fiw(embedder), faceless_items=[]) for embedder in ("faceid", "esp-mbf"))
    evaluate_classifier("FIW", embeddings, other)


def benchmark_classifier_with_weak_embedders():
    """Use two independently trained embedders; faceid was distilled from esp-mbf."""
    embeddings, other = (
        replace(load_fiw(embedder), faceless_items=[]) for embedder in ("dlib", prepare_mobilefacenet())
    )
    evaluate_classifier("FIW, dlib", embeddings, other)


def compare_reported_accuracy(title, embeddings, seeds):
    """Compare the top-1 accuracy that train-classifier reports with that on a held-out quarter of the faces."""
    embeddings = replace(embeddings, faceless_items=[])
    runs = defaultdict(list)
    for seed in seeds:
        is_training = np.random.default_rng(seed).random(len(embeddings)) < 0.75
        metrics = run_and_load_metrics(
            "train-classifier",
            write_embedding_subset("known.h5", embeddings, is_training),
            "--seed",
            seed,
            "-o",
            "people.h5",
        )
        runs["reported"].append(metrics["top1"])
        for name, options in ("measured", ["--classifier", "people.h5"]), ("gallery", ["--gallery", "known.h5"]):
            runs[name].append(
                run_and_load_metrics(
                    "classify-faces", write_embedding_subset("new.h5", embeddings, ~is_training), *options
                )["top1"]
            )
    print_mean_and_std(f"{title}, top-1", runs)


def benchmark_reported_accuracy_on_fiw():
    for embedder in "faceid", "dlib":
        compare_reported_accuracy(
            f"FIW, {embedder}", load_fiw(embedder), range(20)
        )  # one split's accuracy varies by about a point


def benchmark_reported_accuracy_on_pins():
    for embedder in "faceid", "dlib":
        compare_reported_accuracy(f"Pins, {embedder}", load_main_faces("pins", DATA / "pins", embedder=embedder), SEEDS)


run_benchmarks(
    benchmark_verifier_on_lfw,
    benchmark_verifier_on_masks,
    benchmark_verifier_on_kinship,
    benchmark_classifier,
    benchmark_classifier_with_weak_embedders,
    benchmark_reported_accuracy_on_fiw,
    benchmark_reported_accuracy_on_pins,
)
