"""The stages from an image to embeddings: detection, landmarks and embedding."""

from dataclasses import dataclass, replace

from facecli.detection.stage import DetectionStage
from facecli.embedding.stage import EmbeddingStage
from facecli.landmarks.predictor import MissingLandmarkStage
from facecli.runtime.stages import Stage


@dataclass(frozen=True)
class Pipeline:
    """The stages that every command and the Python API run to compute an image's embeddings."""

    detection_stage: DetectionStage
    embedding_stage: EmbeddingStage

    def get_stages(self) -> list[Stage]:
        return (
            [self.embedding_stage]
            if self.embedding_stage.aligned
            else [self.detection_stage, MissingLandmarkStage(), self.embedding_stage]
        )

    def with_face_required(self) -> Pipeline:
        """Return the pipeline with `expect_face` set, for photos that are known to contain a face."""
        return replace(self, detection_stage=replace(self.detection_stage, expect_face=True))
