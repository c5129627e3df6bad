"""The interface between a data set and the trainer."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from facecli.core.records import Array


class Samples(Protocol):
    def get_batch(self, indices: Array, rng: np.random.Generator | None, /) -> dict[str, Array]:
        """Return the named arrays of the samples at `indices`, augmented with `rng` unless it is None."""


@dataclass(frozen=True)
class InMemorySamples:
    arrays: dict[str, Array]

    def get_batch(self, indices: Array, _rng: np.random.Generator | None) -> dict[str, Array]:
        return {name: array[indices] for name, array in self.arrays.items()}
