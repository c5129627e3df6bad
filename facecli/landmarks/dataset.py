"""Landmark data sets, from an LMDB or from Kaggle's files, behind one interface."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import cv2
import numpy as np

from facecli.core import boxes, transforms
from facecli.core.records import Array, Faces, MediaItem, Transform
from facecli.core.serialization import deserialize_record
from facecli.io.datasets import kaggle
from facecli.io.datasets.sample_store import SampleStore, is_store
from facecli.io.paths import PathResolver
from facecli.landmarks.scheme import Scheme, load_scheme


@dataclass(frozen=True)
class Sample:
    """A face crop with its box and landmarks, both in crop pixels."""

    image: Array  # RGB or grayscale
    box: Array
    landmarks: Array  # K×2; NaN where not labeled
    path: str
    face: int
    crop_to_image: Transform  # from the crop to the source image
    label: str = ""

    def to_media_item(self, landmarks: Array) -> MediaItem:
        """Return the sample with the K×2 `landmarks`, transformed from crop pixels to source image pixels."""
        faces = Faces.of(self.box, points=[landmarks], number=[self.face])
        return MediaItem(self.path, faces=transforms.transform_faces(faces, self.crop_to_image))


class Dataset(Protocol):
    scheme: Scheme
    size: int
    is_grayscale: bool
    crop_scale: float  # the size of the network's input region, relative to the face's box
    group_ids: Array  # (N,): an ID that the samples of one source image share
    is_augmented: Array

    def __getitem__(self, index: int, /) -> Sample: ...

    def get_mean_image(self) -> Array: ...


def is_dataset(path: Path) -> bool:
    return is_store(path) or kaggle.is_keypoints(path)


def open_dataset(path: Path) -> Dataset:
    return KaggleDataset(path) if kaggle.is_keypoints(path) else StoreDataset(path)


def iterate_original_samples(dataset: Dataset) -> Iterator[Sample]:
    return (dataset[index] for index in np.flatnonzero(~dataset.is_augmented).tolist())


class StoreDataset:
    def __init__(self, path: Path) -> None:
        self._store = SampleStore(path)
        self._resolver = PathResolver(path)
        record = self._store.metadata
        self.scheme = deserialize_record(Scheme, record["scheme"])
        self.size = int(record["size"])
        self.is_grayscale = bool(record["grey"])
        self.crop_scale = min(1.25, 1 + 2 * float(record["margin"]))
        group_id_by_path: dict[str, int] = {}
        stored = (self._store[index] for index in range(len(self._store)))
        self.group_ids, augmented = np.array(
            [(group_id_by_path.setdefault(sample.path, len(group_id_by_path)), sample.augmented) for sample in stored]
        ).T
        self.is_augmented = augmented.astype(bool)

    def __getitem__(self, index: int) -> Sample:
        stored = self._store[index]
        image = cv2.imdecode(
            np.frombuffer(stored.jpeg, np.uint8), cv2.IMREAD_GRAYSCALE if self.is_grayscale else cv2.IMREAD_COLOR_RGB
        )
        box = np.array(stored.crop_box)
        landmarks = box[:2] + np.array(stored.landmarks) * boxes.get_box_sizes(box)
        path = self._resolver.resolve(stored.path)
        return Sample(np.asarray(image), box, landmarks, path, stored.face, np.array(stored.to_image), stored.label)

    def get_mean_image(self) -> Array:
        return self._store.read_mean_image()


class KaggleDataset:
    """Kaggle's Facial Keypoints data. Its samples have no source images, so their paths are FILE#ID."""

    size = kaggle.IMAGE_SIZE
    is_grayscale = True
    crop_scale = 1.0

    def __init__(self, path: Path) -> None:
        self._path = path
        self._data = kaggle.read_keypoints(path)
        self.scheme = load_scheme(len(kaggle.KEYPOINT_NAMES))
        self.group_ids = self._data.image_id
        self.is_augmented = np.zeros(len(self.group_ids), bool)

    def __getitem__(self, index: int) -> Sample:
        box = transforms.get_image_box((self.size, self.size))
        name = f"{self._path}#{self.group_ids[index]}"
        return Sample(self._data.image[index], box, self._data.landmarks[index], name, 0, np.eye(3))

    def get_mean_image(self) -> Array:
        return self._data.image.mean(axis=0, dtype=np.float32)


def parse_image_id(path: str) -> str:
    return path.rpartition("#")[2]
