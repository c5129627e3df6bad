"""Match labels to the faces of one media file. A label is matched by IoU, and a later label overrides an earlier."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from facecli.core import iou_and_nms
from facecli.core.identity import is_identity_name, is_same_identity
from facecli.core.records import IGNORE, NO, YES, Faces, Label, MediaItem

SAME_FACE_MIN_IOU = 0.3  # for two boxes of one face, which may come from different detectors

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LabelRow:
    """One parsed row of a labels file."""

    path: str
    digest: str  # of the media file's content, or "" if unknown
    label: Label


@dataclass
class LabelState:
    """The combined effect of all labels of one face."""

    name: str = ""  # the confirmed identity, or ""
    rejected_names: set[str] = field(default_factory=set)  # identities that a `no` label excludes
    is_ignored: bool = False

    def apply_label(self, label: Label, path: str = "") -> None:
        """Apply `label`, which overrides earlier ones. If `path` is not empty, report a conflict under it."""
        if label.verdict == YES:
            if path:
                report_conflict(path, self.name, label.name)
            self.name = label.name
            self.is_ignored = False
            self.rejected_names = {name for name in self.rejected_names if not is_same_identity(name, label.name)}
        elif label.verdict == NO:
            if is_same_identity(self.name, label.name):
                self.name = ""
            self.rejected_names.add(label.name)
        elif label.verdict == IGNORE:
            self.name = ""
            self.is_ignored = True

    def is_rejected(self, name: str) -> bool:
        """Return whether a `no` label applies to any spelling of `name`."""
        return any(is_same_identity(name, rejected_name) for rejected_name in self.rejected_names)


def find_face(label: Label, faces: Faces) -> int | None:
    """Return the index in `faces` of the face that `label` refers to, or None."""
    return find_faces([label], faces, [range(len(faces))])[0]


def find_faces(labels: Sequence[Label], faces: Faces, candidates: Sequence[Sequence[int]]) -> list[int | None]:
    """Return for each of `labels` the index in `faces` of its face, which is among its `candidates`, or None.

    A label without a box is matched by its face number, or in a video by its time.
    """
    # Each array below has one row per pair of a label and one of its candidates.
    label_indices = np.arange(len(labels)).repeat(list(map(len, candidates)))
    face_indices = np.fromiter(chain.from_iterable(candidates), int)
    boxes = np.reshape([label.box or [np.nan] * 4 for label in labels], (-1, 1, 4))[label_indices]
    times = np.array([label.time for label in labels], float)[label_indices]
    numbers = np.array([label.face for label in labels])[label_indices]
    is_present = ~faces.replace_columns(seconds=faces.seconds[face_indices]).is_absent_at(times)
    ious = np.nan_to_num(iou_and_nms.compute_iou(boxes, faces.box[face_indices, None])[:, 0, 0]) * is_present
    is_match = np.where(np.isfinite(times) & (numbers == 0), is_present, faces.number[face_indices] == numbers)
    scores = np.where(np.isnan(boxes[:, 0, 0]), is_match, ious)
    order = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores >= SAME_FACE_MIN_IOU)][::-1]
    best_faces = dict(zip(label_indices[order].tolist(), face_indices[order].tolist(), strict=True))
    return list(map(best_faces.get, range(len(labels))))


def fold_labels(
    assignments: Iterable[tuple[int, Label]], get_path: Callable[[int], str] = lambda _index: ""
) -> dict[int, LabelState]:
    """Apply `assignments`, pairs of a face index and a label, in order, and return the state by face index.

    Conflicting names are reported under `get_path(index)`, unless that is empty.
    """
    states: dict[int, LabelState] = defaultdict(LabelState)
    for index, label in assignments:
        states[index].apply_label(label, get_path(index))
    return dict(states)


def resolve_labels(labels: Iterable[Label], faces: Faces, path: str) -> tuple[dict[int, LabelState], list[Label]]:
    """Return the state by index in `faces`, and the `labels` that match no face. Report conflicts under `path`."""
    matches = [(find_face(label, faces), label) for label in labels]
    states = fold_labels(((index, label) for index, label in matches if index is not None), lambda _index: path)
    return states, [label for index, label in matches if index is None]


def report_conflict(path: str, earlier: str, later: str) -> None:
    """Log a warning if the names `earlier` and `later`, of one face in `path`, denote different identities."""
    if is_identity_name(earlier) and not is_same_identity(earlier, later):
        log.warning("%s: a face is labeled both %s and %s; the later label, %s, wins", path, earlier, later, later)


def make_face_label(faces: Faces, index: int, name: str, verdict: str = YES) -> Label:
    """Return a label that `find_face` matches to the face at `index`."""
    box = tuple(faces.box[index].tolist()) if np.isfinite(faces.box[index]).all() else None
    time = float(faces.time[index])
    return Label(name, box, int(faces.number[index]), verdict, None if np.isnan(time) else time)


def collect_labels(item: MediaItem) -> tuple[Label, ...]:
    """Return all labels of `item` in order of increasing priority: its own, its detections', then `item.labels`."""
    item_labels = [Label(item.label)] if item.label else []
    faces = item.detections
    face_labels = [make_face_label(faces, index, name) for index, name in enumerate(faces.label) if name]
    return (*item_labels, *face_labels, *item.labels)


def apply_labels(faces: Faces, item: MediaItem) -> Faces:
    """Return `faces`, which were detected in `item`, with the `label` column set from the labels of `item`."""
    states, unmatched_labels = resolve_labels(collect_labels(item), faces, item.path)
    for label in unmatched_labels:
        if label.verdict == YES and (label.box or label.face):
            location = "at that box" if label.box else label.face
            log.warning("%s: it has no face %s to label %s", item.path, location, label.name)
    # Keyed by number, which augmented copies share with their original.
    name_by_number = {int(faces.number[index]): state.name for index, state in states.items()}
    return faces.replace_columns(label=[name_by_number.get(number, "") for number in faces.number.tolist()])
