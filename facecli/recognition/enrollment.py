"""Selection of labeled faces for enrollment: exclusion of low-quality faces, label errors and copies."""

from dataclasses import dataclass, replace

import numpy as np

from facecli.core.embeddings import Embeddings
from facecli.core.errors import FacecliError
from facecli.recognition.audit import audit_labels
from facecli.recognition.gallery import Gallery
from facecli.recognition.quality_threshold import passes_quality_threshold


@dataclass(frozen=True)
class SuspectedMislabel:
    """A face that may be mislabeled. `nearest_label` is another identity that it matches better, or ""."""

    path: str
    face: int
    label: str
    score: float  # against the identity's other faces
    nearest_label: str
    is_excluded: bool  # only if most of the identity's faces match each other


@dataclass(frozen=True)
class Enrollment:
    candidates: Embeddings  # without near-duplicates
    enrolled: Embeddings  # the candidates that are enrolled
    suspects: list[SuspectedMislabel]  # in ascending order of score
    low_quality: Embeddings  # the labeled faces that are excluded for their quality
    duplicate_identities: list[tuple[str, str]]  # the pairs of labels that are one person, each pair sorted

    @property
    def excluded(self) -> Embeddings:
        """The excluded faces, and the photos without a face, of the enrolled identities."""
        known = self.enrolled
        enrolled_labels = set(self.enrolled.faces.label)
        excluded = _exclude_faces(self.candidates.drop_augmented(), _get_face_keys(known))
        excluded = excluded[np.array([label in enrolled_labels for label in excluded.faces.label], bool)]
        return replace(
            excluded, faceless_items=[item for item in excluded.faceless_items if item.label in enrolled_labels]
        )

    @property
    def hard_negative_count(self) -> int:
        """The number of excluded faces that match another identity better than their own."""
        return sum(suspect.is_excluded and bool(suspect.nearest_label) for suspect in self.suspects)

    def to_gallery(self) -> Gallery:
        return Gallery.enroll(
            self.enrolled.spec, self.enrolled.faces, self.duplicate_identities, self.hard_negative_count
        )


def prepare_enrollment(
    embeddings: Embeddings, min_quality: float | None = None, confirmed: Embeddings | None = None
) -> Enrollment:
    """Exclude the unlabeled, low-quality, mislabeled and near-duplicate faces of `embeddings`.

    Faces in `confirmed` may be reported as suspects, but are never excluded.
    """
    confirmed_keys = _get_face_keys(confirmed) if confirmed else set()
    labeled = embeddings[embeddings.faces.identity != ""]
    if not labeled.drop_augmented():
        raise FacecliError("no face has a label; give a directory that has one subdirectory or one photo per identity")
    is_low_quality = ~passes_quality_threshold(labeled.faces, min_quality) & (labeled.faces.copy == 0)
    low_quality = _exclude_faces(labeled[is_low_quality], confirmed_keys)
    usable = _exclude_faces(labeled, _get_face_keys(low_quality))
    if not usable:
        raise FacecliError("every labeled face is below the minimum quality; see `min_quality=`")
    originals = usable.drop_augmented()
    labels = originals.faces.label
    keys = list(zip(originals.path, originals.faces.number.tolist(), strict=True))
    audit = audit_labels(originals.spec, originals.faces)
    suspects = [
        SuspectedMislabel(
            *keys[mislabel.index],
            labels[mislabel.index],
            round(mislabel.score, 4),
            labels[mislabel.other_index] if mislabel.matches_other else "",
            mislabel.is_certain and keys[mislabel.index] not in confirmed_keys,
        )
        for mislabel in audit.mislabels
    ]
    mislabeled_keys = {(suspect.path, suspect.face) for suspect in suspects if suspect.is_excluded}
    duplicate_keys = {keys[index] for index in np.flatnonzero(audit.duplicate_of != np.arange(len(keys)))}
    duplicate_keys -= confirmed_keys
    label_pairs = [(labels[match.index], labels[match.other_index]) for match in audit.identity_matches]
    return Enrollment(
        _exclude_faces(embeddings, duplicate_keys),
        _exclude_faces(usable, mislabeled_keys | duplicate_keys),
        suspects,
        low_quality,
        [(min(pair), max(pair)) for pair in label_pairs],
    )


def _get_face_keys(embeddings: Embeddings) -> set[tuple[str, int]]:
    """Return the (path, face number) of each face. An augmented copy has the key of its original."""
    return set(zip(embeddings.path, embeddings.faces.number, strict=True))


def _exclude_faces(embeddings: Embeddings, excluded_keys: set[tuple[str, int]]) -> Embeddings:
    """Return `embeddings` without the faces whose (path, face number) is in `excluded_keys`, and their copies."""
    if not excluded_keys:
        return embeddings
    return embeddings[
        np.array([key not in excluded_keys for key in zip(embeddings.path, embeddings.faces.number, strict=True)], bool)
    ]
