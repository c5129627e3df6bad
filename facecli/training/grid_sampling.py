"""An ONNX graph rewrite that makes the detector's second stage faster with the same weights."""

from functools import partial

import numpy as np
import onnx
from onnx import TensorProto, helper

from facecli.detection.two_stage import STRIDES
from facecli.training.graph_edits import add_constant, find_nodes, insert_node_before, prune_graph
from facecli.training.layers import make_region_grid


def rewrite_with_grid_sample(serialized_graph: bytes, size: int) -> bytes:
    """Replace the seventy nodes that Keras exports for `size`×`size` region pooling with ONNX's GridSample."""
    graph = (model := onnx.load_from_string(serialized_graph)).graph
    consumer = next(
        node for node in find_nodes(graph, "Conv") if helper.get_node_attr_value(node, "kernel_shape") == [1, 1]
    )
    add_node = partial(insert_node_before, graph, consumer)
    make_constant = partial(add_constant, graph)
    _, features, regions = (graph_input.name for graph_input in graph.input)
    # Each grid point is a linear combination of its region's two corners.
    grid_fractions = make_region_grid(size)[None] * np.eye(2, dtype=np.float32)[:, None]
    corner_weights = np.concatenate([np.eye(2, dtype=np.float32)[:, None] - grid_fractions, grid_fractions]).reshape(
        4, -1
    )
    grid = add_node("MatMul", [regions, make_constant("mixture", corner_weights)])
    grid = add_node("Reshape", [grid, make_constant("grid_shape", np.array([1, -1, size * size, 2]))])
    # GridSample's coordinates range from -1 to 1 between the outer edges of the feature map.
    feature_map_size = add_node(
        "Cast",
        [add_node("Gather", [add_node("Shape", [features]), make_constant("x_and_y", np.array([2, 1]))])],
        to=TensorProto.FLOAT,
    )
    half_extent = add_node(
        "Mul", [feature_map_size, make_constant("half_stride", np.array(STRIDES[0] / 2, np.float32))]
    )
    grid = add_node(
        "Div", [add_node("Add", [grid, make_constant("half_pixel", np.array(0.5, np.float32))]), half_extent]
    )
    grid = add_node("Sub", [grid, make_constant("one", np.array(1, np.float32))])
    pooled = add_node("GridSample", [add_node("Transpose", [features], perm=[0, 3, 1, 2]), grid])
    channel_count = graph.input[1].type.tensor_type.shape.dim[-1].dim_value
    pooled = add_node("Reshape", [pooled, make_constant("pooled_shape", np.array([channel_count, -1, size, size]))])
    consumer.input[0] = add_node("Transpose", [pooled], perm=[1, 0, 2, 3])
    return prune_graph(model).SerializeToString()
