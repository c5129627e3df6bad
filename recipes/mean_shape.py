"""Fit the 3D mean shape for head pose to 2D annotations of 68 landmarks, using the symmetry of faces.

Usage: python recipes/mean_shape.py OUTPUT.txt TRAINING_DIRECTORY...

Without roll, a landmark at (x, y, z) and its mirror landmark project to z·sin(yaw) ± x·cos(yaw). The midpoints of such
pairs give z up to a scale. That scale follows from the foreshortening of the half-widths, since sin² + cos² = 1.
A general rank-3 factorization does not recover it, because it takes the variation of face widths for rotation.
"""

import sys
from pathlib import Path

import numpy as np

from facecli.io.datasets.landmark_annotations import read_landmarks
from facecli.landmarks.head_pose import POSE_LANDMARK_INDICES
from facecli.landmarks.scheme import load_scheme

NOSE_TIP = POSE_LANDMARK_INDICES.index(30)


def fit_mean_shape(landmarks):
    """Return the centered K×3 shape of `POSE_LANDMARK_INDICES`, from `landmarks` of shape (N, 68, 2).

    The mean pitch of the N faces is defined as 0.
    """
    mirror_by_index = load_scheme(68).mirror_indices
    mirror = [POSE_LANDMARK_INDICES.index(mirror_by_index[index]) for index in POSE_LANDMARK_INDICES]
    points = landmarks[:, POSE_LANDMARK_INDICES] @ np.array([1, 1j])
    points -= points.mean(axis=1, keepdims=True)
    differences = points - points[:, mirror]
    horizontal_axes = differences @ np.sign(differences.real.mean(axis=0))
    points *= (abs(horizontal_axes) / horizontal_axes)[:, None]  # removes the roll
    points /= np.linalg.norm((points + points[:, mirror]).imag / 2, axis=1, keepdims=True)  # yaw preserves the height
    midpoints = (points + points[:, mirror]) / 2
    half_widths = (points - points[:, mirror]).real / 2

    depths = np.linalg.svd(midpoints.real, full_matrices=False).Vh[0]
    scaled_sines = midpoints.real @ depths
    widths = np.linalg.norm(half_widths, axis=1)
    slope, squared_frontal_width = np.polyfit(scaled_sines**2, widths**2, 1)
    depths *= np.sqrt(squared_frontal_width / -slope) * -np.sign(depths[NOSE_TIP])
    frontal_half_widths = half_widths.mean(axis=0) * np.sqrt(squared_frontal_width) / widths.mean()
    return np.column_stack([frontal_half_widths, midpoints.imag.mean(axis=0), depths])


if __name__ == "__main__":
    annotations = np.concatenate(
        [item.detections.points for path in sys.argv[2:] for item in read_landmarks(Path(path))]
    )
    header = f"x y z of each of POSE_LANDMARK_INDICES, fitted by recipes/mean_shape.py to {len(annotations)} faces"
    np.savetxt(sys.argv[1], fit_mean_shape(annotations), "%7.4f", header=header)
