"""Inspection of any of the toolchain's files: a summary, and preview images of its samples."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from facecli.core import transforms
from facecli.core.cache_keys import parse_digest
from facecli.core.errors import FacecliError, UnreadableMediaError
from facecli.core.records import Faces, MediaItem, Pixels
from facecli.io import pairs
from facecli.io.arrays import list_array_names
from facecli.io.datasets.box_annotations import read_boxes
from facecli.io.datasets.landmark_annotations import read_landmarks
from facecli.io.datasets.windows import read_windows
from facecli.io.embeddings import is_embeddings
from facecli.io.faces_csv import read_faces
from facecli.io.images import compute_media_digest, has_content_changed, load_image_at
from facecli.io.media_lists import read_plain_list
from facecli.io.model_file import H5_GROUP_NAME, read_model
from facecli.io.paths import PathResolver
from facecli.io.tables import Table, read_header
from facecli.landmarks.cropping import fill_missing_boxes
from facecli.landmarks.dataset import is_dataset, open_dataset
from facecli.pipeline.embedding_loader import load_embeddings
from facecli.visualization.drawing import draw_captions, draw_faces
from facecli.visualization.thumbnails import make_thumbnail_transform

EXPECTED_FORMATS = (
    "one of facecli's files: a table, embeddings, windows, keypoints, an LMDB, a model, a log or annotations"
)
THUMBNAIL_SIZE = 200  # pixels
THUMBNAIL_SCALE = 1.6

log = logging.getLogger(__name__)

type Inspection = tuple[dict[str, Any], Iterable[Pixels]]  # the summary, and lazily rendered previews


def inspect_file(path: Path, image_directory: Path | None) -> Inspection:
    """Detect the format of `path` and inspect it. `image_directory` is the base of the relative paths in it."""
    path.stat()
    array_names = list_array_names(path)
    if H5_GROUP_NAME in array_names:
        return _summarize_model(path), ()
    if "input" in array_names:
        return _inspect_windows(path)
    if is_embeddings(path):
        return _inspect_embeddings(path, image_directory)
    if is_dataset(path):
        return _inspect_dataset(path)
    if array_names:
        raise FacecliError(f"{path}: expected {EXPECTED_FORMATS}, but it holds {', '.join(sorted(array_names))}")
    if path.is_file() and path.suffix.lower() not in (".mat", ".json"):
        if read_header(path, EXPECTED_FORMATS, ["epoch", "loss"]):
            return _summarize_log(path), ()
        if read_header(path, EXPECTED_FORMATS, ["path"]):
            return _inspect_table(path, image_directory)
    return _inspect_list(path, image_directory)


def _summarize_model(path: Path) -> dict[str, Any]:
    model = read_model(path)
    summary = {"kind": f"{model.kind} model", "graphs": list(model.graphs)}
    for name, value in (model.settings | model.provenance).items():
        if name == "labels":
            summary["people"] = f"{len(value)}: {', '.join(value[:10])}"
        elif name == "scheme":
            summary["points"] = value["points"]
        else:
            summary |= (
                {f"{name}.{key}": entry for key, entry in value.items() if entry is not None}
                if isinstance(value, dict)
                else {name: value}
            )
    return summary


def _inspect_windows(path: Path) -> Inspection:
    windows = read_windows(path)
    face_count = int(windows.target.sum())
    sample_count = len(windows.target)
    previews = (
        draw_captions(np.array(crop[..., ::-1], np.uint8), ["face" if target else "background"], np.zeros((1, 2)), 10)
        for crop, (target,) in zip(windows.input, windows.target, strict=True)
    )
    return {
        "kind": "windows",
        "samples": sample_count,
        "faces": face_count,
        "background": sample_count - face_count,
        "photos": len(set(windows.source_image)),
    }, previews


def _inspect_embeddings(path: Path, image_directory: Path | None) -> Inspection:
    embeddings = load_embeddings([path], image_directory)
    summary, previews = _inspect_items("embeddings", list(embeddings.drop_augmented().iterate_media_items()))
    details = {"embedder": embeddings.spec.name, "checksum": embeddings.spec.checksum, "metric": embeddings.spec.metric}
    return summary | details | {
        "dimensions": embeddings.faces.embedding.shape[1],
        "copies": int((embeddings.faces.copy > 0).sum()),
    }, previews


def _inspect_dataset(path: Path) -> Inspection:
    dataset = open_dataset(path)
    indices = range(len(dataset.group_ids))
    summary = {"kind": "landmark samples", "samples": len(indices), "augmented": int(dataset.is_augmented.sum())}
    summary |= {
        "photos": len(set(dataset.group_ids)),
        "points": dataset.scheme.landmark_count,
        "size": dataset.size,
        "grey": dataset.is_grayscale,
    }
    samples = (dataset[index] for index in indices)
    return summary, (draw_faces(sample.image, Faces.of(sample.box, points=[sample.landmarks])) for sample in samples)


def _summarize_log(path: Path) -> dict[str, Any]:
    table = Table(path, EXPECTED_FORMATS, ["epoch"])
    last_rows = [{f"last {column}": row.get_float(column, math.nan) for column in table.columns} for row in table][-1:]
    return {"kind": "training log", **(last_rows[0] if last_rows else {})}


def _inspect_table(path: Path, image_directory: Path | None) -> Inspection:
    table = Table(path, EXPECTED_FORMATS, ["path"])
    if {"frame", "track"} <= set(table.columns):
        tracks = Counter((row["path"], row["track"]) for row in table if row["track"])
        video_count = len({row["path"] for row in table})
        return {"kind": "tracks CSV", "videos": video_count, "tracks": len(tracks), "boxes": tracks.total()}, ()
    kinds = {"cluster": "clusters", "top5": "names", "x5": "points", "min_x": "faces"}
    kind = next((name for column, name in kinds.items() if column in table.columns), "photo list")
    summary, previews = _inspect_items(f"{kind} CSV", read_faces(path, image_directory, ["path"]))
    if kind == "clusters":
        summary["clusters"] = len({row["cluster"] for row in table} - {"", "-1"})
    return summary, previews


def _inspect_list(path: Path, image_directory: Path | None) -> Inspection:
    """Try each list reader on `path` in turn, because lists have no header that identifies their format."""
    for inspect in (_inspect_pairs, _inspect_landmarks, _inspect_boxes, _inspect_plain_list):
        try:
            return inspect(path, image_directory)
        except FacecliError, IsADirectoryError:
            continue
    raise FacecliError(f"{path}: expected {EXPECTED_FORMATS}")


def _inspect_pairs(path: Path, image_directory: Path | None) -> Inspection:
    pair_list = pairs.read_pairs(path, image_directory)
    truth_counts = Counter(pair.same for pair in pair_list)
    decision_counts = Counter(pair.match for pair in pair_list)
    summary = {"kind": "pairs", "pairs": len(pair_list), "same": truth_counts[True], "different": truth_counts[False]}
    return summary | {"matched": decision_counts[True], "rejected": decision_counts[False]}, ()


def _inspect_landmarks(path: Path, image_directory: Path | None) -> Inspection:
    return _inspect_items("landmark annotations", read_landmarks(path, image_directory))


def _inspect_boxes(path: Path, image_directory: Path | None) -> Inspection:
    return _inspect_items(
        "box annotations",
        [MediaItem(annotation.path, faces=annotation.faces) for annotation in read_boxes(path, image_directory)],
    )


def _inspect_plain_list(path: Path, image_directory: Path | None) -> Inspection:
    return _inspect_items("photo list", read_plain_list(path, PathResolver(path, image_directory)))


def _inspect_items(kind: str, items: list[MediaItem]) -> Inspection:
    faces = Faces.concat([item.detections for item in items])
    summary = {"kind": kind, "photos": len(items), "faces": len(faces), "people": len({*faces.identity} - {""})}
    summary |= {
        "without a face": sum(item.faces is not None and not item.faces and not item.is_unreadable for item in items)
    }
    summary |= {"unreadable": sum(item.is_unreadable for item in items)}
    if np.isfinite(faces.points).any():
        summary["points"] = faces.points.shape[1]
    return summary, _iterate_thumbnails(items)


def _iterate_thumbnails(items: list[MediaItem]) -> Iterator[Pixels]:
    for item in items:
        faces = fill_missing_boxes(item.detections)
        for index in np.flatnonzero(faces.has_box):
            transform = make_thumbnail_transform(faces.box[index], THUMBNAIL_SCALE, THUMBNAIL_SIZE)
            if parse_digest(item.cache_key) and has_content_changed(item.cache_key, compute_media_digest(item.path)):
                log.warning("%s: it has changed since its faces were found, so it is not shown", item.path)
                break
            try:
                crop = load_image_at(item.path, faces.time[index]).crop(transform, THUMBNAIL_SIZE)
            except UnreadableMediaError as error:
                raise FacecliError(f"{item.path}: {error}") from error
            yield draw_faces(crop, transforms.transform_faces(faces[[index]], transform))
