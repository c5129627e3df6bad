"""Scenes for the tests of `blur-faces`, and the measurement of what a copy still shows."""

import numpy as np

from facecli.io.images import LazyImage
from facecli.io.videos import open_video

BACKGROUND = np.full((180, 480, 3), 110, np.uint8)
LEFT_CENTER = (120, 90)
RIGHT_CENTER = (360, 90)


def read_pixels(path):
    return LazyImage.read(path).decode_at_scale()[0]


def read_frames(path):
    with open_video(str(path)) as video:
        return [(frame.time, frame.to_rgb()) for frame in video.iterate_frames()]


def measure_retained_detail(copy, original, center):
    """Return the fraction of the vertical gradients of `original` around `center` that `copy` retains, about 0 to 1."""
    x, y = map(round, center)
    gradients = (
        np.diff(pixels[y - 25 : y + 25, x - 20 : x + 20, 1].astype(float), axis=0) for pixels in (copy, original)
    )
    copy_detail, original_detail = (gradient.ravel() - gradient.mean() for gradient in gradients)
    return copy_detail @ original_detail / (original_detail @ original_detail)


def get_visibility(copy, original):
    """Return whether `copy` shows the details of `original` at `LEFT_CENTER` and at `RIGHT_CENTER`."""
    return [measure_retained_detail(copy, original, center) > 0.1 for center in (LEFT_CENTER, RIGHT_CENTER)]
