"""The tracker on synthetic detections, without any model."""

from dataclasses import replace

import numpy as np
import pytest

from facecli.core.records import Faces
from facecli.core.serialization import serialize_record
from facecli.io.images import LazyImage
from facecli.recognition.similarity import l2_normalize
from facecli.tracking.config import ANONYMIZATION_CONFIG, TrackerConfig
from facecli.tracking.kalman_filter import KalmanFilter
from facecli.tracking.segment_linker import link_segments
from facecli.tracking.track_embedder import TrackEmbedder
from facecli.tracking.tracker import Tracker

ANN, BOB = np.eye(2, 3)
DEFAULT_CONFIG = TrackerConfig()


def compute_similarities(first, second):
    """The verification threshold is a cosine of 0.4, and a decade is 0.1."""
    return (l2_normalize(first) @ l2_normalize(second).T - 0.4) / 0.1


def make_face(x, embedding=(0, 0, 0), quality=0.8, prob=0.9):
    """Return a face of 50 px at `x`. Without `embedding`, it is tracked by motion alone."""
    return Faces.of([x, 0, x + 50, 50], prob=[prob], embedding=[embedding], quality=[quality])


def link_frames(frames, config=DEFAULT_CONFIG, frame_rate=25):
    """Return the `Tracks` of `frames`, each a list of faces."""
    segment = serialize_record(Faces.concat([face for faces in frames for face in faces])) | {
        "frame": np.repeat(range(len(frames)), list(map(len, frames))),
        "frame_times": np.arange(len(frames)) / frame_rate,
        "changes": np.zeros(len(frames)),
        "end_thumbnails": np.zeros((2, 24, 32), np.uint8),
    }
    return link_segments(Tracker(config, compute_similarities, 0.7), [segment])


def get_positions(tracks):
    return sorted(rows[:, 1].tolist() for rows in tracks.observations)


def get_frame_indices(tracks):
    return sorted(rows[:, 0].tolist() for rows in tracks.observations)


def test_kalman_filter_estimates_velocity_from_noisy_boxes():
    kalman_filter = KalmanFilter(DEFAULT_CONFIG)
    positions = 200 * np.arange(50) / 25 + np.random.default_rng(0).normal(0, 2, 50)
    state = kalman_filter.initiate(make_face(positions[0]).box)
    for x in positions[1:]:
        state = kalman_filter.update(kalman_filter.predict(state, np.array([0.04])), make_face(x).box)
    prediction = kalman_filter.predict(state, np.array([0.2]))
    assert prediction.mean[0, :, 0] == pytest.approx([200 * 2.16 + 25, 25, np.log(50)], abs=8)
    assert (prediction.covariance[..., 0, 0] > state.covariance[..., 0, 0]).all()
    assert (np.linalg.eigvalsh(prediction.covariance) > 0).all()


def test_assignment_minimizes_the_total_cost():
    """The closest pair, from 40 to 24, would leave the other face without a track."""
    frames = [[make_face(0), make_face(40)], [make_face(24), make_face(64)]]
    assert get_positions(link_frames(frames)) == [[0, 24], [40, 64]]


@pytest.mark.parametrize("frame_rate", [10, 25, 240])
def test_faces_without_embeddings_keep_their_directions_through_a_crossing(frame_rate):
    positions = np.linspace(0, 200, frame_rate + 1)
    frames = [[make_face(x), *([make_face(200 - x)] if abs(x - 100) > 15 else [])] for x in positions]
    assert [(row[0], row[-1]) for row in get_positions(link_frames(frames, frame_rate=frame_rate))] == [
        (0, 200),
        (200, 0),
    ]


@pytest.mark.parametrize(
    ("embedding", "jump", "track_count"),
    [(0 * ANN, 10, 1), (0 * ANN, 45, 2), (ANN, 150, 1), (ANN, 250, 2), (BOB, 0, 2)],
)
def test_gate_depends_on_the_embedding(embedding, jump, track_count):
    frames = [[make_face(0, ANN)]] * 10 + [[make_face(jump, embedding)]] * 3
    assert len(link_frames(frames).faces) == track_count


def test_matching_embedding_has_priority_over_position():
    frames = [[make_face(0, ANN)]] * 3 + [[make_face(0), make_face(60, ANN)]]
    assert get_positions(link_frames(frames)) == [[0, 0, 0, 60]]


def test_track_needs_two_high_confidence_detections():
    frames = [[make_face(0, prob=prob), make_face(200)] for prob in (0.5, 0.9, 0.5)]
    assert get_positions(link_frames(frames)) == [[200] * 3]


def test_time_lapse_frames_are_linked_and_need_one_detection():
    frames = [[make_face(0, embedding)] for embedding in (ANN, BOB, BOB, ANN)]
    assert get_frame_indices(link_frames(frames, frame_rate=1 / 1800)) == [[0], [1, 2], [3]]


def test_reused_embedding_is_pooled_once():
    frames = [[make_face(0, [1, 0.5, 0])]] * 10 + [[make_face(0, [0.5, 1, 0])]]
    np.testing.assert_allclose(link_frames(frames).faces.embedding, [[0.75, 0.75, 0]])


def make_dissolve(qualities):
    """Return 50 frames of Ann, 40 of a dissolve and 50 of Bob, whose faces have the two `qualities`."""
    weights = np.interp(range(140), [49, 90], [0, 1])
    return [[make_face(0, ANN + weight * (BOB - ANN), np.interp(weight, [0, 1], qualities))] for weight in weights]


@pytest.mark.parametrize("qualities", [(0.3, 0.9), (0.9, 0.3)])
def test_track_does_not_drift_through_a_dissolve(qualities):
    ann_indices, bob_indices = get_frame_indices(link_frames(make_dissolve(qualities)))
    assert max(ann_indices) < 90 and min(bob_indices) > 49


@pytest.mark.parametrize("qualities", [(0.3, 0.9), (0.8, 0.8), (0.9, 0.3)])
def test_no_verified_frame_of_a_dissolve_matches_the_other_identity(qualities):
    frames = make_dissolve(qualities)
    embeddings = Faces.concat([face for (face,) in frames]).embedding
    is_match = compute_similarities(np.array([ANN, BOB]), embeddings) > 0.5
    tracks = link_frames(frames, ANONYMIZATION_CONFIG)
    identities = compute_similarities(np.array([ANN, BOB]), tracks.faces.embedding).argmax(axis=0)
    for identity, verified_indices in zip(identities, tracks.verified_frames, strict=True):
        assert not is_match[1 - identity, verified_indices].any()
    verified_indices = set(np.concatenate(tracks.verified_frames))
    assert set(range(130, 140)) <= verified_indices
    assert set(range(10)) <= verified_indices or qualities[0] < qualities[1]  # blends then displace Ann from her pool


def test_only_frames_with_a_matching_face_are_verified():
    sharp_ann = [make_face(0, ANN)]
    blurred_ann = [make_face(0, ANN, quality=0.1)]
    blurred_bob = [make_face(0, BOB, quality=0.1)]
    low_confidence = [make_face(0, quality=0, prob=0.5)]
    frames = [blurred_bob, sharp_ann, blurred_ann, blurred_bob, [], low_confidence, sharp_ann]
    tracks = link_frames(frames, ANONYMIZATION_CONFIG)
    assert len(tracks.faces) == 1
    assert np.flatnonzero(tracks.is_verified(0, np.arange(7))).tolist() == [1, 2, 6]
    assert not link_frames(frames).is_verified(0, np.arange(7)).any()


def list_embedded_frames(textures, config, quality=0.8, prob=0.9):
    """Return the indices of the frames, at 5 fps, in which a moving face with those `textures` is embedded."""
    embedded_indices = []

    def embed_faces(_, faces):
        embedded_indices.extend([index] * len(faces))
        return faces.replace_columns(embedding=[ANN] * len(faces), quality=[quality] * len(faces))

    embedder = TrackEmbedder(Tracker(config, compute_similarities, 0.7), embed_faces, 3)
    for index, texture in enumerate(textures):
        pixels = np.random.default_rng(texture).integers(0, 256, (10, 40, 3), np.uint8).repeat(6, 0).repeat(6, 1)
        face = make_face(8 * index, prob=prob)
        faces = embedder.embed_faces(LazyImage(np.roll(pixels, 8 * index, 1)), face, index, 0.2 * index)
        assert (faces.box == face.box).all() and faces.embedding.any() == (prob >= 0.7)
    return embedded_indices


def test_embedding_is_reused_until_it_expires_or_the_face_changes():
    assert list_embedded_frames([0] * 7 + [1] * 2, DEFAULT_CONFIG) == [0, 5, 7]
    assert list_embedded_frames([0] * 3, DEFAULT_CONFIG, prob=0.5) == []


def test_low_quality_embedding_is_reused_for_a_changed_face():
    assert list_embedded_frames(range(7), DEFAULT_CONFIG, quality=0.1) == [0, 5]
    assert list_embedded_frames(range(3), replace(DEFAULT_CONFIG, low_quality_ttl=0), quality=0.1) == [0, 1, 2]
