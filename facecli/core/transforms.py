"""Affine transforms between images and crops, and image resampling.

A transform is a 3×3 matrix on (x, y, 1) column vectors, so transforms compose with `@`. (0, 0) is the center of the
top-left pixel.
"""

import math
from collections.abc import Iterable, Iterator

import cv2
import numpy as np

from facecli.core.records import Array, Boxes, Faces, Pixels, Transform

type Size = tuple[int, int]  # width, height


def make_translation(x: float, y: float) -> Transform:
    return np.array([[1.0, 0, x], [0, 1, y], [0, 0, 1]])


def make_scaling(scale_x: float, scale_y: float) -> Transform:
    """Return the transform of an image resize. Its fixed point is the image's outer corner, (-0.5, -0.5)."""
    return np.array([[scale_x, 0, (scale_x - 1) / 2], [0, scale_y, (scale_y - 1) / 2], [0, 0, 1]])


def make_centered_similarity(size: int, degrees: float = 0, scale: float = 1, *, mirror: bool = False) -> Transform:
    """Return the transform that mirrors a `size`×`size` crop, then rotates it clockwise and scales it, centered."""
    cos = scale * math.cos(math.radians(degrees))
    sin = scale * math.sin(math.radians(degrees))
    flip = -1 if mirror else 1
    center = (size - 1) / 2
    offset_x = center * (1 - flip * cos + sin)
    offset_y = center * (1 - flip * sin - cos)
    return np.array([[flip * cos, -sin, offset_x], [flip * sin, cos, offset_y], [0, 0, 1]])


def make_reorientation(axes: Array, size: Size) -> Transform:
    """Return the transform that rotates an image of `size` by a multiple of 90°, or mirrors it.

    `axes` is the transform's 2×2 linear part, with entries 0, 1 and −1.
    """
    return np.vstack([np.column_stack([axes, (axes < 0) @ np.subtract(size, 1)]), [0, 0, 1]]).astype(float)


def reorient_image(pixels: Pixels, axes: Array) -> Pixels:
    """Return `pixels` rotated or mirrored by `axes`, which is as in `make_reorientation`."""
    pixels = pixels if axes[0, 0] else cv2.transpose(pixels)
    for flip_code, sign in zip((1, 0), axes.sum(axis=1), strict=True):
        pixels = cv2.flip(pixels, flip_code) if sign < 0 else pixels
    return np.ascontiguousarray(pixels)


def make_crop_transform(box: Iterable[float], size: int) -> Transform:
    """Return the transform that maps `box` onto a `size`×`size` crop."""
    left, top, right, bottom = map(float, box)
    scale_x = size / max(right - left, 1e-3)
    scale_y = size / max(bottom - top, 1e-3)
    return np.array([[scale_x, 0, -left * scale_x - 0.5], [0, scale_y, -top * scale_y - 0.5], [0, 0, 1]])


def get_image_box(size: Size) -> Array:
    """Return the box, shape (4,), that covers a whole image of `size`."""
    return np.array([-0.5, -0.5, size[0] - 0.5, size[1] - 0.5], np.float32)


def fit_similarity(landmarks: Array, template: Array) -> Transform | None:
    """Return the least-squares similarity transform from `landmarks` to `template`, both of shape (K, 2).

    NaN landmarks are skipped. Return None if fewer than two remain, or if the fit is degenerate.
    """
    source = landmarks @ np.array([1, 1j])
    target = template @ np.array([1, 1j])
    is_valid = np.isfinite(source + target)
    source = source[is_valid]
    target = target[is_valid]
    if len(source) < 2:
        return None
    source_mean = source.sum() / len(source)
    target_mean = target.sum() / len(target)
    source = source - source_mean
    covariance = np.vdot(source, target - target_mean)
    if abs(covariance) < 1e-6:
        return None
    linear = covariance / np.vdot(source, source).real  # rotation and scale, as one complex factor
    offset = target_mean - linear * source_mean
    return np.array([[linear.real, -linear.imag, offset.real], [linear.imag, linear.real, offset.imag], [0, 0, 1]])


def get_scale_factor(transform: Transform) -> float:
    """Return the square root of the factor by which `transform` scales areas."""
    return math.sqrt(abs(transform[0, 0] * transform[1, 1] - transform[0, 1] * transform[1, 0]))


def transform_points(points: Array, transform: Transform) -> Array:
    """Apply `transform` to `points`, shape (..., 2). N×3×3 transforms apply pairwise to N×K×2 points."""
    if transform.ndim > 2:
        return points @ transform[:, :2, :2].mT + transform[:, None, :2, 2]
    return points @ transform[:2, :2].T + transform[:2, 2]


def transform_boxes(boxes: Boxes, transform: Transform) -> Boxes:
    """Return the bounds of each box's inscribed ellipse under `transform`, so that rotation does not enlarge it."""
    centers = transform_points((boxes[..., :2] + boxes[..., 2:]) / 2, transform)
    half_sizes = np.sqrt(((boxes[..., 2:] - boxes[..., :2]) / 2) ** 2 @ (transform[:2, :2] ** 2).T)
    return np.concatenate([centers - half_sizes, centers + half_sizes], axis=-1)


def transform_faces(faces: Faces, transform: Transform) -> Faces:
    """Apply `transform` to the boxes and landmarks of `faces`."""
    return faces.replace_columns(
        box=transform_boxes(faces.box, transform), points=transform_points(faces.points, transform)
    )


def resize_image(pixels: Pixels, size: Size) -> Pixels:
    """Resize `pixels` to `size` without aliasing. Repeated halving is several times as fast as one area filter."""
    while pixels.shape[1] >= 2 * size[0] and pixels.shape[0] >= 2 * size[1]:
        pixels = cv2.resize(pixels, ((pixels.shape[1] + 1) // 2, (pixels.shape[0] + 1) // 2))
    return pixels if pixels.shape[1::-1] == size else cv2.resize(pixels, size)


def warp_image(pixels: Pixels, transform: Transform, size: int) -> Pixels:
    """Return the `size`×`size` crop that `transform` maps `pixels` to, without aliasing. The padding is black."""
    scale = get_scale_factor(transform)
    if scale < 0.5:
        stride = 2 ** int(-math.log2(scale))
        x_coefficients, y_coefficients = cv2.invertAffineTransform(transform[:2]).tolist()
        columns = _get_source_slice(x_coefficients, size, stride, pixels.shape[1])
        rows = _get_source_slice(y_coefficients, size, stride, len(pixels))
        if (region := pixels[rows, columns]).size:
            pixels = resize_image(region, (-(-region.shape[1] // stride), -(-region.shape[0] // stride)))
            to_region = make_scaling(region.shape[1] / pixels.shape[1], len(region) / len(pixels))
            transform = transform @ make_translation(columns.start, rows.start) @ to_region
    return cv2.warpAffine(pixels, transform[:2], (size, size))


def _get_source_slice(coefficients: list[float], crop_size: int, stride: int, axis_length: int) -> slice:
    """Return the range that a crop covers on one image axis. `coefficients` is that row of the inverse transform.

    The length is rounded up to a multiple of `stride`, because OpenCV halves even lengths twice as fast as odd ones.
    """
    x_weight, y_weight, offset = coefficients
    center = offset + (x_weight + y_weight) * (crop_size - 1) / 2
    radius = (abs(x_weight) + abs(y_weight)) * (crop_size + 3) / 2
    start, stop = (min(max(0, round(bound)), axis_length) for bound in (center - radius, center + radius))
    length = min(axis_length, stop - start + (start - stop) % stride)
    start = min(start, axis_length - length)
    return slice(start, start + length)


def crop_boxes(pixels: Pixels, boxes: Boxes, size: int) -> Array:
    """Return the crop of each of `boxes`, resized to a square: shape (N, size, size, 3)."""
    crops = [warp_image(pixels, make_crop_transform(box, size), size) for box in boxes]
    return np.array(crops, np.uint8).reshape(-1, size, size, 3)


def iterate_pyramid(
    pixels: Pixels, scale: float, scale_step: float, min_size: int
) -> Iterator[tuple[Pixels, Transform]]:
    """Yield each level of an image pyramid, with its transform to `pixels`.

    The first level is at `scale`, and each next one at `scale_step` times that, down to a shorter side of `min_size`.
    """
    height, width = pixels.shape[:2]
    level = pixels
    while min(height, width) * scale >= min_size:
        size = max(1, round(width * scale)), max(1, round(height * scale))
        level = resize_image(level if level.shape[1] <= width else pixels, size)
        yield level, make_scaling(width / size[0], height / size[1])
        scale *= scale_step


def pad_to_multiple(pixels: Pixels, multiple: int) -> Pixels:
    """Pad `pixels` with black at the bottom and right, so that its width and height are divisible by `multiple`."""
    height, width = pixels.shape[:2]
    return cv2.copyMakeBorder(pixels, 0, -height % multiple, 0, -width % multiple, cv2.BORDER_CONSTANT)
