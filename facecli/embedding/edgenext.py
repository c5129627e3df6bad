"""The EdgeNeXt architecture (Maaz et al., 2022), written once for ONNX graphs and for Keras.

Feature maps have shape (N, H, W, C). The parameters have timm's names, and their shapes give the depths and widths.
"""

from collections.abc import Sequence
from typing import Any, Protocol

from facecli.core.records import Array

type Parameters = dict[str, Array]
type Tensor = Any

INPUT_SIZE = 112
STAGE_SIZES = (28, 14, 7, 3)  # the height and width of each stage's feature map
HALF_PIXEL_RANGE = 127.5  # the first layer's input is (pixel - 127.5) / 127.5
LAYER_NORM_EPSILON = 1e-6


class Operators(Protocol):
    """The operations of a backend. A `layer` names the parameters `{layer}.weight` and `{layer}.bias`."""

    parameters: Parameters

    def get_parameter(self, name: str) -> Tensor: ...
    def normalize_pixels(self, pixels: Tensor) -> Tensor: ...
    def linear(self, x: Tensor, layer: str) -> Tensor: ...
    def depthwise_conv(self, x: Tensor, layer: str) -> Tensor: ...
    def layer_norm(self, x: Tensor, layer: str) -> Tensor: ...
    def gelu(self, x: Tensor) -> Tensor: ...
    def softmax(self, x: Tensor) -> Tensor: ...
    def l2_normalize(self, x: Tensor) -> Tensor: ...
    def add(self, x: Tensor, y: Tensor) -> Tensor: ...
    def multiply(self, x: Tensor, y: Tensor) -> Tensor: ...
    def matmul(self, x: Tensor, y: Tensor) -> Tensor: ...
    def mean(self, x: Tensor, axes: Sequence[int]) -> Tensor: ...
    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor: ...
    def transpose(self, x: Tensor, axes: Sequence[int]) -> Tensor: ...
    def crop(self, x: Tensor, size: int) -> Tensor: ...
    def split(self, x: Tensor, sizes: Sequence[int], axis: int) -> list[Tensor]: ...
    def concatenate(self, parts: Sequence[Tensor]) -> Tensor: ...


def list_blocks(parameters: Parameters, stage: int) -> list[str]:
    """Return the names of the residual blocks of `stage`, in order."""
    block_count = sum(name.startswith(f"stages.{stage}.") and name.endswith("fc1.bias") for name in parameters)
    return [f"stages.{stage}.blocks.{index}" for index in range(block_count)]


def run_edgenext(operators: Operators, pixels: Tensor) -> Tensor:
    """Return the embeddings, shape (N, D), of uint8 RGB `pixels`, shape (N, 112, 112, 3)."""
    patches = _extract_patches(operators, pixels, STAGE_SIZES[0], INPUT_SIZE // STAGE_SIZES[0], 3)
    x = operators.layer_norm(operators.linear(operators.normalize_pixels(patches), "stem.0"), "stem.1")
    for stage, size in enumerate(STAGE_SIZES):
        if stage:
            x = _downsample(operators, x, stage)
        for block in list_blocks(operators.parameters, stage):
            if f"{block}.conv_dw.weight" in operators.parameters:
                mixed = operators.depthwise_conv(x, f"{block}.conv_dw")
            else:
                mixed = _add_attention(operators, _convolve_multiscale(operators, x, block), block, size)
            hidden = operators.linear(operators.layer_norm(mixed, f"{block}.norm"), f"{block}.mlp.fc1")
            x = operators.add(x, operators.linear(operators.gelu(hidden), f"{block}.mlp.fc2"))
    return operators.linear(operators.layer_norm(operators.mean(x, (1, 2)), "head.norm"), "head.fc")


def _get_channel_count(operators: Operators, layer: str) -> int:
    return len(operators.parameters[f"{layer}.bias"])


def _extract_patches(operators: Operators, x: Tensor, grid_size: int, patch_size: int, channel_count: int) -> Tensor:
    """Flatten non-overlapping patches, so that a convolution whose stride is its kernel size is a linear layer."""
    x = operators.reshape(x, (-1, grid_size, patch_size, grid_size, patch_size * channel_count))
    x = operators.transpose(x, (0, 1, 3, 2, 4))
    return operators.reshape(x, (-1, grid_size, grid_size, patch_size**2 * channel_count))


def _downsample(operators: Operators, x: Tensor, stage: int) -> Tensor:
    layer = f"stages.{stage}.downsample"
    size = STAGE_SIZES[stage]
    if STAGE_SIZES[stage - 1] > 2 * size:
        x = operators.crop(x, 2 * size)
    x = operators.layer_norm(x, f"{layer}.0")
    patches = _extract_patches(operators, x, size, 2, _get_channel_count(operators, f"{layer}.0"))
    return operators.linear(patches, f"{layer}.1")


def _convolve_multiscale(operators: Operators, x: Tensor, block: str) -> Tensor:
    """Convolve each group of channels together with the previous group's result. The last group is unchanged."""
    layers = sorted({name.rpartition(".")[0] for name in operators.parameters if name.startswith(f"{block}.convs.")})
    sizes = [_get_channel_count(operators, layer) for layer in layers]
    *groups, last_group = operators.split(x, [*sizes, _get_channel_count(operators, f"{block}.norm") - sum(sizes)], 3)
    results: list[Tensor] = []
    for group, layer in zip(groups, layers, strict=True):
        results.append(operators.depthwise_conv(operators.add(results[-1], group) if results else group, layer))
    return operators.concatenate([*results, last_group])


def _add_attention(operators: Operators, x: Tensor, block: str, size: int) -> Tensor:
    """Add cross-covariance attention, in which channels attend to channels, to `x`, shape (N, size, size, C)."""
    channel_count = _get_channel_count(operators, f"{block}.norm")
    head_count = len(operators.parameters[f"{block}.xca.temperature"])
    tokens = operators.reshape(x, (-1, size**2, channel_count))
    if f"{block}.pos_embd" in operators.parameters:
        tokens = operators.add(tokens, operators.get_parameter(f"{block}.pos_embd"))
    projected = operators.linear(operators.layer_norm(tokens, f"{block}.norm_xca"), f"{block}.xca.qkv")
    heads_shape = (-1, 3 * head_count, channel_count // head_count, size**2)
    heads = operators.reshape(operators.transpose(projected, (0, 2, 1)), heads_shape)
    queries, keys, values = operators.split(heads, [head_count] * 3, 1)
    keys = operators.transpose(operators.l2_normalize(keys), (0, 1, 3, 2))
    similarities = operators.matmul(operators.l2_normalize(queries), keys)
    weights = operators.softmax(operators.multiply(similarities, operators.get_parameter(f"{block}.xca.temperature")))
    attended = operators.reshape(operators.matmul(weights, values), (-1, channel_count, size**2))
    update = operators.linear(operators.transpose(attended, (0, 2, 1)), f"{block}.xca.proj")
    return operators.reshape(operators.add(tokens, update), (-1, size, size, channel_count))
