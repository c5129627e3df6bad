"""Bounding box geometry. The last axis of a box array is min_x, min_y, max_x, max_y."""

import numpy as np

from facecli.core.records import Array, Boxes, Landmarks


def get_box_centers(boxes: Boxes) -> Array:
    """Return the x and y of each box's center, shape (..., 2)."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def get_box_sizes(boxes: Boxes) -> Array:
    """Return each box's width and height, shape (..., 2)."""
    return boxes[..., 2:] - boxes[..., :2]


def cxcywh_to_xyxy(centers: Array, sizes: Array) -> Boxes:
    """Convert `centers`, shape (..., 2), and `sizes`, which must broadcast to that shape, to boxes."""
    return np.concatenate([centers - sizes / 2, centers + sizes / 2], axis=-1)


def to_square_boxes(boxes: Boxes, scale: float = 1.0) -> Boxes:
    """Return squares with the same centers as `boxes`, and sides of `scale` times each box's longer side."""
    return cxcywh_to_xyxy(get_box_centers(boxes), get_box_sizes(boxes).max(axis=-1, keepdims=True) * scale)


def estimate_boxes_from_landmarks(landmarks: Landmarks) -> Boxes:
    """Estimate the boxes that a detector would return. Fewer `landmarks` span less of a face, so get larger margins."""
    min_corners = np.fmin.reduce(landmarks, axis=1)
    max_corners = np.fmax.reduce(landmarks, axis=1)
    landmark_count = landmarks.shape[1]
    if landmark_count < 10:
        margins = (-0.55, -0.9, 0.55, 0.6)
    elif landmark_count < 40:
        margins = (-0.15, -0.4, 0.15, 0.2)
    else:
        margins = (0, -0.25, 0, 0)
    longer_sides = (max_corners - min_corners).max(axis=1, keepdims=True).clip(1)
    return np.hstack([min_corners, max_corners]) + longer_sides * margins


def sample_random_boxes(rng: np.random.Generator, image_size: tuple[int, int], min_size: float, count: int) -> Boxes:
    """Return `count` squares inside `image_size` (width, height), with log-uniform sides from `min_size` pixels."""
    sizes = np.exp(rng.uniform(np.log(min(min_size, *image_size)), np.log(min(image_size)), (count, 1)))
    corners = rng.random((count, 2)) * (image_size - sizes) - 0.5
    return np.hstack([corners, corners + sizes])
