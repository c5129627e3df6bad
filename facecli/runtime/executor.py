"""The executor: an ordered, bounded map over a process pool or a Dask cluster."""

import logging
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future
from contextlib import ExitStack, suppress
from itertools import batched, islice
from typing import Any, Self

from facecli.core.errors import FacecliError
from facecli.core.extras import format_install_command
from facecli.runtime.process import configure_process

type Task[T, R] = Callable[[Iterable[T]], Iterable[R]]  # maps a chunk of items to one result per item

MAX_WINDOWS_WORKERS = 61  # the limit of ProcessPoolExecutor

log = logging.getLogger(__name__)


def count_usable_cpus() -> int:
    """Return the number of CPUs that this process may use, given its affinity and its cgroup quota."""
    count = os.process_cpu_count() or 1
    with suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as file:
        quota, period = map(int, file.read().split())
        count = min(count, -(-quota // period))
    return count


class WorkerPool:
    """Local processes, or the workers of the Dask scheduler at an address."""

    def __init__(self, count: int, scheduler: str | None = None, *, fork: bool = True) -> None:
        """Configure `count` workers. With `fork`, they inherit the loaded models, but cannot share a GPU."""
        self.count = min(count, MAX_WINDOWS_WORKERS) if sys.platform == "win32" and not scheduler else count
        self._scheduler = scheduler
        self._may_fork = fork and sys.platform == "linux"
        self._scheduler_errors: tuple[type[BaseException], ...] = ()
        self._crash_errors: tuple[type[Exception], ...] = (BrokenExecutor,)
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        self._executor = self._connect_to_scheduler(self._scheduler) if self._scheduler else self._start_process_pool()
        return self

    def __exit__(self, _error_type: object, error: BaseException | None, _traceback: object) -> None:
        with suppress(*self._scheduler_errors):
            self._cleanup.close()
        if isinstance(error, self._scheduler_errors):
            raise FacecliError(
                f"{self._scheduler}: the Dask scheduler disconnected; run the same command to resume"
            ) from error

    def map[T, R](
        self, task: Task[T, R], items: Iterable[T], on_crash: Callable[[T], R], chunk_size: int
    ) -> Iterator[R]:
        """Yield the results of `task` for `items`, in order. An item that crashes a worker gets `on_crash(item)`."""
        chunks = map(list, batched(items, chunk_size, strict=False))
        pending: deque[tuple[list[T], Future[list[R]]]] = deque()
        while True:
            pending.extend(
                (chunk, self._submit_chunk(task, chunk)) for chunk in islice(chunks, 4 * self.count - len(pending))
            )
            if not pending:
                return
            chunk, future = pending.popleft()
            try:
                yield from future.result()
            except self._crash_errors:
                # Any pending item may be the cause, so run this chunk's items singly, then resubmit the other chunks.
                self._restart_pool()
                yield from (self._run_isolated(task, item, on_crash) for item in chunk)
                pending = deque((chunk, self._submit_chunk(task, chunk)) for chunk, _ in pending)

    def _submit_chunk[T, R](self, task: Task[T, R], items: list[T]) -> Future[list[R]]:
        try:
            return self._executor.submit(_run_task, task, items)
        except BrokenExecutor as error:
            failed_future: Future[list[R]] = Future()
            failed_future.set_exception(error)
            return failed_future

    def _run_isolated[T, R](self, task: Task[T, R], item: T, on_crash: Callable[[T], R]) -> R:
        try:
            return self._submit_chunk(task, [item]).result()[0]
        except self._crash_errors:
            self._restart_pool()
            return on_crash(item)

    def _restart_pool(self) -> None:
        if not self._scheduler:  # a cluster replaces its own workers
            self._cleanup.close()
            self._executor = self._start_process_pool()

    def _start_process_pool(self) -> Executor:
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor

        # A forked child would deadlock on any lock that another thread held during the fork.
        start_method = "fork" if self._may_fork and threading.active_count() == 1 else "spawn"
        pool = ProcessPoolExecutor(self.count, multiprocessing.get_context(start_method), exit_with_parent)
        self._cleanup.callback(pool.shutdown, cancel_futures=True)
        return pool

    def _connect_to_scheduler(self, address: str) -> Any:
        try:
            import distributed
        except ImportError:
            raise FacecliError(f"`scheduler=` needs Dask: run {format_install_command('cluster')}") from None
        for name in "distributed", "distributed.client":  # a lost connection is reported in one line
            logging.getLogger(name).setLevel(logging.CRITICAL)
        try:
            client = self._cleanup.enter_context(distributed.Client(address, timeout=10, set_as_default=False))
            thread_count = sum(client.nthreads().values())
        except (OSError, ValueError) as error:
            raise FacecliError(f"{address}: no Dask scheduler answers there") from error
        self._scheduler_errors = (
            CancelledError,
            distributed.client.ClosedClientError,
            distributed.comm.CommClosedError,
        )
        self.count = max(self.count, thread_count)
        if not thread_count:
            log.warning("%s: the Dask scheduler has no workers; waiting for some to join", address)
        self._crash_errors = (distributed.KilledWorker,)
        return client.get_executor(pure=False)


def _run_task[T, R](task: Task[T, R], items: list[T]) -> list[R]:
    configure_process()
    return list(task(items))


def exit_with_parent() -> None:
    """Ignore SIGINT, which the parent process handles, and exit when the parent exits for any reason."""
    import multiprocessing

    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def wait_for_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait_for_parent, daemon=True).start()
