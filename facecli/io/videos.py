"""The video reader: decodes frames in presentation order, each with its time in seconds from the start."""

import math
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from itertools import chain, dropwhile, islice
from threading import get_ident
from typing import Any

import cv2
import numpy as np

from facecli.core import transforms
from facecli.core.cache_keys import compute_digest
from facecli.core.errors import FacecliError, UnreadableMediaError
from facecli.core.extras import format_install_command
from facecli.core.records import TIME_TOLERANCE_SECONDS, Array, Pixels, Transform
from facecli.io.image_decoding import translate_decode_errors
from facecli.io.video_filters import Crop, TimedFrame, filter_frames

VIDEO_SUFFIXES = {
    *(".mp4", ".mov", ".m4v", ".qt", ".f4v", ".3gp", ".3gpp", ".3g2", ".3gp2", ".mkv", ".webm", ".avi", ".divx"),
    *(".mpg", ".mpeg", ".mpe", ".m2p", ".vob", ".vro", ".mod", ".ts", ".mts", ".m2t", ".m2ts", ".tod"),
    *(".mxf", ".dv", ".wmv", ".asf", ".flv"),
}
# FFmpeg detects the format by content, and a playlist would make it open other files and URLs.
CONTAINER_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpeg,mpegts,mxf,dv,asf,flv", "protocol_whitelist": "file"}
STREAM_PROBE_PACKETS = 64  # read to tell a still preview from the video, in a file with several video streams
MAX_PIXELS = 8192 * 8192  # per frame
DIGEST_BLOCKS = 32
BLOCK_BYTES = 2**16
MAX_REORDER_SECONDS = 0.25  # the maximum by which a packet's timestamp precedes that of its frame
THUMBNAIL_SIZE = 32, 24


def is_video(path: str | os.PathLike[str]) -> bool:
    return os.path.splitext(path)[1].lower() in VIDEO_SUFFIXES


def require_pyav(path: str) -> None:
    if not find_spec("av"):
        raise FacecliError(f"{path}: reading videos needs PyAV: run {format_install_command('video')}")


def compute_video_digest(path: str) -> str:
    """Hash the size of `path` and `DIGEST_BLOCKS` evenly spaced blocks, so that a rerun need not read gigabytes."""
    with translate_decode_errors(), open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        parts = [str(size).encode()]
        for block_index in range(DIGEST_BLOCKS):
            file.seek(max(0, size - BLOCK_BYTES) * block_index // (DIGEST_BLOCKS - 1))
            parts.append(file.read(BLOCK_BYTES))
    return compute_digest(b"".join(parts))


@dataclass(frozen=True)
class FrameLayout:
    """How stored frames are displayed: resized to square pixels, then rotated or mirrored."""

    stored_size: transforms.Size  # after the container's crop
    stretched_size: transforms.Size
    display_matrix: list[int] | None  # 3×3, flattened, in FFmpeg's fixed-point format

    @cached_property
    def axes(self) -> Array:
        """The 2×2 matrix from the stored axes to the displayed axes."""
        linear = np.reshape(self.display_matrix or np.eye(3), (3, 3))[:2, :2].T.astype(float)
        axes = np.eye(2)[::-1] if abs(linear[0, 1]) > abs(linear[0, 0]) else np.eye(2)
        return np.where(linear < 0, -axes, axes)

    @cached_property
    def upright_to_stored(self) -> Transform:
        """The transform from upright coordinates to stored coordinates."""
        to_upright = transforms.make_reorientation(self.axes, self.stretched_size)
        return transforms.make_scaling(*np.divide(self.stored_size, self.stretched_size)) @ np.linalg.inv(to_upright)


@dataclass(frozen=True)
class Frame:
    time: float
    raw_frame: Any  # the `av.VideoFrame`, deinterlaced and cropped, in its stored orientation
    is_keyframe: bool
    video: Video

    @property
    def pts(self) -> int:
        """The presentation timestamp, in units of the stream's time base."""
        return round((self.time + self.video.start_seconds) / self.video.seconds_per_tick)

    def to_rgb(self) -> Pixels:
        """Return the upright frame as H×W×3 RGB pixels."""
        layout = self.video.layout
        stretched = self.video.reformat_frame(self.raw_frame, layout.stretched_size, "rgb24", "BILINEAR")
        return transforms.reorient_image(stretched.to_ndarray(), layout.axes)

    def make_thumbnail(self) -> Array:
        """Return a grayscale image of `THUMBNAIL_SIZE`, for cheap comparisons between frames."""
        sampled = self.video.reformat_frame(
            self.raw_frame, (4 * THUMBNAIL_SIZE[0], 4 * THUMBNAIL_SIZE[1]), "gray", "POINT"
        ).to_ndarray()
        return np.asarray(cv2.resize(sampled, THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA))


class Video:
    """An open video file. `is_corrupt` is True once a frame has been lost."""

    layout: FrameLayout  # set when the first frame is decoded

    def __init__(self, path: str) -> None:
        self._path = os.path.abspath(path)
        self.is_corrupt = False
        self._converters: dict[tuple[int, str], Any] = {}
        self._open_container()
        self._coded_size = self.stream.cctx.width, self.stream.cctx.height
        self._frame_cropping = self.stream.cctx.coded_side_data.get("frame_cropping")
        self.start_seconds = (self.container.start_time or 0) / 1e6
        self.seconds_per_tick = float(self.stream.time_base)

    def _open_container(self) -> None:
        self.container: Any = _open_input(self._path)
        try:
            self._select_stream()
        except BaseException:
            self.close()
            raise

    def _select_stream(self) -> None:
        """Set `stream` to the main video stream: one with several frames, then the default one, then the largest."""
        from av.stream import Disposition

        streams = [
            stream
            for stream in self.container.streams.video
            if stream.cctx and not stream.disposition & Disposition.attached_pic
        ]
        if not streams:
            raise UnreadableMediaError("it has no video stream with a known codec")
        packet_counts = _count_leading_packets(self._path) if len(streams) > 1 else Counter()
        self.stream: Any = max(
            streams,
            key=lambda stream: (
                packet_counts[stream.index] > 1,
                Disposition.default in stream.disposition,
                stream.cctx.width * stream.cctx.height,
            ),
        )
        if self.stream.cctx.width * self.stream.cctx.height > MAX_PIXELS:
            raise UnreadableMediaError(f"its frames are larger than the limit of {MAX_PIXELS // 10**6} megapixels")
        # A decoder's threads live until it is garbage-collected, which would hang a forked worker.
        self.stream.cctx.thread_count = 1
        self.stream.cctx.options = {"max_pixels": str(MAX_PIXELS)}

    def close(self) -> None:
        self.container.close()

    @property
    def duration(self) -> float:
        """The duration in seconds that the file declares, or 0 if it declares none."""
        return float((self.stream.duration or 0) * self.seconds_per_tick or (self.container.duration or 0) / 1e6)

    def iterate_frames(self, start: float = 0, end: float = math.inf) -> Iterator[Frame]:
        """Yield the frames from the first keyframe at or after `start` up to the first at or after `end` (seconds).

        Adjacent ranges therefore partition the frames, at any boundaries, and no frame is decoded twice.
        """
        packets = self._seek_packets(start)
        if start:
            packets = dropwhile(
                lambda packet: not packet.is_keyframe or self.get_packet_time(packet) < start - MAX_REORDER_SECONDS,
                packets,
            )
        has_started = not start
        for frame in self._decode_packets(packets):
            if frame.is_keyframe and frame.time >= end:
                return
            if has_started := has_started or (frame.is_keyframe and frame.time >= start):
                yield frame

    def read_frame_at(self, time: float) -> Frame:
        """Return the first frame at or after `time` seconds."""
        for frame in self._decode_packets(self._seek_packets(time - MAX_REORDER_SECONDS)):
            if frame.time >= time - TIME_TOLERANCE_SECONDS:
                return frame
        raise UnreadableMediaError(f"it has no frame at {time:g} s")

    def reformat_frame(
        self, raw_frame: Any, size: transforms.Size, pixel_format: str, interpolation: str, **color_options: int
    ) -> Any:
        """Convert `raw_frame` to `size` and `pixel_format`. Converters are slow to create, so cache one per thread."""
        from av.video.reformatter import VideoReformatter

        converter = self._converters.setdefault((get_ident(), pixel_format), VideoReformatter())
        return converter.reformat(
            raw_frame, *size, pixel_format, interpolation=interpolation, threads=1, **color_options
        )

    def get_packet_time(self, packet: Any) -> float:
        """Return the time of `packet` in seconds, or infinity if it has no timestamp."""
        timestamp = packet.dts if packet.pts is None else packet.pts
        return math.inf if timestamp is None else timestamp * float(packet.time_base) - self.start_seconds

    def _seek_packets(self, time: float) -> Iterator[Any]:
        """Return the packets from a keyframe at or before `time` seconds.

        In a file without an index, a seek can overshoot, so it is retried with a growing `backoff`.
        """
        backoff = 0.0
        while backoff < time:
            self.container.seek(
                round((time - backoff + self.start_seconds) / self.seconds_per_tick), stream=self.stream
            )
            packets = self.iterate_packets(self.stream)
            if self.container.format.name == "mpeg":
                # A program stream's packet starts within a frame, which takes the timestamp of the next. The frames
                # are therefore mistimed up to the next one that starts a packet, and so has a byte position.
                packets = dropwhile(lambda packet: packet.pos is None, islice(packets, 1, None))
            packets = dropwhile(lambda packet: not packet.is_keyframe, packets)
            if (first_packet := next(packets, None)) is not None and self.get_packet_time(first_packet) <= time:
                return chain([first_packet], packets)
            backoff = 4 * backoff + 1
        if backoff:
            self.close()
            self._open_container()
        return self.iterate_packets(self.stream)

    def iterate_packets(self, *streams: Any) -> Iterator[Any]:
        """Yield the non-empty packets of `streams`, up to the end of the file or the first invalid data."""
        from av import InvalidDataError

        try:
            yield from (packet for packet in self.container.demux(streams) if packet.size)
        except InvalidDataError:
            self.is_corrupt = True

    def _decode_packets(self, packets: Iterator[Any]) -> Iterator[Frame]:
        timed_frames = self._decode_raw_frames(packets)
        if (first := next(timed_frames, None)) is None:
            return
        first_frame = first[1]
        coded_size = self._coded_size if min(self._coded_size) else (first_frame.width, first_frame.height)
        crop = Crop.from_side_data(coded_size, self._frame_cropping)
        self.layout = self._read_layout(first_frame, crop.visible_size)
        for time, raw_frame in filter_frames(chain([first], timed_frames), crop):
            yield Frame(time, raw_frame, raw_frame.key_frame, self)

    def _decode_raw_frames(self, packets: Iterator[Any]) -> Iterator[TimedFrame]:
        from av import FFmpegError

        previous_time = -math.inf
        for packet in chain(packets, [None]):  # None flushes the decoder's buffered frames
            try:
                raw_frames = self.stream.decode(packet)
            except FFmpegError:
                raw_frames = []
                self.is_corrupt = True
            for raw_frame in raw_frames:
                timestamp = raw_frame.best_effort_timestamp
                time = (
                    previous_time + (raw_frame.duration or 1) * self.seconds_per_tick
                    if timestamp is None
                    else timestamp * self.seconds_per_tick - self.start_seconds
                )
                if time <= previous_time:
                    self.is_corrupt = True
                    continue
                previous_time = time
                yield time, raw_frame

    def _read_layout(self, raw_frame: Any, stored_size: transforms.Size) -> FrameLayout:
        width, height = stored_size
        pixel_aspect_ratio = float(self.stream.sample_aspect_ratio or 1)
        display_matrix = raw_frame.side_data.get("DISPLAYMATRIX")
        stretched = round(width * min(max(pixel_aspect_ratio, 0.25), 4)), height
        return FrameLayout(
            (width, height), stretched, display_matrix and np.frombuffer(display_matrix, np.int32).tolist()
        )


def _open_input(path: str) -> Any:
    import av
    from av.container import Flags

    container = av.open(path, container_options=CONTAINER_OPTIONS)
    container.flags &= ~Flags.gen_pts.value  # FFmpeg's generated timestamps for AVI are out of order
    return container


def _count_leading_packets(path: str) -> Counter[int]:
    """Count the first `STREAM_PROBE_PACKETS` video packets of `path` by stream index."""
    with _open_input(path) as container:
        packets = (packet for packet in container.demux(container.streams.video) if packet.size)
        return Counter(packet.stream_index for packet in islice(packets, STREAM_PROBE_PACKETS))


@contextmanager
def open_video(path: str) -> Iterator[Video]:
    require_pyav(path)
    import av

    try:
        with closing(Video(path)) as video:
            yield video
    except av.FFmpegError as error:
        if isinstance(error, MemoryError):
            raise
        is_format_error = isinstance(error, av.InvalidDataError | av.ArgumentError | av.EOFError)
        cause = "not a video in a known format, or truncated before its index" if is_format_error else error.strerror
        raise UnreadableMediaError(cause) from error
