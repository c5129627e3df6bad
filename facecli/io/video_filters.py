"""Converting decoded frames to what a player shows: deinterlaced, cropped, and with one aspect ratio."""

import math
import struct
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from typing import Any, Self

from facecli.core.transforms import Size

type TimedFrame = tuple[float, Any]  # seconds, and the `av.VideoFrame`
type FilterSpec = tuple[str, str]  # an FFmpeg filter's name and arguments

DEINTERLACE_FILTER = "bwdif", "mode=send_frame"  # one output frame per input frame, at the time of its first field


@dataclass(frozen=True)
class Crop:
    """The pixels that the container hides at each edge of a frame of `coded_size`: `clap` in MOV, PixelCrop in MKV."""

    coded_size: Size
    top: int = 0
    bottom: int = 0
    left: int = 0
    right: int = 0

    @classmethod
    def from_side_data(cls, coded_size: Size, frame_cropping: bytes | None) -> Self:
        """Parse FFmpeg's `frame_cropping` side data. Like players, ignore a crop that leaves no pixel."""
        crop = cls(coded_size, *struct.unpack_from("<4I", frame_cropping or bytes(16)))
        return crop if min(crop.visible_size) > 0 else cls(coded_size)

    @property
    def visible_size(self) -> Size:
        return self.coded_size[0] - self.left - self.right, self.coded_size[1] - self.top - self.bottom

    def scale_to(self, size: Size) -> Crop:
        """Return the crop that hides the same fractions of a frame of `size`."""
        top, bottom = (math.ceil(margin * size[1] / self.coded_size[1]) for margin in (self.top, self.bottom))
        left, right = (math.ceil(margin * size[0] / self.coded_size[0]) for margin in (self.left, self.right))
        return Crop(size, top, bottom, left, right)


def filter_frames(timed_frames: Iterable[TimedFrame], crop: Crop) -> Iterator[TimedFrame]:
    """Yield one progressive frame with the aspect ratio of `crop.visible_size` for each of `timed_frames`."""

    def get_frame_properties(timed_frame: TimedFrame) -> tuple[Size, bool, str]:
        frame = timed_frame[1]
        return (frame.width, frame.height), frame.interlaced_frame, frame.format.name

    for (size, is_interlaced, _), group in groupby(timed_frames, get_frame_properties):
        filters = [DEINTERLACE_FILTER] if is_interlaced else []
        filters += _list_geometry_filters(crop.scale_to(size), crop.visible_size)
        yield from _run_filters(group, filters)


def _list_geometry_filters(crop: Crop, output_size: Size) -> Iterator[FilterSpec]:
    """Yield the filters that apply `crop` and letterbox to `output_size`: distorted faces are not detected."""
    width, height = crop.visible_size
    if crop.visible_size != crop.coded_size:
        yield "crop", f"w={width}:h={height}:x={crop.left}:y={crop.top}:exact=1"
    scale = min(output_size[0] / width, output_size[1] / height)
    if (round(width * scale), round(height * scale)) != output_size:
        # Subsampled chroma needs even sizes.
        yield "scale", ":".join(str(max(2, int(length * scale) // 2 * 2)) for length in (width, height))
        yield "pad", ":".join(str(length + length % 2) for length in output_size) + ":x=-1:y=-1"


def _run_filters(timed_frames: Iterator[TimedFrame], filters: Sequence[FilterSpec]) -> Iterator[TimedFrame]:
    """Apply `filters`, which may delay frames but must keep their count and order, to frames of one size and format."""
    import av

    if not filters:
        yield from timed_frames
        return
    first = next(timed_frames)
    graph = _build_graph(first[1], filters)
    pending_times: deque[float] = deque()
    for time, frame in chain([first], timed_frames, [(math.inf, None)]):  # None flushes the delayed frames
        pending_times.append(time)
        graph.vpush(frame)
        while True:
            try:
                filtered_frame = graph.vpull()
            except av.BlockingIOError, av.EOFError:
                break
            yield pending_times.popleft(), filtered_frame


def _build_graph(frame: Any, filters: Iterable[FilterSpec]) -> Any:
    from av.filter import Graph

    graph = Graph()
    graph.threads = 1  # threads would hang a forked worker
    source = graph.add(
        "buffer",
        video_size=f"{frame.width}x{frame.height}",
        pix_fmt=frame.format.name,
        time_base="1/1",
        colorspace=str(int(frame.colorspace)),
        range=str(int(frame.color_range)),
    )
    graph.link_nodes(source, *(graph.add(*spec) for spec in filters), graph.add("buffersink")).configure()
    return graph
