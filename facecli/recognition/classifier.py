"""A classifier: a gallery at an operating point, with or without a trained network."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from facecli.core.embedder_spec import EmbedderSpec
from facecli.core.identity import IdentitySpellings
from facecli.core.records import Array, EmbeddingMatrix, Faces
from facecli.recognition.audit import audit_labels
from facecli.recognition.enrollment import Enrollment
from facecli.recognition.gallery import Gallery
from facecli.recognition.impostor_model import (
    DEFAULT_FAR,
    DEFAULT_PAIR_FAR,
    compute_score_per_decade,
    extrapolate_impostor_score,
)
from facecli.recognition.quality_threshold import passes_quality_threshold
from facecli.recognition.similarity import to_metric_space

type Network = Callable[[Array], list[Array]]  # (N, D) embeddings in metric space to [(N, K) logits]

# docs/identify.md gives the origin of each constant of the identification rule.
MIN_TOP2_MARGIN = 1.0  # decades by which the top score must exceed the runner-up
CERTAIN_MATCH_MARGIN = 6.0  # decades above the similarity at `DEFAULT_PAIR_FAR`, which relatives rarely reach

PSEUDO_LABEL_FAR = 0.001  # the highest FPIR at which a face gets a pseudo-label
MAX_LOGIT_PENALTY = 8.0  # in nats; the most by which a network lowers an identity's score


@dataclass(frozen=True)
class Classifier:
    gallery: Gallery
    threshold: float  # of the gallery's scores, or of its similarities if `is_raw`
    far: float = DEFAULT_FAR  # the requested FPIR
    network: Network | None = None
    network_weight: float = 0.0  # in score per nat
    is_raw: bool = False

    @classmethod
    def from_gallery(cls, gallery: Gallery, far: float | None = None, threshold: float | None = None) -> Self:
        """Identify at the FPIR `far` (None is `DEFAULT_FAR`), or else from the similarity `threshold`."""
        if threshold is not None:
            return cls(gallery, threshold, is_raw=True)
        far = far or DEFAULT_FAR
        gallery.impostor_model.check_rate(far)
        return cls(gallery, gallery.impostor_model.compute_threshold(far), far)

    @classmethod
    def of(cls, enrollment: Enrollment, far: float | None = None, threshold: float | None = None) -> Self:
        return cls.from_gallery(enrollment.to_gallery(), far, threshold)

    @classmethod
    def from_confirmed(
        cls, spec: EmbedderSpec, faces: Faces, far: float | None = None, threshold: float | None = None
    ) -> Self:
        """Enroll `faces`, whose labels the user confirmed. A low-quality face counts if its identity has no other.

        A suspected mislabel is enrolled too, but the held-out scores are measured without it, as in `of`.
        """
        passes_quality = passes_quality_threshold(faces)
        usable_labels = set(faces.label[passes_quality])
        faces = faces[passes_quality | np.array([label not in usable_labels for label in faces.label])]
        audit = audit_labels(spec, faces)
        duplicates = [(faces.label[match.index], faces.label[match.other_index]) for match in audit.identity_matches]
        gallery = Gallery.enroll(spec, faces, duplicates)
        if mislabels := [mislabel for mislabel in audit.mislabels if mislabel.is_certain]:
            trusted = faces[np.delete(np.arange(len(faces)), [mislabel.index for mislabel in mislabels])]
            audited = Gallery.enroll(spec, trusted, duplicates, sum(mislabel.matches_other for mislabel in mislabels))
            gallery = replace(gallery, held_out_scores=audited.held_out_scores)
        return cls.from_gallery(gallery, far, threshold)

    @property
    def spec(self) -> EmbedderSpec:
        return self.gallery.spec

    @property
    def names(self) -> Array:
        return self.gallery.names

    def with_pseudo_label_threshold(self, face_count: int) -> Self:
        """Return the classifier that selects pseudo-labels among `face_count` faces. It does not depend on `far`."""
        threshold = self.gallery.impostor_model.compute_album_threshold(face_count, PSEUDO_LABEL_FAR)
        return replace(self, threshold=threshold)

    def add_faces(self, faces: Faces) -> Self:
        """Return the classifier with labeled `faces` pooled into its centroids, at the same threshold."""
        return replace(self, gallery=self.gallery.add_faces(faces))

    def canonicalize_names(self, spellings: IdentitySpellings) -> Self:
        """Return the classifier with canonical names. An identity with several spellings keeps all their prototypes."""
        names = np.array([spellings.canonicalize(name) for name in self.names], object)
        if np.array_equal(names, self.names):
            return self
        network = self.network and partial(_merge_logits, self.network, names)
        return replace(self, gallery=self.gallery.rename_identities(names), network=network)

    def compute_margins(self, embeddings: EmbeddingMatrix, added_faces: Faces | None = None) -> Array:
        """Return the (N, K) scores minus the threshold, in decades. A network can only lower them.

        `added_faces` is as in `Gallery.compute_scores`.
        """
        if self.is_raw:
            scores = self.gallery.compute_similarities(embeddings)
        else:
            scores = self.gallery.compute_scores(embeddings, added_faces)
        if self.network and self.network_weight and not self.is_raw:
            (logits,) = self.network(to_metric_space(self.spec, embeddings))
            scores -= self.network_weight * np.minimum(logits.max(axis=1, keepdims=True) - logits, MAX_LOGIT_PENALTY)
        scores -= self.threshold
        scores /= compute_score_per_decade(self.spec)
        return scores

    def is_certain_match(self, embedding: Array, name: str) -> bool:
        """Return whether `embedding`, (D,), matches `name` well enough for a mirror image or a collage."""
        min_similarity = extrapolate_impostor_score(self.spec, DEFAULT_PAIR_FAR)
        min_similarity += CERTAIN_MATCH_MARGIN * compute_score_per_decade(self.spec)
        similarities = self.gallery.compute_similarities(embedding[None])[0, self.names == name]
        return bool((similarities >= min_similarity).any())


def _merge_logits(network: Network, names: Array, embeddings: EmbeddingMatrix) -> list[Array]:
    """Run `network`, whose outputs have `names`. Return the highest logit of each distinct name, in sorted order."""
    order = np.argsort(names, kind="stable")
    start_columns = np.unique(names[order], return_index=True)[1]
    return [np.maximum.reduceat(network(embeddings)[0][:, order], start_columns, axis=1)]
