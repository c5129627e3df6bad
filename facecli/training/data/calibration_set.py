"""Embeddings of the same faces, clean and degraded (masked, blurred or darkened)."""

from dataclasses import dataclass, replace
from typing import Self
from zlib import crc32

import numpy as np

from facecli.augmentation.degradation import degrade_aligned_crop
from facecli.core import transforms
from facecli.core.records import Array, Faces
from facecli.embedding.embedder import Embedder
from facecli.embedding.lookup import find_embedder
from facecli.embedding.quality import measure_sharpness
from facecli.embedding.whitening import Whitening
from facecli.io.images import LazyImage
from facecli.runtime.batch_runner import BatchRunner
from facecli.training.data.face_sources import Columns, FaceSources


@dataclass(frozen=True)
class CalibrationSet:
    """Each array has one row per face. Stored embeddings have no degraded versions."""

    identity: Array  # "" where a face has no label
    clean: Array
    degraded: Array | None = None
    sharpness: Array | None = None  # N×2: of the clean crop and of the degraded one

    @classmethod
    def from_sources(cls, embedder: str, face_sources: FaceSources, runner: BatchRunner) -> Self:
        """Embed the faces of `face_sources`, without whitening."""
        find_embedder(embedder).get_dimension_count(runner.device)  # loads it once, for all the workers
        return cls(**face_sources.collect_columns(_CleanAndDegradedEmbedder(embedder, runner.device), runner))

    def apply_whitening(self, whitening: Whitening | None) -> Self:
        if whitening is None:
            return self
        degraded = None if self.degraded is None else whitening.apply(self.degraded)
        return replace(self, clean=whitening.apply(self.clean), degraded=degraded)

    def __getitem__(self, indices: Array) -> Self:
        return type(self)(**{name: column[indices] for name, column in vars(self).items() if column is not None})


def embed_clean_and_degraded(embedder: Embedder, crops: list[Array], landmarks: Array, device: str = "cpu") -> Columns:
    """Return the `CalibrationSet` columns for aligned `crops`. `landmarks`, shape (N, 5, 2), position occlusions."""
    degraded = [
        degrade_aligned_crop(np.random.default_rng(crc32(crop.tobytes())), crop, crop_landmarks)
        for crop, crop_landmarks in zip(crops, landmarks, strict=True)
    ]
    embeddings = embedder.run_network(np.array([*crops, *degraded]), device)
    return {
        "clean": embeddings[: len(crops)],
        "degraded": embeddings[len(crops) :],
        "sharpness": np.array([list(map(measure_sharpness, crops)), list(map(measure_sharpness, degraded))]).T,
    }


@dataclass(frozen=True)
class _CleanAndDegradedEmbedder:
    embedder: str
    device: str

    def __call__(self, image: LazyImage, faces: Faces) -> Columns:
        embedder = find_embedder(self.embedder)
        alignments = embedder.preprocessing.compute_alignments(image, faces, self.device)
        crops = [image.crop(alignment, embedder.preprocessing.size) for alignment in alignments]
        return embed_clean_and_degraded(
            embedder, crops, transforms.transform_points(faces.points, alignments), self.device
        )
