"""Prefetching of training batches in a thread or in worker processes."""

import multiprocessing
from collections.abc import Generator, Iterable
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import numpy as np

from facecli.core.records import Array
from facecli.runtime.executor import exit_with_parent
from facecli.runtime.process import configure_process
from facecli.training.data.samples import Samples

type BatchRequest = tuple[Array, tuple[int, ...]]  # a batch's sample indices, and its augmentation seed

_worker_samples: list[Samples] = []  # a worker receives the data set once, not with every request


def prefetch_batches(
    samples: Samples, requests: Iterable[BatchRequest], worker_count: int
) -> Generator[dict[str, Array]]:
    """Yield the batch of each request, in order, from `worker_count` processes, or from one thread if it is 0.

    Each request has its own seed, so the batches do not depend on `worker_count`.
    """
    pool: Executor = ThreadPoolExecutor(1)
    if worker_count:
        pool = ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn"), _initialize_worker, (samples,))
    try:
        yield from pool.map(
            partial(_load_batch, None if worker_count else samples), requests, buffersize=2 * worker_count + 2
        )
    finally:
        pool.shutdown(cancel_futures=True)


def _initialize_worker(samples: Samples) -> None:
    exit_with_parent()
    configure_process()
    _worker_samples.append(samples)


def _load_batch(samples: Samples | None, request: BatchRequest) -> dict[str, Array]:
    indices, seed = request
    return (_worker_samples[0] if samples is None else samples).get_batch(indices, np.random.default_rng(seed))
