"""The metadata that defines the color space of an image. A copy keeps the pixel values, so it must keep this too."""

import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from PIL import ExifTags, Image

from facecli.anonymization.icc_profiles import sanitize_icc_profile

PNG_SIGNATURE_SIZE = 8
PNG_HEADER_SIZE = 33  # the signature and the IHDR chunk
PNG_COLOR_CHUNK_SIZES = {b"cICP": 4, b"mDCV": 24, b"cLLI": 8, b"gAMA": 4, b"cHRM": 32, b"sRGB": 1}
HEIF_HDR_KEYS = (
    "content_light_level",
    "mastering_display_colour_volume",
    "ambient_viewing_environment",
    "nominal_diffuse_white_luminance",
)
CICP_KEYS = "color_primaries", "transfer_characteristics"
BT601_MATRIX = 6
UNCALIBRATED_COLOR_SPACE = 0xFFFF
ADOBE_RGB_INTEROP_INDEX = "R03"


def get_icc_profile(source: Image.Image, mode: str) -> bytes:
    """Return the sanitized ICC profile of `source`, or b"" if it has none for the Pillow `mode`, L or RGB."""
    profile = source.info.get("icc_profile")
    color_space = b"GRAY" if mode == "L" else b"RGB "
    return sanitize_icc_profile(profile) if isinstance(profile, bytes) and profile[16:20] == color_space else b""


def build_color_exif(source: Image.Image) -> Image.Exif:
    """Return EXIF data that is empty, or marks Adobe RGB as cameras do in place of a profile, if `source` does."""
    exif = Image.Exif()
    with suppress(Exception):  # Pillow raises many exception types for missing or damaged metadata
        if source.getexif().get_ifd(ExifTags.IFD.Interop)[ExifTags.Interop.InteropIndex] == ADOBE_RGB_INTEROP_INDEX:
            exif[ExifTags.IFD.Exif] = {
                ExifTags.Base.ColorSpace: UNCALIBRATED_COLOR_SPACE,
                ExifTags.IFD.Interop: {ExifTags.Interop.InteropIndex: ADOBE_RGB_INTEROP_INDEX},
            }
    return exif


def get_heif_color_options(source: Image.Image) -> dict[str, Any]:
    """Return the `pillow_heif` save options for the color primaries, transfer function and HDR metadata of `source`."""
    options = {key: source.info[key] for key in HEIF_HDR_KEYS if key in source.info}
    if nclx := source.info.get("nclx_profile"):
        # The matrix and the range apply to the coded YCbCr values only, and the encoder is given RGB.
        options |= {key: nclx[key] for key in CICP_KEYS} | {"matrix_coefficients": BT601_MATRIX, "full_range_flag": 1}
    return options


def copy_png_color_chunks(original: bytes, copy: bytes) -> bytes:
    """Return the PNG `copy` with the color chunks of the PNG `original`, of which Pillow writes only some."""
    color_chunks = {
        name: struct.pack(">I4s", len(data), name) + data + struct.pack(">I", zlib.crc32(name + data))
        for name, data in _iterate_leading_png_chunks(original)
        if PNG_COLOR_CHUNK_SIZES.get(name) == len(data)
    }
    return copy[:PNG_HEADER_SIZE] + b"".join(color_chunks.values()) + copy[PNG_HEADER_SIZE:]


def _iterate_leading_png_chunks(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the name and the data of each chunk before the pixel data."""
    offset = PNG_SIGNATURE_SIZE
    while (name := content[offset + 4 : offset + 8]) not in (b"IDAT", b""):
        size = int.from_bytes(content[offset : offset + 4])
        yield name, content[offset + 8 : offset + 8 + size]
        offset += size + 12
