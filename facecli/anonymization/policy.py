"""The policy that decides which faces stay visible. Every doubt is resolved in favor of a mask."""

import logging
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Self, cast

import numpy as np

from facecli.anonymization.gallery import (
    get_digests,
    iterate_declared_identities,
    load_hidden_gallery,
    load_kept_gallery,
    split_mixed_identities,
)
from facecli.anonymization.mask_plan import Decision, MaskPlan
from facecli.anonymization.mask_rows import MaskRow, read_mask_rows
from facecli.anonymization.operating_points import find_aliases, match_kept_identities, rule_out_identities
from facecli.core import iou_and_nms
from facecli.core.cache_keys import parse_digest
from facecli.core.captures import get_capture_stem
from facecli.core.embeddings import Embeddings
from facecli.core.errors import FacecliError
from facecli.core.identity import IdentitySpellings, is_identity_name, is_same_identity
from facecli.core.labels import SAME_FACE_MIN_IOU, LabelRow, make_face_label
from facecli.core.records import IGNORE, NO, YES, Array, Faces, MediaItem
from facecli.core.tracks import Tracks
from facecli.io.images import compute_media_digest
from facecli.io.labels_file import canonicalize_rows
from facecli.io.paths import MediaIndex, get_path_key
from facecli.io.spellings import canonicalize_embeddings
from facecli.pipeline.embedding_loader import EmbeddingLoader
from facecli.pipeline.identification import IdentificationConfig, enroll_identities, require_enrolled
from facecli.recognition.quality_threshold import passes_quality_threshold

NOT_A_FACE = "not a face"  # the label of an `ignore` row that unmasks any detection
CERTAIN_FACE_ODDS_RATIO = 10  # relative to the detector's default threshold
MIN_JUDGED_FACE_SIZE = 64  # in pixels; a smaller box has a low quality whether or not it is a face

log = logging.getLogger(__name__)

type RowMatch = tuple[MaskRow, int | None]  # a row, and the index of its face within its file


@dataclass(frozen=True)
class MaskingPolicy:
    """Masks only `identities` if `is_blocklist`, and otherwise everybody else."""

    config: IdentificationConfig
    gallery: Embeddings | None
    identities: frozenset[str]
    is_blocklist: bool
    rows: Sequence[MaskRow]  # after `bind_rows`, those of the inputs, with the inputs' paths
    external_rows: Sequence[MaskRow] = ()  # those of other files, which only enroll faces

    @classmethod
    def load(
        cls,
        config: IdentificationConfig,
        names: Sequence[str],
        input_rows: Sequence[MaskRow],
        loader: EmbeddingLoader,
        *,
        is_blocklist: bool,
    ) -> Self:
        """Load the gallery and labels of `config`, and select `names`, or every gallery identity if there are none.

        `input_rows` are the boxes of the input tables. Those with the name of a kept identity are dropped.
        """
        rows = read_mask_rows(config.labels, loader.images) if config.labels else []
        spellings = IdentitySpellings()
        gallery = None
        gallery_identities = set[str]()
        if config.gallery:
            if is_blocklist:
                gallery = load_hidden_gallery(config.gallery, loader)
            else:
                gallery = load_kept_gallery(config.gallery, loader, keeps_all=not names)
            gallery = canonicalize_embeddings(gallery, spellings, config.gallery[0])
            labels = (*gallery.faces.label, *(item.label for item in gallery.faceless_items))
            gallery_identities = set(filter(is_identity_name, labels))
            if is_blocklist:  # a person who is not enrolled then fails the run
                declared_names = iterate_declared_identities(config.gallery, gallery, loader.images)
                gallery_identities |= set(filter(is_identity_name, map(spellings.canonicalize, declared_names)))
            if not gallery_identities:
                raise FacecliError(f"{config.gallery[0]}: it has no face to enroll")
        rows = cast("list[MaskRow]", canonicalize_rows(rows, spellings, config.labels))
        confirmed_names = {row.label.name for row in rows if row.label.verdict == YES}
        known_identities = gallery_identities | set(filter(is_identity_name, confirmed_names))
        identities = frozenset(require_enrolled(names, known_identities) or gallery_identities)
        if is_blocklist and gallery is not None:
            gallery, identities = split_mixed_identities(gallery, identities)
        elif identities:  # the rejection of an unknown name may be a misspelling of a kept one
            rows = [
                replace(row, is_forced=True)
                if row.label.verdict == NO and row.label.name not in known_identities
                else row
                for row in rows
            ]
        rows += [
            row
            for row in input_rows
            if is_blocklist or row.label.verdict == NO or spellings.canonicalize(row.label.name) not in identities
        ]
        return cls(config, gallery, identities, is_blocklist, rows)

    @property
    def needs_embeddings(self) -> bool:
        return bool(self.identities) or any(row.label.verdict == IGNORE for row in self.rows)

    def bind_rows(self, input_paths: Sequence[str], output_directory: Path) -> Self:
        """Match the rows to `input_paths`. Raise FacecliError for a row that asks for a mask in no original file.

        A row also applies to the duplicates of its file. If that file has since changed, the row can only mask.
        """
        get_digest = cache(compute_media_digest)
        media_index = MediaIndex(list(filter(os.path.isfile, input_paths)), get_digest)
        rows = []
        external_rows = []
        lost_rows = []
        for row in self.rows:
            if paths := media_index.find_paths(row.path, row.digest):
                paths = media_index.find_paths("", get_digest(paths[0])) or paths
            if not paths:
                external_rows.append(row)
                if not os.path.isfile(row.path) or Path(get_path_key(row.path)).is_relative_to(output_directory):
                    lost_rows.append(row)
            elif not row.digest or get_digest(paths[0]) == row.digest:
                rows += [replace(row, path=path) for path in paths]
            elif self._asks_for_mask(row, is_detected=True):
                rows += [replace(row, path=path, is_forced=True) for path in paths]
        if unmet_rows := list(filter(self._asks_for_mask, lost_rows)):
            raise FacecliError(
                f"{unmet_rows[0].location}: {unmet_rows[0].path} matches no original, so its face cannot be masked; "
                f"correct or delete such rows ({len(unmet_rows)} in all), or set `images=`"
            )
        if lost_rows and not self.identities:  # enrollment reports them otherwise
            log.warning("%s: %s matches no original", lost_rows[0].location, lost_rows[0].path)
        return replace(self, rows=rows, external_rows=external_rows)

    def list_requested_paths(self) -> set[str]:
        """Return the paths of the files in which a row asks for a mask."""
        return {row.path for row in self.rows if self._asks_for_mask(row)}

    def plan_masks(
        self, embeddings: Embeddings, tracks_by_path: Mapping[str, Tracks], loader: EmbeddingLoader
    ) -> list[MaskPlan]:
        """Return a plan for each file of `embeddings`, in which each file's faces are contiguous."""
        items = list(embeddings.iterate_media_items())
        rows_by_path = defaultdict(list)
        for row in self.rows:
            rows_by_path[row.path].append(row)
        matches = [
            [
                (row, row.find_face_index(item.detections, tracks_by_path.get(item.path)))
                for row in rows_by_path[item.path]
            ]
            for item in items
        ]
        columns = self._identify_faces(embeddings, self._collect_enrollment_rows(items, matches), loader)
        boundaries = np.cumsum([len(item.detections) for item in items])[:-1]
        threshold = get_default_threshold(loader)
        plans = []
        for item, item_matches, decisions, names, scores in zip(
            items, matches, *(np.split(column, boundaries) for column in columns), strict=False
        ):
            faces = item.detections
            plan = MaskPlan(
                item.path,
                faces=Faces.of(faces.box, prob=faces.prob, points=faces.points, seconds=faces.seconds),
                cache_key=item.cache_key,
                is_blocklist=self.is_blocklist,
                decisions=decisions,
                nearest_identities=names,
                scores=scores,
            )
            plans.append(self._apply_rows(plan, item_matches, _find_certain_faces(faces, threshold)))
        return plans

    def find_uncorrected_files(self, plans: Sequence[MaskPlan]) -> dict[str, MaskRow]:
        """Map the path of each of `plans` that has no rows to a correction row of another file of its capture.

        Such a file, as the RAW file of a JPEG, probably shows the same face, but its pixels may be cropped or scaled.
        """
        row_by_stem = {get_capture_stem(plan.path): row for plan in plans for row in plan.correction_rows}
        labeled_paths = {row.path for row in self.rows}
        unlabeled_paths = (plan.path for plan in plans if plan.path not in labeled_paths)
        return {path: row for path in unlabeled_paths if (row := row_by_stem.get(get_capture_stem(path)))}

    def _asks_for_mask(self, row: MaskRow, *, is_detected: bool = False) -> bool:
        """Return whether `row` asks for a mask. A box that was not detected does, unless its person is kept."""
        if row.is_forced:
            return True
        if row.label.verdict == NO:
            return not self.is_blocklist
        is_drawn_box = self.is_blocklist and not is_detected and row.label.box is not None
        return row.label.verdict == YES and (self._masks_name(row.label.name) or is_drawn_box)

    def _collect_enrollment_rows(self, items: Sequence[MediaItem], matches: Sequence[list[RowMatch]]) -> list[LabelRow]:
        """Return the rows for `enroll_identities`. None matches a file by its path if that file has another digest."""
        gallery_digests = get_digests(self.gallery) if self.gallery and (self.rows or self.external_rows) else {}
        rows = []
        for row in self.external_rows if self.identities else ():
            if not row.is_forced:
                is_replaced = bool(row.digest) and compute_media_digest(row.path) not in (row.digest, "")
                if is_replaced:
                    log.warning(
                        "%s: %s has changed since it was labeled, so it is not enrolled", row.location, row.path
                    )
                rows.append(LabelRow("" if is_replaced else row.path, row.digest, row.label))
        for item, item_matches in zip(items, matches, strict=True):
            for row, index in item_matches:
                if index is not None and not row.is_forced:
                    label = make_face_label(item.detections, index, row.label.name, row.label.verdict)
                    rows.append(LabelRow(item.path, parse_digest(item.cache_key), label))
        return [
            replace(row, path="")
            if row.digest and gallery_digests.get(get_path_key(row.path), row.digest) != row.digest
            else row
            for row in rows
        ]

    def _identify_faces(
        self, embeddings: Embeddings, label_rows: Sequence[LabelRow], loader: EmbeddingLoader
    ) -> tuple[Array, Array, Array]:
        """Return the `Decision`, the nearest identity and its score for each face of `embeddings`, each (N,)."""
        classifier = None
        if self.identities:
            classifier, user_labels = enroll_identities(embeddings, self.gallery, label_rows, self.config, loader)
            if missing := sorted(self.identities - set(classifier.names if classifier else ())):
                message = f"{', '.join(missing)}: no usable face is enrolled"
                if self.is_blocklist:
                    raise FacecliError(f"{message}, so they cannot be hidden; give another photo")
                log.warning("%s, so they are masked", message)
        face_count = len(embeddings)
        if not classifier or not face_count:
            return np.full(face_count, Decision.MASKED), np.full(face_count, "", object), np.full(face_count, np.nan)
        if not self.is_blocklist:
            result, is_kept = match_kept_identities(
                classifier, self.identities, embeddings.faces, embeddings.path, user_labels
            )
            return np.where(is_kept, Decision.VISIBLE, Decision.MASKED), result.top[:, 0], result.scores
        result, is_ruled_out = rule_out_identities(classifier, self.identities, embeddings.faces, user_labels)
        is_confirmed = user_labels.names != ""
        names = np.where(is_confirmed, user_labels.names, result.top[:, 0])
        aliases = find_aliases(result, user_labels)
        for name in sorted(aliases.keys() - self.identities):
            message = "%s: masked, because they match %s; if they differ, add a `no` row of that name for one such face"
            log.warning(message, name, aliases[name])
        decisions = np.select(
            [is_confirmed & ~np.isin(names, [*self.identities, *aliases]), is_confirmed | result.named, is_ruled_out],
            [Decision.VISIBLE, Decision.SELECTED, Decision.VISIBLE],
            Decision.NOT_RULED_OUT,
        )
        return decisions, names, np.where(is_confirmed, 1, result.scores)

    def _apply_rows(self, plan: MaskPlan, matches: Sequence[RowMatch], is_certain_face: Array) -> MaskPlan:
        """Return `plan` with the masks that the rows in `matches` add or remove. A face's last row decides."""
        decisions = plan.decisions.copy()
        faces = plan.detections
        for row, index in matches:
            if row.label.verdict == NO and not self.is_blocklist and (index is None or row.label.box is None):
                is_rejected = row.is_forced | (plan.nearest_identities == row.label.name)  # any face in the file
                decisions[is_rejected & (decisions == Decision.VISIBLE)] = Decision.MASKED
            if index is None:
                continue
            if row.is_forced or (row.label.verdict == YES and self._masks_name(row.label.name)):
                decisions[index] = Decision.SELECTED
            elif row.label.verdict == YES:
                decisions[index] = plan.decisions[index]
            elif row.label.verdict == IGNORE:
                is_ignored = _select_ignored_faces(row, index, faces)
                # The labeling page also writes `ignore` for strangers, who must stay masked.
                if not is_same_identity(row.label.name, NOT_A_FACE):
                    if is_certain_face[index] and decisions[index] != Decision.VISIBLE:
                        log.warning(
                            "%s: it is a face, so it stays masked unless its label is %r", row.location, NOT_A_FACE
                        )
                    is_ignored &= ~is_certain_face
                decisions[is_ignored] = Decision.IGNORED
        is_masked = ~np.isin(decisions, [Decision.VISIBLE, Decision.IGNORED])
        requests = [
            (row, index) for row, index in matches if self._asks_for_mask(row) and (index is None or is_masked[index])
        ]
        return replace(
            plan,
            decisions=decisions,
            box_rows=tuple(_limit_interval(row, index, faces) for row, index in requests if row.label.box),
            undetected_rows=tuple(
                row for row, index in requests if index is None and (row.label.box or row.label.verdict == YES)
            ),
            correction_rows=tuple(
                row
                for row, index in requests
                if index is None or plan.decisions[index] == Decision.VISIBLE or row.label.name in self.identities
            ),
        )

    def _masks_name(self, name: str) -> bool:
        """Return whether a face that is confirmed as `name` is masked. Nobody is ruled out by the name `unknown`."""
        return not is_identity_name(name) or (name in self.identities) == self.is_blocklist


def get_default_threshold(loader: EmbeddingLoader) -> float:
    """Return the default threshold of the detector of `loader`, from which a detection is high-confidence."""
    return replace(loader.pipeline.detection_stage, threshold=None).get_effective_threshold(loader.runner.device)


def _limit_interval(row: MaskRow, index: int | None, faces: Faces) -> MaskRow:
    """Limit `row` to its `time` if the track at `index` spans its interval, since the track's masks follow the face."""
    if index is None or row.label.time is None or faces[index].is_absent_at(np.array(row.interval)).any():
        return row
    return replace(row, interval=(row.label.time, row.label.time))


def _select_ignored_faces(row: MaskRow, index: int, faces: Faces) -> Array:
    """Return the (N,) mask of `faces` that an `ignore` row refers to: `index`, and in an image its duplicates."""
    is_ignored = np.arange(len(faces)) == index
    if row.label.box and np.isnan(faces.time[index]):
        is_ignored |= iou_and_nms.compute_iou(np.array([row.label.box]), faces.box)[0] >= SAME_FACE_MIN_IOU
    return is_ignored


def _find_certain_faces(faces: Faces, threshold: float) -> Array:
    """Return the (N,) mask of `faces` far above the detector's `threshold`, or above it and small or identifiable."""
    has_high_odds = faces.prob * (1 - threshold) >= CERTAIN_FACE_ODDS_RATIO * threshold * (1 - faces.prob)
    is_plausible = (faces.size < MIN_JUDGED_FACE_SIZE) | passes_quality_threshold(faces)
    return np.asarray(has_high_odds | ((faces.prob >= threshold) & is_plausible))
