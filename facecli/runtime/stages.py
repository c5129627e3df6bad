"""The interfaces of pipeline stages, such as detection and embedding.

A stage takes a batch of images and their faces, and no paths, so files and in-memory arrays share one pipeline.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import cast

from facecli.core.records import Array, Faces
from facecli.core.tracks import Tracks
from facecli.io.images import LazyImage
from facecli.io.videos import Frame


class Stage(ABC):
    """One operation on faces. It must be picklable, so it holds its model's name and not the model."""

    @abstractmethod
    def __call__(self, images: Sequence[LazyImage], faces: Sequence[Faces], device: str, /) -> list[Faces]:
        """Return the updated `faces` of each of `images`. A result must not depend on the batch's other images."""

    @abstractmethod
    def describe(self, device: str) -> str:
        """Load the model, and return a string of everything that the result depends on, for the cache key."""


class PerImageStage(Stage):
    """A stage that does not benefit from batching."""

    @abstractmethod
    def apply(self, image: LazyImage, faces: Faces, device: str, /) -> Faces:
        """Return the updated `faces` of `image`."""

    def __call__(self, images: Sequence[LazyImage], faces: Sequence[Faces], device: str, /) -> list[Faces]:
        return [self.apply(image, image_faces, device) for image, image_faces in zip(images, faces, strict=True)]


class VideoStage(ABC):
    """An operation on a video, whose frames depend on each other. It must be picklable, like `Stage`."""

    @abstractmethod
    def detect_segment(self, frames: Iterable[Frame], device: str) -> dict[str, Array]:
        """Return the detections in `frames`, one segment of the video, as named arrays."""

    @abstractmethod
    def link_segments(self, segments: Iterable[Mapping[str, Array]], device: str) -> Tracks:
        """Return the video's tracks. `segments` holds the results of `detect_segment`, in time order."""

    @abstractmethod
    def describe(self, device: str) -> str:
        """Load the models, and return a string of everything that the result depends on, for the cache key."""


def run_stages(
    stages: Sequence[Stage], images: Sequence[LazyImage], faces: Sequence[Faces | None], device: str
) -> list[Faces]:
    """Apply `stages` in order, and return the faces of each of `images`.

    An entry of `faces` is None if no input gave that image's faces. The first stage must then
    accept None. Each stage processes all images before the next starts, so its weights stay in the CPU cache.
    """
    results = cast("Sequence[Faces]", faces)
    for stage in stages:
        results = stage(images, results, device)
    return list(results)
