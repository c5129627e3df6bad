from pathlib import Path

import onnx
from onnx import TensorProto, helper


def write_embedder(path, grid=8, channels="RGB"):
    """Write an ONNX embedder whose output is the mean color of each cell of a `grid`×`grid` partition."""
    cell_shape = [112 // grid] * 2
    nodes = [helper.make_node("AveragePool", ["x"], ["y"], kernel_shape=cell_shape, strides=cell_shape)]
    value_infos = [
        helper.make_tensor_value_info(*arguments)
        for arguments in (("x", TensorProto.FLOAT, [1, 3, 112, 112]), ("y", TensorProto.FLOAT, None))
    ]
    graph = helper.make_graph(nodes, "tiny", value_infos[:1], value_infos[1:])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    Path(path).with_suffix(".toml").write_text(
        f'size = 112\nchannels = "{channels}"\nmean = 100\nscale = 100\n'
        'template = "arcface"\nmetric = "cosine"\nthreshold = 0.9\n'
    )
    return path
