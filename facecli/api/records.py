"""Embedded faces, as the API returns and accepts them."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from facecli.api.arguments import MAX_EMBEDDING_VALUE, FilePath, check_matrix, check_optional_path
from facecli.core.embedder_spec import EmbedderSpec
from facecli.core.errors import FacecliError
from facecli.core.records import Faces
from facecli.embedding.embedder import Embedder
from facecli.embedding.lookup import find_embedder

_dimension_counts: dict[str, int] = {}  # by the checksum of the embedder's weights


@dataclass(frozen=True)
class EmbeddedFaces(Faces):
    """Faces with the `spec` of their embedder, so that embeddings of different embedders are never compared."""

    spec: EmbedderSpec

    @classmethod
    def from_embeddings(cls, embeddings: ArrayLike, embedder: FilePath | None = None) -> Self:
        """Wrap one stored vector, or N of them, that `embedder` made. Each is the main face of its own image."""
        model = find_embedder(check_optional_path("embedder", embedder))
        matrix = check_matrix("embeddings", embeddings, get_dimension_count(model), MAX_EMBEDDING_VALUE)
        faces = Faces.of(np.full((len(matrix), 4), np.nan), embedding=matrix, number=np.zeros(len(matrix)))
        return cls(**copy_faces(faces).columns, spec=model.spec)


def get_dimension_count(embedder: Embedder) -> int:
    """Return the length of the embeddings of `embedder`, which takes one run of its network per process."""
    if embedder.checksum not in _dimension_counts:
        _dimension_counts[embedder.checksum] = embedder.get_dimension_count()
    return _dimension_counts[embedder.checksum]


def copy_faces(faces: Faces) -> Faces:
    """Return `faces` with writable arrays of their own. Default columns are shared and read-only."""
    return Faces(**{name: column.copy() for name, column in faces.columns.items()})


def check_embedded(
    parameter: str, faces: Faces, spec: EmbedderSpec | None, dimension_count: int | None
) -> EmbeddedFaces:
    """Return `faces`, which must have finite embeddings that match `spec` and `dimension_count`, where given."""
    if not isinstance(faces, EmbeddedFaces):
        raise FacecliError(f"`{parameter}=`: these faces have no embeddings; pass the result of embed(), or the image")
    (spec or faces.spec).require_match(faces.spec, f"`{parameter}=`")
    if faces:
        check_matrix(
            f"{parameter}.embedding", faces.embedding, dimension_count or faces.embedding.shape[-1], MAX_EMBEDDING_VALUE
        )
    return faces
