"""The faces that an embedder is trained or calibrated on, from photos, lists, embeddings files and LMDB stores."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from facecli.core.embedder_spec import EmbedderSpec
from facecli.core.errors import FacecliError
from facecli.core.identity import IdentitySpellings
from facecli.core.labels import apply_labels, collect_labels
from facecli.core.records import Array, Faces, MediaItem
from facecli.detection.stage import DetectionStage
from facecli.io.datasets.sample_store import is_store
from facecli.io.embeddings import is_embeddings, read_embeddings
from facecli.io.images import LazyImage, to_rgb
from facecli.io.media_lists import collect_media
from facecli.landmarks.dataset import iterate_original_samples, open_dataset
from facecli.landmarks.predictor import MissingLandmarkStage
from facecli.runtime.batch_runner import BatchRunner
from facecli.runtime.stages import run_stages

type Columns = dict[str, Array]  # each with a row per face


@dataclass(frozen=True)
class FaceSources:
    sources: Sequence[Path]
    images: Path | None
    detection_stage: DetectionStage
    labeled_only: bool = False
    reusable_spec: EmbedderSpec | None = None  # stored embeddings with this spec are kept with their faces

    def collect_columns(self, compute_columns: Callable[[LazyImage, Faces], Columns], runner: BatchRunner) -> Columns:
        """Return the result of `compute_columns` for all faces, and `identity`, which is "" for an unlabeled face."""
        processor = _ImageProcessor(compute_columns, self.detection_stage, self.labeled_only, runner.device)
        parts = [part for source in self.sources for part in self._process_source(source, processor, runner) if part]
        if not parts:
            requirement = (
                "with a label; give a directory per person, or a label column" if self.labeled_only else "found"
            )
            raise FacecliError(f"{', '.join(map(str, self.sources))}: no face {requirement}")
        columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        replacements = IdentitySpellings().register(columns["identity"], ", ".join(map(str, self.sources)))
        return columns | {"identity": np.array([replacements.get(name, name) for name in columns["identity"]], object)}

    def _process_source(self, source: Path, processor: _ImageProcessor, runner: BatchRunner) -> Iterator[Columns]:
        if is_store(source):
            dataset = open_dataset(source)
            for sample in iterate_original_samples(dataset):
                landmarks = (
                    dataset.scheme.to_five_landmarks(sample.landmarks)
                    if dataset.scheme.five_landmark_groups
                    else np.full((5, 2), np.nan)
                )
                faces = Faces.of(sample.box, points=[landmarks], label=[sample.label])
                yield processor(LazyImage(to_rgb(sample.image)), MediaItem(sample.path, faces=faces))
        else:
            items = (
                self._read_stored_items(source)
                if is_embeddings(source)
                else collect_media([source], self.images, people=self.labeled_only or None)
            )
            if self.labeled_only:
                items = [item for item in items if collect_labels(item)]
            yield from (columns for _, columns in runner.map(processor, items))

    def _read_stored_items(self, source: Path) -> list[MediaItem]:
        stored = replace(read_embeddings([source], self.images).drop_augmented(), faceless_items=[])
        if not self.reusable_spec or not self.reusable_spec.matches(stored.spec):
            stored = replace(stored, faces=stored.faces.replace_columns(embedding=np.empty((len(stored), 0))))
        return list(stored.iterate_media_items())


@dataclass(frozen=True)
class _ImageProcessor:
    compute_columns: Callable[[LazyImage, Faces], Columns]
    detection_stage: DetectionStage
    labeled_only: bool
    device: str

    def __call__(self, image: LazyImage, item: MediaItem) -> Columns:
        (faces,) = run_stages([self.detection_stage, MissingLandmarkStage()], [image], [item.faces], self.device)
        faces = apply_labels(faces, item)
        faces = faces[faces.identity != ""] if self.labeled_only else faces
        return self.compute_columns(image, faces) | {"identity": faces.identity} if faces else {}
