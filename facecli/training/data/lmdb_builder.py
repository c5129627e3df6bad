"""Building an LMDB of face crops from annotated images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np

from facecli.core import boxes, transforms
from facecli.core.errors import FacecliError
from facecli.core.records import Array, MediaItem
from facecli.core.serialization import serialize_record, stored_as
from facecli.io.datasets.landmark_annotations import read_landmarks
from facecli.io.datasets.sample_store import StoredSample, open_store_for_writing
from facecli.io.images import LazyImage, encode_image
from facecli.io.paths import make_relative_path
from facecli.landmarks.cropping import fill_missing_boxes, make_landmark_crop_transform
from facecli.landmarks.scheme import Scheme, load_scheme
from facecli.runtime.batch_runner import BatchRunner


@dataclass(frozen=True)
class CropRule:
    size: int = field(metadata=stored_as("size"))
    is_grayscale: bool = field(metadata=stored_as("grey"))
    margin: float = field(metadata=stored_as("margin"))  # on each side, in box widths
    quality: int = field(metadata=stored_as("quality"))
    mirror: bool = field(metadata=stored_as("mirror"))
    rotate: bool = field(metadata=stored_as("rotate"))
    mirror_rotate: bool = field(metadata=stored_as("mirror_rotate"))
    angles: tuple[float, ...] = field(metadata=stored_as("angles"))

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.size, self.size) if self.is_grayscale else (self.size, self.size, 3)

    @cached_property
    def variants(self) -> list[tuple[float, bool]]:
        """The (angle in degrees, is mirrored) of each sample of a face."""
        rotated = [(angle, False) for angle in self.angles if self.rotate]
        mirrored_rotated = [(angle, True) for angle in self.angles if self.mirror_rotate]
        mirrored = [(0.0, True)] if self.mirror else []
        return [(0.0, False), *mirrored, *rotated, *mirrored_rotated]

    @cached_property
    def variant_transforms(self) -> Array:
        """The transform from the upright crop to each variant, shape (V, 3, 3)."""
        return np.array(
            [transforms.make_centered_similarity(self.size, angle, mirror=mirror) for angle, mirror in self.variants]
        )


def read_annotations(
    sources: Sequence[Path], images: Path | None, *, five_points: bool, scheme_file: Path | None
) -> tuple[list[MediaItem], Scheme]:
    """Return the annotated images of `sources` and their common scheme, reduced to five landmarks if `five_points`."""
    items: list[MediaItem] = []
    for source in sources:
        source_items = read_landmarks(source, images)
        scheme = load_scheme(source_items[0].detections.points.shape[1], scheme_file)
        if five_points:
            if not scheme.five_landmark_groups:
                raise FacecliError(f"{source}: the scheme of {scheme.landmark_count} landmarks has no `five` key")
            source_items = [
                replace(
                    item, faces=item.detections.replace_columns(points=scheme.to_five_landmarks(item.detections.points))
                )
                for item in source_items
            ]
            scheme = load_scheme(5)
        if items and items[0].detections.points.shape[1] != scheme.landmark_count:
            raise FacecliError(
                f"{source}: {scheme.landmark_count} landmarks per face, unlike {sources[0]}; see `five_points=`"
            )
        items += source_items
    return items, scheme


def build_store(output: Path, items: list[MediaItem], scheme: Scheme, rule: CropRule, runner: BatchRunner) -> int:
    """Write the crops of `items` to the LMDB at `output`, and return the sample count."""
    if (rule.mirror or rule.mirror_rotate) and not scheme.mirror_indices:
        raise FacecliError(f"no mirror map is built in for {scheme.landmark_count} landmarks; give one with `scheme=`")
    pixel_sum = np.zeros(rule.shape)
    cropper = _SampleCropper(rule, scheme, output.parent.resolve())
    with open_store_for_writing(output) as store:
        for _, cropped in runner.map(cropper, items, _CroppedSamples.merge_pixel_sum):
            if cropped.pixel_sum is not None:
                pixel_sum += cropped.pixel_sum
            for serialized_sample in cropped.samples:
                store.add(serialized_sample)
        if not store.count:
            raise FacecliError(f"{output}: the annotations have no readable face with landmarks")
        store.finish({"scheme": serialize_record(scheme), **serialize_record(rule)}, pixel_sum / store.count)
    return store.count


@dataclass
class _CroppedSamples:
    samples: list[bytes]  # the serialized samples of one image
    pixel_sum: Array | None  # larger than `samples`; None after it is merged into another record

    def merge_pixel_sum(self, other: _CroppedSamples) -> None:
        """Move the `pixel_sum` of `other` into this record, so that a worker returns one sum per chunk."""
        if self.pixel_sum is not None and other.pixel_sum is not None:
            self.pixel_sum += other.pixel_sum
            other.pixel_sum = None


@dataclass(frozen=True)
class _SampleCropper:
    rule: CropRule
    scheme: Scheme
    base_directory: Path  # the stored paths are relative to it

    def __call__(self, image: LazyImage, item: MediaItem) -> _CroppedSamples:
        rule = self.rule
        faces = fill_missing_boxes(item.detections[np.isfinite(item.detections.points).any(axis=(1, 2))])
        image.require_boxes_inside(faces.box)
        stored_path = make_relative_path(item.path, self.base_directory)
        samples = []
        pixel_sum = np.zeros(rule.shape, np.float32)
        for face_index, box, landmarks, label in zip(
            faces.number.tolist(), faces.box, faces.points, faces.label, strict=True
        ):
            upright_transform = make_landmark_crop_transform(box, 1 + 2 * rule.margin, rule.size)
            crop_box = transforms.transform_boxes(box, upright_transform)
            crop_transforms = rule.variant_transforms @ upright_transform
            variant_landmarks = np.array(
                [landmarks[self.scheme.mirror_indices] if mirror else landmarks for _, mirror in rule.variants]
            )
            relative_landmarks = (
                (transforms.transform_points(variant_landmarks, crop_transforms) - crop_box[:2])
                / boxes.get_box_sizes(crop_box)
            ).round(6)
            crops = self._iterate_crops(image, crop_transforms)
            inverse_transforms = np.linalg.inv(crop_transforms).tolist()
            for index, (pixels, inverse_transform, sample_landmarks) in enumerate(
                zip(crops, inverse_transforms, relative_landmarks.tolist(), strict=True)
            ):
                cv2.accumulate(pixels, pixel_sum)
                jpeg = encode_image(pixels, quality=rule.quality)
                is_augmented = any(rule.variants[index])
                geometry = box.tolist(), inverse_transform, crop_box.tolist(), sample_landmarks
                samples.append(StoredSample(jpeg, stored_path, face_index, is_augmented, *geometry, label).serialize())
        return _CroppedSamples(samples, pixel_sum)

    def _iterate_crops(self, image: LazyImage, crop_transforms: Array) -> Iterator[Array]:
        """Yield the crop for each variant. A mirrored crop is flipped from that of the opposite angle, if it exists."""
        crop_by_variant: dict[tuple[float, bool], Array] = {}
        for (angle, mirror), transform in zip(self.rule.variants, crop_transforms, strict=True):
            if (opposite_crop := crop_by_variant.get((-angle, not mirror))) is not None:
                yield cv2.flip(opposite_crop, 1)
                continue
            crop = image.crop(transform, self.rule.size)
            crop_by_variant[angle, mirror] = cv2.cvtColor(crop, cv2.COLOR_RGB2GRAY) if self.rule.is_grayscale else crop
            yield crop_by_variant[angle, mirror]
