"""What the copy of an image keeps, and what it must not."""

import io
import struct
from pathlib import Path

import av
import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image, ImageCms, PngImagePlugin

from facecli.anonymization import avif
from facecli.anonymization.copy_formats import get_copy_name
from facecli.anonymization.image_writer import decode_for_copy, encode_image_copy
from facecli.io.image_decoding import open_image, read_embedded_xmp
from facecli.io.images import LazyImage
from facecli.io.xmp import XmpDocument
from tests import raw_samples

OWNER = "Ann Smith"
FORMATS = ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"]
COLORS = Image.fromarray(np.array([[(220, 30, 30), (30, 180, 50)], [(30, 60, 220), (90, 90, 90)]], np.uint8))
IMAGE = COLORS.resize((64, 64), Image.Resampling.NEAREST)


def encode_original(image_format, image=IMAGE, **options):
    stream = io.BytesIO()
    if image_format == "HEIF":
        pillow_heif.from_pillow(image).save(stream, **options)
    else:
        image.save(stream, image_format, **options)
    return stream.getvalue()


def copy_image(original, source_path="a", **options):
    return encode_image_copy(original, decode_for_copy(LazyImage(original)), source_path, **options)


def contains_text(content, text):
    return any(text.encode(encoding) in content for encoding in ("utf-8", "utf-16-be"))


def assert_same_values(copy, original):
    copy_pixels, original_pixels = (LazyImage(content).decode_at_scale()[0] for content in (copy, original))
    np.testing.assert_allclose(copy_pixels[16::32, 16::32], original_pixels[16::32, 16::32].astype(int), atol=3)


def build_owned_profile(color_space=b"RGB ", major_version=2):
    """Return a display profile with a gamma of 1.5 that names its owner in its header and in each kind of text tag."""

    def encode_xyz(*values):
        return struct.pack(">4s4x3i", b"XYZ ", *(round(65536 * value) for value in values))

    white_point = encode_xyz(0.9642, 1, 0.8249)
    curve = struct.pack(">4s4xIH2x", b"curv", 1, 384)
    text = struct.pack(">4s4xI12s80x", b"desc", 12, OWNER.encode())
    tags = dict.fromkeys([b"desc", b"dmdd", b"mine"], text) | {b"wtpt": white_point}
    tags |= dict.fromkeys([b"kTRC"] if color_space == b"GRAY" else [b"rTRC", b"gTRC", b"bTRC"], curve)
    tags[b"rXYZ"] = encode_xyz(0.515, 0.241, 0)
    tags[b"gXYZ"] = encode_xyz(0.292, 0.692, 0.042)
    tags[b"bXYZ"] = encode_xyz(0.157, 0.067, 0.784)
    offset = 132 + 12 * len(tags)
    table = struct.pack(">I", len(tags))
    for signature, content in tags.items():
        table += struct.pack(">4sII", signature, offset, len(content))
        offset += len(content)
    fields = offset, major_version, b"mntr", color_space, b"XYZ ", b"acsp", white_point[8:], OWNER.encode()
    return struct.pack(">I4xB3x4s4s4s12x4s28x12s48s", *fields) + table + b"".join(tags.values())


def convert_to_srgb(image, profile):
    return np.asarray(ImageCms.profileToProfile(image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), 0, "RGB"))


@pytest.mark.parametrize(
    ("image_format", "mode", "major_version"),
    [*((name, "RGB", 2) for name in FORMATS), ("JPEG", "RGB", 4), ("JPEG", "L", 2), ("PNG", "L", 4)],
)
def test_icc_profile_keeps_its_colors_and_loses_its_owner(image_format, mode, major_version):
    image = IMAGE.convert(mode)
    profile = build_owned_profile(b"GRAY" if mode == "L" else b"RGB ", major_version)
    copy = copy_image(encode_original(image_format, image, icc_profile=profile))
    copied_profile = open_image(copy).info["icc_profile"]
    assert not contains_text(copied_profile + copy, OWNER)
    np.testing.assert_array_equal(convert_to_srgb(image, copied_profile), convert_to_srgb(image, profile))
    assert ImageCms.getProfileDescription(io.BytesIO(copied_profile)).strip() == "Embedded profile"


def test_cmyk_image_is_converted_through_its_profile():
    lab_color = bytes([128, 178, 128])  # a dark pink, to which the profile maps every ink combination
    ramp = bytes(range(256))
    lookup_table = struct.pack(">4s4x3Bx9i", b"mft1", 4, 3, 2, *(65536 * np.eye(3, dtype=int)).flat)
    lookup_table += 4 * ramp + 16 * lab_color + 3 * ramp
    header = struct.pack(">I4xB3x4s4s4s12x4s88x", 144 + len(lookup_table), 2, b"prtr", b"CMYK", b"Lab ", b"acsp")
    profile = header + struct.pack(">I4sII", 1, b"A2B0", 144, len(lookup_table)) + lookup_table
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image = Image.new("CMYK", (32, 16), (200, 0, 0, 0))
    copy = open_image(copy_image(encode_original("JPEG", image, icc_profile=profile, exif=exif)))
    assert copy.size == (16, 32) and "icc_profile" not in copy.info
    np.testing.assert_allclose(copy.getpixel((8, 8)), convert_to_srgb(image, profile)[8, 8].astype(int), atol=3)


def test_invalid_icc_profile_is_dropped():
    profile = bytes(16) + b"RGB " + OWNER.encode() * 20
    assert "icc_profile" not in open_image(copy_image(encode_original("JPEG", icc_profile=profile))).info


@pytest.mark.parametrize("cicp", [(12, 13), (9, 16), (9, 18)], ids=["p3", "pq", "hlg"])
def test_avif_keeps_its_primaries_and_transfer_function(cicp):
    original = bytearray(encode_original("AVIF"))
    struct.pack_into(">HH", original, original.index(b"colrnclx") + 8, *cicp)
    copy = copy_image(bytes(original))
    assert struct.unpack_from(">HH", copy, copy.index(b"colrnclx") + 8) == cicp
    with av.open(io.BytesIO(copy)) as container:
        frame = next(container.decode(video=0))
    assert (frame.color_primaries, frame.color_trc) == cicp
    assert frame.format.components[0].bits == (8 if cicp[1] == 13 else 10)
    assert_same_values(copy, bytes(original))


def test_hdr_avif_is_upright_and_has_no_tint():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif[ExifTags.Base.Artist] = OWNER
    gradient = Image.fromarray(np.linspace((150, 170, 190), (90, 100, 80), 128).astype(np.uint8)[None].repeat(64, 0))
    original = avif.replace_cicp(encode_original("AVIF", gradient, exif=exif), (9, 16))
    copy = copy_image(original, keep_attribution=True)
    errors = decode_for_copy(LazyImage(copy)) / 257 - LazyImage(original).decode_at_scale()[0]
    assert np.abs(errors.mean(axis=(0, 1))).max() < 0.25 and np.abs(errors).max() < 4
    assert dict(open_image(copy).getexif()) == {ExifTags.Base.Artist: OWNER}
    assert not contains_text(copy_image(original), OWNER)


def test_hdr_avif_with_long_metadata_keeps_its_ten_bits():
    levels = np.arange(500, 564)
    pixels = np.broadcast_to((levels * 65535 / 1023).round().astype(np.uint16)[:, None], (64, 64, 3)).copy()
    original = avif.replace_cicp(avif.encode_hdr(pixels, 100, b"", b"<x>" + 900 * b" " + b"</x>"), (9, 16))
    np.testing.assert_allclose(decode_for_copy(LazyImage(original))[0, :, 1] / 65535 * 1023, levels, atol=1)


@pytest.mark.parametrize(("orientation", "expected_size"), [(1, (32, 16)), (6, (16, 32))])
def test_pixels_outside_the_clean_aperture_of_an_avif_are_cut(orientation, expected_size):
    image = Image.new("RGB", (96, 64), "white")
    image.paste((40, 40, 40), (56, 8, 88, 24))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    content = bytearray(encode_original("AVIF", image, exif=exif))
    box = struct.pack(">I4s8i", 40, b"clap", 32, 1, 16, 1, 24, 1, -16, 1)
    ipma = content.index(b"ipma")
    sizes = {content.index(name) - 4: growth for name, growth in {b"meta": 41, b"iprp": 41, b"ipco": 40}.items()}
    for offset, growth in (sizes | {ipma - 4: 1, content.index(b"iloc") + 18: 41}).items():  # the last: a data offset
        struct.pack_into(">I", content, offset, int.from_bytes(content[offset : offset + 4]) + growth)
    content[ipma + 14] += 1  # the item's property count, and its index of the new, essential property
    content.insert(ipma + 19, 0x80 + content[ipma + 14])
    content[ipma - 4 : ipma - 4] = box
    assert pillow_heif.open_heif(bytes(content)).size == expected_size
    copy = open_image(copy_image(bytes(content)))
    assert copy.size == expected_size and np.asarray(copy).max() < 60


@pytest.mark.parametrize(("primaries", "transfer", "mode"), [(12, 13, "RGB"), (9, 16, "RGB;16"), (9, 18, "RGB;16")])
def test_heic_keeps_its_color_space_bit_depth_and_light_level(primaries, transfer, mode):
    pixels = np.asarray(IMAGE) if mode == "RGB" else np.asarray(IMAGE).astype(np.uint16) * 257
    light_level = {"max_content_light_level": 1000, "max_pic_average_light_level": 400}
    cicp = {"color_primaries": primaries, "transfer_characteristics": transfer}
    stream = io.BytesIO()
    pillow_heif.from_bytes(mode, IMAGE.size, pixels.tobytes()).save(
        stream, content_light_level=light_level, matrix_coefficients=9, full_range_flag=1, **cicp
    )
    copy = copy_image(stream.getvalue())
    info = pillow_heif.open_heif(copy).info
    assert info["nclx_profile"].items() >= cicp.items() and info["content_light_level"] == light_level
    assert info["bit_depth"] == (8 if mode == "RGB" else 10)
    assert_same_values(copy, stream.getvalue())


def test_png_keeps_its_color_chunks():
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"cICP", bytes([9, 16, 0, 1]))
    chunks.add(b"gAMA", struct.pack(">I", 100_000))
    chunks.add_text("Title", OWNER)
    copy = copy_image(encode_original("PNG", pnginfo=chunks))
    assert b"cICP\x09\x10\x00\x01" in copy and open_image(copy).info == {"gamma": 1}
    open_image(copy).verify()


def test_camera_jpeg_in_adobe_rgb_keeps_that_marker():
    exif = Image.Exif()
    interoperability = {ExifTags.Interop.InteropIndex: "R03"}
    exif[ExifTags.IFD.Exif] = {ExifTags.IFD.Interop: interoperability, ExifTags.Base.CameraOwnerName: OWNER}
    copy = copy_image(encode_original("JPEG", exif=exif.tobytes()))
    assert open_image(copy).getexif().get_ifd(ExifTags.IFD.Interop) == interoperability
    assert not contains_text(copy, OWNER)


def test_jpeg_comment_gain_map_and_motion_photo_trailer_are_removed():
    original = encode_original("MPO", save_all=True, append_images=[IMAGE.convert("L")], comment=OWNER)
    copy = copy_image(original + b"\0\0\0\x18ftypmp42" + OWNER.encode())
    assert copy.count(b"\xff\xd8") == 1 and copy.endswith(b"\xff\xd9") and not contains_text(copy, OWNER)


@pytest.mark.parametrize("image_format", FORMATS)
def test_keep_attribution_keeps_only_author_and_copyright(image_format):
    exif = Image.Exif()
    exif[ExifTags.Base.Artist] = "Zoë Lee".encode()
    exif[ExifTags.Base.Copyright] = "© Zoë Lee".encode()
    exif[ExifTags.Base.ImageDescription] = OWNER
    original = encode_original(image_format, exif=exif if image_format == "TIFF" else exif.tobytes())
    assert not contains_text(copy_image(original), "Lee")
    copy = copy_image(original, keep_attribution=True)
    assert not contains_text(copy, OWNER)
    assert open_image(copy).getexif()[ExifTags.Base.Artist].encode("latin-1").decode() == "Zoë Lee"
    assert ">© Zoë Lee<" in read_embedded_xmp(open_image(copy)).decode()


def test_attribution_prefers_xmp_and_omits_its_other_properties():
    document = XmpDocument()
    document.add_text_property("dc:creator", "Seq", ["Zoë Lee", "Bo Li"])
    document.add_text_property("dc:subject", "Bag", [OWNER])
    exif = Image.Exif()
    exif[ExifTags.Base.Artist] = OWNER
    copy = copy_image(encode_original("JPEG", xmp=document.serialize(), exif=exif), keep_attribution=True)
    assert contains_text(copy, "Zoë Lee; Bo Li") and not contains_text(copy, OWNER)


@pytest.mark.parametrize("name", ["a.NEF", "a.dng", "a.jxl"])
def test_copy_of_a_read_only_format_is_an_upright_jpeg(name):
    upright = IMAGE.resize((1600, 1200), Image.Resampling.NEAREST)
    match name:
        case "a.NEF":
            raw_samples.write_unsupported_raw(name, upright, orientation=6)
        case "a.dng":
            raw_samples.write_dng(name, upright, orientation=6)
        case _:
            Path(name).write_bytes(raw_samples.encode_jpeg_xl(upright, "2021:07:04 12:30:05", orientation=6))
    copy = copy_image(Path(name).read_bytes(), name)
    assert get_copy_name(name) == f"{name}.jpg"
    assert (open_image(copy).format, open_image(copy).size) == ("JPEG", upright.size) and not open_image(copy).getexif()
    assert np.asarray(open_image(copy))[300::600, 400::800].argmax(axis=2).flat[:3].tolist() == [0, 1, 2]
