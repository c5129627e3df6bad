"""Every command decides by one rule: agreement, operating points, joint assignment and pseudo-labels."""

from dataclasses import replace
from pathlib import Path
from unittest.mock import create_autospec

import numpy as np
import pytest

import facecli
from facecli.api import EmbeddedFaces
from facecli.core.embedder_spec import Calibration
from facecli.core.embeddings import Embeddings
from facecli.core.labels import LabelState
from facecli.core.records import Faces, MediaItem
from facecli.embedding.lookup import find_embedder
from facecli.io.embeddings import write_embeddings
from facecli.io.labels_file import read_labels
from facecli.io.model_file import write_model
from facecli.labeling.suggestions import suggest_identities
from facecli.pipeline.embedding_loader import load_embeddings
from facecli.pipeline.label_resolution import resolve_user_labels
from facecli.pipeline.model_loading import serialize_classifier
from facecli.recognition.classifier import Classifier
from facecli.recognition.identification import identify_probes
from facecli.recognition.probe_filter import ProbeFilter
from facecli.recognition.prototypes import Prototypes
from facecli.recognition.similarity import l2_normalize
from facecli.recognition.user_labels import UserLabels
from tests.helpers import load_stored_embeddings, run_and_parse_csv, run_command, write_rows

ANN, BOB, *OTHER_AXES = np.eye(16, dtype=np.float32)


@pytest.fixture(scope="module")
def spec():
    return find_embedder("faceid").spec


def make_embedding(to_ann, to_bob=0.0, axis=0):
    """Return a unit vector with the cosines `to_ann` and `to_bob`. The remainder lies along `OTHER_AXES[axis]`."""
    return to_ann * ANN + to_bob * BOB + np.sqrt(1 - to_ann**2 - to_bob**2) * OTHER_AXES[axis]


def make_faces(embeddings, **columns):
    return Faces.of(
        [[100 * index, 0, 100 * index + 90, 90] for index in range(len(embeddings))], embedding=embeddings, **columns
    )


def write_photos(path, spec, **embeddings_by_stem):
    """Store one single-face photo per keyword. The photos `Ann` and `Bob` have that label in known.h5 only."""
    items = [
        MediaItem(f"{stem}.jpg", faces=make_faces([embedding], label=[stem if path == "known.h5" else ""]))
        for stem, embedding in embeddings_by_stem.items()
    ]
    write_embeddings(Path(path), spec, len(ANN), items)
    return path


@pytest.fixture
def classifier(spec):
    return Classifier.from_confirmed(spec, make_faces([ANN, BOB], label=["Ann", "Bob"]))


@pytest.fixture
def galleries(spec, classifier):
    """Return the options that enroll Ann and Bob, in each of the three ways."""
    write_model(Path("classifier.h5"), serialize_classifier(classifier, None))
    return [
        ["--labels", write_rows("labels.csv", ["path", "label"], [["Ann.jpg", "Ann"], ["Bob.jpg", "Bob"]])],
        ["--gallery", write_photos("known.h5", spec, Ann=ANN, Bob=BOB)],
        ["--classifier", "classifier.h5"],
    ]


@pytest.mark.parametrize(
    ("to_ann", "to_bob", "expected"),
    [(0.4, 0.37, "unknown"), (0.4, 0.3, "Ann"), (0.26, 0, "Ann"), (0.17, 0, "unknown")],
)
def test_all_commands_agree_on_one_face(spec, galleries, to_ann, to_bob, expected):
    probe = make_embedding(to_ann, to_bob)
    album = load_stored_embeddings(write_photos("album.h5", spec, Ann=ANN, Bob=BOB, probe=probe))
    rows = [run_and_parse_csv("classify-faces", "album.h5", *options)[-1] for options in galleries]
    assert rows[0]["label"] == expected
    assert float(rows[0]["similarity"]) == pytest.approx(to_ann, abs=1e-4)
    assert rows[0] == rows[1] == rows[2]

    score = float(rows[0]["score"])
    user_labels = resolve_user_labels(read_labels(Path("labels.csv"), None), album)
    assert suggest_identities(album, user_labels, None, None)[1][-1] == score
    assert facecli.Gallery.load("known.h5").name(EmbeddedFaces(**album.faces[-1].columns, spec=spec)).scores == [score]
    matches = run_and_parse_csv("find-faces", "album.h5", *galleries[0], "--person", "Ann")
    assert (rows[0] in matches) == (expected == "Ann")
    run_command("forget-person", "Ann", "album.h5", *galleries[0], "--yes")
    assert ("probe.jpg" in map(str, map(Path, load_stored_embeddings("album.h5").path))) == (expected == "unknown")


def test_default_rate_equals_no_option_and_threshold_is_a_similarity(spec, galleries):
    probes = {f"probe{axis}": make_embedding(0.13 + 0.02 * axis, axis=axis) for axis in range(10)}
    write_photos("album.h5", spec, Ann=ANN, Bob=BOB, **probes)
    for options in galleries:
        command = ["classify-faces", "album.h5", *options]
        assert run_and_parse_csv(*command, "--far", 0.01) == run_and_parse_csv(*command)
        rows = run_and_parse_csv(*command, "--threshold", 0.22)
        assert [row["label"] != "unknown" for row in rows] == [float(row["similarity"]) >= 0.22 for row in rows]


def test_classifier_with_one_identity_left_accepts_another_rate(spec, galleries):
    run_command("forget-person", "Bob", "classifier.h5", "--yes")
    write_photos("album.h5", spec, Ann=ANN, Bob=BOB)
    rows = run_and_parse_csv("classify-faces", "album.h5", *galleries[2], "--far", 0.05)
    assert [row["label"] for row in rows] == ["Ann", "unknown"]


@pytest.mark.parametrize(
    ("embeddings", "expected"),
    [
        pytest.param([make_embedding(0.45), make_embedding(0.7, axis=1)], ["unknown", "Ann"], id="one sister enrolled"),
        pytest.param([make_embedding(0.42, 0.41), make_embedding(0.7, axis=1)], ["Bob", "Ann"], id="both enrolled"),
        pytest.param([make_embedding(0.75), make_embedding(0.8, axis=1)], ["Ann", "Ann"], id="collage"),
    ],
)
def test_better_match_in_a_photo_gets_the_name(classifier, embeddings, expected):
    assert identify_probes([classifier], [make_faces(embeddings)]).labels.tolist() == expected


@pytest.mark.parametrize(("start_time", "expected"), [(1, "unknown"), (3, "Ann")])
def test_only_simultaneous_tracks_compete_for_a_name(classifier, start_time, expected):
    faces = make_faces([make_embedding(0.7), make_embedding(0.45, axis=1)], seconds=[[0, 2, 1], [start_time, 4, 3]])
    assert identify_probes([classifier], [faces]).labels.tolist() == ["Ann", expected]


def test_pseudo_labels_identify_a_face_that_resembles_high_confidence_faces(spec, galleries):
    write_photos(
        "album.h5", spec, first=make_embedding(0.6), hard=make_embedding(0.15), other=make_embedding(0.15, axis=1)
    )
    for options in galleries[1:]:
        command = ["classify-faces", "album.h5", *options]
        assert [row["label"] for row in run_and_parse_csv(*command)] == ["Ann", "Ann", "unknown"]
        assert [row["label"] for row in run_and_parse_csv(*command, "--no-adapt")] == ["Ann", "unknown", "unknown"]


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
def test_pseudo_label_does_not_raise_its_own_score(spec, metric):
    classifier = Classifier.from_confirmed(replace(spec, metric=metric), make_faces([ANN], label=["Ann"]))
    faces = make_faces([make_embedding(0.4 if metric == "cosine" else 0.82), BOB])
    adapted, plain = (identify_probes([classifier], [faces], adapt=adapt).scores for adapt in (True, False))
    assert 0.9 < plain[0] < 0.999 and adapted[0] == pytest.approx(plain[0], abs=1e-4)


def test_stored_embeddings_get_the_prior_shift_of_their_registered_embedder():
    spec = find_embedder("dlib").spec
    stored_spec = load_embeddings([Path(write_photos("album.h5", spec, Ann=ANN))]).spec
    classifier = Classifier.from_confirmed(stored_spec, make_faces([ANN], label=["Ann"]))
    assert classifier.threshold == pytest.approx(dict(spec.calibration.impostor_scores)[0.01])
    assert "prior_shift" not in spec.to_cache_key()


@pytest.mark.parametrize(("metric", "threshold"), [("cosine", None), ("cosine", 0.4), ("euclidean", None)])
def test_probe_filter_preserves_suggestions_across_decisions(spec, metric, threshold):
    rng = np.random.default_rng(0)
    identity_ids = np.arange(1200) % 40
    vectors = rng.normal(size=(40, 256))[identity_ids] + rng.uniform(0.5, 4, (1200, 1)) * rng.normal(size=(1200, 256))
    faces = make_faces(l2_normalize(vectors), number=np.arange(1200) % 2)
    paths = np.array([f"{index // 2}.jpg" for index in range(1200)], object)
    spec = replace(spec if metric == "cosine" else replace(spec, calibration=Calibration(-0.25)), metric=metric)
    album = Embeddings(spec, paths, paths, faces, [])
    probe_filter = ProbeFilter(faces.embedding)
    for identity_count, face_limit in [(1, 40), (12, 80), (13, 80), (13, 120), (2, 120)]:
        indices = np.flatnonzero(identity_ids[:face_limit] < identity_count).tolist()
        states = {index: LabelState(f"person{identity_ids[index]}") for index in indices}
        states |= {index: LabelState(rejected_names={"person0"}) for index in range(400, 800, 40)}
        user_labels = UserLabels(len(faces), states)
        expected_names, expected_scores = suggest_identities(album, user_labels, threshold, None)
        names, scores = suggest_identities(album, user_labels, threshold, None, probe_filter)
        is_identified = expected_scores >= 0.5
        assert is_identified.sum() > len(indices) and (names == "").any()
        assert np.array_equal(scores >= 0.5, is_identified)
        assert np.array_equal(names[is_identified], expected_names[is_identified])
        assert scores[is_identified] == pytest.approx(expected_scores[is_identified], abs=1.1e-4)  # one rounding step


def test_probe_filter_compares_only_changed_prototypes(spec, classifier, monkeypatch):
    probe_filter = ProbeFilter(np.array([ANN, BOB, OTHER_AXES[0]]))
    assert probe_filter.select_probes(classifier).tolist() == [True, True, False]
    changed = Classifier.from_confirmed(spec, make_faces([ANN, OTHER_AXES[0]], label=["Ann", "Bob"]))
    compute_similarities = create_autospec(Prototypes.compute_similarities, side_effect=Prototypes.compute_similarities)
    monkeypatch.setattr(Prototypes, "compute_similarities", compute_similarities)
    assert probe_filter.select_probes(changed).tolist() == [True, False, True]
    assert [call.args[0].identity_ids.tolist() for call in compute_similarities.call_args_list] == [[1]]


def test_uncalibrated_threshold_rejects_relatives_of_identities_with_one_face(spec):
    rng = np.random.default_rng(0)
    family_embeddings = rng.normal(size=(40, 1, 512)) * np.sqrt(0.3) + rng.normal(size=(40, 4, 512)) * np.sqrt(0.7)
    enrolled = make_faces(family_embeddings[:, :2].reshape(80, -1), label=[f"person{index}" for index in range(80)])
    classifier = Classifier.from_confirmed(replace(spec, calibration=Calibration(0.3)), enrolled)
    impostors = make_faces(family_embeddings[:, 2:].reshape(80, -1))
    assert (classifier.compute_margins(impostors.embedding).max(axis=1) >= 0).mean() <= 0.025
