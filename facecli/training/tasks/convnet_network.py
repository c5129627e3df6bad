"""A MobileFaceNet's convolutions as Keras layers that fine-tune pretrained weights."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from keras import layers, ops

from facecli.core.records import Array
from facecli.embedding.convnet import BLOCK_LAYERS, HALF_RANGE, Layer
from facecli.training.layers import Tensor

BIAS_SCALE = 0.2  # approximately the standard deviation of a channel's activations


class TunedConvolution(layers.Layer):
    """Learns a delta for a pretrained convolution, so weight decay pulls towards the pretrained weights.

    Batch normalization was folded into those weights, so their magnitudes vary by a factor of 100. The delta is
    therefore in units of each channel's own weights, and one learning rate suits all channels.
    """

    def __init__(self, pretrained: Layer, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.pretrained = pretrained
        self.kernel_scale = np.sqrt((pretrained.kernel**2).mean(axis=(1, 2, 3), keepdims=True))
        self._axes = (2, 3, 0, 1) if pretrained.depthwise else (2, 3, 1, 0)
        shape = pretrained.kernel.transpose(self._axes).shape
        self.kernel_delta = self.add_weight(shape=shape, initializer="zeros", name="change", autocast=False)
        self.bias_delta = self.add_weight(
            shape=pretrained.bias.shape, initializer="zeros", name="shift", autocast=False
        )

    def call(self, x: Tensor) -> Tensor:
        pretrained = self.pretrained
        kernel = pretrained.kernel.transpose(self._axes)
        bias = pretrained.bias
        if self.trainable:
            kernel = self.kernel_delta * self.kernel_scale.transpose(self._axes) + kernel
            bias = self.bias_delta * BIAS_SCALE + bias
        kernel = ops.cast(kernel, x.dtype)
        bias = ops.cast(bias, x.dtype)
        if pretrained.kernel.shape[-1] == x.shape[1]:  # a matrix product is faster than a kernel as large as its input
            return ops.reshape(x, (-1, np.prod(x.shape[1:]))) @ ops.reshape(kernel, (-1, len(pretrained.bias))) + bias
        convolve = ops.depthwise_conv if pretrained.depthwise else ops.conv
        stride = pretrained.stride
        if stride == 1 or self.trainable:  # on a CPU, the gradient of a strided convolution is far slower than this
            x = convolve(x, kernel, 1, "same")
            x = x if stride == 1 else x[:, ::stride, ::stride]
        else:  # "same" would pad on the other side
            x = convolve(ops.pad(x, [[0, 0], [1, 0], [1, 0], [0, 0]]), kernel, stride, "valid")
        x = x + bias
        return x if pretrained.slope is None else _apply_prelu(x, pretrained.slope)

    def to_layer(self) -> Layer:
        kernel_delta, bias_delta = self.get_weights()
        kernel = self.pretrained.kernel + self.kernel_scale * kernel_delta.transpose(np.argsort(self._axes))
        return replace(self.pretrained, kernel=kernel, bias=self.pretrained.bias + BIAS_SCALE * bias_delta)


def apply_convolutions(pixels: Tensor, pretrained: Sequence[Layer], frozen_count: int, precision: str) -> Tensor:
    """Return the embeddings of uint8 RGB `pixels`. The first `frozen_count` layers of `pretrained` are frozen."""
    x = layers.Rescaling(1 / HALF_RANGE, -1)(pixels)
    inputs = []
    for index, layer in enumerate(pretrained):
        inputs.append(x)
        x = TunedConvolution(layer, trainable=index >= frozen_count, dtype=precision)(x)
        if layer.residual:
            x = layers.Add(dtype=precision)([x, inputs[-BLOCK_LAYERS]])
    return x


def _apply_prelu(x: Tensor, slope: Array) -> Tensor:
    """Apply a PReLU with fixed `slope` as one factor, so that its gradient is one multiplication."""
    half_gap, middle = (ops.cast(part / 2, x.dtype) for part in (1 - slope, 1 + slope))
    return x * ops.stop_gradient(ops.sign(x) * half_gap + middle)
