"""ONNX embedders: the rewriting of their graphs, and the entry of SFace."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from facecli.core.embedder_spec import Calibration, EmbedderSpec
from facecli.embedding.importers.onnx_file import load_graph
from facecli.embedding.lookup import complete_spec, find_embedder
from facecli.runtime.onnx_session import OnnxSession
from tests.helpers import run_expecting_error, save_image
from tests.tiny_embedder import write_embedder

SLOPES = np.array([0.25, -0.5, 1.5], np.float32).reshape(3, 1, 1)


def write_prelu_model(path, ir_version, **save_options):
    """Write a model that lists its weights as graph inputs, before its real input."""
    inputs = [
        helper.make_tensor_value_info("slopes", TensorProto.FLOAT, SLOPES.shape),
        helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, 3, 4, 4]),
    ]
    output = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    node = helper.make_node("PRelu", ["x", "slopes"], ["y"])
    graph = helper.make_graph([node], "prelu", inputs, [output], [numpy_helper.from_array(SLOPES, "slopes")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 9)], ir_version=ir_version)
    onnx.save(model, path, **save_options)


@pytest.mark.parametrize(
    ("ir_version", "save_options"), [(3, {}), (8, {}), (8, {"save_as_external_data": True, "size_threshold": 0})]
)
def test_rewritten_graph_has_constant_weights_and_equal_outputs(ir_version, save_options):
    write_prelu_model("prelu.onnx", ir_version, **save_options)
    serialized_model = load_graph(Path("prelu.onnx"), exact=False)
    graph = onnx.load_from_string(serialized_model).graph
    assert [graph_input.name for graph_input in graph.input] == ["x"]
    assert "PRelu" not in [node.op_type for node in graph.node]
    x = np.random.default_rng(0).normal(size=(1, 3, 4, 4))
    np.testing.assert_allclose(OnnxSession(serialized_model)(x)[0], np.where(x > 0, x, SLOPES * x), atol=1e-6)


@pytest.mark.parametrize("kept_byte_count", [0, 50])
def test_truncated_file_is_reported(hopper_image, kept_byte_count):
    path = Path(write_embedder("mine.onnx"))
    path.write_bytes(path.read_bytes()[:kept_byte_count])
    message = run_expecting_error("embed", save_image(hopper_image, "a.jpg"), "--embedder", path)
    assert "embedder mine: cannot be loaded as an ONNX model" in message


def test_sface_is_calibrated_and_matches_released_embeddings():
    embedder = find_embedder("sface")
    checksum = "0ba9fbfa01b5270c96627c4ef784da859931e02f04419c829e83484087c34e79"
    released_spec = EmbedderSpec("sface", checksum, "73e659e0b215c557", "cosine", Calibration(0.363))
    assert not embedder.preprocessing.refine  # face5 is non-commercial
    assert [1e-4, embedder.calibration.threshold] in embedder.calibration.impostor_scores
    assert complete_spec(released_spec) == released_spec
    assert complete_spec(released_spec, ["sface"]) == embedder.spec
