"""The embeddings of a collection of images, with one row per face."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from facecli.core.embedder_spec import EmbedderSpec
from facecli.core.records import OK, Array, Faces, MediaItem


@dataclass(frozen=True)
class Embeddings:
    """N embedded faces, with `path` and `cache_key` of shape (N,). `faceless_items` lists the items without a face."""

    spec: EmbedderSpec
    path: Array
    cache_key: Array
    faces: Faces
    faceless_items: list[MediaItem]

    @classmethod
    def of(cls, spec: EmbedderSpec, items: Iterable[MediaItem]) -> Self:
        """Concatenate the faces of `items`, which were embedded as `spec` describes."""
        items = list(items)
        item_per_face = [item for item in items for _ in range(len(item.detections))]
        return cls(
            spec,
            np.array([item.path for item in item_per_face], object),
            np.array([item.cache_key for item in item_per_face], object),
            Faces.concat([item.detections for item in items]),
            [item for item in items if not item.faces],
        )

    def __len__(self) -> int:
        return len(self.path)

    def __getitem__(self, indices: Array) -> Self:
        return replace(self, path=self.path[indices], cache_key=self.cache_key[indices], faces=self.faces[indices])

    def drop_augmented(self) -> Self:
        """Return the rows that are not augmented copies."""
        return self[self.faces.copy == 0] if self.faces.copy.any() else self

    def iterate_media_items(self) -> Iterator[MediaItem]:
        """Yield one item per path, in order of first occurrence, and then `faceless_items`."""
        indices_by_path = defaultdict(list)
        for index, path in enumerate(self.path):
            indices_by_path[path].append(index)
        for path, indices in indices_by_path.items():
            yield MediaItem(path, "", self.faces[indices], OK, self.cache_key[indices[0]])
        yield from self.faceless_items
