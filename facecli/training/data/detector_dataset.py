"""The two-stage detector's training set: randomly scaled, rotated and degraded square crops of annotated images."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import cv2
import numpy as np

from facecli.augmentation.degradation import degrade_image
from facecli.augmentation.occlusion import draw_hand, draw_hat, draw_mask, draw_sunglasses, occlude_with_patch
from facecli.augmentation.photometric import blur_image, jitter_color
from facecli.core import boxes, iou_and_nms, transforms
from facecli.core.iou_and_nms import OverlapMetric
from facecli.core.records import Array, Faces, MediaItem, Pixels, Transform
from facecli.detection.two_stage import MAX_FACE_SIZE, MIN_FACE_SIZE
from facecli.io.datasets.box_annotations import Annotation
from facecli.io.images import LazyImage
from facecli.io.paths import get_path_key
from facecli.runtime.batch_runner import BatchRunner
from facecli.training.data.collage import generate_collage

SAMPLE_SIZE = 256
SAMPLE_BOX = np.array([0, 0, SAMPLE_SIZE, SAMPLE_SIZE])
MAX_FACES = 48
COLLAGE_FRACTION = 0.1
# Fractions of samples that are rotated by a multiple of 90°, as in the search for rotated faces:
ROTATED_FRACTION = 0.05
ROTATED_FACE_FREE_FRACTION = 0.6  # of images without faces
MIN_UPSCALED_FACE_SIZE = 16  # in pixels; a smaller face has too little detail to be upscaled
MIN_LABEL_CONFIDENCE = 0.7  # a face with a lower `prob` counts as neither face nor background
OCCLUSION_CROP_SIZE = 96
OCCLUSION_TEMPLATE = OCCLUSION_CROP_SIZE * np.array(
    [[0.34, 0.42], [0.66, 0.42], [0.5, 0.6], [0.37, 0.77], [0.63, 0.77]]
)
type DrawOccluder = Callable[[np.random.Generator, Pixels, Array], None]
OCCLUDER_SETS: dict[tuple[DrawOccluder, ...], float] = {  # with their probabilities
    (draw_mask,): 0.36,
    (draw_mask, draw_sunglasses): 0.14,
    (draw_mask, draw_hat): 0.12,
    (draw_mask, draw_sunglasses, draw_hat): 0.06,
    (draw_sunglasses,): 0.12,
    (draw_hand,): 0.2,
}
# Values of a batch's `state` array, in which 0 is padding.
FACE = 1
IGNORED_FACE = 2


def fill_missing_landmarks(annotations: list[Annotation], references: list[Annotation]) -> list[Annotation]:
    """Give each face without landmarks those of the confident face in `references` with the highest IoU above 0.5."""
    references_by_path = {get_path_key(reference.path): reference.faces for reference in references}

    def fill_annotation(annotation: Annotation) -> Annotation:
        reference = references_by_path.get(get_path_key(annotation.path))
        if not reference or not annotation.faces:
            return annotation
        ious = iou_and_nms.compute_iou(annotation.faces.box, reference.box) * (reference.prob >= MIN_LABEL_CONFIDENCE)
        should_fill = (ious.max(axis=1) > 0.5) & np.isnan(annotation.faces.points).all(axis=(1, 2))
        landmarks = np.where(should_fill[:, None, None], reference.points[ious.argmax(axis=1)], annotation.faces.points)
        return replace(annotation, faces=annotation.faces.replace_columns(points=landmarks))

    return [fill_annotation(annotation) for annotation in annotations]


@dataclass(frozen=True)
class DetectorDataset:
    annotations: list[Annotation]

    def get_epoch_indices(self, indices: Array) -> Array:
        """Repeat each of `indices` by the square root of its image's face count, from one to four times."""
        face_counts = [np.count_nonzero(get_confident_mask(self.annotations[sample_index])) for sample_index in indices]
        return np.repeat(indices, np.ceil(np.sqrt(face_counts)).clip(1, 4).astype(int))

    def get_batch(self, indices: Array, rng: np.random.Generator | None) -> dict[str, Array]:
        samples = [
            _generate_sample(self.annotations[sample_index], rng or np.random.default_rng(sample_index))
            for sample_index in indices
        ]
        for index, sample in enumerate(samples):
            if rng and boxes.get_box_sizes(sample.content_box).prod() < 0.6 * SAMPLE_SIZE**2 and rng.random() < 0.8:
                samples[index] = sample.paste_over(_generate_sample(self.annotations[rng.choice(indices)], rng))
        sample_arrays = [sample.to_arrays() for sample in samples]
        return {name: np.stack([arrays[name] for arrays in sample_arrays]) for name in sample_arrays[0]}


@dataclass(frozen=True)
class _Sample:
    """One `SAMPLE_SIZE`×`SAMPLE_SIZE` training image with its faces."""

    pixels: Pixels
    faces: Faces
    is_trainable: Array  # N bools; the loss ignores the other faces
    content_box: Array  # shape (4,); the pixels outside it are black

    def paste_over(self, background: _Sample) -> _Sample:
        """Paste this sample over `background`, in place. Black padding would cost as much to train on, for no gain."""
        left, top, right, bottom = self.content_box.round().astype(int)
        background.pixels[top:bottom, left:right] = self.pixels[top:bottom, left:right]
        is_unoccluded = (
            iou_and_nms.compute_iou(background.faces.box, self.content_box[None], overlap_metric=OverlapMetric.IOMIN)[
                :, 0
            ]
            < 0.5
        )
        is_trainable = np.append(self.is_trainable, background.is_trainable & is_unoccluded)
        return _Sample(background.pixels, Faces.concat([self.faces, background.faces]), is_trainable, SAMPLE_BOX)

    def to_arrays(self) -> dict[str, Array]:
        """Return the image and its labels, which are zero-padded to `MAX_FACES` faces."""
        kept_indices = np.argsort(-self.faces.size)[:MAX_FACES]
        labels = {
            "box": self.faces.box[kept_indices],
            "state": np.where(self.is_trainable[kept_indices], FACE, IGNORED_FACE),
            "points": np.nan_to_num(self.faces.points[kept_indices]),
            "known": np.isfinite(self.faces.points[kept_indices, :, 0]),
        }
        padded = {name: np.zeros((MAX_FACES, *values.shape[1:]), np.float32) for name, values in labels.items()}
        for name, values in labels.items():
            padded[name][: len(kept_indices)] = values
        return {"image": self.pixels, **padded}


def get_confident_mask(annotation: Annotation) -> Array:
    """Return a mask, shape (N,), of the faces that are not ignored and reach `MIN_LABEL_CONFIDENCE`."""
    return ~annotation.is_ignored & (annotation.faces.prob >= MIN_LABEL_CONFIDENCE)


def _generate_sample(annotation: Annotation, rng: np.random.Generator) -> _Sample:
    """Generate an augmented sample from `annotation`, usually around one of its faces."""
    image = LazyImage.read(annotation.path)
    is_confident = get_confident_mask(annotation)
    candidates = rng.permutation(np.flatnonzero(is_confident & (annotation.faces.size >= MIN_UPSCALED_FACE_SIZE)))
    if rng.random() < COLLAGE_FRACTION:
        pixels, faces = generate_collage(rng, image, annotation.faces, candidates, SAMPLE_SIZE)
        return _Sample(degrade_image(rng, pixels), faces, faces.prob > 0, SAMPLE_BOX)
    subject_indices = candidates[: 1 if rng.random() < 0.85 else 0]
    mirror = rng.random() < 0.5
    transform = _sample_crop_transform(rng, image.size, annotation.faces[subject_indices], mirror=mirror)
    if rng.random() < (ROTATED_FRACTION if is_confident.any() else ROTATED_FACE_FREE_FRACTION):
        # The background supplies hard negatives, and the loss ignores the rotated faces.
        transform = transforms.make_centered_similarity(SAMPLE_SIZE, 90 * int(rng.integers(1, 4))) @ transform
        is_confident[:] = False
        subject_indices = subject_indices[:0]
    pixels = image.crop(transform, SAMPLE_SIZE)
    visible_box = SAMPLE_BOX
    faces = transforms.transform_faces(annotation.faces, transform)
    if mirror:
        faces = faces.replace_columns(points=faces.points[:, [1, 0, 2, 4, 3]])
    is_confident &= (annotation.faces.size >= MIN_UPSCALED_FACE_SIZE) | (faces.size < 1.5 * annotation.faces.size)
    if subject := faces[subject_indices]:
        box = subject.box[0]
        size = float(subject.size[0])
        occlusion_draw = rng.random()
        has_occluders = 0.12 <= occlusion_draw < 0.37
        if occlusion_draw < 0.12:
            occlude_with_patch(rng, pixels, box)
        elif has_occluders:
            _draw_occluders(rng, pixels, subject.points[0])
        elif occlusion_draw < 0.5 and 20 < size < SAMPLE_SIZE / 2:
            neighbor = _paste_neighbor(rng, pixels, subject)
            is_unoccluded = (
                iou_and_nms.compute_iou(faces.box, neighbor.box, overlap_metric=OverlapMetric.IOMIN)[:, 0] < 0.65
            )
            faces = Faces.concat([faces, neighbor])
            is_confident = np.append(is_confident & is_unoccluded, True)
        if rng.random() < 0.12 and size < SAMPLE_SIZE / 2:  # defocus, as on faces in the background
            sigma = size * rng.uniform(0.02, 0.07)
            pixels = blur_image(pixels, sigma)
            is_confident &= faces.size > 12 * sigma
        # Simulates an image that the face fills, where an occluded face has no context.
        if rng.random() < (0.35 if has_occluders else 0.12) and box[3] - box[1] > 40:
            visible_box = (box + np.tile(box[2:] - box[:2], 2) * rng.uniform(-0.15, 0.25, 4) * (-1, -1, 1, 1)).clip(
                0, SAMPLE_SIZE
            )
    x, y, width, height = cv2.boundingRect(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY))
    content_box = np.append(np.maximum(visible_box[:2], (x, y)), np.minimum(visible_box[2:], (x + width, y + height)))
    pixels = degrade_image(rng, pixels)
    left, top, right, bottom = content_box.round().astype(int)
    pixels[:top] = pixels[bottom:] = pixels[:, :left] = pixels[:, right:] = 0
    visible_fraction = iou_and_nms.compute_iou(faces.box, content_box[None], overlap_metric=OverlapMetric.IOMIN)[:, 0]
    is_trainable = (
        is_confident
        & (visible_fraction > 0.4)
        & (faces.size > 0.6 * MIN_FACE_SIZE)
        & (faces.size < 1.2 * MAX_FACE_SIZE)
    )
    return _Sample(pixels, faces[visible_fraction > 0.1], is_trainable[visible_fraction > 0.1], content_box)


def _draw_occluders(rng: np.random.Generator, pixels: Pixels, landmarks: Array) -> None:
    """Draw one of `OCCLUDER_SETS` on the face with the 5×2 `landmarks`, in place. Its labels do not change."""
    if np.isnan(landmarks).any() or (to_crop := transforms.fit_similarity(landmarks, OCCLUSION_TEMPLATE)) is None:
        return
    original = transforms.warp_image(pixels, to_crop, OCCLUSION_CROP_SIZE)
    occluded = original.copy()
    for draw in list(OCCLUDER_SETS)[rng.choice(len(OCCLUDER_SETS), p=list(OCCLUDER_SETS.values()))]:
        draw(rng, occluded, transforms.transform_points(landmarks, to_crop))
    changed_mask = (occluded != original).any(axis=2) * np.uint8(255)
    to_sample = np.linalg.inv(to_crop)
    opaque_mask = (transforms.warp_image(changed_mask, to_sample, SAMPLE_SIZE) > 127).view(np.uint8)
    cv2.copyTo(transforms.warp_image(occluded, to_sample, SAMPLE_SIZE), opaque_mask, pixels)


def _paste_neighbor(rng: np.random.Generator, pixels: Pixels, face: Faces) -> Faces:
    """Paste a copy of `face`'s head beside or below it, in place, as an occluding neighbor. Return the copy's face."""
    center = boxes.get_box_centers(face.box)[0]
    extent = boxes.get_box_sizes(face.box)[0]
    scale = rng.uniform(0.85, 1.6)
    direction = rng.uniform(-0.3, math.pi + 0.3)
    displacement = (
        np.array([math.cos(direction), math.sin(direction)]) * extent * (0.6 * scale + rng.uniform(-0.05, 0.3))
    )
    transform = (
        transforms.make_translation(*center + displacement)
        @ transforms.make_centered_similarity(1, rng.normal(0, 10), scale)
        @ transforms.make_translation(*-center)
    )
    head_mask = cv2.ellipse(
        np.zeros((SAMPLE_SIZE, SAMPLE_SIZE), np.uint8), (center.tolist(), (1.25 * extent).tolist(), 0), (1,), -1
    )
    cv2.copyTo(
        jitter_color(rng, transforms.warp_image(pixels, transform, SAMPLE_SIZE), 0.5),
        transforms.warp_image(head_mask, transform, SAMPLE_SIZE),
        pixels,
    )
    return transforms.transform_faces(face, transform)


def _sample_crop_transform(
    rng: np.random.Generator, image_size: transforms.Size, subject: Faces, *, mirror: bool
) -> Transform:
    """Sample a transform that shows `subject` at a random size and position, or any region if `subject` is empty."""
    if subject:
        is_oversized = rng.random() < 0.04  # supplies parts of faces as negatives
        min_size, max_size = (
            (MAX_FACE_SIZE, 3 * MAX_FACE_SIZE) if is_oversized else (0.8 * MIN_FACE_SIZE, 1.1 * MAX_FACE_SIZE)
        )
        face_size = float(subject.size[0])
        max_size = min(max_size, max(3 * face_size, 1.1 * min_size))
        min_size = min(
            max(min_size, face_size * SAMPLE_SIZE / 2 / max(image_size)), max_size
        )  # keeps the image's longer side at half of SAMPLE_SIZE or more
        target_size = math.exp(math.log(min_size) + math.log(max_size / min_size) * rng.random() ** 0.8)
        scale = target_size / face_size
        center = boxes.get_box_centers(subject.box)[0]
        offset = rng.uniform(-1, 1, 2) * max(SAMPLE_SIZE / 2 - target_size / 4, SAMPLE_SIZE / 4)
    else:
        scale = math.exp(rng.uniform(-0.7, 1.6)) * SAMPLE_SIZE / max(image_size)
        center = rng.uniform(0.2, 0.8, 2) * image_size
        offset = np.zeros(2)
    degrees = rng.choice([0, rng.normal(0, 8), rng.uniform(-60, 60)], p=[0.4, 0.45, 0.15])
    stretch = math.exp(rng.normal(0, 0.04))
    sample_center = (SAMPLE_SIZE - 1) / 2
    linear_transform = transforms.make_centered_similarity(1, float(degrees), scale, mirror=mirror) @ np.diag(
        [stretch, 1 / stretch, 1]
    )
    return (
        transforms.make_translation(*(sample_center + offset))
        @ linear_transform
        @ transforms.make_translation(*-center)
    )


def filter_readable(annotations: list[Annotation], runner: BatchRunner) -> list[Annotation]:
    """Return the annotations whose images decode, so that a damaged file cannot abort hours of training."""
    readable_paths = {
        item.path for item, _ in runner.map(_decode_image, [MediaItem(annotation.path) for annotation in annotations])
    }
    return [annotation for annotation in annotations if annotation.path in readable_paths]


def _decode_image(image: LazyImage, _item: MediaItem) -> None:
    image.decode_at_scale(0)
