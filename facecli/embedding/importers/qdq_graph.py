"""Graphs in ONNX's QuantizeLinear/DequantizeLinear (QDQ) format, for the import of dlib's ResNet."""

from typing import Any

import numpy as np

from facecli.core.records import Array
from facecli.runtime.onnx_graph import MAX_QUANTIZED_WEIGHT, GraphBuilder


class QdqGraphBuilder(GraphBuilder):
    def __init__(self) -> None:
        super().__init__()
        self._quantization_parameters: dict[str, tuple[Array, Array]] = {}  # scale and zero point, by tensor name

    def add_quantized_input(self) -> str:
        """Return the input pixels as a quantized tensor of shape (N, 3, H, W)."""
        planes = self.add("Transpose", "pixels", perm=[0, 3, 1, 2])
        return self._dequantize(planes, (np.array(1.0), np.array(0, np.uint8)))

    def quantize(self, x: str, low: float, high: float) -> str:
        """Quantize `x` to 256 levels from `low` to `high`. ONNX Runtime fuses the nodes between such tensors."""
        scale = (high - low) / 255
        return self._requantize(x, (np.array(scale), np.array(round(-low / scale), np.uint8)))

    def add_convolution(self, x: str, kernel: Array, bias: Array, **attributes: Any) -> str:
        """Add a convolution, which is quantized if `x` is."""
        if x not in self._quantization_parameters:
            return self.add("Conv", x, kernel, bias, **attributes)
        scale = (
            np.maximum(abs(kernel).max(axis=(1, 2, 3)), 1e-4 * abs(kernel).max()).astype(np.float32)
            / MAX_QUANTIZED_WEIGHT
        )
        bias_scale = scale * np.float32(self._quantization_parameters[x][0])
        quantized_kernel = _round_kernel(kernel / scale[:, None, None, None])
        weights = self.add("DequantizeLinear", quantized_kernel, scale, np.zeros(len(scale), np.int8), axis=0)
        offsets = self.add("DequantizeLinear", (bias / bias_scale).round().astype(np.int32), bias_scale, axis=0)
        return self.add("Conv", x, weights, offsets, **attributes)

    def add_layout_operator(self, operator: str, x: str, *operands: Array, **attributes: Any) -> str:
        """Add an operator that creates no new values, and so keeps the quantization parameters of `x`."""
        result = self.add(operator, x, *operands, **attributes)
        return (
            self._requantize(result, self._quantization_parameters[x]) if x in self._quantization_parameters else result
        )

    def _requantize(self, x: str, parameters: tuple[Array, Array]) -> str:
        return self._dequantize(self.add("QuantizeLinear", x, *parameters), parameters)

    def _dequantize(self, x: str, parameters: tuple[Array, Array]) -> str:
        result = self.add("DequantizeLinear", x, *parameters)
        self._quantization_parameters[result] = parameters
        return result


def _round_kernel(kernel: Array) -> Array:
    """Round `kernel` so that each window keeps its sum: adjacent pixels are correlated, so the errors cancel."""
    windows = kernel.reshape(*kernel.shape[:2], -1)
    rounded_down = np.floor(windows)
    rank = np.argsort(np.argsort(rounded_down - windows, kind="stable"), kind="stable")
    is_rounded_up = rank < (windows - rounded_down).sum(axis=2, keepdims=True).round()
    return (
        (rounded_down + is_rounded_up)
        .clip(-MAX_QUANTIZED_WEIGHT, MAX_QUANTIZED_WEIGHT)
        .reshape(kernel.shape)
        .astype(np.int8)
    )
