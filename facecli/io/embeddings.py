"""Reading, writing and merging embeddings files (.h5, .npz and .csv)."""

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, islice
from pathlib import Path
from typing import Any

import numpy as np

from facecli.core.cache_keys import parse_digest
from facecli.core.captures import format_capture_times, parse_capture_times
from facecli.core.embedder_spec import EmbedderSpec
from facecli.core.embeddings import Embeddings
from facecli.core.errors import FacecliError
from facecli.core.iou_and_nms import compute_iou
from facecli.core.labels import report_conflict
from facecli.core.records import NO_FACE, Array, Faces, MediaItem
from facecli.core.serialization import serialize_record
from facecli.io.arrays import Arrays, list_array_names, read_arrays, translate_format_errors, write_arrays
from facecli.io.faces_csv import (
    BOX_COLUMNS,
    TIME_COLUMNS,
    find_numbered_columns,
    get_landmark_columns,
    read_box,
    read_seconds,
)
from facecli.io.paths import PathResolver, get_path_key
from facecli.io.result_tables import write_result_table
from facecli.io.tables import Table, read_header

FORMAT_DESCRIPTION = "an embeddings file (embed writes one)"
SUFFIXES = (".h5", ".npz", ".csv")
SPEC_FIELDS = ("embedder", "checksum", "metric", "threshold", "preprocessing", "calibration")
FACE_KEYS = ("embedding", "prob", "points", "copy", "sharpness", "quality")  # as `Faces` serializes them
CAPTURE_TIME_KEY = "capture_time"
ITEMS_PER_BLOCK = 1000
SAME_FACE_MIN_IOU = 0.5


def is_embeddings(path: Path) -> bool:
    if path.suffix.lower() == ".csv":
        return bool(read_header(path, "a CSV", ["e0"]))
    return path.suffix.lower() in SUFFIXES and "embedding" in list_array_names(path)


def read_embeddings(paths: Sequence[Path], images: Path | None = None) -> Embeddings:
    """Read and merge the files at `paths`, which must be of one embedder. `images` is the base of stored paths."""
    parts_by_path = {path: _read_embeddings_file(path, PathResolver(path, images)) for path in paths}
    nonempty_parts = {path: part for path, part in parts_by_path.items() if part or part.faceless_items}
    parts_by_path = nonempty_parts or {paths[0]: parts_by_path[paths[0]]}
    parts = list(parts_by_path.values())
    for (_, earlier), (path, part) in combinations(parts_by_path.items(), 2):
        earlier.spec.require_match(part.spec, path)
    if len({part.faces.embedding.shape[1] for part in parts if part}) > 1:
        raise FacecliError(f"{', '.join(map(str, paths))}: the embeddings differ in length")
    return merge_embeddings(parts)


def merge_embeddings(parts: Sequence[Embeddings]) -> Embeddings:
    """Concatenate `parts`, which are of one embedder. A face in several parts is kept once, with its last label."""
    if len(parts) == 1:
        return parts[0]
    merged = Embeddings(
        max((part.spec for part in parts), key=lambda spec: bool(spec.preprocessing)),
        np.concatenate([part.path for part in parts]),
        np.concatenate([part.cache_key for part in parts]),
        Faces.concat([part.faces for part in parts]),
        list({item.path: item for part in parts for item in part.faceless_items}.values()),
    )
    part_indices = np.arange(len(parts)).repeat(list(map(len, parts)))
    return merged[~_find_duplicate_rows(merged, part_indices)]


def _find_duplicate_rows(merged: Embeddings, part_indices: Array) -> Array:
    """Return the mask, shape (N,), of the rows whose face is kept from another part.

    `part_indices`, shape (N,), is each row's part. Augmented copies are kept or dropped with their source face.
    """
    faces = merged.faces
    indices_by_path = defaultdict(list)
    for index in np.flatnonzero(faces.copy == 0).tolist():
        indices_by_path[get_path_key(merged.path[index])].append(index)
    dropped_indices = set[int]()
    for indices in indices_by_path.values():
        if part_indices[indices[0]] == part_indices[indices[-1]]:
            continue
        for earlier, later in combinations(indices, 2):
            if (
                part_indices[earlier] != part_indices[later]
                and dropped_indices.isdisjoint((earlier, later))
                and _is_same_face(merged, earlier, later)
            ):
                is_relabeled = faces.label[later] not in ("", faces.label[earlier])
                if is_relabeled:
                    report_conflict(merged.path[later], faces.label[earlier], faces.label[later])
                dropped_indices.add(earlier if is_relabeled else later)
    face_keys = list(zip(part_indices.tolist(), merged.path, faces.number.tolist(), strict=True))
    dropped_keys = {face_keys[index] for index in dropped_indices}
    return np.array([key in dropped_keys for key in face_keys], bool)


def _is_same_face(embeddings: Embeddings, first_index: int, second_index: int) -> bool:
    """Compare two rows with the same path, by IoU. Other programs' files have no boxes, and need equal embeddings."""
    faces = embeddings.faces[[first_index, second_index]]
    if len({parse_digest(embeddings.cache_key[index]) for index in (first_index, second_index)} - {""}) > 1:
        return False
    if faces.is_absent_at(faces.time[::-1]).any():
        return False
    if not faces.has_box.all():
        return bool((faces.embedding[0] == faces.embedding[1]).all())
    return bool(compute_iou(faces.box[:1], faces.box[1:]).item() > SAME_FACE_MIN_IOU)


def write_embeddings(
    path: Path | None, spec: EmbedderSpec, dimensions: int, items: Iterable[MediaItem], images: Path | None = None
) -> None:
    """Write `items`, whose embeddings have length `dimensions`, in the format of the suffix of `path`.

    If `path` is None, write a CSV to standard output.
    """
    resolver = PathResolver(path, images)
    if path and path.suffix.lower() in (".h5", ".npz"):
        write_arrays(path, iterate_array_blocks(spec, dimensions, items, resolver), _serialize_spec(spec))
        return
    numeric_columns = [
        *(f"e{index}" for index in range(dimensions)),
        *BOX_COLUMNS,
        "prob",
        *get_landmark_columns(5),
        "copy",
        "sharpness",
    ]
    _, checksum, metric, threshold, *remaining_spec_cells = _serialize_spec(spec).values()

    def iterate_rows() -> Iterator[list[Any]]:
        for item in items:
            stored_path = resolver.to_stored_path(item.path)
            faces = item.detections
            capture_times = format_capture_times(faces.capture_time)
            status_cells = [checksum, metric, threshold, item.status, item.cache_key]
            for index in range(len(faces)):
                values = [*faces.embedding[index], *faces.box[index], faces.prob[index], *faces.points[index].ravel()]
                values += [faces.copy[index], faces.sharpness[index]]
                yield [
                    stored_path,
                    faces.number[index],
                    faces.label[index],
                    spec.name,
                    *values,
                    *status_cells,
                    faces.quality[index],
                    *remaining_spec_cells,
                    *faces.seconds[index],
                    capture_times[index],
                ]
            if not faces:
                yield [
                    stored_path,
                    None,
                    item.label,
                    spec.name,
                    *[None] * len(numeric_columns),
                    *status_cells,
                    None,
                    *remaining_spec_cells,
                ]

    trailing_columns = [
        *SPEC_FIELDS[1:4],
        "status",
        "stamp",
        "quality",
        *SPEC_FIELDS[4:],
        *TIME_COLUMNS,
        CAPTURE_TIME_KEY,
    ]
    write_result_table(path, ["path", "face", "label", "embedder", *numeric_columns, *trailing_columns], iterate_rows())


def find_foreign_names(path: Path) -> set[str]:
    """Return the arrays, groups and attributes of the h5 or npz file `path` that `write_embeddings` does not write."""
    (empty_block,) = iterate_array_blocks(EmbedderSpec(""), 0, [], PathResolver(path))
    return list_array_names(path, include_attributes=True) - {*empty_block, *SPEC_FIELDS, "format_version"}


def _serialize_spec(spec: EmbedderSpec) -> dict[str, Any]:
    """Return the `SPEC_FIELDS`. The threshold has its own key for other programs; the other calibration is JSON."""
    calibration = {
        key: value for key, value in serialize_record(spec.calibration).items() if value and key != "threshold"
    }
    values = (
        spec.name,
        spec.checksum,
        spec.metric,
        spec.calibration.threshold,
        spec.preprocessing,
        json.dumps(calibration),
    )
    return dict(zip(SPEC_FIELDS, values, strict=True))


def _deserialize_spec(arrays: Arrays) -> EmbedderSpec:
    text = {field: str(arrays.get(field, "")) for field in SPEC_FIELDS}
    fields = text | {"name": text["embedder"] or "unnamed", "threshold": float(arrays.get("threshold", math.nan))}
    return EmbedderSpec.from_fields(fields | json.loads(text["calibration"] or "{}"))


def iterate_array_blocks(
    spec: EmbedderSpec, dimensions: int, items: Iterable[MediaItem], resolver: PathResolver
) -> Iterator[Arrays]:
    """Yield the arrays of `ITEMS_PER_BLOCK` items at a time, then an empty block, so that every array exists."""
    item_iterator = iter(items)
    while True:
        block = Embeddings.of(spec, islice(item_iterator, ITEMS_PER_BLOCK))
        faces = block.faces if block else Faces.of(embedding=np.empty((0, dimensions)))
        yield {
            "path": np.array([resolver.to_stored_path(path) for path in block.path], object),
            "stamp": block.cache_key,
            "box": faces.box,
            "face": faces.number,
            "label": faces.label,
            **{key: column for key, column in serialize_record(faces).items() if key in FACE_KEYS},
            **dict(zip(TIME_COLUMNS, faces.seconds.T, strict=True)),
            CAPTURE_TIME_KEY: format_capture_times(faces.capture_time),
            "faceless_path": np.array([resolver.to_stored_path(item.path) for item in block.faceless_items], object),
            **{
                f"faceless_{key}": np.array([getattr(item, field) for item in block.faceless_items], object)
                for key, field in (("label", "label"), ("status", "status"), ("stamp", "cache_key"))
            },
        }
        if not block and not block.faceless_items:
            return


def _read_embeddings_file(path: Path, resolver: PathResolver) -> Embeddings:
    arrays = (
        _read_csv(path)
        if path.suffix.lower() == ".csv"
        else read_arrays(path, FORMAT_DESCRIPTION, ["embedding", "path"])
    )
    with translate_format_errors(path, FORMAT_DESCRIPTION):
        face_count, _ = arrays["embedding"].shape
        columns = {key: arrays[key] for key in FACE_KEYS if key in arrays}
        columns["box"] = arrays.get("box", np.full((face_count, 4), np.nan))
        if "face" in arrays:
            columns["number"] = arrays["face"]
        else:
            counters: dict[str, Iterator[int]] = defaultdict(itertools.count)
            columns["number"] = np.array([next(counters[str(stored_path)]) for stored_path in arrays["path"]])
        if set(TIME_COLUMNS) <= arrays.keys():
            columns["seconds"] = np.column_stack([arrays[name] for name in TIME_COLUMNS])
        labels = np.array([str(label) for label in arrays.get("label", [""] * face_count)], object)
        faces = Faces.from_arrays(columns).replace_columns(label=labels)
        if CAPTURE_TIME_KEY in arrays and arrays[CAPTURE_TIME_KEY].dtype.kind in "OU":
            faces = faces.replace_columns(capture_time=parse_capture_times(arrays[CAPTURE_TIME_KEY]))
        cache_keys = arrays.get("stamp", np.full(face_count, "")).astype(object)
        if {len(column) for column in (*vars(faces).values(), arrays["path"], cache_keys)} != {face_count}:
            raise ValueError("its arrays differ in length")
        if not np.isfinite(faces.embedding).all():
            raise ValueError("some embeddings are not finite")
        faceless_rows = zip(
            *(arrays.get(f"faceless_{field}", ()) for field in ("path", "label", "status", "stamp")), strict=True
        )
        return Embeddings(
            _deserialize_spec(arrays),
            np.array([resolver.resolve(str(stored_path)) for stored_path in arrays["path"]], object),
            cache_keys,
            faces,
            [
                MediaItem(resolver.resolve(str(stored_path)), str(label), Faces.of(), str(status), str(cache_key))
                for stored_path, label, status, cache_key in faceless_rows
            ],
        )


def _read_csv(path: Path) -> Arrays:
    """Return the content of an embeddings CSV as the arrays of the binary formats."""
    table = Table(path, FORMAT_DESCRIPTION, ["path", "e0"])
    embedding_columns = find_numbered_columns(table, "e")
    columns: dict[str, list[Any]] = defaultdict(list, path=[], embedding=[])
    spec: dict[str, Any] = {}
    for row in table:
        if spec and any(spec[field] != row[field] for field in ("embedder", "checksum", "preprocessing")):
            raise row.make_error("this row is from another embedder than those above, and cannot be compared with them")
        spec = {field: row[field] for field in SPEC_FIELDS} | {"threshold": row.get_float("threshold", math.nan)}
        cells: dict[str, Any] = {"path": row.get_required("path"), "label": row["label"], "stamp": row["stamp"]}
        if row["face"] or row["e0"]:
            cells |= {
                "face": row.get_integer("face", 0),
                "embedding": row.get_floats(embedding_columns).astype(np.float32),
                "box": read_box(row),
                "prob": row.get_float("prob", 1.0),
                "points": row.get_floats(get_landmark_columns(5), math.nan).reshape(5, 2),
                "copy": row.get_integer("copy", 0),
                "sharpness": row.get_float("sharpness", math.nan),
                "quality": row.get_float("quality", math.nan),
                **dict(zip(TIME_COLUMNS, read_seconds(row), strict=True)),
                CAPTURE_TIME_KEY: row[CAPTURE_TIME_KEY],
            }
        else:
            cells = {f"faceless_{name}": cell for name, cell in (cells | {"status": row["status"] or NO_FACE}).items()}
        for name, cell in cells.items():
            columns[name].append(cell)
    arrays = {name: np.array(values) for name, values in (columns | spec).items()}
    if "face" not in table.columns:
        arrays.pop("face", None)
    return arrays | {"embedding": arrays["embedding"].reshape(-1, len(embedding_columns))}
