"""The pipeline stage that aligns faces and computes their embeddings."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import cast
from zlib import crc32

import cv2
import numpy as np

from facecli.augmentation.geometric import sample_similarity_transform
from facecli.augmentation.photometric import jitter_color
from facecli.core import transforms
from facecli.core.records import Array, Faces
from facecli.embedding.alignment import Preprocessing
from facecli.embedding.embedder import Embedder
from facecli.embedding.lookup import find_embedder
from facecli.embedding.quality import estimate_quality, measure_sharpness
from facecli.io.images import LazyImage
from facecli.landmarks.predictor import FACE5
from facecli.runtime.stages import Stage

CROP_BATCH_SIZE = 32


@dataclass(frozen=True)
class EmbeddingStage(Stage):
    """Aligns each face and runs the embedder on the crops."""

    embedder: str | None = None  # a name or a file; None is the default embedder
    flip: bool = False  # whether to average with the embedding of the mirrored crop
    exact: bool = False  # whether to run the network in floats
    aligned: bool = False  # whether each image is an aligned crop
    seed: int = 0  # of the augmentation of copies

    def load(self) -> Embedder:
        return find_embedder(self.embedder)

    def describe(self, device: str) -> str:
        embedder = self.load()
        landmark_model = embedder.preprocessing.refine and FACE5.describe(device)
        dimensions = embedder.get_dimension_count(device, exact=self.exact)
        flags = f"{self.flip}, {self.aligned}, {self.exact}"
        return f"({embedder.spec.to_cache_key()}, {dimensions}, {landmark_model!r}, {flags})"

    def __call__(self, images: Sequence[LazyImage], faces: Sequence[Faces], device: str) -> list[Faces]:
        if self.aligned:
            faces = [
                image_faces
                if image_faces is not None and image_faces.copy.any()
                else Faces.of(transforms.get_image_box(image.size))
                for image, image_faces in zip(images, cast("Sequence[Faces | None]", faces), strict=True)
            ]
        if not any(faces):
            return list(faces)
        embedder = self.load()
        embeddings = []
        sharpnesses = list[float]()
        for crops in batched(
            self._iterate_crops(embedder.preprocessing, images, faces, device), CROP_BATCH_SIZE, strict=False
        ):
            embeddings.append(self._embed(embedder, np.array(crops), device))
            sharpnesses += map(measure_sharpness, crops)
        columns = {"embedding": np.concatenate(embeddings), "sharpness": np.array(sharpnesses, np.float32)}
        columns["quality"] = estimate_quality(embedder.calibration, columns["embedding"], columns["sharpness"])
        end_indices = np.cumsum(list(map(len, faces))).tolist()
        return [
            image_faces.replace_columns(
                **{name: column[end - len(image_faces) : end] for name, column in columns.items()}
            )
            for image_faces, end in zip(faces, end_indices, strict=True)
        ]

    def _embed(self, embedder: Embedder, crops: Array, device: str) -> Array:
        embeddings = embedder.embed(crops, device, exact=self.exact)
        return (
            (embeddings + embedder.embed(crops[:, :, ::-1], device, exact=self.exact)) / 2 if self.flip else embeddings
        )

    def _iterate_crops(
        self, preprocessing: Preprocessing, images: Sequence[LazyImage], faces: Sequence[Faces], device: str
    ) -> Iterator[Array]:
        size = preprocessing.size
        face_images = [image for image, image_faces in zip(images, faces, strict=True) for _ in range(len(image_faces))]
        all_faces = Faces.of(
            np.concatenate([image_faces.box for image_faces in faces]),
            points=np.concatenate([image_faces.points for image_faces in faces if image_faces]),
            copy=np.concatenate([image_faces.copy for image_faces in faces]),
        )
        if self.aligned:
            alignments = [transforms.make_crop_transform(box, size) for box in all_faces.box]
        else:
            alignments = preprocessing.compute_batch_alignments(face_images, all_faces, device)
        for image, alignment, copy in zip(face_images, alignments, all_faces.copy, strict=True):
            crop = image.crop(alignment, size)
            if copy:
                rng = np.random.default_rng([self.seed, crc32(crop.data), copy])
                crop = _make_augmented_crop(image, alignment, size, rng)
            yield crop


def _make_augmented_crop(image: LazyImage, alignment: Array, size: int, rng: np.random.Generator) -> Array:
    pose = sample_similarity_transform(
        rng, size, rotation_std=2.5, log_scale_std=0.02, translation_std=0.012, mirror=rng.random() < 0.6
    )
    crop = jitter_color(rng, image.crop(pose @ alignment, size), 0.35)
    return cv2.GaussianBlur(crop, (0, 0), size * rng.uniform(0.003, 0.007)) if rng.random() < 0.3 else crop
