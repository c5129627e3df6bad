"""An IResNet-50 with random weights: a stand-in, for timing only, for the embedder of InsightFace's `buffalo_l`."""

import numpy as np

from facecli.runtime.onnx_graph import GraphBuilder

STAGES = (64, 3), (128, 4), (256, 14), (512, 3)  # channel count and block count
INPUT_SIZE = 112
DIMENSION_COUNT = 512


def build_iresnet50():
    """Return the float ONNX model. Batch normalizations that follow a convolution are folded, as in an export."""
    rng = np.random.default_rng(0)
    graph = GraphBuilder()

    def sample_weights(*shape):
        """The variance keeps activations far from overflow and from subnormal numbers, which are slow."""
        return rng.standard_normal(shape, np.float32) / np.sqrt(np.prod(shape[1:]), dtype=np.float32)

    def add_conv(x, input_channels, channels, size=3, stride=1):
        kernel = sample_weights(channels, input_channels, size, size)
        return graph.add("Conv", x, kernel, np.zeros(channels), strides=[stride] * 2, pads=[size // 2] * 4)

    def add_prelu(x, channels):
        return graph.add("PRelu", x, np.full((channels, 1, 1), 0.25))

    def add_batch_norm(x, channels):
        ones = np.ones(channels)
        zeros = np.zeros(channels)
        return graph.add("BatchNormalization", x, ones, zeros, zeros, ones)

    x = graph.add("Div", graph.add("Sub", graph.add_channels_first_input(), np.array(127.5)), np.array(127.5))
    input_channels = STAGES[0][0]
    x = add_prelu(add_conv(x, 3, input_channels), input_channels)
    for channels, block_count in STAGES:
        for block_index in range(block_count):
            stride = 1 if block_index else 2
            shortcut = x if block_index else add_conv(x, input_channels, channels, 1, stride)
            x = add_prelu(add_conv(add_batch_norm(x, input_channels), input_channels, channels), channels)
            x = graph.add("Add", add_conv(x, channels, channels, 3, stride), shortcut)
            input_channels = channels
    features = graph.add("Flatten", add_batch_norm(x, input_channels))
    feature_count = input_channels * (INPUT_SIZE // 2 ** len(STAGES)) ** 2
    embedding = graph.add("Gemm", features, sample_weights(DIMENSION_COUNT, feature_count), transB=1)
    return graph.serialize(INPUT_SIZE, [embedding])
