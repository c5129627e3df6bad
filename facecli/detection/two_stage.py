"""The two-stage detector: a proposal network at three strides, and a refinement network that scores each proposal."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

import numpy as np

from facecli.core import boxes, iou_and_nms, transforms
from facecli.core.iou_and_nms import OverlapMetric
from facecli.core.numeric import sigmoid
from facecli.core.records import Array, Boxes, Faces, Pixels, Transform
from facecli.detection.interface import Detector, DetectorConfig
from facecli.io.images import LazyImage
from facecli.io.model_file import ModelFile
from facecli.runtime.onnx_session import OnnxSession

STRIDES = (8, 16, 32)
# In pixels of the network's input. The image pyramid scales other faces into this range.
MIN_FACE_SIZE = 12
MAX_FACE_SIZE = 224
PYRAMID_STEP = 0.25
MIN_LEVEL_SIZE = 50  # in pixels; any face in a smaller level is within range in the previous level
CROP_SIZE = 48  # of the second stage's input, in pixels
CROP_SCALE = 1.5  # side of the crop / longer side of the proposal
SECOND_PASS_CROP_SCALE = 1.3  # the second pass starts from the refined box, so its crop can be tighter
PROPOSAL_THRESHOLD_FRACTION = 0.1  # of the detection threshold
PROPOSAL_THRESHOLD_RANGE = (0.01, 0.05)  # the proposal threshold is clipped to this range
# A proposal is refined twice, and the predictions are averaged, if its odds are at least this fraction of the detection
# threshold's and its logit is under ACCEPT_LOGIT.
SECOND_PASS_ODDS_FRACTION = 0.15
MIN_SECOND_PASS_THRESHOLD = 0.15  # lower thresholds count as this one; the many weaker proposals gain little
ACCEPT_LOGIT = 2.0
LARGE_FACE_SIZE = 96  # in source pixels; one pass can be several pixels off on such a face, so it gets two
DEFAULT_UPRIGHT_CONFIDENCE = 0.995  # for a model file without a fitted value
MAX_PROPOSALS = 3000


@dataclass(frozen=True)
class _PyramidLevel:
    """One level of an image's pyramid."""

    image_index: int  # in the batch
    pixels: Pixels
    to_source: Transform
    min_face_size: float  # in this level's pixels; the previous level covers smaller faces
    decoded: Pixels  # the image at its decoded resolution
    from_decoded: Transform

    def crop_region(self, region: list[float]) -> Pixels:
        """Crop the box `region` to `CROP_SIZE`. A smaller region is read from `decoded`, which has more detail."""
        to_crop = transforms.make_crop_transform(region, CROP_SIZE)
        if to_crop[0, 0] > 1:
            return transforms.warp_image(self.decoded, to_crop @ self.from_decoded, CROP_SIZE)
        return transforms.warp_image(self.pixels, to_crop, CROP_SIZE)


class TwoStageDetector(Detector):
    min_face = 16

    def __init__(self, model: ModelFile, device: str, path: Path) -> None:
        self.checksum = model.checksum
        self.threshold: float = model.settings["threshold"]
        self._has_landmarks: bool = model.settings["points"]
        self.upright_confidence = None
        if self._has_landmarks:  # the embedder aligns a rotated face by the detector's own landmarks
            self.upright_confidence = model.settings.get("upright_confidence", DEFAULT_UPRIGHT_CONFIDENCE)
        self.retry_threshold = self.threshold / 2
        self._proposal_network, self._refinement_network = (
            OnnxSession(model.graphs[name], device, path) for name in ("propose", "judge")
        )

    def detect(self, image: LazyImage, config: DetectorConfig) -> Faces:
        return self.detect_batch([image], [config])[0]

    def detect_batch(self, images: Sequence[LazyImage], configs: Sequence[DetectorConfig]) -> list[Faces]:
        """Run each step on all `images` before the next, which keeps its code and weights in the CPU cache."""
        if not images:
            return []
        levels = list(_iterate_pyramid_levels(images, configs))
        outputs = [
            self._proposal_network(transforms.pad_to_multiple(level.pixels, STRIDES[-1])[None]) for level in levels
        ]
        features = [output.pop() for output in outputs]
        level_proposals = [
            _decode_proposals(head_outputs, level.min_face_size, configs[level.image_index].threshold)
            for head_outputs, level in zip(outputs, levels, strict=True)
        ]
        proposals = np.concatenate(level_proposals)
        level_indices = np.repeat(np.arange(len(levels)), list(map(len, level_proposals)))
        logits, keypoints = self._refine_proposals(proposals, level_indices, levels, features, CROP_SCALE)

        to_source = np.array([level.to_source for level in levels])
        scales = np.array(list(map(transforms.get_scale_factor, to_source)))
        is_large = boxes.get_box_sizes(proposals).max(axis=1) * scales[level_indices] >= LARGE_FACE_SIZE
        image_indices = np.array([level.image_index for level in levels])[level_indices]
        thresholds = np.array([config.threshold for config in configs], np.float32)[image_indices]
        is_plausible = sigmoid(logits - math.log(SECOND_PASS_ODDS_FRACTION)) > thresholds.clip(
            MIN_SECOND_PASS_THRESHOLD
        )
        repeated = np.flatnonzero(is_plausible & (is_large | (logits < ACCEPT_LOGIT)))
        second_logits, second_keypoints = self._refine_proposals(
            keypoints[repeated, :2].reshape(-1, 4), level_indices[repeated], levels, features, SECOND_PASS_CROP_SCALE
        )
        logits[repeated] = (logits[repeated] + second_logits) / 2
        keypoints[repeated] = (keypoints[repeated] + second_keypoints) / 2

        prob = sigmoid(logits)
        keypoints = transforms.transform_points(keypoints, to_source[level_indices])
        masks = (
            (image_indices == index) & (prob >= min(config.threshold, config.candidate_threshold))
            for index, config in enumerate(configs)
        )
        return [self._suppress_overlaps(keypoints[mask], prob[mask]) for mask in masks]

    def _refine_proposals(
        self,
        proposals: Boxes,
        level_indices: Array,
        levels: list[_PyramidLevel],
        features: list[Array],
        crop_scale: float,
    ) -> tuple[Array, Array]:
        """Return logits, shape (N,), and keypoints, shape (N, 7, 2): two box corners, then five landmarks.

        `level_indices`, shape (N,) and sorted, gives each proposal's index in `levels` and in their `features`.
        """
        centers = boxes.get_box_centers(proposals)
        sizes = boxes.get_box_sizes(proposals).max(axis=1, keepdims=True) * crop_scale
        regions = boxes.cxcywh_to_xyxy(centers, sizes)
        crops = np.array(
            [levels[index].crop_region(region) for index, region in zip(level_indices, regions.tolist(), strict=True)]
        )
        predictions = np.empty((len(proposals), 15), np.float32)
        bounds = np.searchsorted(level_indices, range(len(levels) + 1)).tolist()
        for level_features, (start, stop) in zip(features, pairwise(bounds), strict=True):
            if start < stop:
                (predictions[start:stop],) = self._refinement_network(
                    crops[start:stop], level_features, regions[None, start:stop]
                )
        return predictions[:, 0], centers[:, None] + predictions[:, 1:].reshape(-1, 7, 2) * sizes[:, None]

    def _suppress_overlaps(self, keypoints: Array, prob: Array) -> Faces:
        """Return the faces that NMS keeps among one image's `keypoints`, shape (N, 7, 2)."""
        face_boxes = keypoints[:, :2].reshape(-1, 4)
        kept_indices = iou_and_nms.non_max_suppression(face_boxes, prob, 0.55, overlap_metric=OverlapMetric.IOMIN)
        landmarks = {"points": keypoints[kept_indices, 2:]} if self._has_landmarks else {}
        return Faces.of(face_boxes[kept_indices], prob=prob[kept_indices], **landmarks)


def _iterate_pyramid_levels(images: Sequence[LazyImage], configs: Sequence[DetectorConfig]) -> Iterator[_PyramidLevel]:
    """Yield the levels of each of `images`. In its first level, `config.min_face` is scaled to `MIN_FACE_SIZE`."""
    for image_index, (image, config) in enumerate(zip(images, configs, strict=True)):
        scale = MIN_FACE_SIZE / config.min_face
        scaled, scaled_to_source = image.resize_by_scale(scale)
        decoded, _ = image.decode_at_scale(scale)
        min_level_size = min(MIN_LEVEL_SIZE, *scaled.shape[:2])
        for pixels, to_scaled in transforms.iterate_pyramid(scaled, 1, PYRAMID_STEP, min_level_size):
            min_face_size = 0 if pixels.shape == scaled.shape else MAX_FACE_SIZE * PYRAMID_STEP * 0.7
            from_decoded = transforms.make_scaling(pixels.shape[1] / decoded.shape[1], len(pixels) / len(decoded))
            yield _PyramidLevel(image_index, pixels, scaled_to_source @ to_scaled, min_face_size, decoded, from_decoded)


def _decode_proposals(head_outputs: list[Array], min_size: float, threshold: float) -> Boxes:
    """Return the proposals of at least `min_size` px after NMS. `threshold` is the final detection threshold.

    Each cell of `head_outputs` holds a logit, the offset to the face's center, and the face's log width and height, in
    units of the stride.
    """
    cells = np.concatenate([head_output.reshape(-1, 5) for head_output in head_outputs])
    min_prob = min(
        max(PROPOSAL_THRESHOLD_FRACTION * threshold, PROPOSAL_THRESHOLD_RANGE[0]), PROPOSAL_THRESHOLD_RANGE[1]
    )
    top_indices = np.flatnonzero(cells[:, 0] > math.log(min_prob / (1 - min_prob)))
    top_indices = top_indices[np.argsort(-cells[top_indices, 0], kind="stable")[: 4 * MAX_PROPOSALS]]
    top_cells = cells[top_indices]
    anchors = make_anchor_grid(*head_outputs[-1].shape[1:3])[top_indices]
    extents = np.exp(np.minimum(top_cells[:, 3:], 4)) * anchors[:, 2:]
    is_large = np.maximum(*extents.T) >= min_size
    if not is_large.any():
        return np.empty((0, 4), np.float32)
    proposals = boxes.cxcywh_to_xyxy(anchors[:, :2] + top_cells[:, 1:3] * anchors[:, 2:], extents)[is_large]
    return proposals[iou_and_nms.non_max_suppression(proposals, top_cells[is_large, 0], 0.4)[:MAX_PROPOSALS]]


@lru_cache(maxsize=32)
def make_anchor_grid(row_count: int, column_count: int) -> Array:
    """Return (x, y, stride), shape (N, 3), of the cells of all strides, given the shape of the coarsest feature map."""
    grids = []
    for stride in STRIDES:
        y, x = np.mgrid[: row_count * STRIDES[-1] : stride, : column_count * STRIDES[-1] : stride] + (stride - 1) / 2
        grids.append(np.column_stack([x.ravel(), y.ravel(), np.full(x.size, stride)]))
    return np.concatenate(grids, dtype=np.float32)
