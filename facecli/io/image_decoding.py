"""Decoding an image file's content to upright 8-bit RGB pixels, tolerating the defects that image viewers do."""

import io
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import cv2
import numpy as np
import simplejpeg
from PIL import ExifTags, Image, TiffImagePlugin, UnidentifiedImageError

from facecli.core import transforms
from facecli.core.errors import UnreadableMediaError
from facecli.core.records import Array, Pixels
from facecli.io import jpeg_xl
from facecli.io.raw_images import JPEG_CONTENT_KEY, is_raw, open_raw_image, read_first_ifd

MAX_PIXELS = 260_000_000
FORMATS = ("JPEG", "PNG", "PPM", "BMP", "GIF", "WEBP", "TIFF", "AVIF", "JPEG2000")
JPEG_FORMATS = ("JPEG", "MPO")
JPEG_EOI_MARKER = b"\xff\xd9"
JPEG_SOS_MARKER = b"\xff\xda"
NON_SCAN_MARKER_PATTERN = re.compile(rb"\xff[^\x00\xc4\xd0-\xd7\xda\xdd\xff]")  # cannot occur in scan data
MAX_MISSING_ROW_FRACTION = 0.1  # of a truncated JPEG
MIN_PROGRESSIVE_SCANS = 6  # a truncated progressive JPEG with this many has most of its detail
# For each EXIF orientation, the matrix from stored to upright coordinates, both relative to the image center.
EXIF_ORIENTATION_AXES = {
    1: [[1, 0], [0, 1]],
    2: [[-1, 0], [0, 1]],
    3: [[-1, 0], [0, -1]],
    4: [[1, 0], [0, -1]],
    5: [[0, 1], [1, 0]],
    6: [[0, -1], [1, 0]],
    7: [[0, -1], [-1, 0]],
    8: [[0, 1], [-1, 0]],
}


def open_image(content: bytes) -> Image.Image:
    """Open the image in `content`. Only its header is read, except for the formats that Pillow cannot decode."""
    if not content:
        raise UnreadableMediaError("the file is empty")
    if content.startswith(jpeg_xl.SIGNATURES):
        return _open_jpeg_xl(content)
    try:
        image = (
            open_raw_image(content, _check_size)
            if is_raw(content)
            else Image.open(io.BytesIO(content), formats=FORMATS)
        )
    except UnidentifiedImageError:
        if content[4:8] == b"ftyp":
            import pillow_heif

            image = pillow_heif.HeifImageFile(io.BytesIO(content))  # registering it would change a host's Pillow
        elif content.startswith(tuple(TiffImagePlugin.PREFIXES)):
            image = _open_float_tiff(content)
        else:
            raise
    _check_size(*image.size)
    return image


def get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation (1 to 8) to apply: 1 if it is unreadable, and for TIFF, which Pillow reorients."""
    with suppress(Exception):  # damaged metadata raises errors of many kinds
        if (
            image.format != "TIFF"
            and (orientation := image.getexif().get(ExifTags.Base.Orientation)) in EXIF_ORIENTATION_AXES
        ):
            return int(orientation)
    return 1


def get_stored_orientation(image: Image.Image) -> int:
    """Return the orientation that the file records, even if its decoder has already applied it."""
    orientation = getattr(image, "tag_v2", {}).get(ExifTags.Base.Orientation) or image.info.get("original_orientation")
    return orientation if orientation in EXIF_ORIENTATION_AXES else get_orientation(image)


def read_embedded_xmp(image: Image.Image) -> bytes:
    if image.format == "PNG":  # text chunks may follow the pixel data
        with suppress(Exception):
            image.load()
    packet = image.info.get("xmp") or b""
    return packet.encode() if isinstance(packet, str) else bytes(packet)


def has_multiple_frames(image: Image.Image) -> bool:
    """Return whether `image` is animated or has several pages. An MPO's previews and depth maps do not count."""
    with suppress(Exception):
        return image.format != "MPO" and bool(getattr(image, "is_animated", image.info.get("frame_count", 1) > 1))
    return False


def decode_image(image: Image.Image, content: bytes, reduction: int) -> Pixels:
    """Return upright RGB pixels. A JPEG is downscaled by `reduction` (1, 2, 4 or 8) while decoding, which is faster."""
    axes = np.array(EXIF_ORIENTATION_AXES[get_orientation(image)])
    content = image.info.get(JPEG_CONTENT_KEY, content)
    return transforms.reorient_image(_decode_stored_pixels(image, content, reduction), axes)


def to_upright_pixels(image: Image.Image) -> Pixels:
    axes = np.array(EXIF_ORIENTATION_AXES[get_orientation(image)])
    return transforms.reorient_image(_convert_to_rgb(image), axes)


def _decode_stored_pixels(image: Image.Image, content: bytes, reduction: int) -> Pixels:
    if image.format in JPEG_FORMATS and image.mode != "CMYK":
        # simplejpeg gives the same pixels as Pillow with two fewer copies, but rejects a file with any defect.
        with suppress(ValueError):
            width, height = (math.ceil(length / reduction) for length in image.size)
            return simplejpeg.decode_jpeg(content, min_width=width, min_height=height)
    if image.mode == "RGB" and _is_16_bit(image, content):
        return _convert_to_rgb(_decode_with_opencv(content))
    try:
        _load_pixels(image, reduction)
    except OSError:
        if image.format not in JPEG_FORMATS or (recovered := _recover_truncated_jpeg(content, reduction)) is None:
            raise
        image = recovered
    return _convert_to_rgb(image)


def _convert_to_rgb(image: Image.Image) -> Pixels:
    if image.mode.startswith(("I", "F")):
        return cv2.cvtColor(_scale_to_uint8(np.asarray(image)), cv2.COLOR_GRAY2RGB)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


@contextmanager
def translate_decode_errors() -> Iterator[None]:
    """Convert any decoder error except `MemoryError` to `UnreadableMediaError`."""
    try:
        yield
    except UnidentifiedImageError:
        raise UnreadableMediaError("not a photo in a known format") from None
    except Image.DecompressionBombError:
        limit = min(MAX_PIXELS, 2 * (Image.MAX_IMAGE_PIXELS or MAX_PIXELS))  # the host may set a lower limit
        raise UnreadableMediaError(f"larger than the limit of {limit // 10**6} megapixels") from None
    except MemoryError:
        raise
    except Exception as error:  # decoders raise errors of many kinds on damaged files
        raise UnreadableMediaError(" ".join(str(getattr(error, "strerror", None) or error).split())) from error


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise Image.DecompressionBombError


def _load_pixels(image: Image.Image, reduction: int) -> None:
    if reduction > 1:
        image.draft("RGB", (max(1, image.width // reduction), max(1, image.height // reduction)))
    image.load()


def _recover_truncated_jpeg(content: bytes, reduction: int) -> Image.Image | None:
    """Decode a JPEG without an end marker, which phones omit or replace with a video. Return None if too incomplete."""
    stream = io.BytesIO(content)
    Image.open(stream, formats=["JPEG"])  # advances `stream` to the first scan
    trailing_marker = NON_SCAN_MARKER_PATTERN.search(content, stream.tell())
    content = content[: trailing_marker.start()] if trailing_marker else content
    _load_pixels(image := open_image(content + JPEG_EOI_MARKER), reduction)
    is_gray_row = (np.asarray(image.convert("L"))[::-1] == 128).all(axis=1)  # missing rows decode as gray
    scan_count = 1 + content.count(JPEG_SOS_MARKER, stream.tell())
    is_too_incomplete = np.cumprod(is_gray_row).mean() > MAX_MISSING_ROW_FRACTION or (
        image.info.get("progressive") and scan_count < MIN_PROGRESSIVE_SCANS
    )
    return None if is_too_incomplete else image


def _is_16_bit(image: Image.Image, content: bytes) -> bool:
    """Detect 16-bit color, of which Pillow keeps only the high byte, so that 12-bit data would be nearly black."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return max(image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, [8])) == 16
    if image.format == "PPM":
        return any(tile.codec_name == "ppm" and 65535 in tile.args for tile in getattr(image, "tile", ()))
    return image.format == "PNG" and content[24] == 16  # the bit depth, in the header that every PNG starts with


def _open_jpeg_xl(content: bytes) -> Image.Image:
    pixels, metadata = jpeg_xl.decode_jpeg_xl(content, _check_size)
    image = Image.fromarray(pixels if pixels.dtype == np.uint8 else _scale_to_uint8(pixels))
    image.getexif()  # cached now, so that an orientation in the XMP is not applied to the upright pixels
    image.info.update(metadata)
    return image


def _open_float_tiff(content: bytes) -> Image.Image:
    tags = read_first_ifd(content)
    if 3 not in tags.get(TiffImagePlugin.SAMPLEFORMAT, ()):
        raise UnidentifiedImageError
    _check_size(tags[TiffImagePlugin.IMAGEWIDTH], tags[TiffImagePlugin.IMAGELENGTH])
    return _decode_with_opencv(content)


def _decode_with_opencv(content: bytes) -> Image.Image:
    pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise UnreadableMediaError("its pixels are damaged")
    return Image.fromarray(_scale_to_uint8(pixels[..., 2::-1] if pixels.ndim == 3 else pixels))


def _scale_to_uint8(pixels: Array) -> Array:
    """Scale `pixels` to uint8 by the range in use: 10, 12 or 14 bits stored in 16, or floats from 0 to 1."""
    values = np.nan_to_num(pixels.astype(np.float32), posinf=1).clip(0)
    peak = float(values.max())
    white_level = 1 if pixels.dtype.kind == "f" and peak < 2 else 2 ** math.ceil(math.log2(max(peak, 1) + 1)) - 1
    return (values * (255 / white_level)).round().clip(0, 255).astype(np.uint8)
