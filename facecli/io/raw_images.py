"""Camera RAW files, which are read by their embedded JPEG preview or, if that is only a thumbnail, developed."""

import io
import os
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from types import ModuleType
from typing import Any

from PIL import ExifTags, Image, TiffImagePlugin

from facecli.core.errors import UnreadableMediaError

# Olympus, Panasonic, Fujifilm, Minolta, Sigma, Canon's CR3, CRW and CR2, and Phase One.
SIGNATURE_PATTERN = re.compile(
    rb"IIR[OS]|MMOR|IIU\0|FUJIFILM|\0MRM|FOVb|.{4}ftypcrx |.{6}HEAPCCDR|II\*\0.{4}(CR\x02|IIII)", re.DOTALL
)
JPEG_START_PATTERN = re.compile(rb"\xff\xd8\xff[\xc4\xdb\xe0-\xef\xfe]")
JPEG_CONTENT_KEY = "jpeg_content"  # in `Image.info`: the encoded preview
SENSOR_PHOTOMETRICS = (32803, 34892)  # TIFF's color filter array and linear raw
MIN_PREVIEW_FRACTION = 0.45  # of the sensor's longer side; some cameras store a half-size preview
MIN_PREVIEW_SIZE = 1000  # pixels on the longer side; anything smaller is a thumbnail, unless the sensor is as small
MAX_FULL_DEVELOPMENT_SIZE = 4000  # a larger sensor is developed at half size, which needs no demosaicing
ORIENTATION_BY_FLIP = (1, 2, 4, 3, 5, 8, 6, 7)  # LibRaw's `flip` to the EXIF orientation


def read_first_ifd(content: bytes) -> TiffImagePlugin.ImageFileDirectory_v2:
    """Return the tags of the first image file directory of the TIFF file `content`."""
    stream = io.BytesIO(content)
    tags = TiffImagePlugin.ImageFileDirectory_v2(content[: 16 if content[2] == 43 else 8])
    stream.seek(tags.next)
    tags.load(stream)
    return tags


def is_raw(content: bytes) -> bool:
    """Return whether `content` is a RAW file. Most are TIFF files, of which a TIFF decoder would read the thumbnail."""
    if SIGNATURE_PATTERN.match(content):
        return True
    if not content.startswith((b"II*\0", b"MM\0*")) or len(content) < 8:
        return False
    tags = read_first_ifd(content)
    is_thumbnail = tags.get(ExifTags.Base.NewSubfileType) == 1 or (
        ExifTags.Base.Make in tags and tags.get(ExifTags.Base.ImageWidth, 0) < MIN_PREVIEW_SIZE
    )
    return (
        ExifTags.Base.DNGVersion in tags
        or tags.get(ExifTags.Base.PhotometricInterpretation) in SENSOR_PHOTOMETRICS
        or (is_thumbnail and ExifTags.Base.SubIFDs in tags)
    )


def open_raw_image(content: bytes, check_size: Callable[[int, int], None]) -> Image.Image:
    """Open the RAW file `content` as an image in the sensor's orientation, with the EXIF orientation to apply.

    `check_size(width, height)` is called before any sensor data is decoded.
    """
    rawpy = _import_rawpy()
    tags = read_first_ifd(content) if content.startswith(tuple(TiffImagePlugin.PREFIXES)) else {}
    try:
        with rawpy.imread(io.BytesIO(content)) as raw:
            orientation = ORIENTATION_BY_FLIP[raw.sizes.flip & 7]
            check_size(raw.sizes.width, raw.sizes.height)
            image = _open_preview(raw) or _develop(raw)
    except rawpy.LibRawError:  # a damaged file, or a camera or compression that LibRaw does not support
        image = _find_largest_jpeg(content)
        orientation = tags.get(ExifTags.Base.Orientation) or image.getexif().get(ExifTags.Base.Orientation, 1)
    image.getexif()[ExifTags.Base.Orientation] = orientation
    if packet := tags.get(ExifTags.Base.XMLPacket):
        image.info["xmp"] = packet
    return image


@cache
def _import_rawpy() -> ModuleType:
    """Import rawpy with one OpenMP thread. A worker that is forked after OpenMP started its threads would deadlock."""
    warnings.filterwarnings("ignore", "rawpy is being used in a process", RuntimeWarning)  # about that deadlock
    previous_value = os.environ.get("OMP_NUM_THREADS")
    os.environ["OMP_NUM_THREADS"] = "1"  # read once, when the library is loaded
    try:
        import rawpy
    finally:
        if previous_value is None:
            os.environ.pop("OMP_NUM_THREADS", None)
        else:
            os.environ["OMP_NUM_THREADS"] = previous_value
    return rawpy


def _open_jpeg(content: bytes) -> Image.Image | None:
    """Open the header of the JPEG that `content` starts with. Return None if it is invalid or holds sensor data."""
    with suppress(OSError):
        image = Image.open(io.BytesIO(content), formats=["JPEG"])
        image.info[JPEG_CONTENT_KEY] = content
        return image
    return None


def _open_preview(raw: Any) -> Image.Image | None:
    """Return the JPEG preview of the `rawpy.RawPy` `raw`, or None if it has none that is large enough."""
    rawpy = _import_rawpy()
    try:
        preview = raw.extract_thumb()
    except rawpy.LibRawNonFatalError:
        return None
    image = _open_jpeg(preview.data) if preview.format == rawpy.ThumbFormat.JPEG else None
    sensor_size = max(raw.sizes.width, raw.sizes.height)
    min_size = max(MIN_PREVIEW_FRACTION * sensor_size, min(MIN_PREVIEW_SIZE, 0.9 * sensor_size))
    return image if image and max(image.size) >= min_size else None


def _develop(raw: Any) -> Image.Image:
    pixels = raw.postprocess(
        half_size=max(raw.sizes.width, raw.sizes.height) > MAX_FULL_DEVELOPMENT_SIZE,
        demosaic_algorithm=_import_rawpy().DemosaicAlgorithm.PPG,
        use_camera_wb=True,
        user_flip=0,
    )
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _find_largest_jpeg(content: bytes) -> Image.Image:
    largest = None
    for _, match in zip(range(32), JPEG_START_PATTERN.finditer(content), strict=False):  # tiles may follow the previews
        image = _open_jpeg(content[match.start() :])
        if image and max(image.size) >= max(largest.size if largest else [MIN_PREVIEW_SIZE]):
            largest = image
    if largest is None:
        raise UnreadableMediaError(
            "it is a RAW file that is damaged or from an unsupported camera, and has no full-size preview"
        )
    return largest
