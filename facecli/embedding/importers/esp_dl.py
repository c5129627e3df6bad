"""Espressif's MobileFaceNet, from its `.espdl` file: a header, then a FlatBuffer whose schema is close to ONNX's."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from flatbuffers.table import Table

from facecli.core.records import Array
from facecli.embedding.convnet import Layer, build_float_graph

HEADER_BYTES = 16
LANES = 16  # kernels are stored in runs of this many output channels
LAST_INPUT_SIZE = 7  # of the last layer's input feature map
# Field indices in the tables of esp-dl's `fbs_loader/espdl.fbs`.
MODEL_GRAPH = 7
GRAPH_NODES = 0
GRAPH_TENSORS = 2
NODE_INPUTS = 0
NODE_OPERATOR = 3
NODE_ATTRIBUTES = 5
ATTRIBUTE_NAME = 0
ATTRIBUTE_INTEGERS = 11
TENSOR_SHAPE = 0
TENSOR_TYPE = 1
TENSOR_NAME = 6
TENSOR_DATA = 8
TENSOR_EXPONENTS = 13
TYPES = {3: "i1", 6: "<i4"}


def load_graph(path: Path, *, exact: bool) -> bytes | Path:
    """Return a float graph regardless of `exact`, because this network is the teacher and the baseline."""
    return build_float_graph(load_backbone(path))


def load_backbone(path: Path) -> list[Layer]:
    """Read the layers of `path`. Its checksum is verified, so its structure is not validated."""
    content = path.read_bytes()[HEADER_BYTES:]
    network = _FlatBufferTable(Table(content, int.from_bytes(content[:4], "little"))).read_table(MODEL_GRAPH)
    tensors = {tensor.read_string(TENSOR_NAME): _decode_tensor(tensor) for tensor in network.read_tables(GRAPH_TENSORS)}
    imported_layers: list[Layer] = []
    for node in network.read_tables(GRAPH_NODES):
        match (
            node.read_string(NODE_OPERATOR),
            [tensors[name] for name in node.read_strings(NODE_INPUTS) if name in tensors],
        ):
            case "Conv", [kernel, bias]:
                attributes = {
                    attribute.read_string(ATTRIBUTE_NAME): attribute for attribute in node.read_tables(NODE_ATTRIBUTES)
                }
                stride = int(attributes["strides"].read_array(ATTRIBUTE_INTEGERS, "<i8")[0])
                imported_layers.append(Layer(kernel, bias, stride=stride))
            case "PRelu", [slope]:
                imported_layers[-1] = replace(imported_layers[-1], slope=slope)
            case "Add", []:
                imported_layers[-1] = replace(imported_layers[-1], residual=True)
            case "Gemm", [kernel, bias]:
                imported_layers.append(Layer(kernel.reshape(len(bias), -1, LAST_INPUT_SIZE, LAST_INPUT_SIZE), bias))
    return imported_layers


def _decode_tensor(tensor: _FlatBufferTable) -> Array:
    """Return each integer times 2^exponent. A kernel's declared shape is (height, width, inputs, outputs)."""
    shape = tensor.read_array(TENSOR_SHAPE, "<i8").tolist()
    quantized = tensor.read_array(TENSOR_DATA, TYPES[tensor.read_byte(TENSOR_TYPE)], int(np.prod(shape)))
    values = (quantized * 2.0 ** tensor.read_array(TENSOR_EXPONENTS, "<i8")[0]).astype(np.float32)
    if len(shape) < 4:
        return values
    height, width, inputs, outputs = shape
    inputs = 1 if outputs == 1 else inputs  # a depthwise kernel declares its channels as inputs
    return values.reshape(-1, height, width, inputs, LANES).transpose(0, 4, 3, 1, 2).reshape(-1, inputs, height, width)


@dataclass(frozen=True)
class _FlatBufferTable:
    """A FlatBuffer table, whose fields are read by their index in the schema."""

    table: Table

    def read_byte(self, field: int) -> int:
        return int(self.table.Bytes[self.table.Pos + self._get_field_offset(field)])

    def read_string(self, field: int) -> str:
        return str(self.table.String(self.table.Pos + self._get_field_offset(field)), "utf-8")

    def read_strings(self, field: int) -> list[str]:
        return [str(self.table.String(offset), "utf-8") for offset in self._get_item_offsets(field)]

    def read_table(self, field: int) -> _FlatBufferTable:
        return self._read_table_at(self.table.Pos + self._get_field_offset(field))

    def read_tables(self, field: int) -> list[_FlatBufferTable]:
        return list(map(self._read_table_at, self._get_item_offsets(field)))

    def read_array(self, field: int, dtype: str, count: int | None = None) -> Array:
        offset = self._get_field_offset(field)
        return np.frombuffer(self.table.Bytes, dtype, count or self.table.VectorLen(offset), self.table.Vector(offset))

    def _get_field_offset(self, field: int) -> int:
        return int(self.table.Offset(4 + 2 * field))

    def _get_item_offsets(self, field: int) -> range:
        start = self.table.Vector(self._get_field_offset(field))
        return range(start, start + 4 * self.table.VectorLen(self._get_field_offset(field)), 4)

    def _read_table_at(self, offset: int) -> _FlatBufferTable:
        return _FlatBufferTable(Table(self.table.Bytes, self.table.Indirect(offset)))
