"""Kaggle's Facial Keypoints Detection files, and the npz made from them."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from facecli.core.errors import FacecliError
from facecli.core.records import Array
from facecli.io.arrays import Arrays, read_arrays, translate_format_errors, write_arrays
from facecli.io.result_tables import write_result_table
from facecli.io.tables import Row, Table, normalize_column_name, read_header

CSV_DESCRIPTION = "a Kaggle keypoints CSV (keypoint columns or ImageId, and Image)"
NPZ_DESCRIPTION = "a keypoints npz (prepare-keypoints makes one)"
IMAGE_SIZE = 96
PIXEL_COLUMN = normalize_column_name("Image")
KEYPOINT_NAMES = [  # "left" is the subject's left
    *(f"{side}_eye_center" for side in ("left", "right")),
    *(f"{side}_eye_{end}_corner" for side in ("left", "right") for end in ("inner", "outer")),
    *(f"{side}_eyebrow_{end}_end" for side in ("left", "right") for end in ("inner", "outer")),
    *("nose_tip", "mouth_left_corner", "mouth_right_corner", "mouth_center_top_lip", "mouth_center_bottom_lip"),
]
KEYPOINT_COLUMNS = [f"{name}_{axis}" for name in KEYPOINT_NAMES for axis in "xy"]


@dataclass(frozen=True)
class Keypoints:
    image_id: Array
    image: Array  # N×96×96 uint8
    landmarks: Array  # N×15×2, NaN where not labeled

    def __len__(self) -> int:
        return len(self.image)

    def __getitem__(self, indices: Array) -> Keypoints:
        return Keypoints(self.image_id[indices], self.image[indices], self.landmarks[indices])

    @property
    def is_complete(self) -> Array:
        """The mask, shape (N,), of the images that have all 15 keypoints."""
        return np.asarray(np.isfinite(self.landmarks).all(axis=(1, 2)))


def is_keypoints(path: Path) -> bool:
    if path.suffix.lower() != ".csv" or not path.is_file():
        return path.suffix.lower() == ".npz"
    return not {"imageid", KEYPOINT_COLUMNS[0]}.isdisjoint(read_header(path, CSV_DESCRIPTION, [PIXEL_COLUMN]))


def read_keypoints(path: Path) -> Keypoints:
    """Read a keypoints npz or a Kaggle CSV, according to the suffix of `path`."""
    if path.suffix.lower() != ".npz":
        return _read_csv(path)
    arrays = read_arrays(path, NPZ_DESCRIPTION, ["image", "keypoints", "mask", "image_id"])
    with translate_format_errors(path, NPZ_DESCRIPTION):
        image_count = len(arrays["image_id"])
        landmarks = np.where(arrays["mask"][..., None], arrays["keypoints"], np.nan).reshape(
            image_count, len(KEYPOINT_NAMES), 2
        )
        return Keypoints(arrays["image_id"], arrays["image"].reshape(image_count, IMAGE_SIZE, IMAGE_SIZE), landmarks)


def write_keypoints(path: Path, keypoints: Keypoints) -> None:
    mask = np.isfinite(keypoints.landmarks[..., 0])
    arrays: Arrays = {
        "image_id": keypoints.image_id,
        "image": keypoints.image,
        "keypoints": np.nan_to_num(keypoints.landmarks),
        "mask": mask,
    }
    write_arrays(path, [arrays], {"names": KEYPOINT_NAMES})


def write_submission(path: Path | None, lookup_path: Path, landmarks_by_id: dict[int, Array]) -> None:
    """Write the locations that `lookup_path` lists, clipped to the image, because the contest rejects any outside."""
    if any(len(landmarks) != len(KEYPOINT_NAMES) for landmarks in landmarks_by_id.values()):
        raise FacecliError(
            f"{lookup_path}: a submission needs a model of the contest's {len(KEYPOINT_NAMES)} keypoints"
        )

    def make_submission_row(row: Row) -> tuple[int, float]:
        image_id = row.get_integer("imageid")
        feature = row["featurename"].casefold()
        if image_id not in landmarks_by_id or feature not in KEYPOINT_COLUMNS:
            raise row.make_error(f"no prediction of {feature} for image {image_id}")
        return row.get_integer("rowid"), round(
            float(landmarks_by_id[image_id].ravel()[KEYPOINT_COLUMNS.index(feature)].clip(0, IMAGE_SIZE)), 4
        )

    table = Table(lookup_path, "Kaggle's IdLookupTable.csv", ["rowid", "imageid", "featurename"])
    write_result_table(path, ["RowId", "Location"], [make_submission_row(row) for row in table])


def _read_csv(path: Path) -> Keypoints:
    if "imageid" in read_header(path, CSV_DESCRIPTION, [PIXEL_COLUMN]):
        table = Table(path, CSV_DESCRIPTION, [PIXEL_COLUMN])
    elif read_header(path, CSV_DESCRIPTION, [PIXEL_COLUMN, KEYPOINT_COLUMNS[0]]):
        table = Table(path, CSV_DESCRIPTION, [PIXEL_COLUMN, *KEYPOINT_COLUMNS])
    else:
        raise FacecliError(f"{path}: expected {CSV_DESCRIPTION}")
    image_ids = []
    images = bytearray()
    coordinates = []
    for row_number, row in enumerate(table, 1):
        image_ids.append(row.get_integer("imageid", row_number))
        images += _parse_pixels(row).data
        coordinates.append(row.get_floats(KEYPOINT_COLUMNS, math.nan))
    if not image_ids:
        raise FacecliError(f"{path}: no rows under the header")
    landmarks = np.array(coordinates, np.float32).reshape(len(image_ids), -1, 2)
    landmarks[np.isnan(landmarks).any(axis=2)] = np.nan
    return Keypoints(
        np.array(image_ids), np.frombuffer(images, np.uint8).reshape(-1, IMAGE_SIZE, IMAGE_SIZE), landmarks
    )


def _parse_pixels(row: Row) -> Array:
    """Parse the 9,216 pixel values of `row`, vectorized over the three characters before each space, for speed."""
    digits = np.frombuffer(f"   {row[PIXEL_COLUMN]} ".encode(), np.uint8) - np.uint8(ord("0"))
    is_digit = digits < 10
    digit_values = (digits * is_digit).astype(np.uint16)
    has_tens_digit = is_digit[1:-2] & is_digit[2:-1]
    values = (digit_values[2:-1] + 10 * digit_values[1:-2] + 100 * digit_values[:-3] * has_tens_digit).take(
        np.flatnonzero(is_digit[2:-1] > is_digit[3:])
    )
    only_digits_and_spaces = np.count_nonzero(is_digit) + np.count_nonzero(
        digits == (ord(" ") - ord("0")) % 256
    ) == len(digits)
    if (
        not only_digits_and_spaces
        or (has_tens_digit & is_digit[:-3] & is_digit[3:]).any()
        or values.max(initial=0) > 255
    ):
        raise row.make_error("Image must hold integers from 0 to 255, separated by spaces")
    if len(values) != IMAGE_SIZE * IMAGE_SIZE:
        raise row.make_error(f"Image holds {len(values)} pixels, not {IMAGE_SIZE * IMAGE_SIZE}")
    return values.astype(np.uint8)
