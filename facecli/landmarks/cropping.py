"""The crop that a landmark model takes as input, and its normalized coordinates."""

import numpy as np

from facecli.core import boxes, transforms
from facecli.core.records import Array, Faces, Transform


def make_landmark_crop_transform(box: Array, scale: float, size: int) -> Transform:
    """Return the transform to a `size`×`size` crop: the square with the center and area of `box`, times `scale`."""
    square_size = np.sqrt(boxes.get_box_sizes(box).prod()) * scale
    return transforms.make_crop_transform(boxes.cxcywh_to_xyxy(boxes.get_box_centers(box), square_size), size)


def fill_missing_boxes(faces: Faces) -> Faces:
    """Return `faces` with each missing box estimated from the landmarks."""
    if faces.has_box.all():
        return faces
    estimated_boxes = boxes.estimate_boxes_from_landmarks(faces.points)
    return faces.replace_columns(box=np.where(faces.has_box[:, None], faces.box, estimated_boxes))


def normalize_landmarks(landmarks: Array, size: int) -> Array:
    """Map `landmarks` from the pixels of a `size`×`size` crop to the range -1 to 1."""
    return (landmarks + 0.5) / size * 2 - 1


def denormalize_landmarks(landmarks: Array, size: int) -> Array:
    """Map `landmarks` from the range -1 to 1 to the pixels of a `size`×`size` crop."""
    return (landmarks + 1) / 2 * size - 0.5
