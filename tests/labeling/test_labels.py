"""The effect of `--labels` on identification, clustering and retrieval."""

import shutil
from pathlib import Path

import numpy as np

from facecli.core.records import Faces, MediaItem
from facecli.io.embeddings import write_embeddings
from facecli.recognition.classifier import Classifier
from facecli.recognition.identification import identify_probes
from facecli.recognition.similarity import l2_normalize
from tests.helpers import (
    BOX_COLUMNS,
    compose_group_image,
    list_images_by_identity,
    load_stored_embeddings,
    make_uncalibrated_spec,
    read_rows,
    run_and_parse_csv,
    run_command,
    run_expecting_error,
    save_image,
    write_rows,
)


def write_labels(*rows):
    return write_rows(
        "labels.csv", ["path", "label", "verdict"], ([f"album/{name}.png", *cells] for name, *cells in rows)
    )


def run_and_get_column(name, *arguments):
    return {Path(row["path"]).stem: row[name] for row in run_and_parse_csv(*arguments)}


def test_confirmed_faces_keep_labels_and_form_gallery(album):
    labels_path = write_labels(
        ["a0", "Ann"], ["a1", "Ann"], ["b0", "Ann"], ["b0", "Bob", "Yes"], ["c0", "Ann"], ["gone", "Zoe"]
    )
    result = run_command("classify-faces", album, "--labels", labels_path, "-o", "names.csv")
    predictions = {Path(row["path"]).stem: row["label"] for row in read_rows("names.csv")}
    assert predictions == {
        f"{letter}{index}": name
        for letter, name in zip("abc", ("Ann", "Bob", "Ann"), strict=True)
        for index in range(4)
    }
    assert "both Ann and Bob" in result.stderr and "1 labels found no face" in result.stderr


def test_rejected_name_and_ignored_face_are_excluded(album):
    labels_path = write_labels(["a0", "Ann"], ["b0", "Bob"], ["a1", "Ann", "no"], ["a2", "", "ignore"])
    predictions = {
        Path(row["path"]).stem: row for row in run_and_parse_csv("classify-faces", album, "--labels", labels_path)
    }
    assert [
        (predictions[name]["label"], predictions[name]["top5"], predictions[name]["status"])
        for name in ("a1", "a2", "a3")
    ] == [("unknown", "Bob", "ok"), ("unknown", "", "ignored"), ("Ann", "Ann|Bob", "ok")]
    cluster_labels = run_and_get_column("label", "cluster-faces", album, "--labels", labels_path)
    assert [cluster_labels[f"a{number}"] for number in range(4)] == ["Ann", "", "", "Ann"]


def test_labels_override_gallery_and_classifier_training_labels(album):
    write_rows(
        "known.csv", ["path", "label"], [[f"album/{name}.png", name[0]] for name in ("a0", "a1", "a2", "b0", "c0")]
    )
    run_command("embed", "known.csv", "-o", "known.h5")
    labels_path = write_labels(["b0", "Bob"], ["c0", "a"])
    assert (
        run_and_get_column("label", "classify-faces", album, "--gallery", "known.h5", "--labels", labels_path)["b3"]
        == "Bob"
    )
    run_command(
        "train-classifier",
        "known.h5",
        "--labels",
        labels_path,
        "--suspects",
        "suspects.csv",
        "--epochs",
        1,
        "-o",
        "m.h5",
    )
    assert run_and_get_column("label", "classify-faces", album, "--classifier", "m.h5")["b3"] == "Bob"
    assert [(row["path"], row["left_out"]) for row in read_rows("suspects.csv")] == [("album/c0.png", "0")]


def test_labeled_images_outside_inputs_are_enrolled(album):
    assert run_and_get_column("label", "classify-faces", "album/a1.png", "--labels", write_labels(["a0", "Ann"])) == {
        "a1": "Ann"
    }
    assert "names nobody" in run_expecting_error(
        "classify-faces", album, "--labels", write_labels(["a0", "", "ignore"])
    )


def test_threshold_option_overrides_calibrated_threshold(album):
    labels_path = write_labels(["a0", "Ann"])
    for options in ["--labels", labels_path], ["--gallery", labels_path]:
        strict, permissive = (
            run_and_get_column("label", "classify-faces", album, *options, "--threshold", threshold)
            for threshold in (0.99, -1)
        )
        assert list(strict.values()).count("Ann") == 1 and set(permissive.values()) == {"Ann"}


def test_identity_is_matched_by_any_of_its_prototypes():
    """The probe equals Ann's one baby embedding, but is more similar to Bob's than to the mean of Ann's."""
    adult, baby, _ = np.eye(3)
    brother = np.array([0, 0.6, 0.8])
    confirmed = Faces.of([[0, 0, 9, 9]] * 10, label=["Ann"] * 9 + ["Bob"], embedding=[*[adult] * 8, baby, brother])
    classifier = Classifier.from_confirmed(make_uncalibrated_spec("cosine", 0.3), confirmed)
    assert identify_probes([classifier], [Faces.of([0, 0, 9, 9], embedding=[baby])]).labels.tolist() == ["Ann"]


def test_tied_identities_give_unknown_until_one_is_rejected(album):
    shutil.copy("album/a0.png", "album/twin.png")
    rows = [["a0", "Ann"], ["twin", "Twin"]]
    assert run_and_get_column("label", "classify-faces", "album", "--labels", write_labels(*rows))["a1"] == "unknown"
    assert (
        run_and_get_column("label", "classify-faces", "album", "--labels", write_labels(*rows, ["a1", "Ann", "no"]))[
            "a1"
        ]
        == "Twin"
    )


def test_clustering_obeys_must_link_and_cannot_link_constraints(album):
    labels_path = write_labels(["a0", "Ann"], ["b0", "Ann"], ["c0", "Cy"], ["c1", "Twin"])
    run_command("cluster-faces", album, "--labels", labels_path, "-o", "clusters.csv", "--folders", "groups")
    clusters = {Path(row["path"]).stem: (row["cluster"], row["label"]) for row in read_rows("clusters.csv")}
    assert clusters["a0"] == clusters["b0"] and (clusters["a0"][1], clusters["c0"][1], clusters["c1"][1]) == (
        "Ann",
        "Cy",
        "Twin",
    )
    assert clusters["c0"][0] != clusters["c1"][0] and clusters["c2"] in (clusters["c0"], clusters["c1"])
    assert Path("groups/Twin/c1.png_0.jpg").exists()


def test_retrieval_returns_matches_in_descending_score_order(album, identity_directory, faceless_image):
    query_path = next(iter(list_images_by_identity(identity_directory, 6).values()))[5]
    matches = run_and_parse_csv("find-faces", album, "--like", query_path)
    assert sorted(row["path"] for row in matches) == [f"album/a{number}.png" for number in range(4)]
    assert [row["score"] for row in matches] == sorted((row["score"] for row in matches), reverse=True)
    assert list(matches[0]) == list(
        run_and_parse_csv("classify-faces", album, "--labels", write_labels(["a0", "Ann"]))[0]
    )
    assert run_command("find-faces", "album", "--like", query_path, "--paths").stdout.splitlines() == [
        row["path"] for row in matches
    ]
    assert "no face to search by" in run_expecting_error(
        "find-faces", album, "--like", save_image(faceless_image, "cup.jpg")
    )


def test_retrieval_of_several_identities_requires_all_in_one_image(album):
    for name, stems in ("ab", ["a1", "b1"]), ("ac", ["a2", "c1"]):
        save_image(compose_group_image([f"album/{stem}.png" for stem in stems], [2, 2]), f"album/{name}.png")
    labels_path = write_labels(["a0", "Ann"], ["b0", "Bob"])
    matches = run_and_parse_csv("find-faces", "album", "--labels", labels_path, "--person", "Ann", "--person", "Bob")
    assert sorted((row["path"], row["label"]) for row in matches) == [("album/ab.png", "Ann"), ("album/ab.png", "Bob")]
    assert (
        run_command("find-faces", "album", "--like", "album/a0.png", "--like", "album/c0.png", "--paths").stdout
        == "album/ac.png\n"
    )
    assert "the names are Ann, Bob" in run_expecting_error(
        "find-faces", album, "--labels", labels_path, "--person", "Anne"
    )
    run_command("find-faces", album, "--person", "Ann", status=2)


def test_label_box_takes_precedence_over_face_number(album):
    save_image(compose_group_image(["album/a1.png", "album/b1.png"], [2.4, 1.4]), "two.png")
    write_rows("labels.csv", ["path", "face", *BOX_COLUMNS, "label"], [["two.png", 0, 290, 90, 400, 220, "Bob"]])
    assert [row["label"] for row in run_and_parse_csv("classify-faces", "two.png", "--labels", "labels.csv")] == [
        "unknown",
        "Bob",
    ]


def test_query_expansion_retrieves_face_similar_to_high_confidence_matches(hopper_image):
    run_command("embed", save_image(hopper_image, "selfie.png"), "-o", "selfie.h5")
    stored_query = load_stored_embeddings("selfie.h5")
    query = l2_normalize(stored_query.faces.embedding[0])
    genuine_direction, impostor_direction = (
        l2_normalize(axis - query * (axis @ query)) for axis in np.eye(len(query))[:2]
    )
    subthreshold_similarity = stored_query.spec.calibration.threshold - 0.03
    embeddings = [0.7 * query + 0.7 * genuine_direction] * 3 + [
        subthreshold_similarity * query + (1 - subthreshold_similarity**2) ** 0.5 * direction
        for direction in (genuine_direction, impostor_direction)
    ]
    items = (
        MediaItem(f"{index}.jpg", faces=Faces.of([0, 0, 9, 9], embedding=[embedding]))
        for index, embedding in enumerate(embeddings)
    )
    write_embeddings(Path("album.h5"), stored_query.spec, len(query), items)
    assert run_command("find-faces", "album.h5", "--like", "selfie.png", "--paths").stdout.split() == [
        f"{index}.jpg" for index in range(4)
    ]
