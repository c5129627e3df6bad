"""Two degradation policies: a strong one for an embedder's aligned crops, and a mild one for any image."""

import numpy as np

from facecli.augmentation.occlusion import draw_hat, draw_mask, draw_sunglasses, occlude_with_patch
from facecli.augmentation.photometric import (
    add_jpeg_artifacts,
    add_motion_blur,
    blur_image,
    jitter_color,
    reduce_resolution,
    to_grayscale,
    underexpose,
)
from facecli.core.records import Array, Pixels


def degrade_aligned_crop(rng: np.random.Generator, crop: Pixels, landmarks: Array) -> Pixels:
    """Return a copy of `crop` with an occlusion, a camera degradation or both. `landmarks` has shape (5, 2)."""
    crop = crop.copy()
    occluder = rng.choice(["mask", "sunglasses", "patch", "none"], p=[0.44, 0.21, 0.05, 0.3])
    match occluder:
        case "mask":
            draw_mask(rng, crop, landmarks)
        case "sunglasses":
            draw_sunglasses(rng, crop, landmarks)
        case "patch":
            occlude_with_patch(rng, crop, np.array([0.1, 0.1, 0.9, 0.9]) * len(crop))
    if rng.random() < 0.1:
        draw_hat(rng, crop, landmarks)
    crop = jitter_color(rng, crop, 0.6)
    return _apply_camera_degradation(rng, crop) if occluder == "none" or rng.random() < 0.15 else crop


def _apply_camera_degradation(rng: np.random.Generator, crop: Pixels) -> Pixels:
    size = len(crop)
    degradations = ["low_resolution", "defocus", "motion_blur", "low_light", "id_portrait"]
    match rng.choice(degradations, p=[0.33, 0.2, 0.12, 0.15, 0.2]):
        case "low_resolution":
            crop = reduce_resolution(crop, np.exp(rng.uniform(np.log(0.09), np.log(0.4))))
        case "defocus":
            crop = blur_image(crop, size * np.exp(rng.uniform(np.log(0.01), np.log(0.05))))
        case "motion_blur":
            crop = add_motion_blur(rng, crop, round(size * rng.uniform(0.03, 0.09)))
        case "low_light":
            crop = underexpose(rng, crop, min_gain=0.05)
        case "id_portrait":
            crop = _simulate_id_portrait(rng, crop)
    if rng.random() < 0.1:
        crop = to_grayscale(crop)
    return add_jpeg_artifacts(rng, crop) if rng.random() < 0.4 else crop


def _simulate_id_portrait(rng: np.random.Generator, crop: Pixels) -> Pixels:
    """Return `crop` as printed on an identity document: gray, soft, of low contrast, and under a line pattern."""
    gray = reduce_resolution(to_grayscale(crop), rng.uniform(0.3, 0.8))[..., 0].astype(np.float32)
    y, x = np.ogrid[: len(crop), : len(crop)]
    frequency_x, frequency_y = rng.uniform(-1.5, 1.5, 2)
    lines = np.sin(frequency_x * x + frequency_y * y + rng.uniform(0, 4) * np.sin(x * rng.uniform(0.05, 0.3)))
    printed = (gray - 128) * rng.uniform(0.45, 1.2) + rng.uniform(115, 170) + rng.uniform(0, 14) * lines
    return (printed[..., None] * rng.uniform(0.93, 1.07, 3)).clip(0, 255).astype(np.uint8)


def degrade_image(rng: np.random.Generator, pixels: Array) -> Array:
    """Jitter the color, and apply grayscale, blur, underexposure and JPEG artifacts, each with its own probability."""
    is_gray, is_blurred, is_dark, is_compressed = rng.random(4) < (0.15, 0.2, 0.06, 0.15)
    if is_gray and pixels.ndim == 3:
        pixels = to_grayscale(pixels)
    if is_blurred:
        pixels = blur_image(pixels, rng.uniform(0.5, 1.6))
    pixels = jitter_color(rng, pixels)
    if is_dark:
        pixels = underexpose(rng, pixels, min_gain=0.1)
    return add_jpeg_artifacts(rng, pixels) if is_compressed else pixels
