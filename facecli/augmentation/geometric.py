"""Geometric augmentation: random rotation, scale, translation and mirroring."""

import math

import numpy as np

from facecli.core.records import Transform
from facecli.core.transforms import make_centered_similarity, make_translation


def sample_similarity_transform(
    rng: np.random.Generator,
    size: int,
    *,
    rotation_std: float,
    log_scale_std: float,
    translation_std: float,
    mirror: bool,
) -> Transform:
    """Sample a similarity transform about the center of a `size`×`size` crop.

    `rotation_std`, `log_scale_std` and `translation_std` (a fraction of `size`) are standard deviations.
    Each draw is clipped at 2.5 standard deviations.
    """
    angle_draw, scale_draw, x, y = (max(-2.5, min(draw, 2.5)) for draw in rng.standard_normal(4).tolist())
    similarity = make_centered_similarity(
        size, angle_draw * rotation_std, math.exp(scale_draw * log_scale_std), mirror=mirror
    )
    return make_translation(x * translation_std * size, y * translation_std * size) @ similarity
