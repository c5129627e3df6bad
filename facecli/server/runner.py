"""Start-up and shutdown of the service: the socket, the gallery, the workers and Uvicorn."""

import ctypes
import gc
import logging
import signal
import socket
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

import uvicorn
from threadpoolctl import threadpool_limits

from facecli.core.errors import FacecliError
from facecli.detection.stage import DetectionStage
from facecli.embedding.stage import EmbeddingStage
from facecli.pipeline.face_pipeline import Pipeline
from facecli.runtime.executor import count_usable_cpus
from facecli.server.app import Service
from facecli.server.gallery_store import GalleryStore
from facecli.server.inference import MAX_BATCH_SIZE, InferencePool
from facecli.server.limits import MIN_QUEUE_SIZE
from facecli.server.maintenance import Maintenance

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
GC_THRESHOLD = 2000  # Python's default. The commands raise it, which would keep the bodies of failed requests for long
MMAP_THRESHOLD_BYTES = 4 * 2**20
M_TRIM_THRESHOLD = -1  # glibc's parameter numbers for `mallopt`
M_MMAP_THRESHOLD = -3


@dataclass(frozen=True)
class ServiceConfig:
    gallery: Path
    key: str
    host: str
    port: int  # 0 selects a free one
    detection_stage: DetectionStage
    embedder: str | None = None  # None is the gallery's, or the default for a new gallery
    far: float | None = None
    min_quality: float | None = None
    worker_count: int | None = None  # None is one per usable CPU
    queue_size: int | None = None  # None is one batch per worker, and at least `MIN_QUEUE_SIZE`


def run_service(config: ServiceConfig, announce_url: Callable[[str], None]) -> None:
    """Serve until SIGTERM or SIGINT, finish the accepted requests, and exit with status 0."""
    worker_count = config.worker_count or count_usable_cpus()
    with ExitStack() as stack:
        listener = stack.enter_context(_open_listener(config.host, config.port))
        for signal_number in STOP_SIGNALS:
            signal.signal(signal_number, _exit_once)  # Uvicorn raises the signal again once it has drained
        config.detection_stage.describe("cpu")  # report a wrong detector before the gallery file is created
        store = GalleryStore(config.gallery, config.embedder, config.far, config.min_quality)
        stack.enter_context(closing(store))
        threadpool_limits(1)  # the workers use the cores, and idle BLAS threads spin
        pipeline = Pipeline(config.detection_stage, EmbeddingStage(store.embedder))
        pool = stack.enter_context(InferencePool(pipeline, worker_count, store.identify))
        stack.enter_context(Maintenance(store))
        writer = stack.enter_context(ThreadPoolExecutor(1))
        queue_size = config.queue_size or max(MIN_QUEUE_SIZE, MAX_BATCH_SIZE * worker_count)
        app = Service(store, pool, writer, config.key, queue_size).create_app()
        # There is no access log, because a path holds a name, which an erasure could not remove.
        settings = uvicorn.Config(
            app, ws="none", lifespan="off", log_level="error", access_log=False, proxy_headers=False
        )
        settings.load()
        logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # it quotes the bytes of invalid bodies
        _configure_memory()
        host = f"[{config.host}]" if ":" in config.host else config.host
        announce_url(f"http://{host}:{listener.getsockname()[1]}")
        uvicorn.Server(settings).run([listener])


def _configure_memory() -> None:
    """Free memory promptly. Otherwise each thread's heap keeps the copies of the gallery that a change made in it."""
    gc.freeze()
    gc.set_threshold(GC_THRESHOLD)
    if sys.platform == "linux":
        with suppress(AttributeError):  # musl has no `mallopt`, and returns large blocks anyway
            ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, MMAP_THRESHOLD_BYTES)
            ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2 * MMAP_THRESHOLD_BYTES)


def _exit_once(*_: object) -> None:
    """Exit, and ignore further signals, which would interrupt the shutdown of the workers."""
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)
    sys.exit(0)


def _open_listener(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except (OSError, TypeError) as error:
        raise FacecliError(
            f"cannot listen on `host={host}` `port={port}`: {getattr(error, 'strerror', error)}"
        ) from error
    # Accepted sockets inherit this. Without it, a response's body waits 40 ms for the acknowledgment of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
