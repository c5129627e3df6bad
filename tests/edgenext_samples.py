"""A small EdgeNeXt with seeded random weights, in the layout of timm's state dict."""

import numpy as np

WIDTHS = (8, 16, 28, 40)
HEAD_COUNT = 4
KERNEL_SIZES = (3, 5, 7, 9)
SCALE_COUNTS = (2, 2, 3, 4)
EMBEDDING_SIZE = 8
# For `make_test_pattern()`, from timm 1.0's EdgeNeXt(dims=WIDTHS, depths=(1, 2, 2, 2), heads=(4, 4, 4, 4)).
TIMM_OUTPUTS = [1.78177, 0.41532, -0.37916, -0.37561, -0.73691, -1.40919, 0.31769, -0.57029]


def make_test_pattern():
    y, x = np.mgrid[:112, :112]
    return np.stack([7 * x + 3 * y, x * y, 255 - 2 * x - y], axis=-1).astype(np.uint8)[None]


def make_random_crops(count):
    return np.random.default_rng(0).integers(0, 256, (count, 14, 14, 3), np.uint8).repeat(8, 1).repeat(8, 2)


def make_state_dict():
    """Return the weights. Each MLP's first layer has two low-rank factors, as in the small EdgeFace models."""
    rng = np.random.default_rng(0)
    state = {}

    def add_tensor(name, shape, mean, deviation):
        state[f"model.{name}"] = rng.normal(mean, deviation, shape).astype(np.float32)

    def add_layer(name, *shape):
        add_tensor(f"{name}.weight", shape, 0, np.prod(shape[1:]) ** -0.5)
        add_tensor(f"{name}.bias", shape[0], 0, 0.1)

    def add_norm(name, width):
        add_tensor(f"{name}.weight", width, 1, 0.2)
        add_tensor(f"{name}.bias", width, 0, 0.1)

    def add_mlp(block, width):
        add_norm(f"{block}.norm", width)
        add_tensor(f"{block}.mlp.fc1.linear1.weight", (width // 2, width), 0, width**-0.5)
        add_layer(f"{block}.mlp.fc1.linear2", 4 * width, width // 2)
        add_layer(f"{block}.mlp.fc2", width, 4 * width)
        add_tensor(f"{block}.gamma", width, 0.5, 0.2)

    def add_attention(block, width, scale_count):
        for index in range(scale_count - 1):
            add_layer(f"{block}.convs.{index}", -(-width // scale_count), 1, 3, 3)
        add_norm(f"{block}.norm_xca", width)
        add_tensor(f"{block}.xca.temperature", (HEAD_COUNT, 1, 1), 2, 0.5)
        add_layer(f"{block}.xca.qkv", 3 * width, width)
        add_layer(f"{block}.xca.proj", width, width)
        add_tensor(f"{block}.gamma_xca", width, 0.5, 0.2)

    add_layer("stem.0", WIDTHS[0], 3, 4, 4)
    add_norm("stem.1", WIDTHS[0])
    for stage, width in enumerate(WIDTHS):
        add_layer(f"stages.{stage}.blocks.0.conv_dw", width, 1, KERNEL_SIZES[stage], KERNEL_SIZES[stage])
        add_mlp(f"stages.{stage}.blocks.0", width)
        if stage:
            add_norm(f"stages.{stage}.downsample.0", WIDTHS[stage - 1])
            add_layer(f"stages.{stage}.downsample.1", width, WIDTHS[stage - 1], 2, 2)
            add_attention(f"stages.{stage}.blocks.1", width, SCALE_COUNTS[stage])
            add_mlp(f"stages.{stage}.blocks.1", width)
    add_layer("stages.1.blocks.1.pos_embd.token_projection", WIDTHS[1], 64, 1, 1)
    add_norm("head.norm", WIDTHS[-1])
    add_layer("head.fc", EMBEDDING_SIZE, WIDTHS[-1])
    return state
