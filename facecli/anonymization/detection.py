"""The detection stage of anonymization: small faces at any image size, and low-confidence faces at a bounded cost."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, product
from typing import Self

import numpy as np

from facecli.core import boxes, iou_and_nms, transforms
from facecli.core.records import Array, Faces
from facecli.detection.interface import Detector, DetectorConfig
from facecli.detection.rotation import detect_reoriented, get_confident_prob
from facecli.detection.stage import DetectionStage
from facecli.detection.tta import MIRROR, NMS_IOU_THRESHOLD, TtaDetectionStage
from facecli.embedding.stage import EmbeddingStage
from facecli.io.images import LazyImage
from facecli.landmarks.predictor import MissingLandmarkStage
from facecli.runtime.stages import run_stages

# The minimum probability of a masked face, as a fraction of the detector's default threshold. It is higher in videos,
# where every frame is another chance for both a true and a false detection.
IMAGE_THRESHOLD_FRACTION = 1 / 25
VIDEO_THRESHOLD_FRACTION = 3 / 7
# The minimum face size of the finest pass, as a fraction of the detector's. At its own minimum, the detector misses
# small faces that can still be identified.
FINE_MIN_FACE_FRACTION = 0.75
COARSE_MIN_FACE_FRACTION = 1.5  # of a photo's unmirrored pass, which gives the larger faces a second chance
# A false mask costs its area. Above this fraction of the image, the required odds of a face grow with a power of the
# box's area. The power is lower in videos, where a face that turns away is detected weakly for many frames.
SMALL_BOX_FRACTION = 0.004
IMAGE_AREA_EXPONENT = 3
VIDEO_AREA_EXPONENT = 1
# In a photo, a box above this fraction must be a confident detection, or hold an identifiable face.
LARGE_BOX_FRACTION = 0.05
# These find the identifiable faces among the boxes below those odds.
VERIFICATION_STAGES = MissingLandmarkStage(), EmbeddingStage("faceid-small")
MIN_VERIFIED_FRACTION = 1 / 5  # of the detector's default threshold; less probable boxes are not embedded
MIN_VERIFIED_QUALITY = 0.5  # below the detector's default threshold; the faces of animals often reach 0.2
MIN_LARGE_FACE_QUALITY = 0.1  # from that threshold; a person in a face mask may have little more
SURROUNDING_SIZE_RATIOS = (1.4, 3.0)  # of a false box around a face, to that face
TILE_SIZE = 2048  # the maximum side of a tile without its margins, in pixels; it bounds the detector's memory
TILE_MARGIN = 128  # in pixels; a face of up to twice this size lies whole in the tile that contains its center
UNTILED_MIN_FACE = 64  # in pixels; the pass over the whole of a tiled image finds faces from this size


@dataclass(frozen=True)
class MaskDetectionStage(TtaDetectionStage):
    area_exponent: float = IMAGE_AREA_EXPONENT
    large_box_fraction: float = LARGE_BOX_FRACTION
    min_face_fraction: float = 1.0  # of the detector's minimum face size; it applies if `min_face` is None
    fine_mirror: bool = False  # whether to search the mirror image too, at `FINE_MIN_FACE_FRACTION`

    @classmethod
    def from_options(cls, stage: DetectionStage, device: str, *, is_video: bool) -> Self:
        """Return the stage with the detector of `stage`, and with its `threshold` and `min_face` where they are set."""
        threshold = stage.get_effective_threshold(device)
        if stage.threshold is None:
            threshold *= VIDEO_THRESHOLD_FRACTION if is_video else IMAGE_THRESHOLD_FRACTION
        mask_stage = cls(stage.detector, threshold, stage.min_face, mirror=False)
        if not is_video:
            return replace(mask_stage, min_face_fraction=COARSE_MIN_FACE_FRACTION, fine_mirror=True)
        return replace(
            mask_stage,
            area_exponent=VIDEO_AREA_EXPONENT,
            large_box_fraction=math.inf,
            min_face_fraction=FINE_MIN_FACE_FRACTION,
        )

    def make_config(self, detector: Detector, image: LazyImage) -> DetectorConfig:
        min_face = self.min_face or self.min_face_fraction * detector.min_face
        return replace(super().make_config(detector, image), min_face=min_face)

    def _run_detector(
        self, detector: Detector, images: Sequence[LazyImage], configs: Sequence[DetectorConfig]
    ) -> list[Faces]:
        return [
            self._drop_implausible_boxes(self._detect_tiled(detector, image, config), image, detector)
            for image, config in zip(images, configs, strict=True)
        ]

    def _detect_tiled(self, detector: Detector, image: LazyImage, config: DetectorConfig) -> Faces:
        if max(image.size) <= TILE_SIZE or config.min_face >= UNTILED_MIN_FACE:
            return self._detect_orientations(detector, image, config)
        pixels, _ = image.decode_at_scale()
        parts = [self._detect_orientations(detector, LazyImage(pixels), replace(config, min_face=UNTILED_MIN_FACE))]
        for start, stop in _iterate_tiles(image.size):
            left, top = (start - TILE_MARGIN).clip(0)
            right, bottom = stop + TILE_MARGIN
            tile = LazyImage(np.ascontiguousarray(pixels[top:bottom, left:right]))
            faces = self._detect_orientations(detector, tile, config)
            faces = transforms.transform_faces(faces, transforms.make_translation(left, top))
            # Two tiles may locate one face on either side of their border, so each accepts half of its margin.
            centers = boxes.get_box_centers(faces.box)
            is_central = ((centers > start - TILE_MARGIN / 2) & (centers < stop + TILE_MARGIN / 2)).all(axis=1)
            parts.append(faces[is_central & (faces.size <= 2 * TILE_MARGIN)])
        return _merge_detections(parts)

    def _detect_orientations(self, detector: Detector, image: LazyImage, config: DetectorConfig) -> Faces:
        parts = super()._run_detector(detector, [image], [config])
        if self.fine_mirror:
            fine_config = (
                config
                if self.min_face
                else replace(config, min_face=config.min_face * FINE_MIN_FACE_FRACTION / self.min_face_fraction)
            )
            parts.append(detect_reoriented(detector, image, fine_config, MIRROR))
        return _merge_detections(parts)

    def _drop_implausible_boxes(self, faces: Faces, image: LazyImage, detector: Detector) -> Faces:
        """Drop the unidentifiable `faces` that are too improbable for their area."""
        is_confident = faces.prob >= (detector.upright_confidence or 1)
        faces = faces[is_confident | ~_surrounds_face(faces, faces[is_confident])]
        default_threshold = detector.threshold
        threshold = default_threshold if self.threshold is None else self.threshold
        area_fractions = boxes.get_box_sizes(faces.box).prod(axis=1) / math.prod(image.size)
        weights = threshold * (area_fractions / SMALL_BOX_FRACTION).clip(1) ** self.area_exponent
        required_probs = weights / (weights + 1 - threshold)
        large_box_prob = get_confident_prob(detector)
        max_required_probs = np.where(area_fractions > self.large_box_fraction, large_box_prob, default_threshold)
        is_plausible = faces.prob >= np.minimum(required_probs, max_required_probs)
        is_candidate = ~is_plausible & (faces.prob >= MIN_VERIFIED_FRACTION * default_threshold)
        if is_candidate.any():
            (embedded,) = run_stages(VERIFICATION_STAGES, [image], [faces[is_candidate]], "cpu")
            min_qualities = np.where(embedded.prob >= default_threshold, MIN_LARGE_FACE_QUALITY, MIN_VERIFIED_QUALITY)
            is_plausible[is_candidate] = ~(embedded.quality < min_qualities)
        return faces[is_plausible]


def _surrounds_face(faces: Faces, confident_faces: Faces) -> Array:
    """Return a mask of the `faces` whose box is centered on one of the smaller `confident_faces`."""
    distances = np.linalg.norm(
        boxes.get_box_centers(faces.box)[:, None] - boxes.get_box_centers(confident_faces.box), axis=2
    )
    size_ratios = faces.size[:, None] / confident_faces.size
    is_similar = (size_ratios > SURROUNDING_SIZE_RATIOS[0]) & (size_ratios < SURROUNDING_SIZE_RATIOS[1])
    return np.asarray((is_similar & (distances < confident_faces.size / 2)).any(axis=1))


def _merge_detections(parts: Sequence[Faces]) -> Faces:
    faces = Faces.concat(parts)
    return faces[iou_and_nms.non_max_suppression(faces.box, faces.prob, NMS_IOU_THRESHOLD)]


def _iterate_tiles(size: transforms.Size) -> Iterator[tuple[Array, Array]]:
    """Yield the top-left and bottom-right corners, each (x, y), of equal tiles that partition an image of `size`."""
    borders = (np.linspace(0, length, math.ceil(length / TILE_SIZE) + 1).astype(int) for length in size)
    for (left, right), (top, bottom) in product(*map(pairwise, borders)):
        yield np.array([left, top]), np.array([right, bottom])
