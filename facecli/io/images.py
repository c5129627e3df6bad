"""Reading images of any common format as upright 8-bit RGB, at the lowest sufficient resolution."""

import math
import os
from typing import Self

import cv2
import numpy as np
from PIL import Image

from facecli.core import transforms
from facecli.core.cache_keys import compute_digest, parse_digest
from facecli.core.errors import UnreadableMediaError
from facecli.core.records import Array, Boxes, Pixels, Transform
from facecli.io.image_decoding import (
    JPEG_FORMATS,
    MAX_PIXELS,
    decode_image,
    get_orientation,
    has_multiple_frames,
    open_image,
    to_upright_pixels,
    translate_decode_errors,
)
from facecli.io.videos import compute_video_digest, is_video, open_video

MAX_BYTES = 2**30
WORKING_SIZE = 1000  # pixels; large images are detected at about this size, so one decode also serves most crops


def read_image_bytes(path: str | os.PathLike[str]) -> bytes:
    """Return the content of `path`. Raise `UnreadableMediaError` if it is unreadable or exceeds `MAX_BYTES`."""
    with translate_decode_errors(), open(path, "rb", buffering=0) as file:
        if os.fstat(file.fileno()).st_size > MAX_BYTES:
            raise UnreadableMediaError(f"larger than the limit of {MAX_BYTES >> 20} MiB")
        return file.readall()


def compute_media_digest(path: str) -> str:
    """Return the content digest of the image or video at `path`, or "" if it is unreadable."""
    try:
        return compute_video_digest(path) if is_video(path) else compute_digest(read_image_bytes(path))
    except UnreadableMediaError:
        return ""


class LazyImage:
    """An image that is decoded on demand. `size` and all transforms refer to the upright, full-size image.

    Only the first frame of an animation or a multi-page file is read; `has_multiple_frames` is then True.
    """

    def __init__(self, source: bytes | Pixels) -> None:
        """Wrap `source`, which is an encoded file's content or RGB pixels."""
        self.content = source if isinstance(source, bytes) else b""
        self._undecoded_image: Image.Image | None = None
        self._decode_cache: dict[int, tuple[Pixels, Transform]] = {}  # by reduction factor
        if isinstance(source, bytes):
            with translate_decode_errors():
                image = self._undecoded_image = open_image(source)
            self.size: transforms.Size = image.size[::-1] if get_orientation(image) > 4 else image.size
            self._supports_reduction = image.format in JPEG_FORMATS
            self.has_multiple_frames = has_multiple_frames(image)
        else:
            self.size = source.shape[1], source.shape[0]
            self._supports_reduction = self.has_multiple_frames = False
            self._decode_cache[1] = source, np.eye(3)

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        return cls(read_image_bytes(path))

    @classmethod
    def of(cls, image: object) -> Self:
        """Wrap `image`, which is encoded bytes, a PIL image or a uint8 array, without modifying it."""
        if isinstance(image, bytes | bytearray | memoryview):
            return cls(bytes(image))
        if isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.ndim in (2, 3) and image.size:
            if image.shape[2:] == (3,):
                return cls(np.ascontiguousarray(image))
            if image.shape[2:] in ((), (1,), (4,)):
                image = Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)
        if isinstance(image, Image.Image) and min(image.size):
            with translate_decode_errors():
                return cls(to_upright_pixels(image))
        description = f"{image.dtype} of shape {image.shape}" if isinstance(image, np.ndarray) else type(image).__name__
        raise UnreadableMediaError(
            f"expected a path, bytes, a PIL image or an H×W×3 uint8 RGB array, not {description}"
        )

    def require_boxes_inside(self, boxes: Boxes) -> None:
        """Raise if one of `boxes` is outside the image: its crop would be blank, and blank crops match each other."""
        if ((boxes[:, :2] >= self.size) | (boxes[:, 2:] <= 1)).any():
            raise UnreadableMediaError(
                f"a given face lies outside its {self.size[0]}×{self.size[1]} pixels; "
                "the photo was resized, or the coordinates are not pixels"
            )

    def decode_at_scale(self, scale: float = 1.0) -> tuple[Pixels, Transform]:
        """Return pixels with at least `scale` times the full resolution, and their transform to the full image."""
        scale = max(scale, WORKING_SIZE / max(self.size))
        reduction = 2 ** min(3, int(1e-9 - math.log2(scale))) if self._supports_reduction and scale < 1 else 1
        if reduction not in self._decode_cache:
            with translate_decode_errors():
                image = self._undecoded_image or open_image(self.content)
                self._undecoded_image = None
                pixels = decode_image(image, self.content, reduction)
            to_image = transforms.make_scaling(self.size[0] / pixels.shape[1], self.size[1] / pixels.shape[0])
            self._decode_cache[reduction] = pixels, to_image
        return self._decode_cache[reduction]

    def resize_by_scale(self, scale: float) -> tuple[Pixels, Transform]:
        """Return the image resized by the factor `scale`, and its transform to the full image."""
        width, height = (max(1, round(length * scale)) for length in self.size)
        if scale > 1 and width * height > MAX_PIXELS // 4:
            raise UnreadableMediaError("too large to be searched for such small faces; raise --min-face")
        pixels = transforms.resize_image(self.decode_at_scale(scale)[0], (width, height))
        return pixels, transforms.make_scaling(self.size[0] / width, self.size[1] / height)

    def crop(self, transform: Transform, size: int) -> Pixels:
        """Return the crop, shape (size, size, 3), to which `transform` maps the image."""
        pixels, to_image = self.decode_at_scale(transforms.get_scale_factor(transform))
        return transforms.warp_image(pixels, transform @ to_image, size)


def load_image_at(path: str, time: float = math.nan, cache_key: str = "") -> LazyImage:
    """Load the image at `path`, or the video's frame at `time` seconds.

    Raise `UnreadableMediaError` if `cache_key` is given and the file's content has changed since.
    """
    if not is_video(path):
        content = read_image_bytes(path)
        require_unchanged(cache_key, compute_digest(content) if cache_key else "")
        return LazyImage(content)
    if math.isnan(time):
        raise UnreadableMediaError("it is a video, and no time is given for its face")
    require_unchanged(cache_key, compute_video_digest(path))
    with open_video(path) as video:
        return LazyImage(video.read_frame_at(float(time)).to_rgb())


def has_content_changed(cache_key: str, digest: str) -> bool:
    """Return whether the content digest in `cache_key` differs from `digest`; False if either is unknown."""
    stored_digest = parse_digest(cache_key)
    return bool(stored_digest and digest) and stored_digest != digest


def require_unchanged(cache_key: str, digest: str) -> None:
    """Raise `UnreadableMediaError` if the file with `digest` is not the one that `cache_key` was computed from."""
    if has_content_changed(cache_key, digest):
        raise UnreadableMediaError("it has changed since its faces were found, so their boxes may not fit")


def encode_image(pixels: Array, suffix: str = ".jpg", quality: int = 95) -> bytes:
    """Encode RGB or grayscale `pixels` in the format of `suffix`. `quality`, from 0 to 100, applies to JPEG."""
    bgr_pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR) if pixels.ndim == 3 else pixels
    return cv2.imencode(suffix, bgr_pixels, [cv2.IMWRITE_JPEG_QUALITY, quality] if suffix == ".jpg" else [])[
        1
    ].tobytes()


def to_rgb(pixels: Array) -> Pixels:
    return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB) if pixels.ndim == 2 else pixels
