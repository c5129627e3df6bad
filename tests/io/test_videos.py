"""The video reader gives the frames that a player shows."""

import av
import numpy as np
import pytest
from av.stream import Disposition

from facecli.io.videos import is_video, open_video
from tests.video_samples import (
    add_video_stream,
    encode_images,
    make_solid_image,
    measure_combing,
    read_frames,
    write_cropped_video,
    write_interlaced_video,
    write_video,
)


@pytest.mark.parametrize(
    ("name", "rotation", "shape"), [("a.mov", 0, (48, 64)), ("a.mkv", 0, (48, 64)), ("a.mp4", 90, (64, 48))]
)
def test_container_crop_is_applied(name, rotation, shape):
    frames = read_frames(write_cropped_video(name, rotation))
    assert [pixels.shape[:2] for _, pixels in frames] == [shape] * 3
    assert max(pixels.max() for _, pixels in frames) < 60


@pytest.mark.parametrize("field_order", ["tff", "bff"])
def test_interlaced_frames_show_their_first_field(field_order):
    frames = read_frames(write_interlaced_video("a.mts", field_order))
    assert [time for time, _ in frames] == pytest.approx(np.arange(12) / 25, abs=1e-3)
    for index, (_, pixels) in enumerate(frames):
        assert measure_combing(pixels) < 3
        assert np.flatnonzero(pixels.mean(axis=(0, 2)) > 190).tolist() == list(range(8 * index, 8 * index + 24))


def test_segments_of_interlaced_video_partition_its_frames():
    write_interlaced_video("a.mts")
    times = []
    for span in (0, 0.1), (0.1, 0.3), (0.3, 9):
        with open_video("a.mts") as video:
            times.append([round(25 * frame.time) for frame in video.iterate_frames(*span)])
    assert times == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]


def test_seeking_keeps_the_times_of_frames_that_share_a_program_stream_packet():
    images = [np.roll(make_solid_image(110, (480, 32)) * (np.arange(480) < 40)[:, None], 3 * i, 1) for i in range(120)]
    write_video("a.mpg", images, codec="mpeg2video", gop_size=15)

    def read_span(*span):
        with open_video("a.mpg") as video:
            return [(round(frame.time, 3), frame.to_rgb()[0, :, 0].argmax()) for frame in video.iterate_frames(*span)]

    for boundary in np.arange(0.3, 4.5, 0.3):
        assert read_span(0, boundary) + read_span(boundary) == read_span()


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
@pytest.mark.parametrize(("preview_frame_count", "default_index"), [(1, 0), (1, 1), (3, 1)])
def test_preview_stream_is_not_read(name, preview_frame_count, default_index):
    with av.open(name, "w") as container:
        streams = [add_video_stream(container, (160, 120)), add_video_stream(container)]
        streams[default_index].disposition = Disposition.default
        encode_images(streams[0], [make_solid_image(0, (160, 120))] * preview_frame_count)
        encode_images(streams[1], [make_solid_image(200)] * 8)
    assert [pixels.shape for _, pixels in read_frames(name)] == [(96, 128, 3)] * 8


@pytest.mark.parametrize(
    ("name", "muxer", "codec"),
    [
        ("a.MOD", "vob", "mpeg2video"),
        ("a.TOD", "mpegts", "mpeg2video"),
        ("a.mxf", "mxf", "mpeg2video"),
        ("a.ts", "mpegts", "libx264"),
        ("a.3gpp", "3gp", "libx264"),
    ],
)
def test_camcorder_formats_are_read(name, muxer, codec):
    assert is_video(name)
    assert len(read_frames(write_video(name, muxer=muxer, codec=codec))) == 10
