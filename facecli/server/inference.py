"""Inference for requests: a queue, from which one process per core takes batches of images."""

import math
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Self

import numpy as np
from PIL import Image

from facecli.core.errors import FacecliError, UnreadableMediaError
from facecli.core.records import Faces
from facecli.io.images import LazyImage
from facecli.landmarks.predictor import MissingLandmarkStage
from facecli.pipeline.face_pipeline import Pipeline
from facecli.recognition.identification import IdentificationResult
from facecli.runtime.stages import Stage, run_stages
from facecli.server.limits import MAX_IMAGE_PIXELS, TooLargeError, UnavailableError
from facecli.server.worker_process import WorkerProcess

MAX_BATCH_SIZE = 16  # a batch keeps each network's weights, and the gallery, in the CPU cache
MAX_BATCHED_PIXELS = 2_000_000  # a larger image runs alone, which limits a worker's memory

type Identifier = Callable[[Sequence[Faces]], list[IdentificationResult]]
type Outcome = Faces | Exception


class Task(Enum):
    DETECT = auto()
    EMBED = auto()
    VERIFY = auto()  # as EMBED, with a lenient second search if no face is found
    IDENTIFY = auto()  # as EMBED; the result is the faces and their `IdentificationResult`


@dataclass(frozen=True)
class _Job:
    task: Task
    content: bytes
    future: Future[Any] = field(default_factory=Future)


class InferencePool:
    """`worker_count` processes that run `pipeline`. A job waits only for a free worker, never for a fuller batch."""

    def __init__(self, pipeline: Pipeline, worker_count: int, identify: Identifier) -> None:
        self._pipeline = pipeline
        self._worker_count = worker_count
        self._identify = identify
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()  # None stops one dispatcher
        self._idle_workers: queue.SimpleQueue[WorkerProcess] = queue.SimpleQueue()
        # With two dispatchers per worker, one feeds it while the other identifies its previous batch.
        self._dispatchers = [threading.Thread(target=self._dispatch_batches) for _ in range(2 * worker_count)]

    def __enter__(self) -> Self:
        """Start the workers, and wait until they have loaded the models."""
        workers = [WorkerProcess() for _ in range(self._worker_count)]
        try:
            with ThreadPoolExecutor(len(workers)) as executor:
                list(executor.map(lambda worker: worker.call(load_models, self._pipeline), workers))
        except BaseException:
            for worker in workers:
                worker.kill()
            raise
        for worker in workers:
            self._idle_workers.put(worker)
        for dispatcher in self._dispatchers:
            dispatcher.start()
        return self

    def __exit__(self, *_: object) -> None:
        for _dispatcher in self._dispatchers:
            self._jobs.put(None)
        for dispatcher in self._dispatchers:
            dispatcher.join()
        while not self._idle_workers.empty():
            self._idle_workers.get().kill()

    def submit(self, task: Task, content: bytes) -> Future[Any]:
        """Queue the encoded image `content`. The future's result is its `Faces`, but see `Task.IDENTIFY`."""
        job = _Job(task, content)
        job.future.set_running_or_notify_cancel()
        self._jobs.put(job)
        return job.future

    def _dispatch_batches(self) -> None:
        while self._dispatch_batch():
            pass

    def _dispatch_batch(self) -> bool:
        """Wait for a worker and a job, and complete a batch. Return False if the pool is stopping."""
        worker = self._idle_workers.get()
        if not (jobs := self._take_jobs()):
            self._idle_workers.put(worker)
            return False
        outcomes: list[Outcome] = []
        try:
            outcomes = worker.call(run_tasks, self._pipeline, [(job.task, job.content) for job in jobs])
        except Exception:  # any of the jobs may be the cause, so each gets a second attempt alone
            worker = _restart_worker(worker)
            for job in jobs:
                try:
                    outcomes += worker.call(run_tasks, self._pipeline, [(job.task, job.content)])
                except Exception as error:
                    outcomes.append(error)
                    worker = _restart_worker(worker)
        finally:
            self._idle_workers.put(worker)
        self._complete_jobs(jobs, outcomes)
        return True

    def _take_jobs(self) -> list[_Job]:
        """Wait for a job, and return one worker's share of the queue, or no job if the pool is stopping."""
        first_job = self._jobs.get()
        if first_job is None:
            return []
        jobs = [first_job]
        batch_size = min(MAX_BATCH_SIZE, math.ceil((1 + self._jobs.qsize()) / self._worker_count))
        with suppress(queue.Empty):
            while len(jobs) < batch_size:
                if (job := self._jobs.get_nowait()) is None:
                    self._jobs.put(None)
                    break
                jobs.append(job)
        return jobs

    def _complete_jobs(self, jobs: list[_Job], outcomes: list[Outcome]) -> None:
        probes = {}
        for job, outcome in zip(jobs, outcomes, strict=True):
            if isinstance(outcome, Exception):
                job.future.set_exception(outcome)
            elif job.task is Task.IDENTIFY:
                probes[job.future] = outcome
            else:
                job.future.set_result(outcome)
        try:
            results = self._identify(list(probes.values())) if probes else []
        except Exception as error:
            for future in probes:
                future.set_exception(error)
        else:
            for (future, faces), result in zip(probes.items(), results, strict=True):
                future.set_result((faces, result))


def _restart_worker(worker: WorkerProcess) -> WorkerProcess:
    """Kill `worker`, and return a new one. If none can start, return the dead one, so that the next job tries again."""
    worker.kill()
    with suppress(OSError):
        return WorkerProcess()
    return worker


def load_models(pipeline: Pipeline) -> None:
    """Run every network once, in a worker, so that the first request is not slow."""
    blank_image = LazyImage(np.zeros((128, 128, 3), np.uint8))
    run_stages(pipeline.get_stages(), [blank_image] * 2, [None, Faces.of([32, 32, 96, 96])], "cpu")


def run_tasks(pipeline: Pipeline, tasks: Sequence[tuple[Task, bytes]]) -> list[Outcome]:
    """Return the faces in each encoded image of `tasks`, or its error. This runs in a worker."""
    stages_by_task: dict[Task, list[Stage]] = {
        Task.DETECT: [pipeline.detection_stage, MissingLandmarkStage()],
        Task.EMBED: pipeline.get_stages(),
        Task.VERIFY: pipeline.with_face_required().get_stages(),
        Task.IDENTIFY: pipeline.get_stages(),
    }
    outcomes: dict[int, Outcome] = {}
    batches: dict[Task, dict[int, LazyImage]] = {}
    for index, (task, content) in enumerate(tasks):
        try:
            image = _open_image(content)
        except FacecliError as error:
            outcomes[index] = error
            continue
        if math.prod(image.size) > MAX_BATCHED_PIXELS:
            (outcomes[index],) = _run_batch(stages_by_task[task], [image])
        else:
            batches.setdefault(task, {})[index] = image
    for task, images in batches.items():
        outcomes |= zip(images, _run_batch(stages_by_task[task], list(images.values())), strict=True)
    return [outcomes[index] for index in range(len(tasks))]


def _open_image(content: bytes) -> LazyImage:
    """Read the header of `content`. Raise `TooLargeError` if it declares more than `MAX_IMAGE_PIXELS`."""
    try:
        image = LazyImage(content)
        if math.prod(image.size) <= MAX_IMAGE_PIXELS:
            return image
    except UnreadableMediaError as error:
        if not isinstance(error.__context__, Image.DecompressionBombError):
            raise
    raise TooLargeError(f"the image exceeds the limit of {MAX_IMAGE_PIXELS // 10**6} megapixels")


def _run_batch(stages: Sequence[Stage], images: list[LazyImage]) -> list[Outcome]:
    try:
        return list(run_stages(stages, images, [None] * len(images), "cpu"))
    except (FacecliError, MemoryError) as error:
        if len(images) > 1:
            return [outcome for image in images for outcome in _run_batch(stages, [image])]
        return [error if isinstance(error, FacecliError) else UnavailableError("not enough memory for this image")]
