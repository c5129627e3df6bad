"""Validation of the API's arguments. Each error is a `FacecliError` that names the parameter and its value."""

import io
import math
import os
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any

import numpy as np
from PIL import Image

from facecli.core.errors import FacecliError, UnreadableMediaError, describe_os_error
from facecli.core.identity import validate_identity_name
from facecli.core.records import Array, Pixels
from facecli.io.image_decoding import MAX_PIXELS
from facecli.io.images import MAX_BYTES, LazyImage

type FilePath = str | os.PathLike[str]
type ImageLike = FilePath | bytes | io.Reader[bytes] | Image.Image | Pixels

MAX_ROW_COUNT = 1_000_000  # of embeddings in one argument
MAX_BOX_COUNT = 10_000
MAX_BOX_SCALE = 4  # a box's longer side / the image's longer side
MAX_EMBEDDING_VALUE = 1e6  # keeps squared distances finite in float32


def describe_argument(parameter: str, value: object) -> str:
    """Return `parameter` and a short form of `value`. Arrays and records are described, so that no vector is quoted."""
    if isinstance(value, np.ndarray):
        return f"`{parameter}=<{value.dtype} array of shape {value.shape}>`"
    if value is None or isinstance(value, str | Real | list | tuple):
        return f"`{parameter}={reprlib.repr(value)}`"
    return f"`{parameter}=<{type(value).__name__}>`"


def make_argument_error(parameter: str, value: object, expected: str) -> FacecliError:
    return FacecliError(f"{describe_argument(parameter, value)}: expected {expected}")


def check_number(parameter: str, value: Any, minimum: float = -math.inf, maximum: float = math.inf) -> float | None:
    """Return `value`, which is None or a finite number from `minimum` to `maximum`."""
    if value is None:
        return None
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not -math.inf < value < math.inf or not minimum <= value <= maximum:
        bounds = [f"{word} {bound:g}" for word, bound in (("from", minimum), ("to", maximum)) if math.isfinite(bound)]
        raise make_argument_error(parameter, value, " ".join(["a finite number", *bounds]))
    return float(value)


def check_rate(parameter: str, value: Any) -> float | None:
    if (rate := check_number(parameter, value, 0, 1)) in (0, 1):
        raise make_argument_error(parameter, value, "a rate above 0 and below 1")
    return rate


def check_count(parameter: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise make_argument_error(parameter, value, "an integer of at least 1")
    return int(value)


def check_flag(parameter: str, value: Any) -> bool:
    if not isinstance(value, Integral | np.bool_) or value not in (0, 1):
        raise make_argument_error(parameter, value, "True or False")
    return bool(value)


def check_path(parameter: str, value: Any) -> str:
    """Return `value`, a path or a model's name, as a string. An empty path would denote the working directory."""
    path = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not isinstance(path, str) or not path or "\0" in path:
        raise make_argument_error(parameter, value, "a name or a path")
    return path


def check_optional_path(parameter: str, value: Any) -> str | None:
    return None if value is None else check_path(parameter, value)


def check_name(value: Any) -> str:
    if not isinstance(value, str):
        raise make_argument_error("name", value, "a string")
    try:
        return validate_identity_name(value)
    except FacecliError as error:
        raise FacecliError(f"{describe_argument('name', value)}: {error}") from None


def check_matrix(
    parameter: str, value: Any, column_count: int, max_value: float, max_row_count: int = MAX_ROW_COUNT
) -> Array:
    """Return `value`, one row or N rows of `column_count` numbers within ±`max_value`, as an N-row float32 copy."""
    expected = f"N×{column_count} finite numbers of at most {max_value:g}"
    try:
        matrix = np.asarray(value)
    except ValueError, TypeError:
        raise make_argument_error(parameter, value, expected) from None
    if matrix.size > max_row_count * column_count:
        raise make_argument_error(parameter, value, f"at most {max_row_count} rows of {column_count} numbers")
    has_shape = matrix.shape == (0,) or (matrix.ndim in (1, 2) and matrix.shape[-1] == column_count)
    if matrix.dtype.kind not in "iuf" or not has_shape or not (np.abs(matrix) <= max_value).all():
        raise make_argument_error(parameter, value, expected)
    return matrix.astype(np.float32).reshape(-1, column_count)


def check_boxes(value: Any, image: LazyImage) -> Array:
    """Return the N×4 boxes in `value`. Each must have an area, and overlap `image`."""
    boxes = check_matrix("boxes", value, 4, MAX_BOX_SCALE * max(image.size), MAX_BOX_COUNT)
    is_outside = (boxes[:, :2] >= image.size) | (boxes[:, 2:] <= 1)
    if len(invalid := boxes[(is_outside | (boxes[:, 2:] - boxes[:, :2] < 1)).any(axis=1)]):
        width, height = image.size
        raise make_argument_error(
            "boxes", invalid[:1].tolist(), f"min_x, min_y, max_x, max_y in the pixels of the {width}×{height} image"
        )
    return boxes


@contextmanager
def open_image_argument(parameter: str, image: Any) -> Iterator[LazyImage]:
    """Yield `image`. A decoding error in the block is reported under its path, or else under `parameter`."""
    source = check_path(parameter, image) if isinstance(image, str | os.PathLike) else None
    try:
        with translate_os_errors():
            yield LazyImage.read(source) if source else _wrap_image(image)
    except UnreadableMediaError as error:
        raise UnreadableMediaError(f"{source or describe_argument(parameter, image)}: {error}") from None


@contextmanager
def translate_os_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FacecliError(describe_os_error(error)) from error


def _wrap_image(image: Any) -> LazyImage:
    if hasattr(image, "read"):
        image = _read_file_object(image)
    if isinstance(image, np.ndarray | Image.Image):
        pixel_count = math.prod(image.shape[:2] if isinstance(image, np.ndarray) else image.size)
        if pixel_count > MAX_PIXELS:
            raise UnreadableMediaError(f"larger than the limit of {MAX_PIXELS // 10**6} megapixels")
    return LazyImage.of(image)


def _read_file_object(file: Any) -> bytes:
    """Return the whole content of `file`. Like Pillow, rewind it first if it is seekable."""
    content = bytearray()
    try:
        if getattr(file, "seekable", bool)():
            file.seek(0)
        while len(content) <= MAX_BYTES and (chunk := file.read(2**20)):
            content += chunk
    except (ValueError, TypeError) as error:
        raise UnreadableMediaError(f"expected a file that is open for reading in binary mode ({error})") from None
    if len(content) > MAX_BYTES:
        raise UnreadableMediaError(f"larger than the limit of {MAX_BYTES >> 20} MiB")
    return bytes(content)
