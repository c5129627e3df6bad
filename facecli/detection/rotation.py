"""Detection of faces at any roll angle.

A detector covers about ±50°, so the four rotations by multiples of 90° cover every angle. Most images need only the
upright pass. The other three are searched if a cheap probe finds a confident face in one of them.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from facecli.core import boxes, iou_and_nms, transforms
from facecli.core.iou_and_nms import OverlapMetric
from facecli.core.records import Array, Faces
from facecli.detection.interface import Detector, DetectorConfig
from facecli.io.images import LazyImage

ROTATIONS = np.array([[[0, -1], [1, 0]], [[-1, 0], [0, -1]], [[0, 1], [-1, 0]]])  # 90°, 180° and 270°
PROBE_THRESHOLD = 0.5
PROBE_FACES_ACROSS = 32  # longer image side divided by the minimum face size of the whole-image probe
# The upright pass gives most rotated faces an accurate box with a low probability. The largest such boxes are probed.
CANDIDATE_THRESHOLD = 0.05
MIN_PROBED_SIZE_FRACTION = 0.7  # of the size of the largest confident face
MAX_PROBED_FACES = 8
PROBE_CROP_SCALE = 2.0  # side of the crop / longer side of the box
PROBE_CROP_SIZE = 64
# A detection's error is 1 - prob.
MIN_ERROR_RATIO = 3.0  # upright error divided by rotated error, above which the rotations are searched
MAX_ERROR_FACTOR = 5.0  # maximum error of a confident face, in multiples of 1 - `upright_confidence`
MERGE_OVERLAP = 0.5  # intersection over the smaller area, above which two rotations show the same face


def detect_reoriented(detector: Detector, image: LazyImage, config: DetectorConfig, axes: Array) -> Faces:
    """Detect in `image` rotated or mirrored by the 2×2 matrix `axes`, and return faces in source coordinates."""
    pixels, to_source = image.decode_at_scale(detector.min_face / config.min_face)
    to_reoriented = transforms.make_reorientation(axes, pixels.shape[1::-1]) @ np.linalg.inv(to_source)
    config = replace(config, min_face=config.min_face * transforms.get_scale_factor(to_reoriented))
    faces = detector.detect(LazyImage(transforms.reorient_image(pixels, axes)), config)
    faces = transforms.transform_faces(faces, np.linalg.inv(to_reoriented))
    return faces.replace_columns(points=faces.points[:, [1, 0, 2, 4, 3]]) if np.linalg.det(axes) < 0 else faces


def get_confident_prob(detector: Detector) -> float:
    """Return the probability from which a face in a rotated copy of an image is accepted without further evidence."""
    if detector.upright_confidence is None:
        return detector.threshold
    return max(detector.threshold, 1 - MAX_ERROR_FACTOR * (1 - detector.upright_confidence))


def detect_at_any_roll(
    detector: Detector, images: Sequence[LazyImage], configs: Sequence[DetectorConfig]
) -> list[Faces]:
    """Detect faces in each of `images`, upright and, if a probe finds a confident rotated face, in all rotations."""
    if (upright_confidence := detector.upright_confidence) is None:
        return detector.detect_batch(images, configs)
    confident_prob = get_confident_prob(detector)
    upright_configs = [
        replace(config, threshold=min(config.threshold, upright_confidence), candidate_threshold=CANDIDATE_THRESHOLD)
        for config in configs
    ]
    detections = []
    for image, config, faces in zip(images, configs, detector.detect_batch(images, upright_configs), strict=True):
        if faces.prob.max(initial=0) < upright_confidence:
            rotated_probs = _probe_image(detector, image, config)[:, None]
            upright_probs = faces.prob.max(initial=0, keepdims=True)
        else:
            low_confidence_faces = _select_low_confidence_faces(faces, confident_prob, config)
            rotated_probs = _probe_faces(detector, image, config, low_confidence_faces)
            upright_probs = low_confidence_faces.prob
        is_better = (rotated_probs >= confident_prob) & (1 - rotated_probs < (1 - upright_probs) / MIN_ERROR_RATIO)
        if is_better.any():
            rotated = [detect_reoriented(detector, image, config, axes) for axes in ROTATIONS]
            faces = _merge_rotations([faces, *rotated], upright_confidence, confident_prob)
        detections.append(faces[faces.prob >= np.float32(config.threshold)])
    return detections


def _probe_image(detector: Detector, image: LazyImage, config: DetectorConfig) -> Array:
    """Return the highest probability in each of the `ROTATIONS` of a low-resolution copy of `image`, shape (3,)."""
    min_face = max(config.min_face, max(image.size) / PROBE_FACES_ACROSS)
    scale = min(1, 2 * detector.min_face / min_face)
    small_image = LazyImage(image.resize_by_scale(scale)[0])
    probe_config = replace(config, threshold=PROBE_THRESHOLD, min_face=min_face * scale)
    return np.array(
        [detect_reoriented(detector, small_image, probe_config, axes).prob.max(initial=0) for axes in ROTATIONS]
    )


def _select_low_confidence_faces(faces: Faces, confident_prob: float, config: DetectorConfig) -> Faces:
    """Return the largest of the `faces` that are under `confident_prob` and about as large as the confident ones."""
    is_confident = faces.prob >= confident_prob
    min_size = max(2 * config.min_face, MIN_PROBED_SIZE_FRACTION * faces.size[is_confident].max(initial=0))
    indices = np.flatnonzero(~is_confident & (faces.prob >= CANDIDATE_THRESHOLD) & (faces.size >= min_size))
    return faces[indices[np.argsort(-faces.size[indices])[:MAX_PROBED_FACES]]]


def _probe_faces(detector: Detector, image: LazyImage, config: DetectorConfig, faces: Faces) -> Array:
    """Return the highest probability in each of the `ROTATIONS` of a crop around each of `faces`, shape (3, N)."""
    if not faces:
        return np.empty((len(ROTATIONS), 0))
    crops = [
        image.crop(transforms.make_crop_transform(region, PROBE_CROP_SIZE), PROBE_CROP_SIZE)
        for region in boxes.to_square_boxes(faces.box, PROBE_CROP_SCALE)
    ]
    rotated_crops = [LazyImage(transforms.reorient_image(crop, axes)) for axes in ROTATIONS for crop in crops]
    probe_config = replace(config, threshold=PROBE_THRESHOLD, min_face=PROBE_CROP_SIZE / PROBE_CROP_SCALE * 3 / 8)
    detections = detector.detect_batch(rotated_crops, [probe_config] * len(rotated_crops))
    return np.reshape([found.prob.max(initial=0) for found in detections], (len(ROTATIONS), -1))


def _merge_rotations(passes: list[Faces], upright_confidence: float, confident_prob: float) -> Faces:
    """Merge the faces that `passes` found in the four rotations of one image.

    The best rotation contributes all its faces, and so does each with a face that reaches `upright_confidence`. The
    others show mostly rotated faces and false positives, and contribute only those that reach `confident_prob`.
    """
    best_probs = np.array([faces.prob.max(initial=0) for faces in passes])
    min_probs = np.where(best_probs >= min(upright_confidence, best_probs.max()), 0, confident_prob)
    faces = Faces.concat([faces[faces.prob >= min_prob] for faces, min_prob in zip(passes, min_probs, strict=True)])
    return faces[
        iou_and_nms.non_max_suppression(faces.box, faces.prob, MERGE_OVERLAP, overlap_metric=OverlapMetric.IOMIN)
    ]
