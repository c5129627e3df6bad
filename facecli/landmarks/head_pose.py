"""Head pose and eye openness, from the 68 landmarks of 300-W. Left and right are the image's."""

from functools import cache
from pathlib import Path

import numpy as np

from facecli.core.records import Array, Landmarks

MEAN_SHAPE_PATH = Path(__file__).with_name("mean_shape.txt")  # `make mean-shape` fits it
# The brows' ends, the nose, the corners of the eyes and the mouth, the upper lip and the chin. The other landmarks
# of the jaw are excluded, because they mark the silhouette, which moves over the surface as the head rotates.
POSE_LANDMARK_INDICES = [8, 17, 21, 22, 26, *range(27, 36), 36, 39, 42, 45, 48, 51, 54]
EYE_LANDMARK_INDICES = [[*range(36, 42)], [*range(42, 48)]]  # per eye: a corner, the upper lid, a corner, the lower lid
REFINEMENT_STEP_COUNT = 20


@cache
def load_mean_shape() -> Array:
    """Return the 3D position of each of `POSE_LANDMARK_INDICES`: x is right, y is down, z is away from the camera."""
    return np.loadtxt(MEAN_SHAPE_PATH)


def estimate_head_pose(landmarks: Landmarks) -> Array:
    """Return the yaw, pitch and roll in degrees, shape (N, 3), of faces with `landmarks` of shape (N, 68, 2).

    Yaw is positive if the face points to the right, pitch if it points up, and roll if it is rotated clockwise. The
    rotations apply in that order, so rotating the image changes only the roll. Pose is relative to the line of sight.
    """
    points = landmarks[:, POSE_LANDMARK_INDICES].astype(float)
    rotations = _fit_rotations(load_mean_shape(), points - points.mean(axis=1, keepdims=True))
    yaw = np.arctan2(rotations[:, 2, 0], rotations[:, 2, 2])
    pitch = -np.arcsin(rotations[:, 2, 1].clip(-1, 1))
    roll = np.arctan2(-rotations[:, 0, 1], rotations[:, 1, 1])
    return np.degrees(np.column_stack([yaw, pitch, roll]))


def _fit_rotations(shape: Array, points: Array) -> Array:
    """Return the N×3×3 rotations whose scaled orthographic projections of `shape` best fit `points`.

    `shape` is K×3 and `points` is N×K×2, both centered. The affine fit is the initial estimate. Each step then takes
    the depths from the current estimate, and solves the orthogonal Procrustes problem in three dimensions.
    """
    left, singular_values, right = np.linalg.svd((np.linalg.pinv(shape) @ points).mT, full_matrices=False)
    projections = left @ right
    rotations = np.concatenate([projections, np.cross(projections[:, :1], projections[:, 1:])], axis=1)
    scales = singular_values.mean(axis=1)
    for _ in range(REFINEMENT_STEP_COUNT):
        depths = scales[:, None, None] * (shape @ rotations[:, 2:].mT)
        left, singular_values, right = np.linalg.svd(np.concatenate([points, depths], axis=2).mT @ shape)
        rotations = left @ right
        scales = singular_values.sum(axis=1) / np.square(shape).sum()
    return rotations


def measure_eye_openness(landmarks: Landmarks) -> Array:
    """Return the eye aspect ratio, shape (N,): the distance of the lids over that of the corners, for both eyes."""
    eyes = landmarks[:, EYE_LANDMARK_INDICES]
    heights = np.linalg.norm(eyes[:, :, [1, 2]] - eyes[:, :, [5, 4]], axis=-1).mean(axis=-1)
    widths = np.linalg.norm(eyes[:, :, 0] - eyes[:, :, 3], axis=-1)
    return np.asarray(heights.sum(axis=1) / np.maximum(widths.sum(axis=1), 1e-6))
