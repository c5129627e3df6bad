"""Drawing masks: feathered ellipses that follow the head's roll, filled by blur, mosaic or black."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Self

import cv2
import numpy as np

from facecli.anonymization.video_writer import Plane
from facecli.core import boxes, iou_and_nms, transforms
from facecli.core.iou_and_nms import OverlapMetric
from facecli.core.records import Array, Boxes, Faces

# Radii, in units of the face's ellipse. That of an upright face is inscribed in its box.
OPAQUE_RADIUS = 1.36  # covers 99.5% of the box
FEATHER_RADIUS = 1.62
LOW_CONFIDENCE_SCALE = 1.2  # of both radii, because such a detection's box is less accurate
FACE_ASPECT_RATIO = 1.25  # height / width; a box does not determine it at a roll of 45°
BLUR_GRID_SIZE = 24  # the blur is computed at this resolution
BLUR_SIGMA = 2.6  # in cells of that grid
MOSAIC_GRID_SIZE = 3  # only the mean colors of this many cells per axis remain, at any face size
PROTECTION_FEATHER = 0.15  # of a visible face's size: the distance over which a low-confidence mask fades in beside it
NESTED_OVERLAP = 0.7  # of the smaller box; a low-confidence box that is nested with a visible face is a duplicate of it


class MaskAction(IntEnum):
    """The operation for one box. The values are part of the cache key of a video's copy."""

    MASK_LOW_CONFIDENCE = 0  # never covers an `UNMASKED` box
    UNMASKED = 1
    MASK_HIGH_CONFIDENCE = 2
    SKIPPED = 3  # neither masked nor protected


@dataclass(frozen=True)
class Masks:
    """N face ellipses, each centered on its box."""

    box: Boxes
    axes: Array  # (N, 2, 2): the linear map from the unit circle to the ellipse
    actions: Array  # (N,) `MaskAction` values

    @classmethod
    def from_faces(cls, faces: Faces, actions: Array) -> Self:
        """Fit an ellipse with the area of the box's inscribed ellipse to each face, rotated by the face's roll."""
        rolls = _estimate_rolls(faces)
        widths, heights = boxes.get_box_sizes(faces.box).clip(1).T.astype(float)
        aspect_ratios = (heights / widths) ** np.cos(2 * rolls) * FACE_ASPECT_RATIO ** (np.sin(2 * rolls) ** 2)
        radii = np.sqrt(widths * heights * np.array([1 / aspect_ratios, aspect_ratios])).T / 2
        rotations = np.array([[np.cos(rolls), -np.sin(rolls)], [np.sin(rolls), np.cos(rolls)]]).transpose(2, 0, 1)
        return cls(faces.box, rotations * radii[:, None], actions)

    @classmethod
    def from_boxes(cls, covered_boxes: Boxes) -> Self:
        """Return high-confidence masks whose opaque parts contain `covered_boxes`, with their border pixels."""
        radii = (boxes.get_box_sizes(covered_boxes) / 2 + 1) * math.sqrt(2) / OPAQUE_RADIUS
        return cls(covered_boxes, radii[:, None] * np.eye(2), np.full(len(radii), MaskAction.MASK_HIGH_CONFIDENCE))

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([getattr(part, name) for part in parts]) for name in cls.__match_args__))

    def __getitem__(self, indices: Any) -> Self:
        return type(self)(self.box[indices], self.axes[indices], self.actions[indices])


def draw_masks(plane: Plane, masks: Masks, style: str) -> None:
    """Draw `masks` on `plane`, in place. `style` is blur, mosaic or solid."""
    pixels, transform, black_level = plane
    centers = transforms.transform_points(boxes.get_box_centers(masks.box), transform)
    scales = np.where(masks.actions == MaskAction.MASK_LOW_CONFIDENCE, LOW_CONFIDENCE_SCALE, 1)
    axes = transform[:2, :2] @ masks.axes * scales[:, None, None]
    visible_boxes = masks.box[masks.actions == MaskAction.UNMASKED]
    overlaps = iou_and_nms.compute_iou(masks.box, visible_boxes, overlap_metric=OverlapMetric.IOMIN)
    is_low_confidence = (masks.actions == MaskAction.MASK_LOW_CONFIDENCE) & ~(overlaps > NESTED_OVERLAP).any(axis=1)
    protected_boxes = transforms.transform_boxes(visible_boxes, transform)
    regions = []
    for index in np.flatnonzero(is_low_confidence | (masks.actions == MaskAction.MASK_HIGH_CONFIDENCE)).tolist():
        protected = protected_boxes if is_low_confidence[index] else protected_boxes[:0]
        if region := _MaskRegion.locate(pixels, centers[index], axes[index], protected):
            regions.append(region)
    if style == "blur":  # erase every face first, so that no blur takes colors from an adjacent face
        for region in regions:
            region.erase_face()
    for region in regions:
        region.blend(_make_fill(region.patch, style, black_level))


@dataclass(frozen=True)
class _MaskRegion:
    patch: Array  # a view of the plane
    opacity: Array  # float32, from 0 to 1

    @classmethod
    def locate(cls, pixels: Array, center: Array, axes: Array, protected_boxes: Boxes) -> Self | None:
        """Return the region of one mask in `pixels`, without `protected_boxes`. Return None if it is outside."""
        extent = FEATHER_RADIUS * np.hypot(*axes.T)
        left, top = np.floor(center - extent).clip(0).astype(int).tolist()
        right, bottom = np.ceil(center + extent + 1).clip(0, pixels.shape[1::-1]).astype(int).tolist()
        if left >= right or top >= bottom:
            return None
        x = np.arange(left, right, dtype=np.float32)
        y = np.arange(top, bottom, dtype=np.float32)[:, None]
        center_x, center_y = center.tolist()
        radii = cv2.magnitude(
            *(
                x_weight * (x - center_x) + y_weight * (y - center_y)
                for x_weight, y_weight in np.linalg.inv(axes).tolist()
            )
        )
        opacity = _smoothstep((FEATHER_RADIUS - radii) / (FEATHER_RADIUS - OPAQUE_RADIUS))
        for min_x, min_y, max_x, max_y in protected_boxes.tolist():
            feather = PROTECTION_FEATHER * max(max_x - min_x, max_y - min_y, 1)
            if max(min_x - right, left - max_x, min_y - bottom, top - max_y) < feather + 1:
                distances = np.hypot(np.maximum(min_x - x, x - max_x).clip(0), np.maximum(min_y - y, y - max_y).clip(0))
                opacity *= _smoothstep((distances - 1) / feather)
        return cls(pixels[top:bottom, left:right], opacity)

    def erase_face(self) -> None:
        """Fill the opaque part with its mean color, which is all that remains of the face."""
        is_opaque = self.opacity == 1
        mean_color = cv2.mean(self.patch, is_opaque.view(np.uint8))
        self.patch[is_opaque] = np.rint(mean_color[: self.patch[0, 0].size])

    def blend(self, fill: Array) -> None:
        """Composite `fill`, a float32 array of the shape of `patch`, over the patch."""
        self.patch[:] = np.rint(cv2.blendLinear(fill, self.patch.astype(np.float32), self.opacity, 1 - self.opacity))


def _make_fill(patch: Array, style: str, black_level: int) -> Array:
    """Return the float32 pixels that a mask of `style` shows in place of `patch`."""
    if style == "solid":
        return np.full(patch.shape, black_level, np.float32)
    size = patch.shape[1], patch.shape[0]
    if style == "mosaic":
        grid_size = [max(1, min(MOSAIC_GRID_SIZE, length // 4)) for length in size]
        cells = cv2.resize(patch, grid_size, interpolation=cv2.INTER_AREA).astype(np.float32)
        return np.asarray(cv2.resize(cells, size, interpolation=cv2.INTER_NEAREST))
    cells = cv2.resize(patch, (BLUR_GRID_SIZE, BLUR_GRID_SIZE), interpolation=cv2.INTER_AREA).astype(np.float32)
    return np.asarray(cv2.resize(cv2.GaussianBlur(cells, (0, 0), BLUR_SIGMA), size))


def _smoothstep(values: Array) -> Array:
    clipped = values.clip(0, 1)
    return np.asarray(clipped * clipped * (3 - 2 * clipped))


def _estimate_rolls(faces: Faces) -> Array:
    """Return each face's clockwise roll in radians, (N,), or 0 without five landmarks.

    It is the direction from the eyes to the mouth, which a profile shows too.
    """
    if faces.points.shape[1] != 5:
        return np.zeros(len(faces))
    x, y = np.nan_to_num(faces.points[:, 3:].mean(axis=1) - faces.points[:, :2].mean(axis=1)).T.astype(float)
    return np.asarray(np.arctan2(-x, y))
