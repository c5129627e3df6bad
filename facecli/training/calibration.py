"""Calibration of an embedder on labeled faces: impostor scores, thresholds and the quality model."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.optimize import minimize

from facecli.core.embedder_spec import Calibration, EmbedderSpec
from facecli.core.errors import FacecliError
from facecli.core.records import Array
from facecli.embedding.quality import compute_quality_features
from facecli.evaluation.clustering_metrics import compute_clustering_metrics
from facecli.evaluation.roc import Roc
from facecli.recognition.impostor_model import DEFAULT_PAIR_FAR, interpolate_impostor_score
from facecli.recognition.linkage import run_average_linkage
from facecli.recognition.similarity import (
    compute_group_means,
    compute_pair_scores,
    compute_squared_distances,
    iterate_chunks,
    squared_distance_to_score,
    to_metric_space,
)
from facecli.training.data.calibration_set import CalibrationSet
from facecli.training.data.splits import shuffle_groups

FMR_GRID = [float(f"{leading}e-{power}") for power in range(1, 8) for leading in (3, 1)]
MIN_FALSE_MATCHES = 5  # for a rate to count as measured
MIN_IDENTITY_COUNT = 20  # the scores of two people's photos are correlated, so more photos do not replace more people
MAX_FACES = 10_000
MAX_CLUSTERED_FACES = 5000
MAX_IMPOSTORS = 2000
MAX_ROC_PAIRS = 2_000_000
CLUSTER_F_TOLERANCE = 0.025  # fraction of the best pairwise F traded for strictness, as relatives are similar
MIN_SAMPLES_PER_CLASS = 20  # recognized and unrecognized faces needed to fit the quality model


@dataclass(frozen=True)
class PairScores:
    """The genuine and impostor scores of all pairs of faces."""

    genuine: Array
    impostor: Array

    @classmethod
    def of(cls, spec: EmbedderSpec, probes: Array, references: Array, identities: Array) -> Self:
        """Score all pairs. Row i of `probes` and of `references` is face i. Unlabeled faces count as impostors."""
        probes = to_metric_space(spec, probes)
        references = to_metric_space(spec, references)
        identity_indices = np.unique(identities, return_inverse=True)[1]
        face_indices = np.arange(len(identities))
        genuine = [np.empty(0, np.float32)]
        impostor = [np.empty(0, np.float32)]
        for rows in iterate_chunks(len(probes), len(probes)):
            scores = squared_distance_to_score(spec, compute_squared_distances(probes[rows], references))
            is_upper_triangle = face_indices[rows, None] < face_indices
            is_genuine = (identity_indices[rows, None] == identity_indices) & (identities != "")
            genuine.append(scores[is_upper_triangle & is_genuine])
            impostor.append(scores[is_upper_triangle & ~is_genuine])
        return cls(np.concatenate(genuine), np.concatenate(impostor))

    def compute_metrics(self) -> dict[str, float]:
        """Return `auc`, `eer`, and `tar`, the true-accept rate at an FMR of 0.001."""
        if not len(self.genuine) or not len(self.impostor):
            return {}
        impostor = self.impostor[:: 1 + len(self.impostor) // MAX_ROC_PAIRS]
        roc = Roc.of(
            np.concatenate([self.genuine, impostor]), np.arange(len(self.genuine) + len(impostor)) < len(self.genuine)
        )
        return {
            "auc": roc.compute_auc(),
            "eer": roc.compute_equal_error_rate(),
            "tar": roc.get_recall_at(0.001 * roc.negative_count),
        }


def sample_identities(calibration_set: CalibrationSet, max_faces: int = MAX_FACES) -> CalibrationSet:
    """Return at most `max_faces` faces, taking whole identities in a random order."""
    return calibration_set[np.argsort(shuffle_groups(calibration_set.identity, 0), kind="stable")[:max_faces]]


def calibrate_embedder(
    spec: EmbedderSpec, calibration_set: CalibrationSet, far: float | None, source: object
) -> tuple[Calibration, dict[str, Any]]:
    calibration_set = sample_identities(calibration_set)
    scores = PairScores.of(spec, calibration_set.clean, calibration_set.clean, calibration_set.identity)
    rates = [rate for rate in FMR_GRID if rate * len(scores.impostor) >= MIN_FALSE_MATCHES]
    far = far or DEFAULT_PAIR_FAR
    _require_enough_identities(calibration_set.identity, len(scores.impostor), far, source)
    if not len(scores.genuine):
        raise FacecliError(f"{source}: no person has two photos, so there is no genuine pair to calibrate on")
    rates = sorted({*rates, far}, reverse=True)
    threshold, *rate_scores = np.quantile(scores.impostor, 1 - np.array([far, *rates])).round(4).tolist()
    curve = [list(pair) for pair in zip(rates, rate_scores, strict=True)]
    spec = replace(spec, calibration=replace(spec.calibration, threshold=threshold, impostor_scores=curve))
    calibration = replace(
        spec.calibration,
        cluster_threshold=_select_cluster_threshold(spec, calibration_set),
        quality_weights=_fit_quality_weights(spec, calibration_set) or spec.calibration.quality_weights,
    )
    metrics: dict[str, Any] = {"faces": len(calibration_set.identity), "people": len(set(calibration_set.identity))}
    metrics |= {"far": far, "lowest_far": rates[-1]}
    metrics |= {"threshold": threshold, "cluster_threshold": calibration.cluster_threshold}
    return calibration, metrics | scores.compute_metrics() | {"frr": np.mean(scores.genuine < threshold)}


def _require_enough_identities(identities: Array, impostor_count: int, far: float, source: object) -> None:
    """Raise FacecliError, with the number of people needed, unless `identities`, (N,), can measure the FMR `far`."""
    identity_count = len(set(identities))
    if identity_count >= MIN_IDENTITY_COUNT and far * impostor_count >= MIN_FALSE_MATCHES:
        return
    faces_per_identity = max(len(identities) // max(identity_count, 1), 2)
    required_face_count = math.sqrt(2 * MIN_FALSE_MATCHES / far)
    if required_face_count > MAX_FACES:
        raise FacecliError(
            f"`far={far:g}`: a calibration measures rates down to {2 * MIN_FALSE_MATCHES / MAX_FACES**2:g}"
        )
    required_count = max(math.ceil(required_face_count / faces_per_identity) + 1, MIN_IDENTITY_COUNT)
    raise FacecliError(
        f"{source}: {len(identities)} faces of {identity_count} people are too few to measure `far={far:g}`; "
        f"it needs at least {required_count} people with {faces_per_identity} photos each"
    )


def transfer_calibration(spec: EmbedderSpec, before: CalibrationSet, after: CalibrationSet) -> Calibration:
    """Return the calibration after fine-tuning, shifted by the change in impostor scores and embedding norms."""
    old, new = (
        PairScores.of(spec, candidate.clean, candidate.clean, candidate.identity).impostor
        for candidate in (before, after)
    )
    if not len(old):
        return spec.calibration
    score_shift = max(0.0, float(np.quantile(new, 0.99) - np.quantile(old, 0.99)))
    log_norm_ratio = float(np.log(np.linalg.norm(after.clean) / np.linalg.norm(before.clean)))
    original = spec.calibration
    weights = spec.calibration.quality_weights
    return Calibration(
        round(original.threshold + score_shift, 4),
        original.cluster_threshold and round(original.cluster_threshold + score_shift, 4),
        [[rate, round(score + score_shift, 4)] for rate, score in original.impostor_scores],
        weights and [round(weights[0] - weights[1] * log_norm_ratio, 4), *weights[1:]],
    )


def _select_cluster_threshold(spec: EmbedderSpec, calibration_set: CalibrationSet) -> float:
    """Return the strictest threshold whose pairwise F-score is within `CLUSTER_F_TOLERANCE` of the best."""
    _, identities, counts = np.unique(calibration_set.identity, return_inverse=True, return_counts=True)
    calibration_set = sample_identities(calibration_set[counts[identities] > 1], MAX_CLUSTERED_FACES)
    candidates = (
        np.linspace(interpolate_impostor_score(spec, 0.01), spec.calibration.impostor_scores[-1][1], 16)
        .round(4)
        .tolist()
    )
    clusterings = (run_average_linkage(spec, calibration_set.clean, candidate).cluster_ids for candidate in candidates)
    f_scores = np.array(
        [compute_clustering_metrics(cluster_ids, calibration_set.identity)["pairwise_f"] for cluster_ids in clusterings]
    )
    return float(np.max(candidates, where=f_scores >= (1 - CLUSTER_F_TOLERANCE) * f_scores.max(), initial=-np.inf))


def _fit_quality_weights(spec: EmbedderSpec, calibration_set: CalibrationSet) -> list[float] | None:
    """Fit a logistic regression for whether a face, clean or degraded, matches its identity's other images."""
    if calibration_set.degraded is None or calibration_set.sharpness is None:
        return None
    _, identities, counts = np.unique(calibration_set.identity, return_inverse=True, return_counts=True)
    clean = to_metric_space(spec, calibration_set.clean)
    has_others = np.tile(counts[identities] > 1, 2)
    leave_one_out_centroids = (
        compute_group_means(clean, identities)[identities] * counts[identities, None] - clean
    ) / np.maximum(counts[identities, None] - 1, 1)
    embeddings = np.vstack([calibration_set.clean, calibration_set.degraded])
    identities = np.tile(identities, 2)
    genuine_scores = compute_pair_scores(
        spec, embeddings, np.vstack([leave_one_out_centroids, leave_one_out_centroids])
    )
    # Some embedders give a low-quality face high scores with every identity, so it must also exceed its impostors.
    impostor_indices = np.random.default_rng(0).permutation(len(embeddings))[:MAX_IMPOSTORS]
    impostor_scores = squared_distance_to_score(
        spec,
        compute_squared_distances(
            to_metric_space(spec, embeddings), to_metric_space(spec, embeddings[impostor_indices])
        ),
    )
    impostor_scores[identities[:, None] == identities[impostor_indices]] = impostor_scores.min()
    is_recognized = (
        genuine_scores >= np.maximum(spec.calibration.threshold, np.quantile(impostor_scores, 0.999, axis=1))
    )[has_others]
    if min(is_recognized.sum(), (~is_recognized).sum()) < MIN_SAMPLES_PER_CLASS:
        return None
    features = compute_quality_features(embeddings, calibration_set.sharpness.T.ravel())[has_others].astype(float)
    feature_means = features.mean(axis=0) * (0, 1, 1)
    signs = np.where(is_recognized, -1, 1)
    weights = minimize(
        lambda weights: (
            np.logaddexp(0, signs * ((features - feature_means) @ weights)).sum() + 0.05 * weights @ weights
        ),
        np.zeros(3),
        bounds=[(None, None), (0, None), (0, None)],
    ).x
    return [round(float(weight), 4) for weight in (weights[0] - feature_means @ weights, *weights[1:])]
