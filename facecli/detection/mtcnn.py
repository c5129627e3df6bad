"""MTCNN (Zhang et al., 2016): a cascade of three networks, each of which filters and refines the previous boxes."""

import io
from functools import partial

import cv2
import numpy as np

from facecli.core import boxes, iou_and_nms, transforms
from facecli.core.iou_and_nms import OverlapMetric
from facecli.core.records import Array, Boxes, Faces, Pixels
from facecli.detection.interface import Detector, DetectorConfig
from facecli.io.images import LazyImage
from facecli.runtime.model_registry import load_converted_graph
from facecli.runtime.onnx_session import OnnxSession

CELL_SIZE = 12
STRIDE = 2
MARGIN = 3  # padding in pixels, so that cells extend past the border for a face that fills the image
PROPOSAL_THRESHOLD = 0.6
REFINE_THRESHOLD = 0.6
POOLING_LAYERS = {  # (kernel size, padding) of the max pooling after each of the first convolutions
    "pnet": [(2, "SAME_UPPER")],
    "rnet": [(3, "SAME_UPPER"), (3, "VALID")],
    "onet": [(3, "SAME_UPPER"), (3, "VALID"), (2, "SAME_UPPER")],
}


class Mtcnn(Detector):
    upright_confidence: float | None = None
    checksum = "mtcnn"
    threshold = 0.8
    retry_threshold = 0.55
    curve_threshold = 0.5  # it also lowers the thresholds of the first two stages, which multiplies their output
    min_face = 20

    def __init__(self, device: str) -> None:
        graphs = (
            load_converted_graph(f"mtcnn-{name}.1.onnx", partial(_convert_to_onnx, name)) for name in POOLING_LAYERS
        )
        self._proposal_network, self._refine_network, self._output_network = (
            OnnxSession(graph, device, "mtcnn") for graph in graphs
        )

    def detect(self, image: LazyImage, config: DetectorConfig) -> Faces:
        pixels, to_source = image.decode_at_scale(CELL_SIZE / config.min_face)
        threshold_scale = min(1.0, config.threshold / self.threshold)
        candidates = self._propose_boxes(
            pixels, config.min_face / transforms.get_scale_factor(to_source), config.scale_step, threshold_scale
        )
        if not len(candidates):
            return Faces.of()
        offsets, prob = self._refine_network(transforms.crop_boxes(pixels, candidates, 24))
        candidates = boxes.to_square_boxes(
            _filter_boxes(_apply_offsets(candidates, offsets), prob[:, 1], REFINE_THRESHOLD * threshold_scale, 0.7)[0]
        )
        if not len(candidates):
            return Faces.of()
        offsets, landmark_offsets, prob = self._output_network(transforms.crop_boxes(pixels, candidates, 48))
        landmarks = (
            candidates[:, None, :2]
            + landmark_offsets.reshape(-1, 2, 5).transpose(0, 2, 1) * boxes.get_box_sizes(candidates)[:, None]
            - 0.5
        )
        faces = Faces.of(_apply_offsets(candidates, offsets), prob=prob[:, 1], points=landmarks)[
            prob[:, 1] >= config.threshold
        ]
        return transforms.transform_faces(
            faces[iou_and_nms.non_max_suppression(faces.box, faces.prob, 0.7, overlap_metric=OverlapMetric.IOMIN)],
            to_source,
        )

    def _propose_boxes(self, pixels: Pixels, min_face: float, scale_step: float, threshold_scale: float) -> Boxes:
        """Run P-Net on each pyramid level, and return square proposals in the coordinates of `pixels`."""
        candidates = [np.empty((0, 4))]
        scores = [np.empty(0)]
        for level, to_pixels in transforms.iterate_pyramid(
            pixels, CELL_SIZE / min_face, scale_step, CELL_SIZE - 2 * MARGIN
        ):
            padded = cv2.copyMakeBorder(level, MARGIN, MARGIN, MARGIN, MARGIN, cv2.BORDER_CONSTANT)
            offsets, prob = (output[0] for output in self._proposal_network(padded[None]))
            rows, columns = np.nonzero(prob[1] >= PROPOSAL_THRESHOLD * threshold_scale)
            corners = np.column_stack([columns, rows]) * STRIDE - MARGIN - 0.5
            cells = _apply_offsets(np.hstack([corners, corners + CELL_SIZE]), offsets[:, rows, columns].T)
            cells, prob = _filter_boxes(cells, prob[1, rows, columns], 0, 0.5)
            candidates.append(transforms.transform_boxes(cells, to_pixels))
            scores.append(prob)
        return boxes.to_square_boxes(_filter_boxes(np.concatenate(candidates), np.concatenate(scores), 0, 0.7)[0])


def _apply_offsets(candidates: Boxes, offsets: Array) -> Boxes:
    """Apply the N×4 regression `offsets`, which are fractions of each box's width and height."""
    return candidates + offsets * np.tile(boxes.get_box_sizes(candidates), 2)


def _filter_boxes(candidates: Boxes, prob: Array, threshold: float, iou_threshold: float) -> tuple[Boxes, Array]:
    """Return the boxes and probabilities that reach `threshold`, exceed 1 px per side and survive NMS."""
    is_valid = (prob >= threshold) & (boxes.get_box_sizes(candidates) > 1).all(axis=1)
    candidates = candidates[is_valid]
    prob = prob[is_valid]
    kept_indices = iou_and_nms.non_max_suppression(candidates, prob, iou_threshold)
    return candidates[kept_indices], prob[kept_indices]


def _convert_to_onnx(name: str) -> bytes:
    """Build network `name` from the `mtcnn` package's weight file. Importing the package would load TensorFlow."""
    from importlib.metadata import distribution

    import joblib
    import lz4.frame

    from facecli.runtime.onnx_graph import GraphBuilder

    compressed = distribution("mtcnn").locate_file(f"mtcnn/assets/weights/{name}.lz4").read_bytes()
    weights = joblib.load(
        io.BytesIO(lz4.frame.decompress(compressed))
    )  # joblib's LZ4 reader prints a traceback when collected
    head_count = 3 if name == "onet" else 2
    backbone_weights = weights[: -2 * head_count]
    pools = iter(POOLING_LAYERS[name])
    graph = GraphBuilder()
    x = graph.add("Mul", graph.add("Sub", graph.add_channels_first_input(), np.array(127.5)), np.array(1 / 128))
    for kernel, bias, slope in zip(backbone_weights[::3], backbone_weights[1::3], backbone_weights[2::3], strict=True):
        if kernel.ndim == 2:  # a dense layer on a 3×3 feature map that was flattened in column-major order
            kernel = kernel.reshape(3, 3, -1, len(bias)).swapaxes(0, 1)
        x = graph.add("PRelu", graph.add("Conv", x, kernel.transpose(3, 2, 0, 1), bias), slope.reshape(-1, 1, 1))
        if pool := next(pools, None):
            x = graph.add("MaxPool", x, kernel_shape=[pool[0]] * 2, strides=[2, 2], auto_pad=pool[1])
    outputs = [
        graph.add("Conv", x, kernel.reshape(-1, len(bias)).T[:, :, None, None], bias)
        for kernel, bias in zip(
            weights[len(backbone_weights) :: 2], weights[len(backbone_weights) + 1 :: 2], strict=True
        )
    ]
    outputs[-1] = graph.add("Softmax", outputs[-1], axis=1)
    return graph.serialize(None, outputs if name == "pnet" else [graph.add("Flatten", output) for output in outputs])
