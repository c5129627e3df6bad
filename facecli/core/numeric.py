"""Elementwise numeric functions."""

import numpy as np

from facecli.core.records import Array


def sigmoid(logits: Array) -> Array:
    return 1 / (1 + np.exp(-np.maximum(logits, -30.0, dtype=float)))


def round_for_output(values: Array, decimals: int = 2) -> Array:
    """Round `values` to the precision of a CSV, so that faces read back from one give the same results."""
    return values.astype(float).round(decimals) + 0.0
