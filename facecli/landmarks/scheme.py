"""Landmark schemes: the meaning of each landmark index. The built-in schemes are the files in `schemes/`."""

import tomllib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from facecli.core.errors import FacecliError
from facecli.core.records import Array
from facecli.core.serialization import deserialize_record, stored_as

SCHEME_DIRECTORY = Path(__file__).with_name("schemes")


@dataclass(frozen=True)
class Scheme:
    """The layout of a face's landmarks. Left and right are the image's. An empty field disables what depends on it."""

    landmark_count: int = field(metadata=stored_as("points"))
    # The index of each landmark in the mirror image:
    mirror_indices: list[int] = field(default_factory=list, metadata=stored_as("mirror"))
    # The two index lists whose centroids define the inter-ocular distance:
    eyes: list[list[int]] = field(default_factory=list, metadata=stored_as("eyes"))
    eye_distance: str = field(default="the scheme's eye points", metadata=stored_as("eye_distance"))
    # The five index lists whose centroids are the alignment landmarks:
    five_landmark_groups: list[list[int]] = field(default_factory=list, metadata=stored_as("five"))
    groups: dict[str, list[int]] = field(default_factory=dict, metadata=stored_as("groups"))

    def __post_init__(self) -> None:
        index_lists = [self.mirror_indices, *self.eyes, *self.five_landmark_groups, *self.groups.values()]
        if any(
            not isinstance(index, int) or not 0 <= index < self.landmark_count
            for indices in index_lists
            for index in indices
        ):
            raise ValueError(f"landmark indices must be integers from 0 to {self.landmark_count - 1}")
        if self.mirror_indices and [self.mirror_indices[index] for index in self.mirror_indices] != list(
            range(self.landmark_count)
        ):
            raise ValueError("mirror must list every landmark, and mirroring twice must be the identity")
        if len(self.eyes) not in (0, 2) or len(self.five_landmark_groups) not in (0, 5):
            raise ValueError("eyes must have 2 lists of landmark indices, and five must have 5")

    def to_five_landmarks(self, landmarks: Array) -> Array:
        """Reduce `landmarks`, shape (..., K, 2), to the five alignment landmarks, shape (..., 5, 2)."""
        return compute_group_centroids(landmarks, self.five_landmark_groups)


def compute_group_centroids(landmarks: Array, groups: list[list[int]]) -> Array:
    """Return the mean of `landmarks`, shape (..., K, 2), over each index list in `groups`: shape (..., G, 2)."""
    return np.stack([landmarks[..., group, :].mean(axis=-2) for group in groups], axis=-2)


def load_scheme(landmark_count: int, scheme_file: Path | None = None) -> Scheme:
    """Load `scheme_file`, or else the built-in scheme of `landmark_count`, or else a scheme with only that count."""
    path = scheme_file or SCHEME_DIRECTORY / f"{landmark_count}.toml"
    if scheme_file is None and not path.exists():
        return Scheme(landmark_count)
    try:
        scheme = deserialize_record(Scheme, tomllib.loads(path.read_text("utf-8-sig")))
    except (ValueError, TypeError, IndexError, AttributeError) as error:
        raise FacecliError(f"{path}: not a landmark scheme in TOML: {error}") from error
    if scheme.landmark_count != landmark_count:
        raise FacecliError(
            f"{path}: the scheme has {scheme.landmark_count} landmarks, but the data has {landmark_count}"
        )
    return scheme
