"""Readers of face box annotations: FDDB ellipses, WIDER FACE (.txt, .mat and labelv2), COCO JSON and the faces CSV."""

import json
import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path
from typing import Any

import numpy as np

from facecli.core import boxes
from facecli.core.errors import FacecliError
from facecli.core.records import Array, Faces
from facecli.io.arrays import translate_format_errors
from facecli.io.directory_scan import IMAGE_SUFFIXES
from facecli.io.faces_csv import BOX_COLUMNS, read_faces
from facecli.io.paths import PathResolver
from facecli.io.tables import Line, parse_number, read_header, read_lines

FORMAT_DESCRIPTION = "face boxes: FDDB ellipses, a WIDER list (.txt or .mat), COCO JSON or a faces CSV"
LABELV2_DESCRIPTION = "WIDER's labelv2: `# path width height`, then a box and five landmarks for each face"
WIDER_SUBSETS = ("easy", "medium", "hard")
BODY_CATEGORIES = ("person", "persons", "people", "human", "pedestrian", "body")
WIDER_INVALID_COLUMN = 7  # index of the `invalid` flag in a row of a WIDER list


log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Annotation:
    """The ground-truth faces of one image."""

    path: str
    faces: Faces
    is_ignored: Array  # N bools: invalid faces and crowds, which count as neither face nor background
    ellipses: Array | None = None  # N×5, FDDB only: major and minor radius, angle in radians, center x and y


def read_boxes(path: Path, image_directory: Path | None = None) -> list[Annotation]:
    """Read the annotations at `path`, a file or the directory of FDDB's ellipse lists.

    Relative image paths are resolved against `image_directory`, if it is given.
    """
    if path.is_dir():
        annotations = [
            annotation
            for fold in sorted(path.glob("*ellipseList.txt"))
            for annotation in read_boxes(fold, image_directory)
        ]
    elif path.suffix.lower() == ".mat":
        annotations = _read_wider_mat(path, PathResolver(path, image_directory))
    elif path.suffix.lower() == ".json":
        annotations = _read_coco(path, PathResolver(path, image_directory))
    elif read_header(path, FORMAT_DESCRIPTION, ["path"]):
        items = [
            item
            for item in read_faces(path, image_directory, ["path", *BOX_COLUMNS], FORMAT_DESCRIPTION)
            if not item.is_unreadable
        ]
        annotations = [Annotation(item.path, item.detections, np.zeros(len(item.detections), bool)) for item in items]
    elif path.name.startswith("labelv2"):
        annotations = list(_read_labelv2(path, PathResolver(path, image_directory)))
    else:
        annotations = list(_read_blocks(path, PathResolver(path, image_directory)))
    if not annotations:
        raise FacecliError(f"{path}: expected {FORMAT_DESCRIPTION}")
    return annotations


def read_wider_subset(path: Path) -> dict[str, Array]:
    """Read the face indices of the easy, medium or hard subset, by image name."""
    with translate_format_errors(path, "a WIDER subset, such as wider_easy_val.mat"):
        return {
            Path(name).name: cell.ravel().astype(int) - 1 for name, (cell,) in _iterate_wider_cells(path, ["gt_list"])
        }


def _make_box_annotation(path: str, rows: Any, ignored: Any = False, **columns: Any) -> Annotation:
    """Build an annotation from `rows` of x, y, width and height, measured from the image's outer corner."""
    corners, extents = np.hsplit(np.reshape(rows, (-1, 4)).astype(float), 2)
    faces = Faces.of(np.hstack([corners, corners + extents]) - 0.5, **columns)
    return Annotation(path, faces, np.asarray(ignored, bool) | (extents <= 0).any(axis=1))


def _read_blocks(path: Path, resolver: PathResolver) -> Iterator[Annotation]:
    """Parse an FDDB or WIDER list, whose blocks are an image name, a face count and one line per face."""
    lines = list(read_lines(path, FORMAT_DESCRIPTION))
    starts = [index for index, line in enumerate(lines) if parse_number(line.fields[0]) is None]
    blocks = [lines[start:end] for start, end in zip(starts, [*starts[1:], len(lines)], strict=False)]
    for name_line, *following_lines in dropwhile(lambda block: len(block) == 1, blocks):  # skips title lines
        if not following_lines or not following_lines[0].fields[0].isdigit() or len(following_lines[0].fields) > 1:
            raise (following_lines or [name_line])[0].make_error(
                f"expected an image name and, on the next line, its number of faces, as in {FORMAT_DESCRIPTION}"
            )
        face_count = int(following_lines[0].fields[0])
        rows = following_lines[1:]
        if len(rows) != face_count and (face_count, len(rows)) != (0, 1):  # WIDER puts a dummy row after a count of 0
            raise following_lines[0].make_error(f"{face_count} faces are announced, but {len(rows)} follow")
        image_name = name_line.text.strip(' ,;\t"')
        yield _parse_block(
            resolver.resolve(image_name if Path(image_name).suffix.lower() in IMAGE_SUFFIXES else f"{image_name}.jpg"),
            rows[:face_count],
        )


def _parse_block(path: str, rows: list[Line]) -> Annotation:
    parsed = [row.parse_floats(row.fields) for row in rows]
    for row, numbers in zip(rows, parsed, strict=True):
        if len(numbers) not in (4, 6, 10) or len(numbers) != len(parsed[0]):
            raise row.make_error(f"{len(numbers)} numbers; an FDDB ellipse has 6, and a WIDER box 4 or 10")
    values = np.array(parsed) if parsed else np.empty((0, 4))
    if values.shape[1] != 6:
        return _make_box_annotation(
            path, values[:, :4], values[:, WIDER_INVALID_COLUMN] if values.shape[1] == 10 else False
        )
    major, minor, angle = values[:, :3].T
    cos = np.cos(angle)
    sin = np.sin(angle)
    extents = 2 * np.column_stack([np.hypot(major * cos, minor * sin), np.hypot(major * sin, minor * cos)])
    return Annotation(
        path, Faces.of(boxes.cxcywh_to_xyxy(values[:, 3:5], extents)), np.zeros(len(values), bool), values[:, :5]
    )


def _read_labelv2(path: Path, resolver: PathResolver) -> Iterator[Annotation]:
    """Parse RetinaFace's five-point labels of WIDER: `# path width height`, then a row for each face."""
    with translate_format_errors(path, LABELV2_DESCRIPTION):
        for block in re.split(r"^# *", path.read_text("utf-8-sig"), flags=re.MULTILINE)[1:]:
            header, *rows = block.strip().splitlines()
            values = np.full((len(rows), 19), -1.0)  # a box's corners, then five of x, y and a flag; -1 if missing
            is_ignored = np.zeros(len(rows), bool)
            for index, numbers in enumerate(map(str.split, rows)):
                if len(numbers) not in (4, 5, 19):
                    raise ValueError(f"a face of {header} has {len(numbers)} numbers")
                values[index, : len(numbers)] = numbers
                is_ignored[index] = len(numbers) == 5 and values[index, 4] == 1
            triples = values[:, 4:].reshape(-1, 5, 3)
            yield _make_box_annotation(
                resolver.resolve(header.rsplit(maxsplit=2)[0]),
                np.hstack([values[:, :2], values[:, 2:4] - values[:, :2]]),
                is_ignored,
                points=np.where(triples[..., 2:] >= 0, triples[..., :2] - 0.5, np.nan),
            )


def _iterate_wider_cells(path: Path, variable_names: list[str]) -> Iterator[tuple[str, list[Array]]]:
    from scipy.io import loadmat

    mat = loadmat(path)
    for event, (directory,) in enumerate(mat["event_list"]):
        for index, (image_name,) in enumerate(mat["file_list"][event, 0]):
            yield (
                f"{directory[0]}/{image_name[0]}.jpg",
                [mat[name][event, 0][index, 0] for name in variable_names if name in mat],
            )


def _read_wider_mat(path: Path, resolver: PathResolver) -> list[Annotation]:
    from scipy.io.matlab import MatReadError

    try:
        with translate_format_errors(path, FORMAT_DESCRIPTION):
            return [
                _make_box_annotation(resolver.resolve(name), rows, invalid[0].ravel() if invalid else False)
                for name, (rows, *invalid) in _iterate_wider_cells(path, ["face_bbx_list", "invalid_label_list"])
            ]
    except MatReadError as error:
        raise FacecliError(f"{path}: expected {FORMAT_DESCRIPTION} ({error})") from error


def _read_coco(path: Path, resolver: PathResolver) -> list[Annotation]:
    with translate_format_errors(path, FORMAT_DESCRIPTION):
        coco = json.loads(path.read_bytes())
        # Annotation tools may write the same id as a number in one field and as a string in another.
        categories = {
            str(entry["id"]): str(entry.get("name") or "").casefold() for entry in dict(coco).get("categories", [])
        }
        face_category_ids = {
            key for key, name in categories.items() if name in ("face", "faces") or len(categories) == 1
        }
        if categories and not face_category_ids:
            raise FacecliError(f"{path}: none of its {len(categories)} categories is named 'face'")
        if body_categories := [categories[key] for key in face_category_ids if categories[key] in BODY_CATEGORIES]:
            raise FacecliError(
                f"{path}: its only category is {body_categories[0]!r}, which denotes bodies; "
                "rename it to 'face' if its boxes are faces"
            )
        annotations_by_image: dict[str, list[Any]] = {str(image["id"]): [] for image in coco["images"]}
        for annotation in coco["annotations"]:
            if not categories or str(annotation["category_id"]) in face_category_ids:
                annotations_by_image[str(annotation["image_id"])].append(annotation)
        return [
            _make_box_annotation(
                resolver.resolve(image["file_name"]),
                [annotation["bbox"] for annotation in annotations],
                [bool(annotation.get("iscrowd") or annotation.get("ignore")) for annotation in annotations],
                points=np.reshape(
                    [_parse_coco_landmarks(annotation.get("keypoints") or []) for annotation in annotations], (-1, 5, 2)
                ),
            )
            for image, annotations in zip(coco["images"], annotations_by_image.values(), strict=True)
        ]


def _parse_coco_landmarks(keypoints: list[float]) -> Array:
    triples = np.reshape(keypoints, (5, 3)) if len(keypoints) == 15 else np.zeros((5, 3))
    return np.where(triples[:, 2:] > 0, triples[:, :2] - 0.5, np.nan)


def read_available_annotations(sources: Sequence[Path], image_directory: Path | None) -> list[Annotation]:
    """Read the annotations whose image files exist, since public data sets are often downloaded only in part."""
    available = []
    for source in sources:
        annotations = read_boxes(source, image_directory)
        existing = [annotation for annotation in annotations if os.path.isfile(annotation.path)]
        if not existing:
            raise FacecliError(
                f"{source}: none of its images exists, such as {annotations[0].path}; pass their directory as `images=`"
            )
        if len(existing) < len(annotations):
            log.warning(
                "%s: %d of its %d images are missing and were skipped",
                source,
                len(annotations) - len(existing),
                len(annotations),
            )
        available += existing
    return available
