"""Writing a copy of a video with modified pixels. Only the properties that are named here reach the copy."""

import math
import os
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from facecli.anonymization.attribution import select_video_attribution
from facecli.anonymization.audio_writer import TimedPacket, add_audio_streams
from facecli.anonymization.copy_formats import ContainerFormat, select_container_format
from facecli.anonymization.video_encoders import HdrMetadata, build_encoder_options
from facecli.core import transforms
from facecli.core.errors import UnreadableMediaError
from facecli.core.records import Array, Transform
from facecli.io.videos import Frame, open_video

# The range of the frame rate that is declared to the encoder. The time of each frame is kept at any rate.
MIN_NOMINAL_RATE = 1
MAX_NOMINAL_RATE = 240
# FFmpeg's values for `color_range` and `colorspace`.
LIMITED_RANGE = 1
FULL_RANGE = 2
RGB_MATRIX = 0
BT709_MATRIX = 1

# A color plane: its pixels, the transform from upright frame coordinates to the plane's, and its black level.
type Plane = tuple[Array, Transform, int]
# Takes a frame's time in seconds and modifies its planes in place. Returns False to drop the frame.
type FrameFilter = Callable[[float, list[Plane]], bool]


def write_video_copy(
    source_path: str, output_path: Path, frame_filter: FrameFilter, *, keep_attribution: bool = False
) -> None:
    """Transcode `source_path` to `output_path`, whose suffix is ignored, applying `frame_filter` to each frame.

    Timestamps, bit depth, color tags, HDR mastering metadata, orientation and audio are preserved. With
    `keep_attribution`, so are the author and the copyright notice.
    """
    import av

    os.environ.setdefault("SVT_LOG", "1")  # errors only: the AV1 encoder prints its settings on standard error
    with open_video(source_path) as video, open_video(source_path) as audio_source:
        frames = video.iterate_frames()
        if (first_frame := next(frames, None)) is None:
            raise UnreadableMediaError("none of its frames can be decoded")
        container_format = select_container_format(source_path, video.container.format.name)
        try:
            with av.open(
                output_path.absolute(), "w", container_format.muxer, container_options=container_format.muxer_options
            ) as output_container:
                if keep_attribution:
                    output_container.metadata.update(select_video_attribution(video.container.metadata))
                _transcode_frames(
                    chain([first_frame], frames),
                    _add_video_stream(output_container, container_format, first_frame),
                    add_audio_streams(output_container, container_format, audio_source),
                    frame_filter,
                )
        except (av.FFmpegError, ValueError) as error:
            if isinstance(error, OSError):  # an I/O error such as a full disk is not specific to this video
                raise OSError(error.errno, error.strerror, str(output_path)) from error
            raise UnreadableMediaError(f"its copy cannot be written: {getattr(error, 'strerror', error)}") from error


def _transcode_frames(
    frames: Iterator[Frame], stream: Any, audio_packets: Iterator[TimedPacket], frame_filter: FrameFilter
) -> None:
    """Encode `frames` to `stream`, interleaved with `audio_packets` by time."""
    audio_time = -math.inf
    for frame in frames:
        output_frame = _copy_pixels(frame, stream.cctx)
        if frame_filter(frame.time, _get_planes(output_frame, frame)):
            output_frame.pts = frame.pts
            output_frame.time_base = stream.cctx.time_base
            stream.container.mux(stream.encode(output_frame))
        while audio_time < frame.time and (timed_packet := next(audio_packets, None)):
            audio_time = timed_packet[0]
            stream.container.mux(timed_packet[1])
    stream.container.mux(stream.encode())
    for _, packet in audio_packets:
        stream.container.mux(packet)


def _add_video_stream(output_container: Any, container_format: ContainerFormat, first_frame: Frame) -> Any:
    """Add a video stream with the properties of `first_frame` to `output_container`, and return it."""
    source_stream = first_frame.video.stream
    layout = first_frame.video.layout
    raw_frame = first_frame.raw_frame
    hdr_metadata = HdrMetadata.from_frame(raw_frame)
    is_high_bit_depth = raw_frame.format.components[0].bits > 8
    encoder_name = container_format.hdr_encoder if is_high_bit_depth or hdr_metadata else container_format.sdr_encoder
    rate = min(max(source_stream.guessed_rate or 30, MIN_NOMINAL_RATE), MAX_NOMINAL_RATE)
    options = container_format.encoder_options | build_encoder_options(encoder_name, hdr_metadata)
    stream = output_container.add_stream(encoder_name, rate, options)
    encoder = stream.cctx
    encoder.width, encoder.height = (length + length % 2 for length in layout.stored_size)  # for 4:2:0 chroma
    encoder.thread_type = "AUTO"
    encoder.pix_fmt = "yuv420p10le" if is_high_bit_depth else "yuv420p"
    stream.time_base = encoder.time_base = source_stream.time_base
    encoder.sample_aspect_ratio = source_stream.sample_aspect_ratio or 1
    is_rgb = raw_frame.format.is_rgb or raw_frame.format.has_palette or raw_frame.colorspace == RGB_MATRIX
    encoder.colorspace = BT709_MATRIX if is_rgb else raw_frame.colorspace
    encoder.color_range = LIMITED_RANGE if is_rgb else raw_frame.color_range
    encoder.color_primaries = raw_frame.color_primaries
    encoder.color_trc = raw_frame.color_trc
    if encoder_name == "libx265" and container_format.muxer in ("mp4", "mov"):
        encoder.codec_tag = "hvc1"  # Apple's players refuse the other tag
    stream.set_display_matrix(layout.display_matrix)
    return stream


def _copy_pixels(frame: Frame, encoder: Any) -> Any:
    """Return a new frame in the format of `encoder`, without the captions, SEI messages and profiles of `frame`."""
    from av import VideoFrame

    size = encoder.width, encoder.height
    converted = frame.video.reformat_frame(
        frame.raw_frame,
        size,
        encoder.pix_fmt,
        "BICUBIC",
        dst_colorspace=encoder.colorspace,
        dst_color_range=encoder.color_range,
    )
    output_frame = VideoFrame(*size, encoder.pix_fmt)
    for tag in "color_range", "colorspace", "color_primaries", "color_trc":
        setattr(output_frame, tag, getattr(encoder, tag))
    for target, source in zip(_get_plane_arrays(output_frame), _get_plane_arrays(converted), strict=True):
        target[:] = source
    return output_frame


def _get_plane_arrays(raw_frame: Any) -> Iterator[Array]:
    """Yield a view of each plane of `raw_frame`, without its row padding."""
    dtype = np.dtype(np.uint16 if raw_frame.format.components[0].bits > 8 else np.uint8)
    for plane in raw_frame.planes:
        yield np.ndarray((plane.height, plane.width), dtype, plane, strides=(plane.line_size, dtype.itemsize))


def _get_planes(output_frame: Any, frame: Frame) -> list[Plane]:
    """Return writable views of the Y, U and V planes of `output_frame`, which is the copy of `frame`."""
    layout = frame.video.layout
    shift = output_frame.format.components[0].bits - 8
    black_levels = 0 if output_frame.color_range == FULL_RANGE else 16, 128, 128
    planes = []
    for pixels, black_level in zip(_get_plane_arrays(output_frame), black_levels, strict=True):
        scaling = transforms.make_scaling(*np.divide(pixels.shape[::-1], layout.stored_size))
        planes.append((pixels, scaling @ layout.upright_to_stored, black_level << shift))
    return planes
