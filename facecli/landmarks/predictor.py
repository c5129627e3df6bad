"""Landmark prediction, and its pipeline stages."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import cv2
import numpy as np

from facecli.core import transforms
from facecli.core.numeric import round_for_output
from facecli.core.records import Array, Boxes, Faces, Landmarks, MediaItem, Transform
from facecli.core.serialization import deserialize_record
from facecli.io.images import LazyImage, to_rgb
from facecli.io.model_file import ModelFile, read_model
from facecli.landmarks.cropping import denormalize_landmarks, make_landmark_crop_transform
from facecli.landmarks.scheme import Scheme
from facecli.runtime import model_registry
from facecli.runtime.onnx_session import OnnxSession
from facecli.runtime.stages import PerImageStage

if TYPE_CHECKING:
    from facecli.landmarks.dataset import Dataset, Sample

type TransformByIndex = dict[int, Transform]  # from image to crop, by the face's index in its batch


class LandmarkModel:
    def __init__(self, model: ModelFile, device: str = "cpu", name: object = "the landmark model") -> None:
        self.checksum = model.checksum
        self.scheme = deserialize_record(Scheme, model.settings["scheme"])
        self._size, self._crop_scale, self._is_grayscale = (model.settings[key] for key in ("size", "zoom", "grey"))
        self._template = model.arrays.get("template")
        self._bias = model.arrays.get("bias")
        self._five_landmark_template = None
        if self._template is not None and self.scheme.five_landmark_groups:
            self._five_landmark_template = self.scheme.to_five_landmarks(self._template)
        self._session = OnnxSession(model.graphs["points"], device, name)

    def predict(self, image: LazyImage, box: Array) -> Array:
        """Return the K×2 landmarks of the face in `box`, in the pixels of `image`."""
        return self.predict_batch([image], np.array([box]))[0]

    def predict_batch(
        self, images: Sequence[LazyImage], boxes: Boxes, five_landmarks: Landmarks | None = None
    ) -> Landmarks:
        """Return the landmarks, shape (N, K, 2), of N faces. `images` and `boxes` have one entry per face.

        A crop is aligned by its `five_landmarks`, shape (N, 5, 2), or else by a first prediction on its box.
        """
        alignments = {}
        if five_landmarks is not None:
            alignments = _fit_alignments(enumerate(five_landmarks), self._five_landmark_template)
        box_transforms = {
            index: make_landmark_crop_transform(box, self._crop_scale, self._size)
            for index, box in enumerate(boxes)
            if index not in alignments
        }
        landmarks = np.empty((len(boxes), self.scheme.landmark_count, 2))
        if box_transforms:
            landmarks[list(box_transforms)] = self._predict_crops(images, box_transforms)
            alignments |= _fit_alignments(((index, landmarks[index]) for index in box_transforms), self._template)
        if alignments:
            landmarks[list(alignments)] = self._predict_aligned(images, alignments)
        return landmarks

    def predict_sample(self, sample: Sample) -> Array:
        return self.predict(LazyImage(to_rgb(sample.image)), sample.box)

    def predict_dataset(self, dataset: Dataset) -> Iterator[MediaItem]:
        """Yield a prediction, in source image pixels, for each sample of `dataset` that is not augmented."""
        from facecli.landmarks.dataset import iterate_original_samples  # imports LMDB, which inference does not need

        for sample in iterate_original_samples(dataset):
            item = sample.to_media_item(self.predict_sample(sample))
            yield replace(
                item,
                faces=item.detections.replace_columns(
                    box=round_for_output(item.detections.box), points=round_for_output(item.detections.points)
                ),
            )

    def estimate_bias(self, samples: Iterable[Sample]) -> Array:
        """Return the mean of label minus prediction over `samples`, shape (K, 2), in template pixels."""
        residuals = [np.zeros((self.scheme.landmark_count, 2))]
        for sample in samples:
            landmarks = self.predict_sample(sample)
            if (
                self._template is not None
                and (transform := transforms.fit_similarity(landmarks, self._template)) is not None
            ):
                residuals.append((sample.landmarks - landmarks) @ transform[:2, :2].T)
        return np.nanmean(residuals, axis=0)

    def _predict_aligned(self, images: Sequence[LazyImage], alignments: TransformByIndex) -> Landmarks:
        """Predict on aligned crops. With a `bias`, average with the mirrored predictions, and add the bias."""
        landmarks = self._predict_crops(images, alignments)
        if self._bias is None:
            return landmarks
        mirror = transforms.make_centered_similarity(self._size, 0, 1, mirror=True)
        mirrored = self._predict_crops(images, {index: mirror @ alignment for index, alignment in alignments.items()})
        bias = self._bias @ np.linalg.inv([alignment[:2, :2] for alignment in alignments.values()]).mT
        return (landmarks + mirrored[:, self.scheme.mirror_indices]) / 2 + bias

    def _predict_crops(self, images: Sequence[LazyImage], to_crops: TransformByIndex) -> Landmarks:
        """Run the network on the crop under each of `to_crops`, and return the landmarks in image pixels.

        The crops run consecutively but singly: in one batch, a result's last digits would depend on the other crops.
        """
        crops = [images[index].crop(to_crop, self._size) for index, to_crop in to_crops.items()]
        if self._is_grayscale:
            crops = [cv2.cvtColor(crop, cv2.COLOR_RGB2GRAY)[..., None] for crop in crops]
        outputs = np.concatenate([self._session(crop[None])[0] for crop in crops])
        landmarks = denormalize_landmarks(outputs[:, : self.scheme.landmark_count], self._size)
        return transforms.transform_points(landmarks, np.linalg.inv(list(to_crops.values())))


def _fit_alignments(indexed_landmarks: Iterable[tuple[int, Array]], template: Array | None) -> TransformByIndex:
    """Return the similarity transform from each face's landmarks to `template`. Faces without a fit are omitted."""
    return {
        index: alignment
        for index, landmarks in indexed_landmarks
        if template is not None and (alignment := transforms.fit_similarity(landmarks, template)) is not None
    }


def load_landmark_model(name: str, device: str) -> LandmarkModel:
    path = model_registry.resolve_model_path(name, "landmarks")
    return LandmarkModel(read_model(path, "landmarks"), device, path)


@dataclass(frozen=True)
class LandmarkStage(PerImageStage):
    """Replaces the landmarks of each face with the predictions of `model`."""

    model: str

    def load(self, device: str) -> LandmarkModel:
        return model_registry.load_cached(load_landmark_model, self.model, device)

    def describe(self, device: str) -> str:
        return f"points by {self.load(device).checksum}"

    def apply(self, image: LazyImage, faces: Faces, device: str) -> Faces:
        five_landmarks = faces.points if faces.points.shape[1] == 5 else None
        landmarks = self.load(device).predict_batch([image] * len(faces), faces.box, five_landmarks)
        return faces.replace_columns(points=round_for_output(landmarks))


FACE5 = LandmarkStage("face5")


@dataclass(frozen=True)
class MissingLandmarkStage(PerImageStage):
    """Predicts five landmarks for each face that has only a box."""

    def describe(self, device: str) -> str:
        return "missing points by face5"

    def apply(self, image: LazyImage, faces: Faces, device: str) -> Faces:
        landmarks = faces.points.copy() if faces.points.shape[1] == 5 else np.full((len(faces), 5, 2), np.nan)
        is_missing = np.isnan(landmarks).any(axis=(1, 2)) & ~faces.is_whole_image
        if is_missing.any():
            landmarks[is_missing] = FACE5.apply(image, Faces.of(faces.box[is_missing]), device).points
        return faces.replace_columns(points=landmarks)
