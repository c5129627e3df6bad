"""Import EdgeFace (George et al., 2024): a PyTorch state dict of timm's EdgeNeXt."""

import re
from pathlib import Path

import numpy as np

from facecli.core.records import Array
from facecli.embedding.edgenext import STAGE_SIZES, Parameters
from facecli.embedding.edgenext_graph import build_graph
from facecli.embedding.importers.pytorch_checkpoint import read_state_dict

FOURIER_FEATURE_COUNT = 32  # for each image axis
FOURIER_TEMPERATURE = 10_000.0


def load_graph(path: Path, *, exact: bool) -> bytes:
    """Return a float graph regardless of `exact`, because these networks are the teachers and the baselines."""
    return build_graph(load_backbone(path))


def load_backbone(path: Path) -> Parameters:
    return convert_state_dict(read_state_dict(path))


def convert_state_dict(state: dict[str, Array]) -> Parameters:
    """Return the parameters of `edgenext.run_edgenext`, which compute the same function as timm's `state`."""
    state = _merge_low_rank_factors({name.removeprefix("model."): tensor for name, tensor in state.items()})
    _fold_layer_scales(state)
    _precompute_position_embeddings(state)
    return {name: _convert_layout(name, tensor).astype(np.float32) for name, tensor in state.items()}


def _merge_low_rank_factors(state: dict[str, Array]) -> dict[str, Array]:
    """Multiply each pair of factors, so that every EdgeFace model has the same layers."""
    merged = {}
    for name, tensor in state.items():
        if name.endswith(".linear2.weight"):
            tensor = tensor @ state[name.replace("linear2", "linear1")]
        if ".linear1." not in name:
            merged[name.replace(".linear2", "")] = tensor
    return merged


def _fold_layer_scales(state: dict[str, Array]) -> None:
    """Multiply each residual branch's per-channel scale into its last linear layer, in place."""
    for name in [name for name in state if ".gamma" in name]:
        scale = state.pop(name)
        layer = name.replace("gamma_xca", "xca.proj").replace("gamma", "mlp.fc2")
        state[f"{layer}.weight"] = state[f"{layer}.weight"] * scale[:, None]
        state[f"{layer}.bias"] = state[f"{layer}.bias"] * scale


def _precompute_position_embeddings(state: dict[str, Array]) -> None:
    """Replace each projection of Fourier features by its result, shape (H·W, C), in place. The input size is fixed."""
    for block in [name.removesuffix(".token_projection.bias") for name in state if "token_projection.bias" in name]:
        size = STAGE_SIZES[int(block.split(".")[1])]
        feature_indices = np.arange(FOURIER_FEATURE_COUNT)
        wavelengths = FOURIER_TEMPERATURE ** (2 * (feature_indices // 2) / FOURIER_FEATURE_COUNT)
        angles = 2 * np.pi * np.arange(1, size + 1)[:, None] / size / wavelengths
        axis_features = np.where(feature_indices % 2, np.cos(angles), np.sin(angles))
        features = np.hstack([axis_features.repeat(size, axis=0), np.tile(axis_features, (size, 1))])
        kernel = state.pop(f"{block}.token_projection.weight")[:, :, 0, 0]
        state[block] = features @ kernel.T + state.pop(f"{block}.token_projection.bias")


def _convert_layout(name: str, tensor: Array) -> Array:
    """Put the output channels last: (inputs, outputs) for a linear layer, (K, K, C) for a depthwise convolution."""
    if not name.endswith(".weight") or tensor.ndim == 1:
        return tensor
    if not re.search(r"conv_dw|convs", name):
        return np.moveaxis(tensor, 1, -1).reshape(len(tensor), -1).T
    # Taps that are further from the center than the feature map is wide read only padding.
    unused = max(0, tensor.shape[-1] // 2 - (STAGE_SIZES[int(name.split(".")[1])] - 1))
    used = slice(unused, tensor.shape[-1] - unused)
    return tensor[:, 0, used, used].transpose(1, 2, 0)
