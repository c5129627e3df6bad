"""The frozen network of the context loss: the first layers of a pretrained ResNet-18."""

import keras
import numpy as np
from keras import layers

from facecli.runtime import model_registry
from facecli.training.layers import Tensor

STRIDE = 4
IMAGENET_MEAN = np.array([0.485, 0.456, 0.406])
IMAGENET_STD = np.array([0.229, 0.224, 0.225])


def build_context_network(size: int) -> keras.Model:
    """Build a network from `size`×`size` RGB pixels to 64 feature maps, whose cell i is centered on pixel 4i."""
    from safetensors.numpy import load_file

    weights = load_file(model_registry.fetch_model(model_registry.load_entries()["resnet18"]))

    def apply_folded_conv(x: Tensor, conv_name: str, batch_norm_name: str, stride: int = 1) -> Tensor:
        kernel = weights[f"{conv_name}.weight"].transpose(2, 3, 1, 0)
        scale = weights[f"{batch_norm_name}.weight"] / np.sqrt(weights[f"{batch_norm_name}.running_var"] + 1e-5)
        layer = layers.Conv2D(kernel.shape[3], len(kernel), stride)
        x = layer(layers.ZeroPadding2D(len(kernel) // 2)(x))
        layer.set_weights(
            [kernel * scale, weights[f"{batch_norm_name}.bias"] - weights[f"{batch_norm_name}.running_mean"] * scale]
        )
        return x

    pixels = keras.Input((size, size, 3))
    x = layers.Normalization(mean=255 * IMAGENET_MEAN, variance=(255 * IMAGENET_STD) ** 2)(pixels)
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(layers.ReLU()(apply_folded_conv(x, "conv1", "bn1", 2))))
    for block in "layer1.0", "layer1.1":
        branch = layers.ReLU()(apply_folded_conv(x, f"{block}.conv1", f"{block}.bn1"))
        x = layers.ReLU()(x + apply_folded_conv(branch, f"{block}.conv2", f"{block}.bn2"))
    network = keras.Model(pixels, x)
    network.trainable = False
    return network
