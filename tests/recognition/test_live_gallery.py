"""Incremental changes and shortlists give the results of a full enrollment."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from facecli.core.embedder_spec import Calibration, EmbedderSpec
from facecli.core.embeddings import Embeddings
from facecli.core.records import Faces, MediaItem
from facecli.recognition import live_gallery
from facecli.recognition.classifier import Classifier
from facecli.recognition.enrollment import prepare_enrollment
from facecli.recognition.identification import identify_probes
from facecli.recognition.live_gallery import LiveGallery, enroll_all

DIMENSION_COUNT = 128
IDENTITY_COUNT = 400
IMPOSTOR_SCORES = [[0.3, 0.046], [1e-2, 0.205], [1e-4, 0.32], [1e-6, 0.41]]  # of random unit vectors
SPEC = EmbedderSpec("random", "1", "", "cosine", Calibration(0.32, 0.37, IMPOSTOR_SCORES))
CENTERS = np.random.default_rng(0).normal(size=(2 * IDENTITY_COUNT, DIMENSION_COUNT))


def make_faces(center_indices, seed, noise=0.7, **columns):
    embeddings = CENTERS[center_indices] + np.random.default_rng(seed).normal(
        0, noise, (len(center_indices), DIMENSION_COUNT)
    )
    return Faces.of(np.ones((len(center_indices), 4)), embedding=embeddings, **columns)


@pytest.fixture
def gallery(monkeypatch):
    """A gallery that takes changes incrementally. Identity 0 has two clusters of faces."""
    monkeypatch.setattr(live_gallery, "MAX_FULL_ENROLLMENT_FACES", 0)
    center_indices = [*range(IDENTITY_COUNT), 0, -1, -1]
    labels = [f"id{max(index, 0)}" for index in center_indices]
    faces = make_faces(center_indices, 1, label=labels, number=np.zeros(len(labels)))
    gallery = LiveGallery(Embeddings.of(SPEC, [MediaItem(str(index), faces=face) for index, face in enumerate(faces)]))
    gallery.refresh()
    return gallery


def enroll(gallery, name, center_index, seed=2):
    gallery.add_rows(gallery.prepare_rows(name, make_faces([center_index], [seed, center_index])))


def remove(gallery, name):
    embeddings = gallery.get_embeddings()
    gallery.replace_rows(embeddings[embeddings.faces.label != name])


def test_shortlist_gives_the_scores_of_the_whole_gallery(gallery):
    classifier = Classifier.of(prepare_enrollment(gallery.get_embeddings()))
    assert len(classifier.gallery.offsets) > IDENTITY_COUNT
    probes = [
        make_faces(indices, 3, noise=1.4)
        for indices in ([5], [], [-1], [5], [501, 502], [7, 7, 8, 500], range(380, 420))
    ]
    for faces, result in zip(probes, gallery.identify(probes), strict=True):
        expected = identify_probes([classifier], [faces])
        np.testing.assert_array_equal(result.top, expected.top)
        np.testing.assert_allclose(result.top_scores, expected.top_scores, atol=1.5e-4)
    assert result.named.any() and not result.named.all()


def test_incremental_changes_give_the_prototypes_and_offsets_of_a_full_enrollment(gallery):
    held_out_scores = gallery.get_classifier().gallery.held_out_scores
    for change in (
        lambda: enroll(gallery, "new", 500),
        lambda: enroll(gallery, "duplicate of id9", 9),
        lambda: enroll(gallery, "ID3", 3),
        lambda: remove(gallery, "id9"),
        lambda: (remove(gallery, "id0"), enroll(gallery, "a", 501), enroll(gallery, "a", 502)),
    ):
        change()
        actual = gallery.get_classifier().gallery
        expected = enroll_all(gallery.get_embeddings(), None)
        assert actual.held_out_scores is held_out_scores and actual.names.tolist() == expected.names.tolist()
        np.testing.assert_array_equal(actual.prototypes.identity_ids, expected.prototypes.identity_ids)
        np.testing.assert_allclose(actual.prototypes.means, expected.prototypes.means, atol=1e-6)
        np.testing.assert_allclose(actual.offsets, expected.offsets, atol=1e-6)
    assert gallery.changed_count == 6
    gallery.refresh()
    assert (
        not gallery.changed_count and gallery.get_classifier().threshold == Classifier.from_gallery(expected).threshold
    )


def test_many_changes_force_a_full_enrollment(gallery):
    for index in range(IDENTITY_COUNT, IDENTITY_COUNT + 50):
        enroll(gallery, f"id{index}", index)
    assert len(gallery.get_classifier().gallery.held_out_scores) > IDENTITY_COUNT + 40 and not gallery.changed_count


def test_changes_during_a_refresh_are_kept(gallery):
    def enroll_while_changing(embeddings, min_quality):
        with ThreadPoolExecutor(1) as executor:
            executor.submit(enroll, gallery, "new", 500).result()
            executor.submit(remove, gallery, "id4").result()
            executor.submit(gallery.get_classifier).result()
        return enroll_all(embeddings, min_quality)

    gallery.refresh(enroll_while_changing)
    results = gallery.identify([make_faces([500], 4), make_faces([4], 4)])
    assert [result.labels[0] for result in results] == ["new", "unknown"] and gallery.changed_count == 2
