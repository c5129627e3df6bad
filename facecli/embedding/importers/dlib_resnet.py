"""dlib's face recognition ResNet, from its `.dat` file to an ONNX graph in floats or in 8-bit integers."""

import bz2
import io
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from facecli.core.records import Array
from facecli.runtime import model_registry

if TYPE_CHECKING:
    from facecli.embedding.importers.qdq_graph import QdqGraphBuilder

SIZE = 150
MEAN = np.array([122.782, 117.001, 104.298])
BLOCKS = [(32, 3), (64, 4), (128, 3), (256, 3), (256, 1)]  # channel and block counts; later groups downsample by 2
CALIBRATION = Path(__file__).with_name("dlib_int8.npz")


def load_graph(path: Path, *, exact: bool) -> bytes | Path:
    return model_registry.load_converted_graph(
        f"dlib-{'float' if exact else 'int8'}.1.onnx", lambda: _convert_to_onnx(path, exact=exact)
    )


def _convert_to_onnx(path: Path, *, exact: bool) -> bytes:
    from facecli.embedding.importers.qdq_graph import QdqGraphBuilder  # slow to import

    graph = QdqGraphBuilder()
    if exact:
        return graph.serialize(SIZE, [build_network(graph, path)[0]])
    calibration = np.load(CALIBRATION)
    output, _ = build_network(graph, path, calibration["ranges"])
    return graph.serialize(SIZE, [graph.add("Add", output, calibration["offset"])])


def build_network(graph: QdqGraphBuilder, path: Path, ranges: Array | None = None) -> tuple[str, list[str]]:
    """Add the network, and return its output and intermediate tensors. `ranges`, one per tensor, quantizes it."""
    content = path.read_bytes()
    tensors = _iterate_tensors(bz2.decompress(content) if path.suffix == ".bz2" else content)
    intermediates: list[str] = []

    def record_activation(x: str) -> str:
        intermediates.append(x)
        return x if ranges is None else graph.quantize(x, *ranges[len(intermediates) - 1])

    def add_folded_convolution(x: str, width: int, size: int = 3, stride: int = 1) -> str:
        """Add a convolution, with the following affine layer folded in."""
        weights = next(tensors)
        (gain, shift) = next(tensors).reshape(2, -1)
        kernel = weights[:-width].reshape(width, -1, size, size) * gain[:, None, None, None]
        bias = weights[-width:] * gain + shift
        if size == 7:  # the first convolution has no padding, so the input scaling is folded into it
            kernel, bias = kernel / 256, bias - kernel.sum(axis=(2, 3)) @ MEAN / 256
        return graph.add_convolution(x, kernel, bias, strides=[stride] * 2, pads=[int(stride == 1)] * 4)

    pixels = graph.add_channels_first_input() if ranges is None else graph.add_quantized_input()
    x = record_activation(graph.add("Relu", add_folded_convolution(pixels, 32, 7, 2)))
    x = graph.add_layout_operator("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2])
    size = 35
    channels = 32
    for group, (width, count) in enumerate(BLOCKS):
        for block in range(count):
            is_downsampling = group > 0 and block == 0
            branch = record_activation(
                add_folded_convolution(
                    record_activation(
                        graph.add("Relu", add_folded_convolution(x, width, stride=2 if is_downsampling else 1))
                    ),
                    width,
                )
            )
            if is_downsampling:  # the two branches now differ in size, and dlib pads the smaller with zeros
                average = np.eye(width, channels)[:, :, None, None] * np.full((2, 2), 0.25)
                x = record_activation(graph.add_convolution(x, average, np.zeros(width), strides=[2, 2]))
                if size % 2 == 0:
                    branch = graph.add_layout_operator("Pad", branch, np.array([0] * 6 + [1, 1]))
                size = size // 2
                channels = width
            x = record_activation(graph.add("Relu", graph.add("Add", branch, x)))
    pooled = graph.add("ReduceMean", x, axes=[2, 3])
    return graph.add(
        "Flatten", graph.add("Conv", pooled, next(tensors).reshape(channels, -1).T[:, :, None, None])
    ), intermediates


def _iterate_tensors(content: bytes) -> Iterator[Array]:
    """Yield each layer's parameters, in order. The checksum is verified, so the markers are not validated."""
    stream = io.BytesIO(content)

    def read_integer() -> int:
        return int.from_bytes(stream.read(stream.read(1)[0] & 15), "little")

    for marker in re.finditer(rb"\x01\x05con_4|\x01\x07affine_|\x01\x04fc_2", content):
        stream.seek(marker.end())
        header = [
            read_integer() for _ in range(7 if marker[0].endswith(b"fc_2") else 5)
        ]  # the record ends with the tensor's shape
        yield np.frombuffer(stream.read(4 * math.prod(header[-4:])), "<f4")
