"""Square thumbnails of faces."""

import numpy as np

from facecli.core import boxes, transforms
from facecli.core.records import Array, Pixels, Transform
from facecli.io.images import LazyImage


def make_thumbnail_transform(box: Array, scale: float, size: int) -> Transform:
    """Return the transform from the square on `box`, shape (4,), enlarged by `scale`, to a `size`×`size` image."""
    return transforms.make_crop_transform(boxes.to_square_boxes(box, scale), size)


def make_thumbnail(
    image: LazyImage, box: Array, scale: float, size: int | None = None, *, keep_inside: bool = False
) -> Pixels:
    """Crop the square around `box`, shape (4,), whose side is `scale` times the box's longer side.

    The result is `size`×`size` pixels, or at the resolution of `image` if `size` is None. With `keep_inside`, the
    square is shrunk and shifted onto whole pixels inside `image`. Otherwise, the part outside is black.
    """
    side = max(1, round(float(boxes.get_box_sizes(box).max()) * scale))
    if not keep_inside:
        return image.crop(make_thumbnail_transform(box, scale, size or side), size or side)
    side = min(side, *image.size)
    corner = (boxes.get_box_centers(box) + 0.5 - side / 2).round().clip(0, np.subtract(image.size, side))
    region = np.hstack([corner, corner + side]) - 0.5
    return image.crop(transforms.make_crop_transform(region, size or side), size or side)
