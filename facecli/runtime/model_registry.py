"""The registry of named models (`models.toml`), the model directory, and the per-process model cache."""

import os
import tomllib
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from facecli.core.errors import FacecliError
from facecli.io.atomic import write_bytes_atomically
from facecli.io.hashing import compute_sha256

BUNDLED_DIRECTORY = Path(__file__).parents[1] / "weights"
HUGGING_FACE_URL = "https://huggingface.co"


@dataclass(frozen=True)
class ModelEntry:
    """One named model of the registry."""

    name: str
    kind: str  # "detector", "landmarks", "embedder" or "features"
    license: str
    url: str  # "" if the model is not downloaded automatically
    files: dict[str, str]  # the SHA-256 of each published file, by file name; the last is the one at `url`
    fields: dict[str, Any]  # the entry's other keys, such as an embedder's preprocessing and calibration
    package: str = ""  # the Python package that installs the model, if any

    @property
    def checksum(self) -> str:
        """The SHA-256 of the first of `files`, which identifies the model."""
        return next(iter(self.files.values()))

    @property
    def is_bundled(self) -> bool:
        return self.package == "facecli"

    def find_local_file(self) -> Path | None:
        """Return the first of `files` that exists in the model directory, or None."""
        paths = (get_model_directory() / file_name for file_name in self.files)
        return next((path for path in paths if path.exists()), None)

    def describe_location(self) -> str:
        """Return where the model is, or where to get it, for display."""
        if self.package:
            return "bundled" if self.is_bundled else f"in the {self.package} package"
        return str(self.find_local_file() or self.url or f"bring {next(iter(self.files))}")


@cache
def load_entries() -> dict[str, ModelEntry]:
    """Return all entries by name, in the order of `models.toml`."""
    tables = tomllib.loads(Path(__file__).with_name("models.toml").read_text("utf-8"))
    return {
        name: ModelEntry(
            name,
            kind=fields.pop("kind"),
            license=fields.pop("licence"),
            url=fields.pop("url", ""),
            files=fields.pop("files", {}),
            package=fields.pop("package", ""),
            fields=fields,
        )
        for name, fields in tables.items()
    }


def list_model_names(kind: str) -> list[str]:
    """Return the names of the registered models of `kind`, with the default model first."""
    return [name for name, entry in load_entries().items() if entry.kind == kind]


def get_model_directory() -> Path:
    """Return `FACECLI_MODELS`, or else the user's cache directory."""
    if directory := os.environ.get("FACECLI_MODELS"):
        return Path(directory).expanduser()
    from platformdirs import user_cache_path

    return user_cache_path("facecli")


def fetch_model(entry: ModelEntry) -> Path:
    """Return the path of `entry`'s file in the model directory. Download it if it is missing, and verify it."""
    path = entry.find_local_file() or _download_model(entry)
    if compute_sha256(path) != entry.files[path.name]:
        raise FacecliError(f"{path}: wrong checksum, so the file is damaged or is another model; delete or replace it")
    return path


def resolve_model_path(name: str, kind: str) -> Path:
    """Return the file of the model `name` of `kind`, downloading it if necessary.

    `name` is tried as a registered name, as a path, and as NAME.onnx in the model directory. A model that another
    package installs has no path here, so the caller must handle it first.
    """
    if name in list_model_names(kind):
        entry = load_entries()[name]
        return BUNDLED_DIRECTORY / f"{name}.h5" if entry.is_bundled else fetch_model(entry)
    for path in (Path(name), get_model_directory() / f"{name}.onnx"):
        if path.is_file():
            return path
    noun = "landmark model" if kind == "landmarks" else kind
    raise FacecliError(f"{name}: no such {noun} or file; the names are {', '.join(list_model_names(kind))}")


def resolve_bundled_path(path: Path) -> Path:
    """Return the bundled model's file if `path` is the name of one, of any kind, or else `path` itself."""
    entry = load_entries().get(str(path))
    return resolve_model_path(entry.name, entry.kind) if entry and entry.is_bundled else path


def load_converted_graph(name: str, convert: Callable[[], bytes]) -> bytes:
    """Return the ONNX graph that `convert` builds, cached as the file `name` in the model directory.

    The cache is never invalidated, so change `name` whenever the output of `convert` changes.
    """
    path = get_model_directory() / name
    if path.exists():
        return path.read_bytes()
    graph = convert()
    with suppress(OSError, FacecliError):  # with a read-only directory, each process repeats the conversion
        path.parent.mkdir(parents=True, exist_ok=True)
        write_bytes_atomically(path, graph)
    return graph


def load_cached[T](load: Callable[..., T], name: str, *options: Hashable) -> T:
    """Return `load(name, *options)`, cached per process. If `name` is a file, a new mtime invalidates the entry."""
    return _call_memoized(load, os.stat(name).st_mtime_ns if os.path.isfile(name) else 0, name, *options)


@lru_cache(maxsize=16)
def _call_memoized(load: Callable[..., Any], _mtime_ns: int, *arguments: Hashable) -> Any:
    return load(*arguments)


def _download_model(entry: ModelEntry) -> Path:
    file_name, checksum = list(entry.files.items())[-1]
    target = get_model_directory() / file_name
    remedy = f"put {file_name} in {target.parent}"
    if not entry.url:
        raise FacecliError(f"{entry.name} is not downloaded for you ({entry.license}); {remedy}")
    from facecli.runtime.download import DownloadError, download_file, redact_credentials

    mirror_url = os.environ.get("FACECLI_MIRROR")
    hub_url = os.environ.get("HF_ENDPOINT") or HUGGING_FACE_URL
    if mirror_url:
        url = f"{mirror_url.rstrip('/')}/{file_name}"
    else:
        url = entry.url.replace(HUGGING_FACE_URL, hub_url.rstrip("/"))
    try:
        download_file(url, checksum, target)
    except DownloadError as error:
        raise FacecliError(f"{entry.name}: cannot download {redact_credentials(url)} ({error}); {remedy}") from None
    return target
