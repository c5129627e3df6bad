"""Add the named face regions in photos' XMP to a labels file."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import groupby

from facecli.core.errors import FacecliError, UnreadableMediaError
from facecli.core.identity import IdentitySpellings, is_identity_name, is_same_identity
from facecli.core.labels import LabelRow, LabelState
from facecli.core.records import Label, MediaItem
from facecli.io.labels_document import LabelsDocument
from facecli.io.labels_file import canonicalize_rows
from facecli.io.paths import get_path_key
from facecli.io.videos import is_video
from facecli.labeling.box_matching import find_overlaps
from facecli.labeling.xmp_sources import ImageStemIndex, TaggedFace, TaggedPhoto
from facecli.runtime.executor import WorkerPool, count_usable_cpus
from facecli.runtime.progress import show_progress

DETECTION_CHUNK_SIZE = 16  # photos per task of a worker process

log = logging.getLogger(__name__)


def import_regions(items: Sequence[MediaItem], document: LabelsDocument) -> Counter[str]:
    """Append a row for each named region of `items`, unless `document` already has a label for that face.

    Return the counts of `added` and `existing` labels, and of photos with `errors`.
    """
    counts = Counter[str]()
    stem_index = ImageStemIndex()
    rows_by_path = {}
    for item in show_progress(items, len(items), "photos"):
        try:
            rows_by_path[item.path] = _read_rows(item.path, stem_index)
        except UnreadableMediaError as error:
            log.warning("%s: %s", item.path, error)
            counts["errors"] += 1
    if not rows_by_path:
        raise FacecliError(f"{items[0].path}: no photo was readable")
    with document.lock_and_refresh():
        existing_rows = list(filter(None, map(document.parse_row, document.rows)))
        labels_by_key = _index_labels(existing_rows)
        new_rows = []
        for path, rows in rows_by_path.items():
            if rows:
                new_rows += _select_new_rows(rows, labels_by_key[get_path_key(path)] or labels_by_key[rows[0].digest])
        spellings = IdentitySpellings(row.label.name for row in existing_rows)
        new_rows = canonicalize_rows(new_rows, spellings, document.path)
        if new_rows or not document.path.exists():
            document.save([*document.rows, *map(document.format_row, new_rows)])
    _report_regions_without_faces(new_rows)
    counts["added"] = len(new_rows)
    counts["existing"] = sum(map(len, rows_by_path.values())) - len(new_rows)
    return counts


def _read_rows(path: str, stem_index: ImageStemIndex) -> list[LabelRow]:
    """Return a row for each named face of the photo at `path`, from the source with the highest precedence."""
    if is_video(path):
        raise UnreadableMediaError("the face regions of a video are not read, because they have no time")
    photo = TaggedPhoto(path)
    faces: list[TaggedFace] = []
    for source in photo.read_sources(stem_index):
        if invalid_count := photo.count_invalid_regions(source.document):
            log.warning("%s: %d named regions are skipped: they have no box in the image", source.path, invalid_count)
        candidates = photo.locate_shared_faces(source) if source.is_shared else photo.locate_faces(source.document)
        overlaps = find_overlaps([face.box for face in candidates], [face.box for face in faces if face.name])
        faces += [face for face, ious in zip(candidates, overlaps, strict=True) if not ious]
    return [LabelRow(path, photo.digest, Label(face.name, face.box)) for face in faces if face.name]


def _index_labels(rows: list[LabelRow]) -> dict[str, list[Label]]:
    """Return the labels of `rows` in order, both by photo key and by digest."""
    labels_by_key = defaultdict(list)
    for row in rows:
        for key in filter(None, (get_path_key(row.path), row.digest)):
            labels_by_key[key].append(row.label)
    return labels_by_key


def _select_new_rows(rows: list[LabelRow], labels: list[Label]) -> list[LabelRow]:
    """Return those of one photo's `rows` whose face its existing `labels` do not name, ignore or reject."""
    path = rows[0].path
    if not all(label.box for label in labels):
        try:
            labels = list(filter(None, map(TaggedPhoto(path).resolve_box, labels)))
        except UnreadableMediaError as error:
            log.warning("%s: %s", path, error)
            return []
    states = [LabelState() for _ in rows]
    overlaps = find_overlaps([label.box or () for label in labels], [row.label.box or () for row in rows])
    for label, ious in zip(labels, overlaps, strict=True):
        for index in ious:
            states[index].apply_label(label)
    new_rows = []
    for row, state in zip(rows, states, strict=True):
        if is_identity_name(state.name):
            if not is_same_identity(state.name, row.label.name):
                log.warning(
                    "%s: its XMP says %s where your labels say %s; yours stands", path, row.label.name, state.name
                )
        elif not state.is_ignored and not state.is_rejected(row.label.name):
            new_rows.append(row)
    return new_rows


def _report_regions_without_faces(rows: list[LabelRow]) -> None:
    rows_by_photo = [list(group) for _, group in groupby(rows, lambda row: row.path)]
    with ExitStack() as stack:
        messages = _check_photos(rows_by_photo)
        if len(rows_by_photo) > DETECTION_CHUNK_SIZE and count_usable_cpus() > 1:
            workers = stack.enter_context(
                WorkerPool(min(count_usable_cpus(), len(rows_by_photo) // DETECTION_CHUNK_SIZE + 1))
            )
            messages = workers.map(_check_photos, rows_by_photo, lambda _: "it crashed a worker", DETECTION_CHUNK_SIZE)
        for photo_rows, message in zip(
            rows_by_photo, show_progress(messages, len(rows_by_photo), "photos"), strict=True
        ):
            if message:
                log.warning("%s: %s", photo_rows[0].path, message)


def _check_photos(rows_by_photo: Iterable[list[LabelRow]]) -> Iterator[str]:
    """Yield a warning for each photo, or "" if the detector finds a face in the box of each of its rows."""
    for rows in rows_by_photo:
        try:
            has_face = TaggedPhoto(rows[0].path).check_faces([row.label.box or () for row in rows])
        except UnreadableMediaError as error:
            yield str(error)
            continue
        names = ", ".join(row.label.name for row, is_detected in zip(rows, has_face, strict=True) if not is_detected)
        yield f"no face was found in the region of {names}; check the imported box" if names else ""
