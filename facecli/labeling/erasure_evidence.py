"""Selection of the stored faces that belong to the erased identity."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from facecli.core.cache_keys import parse_digest
from facecli.core.embedder_spec import EmbedderSpec
from facecli.core.embeddings import Embeddings
from facecli.core.identity import IdentitySpellings, get_identity_key, is_identity_name
from facecli.core.labels import LabelRow, make_face_label
from facecli.core.records import Array, Faces
from facecli.io.embeddings import merge_embeddings
from facecli.io.labels_file import canonicalize_rows
from facecli.io.spellings import canonicalize_embeddings
from facecli.pipeline.embedding_loader import EmbeddingLoader
from facecli.pipeline.identification import enroll_embeddings
from facecli.pipeline.label_resolution import list_external_media, resolve_user_labels
from facecli.recognition.classifier import Classifier
from facecli.recognition.identification import identify_probes
from facecli.recognition.impostor_model import get_verification_threshold
from facecli.recognition.quality_threshold import passes_quality_threshold
from facecli.recognition.user_labels import UserLabels


@dataclass(frozen=True)
class FaceSelection:
    """Disjoint masks over the rows of one embeddings file."""

    labeled: Array  # erased: the face has the identity's label
    matched: Array  # erased: the face has no label, and is identified as the identity
    mislabeled: Array  # kept: the stored label is the identity's, but the face is not
    uncertain: Array  # kept: the face resembles the identity, but is not identified as it
    unchecked_count: int  # unlabeled faces that were not compared, for lack of a reference face

    @property
    def erased(self) -> Array:
        return np.asarray(self.labeled | self.matched)


@dataclass(frozen=True)
class Evidence:
    """The embeddings, classifiers and label rows of all given files."""

    embeddings: Mapping[Path, Embeddings]
    classifiers: Sequence[Classifier]
    confirmed_rows: Sequence[LabelRow]  # of labels files; a later row wins
    predicted_rows: Sequence[LabelRow]  # of result tables

    def canonicalize_names(self) -> Evidence:
        """Return the evidence with one spelling per identity, so that no identity competes with itself."""
        spellings = IdentitySpellings()
        return replace(
            self,
            embeddings={path: canonicalize_embeddings(file, spellings, path) for path, file in self.embeddings.items()},
            confirmed_rows=canonicalize_rows(self.confirmed_rows, spellings, "the labels"),
            predicted_rows=canonicalize_rows(self.predicted_rows, spellings, "the result tables"),
        )


def match_identity(names: Sequence[str] | Array, identity_key: str) -> Array:
    """Return the mask of the `names` that are spellings of `identity_key`."""
    spellings = {name for name in set(names) if get_identity_key(name) == identity_key}
    return np.array([name in spellings for name in names], bool)


def select_faces(identity_key: str, evidence: Evidence, loader: EmbeddingLoader) -> dict[Path, FaceSelection]:
    """Select the identity's faces in each embeddings file. `loader` embeds the labeled photos that are in none."""
    evidence = evidence.canonicalize_names()
    predicted_rows = [row for row in evidence.predicted_rows if is_identity_name(row.label.name)]
    if len(evidence.embeddings) > 1:
        predicted_rows += _get_stored_label_rows(identity_key, evidence)
    selections: dict[Path, FaceSelection] = {}
    for path, embeddings in evidence.embeddings.items():
        if path in selections:
            continue
        files = {
            other_path: _LabeledFaces(
                other, resolve_user_labels(evidence.confirmed_rows, other), resolve_user_labels(predicted_rows, other)
            )
            for other_path, other in evidence.embeddings.items()
            if other.spec.matches(embeddings.spec)
        }
        candidates = {other_path: _Candidates.of(identity_key, file) for other_path, file in files.items()}
        scorers = []
        if any(len(file_candidates.indices) for file_candidates in candidates.values()):
            scorers = _build_scorers(identity_key, path, list(files.values()), evidence.classifiers, loader)
        for other_path, file in files.items():
            selections[other_path] = _select_in_file(identity_key, file, candidates[other_path], scorers)
    return selections


@dataclass(frozen=True)
class _LabeledFaces:
    embeddings: Embeddings
    confirmed: UserLabels
    predicted: UserLabels


def _get_stored_label_rows(identity_key: str, evidence: Evidence) -> Iterator[LabelRow]:
    """Yield the identity's stored labels as rows, which find the same faces in the files of other embedders."""
    for embeddings in evidence.embeddings.values():
        faces = embeddings.faces
        for index in np.flatnonzero(match_identity(faces.label, identity_key) & (faces.copy == 0)):
            label = make_face_label(faces, int(index), faces.label[index])
            yield LabelRow(embeddings.path[index], parse_digest(embeddings.cache_key[index]), label)


def _build_scorers(
    identity_key: str,
    source: Path,
    files: Sequence[_LabeledFaces],
    classifiers: Sequence[Classifier],
    loader: EmbeddingLoader,
) -> list[Classifier]:
    """Return the scorers that enroll the identity, among `classifiers`, the confirmed labels and the stored labels.

    All `files` are of one embedder. Predicted labels are enrolled only if no other scorer enrolls the identity.
    """
    spec = files[0].embeddings.spec
    confirmed = merge_embeddings(
        [
            *(file.confirmed.select_confirmed_faces(file.embeddings) for file in files),
            *_embed_other_photos(spec, files, loader),
        ]
    )
    spellings = IdentitySpellings(confirmed.faces.label)
    scorers = [classifier.canonicalize_names(spellings) for classifier in classifiers if classifier.spec.matches(spec)]
    if match_identity(confirmed.faces.label, identity_key).any():
        scorers.append(Classifier.from_confirmed(spec, confirmed.faces))
    if any((file.embeddings.faces.identity != "").any() for file in files):
        relabeled = [replace(file.confirmed.override_labels(file.embeddings), faceless_items=[]) for file in files]
        gallery = merge_embeddings([*relabeled, confirmed] if confirmed else relabeled)
        if passes_quality_threshold(gallery.faces[match_identity(gallery.faces.label, identity_key)]).any():
            scorers.append(Classifier.of(enroll_embeddings(gallery, source, None, confirmed)))
    scorers = [scorer for scorer in scorers if match_identity(scorer.names, identity_key).any()]
    if scorers:
        return scorers
    predicted = Faces.concat(
        [
            confirmed.faces,
            *(file.predicted.select_confirmed_faces(file.embeddings).faces[_is_undecided(file)] for file in files),
        ]
    )
    return [Classifier.from_confirmed(spec, predicted)] if match_identity(predicted.label, identity_key).any() else []


def _is_undecided(file: _LabeledFaces) -> Array:
    """Return the mask, over the faces with a predicted label, of those that have no confirmed decision."""
    return np.isin(np.flatnonzero(file.predicted.names != ""), list(file.confirmed.states), invert=True)


def _embed_other_photos(
    spec: EmbedderSpec, files: Sequence[_LabeledFaces], loader: EmbeddingLoader
) -> list[Embeddings]:
    """Return the confirmed faces of the labeled photos that are on disk, but in none of the `files`."""
    absent_rows = set.intersection(*(set(file.confirmed.external_rows) for file in files))
    rows = [row for row in files[0].confirmed.external_rows if row in absent_rows]
    items = list_external_media(UserLabels(0, external_rows=rows))
    if not items:
        return []
    embeddings = replace(loader, runner=loader.runner.for_repeat_pass()).embed(items, spec, "labelled")
    return [resolve_user_labels(rows, embeddings).select_confirmed_faces(embeddings)]


@dataclass(frozen=True)
class _Candidates:
    """The faces of one file that may be the erased identity's."""

    has_label: Array  # a mask
    unlabeled: Array  # a mask, without the faces that the user ignored or rejected
    indices: Array  # of the faces that must be identified

    @classmethod
    def of(cls, identity_key: str, file: _LabeledFaces) -> _Candidates:
        labels = file.confirmed.override_labels(file.embeddings).faces.identity
        has_label = match_identity(labels, identity_key)
        excluded = file.confirmed.is_ignored
        for index, label_state in file.confirmed.states.items():
            excluded[index] |= label_state.is_rejected(identity_key)
        unlabeled = (labels == "") & ~excluded
        # `embed` derives labels from directory names, so a match with another identity overrides such a label.
        from_directory = has_label & (file.confirmed.names == "")
        paths = file.embeddings.path[from_directory]
        from_directory[from_directory] = [is_named_in_path(path, identity_key) for path in paths]
        return cls(has_label, unlabeled, np.flatnonzero(unlabeled | from_directory))


def _select_in_file(
    identity_key: str, file: _LabeledFaces, candidates: _Candidates, scorers: Sequence[Classifier]
) -> FaceSelection:
    embeddings = file.embeddings
    unlabeled = candidates.unlabeled
    matches_identity, matches_other, resembles_identity = _identify_faces(
        identity_key, file, candidates.indices, scorers
    )
    predicted = match_identity(file.predicted.names, identity_key)
    labeled = candidates.has_label & ~matches_other
    matched = unlabeled & (matches_identity | predicted) & ~matches_other
    return FaceSelection(
        labeled=labeled,
        matched=matched,
        mislabeled=match_identity(embeddings.faces.label, identity_key) & ~labeled,
        uncertain=unlabeled & resembles_identity & ~matched,
        unchecked_count=0 if scorers else int((unlabeled & ~matched).sum()),
    )


def _identify_faces(identity_key: str, file: _LabeledFaces, indices: Array, scorers: Sequence[Classifier]) -> Array:
    """Return three masks over the file's faces, which are False outside `indices`.

    They say whether any scorer identifies a face as the identity, identifies it as another, and ranks the identity
    first with a similarity that reaches the verification threshold, whatever the face's quality and the runner-up.
    """
    embeddings = file.embeddings
    masks = np.zeros((3, len(embeddings)), bool)
    for scorer in scorers if len(indices) else ():
        result = identify_probes([scorer], [embeddings.faces], embeddings.path, user_labels=file.confirmed)[indices]
        is_identity = match_identity(result.labels, identity_key)
        similarities = scorer.gallery.compute_paired_similarities(embeddings.faces.embedding[indices], result.top[:, 0])
        is_similar = similarities >= get_verification_threshold(embeddings.spec)
        masks[0, indices] |= is_identity
        masks[1, indices] |= result.named & ~is_identity
        masks[2, indices] |= match_identity(result.top[:, 0], identity_key) & is_similar
    return masks


def is_named_in_path(path: str, identity_key: str) -> bool:
    """Return whether the name of one of the directories in `path` is a spelling of `identity_key`."""
    return identity_key in _get_directory_keys(os.path.dirname(os.path.abspath(path)))


@lru_cache(maxsize=2**16)
def _get_directory_keys(directory: str) -> frozenset[str]:
    """Return the identity key of each component of the absolute path `directory`."""
    parent, name = os.path.split(directory)
    return _get_directory_keys(parent) | {get_identity_key(name)} if name else frozenset()
