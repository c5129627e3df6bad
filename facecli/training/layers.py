"""The layers that Keras lacks, and the blocks that the networks share."""

from collections.abc import Callable
from typing import Any, Self

import keras
import numpy as np
from keras import layers, ops

from facecli.core.records import Array

type Tensor = Any


def register_layer[T: type](stored_name: str) -> Callable[[T], T]:
    """Return a decorator that registers a layer class with Keras as `facecli>stored_name`.

    Keras derives both the stored class name and the default layer name, by which `--init` matches weights, from
    `__name__`. Setting it makes model files independent of the class's name in the source.
    """

    def register(layer_class: T) -> T:
        layer_class.__name__ = stored_name
        return keras.saving.register_keras_serializable("facecli")(layer_class)

    return register


def apply_conv_block(
    x: Tensor, width: int, kernel: int = 3, stride: int = 1, *, padding: str = "same", relu: bool = True
) -> Tensor:
    """Apply convolution and batch normalization. ONNX Runtime is fastest if `width` is a multiple of 16."""
    x = layers.Conv2D(width, kernel, stride, padding, use_bias=False, kernel_initializer="he_normal")(x)
    x = BatchNormalization(momentum=0.9)(x)
    return layers.ReLU()(x) if relu else x


def apply_residual_block(x: Tensor) -> Tensor:
    return layers.ReLU()(layers.Add()([x, apply_conv_block(apply_conv_block(x, x.shape[-1]), x.shape[-1], relu=False)]))


def merge_top_down(fine: Tensor, coarse: Tensor, width: int) -> Tensor:
    """Add the upsampled `coarse` feature map, which has twice the stride, to `fine`."""
    context = layers.UpSampling2D(interpolation="bilinear")(apply_conv_block(coarse, width, 1, relu=False))
    return layers.ReLU()(
        layers.Add()([fine if fine.shape[-1] == width else apply_conv_block(fine, width, 1, relu=False), context])
    )


def normalize_pixels(pixels: Tensor) -> Tensor:
    return layers.Rescaling(1 / 128, -1)(pixels)


def make_standardization_layer(embeddings: Array, deviation: float) -> layers.Layer:
    """Return a standardization layer. Keras's Normalization would export its mean as a second input."""
    return layers.Rescaling(1 / deviation, (-embeddings.mean(axis=0) / deviation).tolist())


def compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return ops.sum(values * mask) / ops.maximum(ops.sum(mask), 1.0)


def compute_l2_norm(embeddings: Tensor) -> Tensor:
    """Return the L2 norm along the last axis, with a finite gradient at zero."""
    return ops.sqrt(ops.sum(ops.square(embeddings), axis=-1) + 1e-6)


def sample_bilinear(maps: Tensor, coordinates: Tensor) -> Tensor:
    """Sample `maps` (B, H, W, C) at `coordinates` (B, N, 2), x and y in cells, and return shape (B, N, C).

    The result is zero outside the maps, and differentiable in both arguments."""
    count, height, width = ops.shape(maps)[:3]
    cells = ops.reshape(maps, (-1, maps.shape[-1]))
    first = ops.arange(count, dtype="int32")[:, None] * (height * width)
    # The leading axes are x or y, and the cell before or after: few large steps, each over a long last axis.
    position = ops.transpose(coordinates, (2, 0, 1))[:, None]
    last = ops.reshape(ops.cast(ops.stack([width, height]), "float32") - 1, (2, 1, 1, 1))
    neighbors = ops.stop_gradient(ops.floor(position)) + np.array([0, 1], "float32")[:, None, None]
    clamped = ops.minimum(ops.relu(neighbors), last)
    weights = (position - neighbors) * np.array([-1, 1], "float32")[:, None, None] + 1
    x_weights, y_terms = ops.split(weights * ops.cast(clamped == neighbors, "float32"), 2)
    column, row = ops.split(ops.cast(clamped, "int32"), 2)
    corners = ops.take(cells, first + ops.swapaxes(row, 0, 1) * width + column, axis=0)
    return ops.sum(corners * (x_weights * ops.swapaxes(y_terms, 0, 1))[..., None], axis=(0, 1))


def make_region_grid(size: int) -> Array:
    """Return the centers of size×size cells in row-major order, as x and y in [0, 1]."""
    steps = (np.arange(size, dtype="float32") + 0.5) / size
    return np.stack(np.meshgrid(steps, steps), axis=-1).reshape(-1, 2)


def sample_regions(maps: Tensor, regions: Tensor, size: int, stride: int) -> Tensor:
    """Sample a grid in each of `regions` (B, N, 4), in image pixels. Return shape (B·N, size, size, C)."""
    grid = make_region_grid(size)
    corner = regions[:, :, None, :2]
    extent = regions[:, :, None, 2:] - regions[:, :, None, :2]
    coordinates = ops.reshape((corner + extent * grid + 0.5) / stride - 0.5, (ops.shape(maps)[0], -1, 2))
    return ops.reshape(sample_bilinear(maps, coordinates), (-1, size, size, maps.shape[-1]))


@register_layer("BatchNormalization")
class BatchNormalization(layers.BatchNormalization):
    """Trains with TensorFlow's fused kernel, which Keras does not use and which saves a quarter of a CPU step."""

    def call(self, inputs: Tensor, training: bool | None = None, mask: None = None) -> Tensor:
        if not training or keras.backend.backend() != "tensorflow":
            return super().call(inputs, training)
        import tensorflow as tf

        statistics = self.moving_mean, self.moving_variance
        outputs, *updated = tf.compat.v1.nn.fused_batch_norm(
            inputs, self.gamma, self.beta, *statistics, self.epsilon, exponential_avg_factor=1 - self.momentum
        )
        for variable, value in zip(statistics, updated, strict=True):
            variable.assign(value)
        return outputs


@register_layer("RegionPool")
class RegionPool(layers.Layer):
    """Pools shared features over regions."""

    def __init__(self, size: int, stride: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.size = size
        self.stride = stride

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"size": self.size, "stride": self.stride}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = dict(config)
        return cls(config.pop("size"), config.pop("stride"), **config)

    def call(self, inputs: list[Tensor]) -> Tensor:
        return sample_regions(inputs[0], inputs[1], self.size, self.stride)

    def compute_output_shape(self, shapes: list[Any]) -> tuple[int | None, ...]:
        return None, self.size, self.size, shapes[0][-1]


@register_layer("PointVotes")
class PointVotes(layers.Layer):
    """Predicts each landmark, in [-1, 1], as a softmax-weighted mean of per-cell offsets."""

    def call(self, votes: Tensor) -> Tensor:
        size = votes.shape[1]
        count = votes.shape[-1] // 3
        steps = (np.arange(size, dtype="float32") + 0.5) / size * 2 - 1
        x, y = (axis.reshape(-1, 1) for axis in np.meshgrid(steps, steps))
        logits, x_offsets, y_terms = ops.split(ops.reshape(votes, (-1, size * size, 3 * count)), 3, axis=-1)
        weights = ops.softmax(logits, axis=1)
        return ops.stack(
            [ops.sum(weights * (cell + offset / size), axis=1) for cell, offset in ((x, x_offsets), (y, y_terms))],
            axis=-1,
        )


@register_layer("OffsetsFromRoots")
class OffsetsFromRoots(layers.Layer):
    """Takes K landmarks followed by G roots, and translates each group so that its mean is its root."""

    def __init__(self, groups: list[list[int]], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.groups = groups

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"groups": self.groups}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = dict(config)
        return cls(config.pop("groups"), **config)

    def call(self, coordinates: Tensor) -> Tensor:
        mixing_matrix = np.eye(coordinates.shape[1], dtype="float32")
        for root, group in enumerate(self.groups, len(mixing_matrix) - len(self.groups)):
            mixing_matrix[group] += mixing_matrix[root] - mixing_matrix[group].mean(axis=0)
        return ops.einsum("pq,bqd->bpd", mixing_matrix, coordinates)


@register_layer("SubtractMean")
class SubtractMean(layers.Layer):
    """Subtracts a fixed image, which is kept as a weight."""

    def build(self, shape: tuple[int, ...]) -> None:
        self.mean = self.add_weight(shape=shape[1:], initializer="zeros", trainable=False, name="mean")

    def call(self, pixels: Tensor) -> Tensor:
        return pixels - self.mean


@register_layer("NeuralTensor")
class NeuralTensor(layers.Layer):
    """K bilinear forms of a pair, plus a linear term (Socher et al., 2013), invariant to the pair's order."""

    def __init__(self, slices: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.slices = slices

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"slices": self.slices}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = dict(config)
        return cls(config.pop("slices"), **config)

    def build(self, shapes: list[tuple[int, ...]]) -> None:
        size = shapes[0][-1]
        self.tensor = self.add_weight(shape=(size, self.slices * size), initializer="glorot_uniform", name="tensor")
        self.tensor.assign(
            self.tensor / 4 + np.eye(size, self.slices * size)
        )  # the first slice starts as the dot product
        self.linear = self.add_weight(shape=(size, self.slices), initializer="glorot_uniform", name="linear")
        self.bias = self.add_weight(shape=(self.slices,), initializer="zeros", name="bias")

    def call(self, pair: list[Tensor]) -> Tensor:
        def compute_bilinear_forms(left: Tensor, right: Tensor) -> Tensor:
            return ops.sum(ops.reshape(left @ self.tensor, (-1, self.slices, left.shape[-1])) * right[:, None], axis=-1)

        first, second = pair
        return ops.tanh(
            (compute_bilinear_forms(first, second) + compute_bilinear_forms(second, first)) / 2
            + (first + second) @ self.linear
            + self.bias
        )


@register_layer("Distance")
class Distance(layers.Layer):
    def call(self, pair: list[Tensor]) -> Tensor:
        return compute_l2_norm(pair[0] - pair[1])[:, None]


@register_layer("RadialBasis")
class RadialBasis(layers.Layer):
    """exp(−gamma·distance²), with gamma learned."""

    def build(self, _shape: tuple[int, ...]) -> None:
        self.log_gamma = self.add_weight(shape=(1,), initializer="zeros", name="log_gamma")

    def call(self, distance: Tensor) -> Tensor:
        return ops.exp(-ops.exp(self.log_gamma) * ops.square(distance))
