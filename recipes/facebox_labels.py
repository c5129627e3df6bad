"""Turn a teacher's detections into facebox's training labels, with one rule for each kind of image.

A face whose probability is under MIN_LABEL_CONFIDENCE counts in training as neither a face nor background.

Usage: python recipes/facebox_labels.py news|poses|portraits|objects|corrected DETECTIONS.csv LABELS.csv
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from facecli.io.faces_csv import read_faces, write_faces
from facecli.io.images import LazyImage
from facecli.landmarks.predictor import FACE5
from facecli.training.data.detector_dataset import MIN_LABEL_CONFIDENCE, MIN_UPSCALED_FACE_SIZE

EASY_CONFIDENCE = 0.85
EASY_IMAGE_STRIDE = 8  # easy images are subsampled, because they contribute little to training
MAX_BYSTANDER_FRACTION = 0.3  # of the image's shorter side
MIN_REFINED_FACE_SIZE = 32  # in pixels
MAX_LANDMARK_DISTANCE = 0.08  # mean distance between the two models' landmarks, as a fraction of the face's size


def select_hard_images(items):
    """Yield the images with a face below `EASY_CONFIDENCE`, and every `EASY_IMAGE_STRIDE`th other one."""
    for index, item in enumerate(items):
        faces = item.detections
        if (
            index % EASY_IMAGE_STRIDE == 0
            or (
                (faces.prob >= MIN_LABEL_CONFIDENCE)
                & (faces.prob < EASY_CONFIDENCE)
                & (faces.size >= MIN_UPSCALED_FACE_SIZE)
            ).any()
        ):
            yield item


def confirm_main_faces(items):
    """Set each main face's probability to 1, because each image is known to show a face."""
    for item in items:
        if faces := item.detections:
            yield replace(item, faces=faces.replace_columns(prob=np.append(1, faces.prob[1:])))


def relabel_object_images(items):
    """Make large detections background, as they are the animal or object. Ignore small ones: possible bystanders."""
    for index, item in enumerate(items):
        if (faces := item.detections) or index % EASY_IMAGE_STRIDE == 0:
            small_faces = faces[faces.size < MAX_BYSTANDER_FRACTION * min(LazyImage.read(item.path).size)]
            yield replace(item, faces=small_faces.replace_columns(prob=small_faces.prob / 2))


def refine_landmarks(items):
    """Use face5's more accurate landmarks, except on small or non-frontal faces, where the models disagree."""
    for item in items:
        if faces := item.detections:
            landmarks = FACE5.apply(LazyImage.read(item.path), faces, "cpu").points
            is_consistent = (
                np.linalg.norm(landmarks - faces.points, axis=2).mean(axis=1) < MAX_LANDMARK_DISTANCE * faces.size
            )
            should_replace = is_consistent & (faces.size >= MIN_REFINED_FACE_SIZE)
            yield replace(
                item,
                faces=faces.replace_columns(points=np.where(should_replace[:, None, None], landmarks, faces.points)),
            )


if __name__ == "__main__":
    kind, detections_path, labels_path = sys.argv[1:]
    rules = {
        "news": select_hard_images,
        "poses": confirm_main_faces,
        "portraits": confirm_main_faces,
        "objects": relabel_object_images,
        "corrected": refine_landmarks,
    }
    write_faces(
        Path(labels_path), rules[kind](item for item in read_faces(Path(detections_path)) if not item.is_unreadable)
    )
