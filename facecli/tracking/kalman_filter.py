"""A constant-velocity Kalman filter for boxes.

A box is measured as (center x, center y, log size). The three axes are independent, so each has its own state of
(position, velocity). Covariances are in units of the box's size, which makes the filter invariant to scale.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from facecli.core.boxes import get_box_centers, get_box_sizes
from facecli.core.records import Array, Boxes
from facecli.tracking.config import TrackerConfig


@dataclass(frozen=True)
class KalmanState:
    """The states of N boxes."""

    mean: Array  # N×3×2: the position and velocity of each axis
    covariance: Array  # N×3×2×2

    @classmethod
    def concat(cls, parts: Sequence[KalmanState]) -> Self:
        return cls(np.concatenate([part.mean for part in parts]), np.concatenate([part.covariance for part in parts]))

    def __getitem__(self, indices: Array | list[int]) -> Self:
        return type(self)(self.mean[indices], self.covariance[indices])


class KalmanFilter:
    def __init__(self, config: TrackerConfig) -> None:
        self._measurement_variance = np.square(config.measurement_std)
        self._initial_velocity_variance = np.square(config.initial_velocity_std)
        self._process_noise_density = np.square(config.velocity_change_std)

    def initiate(self, boxes: Boxes) -> KalmanState:
        """Return the state of `boxes` with zero velocity."""
        mean = np.zeros((len(boxes), 3, 2))
        mean[..., 0] = _to_measurements(boxes)
        covariance = np.zeros((len(boxes), 3, 2, 2))
        covariance[..., 0, 0] = self._measurement_variance
        covariance[..., 1, 1] = self._initial_velocity_variance
        return KalmanState(mean, covariance)

    def predict(self, state: KalmanState, elapsed_seconds: Array) -> KalmanState:
        """Return `state` after `elapsed_seconds`, shape (N,). The process noise is white noise on the acceleration."""
        step = elapsed_seconds[:, None, None, None]
        transition = np.eye(2) + step * [[0, 1], [0, 0]]
        exponents = np.array([[3, 2], [2, 1]])
        process_noise = self._process_noise_density[:, None, None] * step**exponents / exponents
        return KalmanState(
            np.matvec(transition, state.mean), transition @ state.covariance @ transition.mT + process_noise
        )

    def update(self, state: KalmanState, boxes: Boxes) -> KalmanState:
        """Return the predicted `state` corrected by one of `boxes` per row."""
        gain = state.covariance[..., 0] / self._get_innovation_variance(state)[..., None]
        innovation = _to_measurements(boxes) - state.mean[..., 0]
        return KalmanState(
            state.mean + gain * innovation[..., None], state.covariance - gain[..., None] * state.covariance[..., :1, :]
        )

    def compare_boxes(self, state: KalmanState, boxes: Boxes) -> tuple[Array, Array, Array]:
        """Compare the N predictions of `state` with M `boxes`, and return three N×M matrices.

        They are the distance in box sizes, the squared Mahalanobis distance, and the cost. The cost is −2 times the
        log-likelihood, and is 0 for an exact prediction without uncertainty.
        """
        predictions = state.mean[:, None, :, 0]
        measurements = _to_measurements(boxes)
        innovations = measurements - predictions
        innovations[..., :2] /= np.exp(np.maximum(measurements[:, 2:], predictions[..., 2:]))
        variance = self._get_innovation_variance(state)[:, None]
        squared_mahalanobis = (innovations**2 / variance).sum(axis=-1)
        costs = squared_mahalanobis + np.log(variance / self._measurement_variance).sum(axis=-1)
        return np.linalg.norm(innovations, axis=-1), squared_mahalanobis, costs

    def _get_innovation_variance(self, state: KalmanState) -> Array:
        return np.asarray(state.covariance[..., 0, 0] + self._measurement_variance)


def _to_measurements(boxes: Boxes) -> Array:
    return np.column_stack([get_box_centers(boxes), np.log(get_box_sizes(boxes).max(axis=1))])
