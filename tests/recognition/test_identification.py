"""classify-faces, cluster-faces, linkage and score fusion."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFilter

from facecli.core.embeddings import Embeddings
from facecli.core.records import Faces, MediaItem
from facecli.evaluation.clustering_metrics import compute_clustering_metrics
from facecli.io.embeddings import write_embeddings
from facecli.recognition import linkage, neighbors
from facecli.recognition.classifier import Classifier
from facecli.recognition.clustering import cluster_embeddings
from facecli.recognition.gallery import Gallery
from facecli.recognition.identification import identify_probes
from facecli.training.data.splits import TRAIN, split_within_identities
from tests.helpers import (
    compose_group_image,
    list_images_by_identity,
    load_stored_embeddings,
    make_uncalibrated_spec,
    read_rows,
    run_and_parse_csv,
    run_and_parse_metrics,
    run_command,
    run_expecting_error,
    save_image,
    write_rows,
)
from tests.tiny_embedder import write_embedder


def write_subset(name, embeddings, selection):
    write_embeddings(
        Path(name), embeddings.spec, embeddings.faces.embedding.shape[1], embeddings[selection].iterate_media_items()
    )
    return name


def write_gallery_and_probes(embedded, identity_count, photo_count=3):
    """Write the first `photo_count` photos of `identity_count` identities to known.h5, and the others to new.h5."""
    embeddings = load_stored_embeddings(embedded)
    labels = embeddings.faces.label
    names = [name for name in sorted(set(labels)) if (labels == name).sum() > photo_count][:identity_count]
    is_enrolled = np.isin(
        np.arange(len(embeddings)), np.concatenate([np.flatnonzero(labels == name)[:photo_count] for name in names])
    )
    return write_subset("known.h5", embeddings, is_enrolled), write_subset("new.h5", embeddings, ~is_enrolled)


@pytest.mark.parametrize(("identity_count", "photo_count"), [(1, 1), (2, 3), (20, 1), (20, 3)])
def test_small_gallery_has_high_tpir_and_low_fpir(embeddings_path, identity_count, photo_count):
    gallery_path, probe_path = write_gallery_and_probes(embeddings_path, identity_count, photo_count)
    metrics = run_and_parse_metrics("classify-faces", probe_path, "--gallery", gallery_path)
    assert metrics["strangers_named"] <= 0.02 and metrics["named_right"] >= 0.9 and metrics["named_wrong"] == 0


def test_mislabeled_photo_is_reported_and_causes_no_false_identification(embeddings_path):
    embeddings = load_stored_embeddings(embeddings_path)
    genuine_indices, impostor_indices = (
        np.flatnonzero(embeddings.faces.label == name) for name in list(dict.fromkeys(embeddings.faces.label))[3:5]
    )
    embeddings.faces.label[impostor_indices[0]] = embeddings.faces.label[genuine_indices[0]]
    write_subset("known.h5", embeddings, np.r_[genuine_indices, impostor_indices[:1]])
    result = run_command(
        "classify-faces", write_subset("new.h5", embeddings, impostor_indices[1:]), "--gallery", "known.h5"
    )
    assert f"{embeddings.path[impostor_indices[0]]}: may be mislabeled" in result.stderr
    assert result.stdout.count(",unknown,") == len(impostor_indices) - 1


def test_split_keeps_augmented_copies_with_their_source_and_trains_on_every_identity(identity_directory):
    run_command(
        "embed", identity_directory, "--embedder", write_embedder("tiny.onnx"), "--augment-to", 8, "-o", "known.h5"
    )
    embeddings = load_stored_embeddings("known.h5")
    assert embeddings.faces.copy.any()
    split_ids = split_within_identities(embeddings, 0.2, 0)
    assert len(set(zip(embeddings.path, split_ids, strict=True))) == len(set(embeddings.path))
    assert set(embeddings.faces.label[split_ids == TRAIN]) == set(embeddings.faces.label)
    np.testing.assert_allclose(np.bincount(split_ids[embeddings.faces.copy == 0]) / 250, [0.6, 0.2, 0.2], atol=0.04)


def test_classify_faces_writes_all_outputs(embeddings_path, identity_directory, faceless_image):
    gallery_path, _ = write_gallery_and_probes(embeddings_path, 6)
    identity = load_stored_embeddings(gallery_path).faces.label[0]
    shutil.copy(sorted((identity_directory / identity).iterdir())[-1], "friend.pgm")
    shutil.copy(identity_directory / "Grace Hopper/grace_hopper.jpg", "stranger.jpg")
    photos = ["friend.pgm", "stranger.jpg", save_image(faceless_image, "cup.jpg")]
    outputs = ["--submission", "sub.csv", "--pseudo-labels", "pseudo.npz", "--folders", "sorted", "--draw", "drawn"]
    for _ in range(2):
        genuine, impostor, faceless_row = run_and_parse_csv(
            "classify-faces", *photos, "--gallery", gallery_path, "--confidence", 0.5, *outputs
        )
    assert (genuine["label"], impostor["label"], faceless_row["face"], faceless_row["status"]) == (
        identity,
        "unknown",
        "",
        "no face",
    )
    assert genuine["top5"].split("|")[0] == identity and len(set(impostor["top5"].split("|"))) == 5
    submitted = [row["label"].split() for row in read_rows("sub.csv")]
    assert [labels[0] for labels in submitted] == [identity, "1000", "1000"]
    assert {len(set(labels)) for labels in submitted} == {5}
    assert load_stored_embeddings("pseudo.npz").faces.label.tolist() == [identity]
    assert [(str(link), link.resolve().name) for link in Path("sorted").glob("*/*")] == [
        (f"sorted/{identity}/friend.pgm", "friend.pgm")
    ]
    assert len(list(Path("drawn").glob("*.jpg"))) == 3


def test_label_cannot_escape_the_output_directory(hopper_image):
    write_rows("list.csv", ["path", "label"], [[save_image(hopper_image, "a.jpg"), "../../out"]])
    run_command("embed", "list.csv", "-o", "known.h5")
    run_command("classify-faces", "a.jpg", "--gallery", "known.h5", "--folders", "deep/er/sorted")
    assert [len(path.parts) for path in Path("deep").rglob("a.jpg")] == [5]


def test_gallery_accepts_directories_lists_and_embeddings_files(collins_image, hopper_image):
    photos = [save_image(collins_image, "people/Eileen/a.jpg"), save_image(hopper_image, "people/Grace/a.jpg")]
    run_command("embed", write_rows("one.csv", ["path", "label"], [[photos[0], "Eileen"]]), "-o", "one.h5")
    write_rows("other.csv", ["path", "label"], [[photos[1], "Grace"]])
    results = run_and_parse_csv("classify-faces", *photos, "--gallery", "people")
    assert [row["label"] for row in results] == ["Eileen", "Grace"]
    assert run_and_parse_csv("classify-faces", *photos, "--gallery", "one.h5", "--gallery", "other.csv") == results


def test_unknown_is_not_a_valid_identity(hopper_image):
    save_image(hopper_image, "known/Unknown/a.jpg")
    run_command("embed", "known", "-o", "known.h5")
    assert "no face has a label" in run_expecting_error("classify-faces", "known", "--gallery", "known.h5")


def test_clusters_match_identities(embeddings_path):
    metrics = run_and_parse_metrics("cluster-faces", embeddings_path, "-o", "clusters.csv")
    assert metrics["pairwise_f"] > 0.97
    assert [row["cluster"] for row in read_rows("clusters.csv")[:2]] == [
        "-1",
        "-1",
    ]  # the two portraits have no second photo


def test_min_size_and_min_sharpness_exclude_faces_from_clusters(identity_directory, collins_image):
    images = (
        *map(Image.open, sorted((identity_directory / "s2").iterdir())[:2]),
        collins_image.reduce(4),
        collins_image.filter(ImageFilter.GaussianBlur(5)),
    )
    for index, image in enumerate(images):
        save_image(image, f"album/{index}.png")
    results = [
        (row["cluster"], row["status"])
        for row in run_and_parse_csv("cluster-faces", "album", "--min-size", 36, "--min-sharpness", 0.2)
    ]
    assert results == [("0", "ok"), ("0", "ok"), ("-1", "too small"), ("-1", "blurred")]


def test_cluster_crops_enroll_an_identity_that_is_never_the_main_face(identity_directory):
    left, middle, right = list(list_images_by_identity(identity_directory, 6).values())[:3]
    for index in range(4):
        save_image(
            compose_group_image([left[index], middle[index], right[index]], [1.2, 2.4, 1.3]), f"album/{index}.jpg"
        )
    run_command("cluster-faces", "album", "-o", "clusters.csv", "--folders", "sorted")
    crops = read_rows("sorted/crops.csv")
    assert len(crops) == 12 and all(Path("sorted", row["path"]).exists() for row in crops)
    label_by_cluster = {
        row["cluster"]: ["Left", "Middle", "Right"][int(float(row["min_x"]) // 230)]
        for row in read_rows("clusters.csv")
    }
    for cluster_id, name in label_by_cluster.items():
        os.rename(f"sorted/group-{int(cluster_id):04}", f"sorted/{name}")
    run_command("embed", "sorted", "-o", "known.h5")
    assert [
        row["label"]
        for row in run_and_parse_csv("classify-faces", left[5], middle[5], right[5], "--gallery", "known.h5")
    ] == ["Left", "Middle", "Right"]
    assert "not empty" in run_expecting_error("cluster-faces", "album", "--folders", "sorted")


def test_identification_and_clustering_are_accurate_on_lfw_sample(shared_data_directory):
    run_command("embed", shared_data_directory / "lfw/sample", "-o", "lfw.h5")
    gallery_path, probe_path = write_gallery_and_probes("lfw.h5", 50)
    metrics = run_and_parse_metrics("classify-faces", probe_path, "--gallery", gallery_path, "-o", "names.csv")
    assert metrics["top1"] >= 0.98 and metrics["strangers_named"] <= 0.02 and metrics["named_right"] >= 0.97
    assert run_and_parse_metrics("cluster-faces", "lfw.h5")["pairwise_f"] >= 0.97


def test_output_directory_of_another_kind_is_rejected(hopper_image):
    content = Path(save_image(hopper_image, "known/Grace/a.jpg")).read_bytes()
    run_command("embed", "known", "-o", "known.h5")
    run_command("classify-faces", "known/Grace", "--gallery", "known.h5", "--folders", "out")
    save_image(hopper_image, "other/Grace/a.jpg")
    assert "holds links" in run_expecting_error("window-detect", "other", "--draw", "out")
    assert Path("known/Grace/a.jpg").read_bytes() == content


def test_merge_keeps_different_photos_with_equal_relative_paths(collins_image, hopper_image):
    for name, photo in ("A", collins_image), ("B", hopper_image):
        run_command("embed", save_image(photo, f"{name}/1.jpg"), "--images", name, "-o", f"{name}.h5")
    assert (len(load_stored_embeddings("A.h5", "B.h5")), len(load_stored_embeddings("A.h5", "A.h5"))) == (2, 1)


def test_duplicate_identity_does_not_change_results_of_other_identities(embeddings_path):
    gallery_path, probe_path = write_gallery_and_probes(embeddings_path, 4, 6)
    embeddings = load_stored_embeddings(gallery_path)
    duplicated_label = embeddings.faces.label[0]
    embeddings.faces.label[:3] = "typo"
    result = run_command(
        "classify-faces",
        probe_path,
        "--gallery",
        write_subset("doubled.h5", embeddings, slice(None)),
        "-o",
        "names.csv",
    )
    assert f"{duplicated_label}, typo: these labels may be duplicates" in result.stderr

    run_command("classify-faces", probe_path, "--gallery", gallery_path, "-o", "clean.csv")
    probes = load_stored_embeddings(probe_path)
    true_labels = dict(zip(probes.path, probes.faces.label, strict=True))
    enrolled_labels = set(embeddings.faces.label)
    ignored_labels = (duplicated_label, "typo", "unknown")
    clean_rows = read_rows("clean.csv")
    assert any(row["label"] not in ignored_labels for row in clean_rows)
    for row, clean_row in zip(read_rows("names.csv"), clean_rows, strict=True):
        assert row["path"] == clean_row["path"]
        labels = {row["label"], clean_row["label"]}
        if len(labels) > 1 and not labels.issubset(ignored_labels):
            # Embeddings vary slightly between processors, so an impostor at the threshold may be on either side of it.
            assert true_labels[row["path"]] not in enrolled_labels
            assert "unknown" in labels
            assert [float(row["score"]), float(clean_row["score"])] == pytest.approx([0.5, 0.5], abs=0.03)


def cluster_coordinates(*photos):
    """Cluster 1-D embeddings with a merge distance of 0.6. Each of `photos` lists one coordinate per face."""
    faces = (
        Faces.of([[0, 0, 99, 99]] * len(coordinates), embedding=[[1, value] for value in coordinates])
        for coordinates in photos
    )
    embeddings = Embeddings.of(
        make_uncalibrated_spec("euclidean", 0.4),
        (MediaItem(str(index), faces=detections) for index, detections in enumerate(faces)),
    )
    return cluster_embeddings(embeddings, np.ones(len(embeddings), bool), 0.4, 2).tolist()


def test_cooccurring_faces_cannot_link_unless_mirrored():
    assert cluster_coordinates([0], [0.5]) == [0, 0] and cluster_coordinates([0, 0.5]) == [-1, -1]
    assert cluster_coordinates([0, 0.55], [-0.25, 0.8]) == [0, 1, 0, 1]
    assert cluster_coordinates([0, 0.25], [0.55]) == [0, 0, 0]


def test_near_duplicates_count_once_and_share_a_cluster(identity_directory, hopper_image):
    for index, photo in enumerate(
        [*sorted((identity_directory / "s2").iterdir())[:3], identity_directory / "Grace Hopper/grace_hopper.jpg"]
    ):
        image = Image.open(photo)
        save_image(image, f"album/{index}.png")
        save_image(image, f"album/{index}-copy.png")
        save_image(image.point(lambda value: min(255, value * 1.1)), f"album/{index}-edited.jpg", quality=92)
    assert [row["cluster"] for row in run_and_parse_csv("cluster-faces", "album")] == ["0"] * 9 + ["-1"] * 3


def test_duplicate_radius_is_larger_for_low_quality_faces():
    embeddings = np.array([[1, 0], [1, 0], [0.85, 0.53]], np.float32)
    spec = make_uncalibrated_spec("cosine", 0.33)
    high_quality, low_quality = (
        linkage.run_average_linkage(spec, embeddings, 0.33, constraints=linkage.Constraints(quality=quality))
        for quality in (1, 0.35)
    )
    assert (high_quality.is_distinct.sum(), low_quality.is_distinct.sum()) == (2, 1)


def test_identical_embeddings_merge_in_few_iterations(monkeypatch):
    merges = []
    merge = linkage._ClusterState._merge_clusters
    monkeypatch.setattr(
        linkage._ClusterState, "_merge_clusters", lambda *arguments: (merges.append(1), merge(*arguments))
    )
    linked = linkage.run_average_linkage(make_uncalibrated_spec("euclidean", 0.4), np.ones((5000, 8), np.float32), 0.4)
    assert not linked.cluster_ids.any() and len(merges) < 10


@pytest.mark.parametrize(("metric", "threshold", "dimensions"), [("cosine", 0.45, 128), ("euclidean", -0.05, 127)])
def test_approximate_neighbor_search_recovers_the_clusters(monkeypatch, metric, threshold, dimensions):
    rng = np.random.default_rng(0)
    identity_ids = np.arange(5500).repeat(4)
    embeddings = (
        (rng.normal(size=(5500, dimensions))[identity_ids] + 0.6 * rng.normal(size=(len(identity_ids), dimensions)))
        / 11
    ).astype("f4")
    original = embeddings.copy()
    searches = []
    search = neighbors._search_approximate
    monkeypatch.setattr(
        neighbors, "_search_approximate", lambda *arguments: (searches.append(1), search(*arguments))[1]
    )
    monkeypatch.setattr(neighbors, "MAX_EXACT_SCORES", 2e8)
    cluster_ids = linkage.run_average_linkage(
        make_uncalibrated_spec(metric, threshold), embeddings, threshold
    ).cluster_ids
    assert searches and compute_clustering_metrics(cluster_ids, identity_ids.astype(str))["pairwise_f"] > 0.995
    np.testing.assert_array_equal(embeddings, original)


def test_merge_of_external_files_keeps_every_distinct_row():
    for name, embeddings in ("a.npz", [[1, 0], [0, 1]]), ("b.npz", [[1, 1], [0, 1]]):
        np.savez(name, embedding=np.array(embeddings, float), path=["x.jpg"] * 2, embedder="sface")
    assert load_stored_embeddings("a.npz", "b.npz").faces.embedding.tolist() == [[1, 0], [0, 1], [1, 1]]


def test_common_usage_errors_have_specific_messages(hopper_image):
    photo = save_image(hopper_image, "known/Grace/a.jpg")
    assert "nope.jpg" in run_expecting_error("verify-pairs", photo, "nope.jpg")
    assert "no face has a label" in run_command("embed", "known/Grace", "--augment-to", 3, "-o", "a.h5").stderr
    assert "this is an h5" in run_expecting_error("review-faces", "a.h5", "-o", "a.html")
    write_rows("labels.csv", ["path", "face", "label"], [[photo, 7, "Ghost"]])
    assert "no face 7 to label Ghost" in run_command("embed", "labels.csv").stderr


@pytest.mark.parametrize("box", [(900, 900, 1000, 1000), (0.3, 0.2, 0.7, 0.8)])
def test_box_outside_the_image_is_an_error(hopper_image, box):
    write_rows("faces.csv", ["path", "min_x", "min_y", "max_x", "max_y"], [[save_image(hopper_image, "a.jpg"), *box]])
    assert "lies outside" in run_expecting_error("embed", "faces.csv")


def test_one_face_per_identity_gives_no_clusters(embeddings_path):
    embeddings = load_stored_embeddings(embeddings_path)
    first_indices = np.unique(embeddings.faces.label, return_index=True)[1]
    assert (
        run_and_parse_metrics("cluster-faces", write_subset("strangers.h5", embeddings, first_indices))["clusters"] == 0
    )


def make_classifier(names, *margins):
    """Return a classifier of `names` that gives the rows of `margins` to any probes."""

    class ConstantClassifier(Classifier):
        def compute_margins(self, *_):
            return np.array(margins, np.float32)

    faces = Faces.of([[0, 0, 9, 9]] * len(names), label=names, embedding=np.ones((len(names), 2)))
    return ConstantClassifier(Gallery.enroll(make_uncalibrated_spec("cosine", 0.3), faces), 0)


def test_top2_margin_applies_after_score_fusion():
    classifiers = [make_classifier(["Cy", "Di", "Ed"], [-12, -12, -12]), make_classifier(["Ann", "Bob"], [0.3, -0.1])]
    faces = Faces.of([0, 0, 9, 9], embedding=[[1, 1]])
    assert identify_probes(classifiers, [faces, faces]).labels.tolist() == ["unknown"]


def test_identity_of_only_the_lenient_scorer_is_identified_without_ranking_first_for_all_probes():
    lenient = make_classifier(["Ann", "Bob", "Cy"], [-1, -5, -3], [-5, -5, 1], [-5, -5, -1])
    strict = make_classifier(["Ann", "Bob"], [-6, -18], [-15, -15], [-15, -15])
    faces = Faces.of([[0, 0, 9, 9]] * 3, embedding=np.ones((3, 2)))
    result = identify_probes([lenient, strict], [faces, faces], np.arange(3), adapt=False)
    assert result.top[:, 0].tolist() == ["Ann", "Cy", "Cy"] and result.labels.tolist() == ["unknown", "Cy", "unknown"]
