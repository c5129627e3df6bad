"""EdgeNeXt as an ONNX graph, whose linear layers run in floats or in 8-bit integers.

The graph's initializers keep the parameters' names, so a stored graph is also the stored form of the parameters.
A quantized linear layer has an int8 `weight` and these further parameters:

- `weight_scale`, shape (outputs,): the weight's step for each output channel;
- `input_scale` and `input_zero_point`: the static uint8 grid of its input, so that no face depends on its batch;
- `input_gain`, shape (inputs,), optional: a factor that equalizes the ranges of the input channels first.
"""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from facecli.embedding.edgenext import HALF_PIXEL_RANGE, INPUT_SIZE, LAYER_NORM_EPSILON, Parameters, run_edgenext
from facecli.runtime.onnx_graph import RUNTIME_DOMAIN, GraphBuilder

QUANTIZATION_SUFFIXES = (".weight_scale", ".input_scale", ".input_zero_point", ".input_gain")


def build_graph(parameters: Parameters) -> bytes:
    """Return the graph from uint8 RGB crops, shape (N, 112, 112, 3), to embeddings, shape (N, D)."""
    operators = OnnxOperators(parameters)
    return operators.builder.serialize(INPUT_SIZE, [run_edgenext(operators, "pixels")])


def read_parameters(graph: bytes) -> Parameters:
    """Return the float parameters of a graph from `build_graph`, with quantized weights dequantized."""
    initializers = onnx.load_from_string(graph).graph.initializer
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in initializers if "." in tensor.name}
    parameters = {name: value for name, value in stored.items() if not name.endswith(QUANTIZATION_SUFFIXES)}
    for layer in (name.removesuffix(".weight_scale") for name in stored if name.endswith(".weight_scale")):
        input_gain = stored.get(f"{layer}.input_gain", np.ones(1, np.float32))
        weight = stored[f"{layer}.weight"] * stored[f"{layer}.weight_scale"]
        parameters[f"{layer}.weight"] = weight * input_gain[:, None]
    return parameters


class OnnxOperators:
    """Implements `edgenext.Operators`. A tensor is the name of a node's output."""

    def __init__(self, parameters: Parameters) -> None:
        self.parameters = parameters
        self.builder = GraphBuilder()
        self.linear_inputs: dict[str, str] = {}  # by layer, for calibration

    def get_parameter(self, name: str) -> str:
        return self.builder.add_constant(self.parameters[name], name)

    def _get_parameters(self, layer: str, *names: str) -> list[str]:
        return [self.get_parameter(f"{layer}.{name}") for name in names]

    def normalize_pixels(self, pixels: str) -> str:
        values = self.builder.add("Cast", pixels, to=TensorProto.FLOAT)
        return self.builder.add("Sub", self.builder.add("Mul", values, np.array(1 / HALF_PIXEL_RANGE)), np.array(1.0))

    def linear(self, x: str, layer: str) -> str:
        self.linear_inputs[layer] = x
        weight, bias = self._get_parameters(layer, "weight", "bias")
        if f"{layer}.weight_scale" not in self.parameters:
            return self.add(self.matmul(x, weight), bias)
        if f"{layer}.input_gain" in self.parameters:
            x = self.multiply(x, self.get_parameter(f"{layer}.input_gain"))
        scale, zero_point, weight_scale = self._get_parameters(layer, "input_scale", "input_zero_point", "weight_scale")
        quantized = self.builder.add("QuantizeLinear", x, scale, zero_point)
        operands = quantized, weight, scale, weight_scale, zero_point, "", bias
        return self.builder.add("MatMulIntegerToFloat", *operands, domain=RUNTIME_DOMAIN)

    def depthwise_conv(self, x: str, layer: str) -> str:
        """Add a float convolution, which is faster here than an integer one because the residual stream is float."""
        kernel_size, _, channel_count = self.parameters[f"{layer}.weight"].shape
        weight, bias = self._get_parameters(layer, "weight", "bias")
        kernel = self.reshape(self.transpose(weight, (2, 0, 1)), (channel_count, 1, kernel_size, kernel_size))
        planes = self.transpose(x, (0, 3, 1, 2))
        planes = self.builder.add("Conv", planes, kernel, bias, group=channel_count, pads=[kernel_size // 2] * 4)
        return self.transpose(planes, (0, 2, 3, 1))

    def layer_norm(self, x: str, layer: str) -> str:
        weight, bias = self._get_parameters(layer, "weight", "bias")
        return self.builder.add("LayerNormalization", x, weight, bias, epsilon=LAYER_NORM_EPSILON)

    def gelu(self, x: str) -> str:
        return self.builder.add("Gelu", x, domain=RUNTIME_DOMAIN)

    def softmax(self, x: str) -> str:
        return self.builder.add("Softmax", x)

    def l2_normalize(self, x: str) -> str:
        return self.builder.add("LpNormalization", x)

    def add(self, x: str, y: str) -> str:
        return self.builder.add("Add", x, y)

    def multiply(self, x: str, y: str) -> str:
        return self.builder.add("Mul", x, y)

    def matmul(self, x: str, y: str) -> str:
        return self.builder.add("MatMul", x, y)

    def mean(self, x: str, axes: Sequence[int]) -> str:
        return self.builder.add("ReduceMean", x, axes=axes, keepdims=0)

    def reshape(self, x: str, shape: Sequence[int]) -> str:
        return self.builder.add("Reshape", x, np.array(shape, np.int64))

    def transpose(self, x: str, axes: Sequence[int]) -> str:
        return self.builder.add("Transpose", x, perm=axes)

    def crop(self, x: str, size: int) -> str:
        return self._slice(x, [0, 0], [size, size], [1, 2])

    def split(self, x: str, sizes: Sequence[int], axis: int) -> list[str]:
        ends = np.cumsum(sizes).tolist()
        return [self._slice(x, [end - size], [end], [axis]) for size, end in zip(sizes, ends, strict=True)]

    def concatenate(self, parts: Sequence[str]) -> str:
        return self.builder.add("Concat", *parts, axis=-1)

    def _slice(self, x: str, starts: list[int], ends: list[int], axes: list[int]) -> str:
        return self.builder.add("Slice", x, *np.array([starts, ends, axes], np.int64))
