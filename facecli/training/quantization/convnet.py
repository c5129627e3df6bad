"""Quantization of a list of convolutions to 8-bit integers.

ONNX Runtime gives a tensor one scale, which is too coarse for its low-magnitude channels. So every tensor here has
scale 1, and each channel's real scale is folded into the weights that write it and into those that read it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from facecli.core.records import Array
from facecli.embedding.convnet import BLOCK_LAYERS, HALF_RANGE, SIZE, Layer, build_float_graph
from facecli.runtime.onnx_graph import MAX_QUANTIZED_WEIGHT, GraphBuilder
from facecli.runtime.onnx_session import OnnxSession

UNIT_QUANTIZATION = np.array(1.0), np.array(128, np.uint8)  # the scale and zero point of every tensor
INT8_MAX = 127


@dataclass(frozen=True)
class _LayerStatistics:
    """Per-channel statistics of one layer on the calibration crops."""

    input_mean: Array
    low: Array  # of the output, before its PReLU
    high: Array

    @property
    def max_magnitude(self) -> Array:
        return np.maximum(-self.low, self.high)


def build_quantized_graph(layers: Sequence[Layer], examples: Array) -> bytes:
    """Return the quantized form of `build_float_graph(layers)`. `examples` are a few hundred calibration crops."""
    graph = GraphBuilder()
    statistics = _collect_statistics(layers, examples)
    # ONNX Runtime's fast kernels need a multiple of 4 channels.
    x = graph.add("Pad", "pixels", np.array([0] * 7 + [1]))
    x = graph.add("Transpose", x, perm=[0, 3, 1, 2])
    input_scales = np.full(3, 1 / HALF_RANGE)
    inputs = []
    for index, layer in enumerate(layers):
        inputs.append(x)
        scales = _compute_output_scales(layers, statistics, index)
        # PReLU is max(x, slope·x) only for slopes up to 1. With a steeper one it is -slope·max(-x, -x/slope).
        slope = np.zeros(len(scales)) if layer.slope is None else layer.slope
        is_steep = slope > 1
        scales = np.where(is_steep, -scales, scales)
        kernel = layer.kernel * input_scales.reshape((-1, 1, 1, 1) if layer.depthwise else (1, -1, 1, 1))
        kernel = kernel / scales[:, None, None, None]
        mean = statistics[index].input_mean / input_scales
        bias = layer.bias / scales
        if index == 0:  # pixels are centered on 127.5, and bytes on 128
            bias = bias + kernel.sum(axis=(1, 2, 3)) / 2
            kernel = np.pad(kernel, [(0, 0), (0, 1), (0, 0), (0, 0)])
            mean = np.append(mean, 0)
        x = _add_quantized_convolution(graph, x, kernel, bias, mean, **layer.attributes)
        if layer.slope is not None:
            # ONNX Runtime has no integer PReLU, and this convolution is twice as fast as its integer Mul.
            bounded_slope = np.where(is_steep, 1 / np.maximum(slope, 1), slope)
            zeros = np.zeros(len(slope))
            x = graph.add(
                "Max",
                x,
                _add_quantized_convolution(
                    graph, x, bounded_slope[:, None, None, None], zeros, zeros, group=len(slope)
                ),
            )
        if layer.residual:
            terms = [graph.add("DequantizeLinear", term, *UNIT_QUANTIZATION) for term in (x, inputs[-BLOCK_LAYERS])]
            x = graph.add("QuantizeLinear", graph.add("Add", *terms), *UNIT_QUANTIZATION)
        input_scales = scales * np.maximum(slope, 1)
    embeddings = graph.add("Flatten", graph.add("DequantizeLinear", x, *UNIT_QUANTIZATION))
    return graph.serialize(SIZE, [graph.add("Mul", embeddings, input_scales)])


def _collect_statistics(layers: Sequence[Layer], examples: Array) -> list[_LayerStatistics]:
    network = OnnxSession(build_float_graph(layers, with_intermediates=True), name="the embedder")
    count = len(layers)
    per_example = []
    for example in examples:
        intermediates = [tensor.reshape(tensor.shape[1], -1) for tensor in network(example[None])[1:]]
        pairs = zip(intermediates[:count], intermediates[count:], strict=True)
        per_example.append([(before.mean(axis=1), after.min(axis=1), after.max(axis=1)) for before, after in pairs])
    columns = (zip(*layer_statistics, strict=True) for layer_statistics in zip(*per_example, strict=True))
    return [_LayerStatistics(np.mean(mean, 0), np.min(low, 0), np.max(high, 0)) for mean, low, high in columns]


def _compute_output_scales(layers: Sequence[Layer], statistics: Sequence[_LayerStatistics], index: int) -> Array:
    """Return the scales of layer `index`. The terms of a residual sum share scales, sized for independent terms."""
    while layers[index].residual:
        index -= BLOCK_LAYERS
    terms = [index]
    while terms[-1] + BLOCK_LAYERS < len(layers) and layers[terms[-1] + BLOCK_LAYERS].residual:
        terms.append(terms[-1] + BLOCK_LAYERS)
    magnitudes = np.linalg.norm([statistics[term].max_magnitude for term in terms], axis=0)
    return np.maximum(magnitudes, 1e-3 * magnitudes.max()) / INT8_MAX


def _add_quantized_convolution(
    graph: GraphBuilder, x: str, kernel: Array, bias: Array, input_mean: Array, **attributes: Any
) -> str:
    """Add a QLinearConv node, whose bias corrects the mean error from rounding the weights."""
    depthwise = kernel.shape[1] == 1
    max_weight = INT8_MAX if depthwise else MAX_QUANTIZED_WEIGHT  # depthwise kernels never sum in 16 bits
    scale = np.maximum(abs(kernel).max(axis=(1, 2, 3)), 1e-3) / max_weight
    quantized = (kernel / scale[:, None, None, None]).round()
    error = (kernel - quantized * scale[:, None, None, None]).sum(axis=(2, 3))
    bias = bias + (error[:, 0] * input_mean if depthwise else error @ input_mean)
    weights = quantized.astype(np.int8), scale, np.zeros(len(scale), np.int8)
    return graph.add(
        "QLinearConv",
        x,
        *UNIT_QUANTIZATION,
        *weights,
        *UNIT_QUANTIZATION,
        (bias / scale).round().astype(np.int32),
        **attributes,
    )
