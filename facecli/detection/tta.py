"""Test-time augmentation (mirroring and rotation), for uses where a miss costs more than a false positive."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from facecli.core import iou_and_nms
from facecli.core.records import Faces
from facecli.detection.interface import Detector, DetectorConfig
from facecli.detection.rotation import ROTATIONS, detect_reoriented, get_confident_prob
from facecli.detection.stage import DetectionStage
from facecli.io.images import LazyImage

NMS_IOU_THRESHOLD = 0.5  # a box inside another is kept, because either may be the correct one
MIRROR = np.array([[-1, 0], [0, 1]])
ROTATED_MIN_FACE_FACTOR = 2.0  # relative to the upright pass, so each rotation costs a quarter as much


@dataclass(frozen=True)
class TtaDetectionStage(DetectionStage):
    mirror: bool = True

    def _run_detector(
        self, detector: Detector, images: Sequence[LazyImage], configs: Sequence[DetectorConfig]
    ) -> list[Faces]:
        return [self._detect_augmented(detector, image, config) for image, config in zip(images, configs, strict=True)]

    def _detect_augmented(self, detector: Detector, image: LazyImage, config: DetectorConfig) -> Faces:
        """Return the faces of every orientation. Rotated faces are rare, so they must be confident."""
        upright_faces = detector.detect(image, config)
        rotated_config = replace(
            config, threshold=get_confident_prob(detector), min_face=ROTATED_MIN_FACE_FACTOR * config.min_face
        )
        augmented_faces = [detect_reoriented(detector, image, rotated_config, rotation) for rotation in ROTATIONS]
        best_probs = [faces.prob.max(initial=0) for faces in augmented_faces]
        if max(best_probs) > upright_faces.prob.max(initial=0):  # the whole image may be rotated
            augmented_faces.append(detect_reoriented(detector, image, config, ROTATIONS[np.argmax(best_probs)]))
        if self.mirror:
            augmented_faces.append(detect_reoriented(detector, image, config, MIRROR))
        faces = Faces.concat([upright_faces, *augmented_faces])
        return faces[iou_and_nms.non_max_suppression(faces.box, faces.prob, NMS_IOU_THRESHOLD)]
