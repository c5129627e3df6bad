"""The audit of a data set: its findings, and the faces that remain when they are acted on."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from facecli.core.embeddings import Embeddings
from facecli.core.errors import FacecliError
from facecli.core.findings import FaceLocation, Finding, FindingKind
from facecli.core.records import Array
from facecli.evaluation.image_comparison import is_same_image, load_patches
from facecli.pipeline.embedding_loader import EmbeddingLoader, are_embedding_files
from facecli.recognition.audit import LabelAudit, audit_labels, find_shared_identities
from facecli.recognition.duplicates import compute_pair_distances, find_duplicate_roots, find_neighbor_pairs
from facecli.recognition.quality_threshold import passes_quality_threshold
from facecli.recognition.similarity import (
    compute_pair_scores,
    group_indices,
    score_to_squared_distance,
    to_metric_space,
)
from facecli.runtime.batch_runner import BatchRunner

# Pixels are compared within this fraction of the squared distance at the base score. Chosen on CelebA and ORL.
CANDIDATE_RADIUS = 1 / 3
SIZE_TOLERANCE = 0.9  # a face of at least this fraction of the size of its largest copy counts as equally large

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DatasetAudit:
    face_count: int  # of the audited faces
    findings: list[Finding]
    cleaned: Embeddings  # the faces to keep, with one label per person

    def compute_metrics(self) -> dict[str, int]:
        counts = Counter(finding.kind for finding in self.findings)
        return {
            **{kind.value: counts[kind] for kind in FindingKind},
            "findings": len(self.findings),
            "faces": self.face_count,
            "kept": len(self.cleaned),
        }


def load_audited_sets(
    sources: Sequence[Path], other_sources: Sequence[Path], loader: EmbeddingLoader
) -> tuple[Embeddings, Embeddings | None]:
    """Return the embeddings of `sources` and, if any, of `other_sources`. A stored set determines the embedder."""
    loader = replace(loader, checks_directory_labels=False)  # wrong labels are findings
    if not other_sources:
        return loader.load(sources), None
    if are_embedding_files(other_sources):
        other = loader.load_stored(other_sources)
        return loader.load(sources, other.spec), other
    embeddings = loader.load(sources)
    items = loader.collect_media(other_sources)
    other_loader = replace(loader, runner=loader.runner.for_other_inputs())
    return embeddings, other_loader.embed(items, embeddings.spec, "against")


def audit_dataset(
    embeddings: Embeddings, other: Embeddings | None, min_quality: float | None, runner: BatchRunner
) -> DatasetAudit:
    """Audit `embeddings`, and find the people that they share with `other`. `runner` reads the candidate duplicates."""
    embeddings = _select_subjects(embeddings)
    face_count = len(embeddings)
    findings = [
        Finding(FindingKind.NO_FACE, FaceLocation(item.path, label=item.label), status=item.status)
        for item in embeddings.faceless_items
    ]
    is_usable = passes_quality_threshold(embeddings.faces, min_quality)
    findings += [
        Finding(
            FindingKind.LOW_QUALITY, FaceLocation.from_row(embeddings, index), score=embeddings.faces.quality[index]
        )
        for index in np.flatnonzero(~is_usable).tolist()
    ]
    embeddings = replace(_select_rows(embeddings, is_usable), faceless_items=[])
    if not embeddings:
        return DatasetAudit(face_count, findings, embeddings)

    def add_finding(kind: FindingKind, index: int, other_set: Embeddings, other_index: int, score: float) -> None:
        face = FaceLocation.from_row(embeddings, index)
        findings.append(Finding(kind, face, FaceLocation.from_row(other_set, other_index), score))

    audit = audit_labels(embeddings.spec, embeddings.faces)
    is_kept = np.ones(len(embeddings), bool)
    for mislabel in audit.mislabels:
        add_finding(FindingKind.MISLABELED, mislabel.index, embeddings, mislabel.other_index, mislabel.score)
        is_kept[mislabel.index] = False
    for index, kept_index in list(_find_duplicates(embeddings, audit, is_kept, runner)):
        score = float(compute_pair_scores(embeddings.spec, *embeddings.faces.embedding[[index, kept_index]]))
        add_finding(FindingKind.DUPLICATE, index, embeddings, kept_index, score)
        is_kept[index] = False
    for match in audit.identity_matches:
        add_finding(FindingKind.SAME_IDENTITY, match.index, embeddings, match.other_index, match.score)
    if other is not None:
        other = _select_subjects(other)
        other = _select_rows(other, passes_quality_threshold(other.faces, min_quality))
        if not other:
            raise FacecliError("`against=` has no face of the minimum quality to compare with")
        overlaps = find_shared_identities(audit, audit_labels(other.spec, other.faces))
        for match in overlaps:
            add_finding(FindingKind.OVERLAP, match.index, other, match.other_index, match.score)
            is_kept[match.index] = False
        shared_labels = {audit.merged_labels[match.index] for match in overlaps} - {""}
        is_kept &= [label not in shared_labels for label in audit.merged_labels]
    findings.sort(key=lambda finding: list(FindingKind).index(finding.kind))
    labels = np.where(audit.merged_labels == "", embeddings.faces.label, audit.merged_labels)
    cleaned = replace(embeddings, faces=embeddings.faces.replace_columns(label=labels))
    return DatasetAudit(face_count, findings, cleaned[is_kept])


def _select_rows(embeddings: Embeddings, mask: Array) -> Embeddings:
    return embeddings if mask.all() else embeddings[mask]  # avoid a copy of a large set


def _select_subjects(embeddings: Embeddings) -> Embeddings:
    """Drop augmented copies, and the unlabeled faces of each photo that has a labeled one, which are bystanders."""
    embeddings = embeddings.drop_augmented()
    is_labeled = embeddings.faces.label != ""
    labeled_paths = set(embeddings.path[is_labeled])
    return _select_rows(
        embeddings, is_labeled | np.array([path not in labeled_paths for path in embeddings.path], bool)
    )


def _find_duplicates(
    embeddings: Embeddings, audit: LabelAudit, is_correct: Array, runner: BatchRunner
) -> Iterator[tuple[int, int]]:
    """Yield the index of each redundant face, and that of its copy to keep. `is_correct` is False for a mislabel.

    The embeddings propose pairs, and the pixels decide. Without the pixels, a pair's embeddings must be much closer.
    """
    faces = embeddings.faces
    metric_embeddings = to_metric_space(embeddings.spec, faces.embedding)
    max_distance = CANDIDATE_RADIUS * score_to_squared_distance(embeddings.spec, audit.scale.base_score)
    pairs = find_neighbor_pairs(metric_embeddings, np.arange(len(metric_embeddings)))
    pairs = pairs[compute_pair_distances(metric_embeddings, pairs) <= max_distance]
    pairs = pairs[embeddings.path[pairs[:, 0]] != embeddings.path[pairs[:, 1]]]
    candidate_indices = np.unique(pairs)
    patches = load_patches(embeddings, candidate_indices, runner.for_repeat_pass())
    if missing_indices := [index for index in candidate_indices.tolist() if index not in patches]:
        log.warning(
            "%d possible duplicates are compared by their embeddings alone, which misses strongly edited copies, "
            "because their photos or boxes are not available, such as %s",
            len(missing_indices),
            embeddings.path[missing_indices[0]],
        )
    has_patches = np.isin(pairs, list(patches)).all(axis=1)
    is_copy = np.array([is_same_image(patches[first], patches[second]) for first, second in pairs[has_patches]], bool)
    roots = find_duplicate_roots(
        metric_embeddings, faces.quality, audit.scale.match_distance, pairs[~has_patches], pairs[has_patches][is_copy]
    )

    # Keep the first of the largest faces, among those with a correct label if there are any.
    priorities = 2 * is_correct + (faces.label != "")
    sizes = np.nan_to_num(faces.size)
    for indices in group_indices(roots):
        if len(indices) > 1:
            eligible = indices[priorities[indices] == priorities[indices].max()]
            kept_index = int(eligible[np.argmax(sizes[eligible] >= SIZE_TOLERANCE * sizes[eligible].max())])
            yield from (
                (index, kept_index)
                for index in indices.tolist()
                if embeddings.path[index] != embeddings.path[kept_index]
            )
