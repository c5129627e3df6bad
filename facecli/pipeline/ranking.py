"""Ranking of each identity's faces as portraits, by head pose, eye openness, sharpness and size."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from facecli.core import transforms
from facecli.core.numeric import sigmoid
from facecli.core.records import Array, Faces, MediaItem
from facecli.detection.stage import DetectionStage
from facecli.embedding.alignment import ARCFACE, ARCFACE_SIZE
from facecli.embedding.quality import measure_sharpness
from facecli.io.images import LazyImage
from facecli.io.media_lists import collect_media
from facecli.landmarks.head_pose import estimate_head_pose, measure_eye_openness
from facecli.landmarks.predictor import LandmarkStage
from facecli.pipeline.embedding_loader import are_embedding_files, load_embeddings
from facecli.runtime.batch_runner import BatchRunner
from facecli.runtime.result_cache import open_persistent_cache
from facecli.runtime.stages import PerImageStage
from facecli.tracking.stage import TrackingStage

FACE68 = LandmarkStage("face68")
# The value of each measurement at which its factor of the score is 0.5.
HALF_SCORE_ANGLES = np.array([25.0, 35.0, 90.0])  # yaw, pitch and roll, in degrees
HALF_SCORE_EYE_OPENNESS = 0.2  # on 300-W's training faces, face68 gives about 0.16 if closed and 0.32 if open
HALF_SCORE_SHARPNESS = 0.3
HALF_SCORE_SIZE = 32.0  # pixels
EYE_OPENNESS_SCALE = 0.02  # of the logistic function
POSE_EXPONENT = 3  # steep, because face68 gives a full profile a yaw as low as 25°
SHARPNESS_EXPONENT = 3


@dataclass(frozen=True)
class PortraitStage(PerImageStage):
    """Predicts each face's 68 landmarks, and measures the sharpness of the crop that they align."""

    def describe(self, device: str) -> str:
        return f"portrait sharpness after {FACE68.describe(device)}"

    def apply(self, image: LazyImage, faces: Faces, device: str) -> Faces:
        faces = FACE68.apply(image, faces, device)
        five_landmarks = FACE68.load(device).scheme.to_five_landmarks(faces.points)
        alignments = (transforms.fit_similarity(landmarks, ARCFACE) for landmarks in five_landmarks)
        return faces.replace_columns(
            sharpness=[
                0 if alignment is None else measure_sharpness(image.crop(alignment, ARCFACE_SIZE))
                for alignment in alignments
            ]
        )


@dataclass(frozen=True)
class RankedFace:
    item: MediaItem  # with only this face
    identity: str  # "" if the inputs have no labels
    rank: int  # among the identity's faces, from 1
    portrait_score: float
    pose: Array  # yaw, pitch and roll, in degrees
    eye_openness: float


def compute_portrait_scores(pose: Array, eye_openness: Array, sharpness: Array, size: Array) -> Array:
    """Return N scores from 0 to 1. `pose` has shape (N, 3), and the other arguments (N,).

    The score is a product of one factor per argument, so that no measurement compensates for a defect in another.
    """
    return np.asarray(
        0.5 ** (abs(pose / HALF_SCORE_ANGLES) ** POSE_EXPONENT).sum(axis=1)
        * sigmoid((eye_openness - HALF_SCORE_EYE_OPENNESS) / EYE_OPENNESS_SCALE)
        * (1 - 1 / (1 + (sharpness / HALF_SCORE_SHARPNESS) ** SHARPNESS_EXPONENT))
        * (size / (size + HALF_SCORE_SIZE))
    )


def collect_portraits(sources: Sequence[Path], images: Path | None, *, videos: bool) -> list[MediaItem]:
    """Return the media of `sources`, which are embeddings files, or else anything that `collect_media` accepts."""
    if not are_embedding_files(sources):
        return collect_media(sources, images, videos=videos)
    return list(map(_drop_embeddings, load_embeddings(sources, images).drop_augmented().iterate_media_items()))


def _drop_embeddings(item: MediaItem) -> MediaItem:
    return replace(item, faces=item.detections.replace_columns(embedding=np.empty((len(item.detections), 0))))


def has_labels(items: Sequence[MediaItem]) -> bool:
    """Return whether any of `items` has a label, including `unknown`."""
    return any(item.label or item.labels or any(item.detections.label) for item in items)


def measure_portraits(
    items: Sequence[MediaItem], detection_stage: DetectionStage, runner: BatchRunner, output: Path | None
) -> list[MediaItem]:
    """Return `items` after `PortraitStage`, with results cached beside `output`.

    If there are labels, the faces without an identity are dropped, and a file without any identity is not read.
    """
    is_labeled = has_labels(items)
    if is_labeled:
        items = [
            item if item.label or item.labels else _drop_unidentified_faces(item)
            for item in items
            if item.label or item.labels or any(item.detections.identity)
        ]
    stage = PortraitStage()
    tracking_stage = TrackingStage(detection_stage, extra_stages=[stage])
    with open_persistent_cache(output, "faces") as cache:
        results = list(map(_drop_embeddings, runner.run([detection_stage, stage], items, cache, tracking_stage)))
    return list(map(_drop_unidentified_faces, results)) if is_labeled else results


def _drop_unidentified_faces(item: MediaItem) -> MediaItem:
    return replace(item, faces=item.detections[item.detections.identity != ""])


def rank_faces(items: Sequence[MediaItem], top: int | None = None) -> list[RankedFace]:
    """Return the `top` best faces of each identity in the measured `items`, sorted by identity and then by rank.

    Equal scores keep the order of `items`.
    """
    face_items = [
        replace(item, faces=item.detections[index]) for item in items for index in range(len(item.detections))
    ]
    if not face_items:
        return []
    faces = Faces.concat([item.detections for item in items])
    pose = estimate_head_pose(faces.points)
    eye_openness = measure_eye_openness(faces.points)
    scores = compute_portrait_scores(pose, eye_openness, faces.sharpness, faces.size)
    identities = faces.identity
    face_counts = Counter[str]()
    ranking = []
    for index in sorted(range(len(faces)), key=lambda index: (identities[index], -scores[index])):
        identity = identities[index]
        face_counts[identity] += 1
        if top is None or face_counts[identity] <= top:
            ranking.append(
                RankedFace(
                    face_items[index], identity, face_counts[identity], scores[index], pose[index], eye_openness[index]
                )
            )
    return ranking
