"""The base class of detectors, and their per-image configuration."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from facecli.core.records import Faces
from facecli.io.images import LazyImage


@dataclass(frozen=True)
class DetectorConfig:
    threshold: float
    min_face: float  # in pixels of the source image
    scale_step: float  # between the levels of an image pyramid, below 1
    stride: int  # of the sliding window, in pixels of the pyramid level
    proposals: str  # "sliding-window" or "selective-search"
    # A detector may also return detections from this probability up to `threshold`, if they cost no extra time:
    candidate_threshold: float = 1.0


class Detector(ABC):
    checksum: str
    threshold: float
    curve_threshold = 0.02  # for a precision-recall curve; a lower one adds time and almost no recall
    retry_threshold: float  # for the retry on an image that is known to contain a face
    upright_confidence: float | None  # a probability that upright faces reach and rotated ones do not; None if unknown
    min_face: int  # in pixels; the default, which `DetectionStage` raises for large images

    @abstractmethod
    def detect(self, image: LazyImage, config: DetectorConfig, /) -> Faces:
        """Return the faces in `image` that reach `config.threshold`, in the pixels of the full-size image."""

    def detect_batch(self, images: Sequence[LazyImage], configs: Sequence[DetectorConfig], /) -> list[Faces]:
        """Return what `detect` returns for each of `images`. A detector overrides it if a batch is faster."""
        return list(map(self.detect, images, configs, strict=True))
