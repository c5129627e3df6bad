"""The detection stage: loads any detector and applies the defaults that all commands share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import cv2
import numpy as np

from facecli.core import boxes, iou_and_nms, transforms
from facecli.core.errors import FacecliError
from facecli.core.iou_and_nms import OverlapMetric
from facecli.core.numeric import round_for_output
from facecli.core.records import Boxes, Faces
from facecli.core.serialization import format_cache_key, stored_as
from facecli.detection.interface import Detector, DetectorConfig
from facecli.detection.mtcnn import Mtcnn
from facecli.detection.rotation import detect_at_any_roll
from facecli.detection.sliding_window import WindowDetector
from facecli.detection.two_stage import MIN_FACE_SIZE, TwoStageDetector
from facecli.detection.yunet import YuNet
from facecli.io.images import WORKING_SIZE, LazyImage
from facecli.io.model_file import read_model
from facecli.runtime import model_registry
from facecli.runtime.stages import Stage

DEFAULT_DETECTOR = "facebox"
FACES_ACROSS = WORKING_SIZE / MIN_FACE_SIZE  # longer side of a large image / default minimum face size
PANORAMA_ASPECT_RATIO = 2.4  # above it, the default minimum face size depends on the shorter side
PANORAMA_FACES_ACROSS = 64  # shorter side of a panorama / default minimum face size
RETRY_SIZE = 160
LOCAL_REGION_SCALE = 3.0  # side of the region that is searched around a box, in box sizes
LOCAL_REGION_SIZE = 192  # in pixels, after resizing
CENTRALITY_SCALE = 0.45  # distance from the center (a corner is 1) at which prominence falls to 1/e


def load_detector(name: str, device: str) -> Detector:
    """Load a detector by its registered `name` or from a model file's path."""
    if name == "mtcnn":
        return Mtcnn(device)
    path = model_registry.resolve_model_path(name, "detector")
    if path.suffix.lower() == ".onnx":
        return YuNet(path, device)
    model = read_model(path, "detector")
    return (WindowDetector if model.settings["architecture"] == "vgg" else TwoStageDetector)(model, device, path)


@dataclass(frozen=True)
class DetectionStage(Stage):
    """The stage that detects faces, unless the input table supplies their boxes."""

    detector: str = field(default=DEFAULT_DETECTOR, metadata=stored_as("detector"))
    threshold: float | None = field(default=None, metadata=stored_as("threshold"))
    min_face: float | None = field(default=None, metadata=stored_as("min_face"))
    expect_face: bool = field(default=False, metadata=stored_as("expect_face"))
    whole_image_fallback: bool = field(default=False, metadata=stored_as("whole_photo"))
    scale_step: float = field(default=0.709, metadata=stored_as("scale_step"))
    stride: int = field(default=8, metadata=stored_as("stride"))
    proposals: str = field(default="sliding-window", metadata=stored_as("proposals"))
    try_rotations: bool = field(default=True, metadata=stored_as("turns"))  # by multiples of 90°

    def __post_init__(self) -> None:
        if not 0 <= (self.threshold or 0) <= 1 or not (self.min_face is None or self.min_face >= 4):
            raise FacecliError("the detector's threshold must be from 0 to 1, and the minimum face size at least 4 px")

    def describe(self, device: str) -> str:
        detector = model_registry.load_cached(load_detector, self.detector, device)
        return f"FindFaces({format_cache_key(replace(self, detector=detector.checksum))})"  # a stored cache key

    def get_effective_threshold(self, device: str) -> float:
        detector = model_registry.load_cached(load_detector, self.detector, device)
        return detector.threshold if self.threshold is None else self.threshold

    def get_unused_settings(self) -> list[str]:
        """Return the names of the fields that have no effect on this detector."""
        detector = model_registry.load_cached(load_detector, self.detector, "cpu")
        if isinstance(detector, WindowDetector):
            return [] if self.proposals == "sliding-window" else ["stride", "scale_step"]
        return ["stride", "proposals", *([] if isinstance(detector, Mtcnn) else ["scale_step"])]

    def __call__(self, images: Sequence[LazyImage], faces: Sequence[Faces | None], device: str) -> list[Faces]:
        given_faces = list(map(self._resolve_given_faces, images, faces, strict=True))
        remaining_images = [image for image, given in zip(images, given_faces, strict=True) if given is None]
        detections = iter(self.detect_batch(remaining_images, device) if remaining_images else ())
        return [next(detections) if given is None else given for given in given_faces]

    def _resolve_given_faces(self, image: LazyImage, faces: Faces | None) -> Faces | None:
        """Return the input table's `faces` with boxes, or None if it gave none or gave rows without a location."""
        if faces is None or (not faces and (self.expect_face or self.whole_image_fallback)):
            return None
        if not faces.has_box.all():
            if not np.isfinite(faces.points).all():
                return None
            faces = faces.replace_columns(box=boxes.estimate_boxes_from_landmarks(faces.points))
        image.require_boxes_inside(faces.box)
        return faces

    def detect_faces(self, image: LazyImage, device: str = "cpu") -> Faces:
        """Detect the faces in `image`, sorted by prominence."""
        return self.detect_batch([image], device)[0]

    def detect_batch(self, images: Sequence[LazyImage], device: str) -> list[Faces]:
        """Return what `detect_faces` returns for each of `images`."""
        detector = model_registry.load_cached(load_detector, self.detector, device)
        configs = [self.make_config(detector, image) for image in images]
        detections = self._run_detector(detector, images, configs)
        return [
            self._postprocess_faces(detector, image, config, faces)
            for image, config, faces in zip(images, configs, detections, strict=True)
        ]

    def _postprocess_faces(self, detector: Detector, image: LazyImage, config: DetectorConfig, faces: Faces) -> Faces:
        """Apply the minimum face size and the fallbacks for an `image` without `faces`, and sort by prominence."""
        if not faces and self.expect_face:
            faces = _retry_with_padding(detector, image, config)
        if self.min_face:
            faces = faces[faces.size >= self.min_face]
        if not faces and self.whole_image_fallback:
            return Faces.of(transforms.get_image_box(image.size), prob=[0], is_whole_image=[True])
        return _sort_by_prominence(faces, image.size)

    def make_config(self, detector: Detector, image: LazyImage) -> DetectorConfig:
        shorter_side, longer_side = sorted(image.size)
        scaled_min_face = (
            shorter_side / PANORAMA_FACES_ACROSS
            if longer_side > PANORAMA_ASPECT_RATIO * shorter_side
            else longer_side / FACES_ACROSS
        )
        return DetectorConfig(
            detector.threshold if self.threshold is None else self.threshold,
            self.min_face or max(detector.min_face, scaled_min_face),
            self.scale_step,
            self.stride,
            self.proposals,
        )

    def _run_detector(
        self, detector: Detector, images: Sequence[LazyImage], configs: Sequence[DetectorConfig]
    ) -> list[Faces]:
        if self.try_rotations:
            return detect_at_any_roll(detector, images, configs)
        return detector.detect_batch(images, configs)

    def detect_faces_near(self, image: LazyImage, query_boxes: Boxes, device: str) -> Faces:
        """Detect faces near `query_boxes` and of similar size, which is much faster than searching the whole image."""
        local_stage = replace(self, min_face=LOCAL_REGION_SIZE / LOCAL_REGION_SCALE / 2, try_rotations=False)
        regions = boxes.to_square_boxes(query_boxes, LOCAL_REGION_SCALE)
        to_crops = [transforms.make_crop_transform(region, LOCAL_REGION_SIZE) for region in regions]
        crops = [LazyImage(image.crop(to_crop, LOCAL_REGION_SIZE)) for to_crop in to_crops]
        detections = []
        for to_crop, faces in zip(to_crops, local_stage.detect_batch(crops, device), strict=True):
            is_inside = ((faces.box > 0) & (faces.box < LOCAL_REGION_SIZE - 1)).all(axis=1)
            detections.append(transforms.transform_faces(faces[is_inside], np.linalg.inv(to_crop)))
        faces = _suppress_duplicates(Faces.concat(detections))
        return _sort_by_prominence(faces[faces.size >= (self.min_face or 0)], image.size)


def _suppress_duplicates(faces: Faces) -> Faces:
    return faces[iou_and_nms.non_max_suppression(faces.box, faces.prob, 0.55, overlap_metric=OverlapMetric.IOMIN)]


def _retry_with_padding(detector: Detector, image: LazyImage, config: DetectorConfig) -> Faces:
    """Return the best large face at `detector.retry_threshold`. The padding recovers a face cut by the border."""
    pixels, to_source = image.resize_by_scale(RETRY_SIZE / max(image.size))
    margin = RETRY_SIZE // 3
    padded = cv2.copyMakeBorder(pixels, margin, margin, margin, margin, cv2.BORDER_CONSTANT)
    retry_config = replace(
        config, threshold=min(config.threshold, detector.retry_threshold), min_face=detector.min_face
    )
    faces = detector.detect(LazyImage(padded), retry_config)
    faces = faces[faces.size >= min(pixels.shape[:2]) / 4]
    return transforms.transform_faces(
        faces[np.argsort(-faces.prob)[:1]], to_source @ transforms.make_translation(-margin, -margin)
    )


def _sort_by_prominence(faces: Faces, image_size: transforms.Size) -> Faces:
    """Clip the boxes to `image_size`, drop empty ones, and sort by size × centrality × probability, descending."""
    clipped = np.minimum(np.maximum(faces.box, 0), np.subtract((*image_size, *image_size), 1))
    area = boxes.get_box_sizes(clipped).prod(axis=1)
    center_distance = np.hypot(*(2 * boxes.get_box_centers(clipped) + 1 - image_size).T) / math.hypot(*image_size)
    prominence = np.sqrt(area) * np.exp(-((center_distance / CENTRALITY_SCALE) ** 2)) * faces.prob
    order = np.argsort(-prominence, kind="stable")[: np.count_nonzero(area >= 1)]
    return Faces.of(
        round_for_output(clipped[order]),
        prob=round_for_output(faces.prob[order], 5),
        points=round_for_output(faces.points[order]),
    )
