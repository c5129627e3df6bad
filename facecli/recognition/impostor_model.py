"""The impostor score distribution, and the thresholds that follow from it and from the embedder's calibration.

FMR is the fraction of impostor pairs that match. FPIR is the fraction of impostor probes that are identified as any
enrolled identity. A decade is the score increase that divides the FMR by ten.
"""

import logging
import math
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from facecli.core.embedder_spec import EmbedderSpec
from facecli.core.errors import FacecliError
from facecli.core.records import Array

DEFAULT_FAR = 0.01  # the default target FPIR
DEFAULT_PAIR_FAR = 0.001  # the default target FMR, which is also assumed for the threshold of an uncalibrated embedder
SUSPECT_SCORE = 1.0  # the highest similarity; the held-out score of a face that may be either a relative or a mislabel

# docs/identify.md gives the origin of each constant of the identification rule.
PRIOR_SHIFT = 1.0  # decades by which the identities of one album are assumed to be more similar than the calibration's
PRIOR_IDENTITY_COUNT = 20  # the gallery size at which its own scores and the prior have equal weights
SAFETY_FACTOR = 3  # the held-out scores are read at a rate this many times lower, because unseen impostors vary more
MIN_TAIL_COUNT = 2  # the number of held-out scores above a quantile that are needed to measure it

log = logging.getLogger(__name__)


def get_verification_threshold(spec: EmbedderSpec) -> float:
    if math.isnan(spec.calibration.threshold):
        raise FacecliError(
            f"no threshold is known for {spec}: its files must name a built-in `embedder`, or hold a `threshold`"
        )
    return spec.calibration.threshold


def get_cluster_threshold(spec: EmbedderSpec) -> float:
    return (
        get_verification_threshold(spec)
        if spec.calibration.cluster_threshold is None
        else spec.calibration.cluster_threshold
    )


def is_rate_calibrated(spec: EmbedderSpec, rate: float) -> bool:
    """Return whether the calibration of `spec` extends down to the FMR `rate`."""
    rates = [calibrated_rate for calibrated_rate, _ in spec.calibration.impostor_scores]
    return bool(rates) and rate >= min(rates) * (1 - 1e-6)


def interpolate_impostor_score(spec: EmbedderSpec, rate: float | Array) -> Array:
    """Return the calibrated score at the FMR `rate`, clamped to the range of the calibration."""
    rates, scores = np.transpose(sorted(spec.calibration.impostor_scores or [[1.0, get_verification_threshold(spec)]]))
    return np.asarray(np.interp(np.log(rate), np.log(rates), scores))


def get_threshold_at_fmr(spec: EmbedderSpec, far: float) -> float:
    """Return the calibrated threshold at the FMR `far`. Raise FacecliError if `far` is below the calibrated range."""
    if not is_rate_calibrated(spec, far):
        raise FacecliError(
            f"`far={far:g}`: {_describe_calibration_limit(spec)}; give `known=`, or calibrate the embedder"
        )
    return float(interpolate_impostor_score(spec, far))


def is_default_fmr_at_least(spec: EmbedderSpec, far: float) -> bool:
    """Return whether, by its calibration, the verification threshold of `spec` has an FMR of `far` or more."""
    if not spec.calibration.impostor_scores:
        return False
    return float(interpolate_impostor_score(spec, far)) >= spec.calibration.threshold


def compute_score_per_decade(spec: EmbedderSpec) -> float:
    """Return the score increase that divides the FMR by ten. It makes margins comparable between embedders."""
    if len(spec.calibration.impostor_scores) < 2:
        return max(abs(1 - get_verification_threshold(spec)) / 15, 1e-3)
    return _compute_median_slope(tuple(map(tuple, spec.calibration.impostor_scores)))


@lru_cache(maxsize=16)  # one identification needs it several times, and it costs as much as the scoring
def _compute_median_slope(impostor_scores: tuple[tuple[float, ...], ...]) -> float:
    rates, scores = np.transpose(impostor_scores)
    return max(abs(float(np.median(np.diff(scores) / np.diff(np.log10(rates))))), 1e-3)


def extrapolate_impostor_score(spec: EmbedderSpec, rate: float | Array) -> Array:
    """Return the score at the FMR `rate`. Beyond the calibrated range it changes by one decade per factor of ten."""
    rates = [calibrated_rate for calibrated_rate, _ in spec.calibration.impostor_scores] or [DEFAULT_PAIR_FAR]
    decades = np.log10(np.clip(rate, min(rates), max(rates)) / rate)
    return np.asarray(interpolate_impostor_score(spec, rate) + decades * compute_score_per_decade(spec))


@dataclass(frozen=True)
class ImpostorModel:
    """The distribution of an impostor's highest score against `identity_count` identities."""

    spec: EmbedderSpec
    identity_count: int
    # Each enrolled face's highest score against the other identities, in descending order:
    held_out_scores: Array = field(default_factory=lambda: np.empty(0))

    def compute_threshold(self, far: float) -> float:
        """Return the score that the fraction `far` of impostors reach. It never increases with `far`.

        It is the weighted mean of a prior, which is the calibration's quantile plus `PRIOR_SHIFT`, and a measurement,
        whose weight grows with the number of identity pairs. The measurement is the quantile of `held_out_scores` at
        `far` / `SAFETY_FACTOR`. A few wrong labels can set that quantile, so it may exceed the one at `far`, without
        the suspected label errors, by at most `PRIOR_SHIFT`.
        """
        prior_shift = self.spec.calibration.prior_shift
        shift = (PRIOR_SHIFT if prior_shift is None else prior_shift) * compute_score_per_decade(self.spec)
        prior = self.predict_score(far) + shift
        if not len(self.held_out_scores):
            return prior
        trusted_scores = self.held_out_scores[self.held_out_scores < SUSPECT_SCORE]
        measured = min(
            self._measure_score(self.held_out_scores, far / SAFETY_FACTOR),
            self._measure_score(trusted_scores, far) + shift,
        )
        pair_count = math.comb(self.identity_count, 2)
        return prior + (measured - prior) * pair_count / (pair_count + math.comb(PRIOR_IDENTITY_COUNT, 2))

    def compute_album_threshold(self, face_count: int, max_far: float) -> float:
        """Return the score that one of `face_count` impostors reaches, or that at `max_far` if it is higher."""
        return self.compute_threshold(min(1 / max(face_count, 1), max_far))

    def check_rate(self, far: float) -> None:
        """If nothing measures the FPIR `far`, raise FacecliError, or only warn if it is at least `DEFAULT_FAR`."""
        face_count = len(self.held_out_scores)
        if is_rate_calibrated(self.spec, far / self.identity_count) or far * face_count >= MIN_TAIL_COUNT:
            return
        limit = _describe_calibration_limit(self.spec)
        if far < DEFAULT_FAR:
            raise FacecliError(
                f"`far={far:g}`: {limit}, and the {face_count} enrolled faces are too few to measure it for "
                f"{self.identity_count} identities; enroll {math.ceil(MIN_TAIL_COUNT / far)} faces, "
                "or calibrate the embedder on more"
            )
        log.warning("%s, so the FPIR may exceed %g; calibrate the embedder", limit, far)

    def predict_score(self, far: float) -> float:
        """Return the calibration's score at the FPIR `far`, for independent comparisons with each identity."""
        return float(extrapolate_impostor_score(self.spec, -math.expm1(math.log1p(-far) / self.identity_count)))

    def _measure_score(self, scores: Array, far: float) -> float:
        """Return the quantile of `scores` at `far`. Where they are too few, the calibration extrapolates it."""
        rate = max(far, min(MIN_TAIL_COUNT / len(scores), 0.5))
        score = get_score_at_rate(scores, rate, interpolate=True)
        return score + self.predict_score(far) - self.predict_score(rate)


def _describe_calibration_limit(spec: EmbedderSpec) -> str:
    if not spec.calibration.impostor_scores:
        return f"no false match rate has been measured for {spec}"
    return f"{spec} is measured down to a false match rate of {min(spec.calibration.impostor_scores)[0]:g}"


def get_min_impostor_count(far: float) -> int:
    """Return the minimum number of impostor scores that can measure the FMR `far`."""
    return math.ceil(1 / far - 1e-9)


def estimate_threshold_at_fmr(impostor_scores: Array, far: float) -> float:
    """Return the lowest threshold that accepts at most the fraction `far` of `impostor_scores`, shape (N,)."""
    # The tolerance prevents a product such as 0.29 * 100 from being truncated to 28.
    return get_score_at_rate(impostor_scores, far + 1e-9 / len(impostor_scores)) + 1e-6


def get_score_at_rate(scores: Array, rate: float, *, interpolate: bool = False) -> float:
    """Return the score that the fraction `rate` of `scores`, shape (N,) in any order, exceeds.

    It is one of `scores`, or with `interpolate` a linear interpolation between the two nearest.
    """
    if interpolate:
        return float(np.quantile(scores, np.array([1 - rate]))[0])  # an array keeps the rate in float64
    index = max(len(scores) - 1 - int(rate * len(scores)), 0)
    return float(np.partition(scores, index)[index])
