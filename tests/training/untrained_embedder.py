"""A small embedder with random weights, which is quick to train and has much to learn."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from facecli.embedding import convnet
from facecli.embedding.convnet import Layer
from facecli.embedding.lookup import find_embedder
from facecli.embedding.weights import StoredWeights
from facecli.io.model_file import ModelFile, write_model


def make_small_network():
    """Every kind of layer, with slopes on both sides of 0 and 1, and weights that are whole numbers of 1/64."""
    rng = np.random.default_rng(0)

    def layer(outputs, inputs, side, stride=1, *, linear=False, residual=False):
        kernel = rng.normal(0, 1 / np.sqrt(inputs * side**2), (outputs, inputs, side, side))
        parts = kernel, rng.normal(0, 0.1, outputs), rng.uniform(-1.2, 1.4, outputs)
        kernel, bias, slope = ((part * 64).round().astype(np.float32) / 64 for part in parts)
        return Layer(kernel, bias, None if linear else slope, stride, residual)

    block = [layer(32, 16, 1), layer(32, 1, 3), layer(16, 32, 1, linear=True, residual=True)]
    stem = [layer(16, 3, 3, 2), *(layer(16, 1, 3, 2) for _ in range(3)), layer(16, 16, 1, linear=True)]
    return [*stem, *block, layer(32, 16, 7, linear=True)]


def write_untrained_embedder(path):
    layers = make_small_network()
    weights = StoredWeights(
        ModelFile("embedder", {}, {"embed": convnet.build_float_graph(layers)}, convnet.pack_layers(layers))
    )
    blank = replace(find_embedder(), name="untrained", checksum="0", weights=weights, whitening=None)
    write_model(Path(path), blank.to_model())
    return path
