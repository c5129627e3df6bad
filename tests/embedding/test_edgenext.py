"""EdgeNeXt: importing EdgeFace's checkpoints and quantization."""

import os
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path

import numpy as np

from facecli.embedding import edgenext_graph
from facecli.embedding.importers import edgeface
from facecli.embedding.importers.pytorch_checkpoint import read_state_dict
from facecli.runtime.onnx_session import OnnxSession
from facecli.training.quantization.edgenext import quantize_parameters
from tests.edgenext_samples import TIMM_OUTPUTS, make_random_crops, make_state_dict, make_test_pattern


class StorageReference(str):
    """A storage key, which the pickler writes as a persistent ID, as `torch.save` does."""


class SavedTensor:
    def __init__(self, storage_key, tensor):
        strides = tuple(stride // tensor.itemsize for stride in tensor.strides)
        self._arguments = StorageReference(storage_key), 0, tensor.shape, strides, False, OrderedDict()

    def __reduce__(self):
        return os.mkdir, self._arguments  # in place of torch's constructor; loading the pickle would call it


def write_checkpoint(path, state):
    with zipfile.ZipFile(path, "w") as archive:
        with archive.open("model/data.pkl", "w") as file:
            pickler = pickle.Pickler(file, protocol=2)
            pickler.persistent_id = lambda value: (
                ("storage", str(value), "cpu", 7) if isinstance(value, StorageReference) else None
            )
            pickler.dump(OrderedDict((name, SavedTensor(key, state[name])) for key, name in enumerate(state)))
        for key, tensor in enumerate(state.values()):
            archive.writestr(f"model/data/{key}", tensor.astype("<f4").tobytes())
    return Path(path)


def test_checkpoint_is_read_without_calling_what_its_pickle_names():
    state = make_state_dict()
    np.testing.assert_equal(read_state_dict(write_checkpoint("model.pt", state)), state)


def test_imported_network_matches_timm():
    graph = edgeface.load_graph(write_checkpoint("model.pt", make_state_dict()), exact=True)
    np.testing.assert_allclose(OnnxSession(graph)(make_test_pattern())[0][0], TIMM_OUTPUTS, atol=2e-4)


def test_quantized_graph_approximates_float_graph_and_stores_its_parameters():
    crops = make_random_crops(24)
    parameters = edgeface.convert_state_dict(make_state_dict())
    (expected,) = OnnxSession(edgenext_graph.build_graph(parameters))(crops)
    quantized_graph = edgenext_graph.build_graph(quantize_parameters(parameters, crops))
    restored_graph = edgenext_graph.build_graph(edgenext_graph.read_parameters(quantized_graph))
    for graph in quantized_graph, restored_graph:
        error = np.linalg.norm(OnnxSession(graph)(crops)[0] - expected)
        assert 0 < error < 0.15 * np.linalg.norm(expected - expected.mean(axis=0))
