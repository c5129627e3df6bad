"""The verification of a single pair, for the Python API and the service."""

from dataclasses import dataclass

from facecli.core.embedder_spec import EmbedderSpec
from facecli.core.errors import FacecliError
from facecli.core.pairs import Pair
from facecli.core.records import NO_FACE, Faces
from facecli.recognition.impostor_model import get_threshold_at_fmr, get_verification_threshold, is_default_fmr_at_least
from facecli.recognition.verification import EmbeddedPairs, Scorer


@dataclass(frozen=True)
class Verdict:
    """The result of `verify`."""

    score: float  # NaN if there is no decision
    match: bool | None  # None if a face is missing or below the quality threshold
    status: str  # "ok", or the reason why there is no decision
    threshold: float
    face_counts: tuple[int, ...]  # of the two images
    boxes: tuple[tuple[float, ...] | None, ...]  # of the two compared faces; None without a face or a box

    def __bool__(self) -> bool:
        """Return True only for a match, so that `if verify(a, b):` works."""
        return bool(self.match)


def select_pair_threshold(spec: EmbedderSpec, threshold: float | None, far: float | None) -> float:
    """Return `threshold`, or else the calibrated threshold at the FMR `far`, or else the embedder's."""
    if far is None:
        return get_verification_threshold(spec) if threshold is None else threshold
    if threshold is not None:
        raise FacecliError(f"give `threshold={threshold:g}` or `far={far:g}`, not both")
    threshold = get_threshold_at_fmr(spec, far)
    return max(threshold, spec.calibration.threshold) if is_default_fmr_at_least(spec, far) else threshold


def verify_main_faces(
    spec: EmbedderSpec, first: Faces, second: Faces, threshold: float, min_quality: float | None
) -> Verdict:
    """Compare the first faces of `first` and `second`. Either may be empty."""
    face_indices: dict[str, int | str] = {"first": 0 if first else NO_FACE, "second": len(first) if second else NO_FACE}
    embedded = EmbeddedPairs.of(
        [Pair("first", "second")], spec, Faces.concat([first, second]), face_indices, min_quality
    )
    (pair,) = embedded.apply_threshold(embedded.compute_scores(Scorer.from_spec(spec)), threshold)
    boxes = tuple(tuple(faces.box[0].tolist()) if faces.has_box[:1].any() else None for faces in (first, second))
    return Verdict(pair.score, pair.match, pair.status, threshold, (len(first), len(second)), boxes)
