"""Match boxes that mark the same face, without comparing every pair."""

from collections.abc import Sequence

import numpy as np

from facecli.core import boxes, iou_and_nms
from facecli.core.labels import SAME_FACE_MIN_IOU
from facecli.core.records import Boxes

type Box = tuple[float, ...]

# A matching box is at most 1 / SAME_FACE_MIN_IOU times as wide, which bounds the distance between the centers.
MAX_CENTER_DISTANCE_IN_WIDTHS = (1 + 1 / SAME_FACE_MIN_IOU) / 2


def find_overlaps(query_boxes: Sequence[Box] | Boxes, target_boxes: Sequence[Box] | Boxes) -> list[dict[int, float]]:
    """For each query box, return the IoU by index of every target box that marks the same face, highest first."""
    targets = np.reshape(target_boxes, (-1, 4))
    centers = boxes.get_box_centers(targets)[:, 0]
    order = np.argsort(centers, kind="stable")
    sorted_centers = centers[order]
    overlaps = []
    for query in np.reshape(query_boxes, (-1, 4)):
        center = (query[0] + query[2]) / 2
        radius = (query[2] - query[0]) * MAX_CENTER_DISTANCE_IN_WIDTHS
        start, stop = sorted_centers.searchsorted([center - radius, center + radius])
        ious = iou_and_nms.compute_iou(query[None], targets[order[start:stop]])[0]
        is_match = ious >= SAME_FACE_MIN_IOU
        matches = zip(order[start:stop][is_match].tolist(), ious[is_match].tolist(), strict=True)
        overlaps.append(dict(sorted(matches, key=lambda match: -match[1])))
    return overlaps


def match_one_to_one(query_boxes: Sequence[Box] | Boxes, target_boxes: Sequence[Box] | Boxes) -> dict[int, int]:
    """Return the target index by query index, assigned greedily in order of decreasing IoU."""
    overlaps = find_overlaps(query_boxes, target_boxes)
    pairs = sorted((-iou, query, target) for query, ious in enumerate(overlaps) for target, iou in ious.items())
    assignment: dict[int, int] = {}
    assigned_targets = set()
    for _, query, target in pairs:
        if query not in assignment and target not in assigned_targets:
            assignment[query] = target
            assigned_targets.add(target)
    return assignment


def group_boxes(face_boxes: Sequence[Box]) -> list[int]:
    """For each box, return the index of the first box of its face."""
    first_indices: list[int] = []
    for index, ious in enumerate(find_overlaps(face_boxes, face_boxes)):
        first_indices.append(next((other for other in ious if other < index and first_indices[other] == other), index))
    return first_indices
