"""What the copy of a video keeps, and what it must not."""

import struct
from pathlib import Path

import av
import numpy as np
import pytest

from facecli.anonymization.copy_formats import get_copy_name
from facecli.anonymization.video_encoders import HdrMetadata
from facecli.anonymization.video_writer import write_video_copy
from facecli.core.errors import UnreadableMediaError
from tests.video_samples import (
    add_sample_entry_box,
    add_video_stream,
    encode_images,
    make_solid_image,
    measure_combing,
    read_frames,
    remux_video,
    write_cropped_video,
    write_interlaced_video,
    write_video,
)

OWNER = b"Ann Smith"
HDR10_TAGS = {"color_primaries": 9, "color_trc": 16, "colorspace": 9, "color_range": 1}


def copy_video(path, frame_filter=lambda _time, _planes: True, **options):
    write_video_copy(path, Path("copy.draft"), frame_filter, **options)
    return Path("copy.draft")


def decode_first_frame(path):
    with av.open(path) as container:
        return next(container.decode(video=0))


def measure_tone(path):
    """Return the codec of the audio of `path`, its duration in seconds, and its strongest frequency in Hz."""
    with av.open(path) as container:
        resampler = av.AudioResampler("flt", "mono", 8000)
        frames = [output for frame in container.decode(audio=0) for output in resampler.resample(frame)]
        samples = np.concatenate([frame.to_ndarray()[0] for frame in frames])
        frequency = np.abs(np.fft.rfft(samples, 8000)).argmax()
        return container.streams.audio[0].cctx.codec.canonical_name, len(samples) / 8000, frequency


def assert_same_frames(copy_path, source_path):
    for (copy_time, copy), (time, original) in zip(read_frames(copy_path), read_frames(source_path), strict=True):
        assert copy_time == pytest.approx(time, abs=0.03)
        assert np.abs(copy - original.astype(float)).mean() < 3


@pytest.mark.parametrize("name", ["a.mov", "a.mkv"])
def test_cropped_pixels_are_not_in_the_copy(name):
    frame = decode_first_frame(copy_video(write_cropped_video(name)))
    assert (frame.width, frame.height) == (64, 48) and frame.to_ndarray(format="gray").max() < 60
    assert read_frames("copy.draft")[0][1].shape == (48, 64, 3)


def test_copy_of_interlaced_video_is_progressive():
    assert measure_combing(decode_first_frame(write_interlaced_video("a.mts")).to_ndarray(format="gray")) > 12
    with av.open(copy_video("a.mts")) as container:
        frames = list(container.decode(video=0))
    assert len(frames) == 12
    assert all(not frame.interlaced_frame and measure_combing(frame.to_ndarray(format="gray")) < 3 for frame in frames)


@pytest.mark.parametrize(
    ("name", "settings", "expected_format", "expected_audio"),
    [
        ("g711.mp4", {"muxer": "mov", "audio": ("pcm_alaw", 8000)}, "mov", "aac"),
        ("g711.mkv", {"muxer": "mov", "audio": ("pcm_mulaw", 8000)}, "matroska", "aac"),
        ("10-bit.avi", {"pixel_format": "yuv420p10le", "audio": ("pcm_s16le", 8000)}, "avi", "pcm_s16le"),
        ("adpcm.avi", {"codec": "mjpeg", "pixel_format": "yuvj422p", "audio": ("adpcm_ms", 22050)}, "avi", "ac3"),
        ("matroska.webm", {"muxer": "matroska", "audio": ("aac", 16000)}, "matroska", "opus"),
        ("mpegts.mp4", {"muxer": "mpegts", "audio": ("aac", 48000)}, "mov", "aac"),
        ("mp4.avi", {"muxer": "mp4", "audio": ("aac", 16000)}, "mov", "aac"),
        ("avi.mov", {"muxer": "avi", "codec": "mpeg4", "audio": ("libmp3lame", 44100)}, "mov", "mp3"),
        ("rgb.mov", {"codec": "png", "pixel_format": "rgb24", "audio": ("pcm_s16be", 8000)}, "mov", "pcm_s16be"),
        ("a.MOD", {"muxer": "vob", "codec": "mpeg2video", "audio": ("mp2", 48000)}, "mpeg", "mp2"),
        ("lpcm.vob", {"codec": "mpeg2video", "audio": ("pcm_dvd", 48000)}, "mpeg", "ac3"),
        ("a.TOD", {"muxer": "mpegts", "codec": "mpeg2video", "audio": ("mp2", 48000)}, "mpegts", "mp2"),
        ("lpcm.m2ts", {"audio": ("pcm_bluray", 48000)}, "mpegts", "aac"),
        ("a.mxf", {"codec": "mpeg2video", "audio": ("pcm_s24le", 48000)}, "mxf", "pcm_s24le"),
        ("a.3gpp", {"muxer": "3gp", "audio": ("aac", 16000)}, "mov", "aac"),
        ("a.wmv", {"codec": "wmv2", "audio": ("wmav2", 44100)}, "asf", "wmav2"),
        ("a.flv", {"codec": "flv", "audio": ("adpcm_swf", 44100)}, "flv", "aac"),
    ],
)
def test_copy_has_the_frames_and_the_audio_in_any_container(name, settings, expected_format, expected_audio):
    copy_path = copy_video(write_video(name, **settings))
    assert_same_frames(copy_path, name)
    assert measure_tone(copy_path) == (expected_audio, pytest.approx(0.45, abs=0.12), 440)
    with av.open(copy_path) as container:
        assert container.format.name.partition(",")[0] == expected_format
    assert len({decode_first_frame(path).format.components[0].bits for path in (name, copy_path)}) == 1


def test_dv_is_copied_as_mp4():
    write_video("a.dv", [make_solid_image((200, 120, 40), (720, 576))] * 2, codec="dvvideo")
    assert get_copy_name("a.dv") == "a.dv.mp4" and copy_video("a.dv").read_bytes()[4:8] == b"ftyp"
    assert_same_frames("copy.draft", "a.dv")


def test_vorbis_comments_are_removed():
    def add_comment(stream):
        if stream.type == "audio":
            extradata = stream.cctx.extradata
            comment = b"ARTIST=" + OWNER * 40  # its size needs several lacing bytes
            header = b"\x03vorbis" + struct.pack("<3I", 0, 1, len(comment)) + comment + b"\x01"
            lacing = bytes([2, 30, 255, len(header) - 255])
            stream.cctx.extradata = lacing + extradata[3:33] + header + extradata[extradata.index(b"\x05vorbis") :]

    remux_video(write_video("plain.webm", codec="libvpx", audio=("vorbis", 44100)), "a.webm", add_comment)
    assert OWNER in Path("a.webm").read_bytes() and OWNER not in copy_video("a.webm").read_bytes()
    assert measure_tone("copy.draft") == measure_tone("a.webm")


def test_id3_tag_in_mp3_audio_is_removed():
    def prepend_tag(packet):
        if packet.stream.type == "video" or packet.pts:
            return bytes(packet)
        body = (OWNER + b"\xff\xfb\x92\x00").ljust(1024, b"\x01") + OWNER  # a false frame header splits the tag
        return b"ID3\x03\0\0" + bytes([0, 0, *divmod(len(body), 128)]) + body + bytes(packet)

    remux_video(write_video("plain.avi", audio=("libmp3lame", 44100)), "a.avi", get_payload=prepend_tag)
    assert OWNER in Path("a.avi").read_bytes() and OWNER not in copy_video("a.avi").read_bytes()
    assert measure_tone("copy.draft") == ("mp3", pytest.approx(0.42, abs=0.05), 440)


@pytest.mark.parametrize("name", ["a.mov", "a.mkv"])
def test_tags_chapters_sei_and_profiles_are_removed(name):
    tags = dict.fromkeys(["title", "artist", "copyright", "comment", "handler_name"], OWNER.decode())
    write_video("tagged.mov", audio=("aac", 16000), metadata=tags)
    add_sample_entry_box("tagged.mov", b"colr", b"prof" + OWNER * 20)
    with av.open("tagged.mov") as source, av.open(name, "w") as output:
        output.metadata.update(tags)
        streams = [output.add_stream_from_template(stream) for stream in source.streams]
        for stream in streams:
            stream.metadata.update(tags)
        output.set_chapters([{"id": 1, "start": 0, "end": 5, "time_base": streams[0].time_base, "metadata": tags}])
        sei_filter = av.BitStreamFilterContext(
            f"h264_metadata=sei_user_data={'0' * 32}+{OWNER.decode()}", source.streams.video[0]
        )
        for packet in (packet for packet in source.demux() if packet.size):
            stream = streams[packet.stream_index]
            for filtered_packet in sei_filter.filter(packet) if stream.type == "video" else [packet]:
                filtered_packet.stream = stream
                output.mux(filtered_packet)
    assert any(OWNER in bytes(side_data) for side_data in decode_first_frame(name).side_data[:])
    assert OWNER not in copy_video(name).read_bytes()


@pytest.mark.parametrize("name", ["a.mp4", "a.mov", "a.mkv", "a.avi"])
def test_keep_attribution_keeps_only_author_and_copyright(name):
    attribution = {"artist": "Zoë Lee", "copyright": "© Zoë Lee"}
    write_video(name, metadata=attribution | {"title": OWNER.decode(), "comment": OWNER.decode()})
    assert OWNER not in copy_video(name, keep_attribution=True).read_bytes()
    with av.open("copy.draft") as container:
        assert {key.lower(): value for key, value in container.metadata.items()}.items() >= attribution.items()


@pytest.mark.parametrize("name", ["bitstream.mp4", "container.mp4", "container.webm", "container.avi"])
def test_hdr_tags_and_mastering_metadata_are_kept(name):
    mastering_display = 13250, 34500, 7500, 3000, 34000, 16000, 15635, 16450, 10_000_000, 50
    parameters = "log-level=none"
    if name.startswith("bitstream"):
        parameters += ":max-cll=1000,400:master-display=G({},{})B({},{})R({},{})WP({},{})L({},{})"
    options = {"x265-params": parameters.format(*mastering_display)}
    write_video(name, muxer="mp4", codec="libx265", options=options, pixel_format="yuv420p10le", **HDR10_TAGS)
    if name.startswith("container"):
        add_sample_entry_box(name, b"mdcv", struct.pack(">8H2I", *mastering_display))
        add_sample_entry_box(name, b"clli", struct.pack(">2H", 1000, 400))
    frame = decode_first_frame(copy_video(name))
    assert {tag: getattr(frame, tag) for tag in HDR10_TAGS} == HDR10_TAGS and frame.format.name == "yuv420p10le"
    metadata = HdrMetadata.from_frame(frame)
    expected = 0.68, 0.32, 0.265, 0.69, 0.15, 0.06, 0.3127, 0.329, 0.005, 1000
    assert metadata.mastering_display == pytest.approx(expected, abs=1e-4) and metadata.content_light == (1000, 400)


@pytest.mark.parametrize("color_range", [1, 2])
def test_black_level_is_black_in_either_range(color_range):
    def fill_left_half(_time, planes):
        for pixels, _, black_level in planes:
            pixels[:, : pixels.shape[1] // 2] = black_level
        return True

    _, pixels = read_frames(copy_video(write_video("a.mp4", colorspace=1, color_range=color_range), fill_left_half))[0]
    assert pixels[:, :56].max() <= 2
    np.testing.assert_allclose(pixels[:, 72:].mean(axis=(0, 1)), (200, 120, 40), atol=3)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
@pytest.mark.parametrize(("rate", "pts_step"), [(1, 1800), (240, 1), (960, 1)])
def test_copy_keeps_the_time_of_each_frame_at_any_rate(name, rate, pts_step):
    write_video(name, [make_solid_image(10 * index) for index in range(20)], rate=rate, pts_step=pts_step)
    times = [time for time, _ in read_frames(copy_video(name))]
    assert times == pytest.approx(np.arange(20) * pts_step / rate, abs=6e-4)


def test_copy_has_only_the_main_video_stream():
    with av.open("a.mp4", "w") as container:
        streams = [add_video_stream(container), add_video_stream(container)]
        encode_images(streams[0], [make_solid_image(0)])
        encode_images(streams[1], [make_solid_image(200)] * 8)
    with av.open(copy_video("a.mp4")) as container:
        assert [stream.frames for stream in container.streams] == [8]


def test_unwritable_copy_is_reported_as_unreadable_media():
    write_video("a.webm", [make_solid_image(0, (20_000, 2))], muxer="mov", codec="png", pixel_format="rgb48be")
    with pytest.raises(UnreadableMediaError, match="its copy cannot be written"):
        copy_video("a.webm")  # AV1 encodes at most 16384 columns
