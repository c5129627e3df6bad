"""An ONNX file, rewritten to an equivalent graph that ONNX Runtime can optimize."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

MIN_IR_VERSION = 4  # earlier versions require every initializer to be a graph input


def load_graph(path: Path, *, exact: bool) -> bytes | Path:
    try:
        model = onnx.load(path, format="protobuf")
        _freeze_initializers(model)
        nodes = list(_expand_prelu_nodes(model.graph))
        del model.graph.node[:]
        model.graph.node.extend(nodes)
        return model.SerializeToString()
    except Exception:  # ONNX Runtime reports a damaged file, and can read a model above protobuf's limit of 2 GB
        return path


def _freeze_initializers(model: onnx.ModelProto) -> None:
    """Remove the weights from the graph's inputs. A caller may override an input, so it is never folded or packed."""
    initializer_names = {tensor.name for tensor in model.graph.initializer}
    inputs = [graph_input for graph_input in model.graph.input if graph_input.name not in initializer_names]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, MIN_IR_VERSION)


def _expand_prelu_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    """Yield the nodes of `graph`, with PRelu(x, slope) replaced by x + (1 − slope) × Relu(−x).

    ONNX Runtime's PRelu needs another memory layout than its convolutions, and takes half of SFace's time. A Mul by one
    value per channel keeps the layout, and is fused with the next node. New constants are added to `graph.initializer`.
    """
    float_tensors = {tensor.name: tensor for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT}
    for node in graph.node:
        if node.op_type != "PRelu" or node.input[1] not in float_tensors:
            yield node
            continue
        x, slopes_name = node.input
        slopes = numpy_helper.to_array(float_tensors[slopes_name])
        signs, gains, negated, rectified, correction = (
            f"{node.output[0]}/prelu_{part}" for part in ("signs", "gains", "negated", "rectified", "correction")
        )
        graph.initializer.append(numpy_helper.from_array(np.full_like(slopes, -1), signs))
        graph.initializer.append(numpy_helper.from_array(np.asarray(1 - slopes), gains))
        yield helper.make_node("Mul", [x, signs], [negated])
        yield helper.make_node("Relu", [negated], [rectified])
        yield helper.make_node("Mul", [rectified, gains], [correction])
        yield helper.make_node("Add", [correction, x], node.output)
