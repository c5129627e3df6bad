"""Listing and preparation of the registered models."""

from collections.abc import Iterator
from dataclasses import replace

from facecli.core.errors import FacecliError
from facecli.detection.stage import load_detector
from facecli.embedding.lookup import find_embedder
from facecli.runtime import model_registry


def list_models() -> Iterator[tuple[str, ...]]:
    """Yield the name, kind, license and location of each model."""
    for name, entry in model_registry.load_entries().items():
        yield name, entry.kind, entry.license, entry.describe_location()


def prepare_model(name: str) -> None:
    """Download, verify and convert a model, as its first use would."""
    entries = model_registry.load_entries()
    if name not in entries:
        raise FacecliError(f"{name}: no such model; the names are {', '.join(entries)}")
    entry = entries[name]
    if entry.kind == "embedder":
        replace(find_embedder(name)).get_dimension_count()  # a copy has no cached session, so the file is read again
    elif entry.kind == "detector":
        load_detector(name, "cpu")
    elif not entry.is_bundled:
        model_registry.fetch_model(entry)
