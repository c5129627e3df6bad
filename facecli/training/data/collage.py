"""Detector samples of isolated patches on a plain background, some with a face and some without.

In photos of people, an isolated shape is nearly always a face. With only face-free patches, a detector would learn the
opposite, and miss a small portrait on a page. With both, it must judge a patch by its content.
"""

import math

import numpy as np

from facecli.core import boxes, iou_and_nms, transforms
from facecli.core.iou_and_nms import OverlapMetric
from facecli.core.records import Array, Faces, Pixels
from facecli.detection.two_stage import MAX_FACE_SIZE, MIN_FACE_SIZE
from facecli.io.images import LazyImage

MAX_PATCH_COUNT = 8  # of each kind
PASTED_FACE_SIZE_RANGE = (0.8 * MIN_FACE_SIZE, 4 * MIN_FACE_SIZE)  # in pixels
MIN_WINDOW_SIZE = 16  # in pixels of the source image


def generate_collage(
    rng: np.random.Generator, image: LazyImage, faces: Faces, subject_indices: Array, size: int
) -> tuple[Pixels, Faces]:
    """Return a `size`×`size` collage of patches of `image`, and the faces in it.

    `faces` are all those of `image`. The ones at `subject_indices` are pasted. A face that a patch includes by chance
    is returned with a `prob` of 0.
    """
    canvas = np.full((size, size, 3), rng.integers(0, 256, 3) * rng.choice([0, 0.15, 1, 1]), np.float32)
    _paste_background_shapes(rng, canvas, image, faces)
    pixels = canvas.clip(0, 255).astype(np.uint8)
    pasted = []
    occupied = np.empty((0, 4))
    for index in rng.choice(subject_indices, rng.integers(MAX_PATCH_COUNT) + 1) if len(subject_indices) else ():
        crop_scale = rng.uniform(1.1, 2.6)
        patch_size = round(crop_scale * math.exp(rng.uniform(*np.log(PASTED_FACE_SIZE_RANGE))))
        width = round(patch_size * rng.uniform(0.8, 1))
        left, top = rng.integers(0, size - patch_size, 2)
        region = np.array([[left, top, left + width, top + patch_size]])
        if iou_and_nms.compute_iou(region, occupied).any():
            continue
        occupied = np.vstack([occupied, region])
        to_square = transforms.make_crop_transform(boxes.to_square_boxes(faces[index].box, crop_scale)[0], patch_size)
        to_patch = transforms.make_translation((width - patch_size) / 2, 0) @ to_square
        pixels[top : top + patch_size, left : left + width] = image.crop(to_patch, patch_size)[:, :width]
        moved = transforms.transform_faces(faces, transforms.make_translation(left, top) @ to_patch)
        is_visible = iou_and_nms.compute_iou(moved.box, region, overlap_metric=OverlapMetric.IOMIN)[:, 0] > 0.3
        pasted.append(moved.replace_columns(prob=np.arange(len(faces)) == index)[is_visible])
    return pixels, Faces.concat(pasted)


def _paste_background_shapes(rng: np.random.Generator, canvas: Array, image: LazyImage, faces: Faces) -> None:
    """Blend squares, disks and glows from the parts of `image` without `faces` into `canvas`, in place."""
    windows = boxes.sample_random_boxes(rng, image.size, MIN_WINDOW_SIZE, 30)
    windows = windows[~iou_and_nms.compute_iou(windows, faces.box).any(axis=1)][: rng.integers(MAX_PATCH_COUNT) + 1]
    for rank, window in enumerate(windows, 1):
        size = int(rng.uniform(0.4, 1) * MAX_FACE_SIZE / rank)
        patch = image.crop(transforms.make_crop_transform(window, size), size) * rng.uniform(0.8, 1.5, 3)
        x, y = abs(np.mgrid[-1 : 1 : size * 1j, -1 : 1 : size * 1j] * rng.uniform(1, 1.4, (2, 1, 1)))
        shapes = np.maximum(x, y) <= 1, np.hypot(x, y) <= 1, (1.5 - 1.5 * np.hypot(x, y)).clip(0, 1)
        left, top = rng.integers(0, len(canvas) - size, 2)
        region = canvas[top : top + size, left : left + size]
        region += (patch - region) * shapes[rng.integers(3)][..., None]
