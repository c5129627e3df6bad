"""The background thread that follows other writers' changes, and repeats a large gallery's full enrollment."""

import ctypes
import logging
import os
import platform
import threading
import time
from contextlib import suppress
from typing import Self

from facecli.core.embeddings import Embeddings
from facecli.core.errors import FacecliError
from facecli.recognition.gallery import Gallery
from facecli.recognition.live_gallery import enroll_all
from facecli.server.gallery_store import GalleryStore
from facecli.server.worker_process import WorkerProcess

POLL_INTERVAL_SECONDS = 1.0
MAX_REFRESH_DELAY_SECONDS = 30.0  # while changes keep arriving; otherwise a refresh starts one interval after the last
REFRESH_NICENESS = 10  # on busy cores, a refresh gets about a tenth of one

log = logging.getLogger(__name__)


class Maintenance:
    """A context manager that runs the thread for `store`."""

    def __init__(self, store: GalleryStore) -> None:
        self._store = store
        self._is_stopping = threading.Event()
        self._thread = threading.Thread(target=self._poll_store)
        self._worker: WorkerProcess | None = None

    def __enter__(self) -> Self:
        self._store.prepare_next_change()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_stopping.set()
        while self._thread.is_alive():
            if worker := self._worker:
                worker.kill()
            self._thread.join(0.1)

    def _poll_store(self) -> None:
        previous_generation = 0
        refresh_deadline = time.monotonic() + MAX_REFRESH_DELAY_SECONDS
        previous_message = ""
        while not self._is_stopping.wait(POLL_INTERVAL_SECONDS):
            try:
                self._store.prepare_next_change()
                gallery = self._store.get_gallery()
                is_quiet = gallery.generation == previous_generation
                previous_generation = gallery.generation
                if is_quiet or time.monotonic() > refresh_deadline:
                    gallery.get_classifier()  # this alone refreshes a small gallery
                    if gallery.changed_count:
                        gallery.refresh(self._enroll_in_worker)
                    refresh_deadline = time.monotonic() + MAX_REFRESH_DELAY_SECONDS
                release_freed_memory()
                previous_message = ""
            except (FacecliError, OSError, MemoryError) as error:
                if str(error) != previous_message and not self._is_stopping.is_set():
                    log.warning("%s", error)
                previous_message = str(error)

    def _enroll_in_worker(self, embeddings: Embeddings, min_quality: float | None) -> Gallery:
        worker = self._worker = WorkerProcess()
        try:
            worker.call(lower_priority)
            return worker.call(enroll_all, embeddings, min_quality)
        finally:
            self._worker = None
            worker.kill()


def release_freed_memory() -> None:
    """Return free heap pages to the system. Each change replaces the gallery's arrays, and glibc keeps the old ones."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def lower_priority() -> None:
    with suppress(AttributeError):  # Windows has no niceness
        os.nice(REFRESH_NICENESS)
