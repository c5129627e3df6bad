"""The findings of a data set audit."""

import math
from dataclasses import dataclass
from enum import Enum
from typing import Self

from facecli.core.cache_keys import parse_digest
from facecli.core.embeddings import Embeddings
from facecli.core.records import OK


class FindingKind(Enum):
    """Each value is that of the `finding` column, and the name of the metric that counts it."""

    MISLABELED = "mislabeled"
    DUPLICATE = "duplicate"
    SAME_IDENTITY = "same_identity"
    OVERLAP = "overlap"
    NO_FACE = "no_face"
    LOW_QUALITY = "low_quality"


@dataclass(frozen=True)
class FaceLocation:
    """A face in a photo or video, or a file without a face, with its label."""

    path: str
    box: tuple[float, ...] = ()  # empty for the image's main face
    digest: str = ""
    time: float | None = None  # in a video, the frame's time in seconds
    label: str = ""

    @classmethod
    def from_row(cls, embeddings: Embeddings, index: int) -> Self:
        box = tuple(embeddings.faces.box[index])
        time = embeddings.faces.time[index]
        return cls(
            embeddings.path[index],
            box if all(map(math.isfinite, box)) else (),
            parse_digest(embeddings.cache_key[index]),
            None if math.isnan(time) else time,
            embeddings.faces.label[index],
        )


@dataclass(frozen=True)
class Finding:
    kind: FindingKind
    face: FaceLocation
    other: FaceLocation | None = None  # the face to compare it with
    score: float = math.nan  # a similarity in the embedder's units, or the quality of a low-quality face
    status: str = OK  # of the file
