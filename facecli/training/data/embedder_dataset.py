"""The augmented crops that an embedder is trained on, and their target embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from facecli.augmentation.degradation import degrade_aligned_crop
from facecli.augmentation.geometric import sample_similarity_transform
from facecli.augmentation.photometric import jitter_color
from facecli.core import transforms
from facecli.core.cache_keys import compute_digest
from facecli.core.errors import FacecliError
from facecli.core.records import Array, Faces
from facecli.detection.stage import DetectionStage
from facecli.embedding.lookup import find_embedder
from facecli.embedding.stage import EmbeddingStage
from facecli.io.images import LazyImage, encode_image
from facecli.runtime.batch_runner import BatchRunner
from facecli.training.data.face_sources import Columns, FaceSources

CROP_MARGIN = 8  # pixels that are stored around a crop, so that it can be shifted
DEGRADED_FRACTION = 0.55
NON_FACE_FRACTION = 0.015


def crop_training_faces(
    sources: Sequence[Path],
    images: Path | None,
    detection_stage: DetectionStage,
    student: str,
    teacher: str | None,
    runner: BatchRunner,
) -> Columns:
    """Return the columns `jpeg`, `points`, `identity`, `teacher` (an embedding) and `digest` (of the image).

    Without a teacher, the student's own embedding is used.
    """
    if find_embedder(student).weights.load_backbone() is None:
        raise FacecliError(
            f"{student}: this network cannot be trained; start from a bundled embedder, EdgeFace or esp-mbf"
        )
    EmbeddingStage(teacher or student).describe(runner.device)  # loads it once, for all the workers
    face_sources = FaceSources(sources, images, detection_stage, not teacher, find_embedder(teacher or student).spec)
    faces = face_sources.collect_columns(_CropExtractor(student, teacher or student, runner.device), runner)
    if len(set(faces["identity"])) < 2 and (not teacher or len(faces["identity"]) < 2):
        raise FacecliError(f"{sources[0]}: training needs two labeled identities, or two faces and a `teacher=`")
    return faces


@dataclass(frozen=True)
class _CropExtractor:
    """Aligns each face for the student, and runs the teacher on it unless its embedding was stored."""

    student: str
    teacher: str
    device: str

    def __call__(self, image: LazyImage, faces: Faces) -> Columns:
        preprocessing = find_embedder(self.student).preprocessing
        alignments = transforms.make_translation(CROP_MARGIN, CROP_MARGIN) @ preprocessing.compute_alignments(
            image, faces, self.device
        )
        crops = [encode_image(image.crop(alignment, preprocessing.size + 2 * CROP_MARGIN)) for alignment in alignments]
        if not faces.embedding.shape[1]:
            (faces,) = EmbeddingStage(self.teacher)([image], [faces], self.device)
        return {
            "jpeg": np.array(crops, object),
            "points": transforms.transform_points(faces.points, alignments),
            "teacher": faces.embedding,
            "digest": np.repeat(compute_digest(image.content or b"".join(crops)), len(faces)),
        }


@dataclass(frozen=True)
class EmbedderDataset:
    encoded_crops: Array  # each face's aligned crop, with its margin
    landmarks: Array  # N×5×2, in that crop's pixels
    targets: Array  # (N, D): the embeddings that the student should give
    identity_indices: Array  # each face's class, or -1
    size: int

    def get_batch(self, rows: Array, rng: np.random.Generator | None) -> dict[str, Array]:
        """Without `rng`, return validation samples, which are degraded too, the same way each time."""
        samples = [self._make_sample(row, rng or np.random.default_rng(row)) for row in rows]
        images, is_face = map(np.array, zip(*samples, strict=True))
        return {
            "image": images,
            "target": self.targets[rows] * is_face[:, None],
            "identity": np.where(is_face, self.identity_indices[rows], -1).astype(np.int32),
        }

    def get_clean_crop(self, row: int) -> Array:
        return self._decode_crop(row)[CROP_MARGIN:-CROP_MARGIN, CROP_MARGIN:-CROP_MARGIN]

    def get_degraded_crop(self, row: int) -> Array:
        return degrade_aligned_crop(
            np.random.default_rng(row), self.get_clean_crop(row), self.landmarks[row] - CROP_MARGIN
        )

    def _decode_crop(self, row: int) -> Array:
        return np.asarray(cv2.imdecode(np.frombuffer(self.encoded_crops[row], np.uint8), cv2.IMREAD_COLOR_RGB))

    def _make_sample(self, row: int, rng: np.random.Generator) -> tuple[Array, bool]:
        crop = self._decode_crop(row)
        margin_offset = transforms.make_translation(-CROP_MARGIN, -CROP_MARGIN)
        if rng.random() < NON_FACE_FRACTION:  # the target of a false or upside-down detection is the zero vector
            rotation = transforms.make_centered_similarity(self.size, rng.uniform(75, 285), rng.uniform(1, 3))
            return transforms.warp_image(crop, rotation @ margin_offset, self.size), False
        is_degraded = rng.random() < DEGRADED_FRACTION
        jitter = 1.0 if is_degraded else 0.4  # landmarks are less accurate on a degraded face
        pose = sample_similarity_transform(
            rng,
            self.size,
            rotation_std=2.5 * jitter,
            log_scale_std=0.04 * jitter,
            translation_std=0.015 * jitter,
            mirror=rng.random() < 0.5,
        )
        image = cv2.warpAffine(crop, (pose @ margin_offset)[:2], (self.size, self.size), flags=cv2.INTER_CUBIC)
        if not is_degraded:
            return jitter_color(rng, image, 0.3), True
        landmarks = transforms.transform_points(self.landmarks[row], pose @ margin_offset)
        return degrade_aligned_crop(
            rng, image, landmarks if landmarks[0, 0] < landmarks[1, 0] else landmarks[[1, 0, 2, 4, 3]]
        ), True
