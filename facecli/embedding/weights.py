"""Sources of an embedder's weights: a third-party format, or a facecli model file."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from facecli.embedding.edgenext import Parameters
from facecli.io.model_file import ModelFile

if TYPE_CHECKING:
    from facecli.embedding.convnet import Layer

type Backbone = list[Layer] | Parameters  # a trainable network: a MobileFaceNet's layers, or an EdgeNeXt's parameters

EDGENEXT_GRAPH = "edgenext"
QUANTIZED_EDGENEXT_GRAPH = "edgenext_int8"
QUANTIZED_EDGENEXT_BATCH_SIZE = 8  # 25% faster than single crops; larger batches exceed the CPU cache


class Weights(Protocol):
    def load_graph(self, *, exact: bool) -> bytes | Path:
        """Return the network as ONNX: in floats if `exact`, or else in its fastest form."""

    def load_backbone(self) -> Backbone | None:
        """Return the trainable form of the network, or None if it has none."""

    def get_batch_size(self, *, exact: bool) -> int:
        """Return the CPU batch size. It is 1 for a float graph, whose rounding would otherwise depend on the batch."""

    def to_model(self) -> ModelFile:
        """Return the graphs and arrays from which `StoredWeights` restores the same network."""


@dataclass(frozen=True)
class ForeignWeights:
    format: str  # as in models.toml
    locate: Callable[[], Path]  # may download the file, so it is called only when the network is needed

    def load_graph(self, *, exact: bool) -> bytes | Path:
        return self._importer.load_graph(self.locate(), exact=exact)

    def load_backbone(self) -> Backbone | None:
        return self._importer.load_backbone(self.locate()) if hasattr(self._importer, "load_backbone") else None

    def get_batch_size(self, *, exact: bool) -> int:
        return 1

    def to_model(self) -> ModelFile:
        from facecli.embedding.convnet import pack_layers

        graph = self._read_graph(exact=False)
        match self.load_backbone():
            case list(layers):
                return ModelFile("embedder", {}, {"embed": graph}, pack_layers(layers))
            case dict():
                return ModelFile("embedder", {}, {EDGENEXT_GRAPH: graph})
        exact_graph = self._read_graph(exact=True)
        return ModelFile("embedder", {}, {"embed": graph} | ({} if exact_graph == graph else {"exact": exact_graph}))

    def _read_graph(self, *, exact: bool) -> bytes:
        graph = self.load_graph(exact=exact)
        return graph.read_bytes() if isinstance(graph, Path) else graph

    @property
    def _importer(self) -> Any:
        match self.format:
            case "dlib_resnet":
                from facecli.embedding.importers import dlib_resnet

                return dlib_resnet
            case "edgeface":
                from facecli.embedding.importers import edgeface

                return edgeface
            case "esp_dl":
                from facecli.embedding.importers import esp_dl

                return esp_dl
            case "onnx_file":
                from facecli.embedding.importers import onnx_file

                return onnx_file
        raise ValueError(f"unknown weights format {self.format!r}")


@dataclass(frozen=True)
class StoredWeights:
    """The `onnx` package is slow to import, so it is imported only by the rare uses that build or parse a graph."""

    model: ModelFile

    def load_graph(self, *, exact: bool) -> bytes | Path:
        if not exact:
            return self._fastest_graph
        from facecli.embedding import convnet, edgenext_graph

        match self.load_backbone():
            case list(layers):
                return convnet.build_float_graph(layers)
            case dict(parameters):
                return edgenext_graph.build_graph(parameters)
        return self.model.graphs.get("exact", self._fastest_graph)

    def load_backbone(self) -> Backbone | None:
        from facecli.embedding import convnet, edgenext_graph

        if "embed" not in self.model.graphs:
            return edgenext_graph.read_parameters(self._fastest_graph)
        return convnet.unpack_layers(self.model.arrays) if "layers" in self.model.arrays else None

    def get_batch_size(self, *, exact: bool) -> int:
        return QUANTIZED_EDGENEXT_BATCH_SIZE if QUANTIZED_EDGENEXT_GRAPH in self.model.graphs and not exact else 1

    def to_model(self) -> ModelFile:
        return self.model

    @property
    def _fastest_graph(self) -> bytes:
        graphs = self.model.graphs
        return graphs.get(QUANTIZED_EDGENEXT_GRAPH) or graphs.get(EDGENEXT_GRAPH) or graphs["embed"]
