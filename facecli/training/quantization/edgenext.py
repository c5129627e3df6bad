"""Static 8-bit quantization of EdgeNeXt's linear layers.

A few channels of each input have a far larger range than the others. Part of that range is moved into the weights, as
in SmoothQuant (Xiao et al., 2023). Each weight's rounding error is then compensated in the weights that are not yet
rounded, as in GPTQ (Frantar et al., 2023).
"""

from dataclasses import dataclass
from itertools import batched

import numpy as np
from scipy.linalg import cholesky

from facecli.core.records import Array
from facecli.embedding.edgenext import INPUT_SIZE, Parameters, run_edgenext
from facecli.embedding.edgenext_graph import OnnxOperators
from facecli.runtime.onnx_graph import MAX_QUANTIZED_WEIGHT
from facecli.runtime.onnx_session import OnnxSession

FLOAT_LAYERS = ("stem.0",)  # its matrix product is too small to gain from quantization
LAYER_NORM_BEFORE = {"mlp.fc1": "norm", "xca.qkv": "norm_xca"}  # which can apply the input gain at no cost
RANGE_QUANTILE = 0.95  # of the calibration crops, the fraction that has no clipped value at each end of a range
MIN_RELATIVE_RANGE = 0.05  # of the mean, so that a dead channel gets no huge gain
DAMPING = 0.1  # added to the diagonal of an input covariance, as a fraction of its mean
CALIBRATION_BATCH_SIZE = 16


@dataclass
class _InputStatistics:
    """Statistics of one linear layer's input, with C channels, on N calibration crops."""

    minima: Array  # (N, C)
    maxima: Array  # (N, C)
    mean: Array  # (C,)
    covariance: Array  # (C, C)


def quantize_parameters(parameters: Parameters, calibration_crops: Array) -> Parameters:
    """Return `parameters` with quantized linear layers. `calibration_crops` are some hundred aligned uint8 crops."""
    quantized = dict(parameters)
    for layer, statistics in _measure_inputs(parameters, calibration_crops).items():
        gain = _compute_input_gain(parameters[f"{layer}.weight"], statistics)
        quantized |= _apply_input_gain(parameters, layer, gain)
        weight = parameters[f"{layer}.weight"] / gain[:, None]
        weight_scale = np.maximum(abs(weight).max(axis=0), 1e-12) / MAX_QUANTIZED_WEIGHT
        integers = _round_with_compensation(weight / weight_scale, statistics.covariance * np.outer(gain, gain))
        mean_error = (statistics.mean * gain) @ (weight - integers * weight_scale)
        low = min(0.0, np.quantile((statistics.minima * gain).min(axis=1), 1 - RANGE_QUANTILE))
        high = max(1e-6, np.quantile((statistics.maxima * gain).max(axis=1), RANGE_QUANTILE))
        input_scale = (high - low) / 255
        quantized |= {
            f"{layer}.weight": integers,
            f"{layer}.weight_scale": weight_scale,
            f"{layer}.bias": parameters[f"{layer}.bias"] + mean_error,
            f"{layer}.input_scale": np.array(input_scale),
            f"{layer}.input_zero_point": np.array(round(-low / input_scale), np.uint8),
        }
    return quantized


def _measure_inputs(parameters: Parameters, crops: Array) -> dict[str, _InputStatistics]:
    operators = OnnxOperators(parameters)
    run_edgenext(operators, "pixels")
    tensors = {layer: tensor for layer, tensor in operators.linear_inputs.items() if layer not in FLOAT_LAYERS}
    session = OnnxSession(operators.builder.serialize(INPUT_SIZE, list(tensors.values())), name="the embedder")
    summaries: dict[str, list[tuple[Array, Array, Array]]] = {layer: [] for layer in tensors}
    second_moments: dict[str, Array] = {}
    for batch in batched(crops, CALIBRATION_BATCH_SIZE, strict=False):
        for layer, values in zip(tensors, session(np.array(batch)), strict=True):
            tokens = values.reshape(len(batch), -1, values.shape[-1])
            summaries[layer].append((tokens.min(axis=1), tokens.max(axis=1), tokens.mean(axis=1)))
            rows = tokens.reshape(-1, tokens.shape[-1])
            second_moments[layer] = second_moments.get(layer, 0) + rows.T @ rows / (tokens.shape[1] * len(crops))
    statistics = {}
    for layer, layer_summaries in summaries.items():
        minima, maxima, means = map(np.concatenate, zip(*layer_summaries, strict=True))
        mean = means.mean(axis=0)
        statistics[layer] = _InputStatistics(minima, maxima, mean, second_moments[layer] - np.outer(mean, mean))
    return statistics


def _compute_input_gain(weight: Array, statistics: _InputStatistics) -> Array:
    """Return the factor for each input channel that divides its range equally between the input and `weight`."""
    input_range = np.maximum(-statistics.minima, statistics.maxima).max(axis=0)
    weight_range = (abs(weight) / np.maximum(abs(weight).max(axis=0), 1e-12)).max(axis=1)
    input_range, weight_range = (
        np.maximum(ranges, MIN_RELATIVE_RANGE * ranges.mean() + 1e-12) for ranges in (input_range, weight_range)
    )
    return np.asarray(np.sqrt(weight_range / input_range))


def _apply_input_gain(parameters: Parameters, layer: str, gain: Array) -> Parameters:
    """Return the parameters that multiply the input of `layer` by `gain`."""
    for suffix, norm_suffix in LAYER_NORM_BEFORE.items():
        if layer.endswith(suffix):
            norm = layer.removesuffix(suffix) + norm_suffix
            return {name: parameters[name] * gain for name in (f"{norm}.weight", f"{norm}.bias")}
    return {f"{layer}.input_gain": gain}


def _round_with_compensation(weight: Array, covariance: Array) -> Array:
    """Round `weight`, shape (inputs, outputs), to int8, with little output error for inputs of this `covariance`."""
    damped = covariance + (DAMPING * np.diag(covariance).mean() + 1e-12) * np.eye(len(covariance))
    # With damped = upper @ upper.T, row i of upper.T @ error is the output error that only rows 0 to i contribute to.
    upper = cholesky(damped[::-1, ::-1], lower=True)[::-1, ::-1]
    feedback = np.ascontiguousarray((upper / np.diag(upper)).T, np.float32)
    integers = np.empty(weight.shape, np.int8)
    errors = np.empty(weight.shape, np.float32)
    for index, row in enumerate(weight):
        compensated = row + feedback[index, :index] @ errors[:index]
        integers[index] = compensated.round().clip(-MAX_QUANTIZED_WEIGHT, MAX_QUANTIZED_WEIGHT)
        errors[index] = row - integers[index]
    return integers
