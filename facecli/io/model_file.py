"""The `facecli` group of a model's h5 file, which holds what inference needs without Keras."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from facecli.core.errors import FacecliError
from facecli.io.arrays import (
    FORMAT_VERSION,
    Arrays,
    check_version,
    open_h5,
    open_h5_for_writing,
    read_h5_group,
    translate_format_errors,
)
from facecli.io.atomic import atomic_path

H5_GROUP_NAME = "facecli"
KIND_DESCRIPTIONS = {
    "detector": "a detector (train-detector makes one)",
    "landmarks": "a landmark model (train-landmarks makes one)",
    "embedder": "an embedder (train-embedder and calibrate-embedder make one)",
    "classifier": "a classifier (train-classifier makes one)",
    "verifier": "a verifier (train-verifier makes one)",
}
# Stored cache keys contain the checksums that these bundled models had in 0.2.0, which did not hash `arrays`.
RELEASED_CHECKSUMS = {
    # face5
    "f3b0a019a9d435b716ea9c1ce7821c529685497516c76e94387bd2b3013fec3c": (
        "3721e9063870224dbbcdf4bc5432dd1c490cec0e1612c3d0d82c9f362a025078"
    ),
    # face68
    "30318b349661fd64243da9242ffd58f7447268e9ae3cb5263c278a4a7b4467ae": (
        "2e6fc7544bb316c890b8b355e96887f3f65d1ad900e96869b1bb299507aed6ca"
    ),
}


@dataclass(frozen=True)
class ModelFile:
    kind: str
    settings: dict[str, Any]  # JSON values for inference: preprocessing, labels, threshold
    graphs: dict[str, bytes] = field(default_factory=dict)  # ONNX
    arrays: Arrays = field(default_factory=dict)
    provenance: dict[str, Any] = field(default_factory=dict)

    @property
    def checksum(self) -> str:
        """The SHA-256 of everything that affects inference: `settings`, `graphs` and `arrays`."""
        digest = hashlib.sha256(json.dumps(self.settings).encode() + b"".join(self.graphs.values()))
        for name, array in sorted(self.arrays.items()):
            digest.update(json.dumps([name, array.dtype.str, array.shape]).encode())
            digest.update(array.tobytes())
        return RELEASED_CHECKSUMS.get(digest.hexdigest(), digest.hexdigest())


def read_model(path: Path, kind: str | None = None) -> ModelFile:
    """Read the model in `path`. Raise `FacecliError` if `kind`, a key of `KIND_DESCRIPTIONS`, is given and differs."""
    expected = KIND_DESCRIPTIONS[kind] if kind else "a model (the train commands make them)"
    with translate_format_errors(path, expected), open_h5(path) as file:
        if H5_GROUP_NAME not in file:
            raise FacecliError(f"{path}: expected {expected}, but it holds no model of facecli's")
        stored = read_h5_group(path, file[H5_GROUP_NAME])
        check_version(path, stored.pop("format_version"))
        actual_kind = str(stored.pop("kind"))
        if kind and actual_kind != kind:
            raise FacecliError(f"{path}: expected {expected}, but this is {KIND_DESCRIPTIONS[actual_kind]}")
        settings, provenance = (json.loads(str(stored.pop(name))) for name in ("settings", "provenance"))
    graphs = {name.removesuffix(".onnx"): stored.pop(name).tobytes() for name in list(stored) if name.endswith(".onnx")}
    return ModelFile(actual_kind, settings, graphs, stored, provenance)


def write_model(path: Path, model: ModelFile) -> None:
    """Write an h5 file that holds only `model`, without a Keras network."""
    with atomic_path(path) as temporary_path:
        add_model(temporary_path, model)


def add_model(path: Path, model: ModelFile) -> None:
    """Add `model` to the h5 file at `path`, such as one that Keras wrote."""
    with open_h5_for_writing(path) as (file, _):
        group = file.create_group(H5_GROUP_NAME)
        group.attrs.update(
            format_version=FORMAT_VERSION,
            kind=model.kind,
            settings=json.dumps(model.settings),
            provenance=json.dumps(model.provenance),
        )
        group.update(model.arrays)
        group.update({f"{name}.onnx": np.frombuffer(graph, np.uint8) for name, graph in model.graphs.items()})
