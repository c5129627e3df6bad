"""The windows npz: face and background crops."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from facecli.core.errors import FacecliError
from facecli.core.records import Array
from facecli.core.serialization import serialize_record, stored_as
from facecli.io.arrays import read_arrays, translate_format_errors, write_arrays

FORMAT_DESCRIPTION = "a windows npz with `input` and `target` (prepare-windows makes one)"
WINDOW_SIZE = 64


@dataclass(frozen=True)
class Windows:
    input: Array = field(metadata=stored_as("input"))  # N×64×64×3, BGR, 0–255
    target: Array = field(metadata=stored_as("target"))  # N×1: 1 for a face
    # The source image of each crop. Crops of one image stay in the same partition of a split:
    source_image: Array = field(metadata=stored_as("photo"))


def read_windows(path: Path) -> Windows:
    arrays = read_arrays(path, FORMAT_DESCRIPTION, ["input", "target"])
    crops = arrays["input"]
    if crops.shape[1:] != (WINDOW_SIZE, WINDOW_SIZE, 3) or not len(crops):
        raise FacecliError(f"{path}: `input` has the shape {crops.shape}, not N×{WINDOW_SIZE}×{WINDOW_SIZE}×3")
    with translate_format_errors(path, FORMAT_DESCRIPTION):
        target = arrays["target"].reshape(len(crops), 1)
        if not np.isin(target, (0, 1)).all():
            raise FacecliError(f"{path}: `target` must be 1 for a face and 0 for background")
        if crops.dtype.kind == "f" and 0 < crops[:1000].max() <= 1:
            raise FacecliError(f"{path}: `input` ranges from 0 to 1; pixel values must range from 0 to 255")
        return Windows(crops, target.astype(np.uint8), arrays.get("photo", np.arange(len(crops))).reshape(len(crops)))


def write_windows(path: Path, window_sets: list[Windows]) -> None:
    write_arrays(path, map(serialize_record, window_sets), {})
