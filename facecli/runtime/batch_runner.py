"""The batch runner: parallel, ordered processing of media files, with per-file error handling and result caching."""

import logging
import os
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from typing import Any, Self

import numpy as np

from facecli import __version__
from facecli.core.errors import FacecliError, UnreadableMediaError
from facecli.core.labels import apply_labels
from facecli.core.records import NO_FACE, OK, UNREADABLE, Faces, MediaItem
from facecli.core.tracks import Tracks
from facecli.io.images import LazyImage
from facecli.io.videos import is_video
from facecli.runtime.executor import Task, WorkerPool, count_usable_cpus
from facecli.runtime.progress import show_progress
from facecli.runtime.result_cache import ResultCache
from facecli.runtime.stages import Stage, VideoStage
from facecli.runtime.video_segments import VideoPlan, detect_in_segments
from facecli.runtime.worker_tasks import (
    Job,
    Merge,
    call_capturing_errors,
    map_images,
    run_stages_on_chunk,
    split_by_frame,
)

MAX_CHUNK_SIZE = 48
NOT_DRAWN = "could not be drawn"

log = logging.getLogger(__name__)


@dataclass
class PassState:
    """The counters of one pass over a command's inputs."""

    input_count: int
    failure_count: int = 0


@dataclass
class BatchRunner:
    """Runs stages or functions on media items, and counts the outcomes.

    `workers` defaults to the number of usable CPUs. `scheduler` is a Dask address. `shard` is (index, count), with the
    index counted from 1. With `strict`, the first unreadable file raises an error.
    """

    workers: int | None = None
    scheduler: str | None = None
    device: str = "cpu"
    shard: tuple[int, int] | None = None
    strict: bool = False
    counts: Counter[str] = field(default_factory=Counter)
    _is_first_pass: bool = True
    _pools: ExitStack = field(default_factory=ExitStack)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Shut down the pools of interrupted passes. The garbage collector might do so on a pool's own thread."""
        self._pools.close()

    def select_shard(self, items: list[MediaItem]) -> list[MediaItem]:
        """Return this shard's part of `items`. Shards are contiguous slices, which preserves the order."""
        index, shard_count = self.shard or (1, 1)
        return items[len(items) * (index - 1) // shard_count : len(items) * index // shard_count]

    def run(
        self,
        stages: Sequence[Stage],
        items: Sequence[MediaItem],
        cache: ResultCache | None = None,
        video_stage: VideoStage | None = None,
    ) -> Iterator[MediaItem]:
        """Yield each of `items` with its faces and status. A video without given boxes goes through `video_stage`."""
        needs_tracking = [bool(video_stage) and is_video(item.path) and not _has_boxes(item) for item in items]
        tracked_videos = deque[MediaItem]()
        pass_state = PassState(len(items))
        if video_stage and any(needs_tracking):
            for video, _ in self.track_videos(video_stage, list(compress(items, needs_tracking)), cache, pass_state):
                if cache and not video.is_unreadable:
                    cache.add_item(video)
                tracked_videos.append(video)
        image_items = [item for item, is_tracked in zip(items, needs_tracking, strict=True) if not is_tracked]
        image_results = self.run_image_stages(stages, image_items, cache, pass_state)
        yield from (tracked_videos.popleft() if is_tracked else next(image_results) for is_tracked in needs_tracking)
        yield from image_results  # yields nothing more, but exhausting it shuts down its pool

    def track_videos(
        self,
        video_stage: VideoStage,
        videos: Sequence[MediaItem],
        cache: ResultCache | None = None,
        pass_state: PassState | None = None,
    ) -> Iterator[tuple[MediaItem, Tracks | None]]:
        """Yield each of `videos` with one face per track, and its `Tracks`, or None if it is unreadable or cached."""
        pass_state = pass_state or PassState(len(videos))
        settings = repr([__version__, self.device, video_stage.describe(self.device)])
        plans = [call_capturing_errors(VideoPlan.of, video, settings, cache) for video in videos]
        segments = [segment for plan in plans if isinstance(plan, VideoPlan) for segment in plan.pending_segments]
        task = partial(detect_in_segments, video_stage, self.device)
        with self._run_jobs(task, segments, len(segments), "video segments", 1) as results:
            for video, plan in zip(videos, plans, strict=True):
                self.counts["videos"] += 1
                if isinstance(plan, UnreadableMediaError):
                    yield self.record_failure(video, plan, pass_state), None
                elif cache and not plan.segments:
                    yield (
                        self._record_success(video, cache.get_faces(plan.cache_key), plan.cache_key, reused=True),
                        None,
                    )
                elif isinstance(
                    tracks := call_capturing_errors(plan.build_tracks, video, results, video_stage, self.device, cache),
                    Tracks,
                ):
                    yield self._record_success(video, tracks.faces, plan.cache_key, reused=False), tracks
                else:
                    yield self.record_failure(video, tracks, pass_state), None

    def map[T](
        self, function: Callable[[LazyImage, MediaItem], T], items: Sequence[MediaItem], merge: Merge[T] | None = None
    ) -> Iterator[tuple[MediaItem, T]]:
        """Yield `(item, function(image, item))` for each readable image, and each video frame that a box refers to."""
        items = [frame for item in items for frame in split_by_frame(item)]
        for item, result in self._run_on_items(partial(map_images, function, merge), items, {}, PassState(len(items))):
            if not item.is_unreadable:
                yield item, result

    def for_repeat_pass(self) -> BatchRunner:
        """Return a runner with separate counts, for a second pass over the same inputs."""
        return replace(self, counts=Counter(), _is_first_pass=False)

    def for_other_inputs(self) -> BatchRunner:
        """Return a runner with separate counts, for inputs that this runner's summary excludes."""
        return replace(self, counts=Counter())

    def format_summary(self) -> str:
        """Return `counts` as a one-line status message."""
        details = [
            f"{self.counts[name]} {name}"
            for name in ("faces", "copies", "without a face", "reused", NOT_DRAWN)
            if self.counts[name]
        ]
        kinds = [kind for kind in ("photos", "videos") if self.counts[kind]] or ["photos"]
        totals = " and ".join(f"{self.counts[kind]} {kind}" for kind in kinds)
        return ", ".join([f"{totals} processed", *details, f"{self.counts[UNREADABLE]} had errors"])

    def _uses_workers(self, has_enough_jobs: bool) -> bool:
        return has_enough_jobs or bool(self.scheduler)

    def run_image_stages(
        self, stages: Sequence[Stage], items: Sequence[MediaItem], cache: ResultCache | None, pass_state: PassState
    ) -> Iterator[MediaItem]:
        """Yield each of `items` after `stages`. Results in `cache` are reused, also for files that have moved."""
        settings = repr([__version__, self.device, *(stage.describe(self.device) for stage in stages)])
        key_by_path = dict(cache.key_by_path) if cache else {}
        absent_paths = key_by_path.keys() - {os.path.abspath(item.path) for item in items} if key_by_path else ()
        moved_keys = np.sort(np.array([key_by_path[path].encode(errors="replace") for path in absent_paths], bytes))
        task = partial(run_stages_on_chunk, stages, settings, self.device, moved_keys)
        for item, result in self._run_on_items(task, items, key_by_path, pass_state):
            if result is None:
                yield item
                continue
            cache_key, new_faces, has_multiple_frames = result
            if has_multiple_frames:
                log.warning("%s: only its first picture is read; its other frames or pages are skipped", item.path)
            processed = self._record_success(
                item,
                cache.get_faces(cache_key) if cache and new_faces is None else new_faces,
                cache_key,
                reused=new_faces is None,
            )
            if cache and (new_faces is not None or cache_key != key_by_path.get(os.path.abspath(item.path))):
                cache.add_item(processed)
            yield processed

    def _run_on_items(
        self, task: Task[Job, Any], items: Sequence[MediaItem], key_by_path: Mapping[str, str], pass_state: PassState
    ) -> Iterator[tuple[MediaItem, Any]]:
        absolute_items = (replace(item, path=os.path.abspath(item.path)) for item in items)
        jobs = ((item, key_by_path.get(item.path, "")) for item in absolute_items)
        with self._run_jobs(task, jobs, len(items), "photos", MAX_CHUNK_SIZE) as results:
            for result, item in zip(results, items, strict=True):
                self.counts["photos"] += 1
                is_error = isinstance(result, UnreadableMediaError)
                yield (self.record_failure(item, result, pass_state), None) if is_error else (item, result)

    @contextmanager
    def _run_jobs[T](
        self, task: Task[T, Any], jobs: Iterable[T], job_count: int, unit: str, max_chunk_size: int
    ) -> Iterator[Iterator[Any]]:
        """Provide an iterator over the results of `task` for `jobs`.

        Up to two images run in this process, which is faster than starting workers. With a `max_chunk_size` of 1,
        jobs are long, so two already use workers.
        """
        with self._pools.enter_context(ExitStack()) as stack:
            if not job_count or not self._uses_workers(job_count > min(2, max_chunk_size)):
                results = task(jobs)
            else:
                worker_count = max(1, min(self.workers or count_usable_cpus(), job_count))
                workers = stack.enter_context(WorkerPool(worker_count, self.scheduler, fork=self.device == "cpu"))
                chunk_size = min(max_chunk_size, 1 + job_count // (16 * workers.count))
                results = workers.map(task, jobs, lambda _: UnreadableMediaError("it crashed a worker"), chunk_size)
            yield iter(show_progress(results, job_count, unit))

    def _record_success(self, item: MediaItem, faces: Faces, cache_key: str, *, reused: bool) -> MediaItem:
        self.counts.update({"faces": len(faces), "without a face": not faces, "reused": reused})
        return MediaItem(item.path, item.label, apply_labels(faces, item), OK if faces else NO_FACE, cache_key)

    def record_failure(self, item: MediaItem, error: UnreadableMediaError, pass_state: PassState) -> MediaItem:
        """Log `error` and return `item` marked unreadable. Raise if `strict` is set, or if every input has failed."""
        pass_state.failure_count += 1
        self.counts[UNREADABLE] += 1
        if self.strict or (self._is_first_pass and pass_state.failure_count == pass_state.input_count):
            hint = "; no photo was readable" if pass_state.failure_count > 1 else ""
            if hint and not os.path.exists(item.path):
                hint += " (`images=` sets the base directory of relative paths)"
            raise FacecliError(f"{item.path}: {error}{hint}")
        log.warning("%s: %s", item.path, error)
        return MediaItem(item.path, item.label, Faces.of(), f"{UNREADABLE}: {error}")


def _has_boxes(video: MediaItem) -> bool:
    return video.faces is not None and bool(video.faces.has_box.all())


class InProcessBatchRunner(BatchRunner):
    """A runner without workers, for the Python API. Workers would re-import the host's main module, or fork it."""

    def _uses_workers(self, has_enough_jobs: bool) -> bool:
        return False
