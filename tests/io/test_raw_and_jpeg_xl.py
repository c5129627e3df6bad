import shutil
import sys
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from facecli.core.errors import UnreadableMediaError
from facecli.io.images import LazyImage
from facecli.io.media_lists import collect_media
from tests.helpers import run_and_parse_csv, run_command, run_expecting_error, save_image, start_command
from tests.raw_samples import encode_jpeg_xl, write_dng, write_unsupported_raw


@pytest.fixture
def photo(collins_image):
    return collins_image.crop((0, 0, 512, 384))


def measure_error(path, expected):
    """Return the mean absolute difference between the pixels of `path` and `expected`, which must be of one size."""
    image = LazyImage.read(path)
    assert image.size == expected.size
    return np.abs(image.decode_at_scale()[0] - np.asarray(expected).astype(int)).mean()


@pytest.mark.parametrize("orientation", [1, 3, 6, 8])
def test_raw_is_read_upright_by_its_preview(photo, orientation):
    assert measure_error(write_dng("a.dng", ImageOps.invert(photo), photo, orientation), photo) < 4


@pytest.mark.parametrize(("preview_size", "orientation"), [(None, 1), (None, 6), ((320, 240), 8)])
def test_raw_without_a_large_preview_is_developed(photo, preview_size, orientation):
    preview = preview_size and ImageOps.invert(photo).resize(preview_size)
    assert measure_error(write_dng("a.dng", photo, preview, orientation), photo) < 15


def test_raw_is_recognized_by_content(photo):
    assert LazyImage.read(write_dng("a.tif", photo)).size == photo.size


def test_raw_that_libraw_rejects_is_read_by_its_preview(photo):
    preview = photo.resize((1024, 768))
    assert measure_error(write_unsupported_raw("a.nef", preview, 6), preview) < 4


def test_raw_is_never_read_as_its_thumbnail(photo):
    assert "a RAW file" in run_expecting_error("window-detect", write_unsupported_raw("a.nef", photo))
    content = Path(write_dng("a.dng", photo)).read_bytes()
    with pytest.raises(UnreadableMediaError, match="a RAW file"):
        LazyImage(content[: len(content) // 2])


def test_tiff_with_a_pyramid_is_not_raw(photo):
    with tifffile.TiffWriter("a.tif") as file:
        file.write(np.asarray(photo), subifds=1)
        file.write(np.asarray(photo.reduce(2)), subfiletype=1)
    assert measure_error("a.tif", photo) == 0


@pytest.mark.parametrize("orientation", [1, 6])
def test_jpeg_xl_is_read_upright(photo, orientation):
    Path("a.jxl").write_bytes(encode_jpeg_xl(photo, "2020:01:02 03:04:05", orientation))
    assert measure_error("a.jxl", photo) < 4


@pytest.mark.parametrize(("mode", "scale"), [("L", np.uint8(1)), ("RGBA", np.uint8(1)), ("RGB", np.uint16(257))])
def test_jpeg_xl_is_read_in_any_mode(photo, mode, scale):
    image = photo.reduce(4).convert(mode)
    Path("a.jxl").write_bytes(imagecodecs.jpegxl_encode(np.asarray(image) * scale, lossless=True, effort=1))
    assert measure_error("a.jxl", image.convert("RGB")) < 1


def test_unreadable_jpeg_xl_names_the_cause(photo, monkeypatch):
    content = encode_jpeg_xl(photo, "")
    for length in 20, len(content) // 2:
        with pytest.raises(UnreadableMediaError, match="damaged or incomplete JPEG XL"):
            LazyImage(content[:length])
    monkeypatch.setattr("facecli.io.image_decoding.MAX_PIXELS", 1000)
    with pytest.raises(UnreadableMediaError, match="larger than the limit"):
        LazyImage(content)
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    with pytest.raises(UnreadableMediaError, match=r"needs imagecodecs: run .*pip install"):
        LazyImage(content)


def test_directory_of_mixed_formats_gives_one_face_per_capture(photo):
    save_image(photo, "album/pair.JPG")
    shutil.copy(write_dng("album/pair.dng", photo, photo), "album/alone.DNG")
    write_dng("album/developed.dng", photo)
    Path("album/new.jxl").write_bytes(encode_jpeg_xl(photo, ""))
    rows = run_and_parse_csv("window-detect", "album", "--count")
    names = ["alone.DNG", "developed.dng", "new.jxl", "pair.JPG"]
    assert [(Path(row["path"]).name, row["count"]) for row in rows] == [(name, "1") for name in names]


@pytest.mark.parametrize(
    ("raw_name", "jpeg_name"),
    [
        ("IMG_1.CR2", "img_1.jpg"),
        ("PXL_1.RAW-02.ORIGINAL.dng", "PXL_1.RAW-01.MP.COVER.jpg"),
        ("0CD6396A-62FA-529A-9E7B-BEC1B5EDD991_4.nef", "0CD6396A-62FA-529A-9E7B-BEC1B5EDD991.jpeg"),
    ],
)
def test_raw_beside_its_jpeg_is_skipped_unless_the_jpeg_is_a_thumbnail(raw_name, jpeg_name):
    Path(raw_name).write_bytes(bytes(10_000))
    Path(jpeg_name).write_bytes(bytes(1000))
    assert [item.path for item in collect_media([Path()])] == [jpeg_name]
    assert len(collect_media([Path()], keep_raw_pairs=True)) == 2
    Path(jpeg_name).write_bytes(bytes(50))
    assert len(collect_media([Path()])) == 2


def test_workers_develop_raw_files_after_their_parent_did(photo):
    Path("album").mkdir()
    for index in range(3):
        write_dng(f"album/{index}.dng", photo)
    process = start_command("classify-faces", "album", "--gallery", write_dng("Eileen.dng", photo), "-j", 1)
    try:
        stdout, stderr = process.communicate(timeout=300)
    finally:
        process.kill()
    assert stdout.count(",0,Eileen,") == 3 and "deadlock" not in stderr


def test_every_skipped_image_is_reported():
    for name in "a.jpg", ".b.jpg", ".private/c.jpg", "._a.jpg":
        save_image(Image.new("RGB", (32, 32)), f"album/{name}")
    for name in "a.nef", "d.psd", ".e.HEIC.icloud", "go.mod", "notes.txt":
        Path("album", name).write_text("text")
    warnings = run_command("window-detect", "album").stderr.splitlines()[:-1]
    assert len(warnings) == 3
    for start, name in ("3 hidden", ".b.jpg"), ("1 files", "d.psd"), ("1 RAW", "a.nef"):
        assert any(start in warning and name in warning for warning in warnings)
