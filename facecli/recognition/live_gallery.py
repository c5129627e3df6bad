"""A gallery whose identities change while other threads identify faces against it.

A full enrollment audits the labels and measures the held-out scores, which compares all pairs of identities. A large
gallery therefore takes a change incrementally: the changed identity is audited alone, the prototypes and offsets are
updated, and the threshold follows the new size with the previous held-out scores. `refresh` runs the full enrollment.
"""

import math
import threading
from collections.abc import Callable, Sequence, Set
from dataclasses import replace
from uuid import uuid4

import numpy as np

from facecli.core.embedder_spec import EmbedderSpec
from facecli.core.embeddings import Embeddings
from facecli.core.errors import FacecliError
from facecli.core.identity import get_identity_key
from facecli.core.records import LOW_QUALITY, NO_FACE, OK, Array, Faces, MediaItem
from facecli.recognition.classifier import MIN_TOP2_MARGIN, PSEUDO_LABEL_FAR, Classifier
from facecli.recognition.enrollment import prepare_enrollment
from facecli.recognition.gallery import Gallery
from facecli.recognition.identification import IdentificationResult, identify_probes
from facecli.recognition.quality_threshold import passes_quality_threshold

MAX_FULL_ENROLLMENT_FACES = 1000  # up to this size, every change is followed by a full enrollment
MAX_CHANGED_FRACTION = 0.1  # of the identities; a tenth more identities raise the FPIR by about a tenth
# Per probe. The rule reads its `COHORT_SIZE` + 1 highest scores; the others replace those that a pseudo-label lowers.
CANDIDATE_COUNT = 32
MIN_SHORTLIST_IDENTITIES = 256  # a smaller gallery is scored whole
# Below the lowest score of a face with a positive margin, which a tie with the runner-up gives.
MIN_POSITIVE_MARGIN_SCORE = 1 / (1 + math.exp(MIN_TOP2_MARGIN)) - 0.001
ENROLLED_PATH_PREFIX = "/enrolled/"  # absolute, so that `embed` never takes such a row for a deleted input


class UnusableFaceError(FacecliError):
    """An image that cannot be enrolled, because it has no face or its face is below the minimum quality."""


class UnknownIdentityError(FacecliError):
    """A name that is not enrolled."""

    def __init__(self, name: str) -> None:
        super().__init__(f"`name={name!r}`: no identity of that name is enrolled")


class LiveGallery:
    """Labeled embeddings and their classifier. All methods are thread-safe, and the classifier is updated lazily."""

    def __init__(self, embeddings: Embeddings, far: float | None = None, min_quality: float | None = None) -> None:
        self.spec: EmbedderSpec = embeddings.spec
        self.min_quality = min_quality
        self._far = far
        self._lock = threading.RLock()
        self._parts = [embeddings]
        self._name_by_key = self._index_names(embeddings)
        self._gallery: Gallery | None = None
        self._classifier: Classifier | None = None  # of `_gallery`; None until it is needed
        self.generation = 0  # counts the changes
        self._enrolled_generation = 0  # of the last full enrollment
        self._generation_by_name: dict[str, int] = {}  # of each identity that has changed since then
        self._pending_names: set[str] = set()  # the changed identities that `_gallery` does not reflect

    @property
    def names(self) -> list[str]:
        """The sorted names of the identities that have a face of the minimum quality."""
        with self._lock:
            return sorted(self._name_by_key.values())

    @property
    def changed_count(self) -> int:
        """The number of identities that have changed since the last full enrollment."""
        return len(self._generation_by_name)

    def get_embeddings(self) -> Embeddings:
        with self._lock:
            self._parts = [concat_embeddings(self._parts)]
            return self._parts[0]

    def prepare_rows(self, name: str, faces: Faces) -> Embeddings:
        """Return the main face of `faces` as rows for `add_rows`, labeled with the gallery's spelling of `name`."""
        if not faces:
            raise UnusableFaceError(f"{name!r} cannot be enrolled: {NO_FACE} was found")
        faces = Faces(**faces.columns)[faces.number == faces.number.min()]
        if not passes_quality_threshold(faces, self.min_quality).all():
            raise UnusableFaceError(
                f"{name!r} cannot be enrolled: the face has {LOW_QUALITY}, {faces.quality.min():.2f}"
            )
        name = self._name_by_key.get(get_identity_key(name), name)
        faces = faces.replace_columns(label=[name] * len(faces), number=np.zeros(len(faces)))
        items = [MediaItem(ENROLLED_PATH_PREFIX + uuid4().hex, faces=faces[index]) for index in range(len(faces))]
        return Embeddings.of(self.spec, items)

    def add_rows(self, rows: Embeddings) -> None:
        """Add `rows` from `prepare_rows`, which have one label."""
        with self._lock:
            name = self._name_by_key.setdefault(get_identity_key(rows.faces.label[0]), rows.faces.label[0])
            self._parts.append(replace(rows, faces=rows.faces.replace_columns(label=[name] * len(rows))))
            self._mark_changed({name})

    def replace_rows(self, embeddings: Embeddings) -> None:
        """Replace all rows by `embeddings`, of the same embedder. Only the identities that differ count as changed."""
        with self._lock:
            changed_rows = _get_row_keys(self.get_embeddings()) ^ _get_row_keys(embeddings)
            self._parts = [replace(embeddings, spec=self.spec)]
            self._name_by_key = self._index_names(embeddings)
            self._mark_changed({row[0] for row in changed_rows} - {""})

    def identify(self, probes: Sequence[Faces]) -> list[IdentificationResult]:
        """Identify each of `probes`, the faces of one image. One call for several images reads the gallery once."""
        classifier = self.get_classifier()
        if classifier is None or not any(probes):
            return [self._reject_all(faces) for faces in probes]
        faces = Faces.concat(probes)
        image_ids = np.arange(len(probes)).repeat(list(map(len, probes)))
        candidate_ids = None
        if len(classifier.names) >= MIN_SHORTLIST_IDENTITIES:
            candidate_ids = classifier.gallery.find_nearest_identities(faces.embedding, CANDIDATE_COUNT)

        def identify_rows(rows: Array | slice, *, adapt: bool) -> IdentificationResult:
            gallery = classifier.gallery
            if candidate_ids is not None:
                gallery = gallery.select_identities(np.unique(candidate_ids[rows]))
            shortlist = replace(classifier, gallery=gallery)
            return identify_probes(
                [shortlist], [faces[rows]], image_ids[rows], min_quality=self.min_quality, adapt=adapt
            )

        # Most of a pass is fixed cost, so all images share one without pseudo-labels. Those come from the other faces
        # of one image, and need a positive margin at a threshold that is usually stricter than the classifier's.
        shared_result = identify_rows(slice(None), adapt=False)
        min_score = MIN_POSITIVE_MARGIN_SCORE if classifier.far >= PSEUDO_LABEL_FAR else 0
        results = []
        for image_id in range(len(probes)):
            result = shared_result[is_in_image := image_ids == image_id]
            may_adapt = len(result.scores) > 1 and (result.scores >= min_score).any()
            results.append(identify_rows(is_in_image, adapt=True) if may_adapt else result)
        return results

    def get_centroid(self, name: str) -> Faces:
        """Return the mean embedding of the identity `name`, as a face without a box."""
        with self._lock:
            stored_name = self._name_by_key.get(get_identity_key(name))
            gallery = self._update_gallery()
        if stored_name is None or gallery is None:
            raise UnknownIdentityError(name)
        return Faces.of([np.nan] * 4, embedding=gallery.prototypes.means[[np.searchsorted(gallery.names, stored_name)]])

    def get_classifier(self) -> Classifier | None:
        """Return the classifier of the current identities, or None if there are none."""
        with self._lock:
            if (gallery := self._update_gallery()) and self._classifier is None:
                self._classifier = Classifier.from_gallery(gallery, self._far)
            return self._classifier

    def refresh(self, enroll: Callable[[Embeddings, float | None], Gallery] | None = None) -> None:
        """Run a full enrollment, without blocking other threads. `enroll` replaces `enroll_all`."""
        with self._lock:
            embeddings = self.get_embeddings()
            generation = self.generation
            is_empty = not self._name_by_key
        gallery = None if is_empty else (enroll or enroll_all)(embeddings, self.min_quality)
        with self._lock:
            if generation >= self._enrolled_generation:
                self._enrolled_generation = generation
                self._generation_by_name = {
                    name: changed for name, changed in self._generation_by_name.items() if changed > generation
                }
                self._pending_names = set(self._generation_by_name)
                self._gallery = gallery
                self._classifier = None

    def _update_gallery(self) -> Gallery | None:
        """Apply the pending changes. The caller holds the lock."""
        if not self._pending_names and (self._gallery or not self._name_by_key):
            return self._gallery
        embeddings = self.get_embeddings()
        if (
            self._gallery is None
            or len(embeddings) <= MAX_FULL_ENROLLMENT_FACES
            or self.changed_count > MAX_CHANGED_FRACTION * len(self._name_by_key)
        ):
            self.refresh()
            return self._gallery
        rows = embeddings[np.array([label in self._pending_names for label in embeddings.faces.label])]
        faces = prepare_enrollment(rows, self.min_quality).enrolled.faces if self._index_names(rows) else Faces.of()
        self._gallery = self._gallery.replace_identities(np.array(list(self._pending_names), object), faces)
        self._classifier = None
        self._pending_names = set()
        return self._gallery

    def _mark_changed(self, names: Set[str]) -> None:
        self.generation += 1
        self._generation_by_name |= dict.fromkeys(names, self.generation)
        self._pending_names |= names

    def _index_names(self, embeddings: Embeddings) -> dict[str, str]:
        """Return the names that `prepare_enrollment` enrolls, by their identity keys."""
        faces = embeddings.faces
        is_usable = passes_quality_threshold(faces, self.min_quality) & (faces.copy == 0)
        return {get_identity_key(name): name for name in faces.identity[is_usable] if name}

    def _reject_all(self, faces: Faces) -> IdentificationResult:
        """Return the result of an empty gallery: every face is unknown."""
        is_scored = passes_quality_threshold(faces, self.min_quality)
        return IdentificationResult(
            np.full((len(faces), 1), "", object),
            np.where(is_scored, 0, np.nan)[:, None],
            np.where(is_scored, OK, LOW_QUALITY).astype(object),
            np.full(len(faces), np.nan),
        )


def concat_embeddings(parts: Sequence[Embeddings]) -> Embeddings:
    """Concatenate `parts`, which share no face. Only the first may have items without a face."""
    if len(parts) == 1:
        return parts[0]
    return replace(
        parts[0],
        path=np.concatenate([part.path for part in parts]),
        cache_key=np.concatenate([part.cache_key for part in parts]),
        faces=Faces.concat([part.faces for part in parts]),
    )


def enroll_all(embeddings: Embeddings, min_quality: float | None) -> Gallery:
    """Audit the labels of `embeddings`, and enroll them as the commands do."""
    return prepare_enrollment(embeddings, min_quality).to_gallery()


def _get_row_keys(embeddings: Embeddings) -> set[tuple[str, str, int, int, int]]:
    """Return each row's label, path, face number and copy number, and a checksum of its embedding."""
    faces = embeddings.faces
    checksums: Array = faces.embedding.view(np.uint32).sum(axis=1)
    columns = faces.identity, embeddings.path, faces.number.tolist(), faces.copy.tolist(), checksums.tolist()
    return set(zip(*columns, strict=True))
