"""Comparison of faces by their pixels, which tells a copy of a photo from another photo of the same person."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace

import cv2
import numpy as np

from facecli.core import boxes, transforms
from facecli.core.embeddings import Embeddings
from facecli.core.records import Array, MediaItem, Transform
from facecli.embedding.alignment import ARCFACE
from facecli.io.images import LazyImage
from facecli.runtime.batch_runner import BatchRunner

PATCH_SIZE = 48  # pixels; the patch covers the whole head
PATCH_TEMPLATE = (ARCFACE - ARCFACE.mean(axis=0)) * 0.4 + (PATCH_SIZE - 1) / 2
PATCH_BOX_SCALE = 1.3  # for a face without landmarks
# The standard deviations of a difference of Gaussians, in patch pixels. It removes compression noise and shading.
BAND_SIGMAS = 1.5, 4.0
MAX_SHIFT = 5  # patch pixels; the landmarks of a face and of its copy differ by up to this much
# The three correlations were chosen on CelebA and ORL.
MIN_UNREGISTERED_CORRELATION = 0.7  # a pair below it is rejected without the slow affine registration
MIN_NESTED_CORRELATION = 0.987  # if one image's frame lies within the other's, as after cropping or resizing
MIN_OVERLAPPING_CORRELATION = 0.997  # otherwise: two crops of one photo, or two photos between which the head moved
FRAME_TOLERANCE = 0.01  # of the frame's width and height
REGISTRATION_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 12, 1e-3)


@dataclass(frozen=True)
class FacePatch:
    """An aligned grayscale crop. `pixels` and `is_inside` are `PATCH_SIZE`×`PATCH_SIZE`."""

    pixels: Array
    is_inside: Array  # False for the padding outside the image
    from_frame: Transform  # maps the image, as the unit square, to the patch

    def mirror(self) -> FacePatch:
        flip = transforms.make_translation(PATCH_SIZE - 1, 0) @ np.diag([-1, 1, 1])
        return FacePatch(self.pixels[:, ::-1], self.is_inside[:, ::-1], flip @ self.from_frame)

    def filter_band(self) -> Array:
        """Return the band-pass filtered pixels. The padding has no weight, and is 0 in the result."""
        weights = self.is_inside.astype(np.float32)
        fine, coarse = (
            cv2.GaussianBlur(self.pixels * weights, (0, 0), sigma) / cv2.GaussianBlur(weights, (0, 0), sigma).clip(1e-3)
            for sigma in BAND_SIGMAS
        )
        return np.asarray((fine - coarse) * weights, np.float32)


def load_patches(embeddings: Embeddings, indices: Array, runner: BatchRunner) -> dict[int, FacePatch]:
    """Return the patch of each face at `indices` that has a box, and whose file is present and unchanged."""
    indices = indices[embeddings.faces.has_box[indices]]
    selected = embeddings[indices]
    selected = replace(
        selected,
        faces=selected.faces.replace_columns(number=indices, embedding=np.empty((len(indices), 0))),
        faceless_items=[],
    )
    items = [item for item in selected.iterate_media_items() if os.path.exists(item.path)]
    return {index: patch for _, patches in runner.map(_crop_patches, items) for index, patch in patches}


def is_same_image(first: FacePatch, second: FacePatch) -> bool:
    """Return whether one patch is the other after changes of geometry, tone and compression, or its mirror image."""
    first_band = first.filter_band()
    second_band = second.filter_band()
    correlation, shift = _find_shift(first_band, second_band)
    mirrored_band = np.ascontiguousarray(second_band[:, ::-1])
    mirrored_correlation, mirrored_shift = _find_shift(first_band, mirrored_band)
    return (correlation >= MIN_UNREGISTERED_CORRELATION and _verify_registered(first, second, shift)) or (
        mirrored_correlation >= max(correlation, MIN_UNREGISTERED_CORRELATION)
        and _verify_registered(first, second.mirror(), mirrored_shift)
    )


def _find_shift(first_band: Array, second_band: Array) -> tuple[float, Transform]:
    """Return the highest correlation over whole-pixel shifts, and that shift from `first_band` to `second_band`."""
    center = first_band[MAX_SHIFT:-MAX_SHIFT, MAX_SHIFT:-MAX_SHIFT]
    _, correlation, _, (x, y) = cv2.minMaxLoc(cv2.matchTemplate(second_band, center, cv2.TM_CCORR_NORMED))
    return correlation, transforms.make_translation(x - MAX_SHIFT, y - MAX_SHIFT)


def _verify_registered(first: FacePatch, second: FacePatch, shift: Transform) -> bool:
    """Register `second` to `first`, starting from `shift`, and return whether they are one image."""
    mask = second.is_inside.astype(np.uint8)
    try:
        _, transform = cv2.findTransformECC(
            first.filter_band(),
            second.filter_band(),
            shift[:2].astype(np.float32),
            cv2.MOTION_AFFINE,
            REGISTRATION_CRITERIA,
            mask,
            1,
        )
    except cv2.error:  # it did not converge
        return False
    second_pixels, second_coverage = (
        cv2.warpAffine(array.astype(np.float32), transform, array.shape, flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
        for array in (second.pixels, mask)
    )
    is_inside = first.is_inside & (second_coverage > 0.99)
    if not is_inside.any():
        return False
    # Match the darker patch's histogram to the brighter one's, whose highlights may be clipped.
    darker, brighter = sorted((first.pixels, second_pixels), key=lambda pixels: pixels[is_inside].mean())
    darker = np.interp(darker, np.sort(darker[is_inside]), np.sort(brighter[is_inside])).astype(np.float32)
    bands = [replace(first, pixels=pixels, is_inside=is_inside).filter_band() for pixels in (darker, brighter)]
    to_second_frame = np.linalg.inv(second.from_frame) @ np.vstack([transform, [0, 0, 1]]) @ first.from_frame
    is_nested = _is_within_frame(to_second_frame) or _is_within_frame(np.linalg.inv(to_second_frame))
    min_correlation = MIN_NESTED_CORRELATION if is_nested else MIN_OVERLAPPING_CORRELATION
    return bool(cv2.matchTemplate(bands[0], bands[1], cv2.TM_CCORR_NORMED).item() >= min_correlation)


def _is_within_frame(transform: Transform) -> bool:
    """Return whether `transform` maps the unit square into itself."""
    corners = transforms.transform_points(np.array([[0, 0], [0, 1], [1, 0], [1, 1]]), transform)
    return bool((abs(corners - 0.5) <= 0.5 + FRAME_TOLERANCE).all())


def _crop_patches(image: LazyImage, item: MediaItem) -> Iterable[tuple[int, FacePatch]]:
    """Return the number and the patch of each face of `item`."""
    faces = item.detections
    grid = np.indices((PATCH_SIZE, PATCH_SIZE))[::-1].reshape(2, -1).T
    patches = []
    for number, box, landmarks in zip(faces.number.tolist(), faces.box, faces.points, strict=True):
        transform = transforms.fit_similarity(landmarks, PATCH_TEMPLATE)
        if transform is None:
            transform = transforms.make_crop_transform(boxes.to_square_boxes(box, PATCH_BOX_SCALE), PATCH_SIZE)
        pixels = cv2.cvtColor(image.crop(transform, PATCH_SIZE), cv2.COLOR_RGB2GRAY)
        positions = transforms.transform_points(grid, np.linalg.inv(transform))
        is_inside = ((positions >= 1) & (positions <= np.subtract(image.size, 2))).all(axis=1)
        from_frame = transform @ transforms.make_translation(-0.5, -0.5) @ np.diag([*image.size, 1])
        patches.append((number, FacePatch(pixels, is_inside.reshape(pixels.shape), from_frame)))
    return patches
