"""YuNet (Wu et al., 2023), from any of its authors' ONNX files."""

from pathlib import Path

import cv2
import numpy as np

from facecli.core import boxes, iou_and_nms, transforms
from facecli.core.errors import FacecliError
from facecli.core.records import Faces, Pixels
from facecli.detection.interface import Detector, DetectorConfig
from facecli.detection.two_stage import STRIDES, make_anchor_grid
from facecli.io.hashing import compute_sha256
from facecli.io.images import LazyImage
from facecli.runtime.onnx_session import OnnxSession

MAX_FACE_SIZE = 400  # in pixels; larger faces are detected in the next pyramid level


class YuNet(Detector):
    upright_confidence: float | None = None
    threshold = 0.6
    retry_threshold = 0.4
    min_face = 12

    def __init__(self, path: Path, device: str) -> None:
        self.checksum = compute_sha256(path)
        self._network = OnnxSession(path, device)
        if "kps_8" not in self._network.output_names:
            raise FacecliError(f"{path}: expected a YuNet ONNX file, or a detector from train-detector")
        if isinstance(self._network.inputs[0].shape[2], int):
            self._network = OnnxSession(_make_input_size_dynamic(path), device, path)

    def detect(self, image: LazyImage, config: DetectorConfig) -> Faces:
        pixels, to_source = image.resize_by_scale(self.min_face / config.min_face)
        detections = []
        for level, to_pixels in transforms.iterate_pyramid(pixels, 1, 0.25, min(MAX_FACE_SIZE // 4, *pixels.shape[:2])):
            faces = self._detect_in_level(level, config.threshold)
            if level.shape != pixels.shape:
                faces = faces[faces.size > MAX_FACE_SIZE / 6]
            detections.append(transforms.transform_faces(faces, to_source @ to_pixels))
        faces = Faces.concat(detections)
        return faces[iou_and_nms.non_max_suppression(faces.box, faces.prob, 0.3)]

    def _detect_in_level(self, pixels: Pixels, threshold: float) -> Faces:
        """Return the faces in `pixels` whose probability reaches `threshold`, before NMS."""
        padded = transforms.pad_to_multiple(pixels, STRIDES[-1])
        bgr_planes = np.array([cv2.split(padded)[::-1]], np.float32)
        outputs = dict(zip(self._network.output_names, self._network(bgr_planes), strict=True))
        class_score, objectness, box, landmarks = (
            np.concatenate([outputs[f"{name}_{stride}"][0] for stride in STRIDES])
            for name in ("cls", "obj", "bbox", "kps")
        )
        prob = np.sqrt((class_score * objectness).clip(0, 1))[:, 0]
        indices = np.flatnonzero(prob >= threshold)
        anchors = make_anchor_grid(len(padded) // STRIDES[-1], padded.shape[1] // STRIDES[-1])[indices].astype(float)
        strides = anchors[:, 2:]
        cells = anchors[:, :2] // strides
        return Faces.of(
            boxes.cxcywh_to_xyxy(cells + box[indices, :2], np.exp(box[indices, 2:])) * strides,
            prob=prob[indices],
            points=(cells[:, None] + landmarks[indices].reshape(-1, 5, 2)) * strides[:, None],
        )


def _make_input_size_dynamic(path: Path) -> bytes:
    """Return the model at `path` with a dynamic height and width. Some files fix them, though no operator needs it."""
    import onnx

    model = onnx.load(path, load_external_data=False)
    for dimension, name in zip(model.graph.input[0].type.tensor_type.shape.dim[2:], "hw", strict=True):
        dimension.dim_param = name
    del model.graph.value_info[:]
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    return model.SerializeToString()
