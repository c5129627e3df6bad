"""A face/background classifier as a detector, on sliding windows over an image pyramid or on selective search."""

from itertools import product
from pathlib import Path

import cv2
import numpy as np

from facecli.core import boxes, iou_and_nms, transforms
from facecli.core.iou_and_nms import OverlapMetric
from facecli.core.numeric import sigmoid
from facecli.core.records import Array, Boxes, Faces, Pixels
from facecli.detection.interface import Detector, DetectorConfig
from facecli.io.datasets.windows import WINDOW_SIZE
from facecli.io.images import LazyImage
from facecli.io.model_file import ModelFile
from facecli.runtime.onnx_session import OnnxSession

NETWORK_STRIDE = 8
FACE_ASPECT_RATIO = 0.8  # width / height; a window is a square with the face's height
MARGIN = 8  # padding in pixels, so that windows extend past the image border
SELECTIVE_SEARCH_SIZE = 400
WINDOW_BATCH_SIZE = 256


class WindowDetector(Detector):
    upright_confidence: float | None = None
    min_face = 40
    curve_threshold = 0.1  # an image has thousands of windows

    def __init__(self, model: ModelFile, device: str, path: Path) -> None:
        self.checksum = model.checksum
        self.threshold: float = model.settings["threshold"]
        self.retry_threshold = self.threshold / 2
        self._network = OnnxSession(model.graphs["classify"], device, path)

    def classify(self, windows: Array) -> Array:
        """Return the face probability, shape (N,), of the N×64×64×3 BGR `windows`."""
        batch_logits = [
            self._compute_logits(windows[start : start + WINDOW_BATCH_SIZE]).ravel()
            for start in range(0, len(windows), WINDOW_BATCH_SIZE)
        ]
        return sigmoid(np.concatenate([np.empty(0), *batch_logits]))

    def detect(self, image: LazyImage, config: DetectorConfig) -> Faces:
        pixels, to_source = image.decode_at_scale(WINDOW_SIZE / config.min_face)
        pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
        min_face = config.min_face / transforms.get_scale_factor(to_source)
        if config.proposals == "selective-search":
            windows = _propose_regions(pixels, min_face)
            prob = self.classify(transforms.crop_boxes(pixels, windows, WINDOW_SIZE))
        else:
            windows, prob = self._score_sliding_windows(pixels, min_face, config)
        is_face = prob >= config.threshold
        windows, prob = _merge_windows(windows[is_face], prob[is_face])
        faces = Faces.of(
            boxes.cxcywh_to_xyxy(boxes.get_box_centers(windows), boxes.get_box_sizes(windows) * (FACE_ASPECT_RATIO, 1)),
            prob=prob,
        )
        return transforms.transform_faces(faces, to_source)

    def _score_sliding_windows(self, pixels: Pixels, min_face: float, config: DetectorConfig) -> tuple[Boxes, Array]:
        """Return the windows that reach `config.threshold`, and their probabilities.

        The network has no padding, so one pass over a pyramid level scores exactly the windows at a stride of
        `NETWORK_STRIDE`. A smaller stride needs shifted passes.
        """
        shifts = range(0, NETWORK_STRIDE, config.stride)
        cell_step = max(1, config.stride // NETWORK_STRIDE)
        windows = [np.empty((0, 4))]
        scores = [np.empty(0)]
        for level, to_pixels in transforms.iterate_pyramid(
            pixels, WINDOW_SIZE / min_face, config.scale_step, WINDOW_SIZE - MARGIN
        ):
            padded = cv2.copyMakeBorder(level, MARGIN, MARGIN, MARGIN, MARGIN, cv2.BORDER_CONSTANT)
            for x, y in product(shifts, shifts):
                prob = sigmoid(self._compute_logits(padded[None, y:, x:])[0, ::cell_step, ::cell_step])
                rows, columns = np.nonzero(prob >= config.threshold)
                corners = np.column_stack([columns, rows]) * cell_step * NETWORK_STRIDE + (x, y) - MARGIN - 0.5
                windows.append(transforms.transform_boxes(np.hstack([corners, corners + WINDOW_SIZE]), to_pixels))
                scores.append(prob[rows, columns])
        return np.concatenate(windows), np.concatenate(scores)

    def _compute_logits(self, images: Array) -> Array:
        return self._network(images)[0][..., 0]


def _merge_windows(windows: Boxes, prob: Array) -> tuple[Boxes, Array]:
    """Apply NMS with box voting: each kept window becomes the `prob`-weighted mean of those that overlap it."""
    kept_indices = iou_and_nms.non_max_suppression(windows, prob, 0.5, overlap_metric=OverlapMetric.IOMIN)
    votes = (iou_and_nms.compute_iou(windows[kept_indices], windows) > 0.45) * prob
    return votes @ windows / votes.sum(axis=1, keepdims=True), prob[kept_indices]


def _propose_regions(pixels: Pixels, min_face: float) -> Boxes:
    """Return squares around the selective search regions of at least `min_face` px with an aspect ratio below 2."""
    downscaled, to_pixels = next(
        transforms.iterate_pyramid(pixels, min(1, SELECTIVE_SEARCH_SIZE / max(pixels.shape)), 0.5, 0)
    )
    segmentation = cv2.ximgproc.segmentation.createSelectiveSearchSegmentation()
    segmentation.setBaseImage(downscaled)
    segmentation.switchToSelectiveSearchFast()
    corners, extents = np.hsplit(np.unique(np.reshape(segmentation.process(), (-1, 4)), axis=0), 2)  # order is random
    regions = transforms.transform_boxes(np.hstack([corners, corners + extents]) - 0.5, to_pixels)
    sizes = boxes.get_box_sizes(regions)
    return boxes.to_square_boxes(regions[(sizes.max(axis=1) >= min_face) & (sizes.max(axis=1) < 2 * sizes.min(axis=1))])
