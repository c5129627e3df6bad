"""Quantization of a detector's exported graph, to uint8 input and 8-bit convolutions."""

import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
from onnx import GraphProto, helper, numpy_helper
from onnxruntime.quantization import QuantType, quantize_static

from facecli.core.records import Array
from facecli.training.graph_edits import add_constant, find_nodes, prune_graph
from facecli.training.stderr_suppression import suppress_stderr

PIXELS_PER_CELL = 4  # ONNX Runtime's fast kernels need a multiple of 4 channels
CENTERED_INPUT = "centred_pixels"


def quantize_graph(graph: bytes, examples: Iterable[Sequence[Array]]) -> bytes:
    """Quantize `graph`, which must center its input, then apply two 3×3 convolutions of stride 2.

    `examples` are the calibration inputs."""
    model = onnx.load_from_string(graph)
    names = [input_info.name for input_info in model.graph.input]
    _fix_upsampling(model.graph)
    _pack_pixels(model.graph)
    feeds = ({name: part.astype(np.float32) for name, part in zip(names, example, strict=True)} for example in examples)
    input_quantization = {"scale": np.array(1 / 128, np.float32), "zero_point": np.array(128, np.uint8)}
    with tempfile.TemporaryDirectory() as directory, suppress_stderr():
        path = Path(directory, "network.onnx")
        quantize_static(
            prune_graph(model),
            path,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            per_channel=True,
            reduce_range=True,  # full-range weights overflow on x86 without VNNI
            activation_type=QuantType.QUInt8,
            nodes_to_quantize=_list_backbone_nodes(model.graph),
            extra_options={"TensorQuantOverrides": {CENTERED_INPUT: [input_quantization]}},
        )
        model = onnx.load(path)
    _convert_input_to_uint8(model.graph)
    return prune_graph(model).SerializeToString()


def _fix_upsampling(graph: GraphProto) -> None:
    """Replace the dozen nodes with which Keras computes each upsampled size by a constant scale."""
    scales = add_constant(graph, "double", np.array([1, 1, 2, 2], np.float32))
    for node in find_nodes(graph, "Resize"):
        node.input[1:] = "", scales


def _pack_pixels(graph: GraphProto) -> None:
    """Rewrite the first convolution to read cells of four pixels and write cells of two, which the second reads."""
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    first, second, *_ = find_nodes(graph, "Conv")
    for node, count in (first, PIXELS_PER_CELL), (second, PIXELS_PER_CELL // 2):
        kernel = constants[node.input[1]]
        node.input[1] = add_constant(graph, f"kernel_{count}", _pack_kernel(kernel, count))
        if len(node.input) > 2:  # the export omits an all-zero bias
            bias = constants[node.input[2]]
            node.input[2] = add_constant(graph, f"bias_{count}", np.tile(bias, count // 2))
        del node.attribute[:]
        node.attribute.extend([helper.make_attribute("strides", [2, 1]), helper.make_attribute("pads", [0, 0, 1, 1])])
    transpose_node = next(node for node in graph.node if node.output[0] == first.input[0])
    shape = add_constant(graph, "packed_shape", np.array([0, 0, -1, 3 * PIXELS_PER_CELL], np.int64))
    packing = helper.make_node("Reshape", [transpose_node.input[0], shape], ["packed_pixels"], "pack")
    transpose_node.input[0] = packing.output[0]
    transpose_node.output[0] = CENTERED_INPUT
    first.input[0] = CENTERED_INPUT
    graph.node.insert(list(graph.node).index(transpose_node), packing)


def _pack_kernel(kernel: Array, count: int) -> Array:
    """Convert a 3×3 `kernel` of stride 2 to read two cells of `count` pixels and write one of half as many."""
    outputs, inputs = kernel.shape[:2]
    packed = np.zeros((count // 2, outputs, inputs, 3, 2 * count), np.float32)
    for index, part in enumerate(packed):
        part[..., 2 * index : 2 * index + 3] = kernel
    return np.moveaxis(packed.reshape(-1, inputs, 3, 2, count), 4, 1).reshape(-1, count * inputs, 3, 2)


def _list_backbone_nodes(graph: GraphProto) -> list[str]:
    """Return the names of the convolutions and the nodes between them. Coordinate arithmetic stays in floats."""
    node_names: dict[str, str] = {}
    for node in graph.node:
        if node.op_type == "Conv" or (node.op_type in ("Relu", "Add", "Resize") and node.input[0] in node_names):
            node_names[node.output[0]] = node.name
    return list(node_names.values())


def _convert_input_to_uint8(graph: GraphProto) -> None:
    """Remove the centering and quantization of the input, which together are the identity."""
    next(node for node in graph.node if node.name == "pack").input[0] = graph.input[0].name
    graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.UINT8
    quantize_node = next(node for node in find_nodes(graph, "QuantizeLinear") if node.input[0] == CENTERED_INPUT)
    quantize_node.CopyFrom(helper.make_node("Identity", [CENTERED_INPUT], quantize_node.output))
