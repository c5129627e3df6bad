"""The metadata stored with embeddings, so that they can be compared without loading their embedder."""

import math
from dataclasses import dataclass, field
from typing import Any, Self

from facecli.core.errors import FacecliError
from facecli.core.serialization import format_cache_key, select_field_values, serialize_record, stored_as


@dataclass(frozen=True)
class Calibration:
    """Statistics fitted to an embedder's scores. Thresholds are in that embedder's score units."""

    # The minimum score at which a pair matches:
    threshold: float = field(default=math.nan, metadata=stored_as("threshold"))
    # The minimum mean score at which two clusters merge:
    cluster_threshold: float | None = field(default=None, metadata=stored_as("cluster_threshold"))
    # The impostor score distribution, as [FMR, score] pairs by descending FMR:
    impostor_scores: list[list[float]] = field(default_factory=list, metadata=stored_as("strangers"))
    # A bias, then the weights of log embedding norm and log sharpness:
    quality_weights: list[float] | None = field(default=None, metadata=stored_as("quality_weights"))
    # Replaces the identification rule's `PRIOR_SHIFT`. It comes from the registry, and is in no file or cache key:
    prior_shift: float | None = field(default=None, compare=False)


@dataclass(frozen=True)
class EmbedderSpec:
    """Identifies an embedder and its scoring. A file from another program may record only `name`."""

    name: str = field(metadata=stored_as("name"))
    checksum: str = field(default="", metadata=stored_as("checksum"))  # SHA-256 of the source weights
    # A digest of all other settings that affect an embedding:
    preprocessing: str = field(default="", metadata=stored_as("preprocessing"))
    metric: str = field(default="", metadata=stored_as("metric"))  # "cosine" or "euclidean"
    calibration: Calibration = field(default_factory=Calibration)

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        """Build the spec from the `fields` that `to_fields` returned."""
        calibration = Calibration(**select_field_values(Calibration, fields))
        return cls(**select_field_values(cls, fields), calibration=calibration)

    def to_fields(self) -> dict[str, Any]:
        """Return the spec and its calibration as one flat dictionary, for JSON or TOML."""
        return serialize_record(self) | serialize_record(self.calibration)

    def to_cache_key(self) -> str:
        calibration = format_cache_key(self.calibration)
        return f"EmbedderSpec({format_cache_key(self)}, calibration=Calibration({calibration}))"

    def matches(self, other: Self) -> bool:
        """Return whether embeddings of this spec and `other` are comparable, using the fields that both record."""
        if not self.checksum or not other.checksum:
            return self.name == other.name
        return self.checksum == other.checksum and len({self.preprocessing, other.preprocessing} - {""}) < 2

    def require_match(self, other: Self, source: object) -> None:
        """Raise `FacecliError`, naming `source`, unless `other` matches this spec."""
        if not self.matches(other):
            same_weights = self.checksum and self.checksum == other.checksum
            hint = "their preprocessing differs" if same_weights else "embed both with the same `embedder=`"
            raise FacecliError(f"{source}: embeddings from {other} cannot be compared with those from {self}; {hint}")

    def __str__(self) -> str:
        return f"embedder {self.name} ({self.checksum[:8]})" if self.checksum else f"embedder {self.name}"
