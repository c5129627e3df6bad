"""Landmark annotations: LFW_NET, AFLW and MTFL lists, directories of .pts files, and the landmarks CSV."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from facecli.core.errors import FacecliError
from facecli.core.records import Array, Faces, MediaItem
from facecli.io.directory_scan import IMAGE_SUFFIXES
from facecli.io.faces_csv import read_faces
from facecli.io.paths import PathResolver
from facecli.io.tables import Line, parse_number, read_header, read_lines

FORMAT_DESCRIPTION = (
    "landmarks: a list of 'path x1 x2 y1 y2' and points, an MTFL list, a directory of .pts files or a points CSV"
)
NO_BOX = np.full(4, np.nan)

log = logging.getLogger(__name__)


def read_landmarks(path: Path, images: Path | None = None) -> list[MediaItem]:
    """Read the annotations in `path`. Missing or invisible landmarks are NaN, as are boxes if the format has none."""
    if path.is_dir():
        items = list(_read_pts_directory(path))
    elif read_header(path, FORMAT_DESCRIPTION, ["path", "x0"]):
        items = [item for item in read_faces(path, images, ["path", "x0"], FORMAT_DESCRIPTION) if item.faces]
    else:
        items = _read_landmark_list(path, PathResolver(path, images))
    if not items:
        raise FacecliError(f"{path}: expected {FORMAT_DESCRIPTION}")
    if len(landmark_counts := {item.detections.points.shape[1] for item in items}) > 1:
        raise FacecliError(f"{path}: faces differ in their number of points: {sorted(landmark_counts)}")
    return items


def _read_landmark_list(path: Path, resolver: PathResolver) -> list[MediaItem]:
    faces_by_path: dict[str, list[tuple[Array, Array]]] = defaultdict(list)
    expected_count = 0
    suffixes = tuple(IMAGE_SUFFIXES)
    for line in read_lines(path, FORMAT_DESCRIPTION):
        fields = line.fields
        # A file name may contain spaces, so it ends at the field with an image suffix.
        name_ends = [index for index, field in enumerate(fields, 1) if field.lower().endswith(suffixes)]
        if not name_ends and not expected_count and sum(parse_number(field) is not None for field in fields) < 6:
            continue  # a title or a header
        name_end = name_ends[0] if name_ends else 1
        numbers = line.parse_floats(fields[name_end:])
        expected_count = expected_count or len(numbers)
        if len(numbers) != expected_count:
            raise line.make_error(f"{len(numbers)} numbers, where the lines above have {expected_count}")
        faces_by_path[resolver.resolve(" ".join(fields[:name_end]))].append(_parse_face(line, numbers))
    return [
        MediaItem(image_path, faces=Faces.of([box for box, _ in faces], points=[landmarks for _, landmarks in faces]))
        for image_path, faces in faces_by_path.items()
    ]


def _parse_face(line: Line, numbers: Array) -> tuple[Array, Array]:
    """Return the box, shape (4,), and the landmarks, shape (K, 2), that the `numbers` of `line` encode."""
    if len(numbers) == 14 and np.isin(numbers[10:], (1, 2, 3, 4, 5)).all():  # MTFL ends in four attributes
        return NO_BOX, numbers[:10].reshape(2, 5).T - 1
    if len(numbers) < 6:
        raise line.make_error(f"expected {FORMAT_DESCRIPTION}")
    box = numbers[[0, 2, 1, 3]]
    values = numbers[4:]
    if (box[2:] <= box[:2]).any():
        raise line.make_error("the box is empty; its order is x1 x2 y1 y2")
    if len(values) > 8 and len(values) % 3 == 2:  # AFLW: a visibility per point, then the photo's height and width
        count = len(values) // 3
        triples = values[:-2].reshape(-1, 3)
        for landmarks, visible in (
            (values[: 2 * count].reshape(-1, 2), values[2 * count : -2]),
            (triples[:, :2], triples[:, 2]),
        ):
            if np.isin(visible, (0, 1)).all():
                return box, np.where(visible[:, None] == 1, landmarks, np.nan)
    if len(values) % 2:
        raise line.make_error(f"{len(values)} numbers after the box, which is not a whole number of x,y pairs")
    return box, values.reshape(-1, 2)


def _read_pts_directory(directory: Path) -> Iterator[MediaItem]:
    files = sorted(file for file in directory.rglob("*") if not file.name.startswith("."))
    images_by_stem = {file.with_suffix(""): file for file in files if file.suffix.lower() in IMAGE_SUFFIXES}
    pts_files = [file for file in files if file.suffix.lower() == ".pts"]
    paired_files = [file for file in pts_files if file.with_suffix("") in images_by_stem]
    if len(paired_files) < len(pts_files):
        log.warning("%s: %d .pts files have no photo beside them", directory, len(pts_files) - len(paired_files))
    for file in paired_files:
        yield MediaItem(str(images_by_stem[file.with_suffix("")]), faces=Faces.of(NO_BOX, points=[_read_pts(file)]))


def _read_pts(path: Path) -> Array:
    landmarks = []
    declared_count = None
    for line in read_lines(path, "a .pts file"):
        if line.text.casefold().startswith("n_points"):
            declared_count = line.parse_float(line.text.partition(":")[2], "n_points")
        elif not line.text.casefold().startswith(("version", "{", "}")):
            if len(line.fields) != 2:
                raise line.make_error("expected a point's x and y")
            landmarks.append(line.parse_floats(line.fields))
    if not landmarks or declared_count not in (None, len(landmarks)):
        raise FacecliError(f"{path}: {len(landmarks)} points, which is not what its header says")
    return np.array(landmarks) - 1  # .pts coordinates are 1-based
