"""A child process that runs function calls, so that neither the GIL nor a crashing decoder affects the server."""

import gc
import multiprocessing
import signal
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from threadpoolctl import threadpool_limits

from facecli.runtime.executor import exit_with_parent
from facecli.runtime.process import configure_process
from facecli.server.limits import UnavailableError


class WorkerCrashError(UnavailableError):
    """The worker process exited during a call."""


class WorkerProcess:
    """One process, for one caller at a time. It exits when its parent does, even after SIGKILL."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")  # the server has threads, and a socket that must not be shared
        self._connection, child_connection = context.Pipe()
        self._process = context.Process(target=_serve_calls, args=[child_connection])
        with child_connection:
            self._process.start()

    def call[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Return `function(*arguments)`, or raise its exception."""
        try:
            self._connection.send((function, arguments))
            result, error = self._connection.recv()
        except EOFError, OSError:
            raise WorkerCrashError("a worker process exited, possibly for lack of memory") from None
        if error:
            raise error
        return result

    def kill(self) -> None:
        """End the process. A call in another thread raises `WorkerCrashError`."""
        self._process.kill()
        self._process.join()


def _serve_calls(connection: Connection) -> None:
    exit_with_parent()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a supervisor signals the whole group; the server drains first
    configure_process()
    threadpool_limits(1)
    with suppress(EOFError, OSError):
        while True:
            connection.send(_run_call(*connection.recv()))
            # An error's traceback keeps its batch's images in a reference cycle. What survives is the models, which
            # are frozen, so that the next collection takes microseconds.
            gc.collect()
            gc.freeze()


def _run_call(function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, Exception | None]:
    try:
        return function(*arguments), None
    except Exception as error:
        return None, error
