"""The embedder record: network, preprocessing, whitening, calibration and license."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from threading import Thread
from typing import Any, Self

import numpy as np

from facecli.core.embedder_spec import Calibration, EmbedderSpec
from facecli.core.errors import FacecliError
from facecli.core.records import Array
from facecli.core.serialization import deserialize_record, serialize_record
from facecli.embedding.alignment import Preprocessing
from facecli.embedding.weights import StoredWeights, Weights
from facecli.embedding.whitening import Whitening
from facecli.io.arrays import translate_format_errors
from facecli.io.model_file import KIND_DESCRIPTIONS, ModelFile, read_model
from facecli.runtime.onnx_session import OnnxSession


@dataclass(frozen=True)
class Embedder:
    name: str
    checksum: str  # SHA-256 of the source weights
    weights: Weights
    preprocessing: Preprocessing
    metric: str
    calibration: Calibration
    license: str = ""
    whitening: Whitening | None = None
    provenance: dict[str, Any] = field(default_factory=dict)
    _sessions: dict[tuple[str, bool], OnnxSession] = field(default_factory=dict, init=False, repr=False, compare=False)
    _loading_threads: list[Thread] = field(default_factory=list, init=False, repr=False, compare=False)

    @classmethod
    def from_file(cls, path: Path) -> Self:
        model = read_model(path, "embedder")
        with translate_format_errors(path, KIND_DESCRIPTIONS["embedder"]):
            spec = EmbedderSpec.from_fields(model.settings["spec"])
            arrays = dict(model.arrays)
            projection = arrays.pop("whitening", None)
            return cls(
                spec.name,
                spec.checksum,
                StoredWeights(replace(model, arrays=arrays)),
                deserialize_record(Preprocessing, model.settings["preprocessing"]),
                spec.metric,
                spec.calibration,
                model.settings["licence"],
                None if projection is None else Whitening(projection.astype(np.float32)),
                model.provenance,
            )

    def to_model(self) -> ModelFile:
        stored = self.weights.to_model()
        settings = {
            "spec": self.spec.to_fields(),
            "preprocessing": serialize_record(self.preprocessing),
            "licence": self.license,
        }
        whitening = {"whitening": self.whitening.projection.astype(np.float16)} if self.whitening else {}
        return replace(stored, settings=settings, arrays=stored.arrays | whitening, provenance=self.provenance)

    @cached_property
    def spec(self) -> EmbedderSpec:
        digest = self.preprocessing.digest
        if self.whitening:
            digest = hashlib.sha256(digest.encode() + self.whitening.projection.tobytes()).hexdigest()[: len(digest)]
        return EmbedderSpec(self.name, self.checksum, digest, self.metric, self.calibration)

    def start_loading(self) -> None:
        """Start loading the CPU network on a thread. ONNX Runtime releases the GIL, so the caller runs meanwhile."""

        def load() -> None:
            with suppress(FacecliError, MemoryError):  # the first use loads again, and raises in the caller's thread
                self._load_session("cpu", exact=False)

        if not self._sessions and not self._loading_threads:
            self._loading_threads.append(Thread(target=load))
            self._loading_threads[0].start()

    def get_dimension_count(self, device: str = "cpu", *, exact: bool = False) -> int:
        """Load the network, and return the length of its embeddings."""
        if self.whitening:
            self._get_session(device, exact)
            return len(self.whitening.projection)
        blank_crop = np.zeros((1, self.preprocessing.size, self.preprocessing.size, 3), np.uint8)
        return int(self.embed(blank_crop, device, exact=exact).shape[1])

    def embed(self, crops: Array, device: str = "cpu", *, exact: bool = False) -> Array:
        """Return the embeddings, shape (N, D), of aligned RGB `crops`, shape (N, size, size, 3)."""
        embeddings = self.run_network(crops, device, exact=exact)
        return self.whitening.apply(embeddings) if self.whitening else embeddings

    def run_network(self, crops: Array, device: str = "cpu", *, exact: bool = False) -> Array:
        """Return the embeddings before whitening. Quantized graphs run on CPUs only."""
        session = self._get_session(device, exact)
        (input_info,) = session.inputs
        if input_info.type != "tensor(uint8)":
            crops = self.preprocessing.normalize_crops(crops)
            crops = crops if input_info.shape[-1] == 3 else crops.transpose(0, 3, 1, 2)
        is_cpu_or_fixed_size = device == "cpu" or input_info.shape[0] == 1
        batch_size = self.weights.get_batch_size(exact=exact) if is_cpu_or_fixed_size else len(crops)
        batches = np.split(crops, range(batch_size, len(crops), batch_size))
        return np.concatenate([session(batch)[0].reshape(len(batch), -1) for batch in batches])

    def _get_session(self, device: str, exact: bool) -> OnnxSession:
        for thread in self._loading_threads:
            thread.join()  # also lets the executor fork, which requires a process with one thread
        return self._load_session(device, exact=exact or device != "cpu")

    def _load_session(self, device: str, *, exact: bool) -> OnnxSession:
        if (device, exact) not in self._sessions:
            self._sessions[device, exact] = OnnxSession(
                self.weights.load_graph(exact=exact), device, f"embedder {self.name}"
            )
        return self._sessions[device, exact]
