"""The label audit on synthetic embeddings, and its use by enrollment, calibration and clustering."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from facecli.core.embedder_spec import Calibration, EmbedderSpec
from facecli.core.embeddings import Embeddings
from facecli.core.records import Faces, MediaItem
from facecli.embedding.lookup import find_embedder
from facecli.io.embeddings import write_embeddings
from facecli.io.videos import is_video
from facecli.recognition.audit import audit_labels, find_shared_identities
from facecli.recognition.clustering import NO_CLUSTER, cluster_embeddings
from facecli.recognition.enrollment import prepare_enrollment
from facecli.recognition.similarity import compute_pair_scores
from tests.helpers import run_and_parse_metrics, run_command

DIMENSIONS = 128
FACES_PER_IDENTITY = 6
UNCALIBRATED_SPEC = EmbedderSpec("synthetic", "1", "", "cosine")


def make_faces(centroids, seed=0, scale=1):
    identity_ids = np.arange(len(centroids)).repeat(FACES_PER_IDENTITY)
    embeddings = centroids[identity_ids] + np.random.default_rng(seed + 1).normal(
        0, 0.6, (len(identity_ids), DIMENSIONS)
    )
    return Faces.of(
        [[0, 0, 99, 99]] * len(identity_ids),
        number=np.zeros(len(identity_ids)),
        label=[f"p{identity_id}" for identity_id in identity_ids],
        embedding=scale * embeddings,
    )


def make_centroids(count):
    return np.random.default_rng(0).normal(size=(count, DIMENSIONS))


def make_calibrated_spec(metric, scale=1):
    spec = replace(UNCALIBRATED_SPEC, metric=metric)
    first, second = scale * np.random.default_rng(9).normal(0, np.hypot(1, 0.6), (2, 20_000, DIMENSIONS))
    scores = compute_pair_scores(spec, first, second)
    curve = [[rate, float(np.quantile(scores, 1 - rate))] for rate in (1e-1, 1e-2, 1e-3, 1e-4)]
    return replace(spec, calibration=Calibration(curve[-1][1], None, curve))


def to_embeddings(spec, faces):
    return Embeddings.of(spec, (MediaItem(f"{index}.jpg", faces=faces[index]) for index in range(len(faces))))


@pytest.fixture(scope="module")
def spec():
    return make_calibrated_spec("cosine")


@pytest.mark.parametrize("is_calibrated", [True, False])
@pytest.mark.parametrize(("metric", "scale"), [("cosine", 1), ("euclidean", 0.05), ("euclidean", 30)])
def test_audit_finds_exactly_the_planted_errors_in_any_units(metric, scale, is_calibrated):
    spec = make_calibrated_spec(metric, scale) if is_calibrated else replace(UNCALIBRATED_SPEC, metric=metric)
    faces = make_faces(make_centroids(40), scale=scale)
    faces.label[[0, 13]] = "p5", "p7"
    faces.label[60:62] = "typo"
    faces.embedding[101] = faces.embedding[100] * 1.01
    audit = audit_labels(spec, faces)
    assert {mislabel.index: faces.label[mislabel.other_index] for mislabel in audit.mislabels} == {0: "p0", 13: "p2"}
    assert [(faces.label[match.index], faces.label[match.other_index]) for match in audit.identity_matches] == [
        ("typo", "p10")
    ]
    assert set(audit.merged_labels[60:66]) == {"p10"}
    assert np.flatnonzero(audit.duplicate_of != np.arange(len(faces))).tolist() == [101]


def test_relatives_are_not_findings(spec):
    centroids = make_centroids(40)
    centroids[1] = 0.55 * centroids[0] + np.sqrt(1 - 0.55**2) * centroids[1]
    faces = make_faces(centroids)
    assert compute_pair_scores(spec, faces.embedding[:6], faces.embedding[6:12]).mean() > spec.calibration.threshold
    audit = audit_labels(spec, faces)
    assert not audit.mislabels and not audit.identity_matches


def test_label_with_two_different_people_gives_one_finding(spec):
    faces = make_faces(make_centroids(4))[[0, 6, 7, 8, 12, 18]]
    matched = audit_labels(spec, faces.replace_columns(label=["Ann", "Ann", "Bob", "Bob", "Cy", "Di"])).mislabels
    assert [(mislabel.index, mislabel.matches_other, mislabel.is_certain) for mislabel in matched] == [(1, True, True)]
    unmatched = audit_labels(spec, faces.replace_columns(label=["Ann", "Bob", "Bob", "Bob", "Cy", "Cy"])).mislabels
    assert [(mislabel.index, mislabel.other_index, mislabel.is_certain) for mislabel in unmatched] == [(5, 4, False)]


def test_copies_do_not_vouch_for_a_wrong_label(spec):
    faces = make_faces(make_centroids(2))[[0, 1, 2, *[6] * 12]]
    audit = audit_labels(spec, faces.replace_columns(label=["Ann"] * len(faces)))
    assert [mislabel.index for mislabel in audit.mislabels] == list(range(3, 15))


@pytest.mark.parametrize("is_labeled", [True, False])
def test_shared_identities_are_found_whatever_their_labels(spec, is_labeled):
    centroids = make_centroids(30)
    faces = make_faces(centroids[:16])
    other_faces = make_faces(centroids[14:], seed=1)
    if not is_labeled:
        other_faces.label[:] = ""
    matches = find_shared_identities(audit_labels(spec, faces), audit_labels(spec, other_faces))
    assert {faces.label[match.index]: match.other_index // FACES_PER_IDENTITY for match in matches} == {
        "p14": 0,
        "p15": 1,
    }


def test_enrollment_excludes_mislabels_and_copies_unless_confirmed(spec):
    faces = make_faces(make_centroids(4))
    faces.label[0] = "p1"
    faces.label[12:14] = "typo"
    faces.embedding[23] = faces.embedding[22]
    embeddings = to_embeddings(spec, faces)
    enrollment = prepare_enrollment(embeddings)
    assert set(embeddings.path) - set(enrollment.enrolled.path) == {"0.jpg", "23.jpg"}
    assert enrollment.excluded.path.tolist() == ["0.jpg"]  # a copy of an enrolled face must not become a test face
    assert enrollment.duplicate_identities == [("p2", "typo")]
    assert len(prepare_enrollment(embeddings, confirmed=embeddings).enrolled) == len(faces)


def calibrate_on(faces):
    spec = find_embedder("faceid").spec
    items = to_embeddings(spec, faces).iterate_media_items()
    write_embeddings(Path("faces.h5"), spec, DIMENSIONS, items)
    return run_and_parse_metrics("calibrate-embedder", "faces.h5", "--embedder", "faceid", "-o", "calibrated.h5")


def test_label_noise_is_reported_and_does_not_set_the_calibrated_threshold():
    faces = make_faces(make_centroids(50))
    clean = calibrate_on(faces)
    faces.label[: 9 * FACES_PER_IDENTITY : FACES_PER_IDENTITY] = [f"p{number}" for number in range(20, 29)]
    faces.label[-3:] = "typo"
    noisy = calibrate_on(faces)
    assert [(metrics["mislabeled"], metrics["same_identity"]) for metrics in (clean, noisy)] == [(0, 0), (9, 1)]
    assert noisy["threshold"] == pytest.approx(clean["threshold"], abs=0.01)
    stderr = run_command("calibrate-embedder", "faces.h5", "--embedder", "faceid", "-o", "calibrated.h5").stderr
    assert "9 faces look mislabeled" in stderr and "typo" in stderr


def test_hard_impostors_still_set_the_calibrated_threshold():
    centroids = make_centroids(50)
    unrelated = calibrate_on(make_faces(centroids))
    centroids[1:12:2] = 0.55 * centroids[:12:2] + np.sqrt(1 - 0.55**2) * centroids[1:12:2]
    related = calibrate_on(make_faces(centroids))
    assert (related["faces"], related["people"]) == (300, 50)
    assert related["threshold"] > unrelated["threshold"] + 0.1


@pytest.mark.parametrize(
    ("paths", "is_clustered"),
    [
        (["a/IMG_1.JPG", "a/IMG_1.MOV"], False),
        (["a/IMG_1.HEIC", "a/img_1.mov", "a/img_1.mov"], False),
        (["a/IMG_1.JPG", "a/IMG_1.JPG.mp4"], False),
        (["a/IMG_1.JPG", "a/IMG_2.MOV"], True),
        (["a/IMG_1.JPG", "b/IMG_1.MOV"], True),
        (["a/1.jpg", "a/1.png"], True),
        (["a/1.mov", "a/1.mov"], True),
        (["a/IMG_1.JPG", "a/IMG_1.MOV", "a/IMG_2.JPG"], True),
    ],
)
def test_live_photo_is_one_capture(spec, paths, is_clustered):
    faces = make_faces(make_centroids(1))
    items = [
        MediaItem(path, faces=faces[index].replace_columns(seconds=[[index if is_video(path) else np.nan] * 3]))
        for index, path in enumerate(paths)
    ]
    cluster_ids = cluster_embeddings(Embeddings.of(spec, items), np.ones(len(paths), bool), None, 2)
    assert cluster_ids.tolist() == [0 if is_clustered else NO_CLUSTER] * len(paths)
