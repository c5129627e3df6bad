"""Loading of embeddings from embeddings files, or from media files through the pipeline."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import numpy as np

from facecli.core.embedder_spec import EmbedderSpec
from facecli.core.embeddings import Embeddings
from facecli.core.errors import FacecliError
from facecli.core.identity import IdentitySpellings
from facecli.core.records import MediaItem
from facecli.embedding.lookup import complete_spec, find_embedder, find_matching_embedder
from facecli.embedding.quality import estimate_quality
from facecli.io.embeddings import is_embeddings, merge_embeddings, read_embeddings
from facecli.io.media_lists import collect_media
from facecli.io.paths import get_path_key
from facecli.io.spellings import canonicalize_embeddings
from facecli.pipeline.directory_labels import decide_labels_by_sample
from facecli.pipeline.embed_media import embed_media_items
from facecli.pipeline.face_pipeline import Pipeline
from facecli.pipeline.file_name_labels import label_by_file_name, merge_file_identities
from facecli.runtime.batch_runner import NOT_DRAWN, BatchRunner
from facecli.tracking.stage import TrackingStage


def load_embeddings(paths: Sequence[Path], images: Path | None = None, embedders: Sequence[str] = ()) -> Embeddings:
    """Read embeddings files, and add what older files lack: the embedder's calibration and each face's quality."""
    embeddings = canonicalize_embeddings(
        read_embeddings(paths, images), IdentitySpellings(), ", ".join(map(str, paths))
    )
    spec = complete_spec(embeddings.spec, embedders)
    faces = embeddings.faces
    is_stale = np.isnan(faces.quality) | (
        spec.calibration.quality_weights != embeddings.spec.calibration.quality_weights
    )
    if is_stale.any():
        estimated = estimate_quality(spec.calibration, faces.embedding, faces.sharpness)
        faces = faces.replace_columns(quality=np.where(is_stale & np.isfinite(estimated), estimated, faces.quality))
    return replace(embeddings, spec=spec, faces=faces)


def are_embedding_files(sources: Sequence[Path]) -> bool:
    kinds = {
        source.suffix.lower() in (".h5", ".npz") or (source.is_file() and is_embeddings(source)) for source in sources
    }
    if len(kinds) > 1:
        raise FacecliError(f"{', '.join(map(str, sources))}: give either photos or embeddings files, not both")
    return kinds.pop()


@dataclass(frozen=True)
class EmbeddingLoader:
    """The settings with which one command reads or computes embeddings."""

    pipeline: Pipeline
    runner: BatchRunner
    embedders: Sequence[str] = ()  # embedder names or files, as the user gave them
    images: Path | None = None
    output: Path | None = None  # computed embeddings are cached next to this file
    videos: bool = False  # whether to read the videos in directories
    checks_directory_labels: bool = True  # whether to drop the labels from directory names that the faces contradict

    def load(self, sources: Sequence[Path], expected_spec: EmbedderSpec | None = None) -> Embeddings:
        """Return the embeddings of `sources`, computed with `expected_spec` or, if stored, checked against it."""
        if not are_embedding_files(sources):
            items = self.collect_media(sources)
            items = decide_labels_by_sample(items, self.get_matching_pipeline(expected_spec), self.runner)
            return self.embed(self.runner.select_shard(items), expected_spec)
        embeddings = self.load_stored(sources, expected_spec)
        return (
            Embeddings.of(embeddings.spec, self.runner.select_shard(list(embeddings.iterate_media_items())))
            if self.runner.shard
            else embeddings
        )

    def collect_media(self, sources: Sequence[Path]) -> list[MediaItem]:
        items = collect_media(sources, self.images, videos=self.videos)
        return items if self.checks_directory_labels else [replace(item, label_directory="") for item in items]

    def load_stored(self, files: Sequence[Path], expected_spec: EmbedderSpec | None = None) -> Embeddings:
        embeddings = load_embeddings(files, self.images, self.embedders)
        if expected_spec or self.embedders:
            (expected_spec or find_embedder(self.embedders[0]).spec).require_match(embeddings.spec, files[0])
        return embeddings

    def load_gallery(
        self, sources: Sequence[Path], expected_spec: EmbedderSpec | None = None, *, file_names: bool = True
    ) -> Embeddings:
        """Return the labeled faces of any mix of embeddings files and photos. The gallery is never sharded.

        With `file_names`, a photo that is in no subdirectory is labeled with its file name.
        """
        source_groups = [
            (is_stored, list(source_group))
            for is_stored, source_group in groupby(sources, lambda source: are_embedding_files([source]))
        ]
        parts = {
            index: load_embeddings(source_group, self.images, self.embedders)
            for index, (is_stored, source_group) in enumerate(source_groups)
            if is_stored
        }
        expected_spec = next((part.spec for part in parts.values()), expected_spec)
        gallery_loader = replace(self, runner=self.runner.for_other_inputs())
        for index, (is_stored, source_group) in enumerate(source_groups):
            if not is_stored:
                role = f"gallery-{index}" if index > 1 else "gallery"
                items = collect_media(source_group, self.images, people=True, videos=self.videos)
                labeled = label_by_file_name(items, source_group) if file_names else items
                paths = [new.path for new, old in zip(labeled, items, strict=True) if new.label != old.label]
                parts[index] = merge_file_identities(gallery_loader.embed(labeled, expected_spec, role), paths)
            parts[0].spec.require_match(parts[index].spec, source_group[0])
        gallery = merge_embeddings([parts[index] for index in range(len(source_groups))])
        return canonicalize_embeddings(gallery, IdentitySpellings(), ", ".join(map(str, sources)))

    def embed(
        self, items: Sequence[MediaItem], expected_spec: EmbedderSpec | None = None, role: str = "faces"
    ) -> Embeddings:
        pipeline = self.get_matching_pipeline(expected_spec)
        return embed_media_items(
            items,
            pipeline,
            TrackingStage(pipeline.detection_stage, pipeline.embedding_stage),
            self.runner,
            self.output,
            role,
        )

    def get_matching_pipeline(self, expected_spec: EmbedderSpec | None) -> Pipeline:
        name = (
            find_matching_embedder(expected_spec, self.embedders) if expected_spec else next(iter(self.embedders), None)
        )
        return replace(self.pipeline, embedding_stage=replace(self.pipeline.embedding_stage, embedder=name))

    def load_per_embedder(self, sources: Sequence[Path], specs: Sequence[EmbedderSpec]) -> list[Embeddings]:
        """Return the same faces, in the same order, embedded by each of `specs`."""
        first_spec, *other_specs = (
            spec for index, spec in enumerate(specs) if not any(map(spec.matches, specs[:index]))
        )
        if not other_specs:
            return [self.load(sources, first_spec).drop_augmented()] * len(specs)
        if are_embedding_files(sources):
            files = self._group_files_by_embedder(sources, [first_spec, *other_specs])
            results = [self.load(files[0], first_spec), *(load_embeddings(paths, self.images) for paths in files[1:])]
        else:
            results = [self._restrict_to_embedder(first_spec).load(sources, first_spec)]
            detected_items = [
                MediaItem(item.path, faces=item.faces) for item in results[0].iterate_media_items() if item.faces
            ]
            for number, spec in enumerate(other_specs, 2):
                repeat_loader = replace(self._restrict_to_embedder(spec), runner=self.runner.for_repeat_pass())
                results.append(repeat_loader.embed(detected_items, spec, f"faces-{number}"))
        reference = results[0].drop_augmented()
        results = [reference, *(_align_faces(reference, other.drop_augmented()) for other in results[1:])]
        return [next(result for result in results if result.spec.matches(spec)) for spec in specs]

    def format_summary(self, embeddings: Embeddings) -> str:
        error_count = sum(item.is_unreadable for item in embeddings.faceless_items)
        counts = [f"{self.runner.counts[name]} {name}" for name in ("reused", NOT_DRAWN) if self.runner.counts[name]]
        return ", ".join(
            [
                f"{len(embeddings.faceless_items) - error_count} photos without a face",
                *counts,
                f"{error_count} had errors",
            ]
        )

    def _restrict_to_embedder(self, spec: EmbedderSpec) -> EmbeddingLoader:
        return replace(self, embedders=[name for name in self.embedders if find_embedder(name).spec.matches(spec)])

    def _group_files_by_embedder(self, sources: Sequence[Path], specs: list[EmbedderSpec]) -> list[list[Path]]:
        spec_by_source = {source: load_embeddings([source], self.images).spec for source in sources}
        for source, source_spec in spec_by_source.items():
            next(filter(source_spec.matches, specs), specs[0]).require_match(source_spec, source)
        files = [[source for source in sources if spec_by_source[source].matches(spec)] for spec in specs]
        if not all(files):
            raise FacecliError(
                f"{sources[0]}: a classifier needs {specs[files.index([])]}; give a file from each embedder, or photos"
            )
        return files


def _align_faces(reference: Embeddings, other: Embeddings) -> Embeddings:
    """Return `other` in the face order of `reference`. Raise FacecliError if a face is missing or has another box."""
    index_by_key = {
        (get_path_key(path), number): index
        for index, (path, number) in enumerate(zip(other.path, other.faces.number, strict=True))
    }
    indices = np.array(
        [
            index_by_key.get((get_path_key(path), number), -1)
            for path, number in zip(reference.path, reference.faces.number, strict=True)
        ],
        int,
    )
    if (indices < 0).any() or not np.allclose(reference.faces.box, other.faces.box[indices], atol=1, equal_nan=True):
        raise FacecliError(
            f"the files of {reference.spec} and {other.spec} hold different faces; "
            "embed the same photos with the same options"
        )
    return other[indices]
