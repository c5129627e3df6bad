"""Whitening: attenuation of the directions that many impostors share, so that one threshold suits all faces.

Infants, masked faces and each population have a common component. Without whitening, their impostor scores are high.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from facecli.core.records import Array


@dataclass(frozen=True)
class Whitening:
    projection: Array  # D×D

    @classmethod
    def fit(cls, cohort: Array) -> Self:
        """Fit to `cohort`, shape (N, D), of different identities. No gain exceeds 1: weak directions are noise."""
        directions = cohort / np.maximum(np.linalg.norm(cohort, axis=1, keepdims=True), 1e-12)
        eigenvalues, eigenvectors = np.linalg.eigh(directions.T.astype(float) @ directions)
        noise_bound = (
            eigenvalues.mean() * (1 + np.sqrt(cohort.shape[1] / len(cohort))) ** 2
        )  # the Marchenko-Pastur bound
        gains = np.where(
            eigenvalues > noise_bound, np.sqrt(eigenvalues.mean() / np.maximum(eigenvalues, noise_bound)), 1
        )
        return cls((eigenvectors * gains @ eigenvectors.T).astype(np.float16).astype(np.float32))

    def apply(self, embeddings: Array) -> Array:
        """Project `embeddings`. BLAS is avoided: its threads compete with workers, and its rounding is per batch."""
        return np.einsum("ij,nj->ni", self.projection, embeddings)
