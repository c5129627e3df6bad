"""Preprocessing of an embedder's input: face alignment and pixel normalization."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress

import numpy as np

from facecli.core import boxes, transforms
from facecli.core.records import Array, Faces, Transform
from facecli.core.serialization import stored_as
from facecli.io.images import LazyImage
from facecli.landmarks.predictor import FACE5

EYE_WEIGHTED_INDICES = [0, 0, 1, 1, 2, 3, 4]  # the eyes move least with expression
ARCFACE_SIZE = 112
ARCFACE = np.array([[38.2946, 51.6963], [73.5318, 51.5014], [56.0252, 71.7366], [41.5493, 92.3655], [70.7299, 92.2041]])


@dataclass(frozen=True)
class Preprocessing:
    size: int = field(metadata=stored_as("size"))  # the side of the square crop, in pixels
    # A network that takes floats gets (pixel - mean) / scale:
    mean: float | list[float] = field(metadata=stored_as("mean"))
    scale: float | list[float] = field(metadata=stored_as("scale"))
    channels: str = field(default="RGB", metadata=stored_as("channels"))
    # The five landmarks' positions in the crop; None crops the box:
    template: str | list[list[float]] | None = field(default=None, metadata=stored_as("template"))
    margin: float = field(default=0.0, metadata=stored_as("margin"))  # around the box, in box widths
    # Whether face5 refines the detector's landmarks first, after which the eyes have double weight:
    refine: bool = field(default=False, metadata=stored_as("refine"))

    def __post_init__(self) -> None:
        if self.channels not in ("RGB", "BGR"):
            raise ValueError('channels is "RGB" or "BGR"')
        if self.template not in (None, "arcface") and np.array(self.template, float).shape != (5, 2):
            raise ValueError('template is "arcface" or five [x, y] pairs')
        numbers = np.zeros(3) + self.mean + self.scale + self.margin
        if not isinstance(self.size, int) or not np.isfinite(numbers).all() or not np.all(self.scale):
            raise ValueError("size is a whole number, and mean and scale are one number or three")

    @property
    def template_landmarks(self) -> Array | None:
        """The template landmarks, shape (5, 2), in crop pixels, or None if the box is cropped."""
        if self.template == "arcface":
            return ARCFACE * self.size / ARCFACE_SIZE
        return None if self.template is None else np.array(self.template, float)

    @property
    def digest(self) -> str:
        """A hash that is equal for all equivalent notations of the same preprocessing."""
        template = () if self.template_landmarks is None else self.template_landmarks.ravel()
        normalization = [np.zeros(3) + self.mean, np.zeros(3) + self.scale]
        numbers = np.hstack([self.size, *normalization, template, self.margin, self.refine]).round(4)
        return hashlib.sha256(f"{self.channels}{numbers.tolist()}".encode()).hexdigest()[:16]

    def compute_alignments(self, image: LazyImage, faces: Faces, device: str = "cpu") -> Array:
        """Return the transform from `image` to each face's crop, shape (N, 3, 3)."""
        return np.reshape(self.compute_batch_alignments([image] * len(faces), faces, device), (-1, 3, 3))

    def compute_batch_alignments(self, images: Sequence[LazyImage], faces: Faces, device: str) -> list[Transform]:
        """Return the transform from each face's image to its crop. `images` has one entry per face."""
        template = self.template_landmarks
        if template is None:
            squares = boxes.to_square_boxes(faces.box, 1 + 2 * self.margin)
            return [transforms.make_crop_transform(square, self.size) for square in squares]
        landmarks = faces.points.astype(float)
        is_refined = np.isfinite(landmarks).all(axis=(1, 2)) & self.refine
        if is_refined.any():
            landmarks[is_refined] = FACE5.load(device).predict_batch(
                list(compress(images, is_refined)), faces.box[is_refined], landmarks[is_refined]
            )
        alignments = []
        for box, face_landmarks, is_face_refined in zip(faces.box, landmarks, is_refined, strict=True):
            indices = EYE_WEIGHTED_INDICES if is_face_refined else slice(None)
            alignment = transforms.fit_similarity(face_landmarks[indices], template[indices])
            alignments.append(transforms.make_crop_transform(box, self.size) if alignment is None else alignment)
        return alignments

    def normalize_crops(self, crops: Array) -> Array:
        """Convert uint8 RGB `crops`, shape (N, size, size, 3), to the network's float input, channels last."""
        ordered = crops if self.channels == "RGB" else crops[..., ::-1]
        return (ordered - np.array(self.mean, np.float32)) / np.array(self.scale, np.float32)
