"""Rebuilding an ICC profile with only what defines its colors. Its text and header can name a person or a device."""

import io
import re
import struct

from PIL import ImageCms

HEADER_SIZE = 128
# The header's version, class, color space and PCS; its signature; its rendering intent and illuminant.
HEADER_FIELD_RANGES = (8, 24), (36, 40), (64, 80)
FIXED_CREATION_DATE = struct.pack(">6H", 2000, 1, 1, 0, 0, 0)
COLOR_TAG_PATTERN = re.compile(rb"[rgb]XYZ|[rgbk]TRC|wtpt|bkpt|chad|chrm|cicp|lumi|(A2B|B2A|D2B|B2D)[0-3]")
# Editors show a profile's description and recognize these, which identify nobody.
STANDARD_DESCRIPTIONS = {
    *("sRGB", "sRGB built-in", "sRGB IEC61966-2.1", "sRGB2014", "Display P3", "DCI-P3 D65 Gamut with sRGB Transfer"),
    *("Adobe RGB (1998)", "ProPhoto RGB", "Rec. ITU-R BT.2020-1", "Gray Gamma 2.2", "Dot Gain 20%"),
}
GENERIC_DESCRIPTION = "Embedded profile"


def sanitize_icc_profile(profile: bytes) -> bytes:
    """Return a profile that gives the same colors as `profile`, or b"" if `profile` is invalid."""
    try:
        description = ImageCms.getOpenProfile(io.BytesIO(profile)).profile.profile_description
        tags = _read_color_tags(profile)
    except ImageCms.PyCMSError, struct.error, ValueError:
        return b""
    major_version = profile[8]
    description = description if description in STANDARD_DESCRIPTIONS else GENERIC_DESCRIPTION
    tags[b"desc"] = _encode_description(description, major_version)
    tags[b"cprt"] = _encode_unicode_text("none") if major_version >= 4 else b"text" + bytes(4) + b"none\0"
    data_offset = HEADER_SIZE + 4 + 12 * len(tags)
    table = struct.pack(">I", len(tags))
    data = b""
    offsets: dict[bytes, int] = {}  # tags with equal content share it
    for signature, content in tags.items():
        if content not in offsets:
            offsets[content] = data_offset + len(data)
            data += content + bytes(-len(content) % 4)
        table += struct.pack(">4sII", signature, offsets[content], len(content))
    header = bytearray(HEADER_SIZE)
    header[:4] = struct.pack(">I", data_offset + len(data))
    header[24:36] = FIXED_CREATION_DATE
    for start, end in HEADER_FIELD_RANGES:
        header[start:end] = profile[start:end]
    return bytes(header) + table + data


def _read_color_tags(profile: bytes) -> dict[bytes, bytes]:
    (tag_count,) = struct.unpack_from(">I", profile, HEADER_SIZE)
    entries = struct.iter_unpack(">4sII", profile[HEADER_SIZE + 4 :][: 12 * tag_count])
    return {
        signature: profile[offset : offset + size]
        for signature, offset, size in entries
        if COLOR_TAG_PATTERN.fullmatch(signature)
    }


def _encode_description(text: str, major_version: int) -> bytes:
    if major_version >= 4:
        return _encode_unicode_text(text)
    # `textDescriptionType`: ASCII text, then 78 bytes for the empty Unicode and ScriptCode variants.
    return struct.pack(">4s4xI", b"desc", len(text) + 1) + text.encode() + bytes(1 + 78)


def _encode_unicode_text(text: str) -> bytes:
    """Return a `multiLocalizedUnicodeType` with one record."""
    return struct.pack(">4s4xII4sII", b"mluc", 1, 12, b"enUS", 2 * len(text), 28) + text.encode("utf-16-be")
