"""Lookup of an embedder by name, by file, or by the spec of stored embeddings."""

import math
import tomllib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from facecli.core.embedder_spec import Calibration, EmbedderSpec
from facecli.core.errors import FacecliError
from facecli.core.serialization import get_field_names_by_key, select_field_values
from facecli.embedding.alignment import Preprocessing
from facecli.embedding.embedder import Embedder
from facecli.embedding.weights import ForeignWeights
from facecli.io.hashing import compute_sha256
from facecli.runtime import model_registry

DEFAULT_EMBEDDER = "faceid-large"


def list_embedder_names() -> list[str]:
    return model_registry.list_model_names("embedder")


def find_embedder(name: str | None = None) -> Embedder:
    """Return the embedder with this name or path. Its network is downloaded and loaded only on first use."""
    if (name := name or DEFAULT_EMBEDDER) in list_embedder_names():
        return model_registry.load_cached(_load_registered_embedder, name)
    path = model_registry.resolve_model_path(name, "embedder")
    description = path.with_suffix(".toml")
    return model_registry.load_cached(
        _load_embedder_file, str(path), description.read_bytes() if description.is_file() else None
    )


def find_matching_embedder(spec: EmbedderSpec, embedder_choices: Sequence[str]) -> str:
    """Return the name or path of the embedder that matches `spec`: one of `embedder_choices`, or else `spec.name`."""
    candidates = [name for name in embedder_choices if find_embedder(name).spec.matches(spec)] or [
        *embedder_choices,
        spec.name,
    ]
    try:
        embedder = find_embedder(candidates[0])
    except FacecliError as error:
        raise FacecliError(f"{error}; `embedder=` must give the file of {spec}") from error
    spec.require_match(embedder.spec, candidates[0])
    return candidates[0]


def complete_spec(spec: EmbedderSpec, embedder_choices: Sequence[str] = ()) -> EmbedderSpec:
    """Return `spec` with the calibration of the matching entry of `embedder_choices`, or else with its own.

    Files of format 1 and third-party files store at most one threshold. Other values come from the model registry.
    """
    for embedder in map(find_embedder, embedder_choices):
        if embedder.spec.matches(spec):
            return embedder.spec
    entry = model_registry.load_entries().get(spec.name)
    if entry and entry.fields.get("strangers") == spec.calibration.impostor_scores:
        spec = replace(spec, calibration=replace(spec.calibration, prior_shift=entry.fields.get("prior_shift")))
    is_registered = not spec.preprocessing and spec.name in list_embedder_names()
    if not is_registered or not (registered_spec := find_embedder(spec.name).spec).matches(spec):
        return replace(spec, metric=spec.metric or "cosine")
    threshold = spec.calibration.threshold
    if math.isnan(threshold) or threshold == registered_spec.calibration.threshold:
        return registered_spec
    return replace(
        registered_spec, calibration=Calibration(threshold, quality_weights=registered_spec.calibration.quality_weights)
    )


def _load_registered_embedder(name: str) -> Embedder:
    entry = model_registry.load_entries()[name]
    if entry.is_bundled:
        return Embedder.from_file(model_registry.BUNDLED_DIRECTORY / f"{name}.h5")
    return _build_embedder(
        name, entry.checksum, partial(model_registry.fetch_model, entry), entry.fields | {"licence": entry.license}
    )


def _load_embedder_file(file: str, description: bytes | None) -> Embedder:
    path = Path(file)
    if path.suffix.lower() == ".h5":
        return Embedder.from_file(path)
    checksum = compute_sha256(path)
    sidecar = path.with_suffix(".toml")
    entry = next((entry for entry in model_registry.load_entries().values() if checksum in entry.files.values()), None)
    if description is None:
        if entry and entry.kind == "embedder":
            return _build_embedder(entry.name, entry.checksum, lambda: path, entry.fields | {"licence": entry.license})
        raise FacecliError(
            f"{path}: not a known embedder; describe it in {sidecar}, with size, mean, scale, template, "
            "metric and threshold"
        )
    try:
        known_format = {"format": entry.fields["format"]} if entry and "format" in entry.fields else {}
        fields = tomllib.loads(description.decode("utf-8-sig"))
        ignored_keys = ("kind", "url", "files", "format")
        fields = {key: value for key, value in fields.items() if key not in ignored_keys} | known_format
        return _build_embedder(path.stem, entry.checksum if entry else checksum, lambda: path, fields)
    except (ValueError, TypeError) as error:
        raise FacecliError(f"{sidecar}: {error}") from error


def _build_embedder(name: str, checksum: str, locate: Callable[[], Path], fields: dict[str, Any]) -> Embedder:
    """Build an embedder from the `fields` of a model registry entry or of a user's TOML file."""
    record_keys = [*get_field_names_by_key(Preprocessing), *get_field_names_by_key(Calibration), "prior_shift"]
    if unknown := fields.keys() - {*record_keys, "metric", "format", "licence"}:
        raise ValueError(f"{min(unknown)!r} is not a field of an embedder")
    if missing := [key for key in ("size", "mean", "scale", "metric", "threshold") if key not in fields]:
        raise ValueError(f"it lacks {missing[0]!r}")
    if fields["metric"] not in ("cosine", "euclidean"):
        raise ValueError('metric is "cosine" or "euclidean"')
    calibration = Calibration(**select_field_values(Calibration, fields), prior_shift=fields.get("prior_shift"))
    numbers = [calibration.threshold, calibration.cluster_threshold or 0, calibration.prior_shift or 0]
    if not all(isinstance(number, int | float) and math.isfinite(number) for number in numbers):
        raise ValueError("threshold, cluster_threshold and prior_shift are numbers")
    if np.array(calibration.impostor_scores or [[1, 1]], float).shape[1:] != (2,):
        raise ValueError("strangers is a list of [false-accept rate, score] pairs")
    weights = ForeignWeights(fields.get("format", "onnx_file"), locate)
    preprocessing = Preprocessing(**select_field_values(Preprocessing, fields))
    return Embedder(name, checksum, weights, preprocessing, fields["metric"], calibration, fields.get("licence", ""))
