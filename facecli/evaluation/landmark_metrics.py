"""Landmark metrics: normalized mean error (NME), RMSE, failure rate and AUC."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from facecli.core import boxes
from facecli.core.errors import FacecliError
from facecli.core.records import Array, Faces, Landmarks, MediaItem
from facecli.landmarks.scheme import Scheme, compute_group_centroids

GROSS_ERROR_THRESHOLD = 0.5  # the NME above which a prediction counts as a gross error


@dataclass(frozen=True)
class LandmarkComparison:
    """True and predicted landmarks for N labeled faces. `predicted` is NaN for a face without a prediction."""

    path: list[str]
    truth: Faces
    predicted: Landmarks
    normalization_lengths: Array  # (N,) pixels; NaN where the eyes are not labeled
    normalization: str

    @classmethod
    def from_items(
        cls,
        true_items: Iterable[MediaItem],
        predicted_items: Iterable[MediaItem],
        scheme: Scheme,
        norm: str,
        get_path_key: Callable[[str], str],
    ) -> Self:
        """Pair each labeled face of `true_items` with the nearest face of `predicted_items` in the same image.

        `norm` is "eyes" or "box". `get_path_key` maps a path to the key by which images are matched.
        """
        candidates: dict[str, list[Array]] = defaultdict(list)
        for item in predicted_items:
            candidates[get_path_key(item.path)] += [
                landmarks for landmarks in item.detections.points if np.isfinite(landmarks).all()
            ]
        if unexpected_counts := {len(landmarks) for predictions in candidates.values() for landmarks in predictions} - {
            scheme.landmark_count
        }:
            raise FacecliError(
                f"the predictions have {unexpected_counts.pop()} landmarks per face, "
                f"but the truth has {scheme.landmark_count}"
            )
        labeled_faces = [
            (item.path, item.detections[np.isfinite(item.detections.points).any(axis=(1, 2))]) for item in true_items
        ]
        paths = [path for path, faces in labeled_faces for _ in range(len(faces))]
        faces = Faces.concat([faces for _, faces in labeled_faces])
        if not faces:
            raise FacecliError("the truth has no labeled landmarks")
        nearest = [
            min(
                candidates[get_path_key(path)],
                key=lambda prediction: np.nanmean(abs(prediction - landmarks)),
                default=landmarks * np.nan,
            )
            for path, landmarks in zip(paths, faces.points, strict=True)
        ]
        return cls(paths, faces, np.array(nearest, float), *_compute_normalization_lengths(faces, scheme, norm))

    @property
    def distances(self) -> Array:
        """The Euclidean error of each landmark in pixels, shape (N, K)."""
        return np.linalg.norm(self.predicted - self.truth.points, axis=2)

    @property
    def is_missed(self) -> Array:
        return np.isnan(self.predicted[:, 0, 0])

    @property
    def errors(self) -> Array:
        """The NME of each face, shape (N,): infinite without a prediction, NaN without a normalization length."""
        return np.where(self.is_missed, np.inf, _compute_nanmean(self.distances, axis=1) / self.normalization_lengths)

    def compute_metrics(self, thresholds: Sequence[float]) -> dict[str, Any]:
        """Return the metrics by key. `failure_rate` and `auc` use the NME threshold `thresholds[0]`."""
        errors = self.errors[~np.isnan(self.errors)]
        landmark_errors = np.where(
            self.is_missed[:, None], np.inf, self.distances / self.normalization_lengths[:, None]
        )
        landmark_errors = landmark_errors[np.isfinite(self.truth.points[..., 0]) & ~np.isnan(landmark_errors)]
        metrics: dict[str, Any] = {
            "normalisation": self.normalization,
            "faces": len(self.truth),
            "missed": int(self.is_missed.sum()),
            "gross_errors": int((np.isfinite(errors) & (errors > GROSS_ERROR_THRESHOLD)).sum()),
            "without_unit": len(self.truth) - len(errors),
            "nme": _compute_nanmean(errors[np.isfinite(errors)]),
            "nme_without_gross": _compute_nanmean(errors[errors <= GROSS_ERROR_THRESHOLD]),
            "rmse": np.sqrt(_compute_nanmean((self.predicted - self.truth.points) ** 2)),
            "mean_error": _compute_nanmean(self.distances),
            "failure_rate": _compute_nanmean(errors > thresholds[0]),
            "auc": _compute_nanmean((1 - errors / thresholds[0]).clip(0)),
        }
        for threshold in thresholds:
            metrics[f"failure_rate_{threshold:g}"] = _compute_nanmean(errors > threshold)
            metrics[f"point_failure_rate_{threshold:g}"] = _compute_nanmean(landmark_errors > threshold)
        return metrics | {"error_per_point": _compute_nanmean(self.distances, axis=0).tolist()}


def _compute_nanmean(values: Array, axis: int | None = None) -> Any:
    """Return the mean of the non-NaN `values`; NaN, without a warning, if there are none."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis) / np.sum(~np.isnan(values), axis)


def _compute_normalization_lengths(faces: Faces, scheme: Scheme, norm: str) -> tuple[Array, str]:
    """Return the normalization length of each face in pixels (NaN if unknown), and the description of `norm`."""
    if norm == "box":
        lengths = boxes.get_box_sizes(faces.box)[:, 0]
        description = "box width"
    elif scheme.eyes:
        eyes = compute_group_centroids(faces.points, scheme.eyes)
        lengths = np.linalg.norm(eyes[:, 0] - eyes[:, 1], axis=1)
        description = f"eye distance ({scheme.eye_distance})"
    else:
        raise FacecliError(
            f"the scheme of {scheme.landmark_count} landmarks defines no eyes; use `norm=box` or `scheme=`"
        )
    return np.where(lengths > 0, lengths, np.nan), description
