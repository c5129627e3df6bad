"""Scores and decisions for pairs of embeddings."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from facecli.core.embedder_spec import EmbedderSpec
from facecli.core.numeric import round_for_output
from facecli.core.pairs import Pair
from facecli.core.records import LOW_QUALITY, OK, Array, EmbeddingMatrix, Faces
from facecli.recognition.impostor_model import get_verification_threshold
from facecli.recognition.quality_threshold import passes_quality_threshold
from facecli.recognition.similarity import compute_pair_scores

PAIR_BATCH_SIZE = 4096


@dataclass(frozen=True)
class Scorer:
    """Scores pairs of embeddings, by the embedder's metric or by a trained verifier's probability."""

    spec: EmbedderSpec
    compare: Callable[[Array, Array], Array]
    trained_threshold: float | None = None

    @classmethod
    def from_spec(cls, spec: EmbedderSpec) -> Self:
        return cls(spec, partial(compute_pair_scores, spec))

    @property
    def threshold(self) -> float:
        return get_verification_threshold(self.spec) if self.trained_threshold is None else self.trained_threshold

    def __call__(self, embeddings: EmbeddingMatrix, pair_indices: Array) -> Array:
        """Return the (N,) scores of the pairs of `embeddings` at `pair_indices`, (N, 2)."""
        batches = (
            pair_indices[start : start + PAIR_BATCH_SIZE] for start in range(0, len(pair_indices), PAIR_BATCH_SIZE)
        )
        return np.concatenate(
            [np.empty(0), *(self.compare(embeddings[batch[:, 0]], embeddings[batch[:, 1]]) for batch in batches)]
        )


@dataclass(frozen=True)
class EmbeddedPairs:
    pairs: list[Pair]  # each with its status
    spec: EmbedderSpec
    embeddings: Array
    # N×2: the indices into `embeddings` of the two main faces; -1 for a missing or low-quality face:
    pair_indices: Array

    @classmethod
    def of(
        cls,
        pairs: list[Pair],
        spec: EmbedderSpec,
        faces: Faces,
        main_faces: Mapping[str, int | str],
        min_quality: float | None,
    ) -> Self:
        """Build from `main_faces`, which maps each path to an index into `faces`, or to a status if it has no face."""
        passes_quality = passes_quality_threshold(faces, min_quality)
        qualities = round_for_output(faces.quality, 3).tolist()
        status_by_path = {
            path: main_face if isinstance(main_face, str) else OK if passes_quality[main_face] else LOW_QUALITY
            for path, main_face in main_faces.items()
        }
        quality_by_path = {
            path: math.nan if isinstance(main_face, str) else qualities[main_face]
            for path, main_face in main_faces.items()
        }

        def add_status(pair: Pair) -> Pair:
            statuses = {"path1": status_by_path[pair.first], "path2": status_by_path[pair.second]}
            status = (
                "; ".join(f"{side_status} ({column})" for column, side_status in statuses.items() if side_status != OK)
                or OK
            )
            return replace(
                pair, status=status, quality1=quality_by_path[pair.first], quality2=quality_by_path[pair.second]
            )

        pair_indices = [
            [main_faces[path] if status_by_path[path] == OK else -1 for path in (pair.first, pair.second)]
            for pair in pairs
        ]
        return cls(list(map(add_status, pairs)), spec, faces.embedding, np.array(pair_indices))

    @property
    def is_usable(self) -> Array:
        return self.pair_indices.min(axis=1) >= 0

    def compute_scores(self, scorer: Scorer) -> Array:
        """Return the score of each pair, or NaN where `is_usable` is False."""
        scores = np.full(len(self.pairs), np.nan)
        scores[self.is_usable] = scorer(self.embeddings, self.pair_indices[self.is_usable])
        return scores if scorer.trained_threshold is not None else scores.round(6)

    def apply_threshold(self, scores: Array, threshold: float) -> list[Pair]:
        """Return the pairs with their `scores` and their match decisions at `threshold`."""
        return [
            replace(pair, score=score, match=score >= threshold if pair.status == OK else None)
            for pair, score in zip(self.pairs, scores.tolist(), strict=True)
        ]
