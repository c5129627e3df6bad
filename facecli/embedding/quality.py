"""Face quality: the estimated probability that an embedding matches its own identity and not an impostor."""

import cv2
import numpy as np

from facecli.core.embedder_spec import Calibration
from facecli.core.numeric import round_for_output, sigmoid
from facecli.core.records import Array

# Blurred impostors resemble each other, even if each still matches its own sharp image. So quality is halved at
# this sharpness, and falls with this power of it below. Both were chosen on blurred CelebA and ORL faces.
HALF_SHARPNESS = 0.22
STEEPNESS = 6.0


def measure_sharpness(crop: Array) -> float:
    """Return the Laplacian-to-contrast ratio at the center of an aligned RGB `crop`. Sharp images give 0.4 or more."""
    border = len(crop) // 6
    grayscale = cv2.resize(cv2.cvtColor(crop[border:-border, border:-border], cv2.COLOR_RGB2GRAY), (50, 50))
    detail, contrast = (cv2.meanStdDev(image)[1].item() for image in (cv2.Laplacian(grayscale, cv2.CV_16S), grayscale))
    return round(detail / max(contrast, 1), 3)


def compute_quality_features(embeddings: Array, sharpness: Array) -> Array:
    """Return the features for `quality_weights`, shape (N, 3). Most networks give a low-quality face a small norm."""
    features = np.column_stack([np.full(len(embeddings), np.e), np.linalg.norm(embeddings, axis=1), sharpness])
    return np.log(np.maximum(features, 1e-3))


def estimate_quality(calibration: Calibration, embeddings: Array, sharpness: Array) -> Array:
    """Return each face's quality in [0, 1], or NaN where `sharpness` is unknown, as in imported embeddings."""
    features = compute_quality_features(embeddings, sharpness)
    quality = sigmoid(STEEPNESS * (features[:, 2] - np.log(HALF_SHARPNESS)))
    if calibration.quality_weights:
        quality *= sigmoid((features * calibration.quality_weights).sum(axis=1))
    return round_for_output(quality, 3)
