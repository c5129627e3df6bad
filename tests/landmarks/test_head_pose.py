"""Head pose and eye openness, on projections of a known 3D shape."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from facecli.landmarks.head_pose import POSE_LANDMARK_INDICES, estimate_head_pose, load_mean_shape, measure_eye_openness
from recipes.mean_shape import fit_mean_shape


def project_mean_shape(poses):
    """Return N×68×2 landmarks for N×3 `poses` (yaw, pitch, roll). Landmarks outside the mean shape are NaN."""
    rotations = Rotation.from_euler("yxz", np.multiply(poses, [-1, -1, 1]), degrees=True).as_matrix()
    landmarks = np.full((len(poses), 68, 2), np.nan)
    landmarks[:, POSE_LANDMARK_INDICES] = 150 * (load_mean_shape() @ rotations.mT)[..., :2] + [400, 300]
    return landmarks


def test_pose_is_recovered_from_a_projection():
    poses = np.random.default_rng(0).uniform([-80, -40, -179], [80, 40, 179], (50, 3))
    assert estimate_head_pose(project_mean_shape(poses)) == pytest.approx(poses, abs=0.01)


def test_angle_signs_match_the_documentation():
    frontal, right, up, clockwise = project_mean_shape([[0, 0, 0], [20, 0, 0], [0, 20, 0], [0, 0, 20]])
    assert right[30, 0] > frontal[30, 0] + 5  # the nose tip
    assert up[30, 1] < frontal[30, 1] - 5
    assert clockwise[45, 1] > clockwise[36, 1] + 5  # the right eye is lower


def test_recipe_recovers_the_depth_scale_despite_varying_face_widths():
    rng = np.random.default_rng(0)
    landmarks = project_mean_shape(rng.normal(0, [18, 2, 0], (4000, 3)))
    landmarks[..., 0] *= rng.normal(1, 0.05, (4000, 1))
    shape = fit_mean_shape(landmarks)
    assert shape == pytest.approx(load_mean_shape(), abs=0.02)


def test_eye_openness_is_the_aspect_ratio():
    landmarks = np.zeros((3, 68, 2))
    open_eye = np.array([[0, 0], [10, -4], [20, -4], [30, 0], [20, 5], [10, 5]])
    landmarks[0, 36:48] = np.tile(open_eye, (2, 1))
    landmarks[1, 36:48] = np.vstack([open_eye, open_eye * [1, 0]])
    assert measure_eye_openness(landmarks) == pytest.approx([0.3, 0.15, 0])
