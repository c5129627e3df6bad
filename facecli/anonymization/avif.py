"""The parts of AVIF that Pillow ignores: color code points, more than 8 bits, and the clean aperture."""

import re
import struct
from contextlib import suppress

import cv2
import numpy as np
from PIL import Image

from facecli.core import transforms
from facecli.core.errors import UnreadableMediaError
from facecli.core.records import Array
from facecli.io.image_decoding import EXIF_ORIENTATION_AXES, get_orientation, to_upright_pixels

type Cicp = tuple[int, int]  # the ITU-T H.273 code points of the color primaries and the transfer function

HDR_TRANSFER_FUNCTIONS = 16, 18  # PQ and HLG
HDR_BIT_DEPTH = 10
ENCODER_SPEED = 8  # from 0 to 10; Pillow's default of 6 takes twice as long
ENCODER_CICP = 1, 13  # sRGB, which Pillow and OpenCV always write
SEQUENCE_HEADER_PREFIX = b"\x12\x00\x0a"  # a temporal delimiter OBU, and the type of a sequence header OBU
METADATA_ITEM_PATTERN = re.compile(rb"(infe\x02.{7})(?:Exif|mime)", re.DOTALL)
CLEAN_APERTURE_PREFIX = b"\0\0\0\x28clap"


def read_cicp(content: bytes) -> Cicp | None:
    """Return the code points of the AVIF `content`, or None if it has an ICC profile or no color information."""
    import pillow_heif

    with suppress(KeyError, ValueError, EOFError, RuntimeError, SyntaxError):  # libheif parses it without a decoder
        nclx = pillow_heif.open_heif(content).info["nclx_profile"]
        return nclx["color_primaries"], nclx["transfer_characteristics"]
    return None


def replace_cicp(content: bytes, cicp: Cicp) -> bytes:
    """Return the encoder's output `content` with `cicp` in the container and the bitstream: decoders read either."""
    patched = bytearray(content)
    struct.pack_into(">HH", patched, content.index(b"colrnclx") + 8, *cicp)
    start = content.index(SEQUENCE_HEADER_PREFIX, content.index(b"mdat")) + len(SEQUENCE_HEADER_PREFIX) + 1
    size = content[start - 1]
    bits = f"{int.from_bytes(content[start : start + size]):0{8 * size}b}"  # its fields are not aligned to bytes
    old_bits, new_bits = ("{:08b}{:08b}".format(*code_points) for code_points in (ENCODER_CICP, cicp))
    patched[start : start + size] = int(new_bits.join(bits.rsplit(old_bits, 1)), 2).to_bytes(size)
    return bytes(patched)


def is_hdr(content: bytes) -> bool:
    cicp = read_cicp(content)
    return cicp is not None and cicp[1] in HDR_TRANSFER_FUNCTIONS


def decode_hdr(source: Image.Image, content: bytes) -> Array:
    """Return the upright RGB pixels of the opaque AVIF `content`, which `source` opened, scaled to uint16."""
    import pillow_heif

    # OpenCV does not recognize a file whose metadata items lie after its first 500 bytes, so give them an unknown type.
    without_metadata = METADATA_ITEM_PATTERN.sub(rb"\1skip", content)
    pixels = cv2.imdecode(np.frombuffer(without_metadata, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        return _rescale_bit_depth(to_upright_pixels(source), 8, 16)
    scaled = _rescale_bit_depth(pixels, pillow_heif.open_heif(content).info["bit_depth"], 16)
    return transforms.reorient_image(cv2.cvtColor(scaled, cv2.COLOR_BGR2RGB), _get_orientation_axes(source))


def encode_hdr(pixels: Array, quality: int, exif: bytes, xmp: bytes) -> bytes:
    """Encode uint16 RGB `pixels` in 10 bits. In 8 bits, PQ shows banding and a tint from the rounding of chroma."""
    metadata = {cv2.IMAGE_METADATA_EXIF: exif.removeprefix(b"Exif\0\0"), cv2.IMAGE_METADATA_XMP: xmp}
    kinds = [kind for kind, value in metadata.items() if value]
    is_encoded, content = cv2.imencodeWithMetadata(
        ".avif",
        cv2.cvtColor(_rescale_bit_depth(pixels, 16, HDR_BIT_DEPTH), cv2.COLOR_RGB2BGR),
        kinds,
        [np.frombuffer(metadata[kind], np.uint8) for kind in kinds],
        [cv2.IMWRITE_AVIF_DEPTH, HDR_BIT_DEPTH, cv2.IMWRITE_AVIF_QUALITY, quality],
    )
    if not is_encoded:
        raise UnreadableMediaError("its copy cannot be encoded as AVIF")
    return bytes(content)


def crop_to_clean_aperture(pixels: Array, source: Image.Image, content: bytes) -> Array:
    """Return the part of the upright `pixels` that viewers show, which the `clap` box of `content` can limit."""
    meta_offset = content.index(b"meta") - 4
    meta_end = meta_offset + int.from_bytes(content[meta_offset : meta_offset + 4])
    if (offset := content.find(CLEAN_APERTURE_PREFIX, meta_offset, meta_end)) < 0:
        return pixels
    # Four fractions: the width, the height, and the offset of the aperture's center from the image's.
    fields = np.array(struct.unpack_from(">8i", content, offset + len(CLEAN_APERTURE_PREFIX)))
    size, center_offset = (fields[::2] / fields[1::2].clip(1)).reshape(2, 2)
    axes = _get_orientation_axes(source)
    upright_size = np.abs(axes @ size)
    top_left = (np.array(pixels.shape[1::-1]) - upright_size) / 2 + axes @ center_offset
    left, top, right, bottom = np.hstack([top_left, top_left + upright_size]).round().clip(0).astype(int)
    cropped = pixels[top:bottom, left:right]
    return np.ascontiguousarray(cropped) if cropped.size else pixels


def _get_orientation_axes(source: Image.Image) -> Array:
    return np.array(EXIF_ORIENTATION_AXES[get_orientation(source)])


def _rescale_bit_depth(pixels: Array, bit_depth: int, output_bit_depth: int) -> Array:
    scale = (2**output_bit_depth - 1) / (2**bit_depth - 1)
    return np.asarray(cv2.addWeighted(pixels, scale, pixels, 0, 0, dtype=cv2.CV_16U))
