"""Quantization of an embedder's backbone, into the form that a model file stores."""

from facecli.core.records import Array
from facecli.embedding import convnet, edgenext_graph
from facecli.embedding.weights import QUANTIZED_EDGENEXT_GRAPH, Backbone
from facecli.io.model_file import ModelFile
from facecli.training.quantization.convnet import build_quantized_graph
from facecli.training.quantization.edgenext import quantize_parameters


def quantize_backbone(backbone: Backbone, calibration_crops: Array) -> ModelFile:
    """Return the 8-bit network. `calibration_crops`, uint8 (N, 112, 112, 3), give the ranges of its activations."""
    if isinstance(backbone, list):
        arrays = convnet.pack_layers(backbone)
        graph = build_quantized_graph(convnet.unpack_layers(arrays), calibration_crops)
        return ModelFile("embedder", {}, {"embed": graph}, arrays)
    graph = edgenext_graph.build_graph(quantize_parameters(backbone, calibration_crops))
    return ModelFile("embedder", {}, {QUANTIZED_EDGENEXT_GRAPH: graph})
