"""Deciding from the faces whether subdirectories are named after people, or after places and events."""

import logging
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from dataclasses import replace

import numpy as np

from facecli.core.cache_keys import parse_digest
from facecli.core.embedder_spec import EmbedderSpec
from facecli.core.identity import get_identity_key, is_identity_name, is_same_identity
from facecli.core.records import Faces, MediaItem
from facecli.io.videos import is_video
from facecli.pipeline.face_pipeline import Pipeline
from facecli.recognition.label_support import OVERLAP_WEIGHT, measure_label_support
from facecli.recognition.quality_threshold import passes_quality_threshold
from facecli.runtime.batch_runner import BatchRunner

MAX_BUFFERED_ITEMS = 2000  # a larger input is decided on a sample, so that its results can be streamed
SAMPLE_DIRECTORY_COUNT = 8
SAMPLE_PHOTOS_PER_DIRECTORY = 8
OVERRIDE_HINT = "embed `people=True` overrides this"
IDENTITY_DIRECTORIES = "subdirectories taken as people"  # a key of `BatchRunner.counts`

type Evidence = Iterable[tuple[MediaItem, MediaItem]]  # an item, and its result

log = logging.getLogger(__name__)


def decide_labels(
    items: Sequence[MediaItem], results: Sequence[MediaItem], pipeline: Pipeline, runner: BatchRunner
) -> list[MediaItem]:
    """Return `results`, which correspond to `items`, without the tentative labels that their faces contradict."""
    rejected = _decide_directories(items, zip(items, results, strict=True), pipeline, runner)
    return [
        remove_directory_label(result, item.label_directory, item) if item.label_directory in rejected else result
        for item, result in zip(items, results, strict=True)
    ]


def decide_labels_by_sample(items: list[MediaItem], pipeline: Pipeline, runner: BatchRunner) -> list[MediaItem]:
    """Return `items` with their tentative labels decided, if they are too many for `decide_labels` or are sharded.

    The sample is from the largest directories, and is the same for every shard.
    """
    if (len(items) <= MAX_BUFFERED_ITEMS and not runner.shard) or not any(item.label_directory for item in items):
        return items
    photos_by_directory = defaultdict(list)
    for item in items:
        if item.label_directory and not is_video(item.path):
            photos_by_directory[item.label_directory].append(item)
    sample = [
        photo
        for photos in sorted(photos_by_directory.values(), key=len, reverse=True)[:SAMPLE_DIRECTORY_COUNT]
        for photo in photos[:: max(1, len(photos) // SAMPLE_PHOTOS_PER_DIRECTORY)][:SAMPLE_PHOTOS_PER_DIRECTORY]
    ]
    results = runner.for_repeat_pass().run(pipeline.get_stages(), sample)
    rejected = _decide_directories(items, zip(sample, results, strict=True), pipeline, runner)
    return [
        remove_directory_label(item, item.label_directory)
        if item.label_directory in rejected
        else replace(item, label_directory="")
        for item in items
    ]


def remove_directory_label(item: MediaItem, directory: str, source: MediaItem | None = None) -> MediaItem:
    """Return `item` without the label that is the name of `directory`, unless a label row of `source` has that name."""
    name = os.path.basename(directory)
    faces = item.faces
    if faces and not (source and any(is_same_identity(label.name, name) for label in source.labels)):
        faces = faces.replace_columns(label=["" if is_same_identity(label, name) else label for label in faces.label])
    return replace(item, label="", faces=faces, label_directory="")


def _decide_directories(
    items: Sequence[MediaItem], evidence: Evidence, pipeline: Pipeline, runner: BatchRunner
) -> set[str]:
    """Return the label directories of `items` that are not identities, and count the others in `runner`."""
    directories = {item.label_directory for item in items} - {""}
    rejected = _find_rejected_directories(directories, evidence, pipeline.embedding_stage.load().spec)
    runner.counts[IDENTITY_DIRECTORIES] += sum(
        is_identity_name(os.path.basename(path)) for path in directories - rejected
    )
    return rejected


def _find_rejected_directories(directories: Set[str], evidence: Evidence, spec: EmbedderSpec) -> set[str]:
    """Return those of `directories` that are not identities, and log the reason.

    Siblings are decided together, so a hard or mislabeled identity of an evaluation set keeps its label.
    """
    faces_by_parent: dict[str, dict[str, tuple[str, Faces]]] = defaultdict(dict)  # then by digest, so copies count once
    for item, result in evidence:
        parent, name = os.path.split(item.label_directory)
        faces = result.detections
        if is_identity_name(name) and faces and passes_quality_threshold(faces[:1]).all():
            faces_by_parent[parent].setdefault(parse_digest(result.cache_key), (name, faces[:1]))
    if math.isnan(spec.calibration.threshold):
        return set()
    rejected = set()
    for parent, named_faces in faces_by_parent.items():
        names, main_faces = zip(*named_faces.values(), strict=True)
        keys, group_ids = np.unique(list(map(get_identity_key, names)), return_inverse=True)
        support = measure_label_support(spec, Faces.concat(main_faces).embedding, group_ids)
        siblings = sorted(directory for directory in directories if os.path.dirname(directory) == parent)
        if not support.is_sufficient:
            is_overlap = OVERLAP_WEIGHT * support.overlap > 1 - support.consistency
            log.warning(
                "%s: subdirectories such as %s are not taken as people, because %s; %s",
                parent or os.curdir,
                names[0],
                "the same people are in several of them" if is_overlap else "they do not show one person each",
                OVERRIDE_HINT,
            )
            rejected.update(siblings)
        elif mixed_keys := set(keys[support.mixed_groups]):
            mixed = [directory for directory in siblings if get_identity_key(os.path.basename(directory)) in mixed_keys]
            log.warning(
                "%s: its subdirectories are taken as people, except %d with many people each, such as %s; %s",
                parent or os.curdir,
                len(mixed),
                os.path.basename(mixed[0]),
                OVERRIDE_HINT,
            )
            rejected.update(mixed)
    return rejected
