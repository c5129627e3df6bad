"""Embedding of media files with the batch runner, in memory or into an embeddings file."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path

import numpy as np

from facecli.core.embeddings import Embeddings
from facecli.core.errors import FacecliError
from facecli.core.identity import get_identity_key
from facecli.core.labels import collect_labels
from facecli.core.records import Faces, MediaItem
from facecli.embedding.lookup import complete_spec, find_embedder, find_matching_embedder
from facecli.embedding.stage import EmbeddingStage
from facecli.io.capture_times import add_capture_time
from facecli.io.embeddings import find_foreign_names, read_embeddings, write_embeddings
from facecli.io.embeddings_update import back_up_dropped_items, find_unrelated_items, merge_media_items
from facecli.io.paths import get_path_key
from facecli.io.result_tables import save_backup
from facecli.pipeline.directory_labels import decide_labels, decide_labels_by_sample, remove_directory_label
from facecli.pipeline.face_pipeline import Pipeline
from facecli.runtime.batch_runner import BatchRunner
from facecli.runtime.result_cache import ResultCache, open_persistent_cache, open_resume_cache
from facecli.runtime.stages import VideoStage

log = logging.getLogger(__name__)


def embed_media_items(
    items: Sequence[MediaItem],
    pipeline: Pipeline,
    tracking_stage: VideoStage,
    runner: BatchRunner,
    output: Path | None,
    role: str,
) -> Embeddings:
    """Embed `items`. Cache the results for the next run in a hidden file next to `output`, one per `role`."""
    with open_persistent_cache(output, role) as cache:
        results = _run_pipeline(items, pipeline, tracking_stage, runner, cache)
        return Embeddings.of(pipeline.embedding_stage.load().spec, results)


def _run_pipeline(
    items: Sequence[MediaItem],
    pipeline: Pipeline,
    tracking_stage: VideoStage,
    runner: BatchRunner,
    cache: ResultCache | None,
) -> Iterable[MediaItem]:
    """Return one result for each of `items`, with capture times, and without the labels that the faces contradict."""
    results = map(add_capture_time, runner.run(pipeline.get_stages(), items, cache, tracking_stage))
    if not any(item.label_directory for item in items):
        return results
    return decide_labels(items, list(results), pipeline, runner)


@dataclass(frozen=True)
class EmbeddingJob:
    """One run of `embed`."""

    sources: Sequence[Path]  # as given on the command line
    items: list[MediaItem]  # found in `sources`, for all shards
    pipeline: Pipeline
    tracking_stage: VideoStage
    runner: BatchRunner
    augment_to: int
    images: Path | None

    def run(self, items: Sequence[MediaItem], cache: ResultCache | None) -> Iterable[MediaItem]:
        return _run_pipeline(items, self.pipeline, self.tracking_stage, self.runner, cache)

    def select_items(self) -> list[MediaItem]:
        """Return this shard's items."""
        return self.runner.select_shard(decide_labels_by_sample(self.items, self.pipeline, self.runner))


def embed_to_file(output: Path | None, job: EmbeddingJob) -> None:
    """Replace `output`. If that drops photos that are unrelated to the job's inputs, the previous file is kept."""
    embedder = job.pipeline.embedding_stage.load()
    dimensions = embedder.get_dimension_count(job.runner.device, exact=job.pipeline.embedding_stage.exact)
    unrelated: list[MediaItem] = []

    def read_previous_items(path: Path) -> Iterable[MediaItem]:
        try:
            previous = read_embeddings([path], job.images)
        except FacecliError as error:
            log.warning("%s; the previous file is kept as %s", error, save_backup(path, "replaced").name)
            return []
        if previous and not previous.spec.matches(embedder.spec):
            log.warning(
                "%s: its previous embeddings, from %s, cannot be compared with the new ones; "
                "retrain any model made from it",
                path,
                previous.spec,
            )
        items = list(previous.drop_augmented().iterate_media_items())
        unrelated.extend(find_unrelated_items(items, job.items, job.sources))
        return items

    with _lock_output(output, fail_on_timeout=True), open_resume_cache(output, read_previous_items) as cache:
        results = job.run(job.select_items(), cache)
        if job.augment_to:
            results = _add_augmented_copies(list(results), job.augment_to, job.pipeline.embedding_stage, job.runner)
        if output and unrelated:
            results = back_up_dropped_items(output, unrelated, results)
        write_embeddings(output, embedder.spec, dimensions, results, job.images)


def append_to_file(
    output: Path, embedder: str | None, images: Path | None, create_job: Callable[[str | None], EmbeddingJob]
) -> int:
    """Add a job's photos to `output`, and return the number of photos in it. Concurrent calls run in turn.

    `create_job` gets the name or file of the embedder that made `output`, which `embedder` must match if given.
    """
    with _lock_output(output, fail_on_timeout=False):
        if not output.exists() or not output.stat().st_size:
            return _write_merged(output, Embeddings.of(find_embedder(embedder).spec, []), create_job(embedder))
        if names := find_foreign_names(output):
            raise FacecliError(f"{output}: `append=True` would drop {min(names)!r}; embed into another file")
        stored = read_embeddings([output], images)
        embedder_names = [embedder] if embedder else []
        job = create_job(find_matching_embedder(stored.spec, embedder_names))
        return _write_merged(output, replace(stored, spec=complete_spec(stored.spec, embedder_names)), job)


def _lock_output(output: Path | None, *, fail_on_timeout: bool) -> AbstractContextManager[None]:
    if output is None:
        return nullcontext()
    from facecli.io.locking import lock_for_update  # filelock takes 5% of the start-up time

    return lock_for_update(output, fail_on_timeout=fail_on_timeout)


def _write_merged(output: Path, stored: Embeddings, job: EmbeddingJob) -> int:
    stage = job.pipeline.embedding_stage
    dimensions = stage.load().get_dimension_count(job.runner.device, exact=stage.exact)
    if stored and stored.faces.embedding.shape[1] != dimensions:
        raise FacecliError(
            f"{output}: its embeddings have {stored.faces.embedding.shape[1]} values, and the new ones {dimensions}"
        )
    items = job.select_items()
    input_paths = {get_path_key(item.path) for item in items}
    # The cache reports a missing file as deleted, so it gets only the stored items that are inputs again.
    reusable = (
        item for item in stored.drop_augmented().iterate_media_items() if get_path_key(item.path) in input_paths
    )
    with open_resume_cache(output, lambda _: reusable) as cache:
        results = list(job.run(items, cache))
        items = [  # an input whose directory label was dropped keeps its stored labels
            remove_directory_label(item, item.label_directory)
            if item.label_directory and not collect_labels(result)
            else item
            for item, result in zip(items, results, strict=True)
        ]
        merged = merge_media_items(stored.iterate_media_items(), items, results)
        if job.augment_to:
            new_paths = {item.path for item in results if not item.is_unreadable}
            merged = list(_add_augmented_copies(merged, job.augment_to, stage, job.runner, new_paths))
        write_embeddings(output, stored.spec, dimensions, merged, job.images)
    return len(merged)


def _add_augmented_copies(
    items: list[MediaItem],
    min_face_count: int,
    stage: EmbeddingStage,
    runner: BatchRunner,
    source_paths: Set[str] | None = None,
) -> Iterator[MediaItem]:
    """Add augmented copies, round-robin, until each identity has `min_face_count` faces.

    If `source_paths` is given, only faces in those files are copied.
    """
    faces_by_identity: dict[str, list[tuple[str, Faces]]] = defaultdict(list)
    for item in items:
        for face_index in np.flatnonzero(item.detections.identity):
            faces_by_identity[get_identity_key(item.detections.label[face_index])].append(
                (item.path, item.detections[[face_index]])
            )
    if not faces_by_identity:
        log.warning("`augment_to=`: no face has a label; give one subdirectory per identity, or a label column")
    copies_by_path: dict[str, list[Faces]] = defaultdict(list)
    for all_faces in faces_by_identity.values():
        faces = [(path, face) for path, face in all_faces if source_paths is None or path in source_paths]
        for index, (path, face) in zip(range(min_face_count - len(all_faces)), cycle(faces)):
            copies_by_path[path].append(face.replace_columns(copy=[1 + index // len(faces)]))
    copy_items = [MediaItem(path, faces=Faces.concat(copies)) for path, copies in copies_by_path.items()]
    copies = {item.path: item.detections for item in runner.for_repeat_pass().run([stage], copy_items)}
    runner.counts["copies"] = sum(map(len, copies.values()))
    for item in items:
        yield (replace(item, faces=Faces.concat([item.detections, copies[item.path]])) if item.path in copies else item)
