"""An embedder's network as a list of convolutions: the form that is imported, trained and quantized."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from facecli.core.records import Array
from facecli.runtime.onnx_graph import GraphBuilder

SIZE = 112
HALF_RANGE = 127.5  # the first layer's input is (pixel - 127.5) / 127.5
BLOCK_LAYERS = 3  # in a residual block: expand, depthwise, project


@dataclass(frozen=True)
class Layer:
    kernel: Array  # outputs × inputs × height × width; a depthwise kernel has one input
    bias: Array
    slope: Array | None = None  # of each channel's PReLU; None for a linear layer
    stride: int = 1
    residual: bool = False  # whether it ends a block, whose input is added to its output

    @property
    def depthwise(self) -> bool:
        return bool(self.kernel.shape[1] == 1)

    @property
    def padding(self) -> int:
        """The last layer's kernel covers its whole input, and so is not padded."""
        return int(self.kernel.shape[-1] == 3)

    @property
    def attributes(self) -> dict[str, Any]:
        groups = len(self.bias) if self.depthwise else 1
        return {"strides": [self.stride] * 2, "pads": [self.padding] * 4, "group": groups}


def build_float_graph(layers: Sequence[Layer], *, with_intermediates: bool = False) -> bytes:
    """Return an ONNX graph from uint8 RGB crops (N, 112, 112, 3) to embeddings (N, D).

    `with_intermediates` adds outputs: each layer's input, then each layer's pre-activation."""
    graph = GraphBuilder()
    x = graph.add("Div", graph.add("Sub", graph.add_channels_first_input(), np.array(HALF_RANGE)), np.array(HALF_RANGE))
    inputs = []
    preactivations = []
    for layer in layers:
        inputs.append(x)
        x = graph.add("Conv", x, layer.kernel, layer.bias, **layer.attributes)
        preactivations.append(x)
        if layer.slope is not None:
            x = graph.add("PRelu", x, layer.slope[:, None, None])
        if layer.residual:
            x = graph.add("Add", x, inputs[-BLOCK_LAYERS])
    intermediates = (
        [graph.add("Identity", tensor) for tensor in (*inputs, *preactivations)] if with_intermediates else []
    )
    return graph.serialize(SIZE, [graph.add("Flatten", x), *intermediates])


def pack_layers(layers: Sequence[Layer]) -> dict[str, Array]:
    """Return the arrays for a model file: `layers`, one descriptor row per layer, and `weights`, in float16."""
    descriptors = [[*layer.kernel.shape, layer.slope is not None, layer.stride, layer.residual] for layer in layers]
    parts = [part.ravel() for layer in layers for part in (layer.kernel, layer.bias, layer.slope) if part is not None]
    return {"layers": np.array(descriptors, np.int32), "weights": np.concatenate(parts).astype(np.float16)}


def unpack_layers(arrays: dict[str, Array]) -> list[Layer]:
    layers = []
    weights = arrays["weights"].astype(np.float32)
    for *shape, has_slope, stride, residual in arrays["layers"].tolist():
        kernel, bias, slope, weights = np.split(weights, np.cumsum([np.prod(shape), shape[0], shape[0] * has_slope]))
        layers.append(Layer(kernel.reshape(shape), bias, slope if has_slope else None, stride, bool(residual)))
    return layers
