"""EdgeNeXt as a Keras layer that fine-tunes pretrained parameters."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from keras import layers, ops

from facecli.core.records import Array
from facecli.embedding.edgenext import (
    HALF_PIXEL_RANGE,
    LAYER_NORM_EPSILON,
    STAGE_SIZES,
    Parameters,
    Tensor,
    list_blocks,
    run_edgenext,
)


class TunedEdgeNeXt(layers.Layer):
    """Learns a delta for each pretrained parameter, so that weight decay pulls towards the pretrained values.

    The magnitudes of the parameters vary widely. Each delta is therefore in units of its parameter's own RMS, and one
    learning rate suits all. The methods after `call` implement `edgenext.Operators`.
    """

    def __init__(self, parameters: Parameters, frozen_count: int, **kwargs: Any) -> None:
        """The blocks that lie wholly within the first `frozen_count` convolutions and linear layers are frozen."""
        super().__init__(**kwargs)
        self.parameters = parameters
        frozen_prefixes = _list_frozen_prefixes(parameters, frozen_count)
        self._initial_values = {}
        self._deltas = {}
        self._units = {}
        for name, value in parameters.items():
            # As variables, the initial values are not compiled into the training step as constants.
            self._initial_values[name] = self.add_weight(value.shape, "zeros", trainable=False, autocast=False)
            self._initial_values[name].assign(value)
            if not name.startswith(frozen_prefixes):
                self._deltas[name] = self.add_weight(value.shape, "zeros", autocast=False)
                self._units[name] = _compute_delta_unit(name, parameters)

    def get_tuned_parameters(self) -> Parameters:
        return {name: ops.convert_to_numpy(self._add_delta(name)) for name in self.parameters}

    def _add_delta(self, name: str) -> Tensor:
        value = ops.convert_to_tensor(self._initial_values[name])
        return value + self._deltas[name] * self._units[name] if name in self._deltas else value

    def call(self, pixels: Tensor) -> Tensor:
        return run_edgenext(self, pixels)

    def get_parameter(self, name: str) -> Tensor:
        return ops.cast(self._add_delta(name), self.compute_dtype)

    def normalize_pixels(self, pixels: Tensor) -> Tensor:
        return ops.cast(ops.cast(pixels, "float32") / HALF_PIXEL_RANGE - 1, self.compute_dtype)

    def linear(self, x: Tensor, layer: str) -> Tensor:
        return ops.matmul(x, self.get_parameter(f"{layer}.weight")) + self.get_parameter(f"{layer}.bias")

    def depthwise_conv(self, x: Tensor, layer: str) -> Tensor:
        kernel = self.get_parameter(f"{layer}.weight")[..., None]
        return ops.depthwise_conv(x, kernel, padding="same") + self.get_parameter(f"{layer}.bias")

    def layer_norm(self, x: Tensor, layer: str) -> Tensor:
        centered = ops.cast(x, "float32")
        centered -= ops.mean(centered, axis=-1, keepdims=True)
        normalized = centered * ops.rsqrt(ops.mean(ops.square(centered), axis=-1, keepdims=True) + LAYER_NORM_EPSILON)
        return ops.cast(normalized * self._add_delta(f"{layer}.weight") + self._add_delta(f"{layer}.bias"), x.dtype)

    def gelu(self, x: Tensor) -> Tensor:
        return ops.cast(ops.gelu(ops.cast(x, "float32"), approximate=False), x.dtype)

    def l2_normalize(self, x: Tensor) -> Tensor:
        values = ops.cast(x, "float32")
        return ops.cast(values * ops.rsqrt(ops.sum(ops.square(values), axis=-1, keepdims=True) + 1e-12), x.dtype)

    def crop(self, x: Tensor, size: int) -> Tensor:
        return x[:, :size, :size]

    def split(self, x: Tensor, sizes: Sequence[int], axis: int) -> list[Tensor]:
        return list(ops.split(x, list(accumulate(sizes[:-1])), axis))

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        return ops.concatenate(parts, axis=-1)

    softmax = staticmethod(ops.softmax)
    add = staticmethod(ops.add)
    multiply = staticmethod(ops.multiply)
    matmul = staticmethod(ops.matmul)
    mean = staticmethod(ops.mean)
    reshape = staticmethod(ops.reshape)
    transpose = staticmethod(ops.transpose)


def _list_frozen_prefixes(parameters: Parameters, frozen_count: int) -> tuple[str, ...]:
    """Return the name prefixes of the blocks that lie wholly within the first `frozen_count` layers."""
    blocks = ["stem"]
    for stage in range(len(STAGE_SIZES)):
        blocks += [f"stages.{stage}.downsample", *list_blocks(parameters, stage)]
    kernel_names = [name for name, value in parameters.items() if name.endswith(".weight") and value.ndim > 1]
    layer_counts = accumulate(sum(name.startswith(f"{block}.") for name in kernel_names) for block in blocks)
    return tuple(f"{block}." for block, count in zip(blocks, layer_counts, strict=True) if count <= frozen_count)


def _compute_delta_unit(name: str, parameters: Parameters) -> Array:
    """Return the RMS of each output channel's weights, for a layer's weight and for its bias."""
    weight = parameters.get(f"{name.rpartition('.')[0]}.weight", parameters[name])
    channel_power = np.mean(np.square(weight).reshape(-1, weight.shape[-1]), axis=0)
    # The layer's mean lets channels recover whose weights decayed to zero in pretraining.
    return np.sqrt(channel_power + 0.1 * channel_power.mean()).astype(np.float32)
