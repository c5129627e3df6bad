"""Face and background crops for a window classifier: sampling them from images, and batching them for training."""

import os
from dataclasses import dataclass, field, replace
from zlib import crc32

import numpy as np

from facecli.augmentation.degradation import degrade_image
from facecli.augmentation.geometric import sample_similarity_transform
from facecli.core import boxes, iou_and_nms, transforms
from facecli.core.records import Array, Boxes, MediaItem
from facecli.detection.stage import DetectionStage
from facecli.io.datasets.box_annotations import Annotation
from facecli.io.datasets.windows import WINDOW_SIZE, Windows
from facecli.io.images import LazyImage
from facecli.runtime.batch_runner import BatchRunner
from facecli.training.data.detector_dataset import get_confident_mask

MIN_FACE_SIZE = 24
MAX_FACES_PER_IMAGE = 8  # so that a few crowds do not dominate the set
MAX_BACKGROUND_IOU = 0.25
CANDIDATE_COUNT = 200


@dataclass(frozen=True)
class AnnotatedMediaItem(MediaItem):
    """An image with its ground-truth faces."""

    # Marks the faces that count as neither face nor background. It is indexed by `faces.number`, because the runner
    # splits a video's item into one per frame, each with a subset of the faces.
    is_ignored: Array = field(kw_only=True)


@dataclass(frozen=True)
class WindowSampler:
    """Samples `per_face` crops of each face and `negatives` background crops from one image.

    Up to half of the background crops are hard negatives: parts of faces, and false positives of the detector `miner`.
    """

    per_face: int
    negatives: int
    miner: DetectionStage | None
    seed: int
    device: str

    def __call__(self, image: LazyImage, item: MediaItem) -> Windows:
        assert isinstance(item, AnnotatedMediaItem)
        ground_truth = item.detections
        rng = np.random.default_rng([self.seed, crc32(ground_truth.box.tobytes()), *image.size])
        face_squares = boxes.to_square_boxes(ground_truth.box)
        usable_squares = rng.permutation(
            face_squares[~item.is_ignored[ground_truth.number] & (ground_truth.size >= MIN_FACE_SIZE)]
        )[:MAX_FACES_PER_IMAGE]
        positives = _jitter_windows(rng, np.repeat(usable_squares, self.per_face, axis=0), 0.07, 0.17)

        def select_background(windows: Boxes) -> Boxes:
            return windows[iou_and_nms.compute_iou(windows, face_squares).max(axis=1, initial=0) < MAX_BACKGROUND_IOU]

        mined = np.empty((0, 4))
        if self.miner:
            detections = self.miner.detect_faces(image, self.device)
            mined = select_background(boxes.to_square_boxes(detections.box[np.argsort(-detections.prob)]))
        partial_faces = select_background(
            _jitter_windows(rng, np.tile(usable_squares, (CANDIDATE_COUNT // MAX_FACES_PER_IMAGE, 1)), 0.6, 0.9)
        )
        hard_negatives = np.vstack([mined[: max(1, self.negatives // 3)], partial_faces])[: self.negatives // 2]
        random_negatives = select_background(boxes.sample_random_boxes(rng, image.size, MIN_FACE_SIZE, CANDIDATE_COUNT))
        negatives = np.vstack([hard_negatives, random_negatives])[: self.negatives]
        windows = np.vstack([positives, negatives])
        target = np.arange(len(windows))[:, None] < len(positives)
        crops = transforms.crop_boxes(image.decode_at_scale()[0], windows, WINDOW_SIZE)[..., ::-1]
        return Windows(crops, target.astype(np.uint8), np.zeros(len(windows), np.int32))


class WindowDataset:
    """The concatenation of several windows files. `groups` identifies each window's source image."""

    def __init__(self, window_sets: list[Windows]) -> None:
        self._inputs = [window_set.input for window_set in window_sets]
        self._locations = [
            (file_index, index)
            for file_index, window_set in enumerate(window_sets)
            for index in range(len(window_set.input))
        ]
        self.target = np.concatenate([window_set.target for window_set in window_sets])
        self.groups = np.concatenate(
            [
                window_set.source_image.astype(str)
                if window_set.source_image.dtype.kind == "U"
                else np.char.add(f"{file_index}:", window_set.source_image.astype(str))
                for file_index, window_set in enumerate(window_sets)
            ]
        )

    def get_batch(self, indices: Array, rng: np.random.Generator | None) -> dict[str, Array]:
        crops = np.array(
            [self._inputs[file_index][index] for file_index, index in map(self._locations.__getitem__, indices)],
            np.uint8,
        )
        if rng:
            for crop in crops:
                transform = sample_similarity_transform(
                    rng,
                    WINDOW_SIZE,
                    rotation_std=5,
                    log_scale_std=0.02,
                    translation_std=0.01,
                    mirror=rng.random() < 0.5,
                )
                crop[:] = degrade_image(rng, transforms.warp_image(crop, transform, WINDOW_SIZE))
        return {"input": crops, "target": self.target[indices].astype(np.float32)}


def _jitter_windows(rng: np.random.Generator, windows: Boxes, max_offset: float, max_log_scale: float) -> Boxes:
    """Shift `windows` by up to `max_offset` of their size, and scale them by up to exp(±`max_log_scale`)."""
    sizes = boxes.get_box_sizes(windows)
    center = boxes.get_box_centers(windows) + rng.uniform(-max_offset, max_offset, sizes.shape) * sizes
    return boxes.cxcywh_to_xyxy(center, sizes * np.exp(rng.uniform(-max_log_scale, max_log_scale, (len(windows), 1))))


def crop_windows(annotations: list[Annotation], sampler: WindowSampler, runner: BatchRunner) -> list[Windows]:
    """Return the windows that `sampler` crops from each readable image."""
    if sampler.miner:
        sampler.miner.describe(runner.device)  # loads the model, so that a bad one fails before any image is read
    items = [
        AnnotatedMediaItem(
            annotation.path,
            faces=annotation.faces.replace_columns(number=np.arange(len(annotation.faces))),
            is_ignored=~get_confident_mask(annotation),
        )
        for annotation in annotations
    ]
    return [
        replace(windows, source_image=np.full(len(windows.target), os.path.relpath(item.path)))
        for item, windows in runner.map(sampler, items)
    ]
