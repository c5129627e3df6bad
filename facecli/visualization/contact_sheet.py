"""A contact sheet of the faces with the largest landmark errors."""

from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from facecli.core import transforms
from facecli.core.errors import UnreadableMediaError
from facecli.core.records import Pixels
from facecli.evaluation.landmark_metrics import LandmarkComparison
from facecli.io.atomic import atomic_path
from facecli.io.images import LazyImage, to_rgb
from facecli.io.kind_detection import CONTACT_SHEET_SOFTWARE
from facecli.landmarks.cropping import make_landmark_crop_transform
from facecli.landmarks.dataset import is_dataset, iterate_original_samples, open_dataset
from facecli.visualization.drawing import GREEN, RED, draw_captions, draw_landmarks

TILE_SIZE = 220  # pixels
COLUMN_COUNT = 6
ROW_COUNT = 4


def save_worst_landmarks(path: Path, comparison: LandmarkComparison, truth_path: Path) -> None:
    """Write the contact sheet to `path`, with ground-truth landmarks in green and predicted ones in red.

    If `truth_path` is a prepared data set, its stored crops are shown. Otherwise, the original images are read.
    """
    errors = comparison.errors
    worst_indices = np.argsort(-np.nan_to_num(errors, nan=-1), kind="stable")[: COLUMN_COUNT * ROW_COUNT]
    worst_keys = {(comparison.path[index], comparison.truth.number[index]) for index in worst_indices}
    samples = iterate_original_samples(open_dataset(truth_path)) if is_dataset(truth_path) else ()
    samples_by_key = {
        (sample.path, sample.face): sample for sample in samples if (sample.path, sample.face) in worst_keys
    }

    def render_tile(index: int) -> Pixels:
        transform = make_landmark_crop_transform(comparison.truth.box[index], 1.4, TILE_SIZE)
        if sample := samples_by_key.get((comparison.path[index], comparison.truth.number[index])):
            pixels = transforms.warp_image(to_rgb(sample.image), transform @ sample.crop_to_image, TILE_SIZE)
        else:
            try:
                pixels = LazyImage.read(comparison.path[index]).crop(transform, TILE_SIZE)
            except UnreadableMediaError:
                pixels = np.zeros((TILE_SIZE, TILE_SIZE, 3), np.uint8)
        draw_landmarks(pixels, transforms.transform_points(comparison.truth.points[index], transform), GREEN, 1.6)
        draw_landmarks(pixels, transforms.transform_points(comparison.predicted[index], transform), RED, 1.6)
        error_text = "missed" if comparison.is_missed[index] else f"{errors[index]:.1%}"
        return draw_captions(
            pixels, [f"{error_text} {Path(comparison.path[index]).name}"], np.array([[3, TILE_SIZE]]), 12
        )

    sheet = np.zeros(
        (-(-len(worst_indices) // COLUMN_COUNT) * TILE_SIZE, min(len(worst_indices), COLUMN_COUNT) * TILE_SIZE, 3),
        np.uint8,
    )
    for position, index in enumerate(worst_indices):
        top, left = np.multiply(divmod(position, COLUMN_COUNT), TILE_SIZE)
        sheet[top : top + TILE_SIZE, left : left + TILE_SIZE] = render_tile(index)
    exif = Image.Exif()
    exif[ExifTags.Base.Software] = CONTACT_SHEET_SOFTWARE
    with atomic_path(path) as temporary_path:
        Image.fromarray(sheet).save(
            temporary_path, "PNG" if path.suffix.lower() == ".png" else "JPEG", quality=95, exif=exif
        )
