"""Converting 300-W to the CSV format of Kaggle's Facial Keypoints Detection, whose images are not redistributable."""

import numpy as np
from harness import write_csv

from facecli.core import boxes, transforms
from facecli.io.datasets import kaggle
from facecli.io.datasets.landmark_annotations import read_landmarks
from facecli.io.images import LazyImage
from facecli.landmarks.scheme import compute_group_centroids

GROUPS_IN_68_SCHEME = [
    [43, 44, 46, 47],
    [37, 38, 40, 41],
    *([index] for index in (42, 45, 39, 36, 22, 26, 21, 17, 30, 54, 48, 51, 57)),
]
ALWAYS_LABELED_INDICES = [0, 1, 10, 14]


def write_keypoints_csv(name, directories, partial_fraction):
    """Write the faces in `directories`, with `partial_fraction` partly labeled. Crops omit the chin, like Kaggle's."""
    rng = np.random.default_rng(0)
    rows = []
    for item in (item for directory in directories for item in read_landmarks(directory)):
        (landmarks,) = item.faces.points
        bounding_box = np.r_[landmarks.min(axis=0), landmarks.max(axis=0)]
        size = boxes.get_box_sizes(bounding_box).max() * rng.uniform(1.05, 1.2)
        transform = transforms.make_crop_transform(
            boxes.cxcywh_to_xyxy(
                boxes.get_box_centers(bounding_box) + size * rng.uniform((-0.03, -0.2), (0.03, -0.14)), size
            ),
            kaggle.IMAGE_SIZE,
        )
        gray_pixels = (
            (LazyImage.read(item.path).crop(transform, kaggle.IMAGE_SIZE) @ (0.299, 0.587, 0.114)).round().astype(int)
        )
        cells = (
            transforms.transform_points(compute_group_centroids(landmarks, GROUPS_IN_68_SCHEME), transform)
            .round(4)
            .astype(str)
        )
        if rng.random() < partial_fraction:
            cells[~np.isin(np.arange(len(cells)), ALWAYS_LABELED_INDICES)] = ""
        rows.append([*cells.ravel(), " ".join(map(str, gray_pixels.ravel()))])
    return write_csv(name, [*kaggle.KEYPOINT_COLUMNS, "Image"], rows)
