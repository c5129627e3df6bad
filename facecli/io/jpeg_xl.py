"""JPEG XL files, which the optional package imagecodecs decodes."""

import struct
from collections.abc import Callable
from types import ModuleType
from typing import Any

from facecli.core.errors import UnreadableMediaError
from facecli.core.extras import format_install_command
from facecli.core.records import Array

SIGNATURES = (b"\xff\x0a", b"\0\0\0\x0cJXL ")  # a bare codestream, and a container
MAX_METADATA_BYTES = 2**22  # of a decompressed box


def decode_jpeg_xl(content: bytes, check_size: Callable[[int, int], None]) -> tuple[Array, dict[str, Any]]:
    """Return the upright pixels of the first frame, and its metadata with the keys of Pillow's `Image.info`.

    `check_size(width, height)` is called before the pixels are decoded.
    """
    codecs = _import_codecs()
    try:
        header = codecs.jpegxl_info(content, planar=False)
        height, width = header["shape"][header["frames"] > 1 :][:2]
        check_size(width, height)
        pixels = codecs.jpegxl_decode(content, 0, planar=False)
    except (RuntimeError, ValueError) as error:
        raise UnreadableMediaError("it is a damaged or incomplete JPEG XL file") from error
    return pixels, {
        "icc_profile": header["iccprofile"],
        "original_orientation": int(header["orientation"]),
        "frame_count": header["frames"],
        "xmp": read_metadata_box(content, b"xml "),
    }


def read_metadata_box(content: bytes, box_type: bytes) -> bytes:
    """Return the payload of the first box of `box_type` in `content`, decompressed, or b"" if there is none."""
    offset = 0
    while content.startswith(SIGNATURES[1]) and offset + 16 <= len(content):
        size, current_type, extended_size = struct.unpack_from(">I4sQ", content, offset)
        start = offset + (16 if size == 1 else 8)
        offset = max(start, offset + {0: len(content), 1: extended_size}.get(size, size))
        if current_type == box_type:
            return content[start:offset]
        if current_type == b"brob" and content.startswith(box_type, start):
            return bytes(_import_codecs().brotli_decode(content[start + 4 : offset], out=MAX_METADATA_BYTES))
    return b""


def _import_codecs() -> ModuleType:
    try:
        import imagecodecs
    except ImportError:
        raise UnreadableMediaError(f"reading JPEG XL needs imagecodecs: run {format_install_command('jxl')}") from None
    return imagecodecs
