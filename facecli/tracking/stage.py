"""The tracking stage. Embeddings separate identities that cross or replace each other."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from facecli.core.records import Array
from facecli.core.tracks import Tracks
from facecli.detection.stage import DetectionStage
from facecli.embedding.stage import EmbeddingStage
from facecli.io.videos import Frame
from facecli.landmarks.predictor import MissingLandmarkStage
from facecli.recognition.impostor_model import compute_score_per_decade, get_verification_threshold
from facecli.recognition.similarity import compute_squared_distances, squared_distance_to_score, to_metric_space
from facecli.runtime.stages import Stage, VideoStage
from facecli.tracking.config import TrackerConfig

# The tracker is imported on first use, because SciPy takes longer to import than a photo takes to process.
if TYPE_CHECKING:
    from facecli.tracking.tracker import Tracker
    from facecli.tracking.video_detector import VideoDetector

LOW_THRESHOLD_FRACTION = 0.5  # of the detector's threshold; a detection above it can extend a track
ASSOCIATION_EMBEDDER = "faceid-small"  # for commands whose output has no embeddings


@dataclass(frozen=True)
class TrackingStage(VideoStage):
    detection_stage: DetectionStage
    # With None, faces are tracked by position alone.
    embedding_stage: EmbeddingStage | None = field(default_factory=lambda: EmbeddingStage(ASSOCIATION_EMBEDDER))
    extra_stages: Sequence[Stage] = ()
    config: TrackerConfig = field(default_factory=TrackerConfig)

    def describe(self, device: str) -> str:
        detector = self._build_video_detector(device)
        descriptions = (
            stage.describe(device)
            for stage in (detector.detection_stage, *detector.embedding_stages, *detector.extra_stages)
        )
        config = self.config
        # Stored cache keys describe the default config by these two values.
        settings = [config.detection_interval, config.min_hits] if config == TrackerConfig() else [config]
        return repr([*settings, *descriptions])

    def detect_segment(self, frames: Iterable[Frame], device: str) -> dict[str, Array]:
        return self._build_video_detector(device).detect_segment(frames, self._build_tracker(device))

    def link_segments(self, segments: Iterable[Mapping[str, Array]], device: str) -> Tracks:
        from facecli.tracking.segment_linker import link_segments

        return link_segments(self._build_tracker(device), segments)

    def _build_tracker(self, device: str) -> Tracker:
        from facecli.tracking.tracker import Tracker

        return Tracker(self.config, self._compute_similarities, self.detection_stage.get_effective_threshold(device))

    def _build_video_detector(self, device: str) -> VideoDetector:
        from facecli.tracking.video_detector import VideoDetector

        confidence_threshold = self.detection_stage.get_effective_threshold(device)
        detection_stage = replace(
            self.detection_stage,
            threshold=LOW_THRESHOLD_FRACTION * confidence_threshold,
            expect_face=False,
            whole_image_fallback=False,
        )
        embedding_stages: list[Stage] = []
        dimensions = 0
        if self.embedding_stage:
            embedding_stages = [MissingLandmarkStage(), replace(self.embedding_stage, aligned=False)]
            dimensions = self.embedding_stage.load().get_dimension_count(device, exact=self.embedding_stage.exact)
        return VideoDetector(
            detection_stage,
            embedding_stages,
            dimensions,
            self.extra_stages,
            device,
            self.config.detection_interval,
            confidence_threshold,
        )

    def _compute_similarities(self, first: Array, second: Array) -> Array:
        """Return the N×M similarities of two sets of embeddings, in decades of FMR above the verification threshold."""
        assert self.embedding_stage  # without it, no face has an embedding to compare
        spec = self.embedding_stage.load().spec
        squared_distances = compute_squared_distances(to_metric_space(spec, first), to_metric_space(spec, second))
        scores = squared_distance_to_score(spec, squared_distances)
        return (scores - get_verification_threshold(spec)) / compute_score_per_decade(spec)
