"""A verification pair and its result."""

import math
from dataclasses import dataclass, field

from facecli.core.records import OK
from facecli.core.serialization import stored_as


@dataclass(frozen=True)
class ComparedFace:
    """The face of an image that was compared."""

    face_count: int
    box: tuple[float, ...] | None  # of the main face; None if the image has no face


@dataclass(frozen=True)
class Pair:
    """Two image paths, the ground truth (`same`), and the decision (`match`). None means unlabeled or undecided."""

    first: str
    second: str
    same: bool | None = field(default=None, metadata=stored_as("same"))
    group: str = field(default="", metadata=stored_as("group"))
    fold: int | None = None
    score: float = field(default=math.nan, metadata=stored_as("score"))
    match: bool | None = field(default=None, metadata=stored_as("match"))
    status: str = field(default=OK, metadata=stored_as("status"))
    quality1: float = field(default=math.nan, metadata=stored_as("quality1"))
    quality2: float = field(default=math.nan, metadata=stored_as("quality2"))
    face1: ComparedFace | None = None  # None if the image was not read
    face2: ComparedFace | None = None
