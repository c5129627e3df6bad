"""The records that pass between all stages, and the type aliases of their arrays.

Coordinates are pixels in the upright image, with (0, 0) at the center of the top-left pixel.
"""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from facecli.core.serialization import select_field_values, stored_as

type Array = NDArray[Any]
type Pixels = Array  # H×W×3, uint8, RGB
type Boxes = Array  # N×4: min_x, min_y, max_x, max_y
type Landmarks = Array  # N×K×2: x, y
type EmbeddingMatrix = Array  # N×D
type Transform = Array  # 3×3, affine, on homogeneous pixel coordinates

# Values of the `status` column.
OK = "ok"
NO_FACE = "no face"
UNREADABLE = "unreadable"
LOW_QUALITY = "low quality"
IGNORED = "ignored"
UNKNOWN = "unknown"

# Values of `Label.verdict`.
YES = "yes"
NO = "no"
IGNORE = "ignore"

TIME_TOLERANCE_SECONDS = 0.004  # times are rounded in tables, and stored as float32

_COLUMN_DTYPES: dict[str, Any] = {  # others: float32
    "number": np.int32,
    "copy": np.int32,
    "label": object,
    "is_whole_image": bool,
    "capture_time": "datetime64[s]",
}


@dataclass(frozen=True)
class Faces:
    """N faces, one array per column. In a video, a face is a track: one continuous appearance of an identity."""

    box: Boxes = field(metadata=stored_as("box"))  # NaN where an input row gave no box; see `has_box`
    prob: Array = field(metadata=stored_as("prob"))  # detection confidence, from 0 to 1
    points: Landmarks = field(metadata=stored_as("points"))  # NaN where a landmark is missing
    number: Array = field(metadata=stored_as("number"))  # index within the image; 0 is the main face
    label: Array  # "" if unlabeled; not cached, because a label does not depend on the pixels
    copy: Array = field(metadata=stored_as("copy"))  # 0 for an original face, 1, 2, … for its augmented copies
    sharpness: Array = field(metadata=stored_as("sharpness"))  # NaN until the face is embedded
    quality: Array = field(metadata=stored_as("quality"))  # from 0 to 1; NaN until the face is embedded
    embedding: EmbeddingMatrix = field(metadata=stored_as("embedding"))  # D is 0 until the face is embedded
    # N×3: a track's start time, its end time, and the time of the frame that `box` refers to; NaN in an image:
    seconds: Array = field(metadata=stored_as("seconds"))
    is_whole_image: Array  # True if nothing was detected and `box` is the whole image; files store it as `prob` 0
    # The camera's local time if the file records that, or else UTC; NaT if unknown. It may come from a sidecar, so it
    # is not cached by content:
    capture_time: Array

    @classmethod
    def of(cls, box: ArrayLike = (), **columns: ArrayLike) -> Self:
        """Build the record from `box`, shape (N, 4), and any other `columns`. Omitted columns get their defaults."""
        boxes = np.asarray(box, np.float32).reshape(-1, 4)
        return cls(box=boxes, **_make_default_columns(len(boxes)) | _cast_columns(columns))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Self:
        """Build the record from the stored `arrays` that `serialize_record` returned. Other keys are ignored."""
        columns = select_field_values(cls, arrays)
        if "prob" in columns:
            columns["is_whole_image"] = np.equal(columns["prob"], 0)
        return cls.of(**columns)

    @classmethod
    def concat(cls, parts: Sequence[Faces]) -> Self:
        """Concatenate `parts`. Empty parts are skipped, so their K and D need not match."""
        columns = [part.columns for part in parts if len(part)]
        if len(columns) < 2:
            return cls(**columns[0]) if columns else cls.of()
        return cls(**{name: np.concatenate([part[name] for part in columns]) for name in columns[0]})

    @property
    def columns(self) -> dict[str, Array]:
        return {name: getattr(self, name) for name in Faces.__match_args__}

    def __len__(self) -> int:
        return len(self.box)

    def __getitem__(self, indices: Any) -> Self:
        """Select faces by a slice, a mask or a list of `indices`. A single index gives a record of length 1."""
        indices = [indices] if isinstance(indices, int | np.integer) else indices
        return type(self)(**vars(self) | {name: column[indices] for name, column in self.columns.items()})

    def replace_columns(self, **columns: ArrayLike) -> Self:
        """Return a shallow copy with `columns` replaced."""
        return type(self)(**vars(self) | _cast_columns(columns))

    @property
    def identity(self) -> Array:
        """Each face's identity: its label, or "" if the label is `unknown`."""
        return np.array(["" if label.casefold() == UNKNOWN else label for label in self.label], object)

    @property
    def has_box(self) -> Array:
        """N booleans, False for an input row that gave no box."""
        return np.asarray(np.isfinite(self.box).all(axis=1))

    @property
    def size(self) -> Array:
        """The length of each box's longer side, in pixels."""
        return (self.box[:, 2:] - self.box[:, :2]).max(axis=1)

    @property
    def time(self) -> Array:
        """The time of the frame that each box refers to, in seconds."""
        return self.seconds[:, 2]

    def is_absent_at(self, time: float | Array) -> Array:
        """Return a mask of the tracks whose interval excludes `time`, in seconds. It is False for an image's faces."""
        return (time < self.seconds[:, 0] - TIME_TOLERANCE_SECONDS) | (
            time > self.seconds[:, 1] + TIME_TOLERANCE_SECONDS
        )


def _cast_columns(columns: Mapping[str, ArrayLike]) -> dict[str, Array]:
    arrays = {name: np.asarray(values, _COLUMN_DTYPES.get(name, np.float32)) for name, values in columns.items()}
    if "label" in arrays and not "".join(arrays["label"]).isascii():
        arrays["label"] = np.array(list(map(normalize_name, arrays["label"])), object)
    return arrays


def normalize_name(name: str) -> str:
    """Return `name` in Unicode NFC. macOS decomposes accents, and both forms must denote one identity."""
    return unicodedata.normalize("NFC", name)


@lru_cache(maxsize=64)
def _make_default_columns(face_count: int) -> dict[str, Array]:
    """Return the default columns for `face_count` faces. Records share the arrays, so they are read-only."""
    columns = _cast_columns(
        {
            "prob": np.ones(face_count),
            "points": np.full((face_count, 5, 2), np.nan),
            "number": np.arange(face_count),
            "label": np.full(face_count, ""),
            "copy": np.zeros(face_count),
            "sharpness": np.full(face_count, np.nan),
            "quality": np.full(face_count, np.nan),
            "embedding": np.empty((face_count, 0)),
            "seconds": np.full((face_count, 3), np.nan),
            "is_whole_image": np.zeros(face_count),
            "capture_time": np.full(face_count, "NaT"),
        }
    )
    for column in columns.values():
        column.flags.writeable = False
    return columns


@dataclass(frozen=True)
class Label:
    """One user annotation of one face: it confirms `name`, rejects `name`, or ignores the face."""

    name: str
    box: tuple[float, ...] | None = None
    face: int = 0  # the face's index within the image; used only if `box` is None
    verdict: str = YES
    time: float | None = None  # in a video, the time in seconds of the frame that `box` refers to

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", normalize_name(self.name))


@dataclass(frozen=True)
class MediaItem:
    """An image or video file, with the results so far. `faces` is None until they are detected or read from a table."""

    path: str  # absolute, or relative to the working directory
    label: str = ""  # the main face's label
    faces: Faces | None = None
    status: str = OK
    cache_key: str = ""  # digest of the file's content and of the settings that produced `faces`
    labels: tuple[Label, ...] = ()  # applied after detection; they override all other labels
    # The directory whose name is the main face's label, while it is undecided whether that name is an identity:
    label_directory: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "label", normalize_name(self.label))

    @property
    def detections(self) -> Faces:
        """`faces`, or an empty record if it is None."""
        return Faces.of() if self.faces is None else self.faces

    @property
    def is_unreadable(self) -> bool:
        return self.status.startswith(UNREADABLE)
