"""Splitting videos into segments of a few seconds, the unit of parallel work and of resuming."""

import logging
import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice, pairwise

import numpy as np

from facecli.core.cache_keys import make_cache_key
from facecli.core.errors import UnreadableMediaError
from facecli.core.records import Array, MediaItem
from facecli.core.tracks import Tracks
from facecli.io.videos import MAX_REORDER_SECONDS, Video, compute_video_digest, open_video
from facecli.runtime.result_cache import ResultCache
from facecli.runtime.stages import VideoStage
from facecli.runtime.worker_tasks import call_capturing_errors

SEGMENT_SECONDS = 8
MIN_FRAMES_PER_SEGMENT = 8  # with fewer on average, the segments without a keyframe are left out
MAX_DURATION_SECONDS = 100 * 3600
TRUNCATION_TOLERANCE_SECONDS = 1.0  # a video that ends this long before its declared duration counts as truncated

type SegmentResult = dict[str, Array] | UnreadableMediaError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Segment:
    path: str
    start: float
    end: float


@dataclass(frozen=True)
class VideoPlan:
    """The segments of one video. There are none if its tracks are cached."""

    cache_key: str
    duration: float = 0
    segments: dict[str, Segment] = field(default_factory=dict)  # by cache key
    cached_keys: frozenset[str] = frozenset()

    @classmethod
    def of(cls, video: MediaItem, settings: str, cache: ResultCache | None) -> VideoPlan:
        """Split `video` into segments. `settings` describes the stages, for the cache key."""
        path = os.path.abspath(video.path)
        cache_key = make_cache_key(compute_video_digest(path), settings.encode(errors="replace"))
        if cache and cache.has_key(cache_key):
            return cls(cache_key)
        with open_video(path) as reader:
            duration = reader.duration
            if duration > MAX_DURATION_SECONDS:
                raise UnreadableMediaError(f"longer than the limit of {MAX_DURATION_SECONDS // 3600} hours")
            start_by_index = _choose_segment_starts(reader)
        spans = pairwise([*start_by_index.values(), math.inf])
        segments = {
            f"{cache_key}/{index}": Segment(path, *span) for index, span in zip(start_by_index, spans, strict=True)
        }
        return cls(cache_key, duration, segments, frozenset(filter(cache.has_key, segments) if cache else ()))

    @property
    def pending_segments(self) -> list[Segment]:
        """The segments that are not cached."""
        return [segment for key, segment in self.segments.items() if key not in self.cached_keys]

    def build_tracks(
        self,
        video: MediaItem,
        results: Iterator[SegmentResult],
        stage: VideoStage,
        device: str,
        cache: ResultCache | None,
    ) -> Tracks:
        """Link the segments into tracks. Consume one of `results` per uncached segment, even if some are errors."""
        errors: list[UnreadableMediaError] = []
        corruption_flags: list[bool] = []

        def iterate_segment_arrays() -> Iterator[dict[str, Array]]:
            for key in self.segments:
                result = cache.get_arrays(key) if cache and key in self.cached_keys else next(results)
                if isinstance(result, UnreadableMediaError):
                    errors.append(result)
                    continue
                if cache and key not in self.cached_keys:
                    cache.add_arrays(key, result)
                corruption_flags.append(bool(result["damaged"]))
                yield result

        tracks = stage.link_segments(iterate_segment_arrays(), device)
        times = tracks.frame_times
        if errors or not len(times):
            raise errors[0] if errors else UnreadableMediaError("none of its frames can be decoded")
        if any(corruption_flags) or self.duration - times[-1] > TRUNCATION_TOLERANCE_SECONDS + np.diff(times).max(
            initial=0
        ):
            log.warning(
                "%s: it is corrupt or truncated; %d frames were read, up to %.1f s", video.path, len(times), times[-1]
            )
        return tracks


def _choose_segment_starts(video: Video) -> dict[int, float]:
    """Return the start times of the segments of `video`, by their index in an even grid of about `SEGMENT_SECONDS`.

    A segment holds frames only if it holds a keyframe. A video with few frames for its duration is scanned for them, so
    that the work is bounded by its frame count. Of any other video, at most a few percent are read here.
    """
    segment_count = max(1, math.ceil(video.duration / SEGMENT_SECONDS))
    starts = np.linspace(0, video.duration, segment_count, endpoint=False)
    packets = video.iterate_packets(video.stream)
    scanned_packets = islice(packets, MIN_FRAMES_PER_SEGMENT * segment_count)
    keyframe_times = [video.get_packet_time(packet) for packet in scanned_packets if packet.is_keyframe]
    if next(packets, None) is not None:
        return dict(enumerate(starts.tolist()))
    frame_time_bounds = np.add.outer(keyframe_times, [-MAX_REORDER_SECONDS, MAX_REORDER_SECONDS])
    indices = np.union1d(0, np.searchsorted(starts[1:], frame_time_bounds, side="right"))
    return dict(zip(indices.tolist(), starts[indices].tolist(), strict=True))


def detect_in_segments(stage: VideoStage, device: str, segments: Iterable[Segment]) -> Iterator[SegmentResult]:
    """Return the detection arrays, or the error, for each of `segments`."""

    def detect_in_segment(segment: Segment) -> dict[str, Array]:
        with open_video(segment.path) as video:
            arrays = stage.detect_segment(video.iterate_frames(segment.start, segment.end), device)
            return arrays | {"damaged": np.array(video.is_corrupt)}

    return (call_capturing_errors(detect_in_segment, segment) for segment in segments)
