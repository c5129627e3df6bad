import json
from datetime import datetime
from pathlib import Path

import av
import h5py
import numpy as np
import pillow_heif
import pytest
from PIL import Image

import facecli
from facecli.core.captures import format_capture_times
from facecli.io.capture_times import read_capture_time
from tests.helpers import load_stored_embeddings, run_command, save_image
from tests.raw_samples import encode_jpeg_xl, make_exif, write_dng

EXIF_TIME = "2021:07:04 12:30:05"
TIME = datetime(2021, 7, 4, 12, 30, 5)
IMAGE = Image.new("RGB", (64, 48), "gray")


def write_sidecar(path):
    Path(path).write_text(json.dumps({"photoTakenTime": {"timestamp": "1625401805"}}))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "avif", "heic", "jxl", "dng"])
def test_exif_time_is_read_from_every_format(suffix):
    path = f"a.{suffix}"
    exif = make_exif(EXIF_TIME).tobytes()
    if suffix == "heic":
        pillow_heif.from_pillow(IMAGE).save(path, exif=exif)
    elif suffix == "jxl":
        Path(path).write_bytes(encode_jpeg_xl(IMAGE, EXIF_TIME))
    elif suffix == "dng":
        write_dng(path, IMAGE, time=EXIF_TIME)
    else:
        IMAGE.save(path, exif=exif)
    assert read_capture_time(path) == TIME


@pytest.mark.parametrize("text", ["0000:00:00 00:00:00", "    :  :     :  :  ", "1970:01:01 00:00:00", ""])
def test_unset_clock_gives_no_time(text):
    assert read_capture_time(save_image(IMAGE, "a.jpg", exif=make_exif(text))) is None


@pytest.mark.parametrize(
    ("name", "sidecar_name"),
    [
        ("a.jpg", "a.jpg.json"),
        ("a.jpg", "a.jpg.supplemental-metadata.json"),
        ("a(1).jpg", "a.jpg.supplemental-metadata(1).json"),
        ("a-edited.jpg", "a.jpg.supplemental-metadata.json"),
        (f"{'a' * 36}.jpg", f"{'a' * 36}.jpg.suppl.json"),
    ],
)
def test_takeout_sidecar_gives_the_time(name, sidecar_name):
    write_sidecar(sidecar_name)
    assert read_capture_time(save_image(IMAGE, name)) == TIME
    Path(sidecar_name).write_text("[")
    assert read_capture_time(name) is None


def test_xmp_gives_the_time_if_exif_does_not():
    assert read_capture_time(save_image(IMAGE, "a.jpg", xmp=b'<x xmp:CreateDate="2021-07-04T12:30:05+02:00"/>')) == TIME


def test_video_time_is_its_creation_time():
    with av.open("a.mp4", "w") as container:
        container.metadata["creation_time"] = "2021-07-04T12:30:05Z"
        stream = container.add_stream("mpeg4", rate=25, width=64, height=48)
        container.mux([*stream.encode(av.VideoFrame.from_image(IMAGE)), *stream.encode(None)])
    assert read_capture_time("a.mp4") == TIME


@pytest.mark.parametrize("output", ["a.h5", "a.npz", "a.csv"])
def test_embeddings_file_stores_the_time_of_each_face(probe_images, output):
    save_image(probe_images["Ann"], "album/a.jpg", exif=make_exif(EXIF_TIME))
    save_image(probe_images["Bob"], "album/b.jpg")
    run_command("embed", "album", "-o", output)
    assert list(format_capture_times(load_stored_embeddings(output).faces.capture_time)) == [TIME.isoformat(), ""]
    assert facecli.read(output).capture_time[0] == TIME


def test_rerun_adds_times_to_an_older_file_without_embedding_again(probe_images):
    run_command("embed", save_image(probe_images["Ann"], "a.jpg", exif=make_exif(EXIF_TIME)), "-o", "a.h5")
    with h5py.File("a.h5", "a") as file:
        del file["capture_time"]
    assert np.isnat(load_stored_embeddings("a.h5").faces.capture_time).all()
    assert "1 reused" in run_command("embed", "a.jpg", "-o", "a.h5").stderr
    assert load_stored_embeddings("a.h5").faces.capture_time.tolist() == [TIME]
