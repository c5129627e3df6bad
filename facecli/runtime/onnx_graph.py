"""Building ONNX graphs from bare weights."""

from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from facecli.core.records import Array

RUNTIME_DOMAIN = "com.microsoft"  # of ONNX Runtime's own fused operators
MAX_QUANTIZED_WEIGHT = 63  # on x86 without VNNI, the sum of two products must fit in 16 bits


class GraphBuilder:
    """Nodes are added in order. Operands are names of earlier results, or arrays to be stored as constants."""

    def __init__(self) -> None:
        self._nodes: list[Any] = []
        self._constants: list[Any] = []

    def add(self, operator: str, *operands: str | Array, **attributes: Any) -> str:
        names = [operand if isinstance(operand, str) else self.add_constant(operand) for operand in operands]
        result = f"{operator}{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, names, [result], **attributes))
        return result

    def add_channels_first_input(self) -> str:
        """Return the input pixels as floats of shape (N, 3, H, W)."""
        planes = self.add("Transpose", "pixels", perm=[0, 3, 1, 2])
        return self.add("Cast", planes, to=TensorProto.FLOAT)

    def serialize(self, size: int | None, outputs: list[str]) -> bytes:
        """Return the ONNX model. Its input `pixels` is uint8 (N, size, size, 3); None allows any size."""
        pixels = helper.make_tensor_value_info("pixels", TensorProto.UINT8, ["n", size or "h", size or "w", 3])
        results = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
        graph = helper.make_graph(self._nodes, "facecli", [pixels], results, self._constants)
        opsets = [helper.make_opsetid("", 17)]
        if any(node.domain == RUNTIME_DOMAIN for node in self._nodes):
            opsets.append(helper.make_opsetid(RUNTIME_DOMAIN, 1))
        return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()

    def add_constant(self, values: Array, name: str | None = None) -> str:
        """Store `values` as an initializer, and return its name. Floats are stored as float32."""
        name = name or f"constant{len(self._constants)}"
        stored = values.astype(np.float32) if values.dtype.kind == "f" else values
        self._constants.append(numpy_helper.from_array(stored, name))
        return name
