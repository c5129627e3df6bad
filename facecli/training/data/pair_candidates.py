"""Selection of the photos that pairs are drawn from. A pair compares main faces, so only their identities count."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from facecli.core.cache_keys import compute_digest, parse_digest
from facecli.core.embeddings import Embeddings
from facecli.core.identity import get_identity_key, is_identity_name
from facecli.core.labels import collect_labels, resolve_labels
from facecli.core.records import Faces, MediaItem
from facecli.detection.stage import DetectionStage
from facecli.io.images import LazyImage, compute_media_digest
from facecli.io.media_lists import collect_media
from facecli.io.paths import get_path_key
from facecli.io.videos import is_video
from facecli.pipeline.embedding_loader import are_embedding_files, load_embeddings
from facecli.runtime.batch_runner import BatchRunner

log = logging.getLogger(__name__)

_FACE_WITHOUT_BOX = Faces.of([float("nan")] * 4)  # the main face of a file on which no detector was run


@dataclass(frozen=True)
class Candidate:
    """The labels of one file's main face."""

    path: str
    digest: str  # "" if the file's content is unknown
    name: str
    excluded_names: Sequence[str]  # rejected for the main face, or given to another face of the photo
    is_ignored: bool = False


def group_images_by_identity(sources: Sequence[Path], images: Path | None, runner: BatchRunner) -> dict[str, list[str]]:
    """Return the paths of each identity's readable photos, one per distinct content, under its first spelling."""
    if are_embedding_files(sources):
        candidates = _iterate_stored_candidates(load_embeddings(sources, images).drop_augmented())
    else:
        candidates = _iterate_file_candidates(collect_media(sources, images, people=True), runner)
    copies_by_content = defaultdict(list)
    for candidate in candidates:
        copies_by_content[candidate.digest or get_path_key(candidate.path)].append(candidate)

    first_spellings: dict[str, str] = {}
    paths_by_name = defaultdict(list)
    duplicate_count = 0
    for copies in copies_by_content.values():
        if selected := _select_copy(copies):
            name = first_spellings.setdefault(get_identity_key(selected.name), selected.name)
            paths_by_name[name].append(selected.path)
            duplicate_count += len(copies) - 1
    if duplicate_count:
        log.warning("%d files are skipped, because they are duplicates of other photos", duplicate_count)
    return paths_by_name


def _select_copy(copies: Sequence[Candidate]) -> Candidate | None:
    """Return the first labeled one of identical files, or None unless all their labels agree on the main face."""
    labeled = [copy for copy in copies if is_identity_name(copy.name)]
    if not labeled or any(copy.is_ignored for copy in copies):
        return None
    keys = {get_identity_key(copy.name) for copy in labeled}
    excluded_keys = {get_identity_key(name) for copy in copies for name in copy.excluded_names}
    if len(keys) > 1 or keys & excluded_keys:
        paths = ", ".join(copy.path for copy in copies)
        log.warning("%s: skipped, because the labels disagree on the identity of the main face", paths)
        return None
    return labeled[0]


def _iterate_stored_candidates(embeddings: Embeddings) -> Iterator[Candidate]:
    is_main = embeddings.faces.number == 0
    secondary_names = defaultdict(list)
    for path, name in zip(embeddings.path[~is_main], embeddings.faces.label[~is_main], strict=True):
        secondary_names[path].append(name)
    main_faces = embeddings[is_main]
    for path, cache_key, name in zip(main_faces.path, main_faces.cache_key, main_faces.faces.label, strict=True):
        yield Candidate(path, parse_digest(cache_key), name, secondary_names[path])


def _iterate_file_candidates(items: Sequence[MediaItem], runner: BatchRunner) -> Iterator[Candidate]:
    """Videos are not decoded, so only their labels without a box count."""
    items = [item for item in items if collect_labels(item)]
    if items and not any(os.path.exists(item.path) for item in items):
        log.warning("%s: not found, nor is any other photo, so none is checked; see `images=`", items[0].path)
        yield from (_build_candidate(item, "", _FACE_WITHOUT_BOX) for item in items)
        return
    still_images = [item for item in items if not is_video(item.path)]
    for item, (digest, faces) in runner.map(partial(_inspect_image, runner.device), still_images):
        yield _build_candidate(item, digest, faces)
    for video in items:
        if is_video(video.path) and (digest := compute_media_digest(video.path)):
            yield _build_candidate(video, digest, _FACE_WITHOUT_BOX)


def _inspect_image(device: str, image: LazyImage, item: MediaItem) -> tuple[str, Faces]:
    """Decode `image` and return its digest. Detect its faces only if a label may refer to a secondary face."""
    image.decode_at_scale(scale=0)
    needs_detection = any(label.box or label.face for label in collect_labels(item))
    faces = DetectionStage(expect_face=True).detect_faces(image, device) if needs_detection else _FACE_WITHOUT_BOX
    return compute_digest(image.content), faces


def _build_candidate(item: MediaItem, digest: str, faces: Faces) -> Candidate:
    """Return the candidate for `item`, whose main face is row 0 of `faces`."""
    label_states, _ = resolve_labels(collect_labels(item), faces, item.path)
    main = label_states.pop(0, None)
    secondary_names = [state.name for state in label_states.values()]
    if main is None:
        return Candidate(item.path, digest, "", secondary_names)
    return Candidate(item.path, digest, main.name, [*main.rejected_names, *secondary_names], main.is_ignored)
