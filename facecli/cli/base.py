"""Parameter types and the base command, which validates output paths first and reports errors in one line."""

import atexit
import gc
import io
import logging
import math
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from facecli import __version__
from facecli.cli.output_locks import lock_outputs
from facecli.core.errors import FacecliError, describe_os_error
from facecli.core.file_kinds import FileKind
from facecli.io.atomic import is_stream

NON_TABLE_SUFFIXES = (
    *(".h5", ".npz", ".lmdb", ".onnx", ".xlsx", ".json"),
    *(".jpg", ".jpeg", ".png", ".heic", ".tif", ".webp"),
)
EMPTY_PATH_MESSAGE = "the path is empty"

atexit.register(gc.freeze)  # skip the final garbage collection, which takes 5% of a short command's run time
gc.set_threshold(100_000)  # at the default, collections during imports take another 5%, and free almost nothing
# Idle OpenBLAS threads spin for 2 ** this many cycles, also on import. At the default of 28, they slow the workers.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")


class InputPath(click.Path):
    """An input path that is not empty. `Path("")`, as from an unset shell variable, is the working directory."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value == "":
            self.fail(EMPTY_PATH_MESSAGE, param, ctx)
        return super().convert(value, param, ctx)


class OutputPath(click.ParamType):
    """An output path that ends in one of `suffixes`, or a CSV table if there are none.

    An existing file is accepted only if it is of the same `kind`. If `allow_stream` is true, the path may be a pipe,
    and `-` converts to None (standard output) wherever CSV is accepted.
    """

    name = "file"

    def __init__(
        self, *suffixes: str, kind: FileKind = FileKind.TABLE, is_directory: bool = False, allow_stream: bool = True
    ) -> None:
        self.kind = kind
        self.suffixes = suffixes
        self.is_directory = is_directory
        self._allow_stream = allow_stream
        self.name = "dir" if is_directory else "file"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path | None:
        if value == "":
            self.fail(EMPTY_PATH_MESSAGE, param, ctx)
        path = Path(value)
        if not self._allow_stream and (value == "-" or is_stream(path)):
            self.fail("it must be a file", param, ctx)
        if self.is_directory or is_stream(path):
            return path
        if value == "-" and (not self.suffixes or ".csv" in self.suffixes):
            return None
        if self.suffixes and path.suffix.lower() not in self.suffixes:
            self.fail(f"{path} must end in {' or '.join(self.suffixes)}", param, ctx)
        if not self.suffixes and path.suffix.lower() in NON_TABLE_SUFFIXES:
            self.fail(f"{path} would hold a CSV table; end it in .csv", param, ctx)
        return path

    def validate_path(self, path: Path) -> None:
        """Raise `FacecliError` if `path` is not writable, or holds a file of another kind."""
        from facecli.io.kind_detection import require_kind

        if is_stream(path):
            return
        if path.exists() and path.is_dir() != self.is_directory:
            raise FacecliError(
                f"{path}: is a {'file, not a directory' if self.is_directory else 'directory, not a file'}"
            )
        require_kind(path, self.kind)
        resolved_path = path.resolve()
        parent = (
            next(filter(Path.exists, [resolved_path, *resolved_path.parents]))
            if self.is_directory
            else resolved_path.parent
        )
        if not parent.is_dir():
            raise FacecliError(f"{path}: there is no directory {path.parent}")
        if not os.access(parent, os.W_OK):
            raise FacecliError(f"{path}: no permission to write in {parent}")


class FiniteFloat(click.ParamType):
    """A float other than NaN and infinity, both of which click accepts."""

    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number = float(click.FLOAT.convert(value, param, ctx))
        if not math.isfinite(number):
            self.fail(f"{value} is not a number", param, ctx)
        return number


class FiniteFloatRange(click.FloatRange):
    """A `FiniteFloat` within bounds."""

    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        return float(super().convert(FiniteFloat().convert(value, param, ctx), param, ctx))


class CommaSeparated(click.ParamType):
    """A comma-separated list, converted to a tuple of `item_type` values."""

    name = "list"

    def __init__(self, item_type: click.ParamType) -> None:
        self._item_type = item_type

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[Any, ...]:
        parts = value.split(",") if isinstance(value, str) else value
        return tuple(self._item_type.convert(part, param, ctx) for part in parts)


class ModelReference(click.ParamType):
    """A model name or a model file. A file is converted to an absolute path, so that Dask workers can open it."""

    name = "name|file"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return os.path.abspath(value) if Path(value).suffix and os.path.isfile(value) else str(value)


INPUT = InputPath(path_type=Path, allow_dash=True, readable=False)
DIRECTORY = InputPath(path_type=Path, exists=True, file_okay=False)
TABLE = OutputPath()
OUTPUT_DIRECTORY = OutputPath(kind=FileKind.DIRECTORY, is_directory=True)
MODEL = ModelReference()
COUNT = click.IntRange(min=1)
FRACTION = FiniteFloatRange(0, 1)
RATE = FiniteFloatRange(0, 1, min_open=True, max_open=True)


class Command(click.Command):
    """A command that validates its outputs before running, and converts expected exceptions to one-line errors."""

    def invoke(self, ctx: click.Context) -> None:
        from facecli.runtime.process import configure_process

        configure_process()
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # UTF-8 regardless of the locale
        logging.getLogger("facecli").handlers = [_WarningHandler()]
        logging.getLogger("facecli").propagate = False
        try:
            self._validate_outputs(ctx)
            lock_outputs(ctx)
            super().invoke(ctx)
        except FacecliError as error:
            raise click.ClickException(format_message(str(error))) from error
        except BrokenPipeError:
            raise
        except OSError as error:
            raise click.ClickException(describe_os_error(error)) from error
        except MemoryError:
            raise click.ClickException("not enough memory for these inputs and options") from None

    def _validate_outputs(self, ctx: click.Context) -> None:
        """Raise `FacecliError` if an output path is invalid, or is also an input or another output."""
        reserved_paths = {os.path.realpath(path): "an input" for path in get_input_paths(ctx)}
        for param in self.params:
            path = ctx.params.get(param.name or "")
            if isinstance(param.type, OutputPath) and path and not is_stream(path):
                if conflict := reserved_paths.get(os.path.realpath(path)):
                    raise FacecliError(f"{path}: {param.opts[-1]} would overwrite {conflict}")
                param.type.validate_path(path)
                if not param.type.is_directory:
                    reserved_paths[os.path.realpath(path)] = f"the file of {param.opts[-1]}"


def command(name: str) -> Callable[[Callable[..., None]], click.Command]:
    """Return a decorator that makes a function the `Command` called `name`, like `click.command`."""
    settings = {"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 110}
    create_command = click.command(name, Command, context_settings=settings)
    return lambda callback: click.version_option(__version__)(create_command(callback))


def get_input_paths(ctx: click.Context) -> list[Path]:
    """Return the values of the command's input file, input directory and model parameters."""
    values = [ctx.params[param.name or ""] for param in ctx.command.params if param.type in (INPUT, DIRECTORY, MODEL)]
    return [Path(path) for value in values for path in (value if isinstance(value, tuple) else [value]) if path]


def format_message(message: str) -> str:
    """Rewrite the library's keyword arguments in `message` as command-line options.

    In backticks, `min_face=20` becomes --min-face 20, `images=` becomes --images, and `flip=True` becomes --flip.
    """

    def format_option(match: re.Match[str]) -> str:
        option = f"--{match[1].replace('_', '-')}"
        return option if match[2] in ("", "True") else f"{option} {match[2]}"

    return re.sub(r"`([a-z][a-z0-9_]*)=([^`]*)`", format_option, message)


def print_status(message: str) -> None:
    """Print `message` on standard error."""
    click.echo(message, err=True)


class _WarningHandler(logging.Handler):
    """A handler that prints the library's log records as one-line warnings."""

    def emit(self, record: logging.LogRecord) -> None:
        print_status(f"Warning: {format_message(record.getMessage())}")
