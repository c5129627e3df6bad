"""Intersection over union (IoU) and non-maximum suppression (NMS) of N×4 boxes: min_x, min_y, max_x, max_y."""

from enum import Enum, auto

import numpy as np

from facecli.core.boxes import get_box_sizes
from facecli.core.records import Array, Boxes

NMS_BLOCK_SIZE = 64  # rows per IoU matrix: few NumPy calls for few boxes, and bounded memory for many


class OverlapMetric(Enum):
    """The area by which the intersection of two boxes is divided."""

    IOU = auto()  # their union
    IOMIN = auto()  # the smaller box's area, so a box inside another has an overlap of 1


def compute_iou(first: Boxes, second: Boxes, *, overlap_metric: OverlapMetric = OverlapMetric.IOU) -> Array:
    """Return the N×M matrix of overlaps between `first` and `second`, measured by `overlap_metric`.

    Leading batch axes are kept: (..., N, 4) and (..., M, 4) give (..., N, M).
    """
    first = first[..., :, None, :]
    second = second[..., None, :, :]
    sizes = np.minimum(first[..., 2:], second[..., 2:]) - np.maximum(first[..., :2], second[..., :2])
    intersections = _compute_areas(np.maximum(sizes, 0))
    first_areas = _compute_areas(get_box_sizes(first))
    second_areas = _compute_areas(get_box_sizes(second))
    if overlap_metric is OverlapMetric.IOMIN:
        denominators = np.minimum(first_areas, second_areas)
    else:
        denominators = first_areas + second_areas - intersections
    return intersections / np.maximum(denominators, 1e-9)


def _compute_areas(sizes: Array) -> Array:
    return sizes[..., 0] * sizes[..., 1]  # several times as fast as `prod` over an axis of length 2


def non_max_suppression(
    boxes: Boxes, scores: Array, iou_threshold: float, *, overlap_metric: OverlapMetric = OverlapMetric.IOU
) -> Array:
    """Return the indices of the `boxes` that greedy NMS keeps, by descending `scores`.

    A box is suppressed if its overlap with a kept box, measured by `overlap_metric`, exceeds `iou_threshold`.
    """
    candidates = np.argsort(-scores, kind="stable")
    if len(candidates) < 2:
        return candidates
    kept_indices: list[int] = []
    while len(candidates):
        block = candidates[:NMS_BLOCK_SIZE]
        overlaps = compute_iou(boxes[block], boxes[candidates], overlap_metric=overlap_metric) > iou_threshold
        is_suppressed = np.zeros(len(candidates), bool)
        for row, index in enumerate(block.tolist()):
            if not is_suppressed[row]:
                kept_indices.append(index)
                is_suppressed |= overlaps[row]
        candidates = candidates[len(block) :][~is_suppressed[len(block) :]]
    return np.array(kept_indices, np.intp)
