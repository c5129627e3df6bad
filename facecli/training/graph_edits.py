"""Small helpers for editing an exported ONNX graph."""

import onnx
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from facecli.core.records import Array


def find_nodes(graph: GraphProto, operator: str) -> list[NodeProto]:
    return [node for node in graph.node if node.op_type == operator]


def add_constant(graph: GraphProto, name: str, values: Array) -> str:
    graph.initializer.append(numpy_helper.from_array(values, name))
    return name


def insert_node_before(
    graph: GraphProto, next_node: NodeProto, operator: str, inputs: list[str], **attributes: object
) -> str:
    """Insert a node before `next_node`, and return the name of its output."""
    name = f"{operator}_{len(graph.node)}"
    graph.node.insert(
        list(graph.node).index(next_node),
        helper.make_node(operator, inputs, [name], name, None, None, None, **attributes),
    )
    return name


def prune_graph(model: ModelProto) -> ModelProto:
    """Return `model` without the nodes that no output depends on."""
    del model.graph.value_info[:]
    inputs, outputs = (
        [value_info.name for value_info in value_infos] for value_infos in (model.graph.input, model.graph.output)
    )
    return onnx.utils.Extractor(model).extract_model(inputs, outputs)
