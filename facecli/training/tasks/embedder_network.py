"""An embedder's backbone as a Keras network, and back."""

import keras
from keras import ops

from facecli.embedding.convnet import SIZE
from facecli.embedding.weights import Backbone
from facecli.training.tasks.convnet_network import TunedConvolution, apply_convolutions
from facecli.training.tasks.edgenext_network import TunedEdgeNeXt


def build_network(pretrained: Backbone, frozen_count: int, *, bfloat16: bool) -> keras.Model:
    """Return a model from uint8 RGB crops to float embeddings. The first `frozen_count` layers are frozen."""
    precision = "mixed_bfloat16" if bfloat16 else "float32"
    pixels = keras.Input((SIZE, SIZE, 3), dtype="uint8")
    if isinstance(pretrained, list):
        embeddings = apply_convolutions(pixels, pretrained, frozen_count, precision)
    else:
        embeddings = TunedEdgeNeXt(pretrained, frozen_count, dtype=precision)(pixels)
    return keras.Model(pixels, ops.cast(embeddings, "float32"))


def extract_backbone(network: keras.Model) -> Backbone:
    """Return the fine-tuned weights of a network from `build_network`."""
    if isinstance(network.layers[1], TunedEdgeNeXt):
        return network.layers[1].get_tuned_parameters()
    return [layer.to_layer() for layer in network.layers if isinstance(layer, TunedConvolution)]
