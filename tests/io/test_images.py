"""Decoding and scanning of images in the variants that cameras and editors write."""

import io
import os
import struct
import zlib
from pathlib import Path

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import Image

from facecli.io.images import LazyImage
from tests.helpers import COLLINS_EYES, parse_landmarks, run_and_parse_csv, run_command, run_expecting_error, save_image

TRANSPOSE_BY_ORIENTATION = {  # for each EXIF orientation, the transposition from upright to stored pixels
    2: Image.FLIP_LEFT_RIGHT,
    3: Image.ROTATE_180,
    4: Image.FLIP_TOP_BOTTOM,
    5: Image.TRANSPOSE,
    6: Image.ROTATE_90,
    7: Image.TRANSVERSE,
    8: Image.ROTATE_270,
}


def assert_eyes_detected(path, scale=1, *options):
    (face,) = run_and_parse_csv("window-detect", path, *options)
    np.testing.assert_allclose(parse_landmarks(face)[:2] / scale, COLLINS_EYES, atol=4)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "heic", "avif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(collins_image, orientation, suffix):
    pillow_heif.register_heif_opener()
    upright = collins_image.crop((0, 0, 400, 240))
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = upright.transpose(TRANSPOSE_BY_ORIENTATION[orientation]) if orientation > 1 else upright
    assert_eyes_detected(save_image(stored, f"photo.{suffix}", exif=exif.tobytes()))


def test_large_rotated_jpeg_is_decoded_reduced_with_full_size_coordinates(collins_image):
    exif = Image.Exif()
    exif[0x0112] = 6
    save_image(
        collins_image.crop((0, 0, 500, 300)).resize((5000, 3000)).transpose(TRANSPOSE_BY_ORIENTATION[6]),
        "big.jpg",
        exif=exif,
    )
    assert LazyImage.read("big.jpg").decode_at_scale(0.2)[0].shape == (750, 1250, 3)
    assert_eyes_detected("big.jpg", 10)


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        *[("RGBA", "a.png"), ("P", "a.png"), ("L", "a.jpg"), ("LA", "a.png"), ("CMYK", "a.jpg"), ("CMYK", "a.tif")],
        *[("RGB", "a.bmp"), ("P", "a.gif"), ("L", "a.pgm"), ("RGB", "a.ppm"), ("RGB", "A.JPG")],
    ],
)
def test_color_modes_and_formats_are_decoded(collins_image, mode, name):
    assert_eyes_detected(save_image(collins_image.convert(mode), name))


@pytest.mark.parametrize(
    ("name", "white_level"), [("a.png", 65535), ("a.tif", 65535), ("a.pgm", 65535), ("a.tif", 4095)]
)
def test_16_bit_grayscale_is_scaled_to_uint8(collins_image, name, white_level):
    gray = np.asarray(collins_image.convert("L"))
    save_image(Image.fromarray((gray * (white_level / 255)).astype(np.uint16)), name)
    assert np.abs(LazyImage.read(name).decode_at_scale()[0][..., 0] - gray.astype(int)).max() <= 1


def test_mpo_decodes_first_frame(collins_image, hopper_image):
    assert_eyes_detected(save_image(collins_image, "a.mpo", save_all=True, append_images=[hopper_image]))


def test_scan_detects_images_by_signature_and_skips_other_files(collins_image):
    for name in "png-inside.jpg", "no-extension", "notes.txt", ".hidden.png", ".cache/a.png":
        save_image(collins_image, f"album/{name}", format="PNG")
    for name in "clip.MOV", "shot.psd", "new.exr", "readme.md":
        Path("album", name).write_text("not a photo")
    os.symlink("..", "album/.cache/loop")
    os.symlink(".", "album/loop")
    result = run_command("window-detect", "album", "--count")
    assert result.stdout.split()[1:] == [
        f"album/{name},1,ok" for name in ("no-extension", "notes.txt", "png-inside.jpg")
    ]
    assert "1 videos skipped" in result.stderr and "2 files skipped, because their format" in result.stderr


def test_corrupt_images_are_reported_counted_and_recorded(collins_image):
    content = Path(save_image(collins_image, "album/good.jpg")).read_bytes()
    for name, corrupt_content in ("cut.jpg", content[: len(content) // 2]), ("empty.jpg", b""), ("text.jpg", b"hello"):
        Path("album", name).write_bytes(corrupt_content)
    assert [row["status"].split(":")[0] for row in run_and_parse_csv("window-detect", "album")] == [
        "unreadable",
        "unreadable",
        "ok",
        "unreadable",
    ]
    stderr = run_command("window-detect", "album").stderr
    assert all(text in stderr for text in ("cut.jpg", "empty.jpg", "text.jpg", "3 had errors"))
    assert "cut.jpg" in run_expecting_error("window-detect", "album", "--strict", "-o", "faces.csv")
    assert "empty.jpg: the file is empty" in run_expecting_error("window-detect", "album/empty.jpg", "-o", "faces.csv")
    assert os.listdir() == ["album"]


def encode_jpeg(image, **options):
    image.save(content := io.BytesIO(), "JPEG", **options)
    return content.getvalue()


@pytest.mark.parametrize("size", [512, 3000])
@pytest.mark.parametrize("progressive", [False, True])
def test_truncated_jpeg_is_decoded_unless_too_incomplete(collins_image, size, progressive):
    complete_jpeg = encode_jpeg(collins_image.resize((size, size)), progressive=progressive)
    video = b"\0\0\0\x18ftypmp42" + np.random.default_rng(0).bytes(50_000)
    for content in complete_jpeg[:-2], complete_jpeg[:-2] + video, complete_jpeg[: len(complete_jpeg) * 98 // 100]:
        Path("a.jpg").write_bytes(content)
        assert_eyes_detected("a.jpg", size / 512, "--min-face", size / 8)
    Path("a.jpg").write_bytes(complete_jpeg[: len(complete_jpeg) // 4])
    assert "truncated" in run_expecting_error("window-detect", "a.jpg")


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_corrupt_metadata_does_not_prevent_decoding(collins_image, suffix):
    orientation_tag = struct.pack("<HHIHH", 274, 3, 1, 6, 0)
    mistyped_tag = struct.pack("<HHI4s", 282, 2, 3, b"72")
    block = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation_tag + mistyped_tag + bytes(4)
    assert_eyes_detected(save_image(collins_image.transpose(TRANSPOSE_BY_ORIENTATION[6]), f"a.{suffix}", exif=block))
    for unreadable in b"Exif\0\0" + bytes(40), block[:6] + block[10:]:
        assert_eyes_detected(save_image(collins_image, f"a.{suffix}", exif=unreadable, dpi=(72, 72)))


@pytest.mark.parametrize(
    ("name", "white_level"), [("a.png", 4095), ("a.tif", 4095), ("a.ppm", 1023), ("a.png", 65535), ("a.tif", 1.0)]
)
def test_16_bit_and_float_color_is_scaled_to_uint8(collins_image, name, white_level):
    pixels = np.asarray(collins_image)
    cv2.imwrite(name, (pixels[..., ::-1] * (white_level / 255)).astype(np.float32 if white_level == 1 else np.uint16))
    assert np.abs(LazyImage.read(name).decode_at_scale()[0] - pixels.astype(int)).max() <= 1


@pytest.mark.parametrize("name", ["a.gif", "a.tif", "a.webp"])
def test_multi_frame_image_logs_warning(collins_image, name):
    save_image(collins_image, name, save_all=True, append_images=[collins_image.rotate(180)])
    assert "only its first picture is read" in run_command("window-detect", name).stderr
    assert "Warning" not in run_command("window-detect", save_image(collins_image, name)).stderr


def test_scan_skips_cache_directories_and_reports_special_files(hopper_image):
    cache_directories = (
        "@eaDir/a.jpg",
        "#recycle",
        "$RECYCLE.BIN",
        "Catalog Previews.lrdata",
        "Photos.photoslibrary/resources",
    )
    for directory in "resources", "Photos.photoslibrary/originals", *cache_directories:
        save_image(hopper_image.reduce(3), f"album/{directory}/a.jpg")
    os.mkfifo("album/pipe.jpg")
    os.symlink("self.jpg", "album/self.jpg")
    stderr = run_command("window-detect", "album", "--count").stderr
    assert all(
        text in stderr
        for text in ("5 thumbnail or trash directories", "pipe.jpg: skipped", "self.jpg: Too many", "2 faces")
    )


def test_labels_are_unicode_normalized(hopper_image):
    for directory in "one/Jos\u00e9", "other/Jose\u0301":
        save_image(hopper_image.reduce(3), f"{directory}/a.jpg")
    assert [row["label"] for row in run_and_parse_csv("embed", "one", "other")] == ["Jos\u00e9"] * 2


def test_image_over_pixel_limit_is_rejected_from_header():
    def encode_chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = encode_chunk(b"IHDR", struct.pack(">IIBBBBB", 17_000, 17_000, 8, 2, 0, 0, 0))
    Path("bomb.png").write_bytes(
        b"\x89PNG\r\n\x1a\n" + header + encode_chunk(b"IDAT", zlib.compress(b"\0")) + encode_chunk(b"IEND", b"")
    )
    assert "limit of 260 megapixels" in run_expecting_error("window-detect", "bomb.png")


@pytest.mark.parametrize("size", [(1, 1), (3, 5000), (5000, 2)])
def test_degenerate_image_sizes_give_no_face(size):
    assert (
        run_and_parse_csv("window-detect", save_image(Image.new("RGB", size), "a.png"), "--expect-face")[0]["status"]
        == "no face"
    )


def test_status_cell_names_an_option_as_the_command_line_does(monkeypatch):
    monkeypatch.setattr("facecli.io.images.MAX_PIXELS", 4 * 300**2)
    for side in (32, 290):
        Image.new("RGB", (side, side)).save(f"{side}.png")
    rows = run_and_parse_csv("window-detect", "32.png", "290.png", "--min-face", 4)
    assert rows[-1]["status"].endswith("raise --min-face")
