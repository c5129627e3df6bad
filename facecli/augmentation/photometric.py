"""Photometric augmentation, which preserves a face's identity and landmarks."""

import math

import cv2
import numpy as np

from facecli.core.records import Array, Pixels

INTENSITY_LEVELS = np.linspace(0, 1, 256, dtype=np.float32)[:, None]


def jitter_color(rng: np.random.Generator, pixels: Array, strength: float = 1.0) -> Array:
    """Randomly change the exposure, gamma, haze and white balance of H×W or H×W×3 `pixels`.

    `strength` multiplies the standard deviation of each change.
    """
    channel_count = 1 if pixels.ndim == 2 else 3
    gamma, gain, haze, *color_cast = (rng.standard_normal(3 + channel_count) * strength).tolist()
    white_levels = np.array(
        [[255 * math.exp(0.25 * gain + 0.06 * channel_cast) for channel_cast in color_cast]], np.float32
    )
    tone_curve = INTENSITY_LEVELS ** math.exp(0.3 * gamma) @ white_levels + 13 * haze
    return cv2.LUT(pixels, cv2.convertScaleAbs(np.maximum(tone_curve, 0))[None])


def to_grayscale(pixels: Pixels) -> Pixels:
    """Convert RGB `pixels` to grayscale, keeping three channels."""
    return cv2.cvtColor(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)


def blur_image(pixels: Array, sigma: float) -> Array:
    """Apply a Gaussian blur with a standard deviation of `sigma` pixels."""
    return cv2.GaussianBlur(pixels, (0, 0), sigma)


def add_motion_blur(rng: np.random.Generator, pixels: Array, radius: int) -> Array:
    """Convolve with a line in a random direction, which spans a kernel of 2 × `radius` + 1 pixels."""
    kernel_size = 2 * radius + 1
    kernel = np.zeros((kernel_size, kernel_size), np.float32)
    start_x = int(rng.integers(kernel_size))
    cv2.line(kernel, (start_x, 0), (2 * radius - start_x, 2 * radius), 1)
    return cv2.filter2D(pixels, -1, (kernel if rng.random() < 0.5 else kernel.T) / kernel.sum())


def reduce_resolution(pixels: Array, scale: float) -> Array:
    """Downscale `pixels` by the factor `scale`, and upscale them to their original size."""
    size = pixels.shape[1::-1]
    downscaled = cv2.resize(pixels, [max(2, round(side * scale)) for side in size], interpolation=cv2.INTER_AREA)
    return cv2.resize(downscaled, size)


def underexpose(rng: np.random.Generator, pixels: Array, min_gain: float) -> Array:
    """Multiply `pixels` by a random gain from `min_gain` to 0.4, and add sensor noise."""
    noise = rng.integers(0, rng.integers(2, 10), pixels.shape, np.uint8)
    return cv2.addWeighted(pixels, rng.uniform(min_gain, 0.4), noise, 1, 0)


def add_jpeg_artifacts(rng: np.random.Generator, pixels: Array) -> Array:
    """Encode and decode `pixels` as a JPEG with a random quality from 20 to 69."""
    encoded = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(20, 70))])[1]
    return np.asarray(cv2.imdecode(encoded, cv2.IMREAD_UNCHANGED))
