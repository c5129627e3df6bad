"""Saving, loading and ONNX export of Keras networks."""

import tempfile
from pathlib import Path
from typing import Any

import keras
import numpy as np

# A private API, because it accepts an open h5 file. `keras.saving.save_model` and `Model.load_weights` open the file
# themselves, with locks that some file systems reject, and crash on a full disk. A temporary file can have both faults.
from keras.src.legacy.saving import legacy_h5_format

from facecli.core.errors import FacecliError
from facecli.io.arrays import open_h5, open_h5_for_writing, read_h5_group, translate_format_errors
from facecli.io.atomic import atomic_path
from facecli.io.model_file import ModelFile, add_model
from facecli.training.stderr_suppression import suppress_stderr


def to_onnx(network: keras.Model) -> bytes:
    """Export `network` as a serialized ONNX model with float32 inputs."""
    signature = [
        keras.InputSpec(shape=input_tensor.shape, dtype="float32", name=input_tensor.name)
        for input_tensor in network.inputs
    ]
    with tempfile.TemporaryDirectory() as directory, suppress_stderr():
        # Keras exports only a network that has been called.
        network(
            [
                np.zeros([1, *(size or 64 for size in input_tensor.shape[1:])], "float32")
                for input_tensor in network.inputs
            ]
        )
        path = Path(directory, "network.onnx")
        network.export(str(path), "onnx", False, [signature] if len(signature) > 1 else signature, opset_version=17)
        return path.read_bytes()


def save_model(path: Path, network: keras.Model, model: ModelFile) -> None:
    """Atomically write `network` in Keras's h5 format, together with the record `model`."""
    with atomic_path(path) as temporary_path, suppress_stderr():
        with open_h5_for_writing(temporary_path) as (file, _):
            legacy_h5_format.save_model_to_hdf5(network, file, include_optimizer=False)
        add_model(temporary_path, model)


def load_weights(network: keras.Model, path: Path) -> None:
    """Load the weights whose layer names and shapes match. Nothing else in `path` is used, so it cannot run code."""
    initial_weights = network.get_weights()
    with translate_format_errors(path, "a model's h5 file"), suppress_stderr(), open_h5(path) as file:
        _check_groups(path, file)
        legacy_h5_format.load_weights_from_hdf5_group_by_name(file.get("model_weights", file), network, True)
    loaded_count = sum(
        old.size
        for old, new in zip(initial_weights, network.get_weights(), strict=True)
        if not np.array_equal(old, new)
    )
    if loaded_count < network.count_params() / 20:
        raise FacecliError(
            f"{path}: its weights do not fit this architecture; `inspect-data` shows its training options"
        )


def _check_groups(path: Path, group: Any) -> None:
    arrays = read_h5_group(path, group)  # rejects external links and oversized arrays
    for name in set(group) - set(arrays):
        _check_groups(path, group[name])
