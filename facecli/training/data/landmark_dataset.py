"""Augmented training batches for landmark networks.

Crops are of the two kinds that inference uses: around the face's box, and aligned by fitting approximate landmarks to
the mean shape (the template). Coordinates range from -1 to 1 across the crop.
"""

from dataclasses import dataclass

import numpy as np

from facecli.augmentation.degradation import degrade_image
from facecli.augmentation.geometric import sample_similarity_transform
from facecli.augmentation.occlusion import occlude_with_patch
from facecli.augmentation.photometric import jitter_color
from facecli.core import transforms
from facecli.core.records import Array
from facecli.landmarks.cropping import make_landmark_crop_transform, normalize_landmarks
from facecli.landmarks.dataset import Dataset, Sample

BOX_CROP_PROBABILITY = 0.35
OCCLUSION_PROBABILITY = 0.3
MAX_TEMPLATE_SAMPLES = 2000


def compute_mean_shape(dataset: Dataset, indices: Array, size: int) -> Array:
    """Return the K×2 mean landmarks of the samples at `indices` in their box crops; NaN where never labeled."""
    samples = [dataset[index] for index in indices[:: 1 + len(indices) // MAX_TEMPLATE_SAMPLES]]
    landmarks = np.array(
        [
            transforms.transform_points(
                sample.landmarks, make_landmark_crop_transform(sample.box, dataset.crop_scale, size)
            )
            for sample in samples
        ]
    )
    with np.errstate(invalid="ignore"):
        return np.nansum(landmarks, axis=0) / np.isfinite(landmarks).sum(axis=0)


@dataclass(frozen=True)
class LandmarkDataset:
    dataset: Dataset
    size: int
    template: Array | None  # K×2; None disables augmentation
    # Scales the probabilities of a box crop, occlusion and degradation, and at half the rate the geometric jitter.
    strength: float = 1.0

    def get_batch(self, indices: Array, rng: np.random.Generator | None) -> dict[str, Array]:
        images, landmarks = map(
            np.array, zip(*(self._make_crop(self.dataset[index], rng) for index in indices), strict=True)
        )
        return {
            "image": images.reshape(len(indices), self.size, self.size, -1),
            "points": np.nan_to_num(normalize_landmarks(landmarks, self.size)).astype(np.float32),
            "known": np.isfinite(landmarks[..., 0]).astype(np.float32),
        }

    def _make_crop(self, sample: Sample, rng: np.random.Generator | None) -> tuple[Array, Array]:
        """Return the crop of `sample` and its K×2 landmarks in crop pixels. Augmentation needs `rng` and `template`."""
        if rng is None or self.template is None:
            transform = make_landmark_crop_transform(sample.box, self.dataset.crop_scale, self.size)
            return transforms.warp_image(sample.image, transform, self.size), transforms.transform_points(
                sample.landmarks, transform
            )
        mirror_indices = self.dataset.scheme.mirror_indices
        mirror = bool(mirror_indices) and rng.random() < 0.5
        jitter = (1 + self.strength) / 2
        is_aligned = rng.random() < 1 - BOX_CROP_PROBABILITY * self.strength
        aligned_transform = transforms.fit_similarity(sample.landmarks, self.template) if is_aligned else None
        if aligned_transform is None:
            box_transform = make_landmark_crop_transform(sample.box, self.dataset.crop_scale, self.size)
            transform = (
                sample_similarity_transform(
                    rng, self.size, rotation_std=14, log_scale_std=0.15, translation_std=0.07, mirror=mirror
                )
                @ box_transform
            )
        else:
            degrees = 7 * jitter
            scale = 0.08 * jitter
            offset = 0.035 * jitter
            transform = (
                sample_similarity_transform(
                    rng, self.size, rotation_std=degrees, log_scale_std=scale, translation_std=offset, mirror=mirror
                )
                @ aligned_transform
            )
        affine_noise = rng.normal(0, 0.04 * jitter, (2, 2))  # simulates other face shapes and small pose changes
        transform[:2] += affine_noise @ (transform[:2] - (0, 0, self.size / 2))
        image = transforms.warp_image(sample.image, transform, self.size)
        if rng.random() < OCCLUSION_PROBABILITY * self.strength:
            occlude_with_patch(rng, image, np.array([0.15, 0.15, 0.85, 0.85]) * self.size)
        image = degrade_image(rng, image) if rng.random() < self.strength else jitter_color(rng, image, 0.5)
        return image, transforms.transform_points(
            sample.landmarks[mirror_indices] if mirror else sample.landmarks, transform
        )
