"""The decisions of `--keep` and `--hide`, on synthetic embeddings with the default embedder's calibration."""

import numpy as np
import pytest

from facecli.anonymization.operating_points import match_kept_identities, rule_out_identities
from facecli.core.labels import LabelState
from facecli.core.records import Faces
from facecli.embedding.stage import EmbeddingStage
from facecli.recognition.classifier import Classifier
from facecli.recognition.user_labels import UserLabels

AXES = np.eye(512)


def make_faces(embeddings, **columns):
    return Faces.of(
        np.zeros((len(embeddings), 4)), embedding=embeddings, **{"quality": [0.99] * len(embeddings)} | columns
    )


def make_probes(similarities, **columns):
    """Return faces whose cosines to the first axes are the rows of `similarities`."""
    known = np.array(similarities).reshape(len(similarities), -1)
    residuals = np.sqrt(1 - (known**2).sum(axis=1, keepdims=True)) * AXES[100 : 100 + len(known)]
    return make_faces(known @ AXES[: known.shape[1]] + residuals, **columns)


def make_classifier(identity_count):
    names = [f"person {index:02}" for index in range(identity_count)]
    return Classifier.from_confirmed(EmbeddingStage().load().spec, make_faces(AXES[:identity_count], label=names))


@pytest.mark.parametrize("identity_count", [1, 50])
def test_relative_is_not_kept_at_any_gallery_size(identity_count):
    classifier = make_classifier(identity_count)
    result, is_kept = match_kept_identities(
        classifier, set(classifier.names), make_probes([0.55, 0.44, 0.1]), np.arange(3), UserLabels(3)
    )
    assert list(result.named) == [True, True, False] and list(is_kept) == [True, False, False]


def test_only_better_match_in_photo_is_kept_but_both_are_hidden():
    classifier = make_classifier(1)
    sisters = make_probes([0.5, 0.6])
    assert list(match_kept_identities(classifier, {"person 00"}, sisters, np.zeros(2), UserLabels(2))[1]) == [0, 1]
    assert not rule_out_identities(classifier, {"person 00"}, sisters, UserLabels(2))[1].any()


def test_face_is_ruled_out_only_if_sharp_and_dissimilar():
    similarities = [
        [0.05, 0, 0],
        [0.05, 0, 0],
        [0.22, 0, 0],
        [0.4, 0.4, 0],
        [0.3, 0.6, 0.6],
        [0, -0.2, 0.3],
        [0.5, 0, 0],
    ]
    probes = make_probes(similarities, quality=[0.99, 0.5, *[0.99] * 5])
    user_labels = UserLabels(7, {6: LabelState(rejected_names={"person 00"})})
    for identities in {"person 00"}, {"person 00", "person 01"}:
        _, is_ruled_out = rule_out_identities(make_classifier(3), identities, probes, user_labels)
        assert list(is_ruled_out) == [True, False, False, False, False, True, True]
