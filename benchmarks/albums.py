"""Measure the embedder on the images of real albums: web photos, occluded faces, relatives, children, low quality.

For identification, half of the identities are enrolled with three images each, and the others are impostors.
EMBEDDER names another embedder to measure.
"""

import csv
from collections import defaultdict
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
from harness import (
    DATA,
    list_images,
    print_metrics,
    run_and_load_metrics,
    run_benchmarks,
    write_csv,
    write_embedding_subset,
    write_path_list,
)
from people import EMBEDDER, load_fiw, load_main_faces, load_rof
from PIL import Image, ImageFilter

from facecli.detection.stage import DetectionStage
from facecli.embedding.stage import EmbeddingStage
from facecli.evaluation.clustering_metrics import compute_clustering_metrics
from facecli.pipeline.embedding_loader import EmbeddingLoader
from facecli.pipeline.face_pipeline import Pipeline
from facecli.pipeline.identification import IdentificationConfig, identify_sources
from facecli.pipeline.retrieval import retrieve_by_example
from facecli.recognition.clustering import cluster_embeddings
from facecli.recognition.quality_threshold import passes_quality_threshold
from facecli.recognition.similarity import group_indices
from facecli.runtime.batch_runner import InProcessBatchRunner
from facecli.training.calibration import PairScores

# In-process, because there are hundreds of small runs.
LOADER = EmbeddingLoader(Pipeline(DetectionStage(), EmbeddingStage()), InProcessBatchRunner(), [EMBEDDER])
FAIRFACE_TEST_IDS = range(35_001, 40_001)
TRIAL_COUNT = 6
ENROLLMENT_SIZE = 3  # images per identity
IDENTIFICATION_METRICS = ("named_right", "strangers_named", "no_verdict")
LFW_FACE_SIZE = 107  # pixels, in images of 250
DEGRADATIONS = {
    "blurred": lambda image: image.filter(ImageFilter.GaussianBlur(5)),
    "dark": lambda image: image.point(lambda value: value // 8),
    "at 16 px": lambda image: image.resize([round(250 * 16 / LFW_FACE_SIZE)] * 2, Image.LANCZOS),
}


def select_first_faces(embeddings, identities):
    """Return a mask of the first ENROLLMENT_SIZE faces of each of `identities`."""
    indices_by_label = defaultdict(list)
    for index, label in enumerate(embeddings.faces.label):
        indices_by_label[label].append(index)
    indices = [index for identity in identities for index in indices_by_label[identity][:ENROLLMENT_SIZE]]
    return np.isin(np.arange(len(embeddings)), indices)


def list_enrollable_identities(embeddings):
    """Return the identities that have at least one probe left after enrollment."""
    identities, counts = np.unique(embeddings.faces.label, return_counts=True)
    return identities[counts > ENROLLMENT_SIZE]


def get_family_ids(embeddings):
    """Return the FIW family of each face, which is the prefix of its label."""
    return np.array([label[:5] for label in embeddings.faces.label])


def select_odd_families(embeddings):
    """Return the odd-numbered FIW families. The decision rule's constants were chosen on the even-numbered ones."""
    is_odd = np.array([int(family_id[1:]) % 2 == 1 for family_id in get_family_ids(embeddings)])
    return replace(embeddings, faceless_items=[])[is_odd]


def evaluate_identification(gallery, probes, *options):
    gallery_path = write_embedding_subset("known.h5", replace(gallery, faceless_items=[]), slice(None))
    metrics = run_and_load_metrics(
        "classify-faces", write_embedding_subset("probes.h5", probes, slice(None)), "--gallery", gallery_path, *options
    )
    return metrics | {"people": len(set(gallery.faces.label)), "no_verdict": metrics["no_verdict"] / metrics["faces"]}


def summarize_trials(trials, metric_names):
    """Return the mean of each of `metric_names`, and the highest FPIR as `worst`."""
    means = {name: np.mean([trial[name] for trial in trials]) for name in metric_names}
    return means | {"worst": max(trial["strangers_named"] for trial in trials)}


def benchmark_lfw():
    """Identities with one image are the impostors. Each enrolled identity has up to three mated probes."""
    embeddings = load_main_faces("lfw", DATA / "lfw")
    identities, counts = np.unique(embeddings.faces.label, return_counts=True)
    is_impostor = np.isin(embeddings.faces.label, identities[counts == 1])
    for gallery_size, trial_count in (600, 1), (200, 4), (20, 10), (2, 10):
        trials = []
        for seed in range(trial_count):
            rng = np.random.default_rng(seed)
            enrolled_identities = rng.choice(list_enrollable_identities(embeddings), gallery_size, replace=False)
            is_enrolled = select_first_faces(embeddings, enrolled_identities)
            candidates = replace(embeddings, faceless_items=[])[~is_enrolled]
            is_probe = select_first_faces(candidates, enrolled_identities) | is_impostor[~is_enrolled]
            trials.append(evaluate_identification(embeddings[is_enrolled], candidates[is_probe]))
        print_metrics(f"LFW, {gallery_size} people", summarize_trials(trials, ("named_right", "strangers_named")))


def benchmark_identification():
    """Enroll every second identity, then random halves, and report TPIR and FPIR."""
    neutral = load_rof("neutral")
    fiw = load_fiw()
    datasets = [("Pins", load_main_faces("pins", DATA / "pins"), None), ("FIW", fiw, None)]
    datasets += [("FIW, odd families", select_odd_families(fiw), None)]
    datasets += [(f"ROF {part}", neutral, load_rof(part)) for part in ("sunglasses", "masked")]
    for title, embeddings, probes in datasets:
        identities = list_enrollable_identities(embeddings)
        random_halves = [np.random.default_rng(seed).permutation(identities)[::2] for seed in range(TRIAL_COUNT)]
        trials = []
        for enrolled_identities in identities[::2], *random_halves:
            is_enrolled = select_first_faces(embeddings, enrolled_identities)
            trials.append(evaluate_identification(embeddings[is_enrolled], probes or embeddings[~is_enrolled]))
        print_metrics(f"{title}, every second person", trials[0], "people", *IDENTIFICATION_METRICS)
        print_metrics(f"{title}, random halves", summarize_trials(trials[1:], IDENTIFICATION_METRICS))


def benchmark_pseudo_labels():
    """Report TPIR and FPIR with and without pseudo-labels, at several target rates, to compare them at equal FPIR."""
    neutral = load_rof("neutral")
    for title, embeddings, probes in (
        ("FIW, odd families", select_odd_families(load_fiw()), None),
        ("ROF masked", neutral, load_rof("masked")),
    ):
        is_enrolled = select_first_faces(embeddings, list_enrollable_identities(embeddings)[::2])
        for option, far in product(("--adapt", "--no-adapt"), (0.005, 0.01, 0.02)):
            metrics = evaluate_identification(
                embeddings[is_enrolled], probes or embeddings[~is_enrolled], option, "--far", far
            )
            print_metrics(f"{title}, {option} --far {far}", metrics, *IDENTIFICATION_METRICS)


def benchmark_default_threshold():
    """Report FMR and FNMR at the verification threshold, over all pairs of the first 40 faces of each Pins identity."""
    embeddings = load_main_faces("pins", DATA / "pins")
    faces = embeddings.faces[np.concatenate([indices[:40] for indices in group_indices(embeddings.faces.label)])]
    faces = faces[passes_quality_threshold(faces)]
    scores = PairScores.of(embeddings.spec, faces.embedding, faces.embedding, faces.label)
    threshold = embeddings.spec.calibration.threshold
    metrics = {
        "threshold": threshold,
        "FMR": np.mean(scores.impostor >= threshold),
        "FNMR": np.mean(scores.genuine < threshold),
    }
    print_metrics("Pins, all pairs", metrics)


def report_fmr(title, embeddings, image_count):
    """Print the FMR of the faces that pass the quality threshold, and the fraction of images with no such face."""
    faces = embeddings.faces[passes_quality_threshold(embeddings.faces)]
    scores = PairScores.of(embeddings.spec, faces.embedding, faces.embedding, faces.label).impostor
    fmr = float(np.mean(scores >= embeddings.spec.calibration.threshold)) if len(scores) else None
    print_metrics(title, {"photos": image_count, "pairs that match": fmr, "no verdict": 1 - len(faces) / image_count})


def read_fairface_groups():
    """Return the demographic group by path: the age group for children, and else FairFace's `race`."""
    with open(DATA / "fairface/fairface_label_train.csv", newline="") as file:
        rows = [row for row in csv.DictReader(file) if int(Path(row["file"]).stem) in FAIRFACE_TEST_IDS]
    group_by_age = {"0-2": "babies", "3-9": "children", "03-Sep": "children"}
    return {DATA / "fairface" / row["file"]: group_by_age.get(row["age"], row["race"]) for row in rows}


def benchmark_impostors():
    """Report the FMR within demographic groups, and for masked and degraded faces."""
    group_by_path = read_fairface_groups()
    embeddings = load_main_faces("fairface", write_path_list("photos.txt", group_by_path), lambda path: path.stem)
    groups = np.array([group_by_path[Path(path)] for path in embeddings.path])
    for group in sorted(set(groups)):
        report_fmr(f"FairFace, {group}", embeddings[groups == group], list(group_by_path.values()).count(group))
    masked = load_rof("masked")
    report_fmr("ROF masked", masked, len(masked) + len(masked.faceless_items))
    original_paths = [path for path in list_images(DATA / "lfw") if path.stem.endswith("_0001")][::6]
    for title, degrade_image in DEGRADATIONS.items():
        Path(title).mkdir(exist_ok=True)
        for path in original_paths:
            degrade_image(Image.open(path)).save(Path(title, path.name), quality=92)
        report_fmr(f"LFW {title}", load_main_faces(title, title, lambda path: path.stem), len(original_paths))


def benchmark_family_labels():
    """Identify each family as one album, with 75% of the faces confirmed: per identity, or at random."""
    all_embeddings = replace(load_fiw(), faceless_items=[])
    is_enrollable = np.isin(all_embeddings.faces.label, list_enrollable_identities(all_embeddings))
    for title, embeddings in ("by person", all_embeddings[is_enrollable]), ("at random", all_embeddings):
        family_ids = get_family_ids(embeddings)
        rng = np.random.default_rng(0)
        outcomes = []
        for family_id in np.unique(family_ids):
            album = embeddings[family_ids == family_id]
            expected = album.faces.label
            is_confirmed = np.zeros(len(album), bool)
            for indices in group_indices(expected) if title == "by person" else [np.arange(len(album))]:
                is_confirmed[indices] = rng.permutation(len(indices)) < round(0.75 * len(indices))
            rows = zip(album.path[is_confirmed], expected[is_confirmed], strict=True)
            config = IdentificationConfig(labels=Path(write_csv("labels.csv", ["path", "label"], rows)))
            predicted = identify_sources(
                [Path(write_embedding_subset("family.h5", album, slice(None)))], config, LOADER
            )[1].labels
            outcomes.append([is_confirmed, predicted == expected, (predicted != expected) & (predicted != "unknown")])
        is_confirmed, is_correct, is_misidentified = np.hstack(outcomes)
        metrics = {
            "confirmed kept": is_correct[is_confirmed].mean(),
            "named_right": is_correct[~is_confirmed].mean(),
            "named_wrong": is_misidentified[~is_confirmed].mean(),
        }
        print_metrics(f"FIW, confirmed {title}", metrics)


def benchmark_search():
    """Report the recall and precision of retrieval, with each identity's first image as the query."""
    embeddings = load_main_faces("pins", DATA / "pins")
    album_path = Path(write_embedding_subset("pins.h5", embeddings, slice(None)))
    counts = []
    for identity, index in zip(*np.unique(embeddings.faces.label, return_index=True), strict=True):
        query_path = Path(embeddings.path[index])
        labels = retrieve_by_example([album_path], [query_path], IdentificationConfig(), LOADER)[0].faces.label
        counts.append([(labels == identity).sum() - 1, len(labels) - 1, (embeddings.faces.label == identity).sum() - 1])
    hit_count, retrieved_count, relevant_count = np.sum(counts, axis=0)
    metrics = {"recall": hit_count / relevant_count, "precision": hit_count / retrieved_count}
    print_metrics("Pins, one photo as the query", metrics)


def benchmark_families():
    """Cluster all families as one album, and then each family separately."""
    embeddings = load_fiw()
    metric_names = ("precision", "recall", "pairwise_f")
    print_metrics(
        "FIW together",
        run_and_load_metrics("cluster-faces", write_embedding_subset("fiw.h5", embeddings, slice(None))),
        *metric_names,
    )
    cluster_ids = np.full(len(embeddings), -1)
    for indices in group_indices(get_family_ids(embeddings)):
        local_ids = cluster_embeddings(
            embeddings[indices], passes_quality_threshold(embeddings.faces[indices]), None, 2
        )
        cluster_ids[indices] = np.where(local_ids < 0, -1, local_ids + cluster_ids.max() + 1)
    print_metrics("FIW by family", compute_clustering_metrics(cluster_ids, embeddings.faces.label), *metric_names)


run_benchmarks(
    benchmark_lfw,
    benchmark_identification,
    benchmark_pseudo_labels,
    benchmark_default_threshold,
    benchmark_impostors,
    benchmark_families,
    benchmark_family_labels,
    benchmark_search,
)
