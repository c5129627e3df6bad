"""Small videos with the container and codec features that cameras and editors write."""

import struct
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from facecli.io.videos import open_video

SIZE = 128, 96
ENCODER_OPTIONS = {
    "libx264": {"preset": "ultrafast", "crf": "12"},
    "libx265": {"preset": "ultrafast", "crf": "12", "x265-params": "log-level=none"},
}
SAMPLE_ENTRY_PARENTS = b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd"


def make_solid_image(color, size=SIZE):
    return np.full((size[1], size[0], 3), color, np.uint8)


def read_frames(path):
    """Return the time and the RGB pixels of each frame, as facecli reads them."""
    with open_video(str(path)) as video:
        return [(frame.time, frame.to_rgb()) for frame in video.iterate_frames()]


def add_video_stream(container, size=SIZE, codec="libx264", options=None, pixel_format="yuv420p", rate=25, **tags):
    stream = container.add_stream(codec, rate, ENCODER_OPTIONS.get(codec, {"b": "4M"}) | (options or {}))
    stream.cctx.width, stream.cctx.height = size
    stream.cctx.pix_fmt = pixel_format
    stream.cctx.thread_count = 1
    for name, value in tags.items():
        setattr(stream.cctx, name, value)
    return stream


def encode_images(stream, images, pts_step=1):
    encoder = stream.cctx
    color_options = {"dst_colorspace": encoder.colorspace, "dst_color_range": encoder.color_range}
    for index, image in enumerate(images):
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image))
        frame = frame.reformat(format=encoder.pix_fmt, **color_options)
        frame.pts = index * pts_step
        stream.container.mux(stream.encode(frame))
    stream.container.mux(stream.encode())


def write_video(path, images=None, muxer=None, audio=None, metadata=None, pts_step=1, **video_settings):
    """Write `images`, by default 10 orange frames. `audio` is the (encoder, sample rate) of a 0.4 s tone of 440 Hz."""
    images = [make_solid_image((200, 120, 40))] * 10 if images is None else images
    with av.open(path, "w", muxer) as container:
        video_stream = add_video_stream(container, images[0].shape[1::-1], **video_settings)
        if audio:
            audio_stream = container.add_stream(*audio, {"strict": "experimental"}, layout="stereo")
            audio_stream.cctx.bit_rate = 128_000
        for tagged in container, *container.streams:
            tagged.metadata.update(metadata or {})
        encode_images(video_stream, images, pts_step)
        if audio:
            sample_rate = audio[1]
            samples = 0.5 * np.sin(2 * np.pi * 440 * np.arange(0.4 * sample_rate) / sample_rate)
            tone = av.AudioFrame.from_ndarray(np.array([samples, samples], np.float32), "fltp", "stereo")
            tone.sample_rate = sample_rate
            tone.time_base = Fraction(1, sample_rate)
            tone.pts = 0
            container.mux([*audio_stream.encode(tone), *audio_stream.encode()])
    return path


def remux_video(source_path, output_path, modify_stream=lambda _stream: None, get_payload=bytes):
    """Copy every stream to `output_path`, calling `modify_stream` on each copy and `get_payload` on each packet."""
    with av.open(source_path) as source, av.open(output_path, "w") as output:
        streams = [output.add_stream_from_template(stream, opaque=True) for stream in source.streams]
        for stream in streams:
            modify_stream(stream)
        for packet in source.demux():
            if packet.size:
                copy = av.Packet(get_payload(packet))
                copy.stream = streams[packet.stream_index]
                for name in "time_base", "pts", "dts", "duration", "is_keyframe":
                    setattr(copy, name, getattr(packet, name))
                output.mux(copy)
    return output_path


def add_sample_entry_box(path, name, payload):
    """Add a box to the first sample entry of the MOV or MP4 file at `path`, whose `moov` box must be its last."""
    content = bytearray(Path(path).read_bytes())
    box = struct.pack(">I4s", 8 + len(payload), name) + payload
    offset = content.rindex(b"moov") - 4
    parent_offsets = [offset := content.index(parent, offset) - 4 for parent in SAMPLE_ENTRY_PARENTS]
    entry_offset = offset + 16
    for box_offset in *parent_offsets, entry_offset:
        struct.pack_into(">I", content, box_offset, int.from_bytes(content[box_offset : box_offset + 4]) + len(box))
    content[entry_offset + 86 : entry_offset + 86] = box  # after the fixed fields of a visual sample entry
    Path(path).write_bytes(content)


def write_cropped_video(path, rotation=0):
    """Write a white video whose container shows only a dark 64×48 region, with its top left corner at (40, 12)."""
    image = make_solid_image(255)
    image[12:60, 40:104] = 40
    with av.open("cropped-source.mov", "w") as container:
        stream = add_video_stream(container)
        stream.set_display_rotation(rotation)
        encode_images(stream, [image] * 3)
    # Fractions: the width, the height, and the offset of the region's center from the frame's.
    add_sample_entry_box("cropped-source.mov", b"clap", struct.pack(">8i", 64, 1, 48, 1, 8, 1, -12, 1))
    return remux_video("cropped-source.mov", path)


def write_interlaced_video(path, field_order="tff"):
    """Write 12 frames in which a white bar, 24 pixels wide, starts at x = 8 × index and moves 4 pixels per field."""
    images = [make_solid_image(0) for _ in range(12)]
    first_row = ("tff", "bff").index(field_order)
    for index, image in enumerate(images):
        image[first_row::2, 8 * index : 8 * index + 24] = 255
        image[1 - first_row :: 2, 8 * index + 4 : 8 * index + 28] = 255
    with av.open(path, "w") as container:
        stream = add_video_stream(container, options={"x264-params": f"{field_order}=1:keyint=4"})
        graph = av.filter.Graph()  # the encoder takes the field order from each frame
        source = graph.add_buffer(width=SIZE[0], height=SIZE[1], format="rgb24", time_base=Fraction(1, 25))
        graph.link_nodes(source, graph.add("setfield", field_order), graph.add("buffersink")).configure()
        for index, image in enumerate(images):
            frame = av.VideoFrame.from_ndarray(image)
            frame.pts = index
            graph.vpush(frame)
            container.mux(stream.encode(graph.vpull()))
        container.mux(stream.encode())
    return path


def measure_combing(pixels):
    """Return the mean difference between adjacent rows, which is 0 for vertical bars and 16 for the woven ones."""
    return np.abs(np.diff(pixels.astype(float), axis=0)).mean()
