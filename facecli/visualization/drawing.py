"""Drawing of boxes, landmarks and captions."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from facecli.core.records import Array, Faces, Pixels
from facecli.io.images import to_rgb

GREEN = (40, 220, 90)
RED = (255, 60, 60)
YELLOW = (255, 220, 40)
SUBPIXEL_BITS = 4


def draw_landmarks(canvas: Pixels, landmarks: Array, color: tuple[int, int, int], radius: float) -> None:
    """Draw the finite `landmarks`, shape (K, 2), on `canvas` in place, as dots of `radius` pixels."""
    for point in (landmarks[np.isfinite(landmarks).all(axis=1)].clip(-1e5, 1e5) * 2**SUBPIXEL_BITS).round().astype(int):
        cv2.circle(
            canvas, point.tolist(), round(radius * 2**SUBPIXEL_BITS), color, cv2.FILLED, cv2.LINE_AA, SUBPIXEL_BITS
        )


def draw_faces(pixels: Pixels, faces: Faces) -> Pixels:
    """Return a copy of `pixels` with the box, landmarks and label of each of `faces`."""
    canvas = to_rgb(pixels).copy()
    thickness = max(1, round(max(canvas.shape) / 400))
    for box, landmarks, size in zip(faces.box.round().astype(int), faces.points, faces.size, strict=True):
        cv2.rectangle(canvas, box[:2].tolist(), box[2:].tolist(), GREEN, thickness)
        draw_landmarks(canvas, landmarks, YELLOW, max(1, size / (50 if len(landmarks) <= 20 else 110)))
    font_size = max(11, round(max(canvas.shape) / 45))
    return draw_captions(canvas, faces.label.tolist(), faces.box[:, [0, 3]], font_size) if faces.label.any() else canvas


def draw_captions(pixels: Pixels, texts: Sequence[str], corners: Array, font_size: int) -> Pixels:
    """Return a copy of `pixels` with `texts` at the top-left `corners`, shape (N, 2), shifted to fit the image."""
    from PIL import ImageDraw, ImageFont

    spec = find_spec("matplotlib")  # its font covers many scripts; importing it would take half a second
    font = ImageFont.truetype(Path(str(spec and spec.origin)).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", font_size)
    image = Image.fromarray(pixels)
    draw = ImageDraw.Draw(image)
    for text, (x, y) in zip(texts, corners, strict=True):
        if caption := " ".join(text.split()):
            position = (
                max(0, min(x, image.width - font.getlength(caption))),
                max(0, min(y, image.height - 1.2 * font_size)),
            )
            draw.text(position, caption, "white", font, stroke_width=1 + font_size // 12, stroke_fill="black")
    return np.asarray(image)
