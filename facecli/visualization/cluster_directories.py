"""One output directory per cluster, with crops of its faces or with copies of its media files."""

import os
from dataclasses import replace
from pathlib import Path

from facecli.core import boxes
from facecli.core.embeddings import Embeddings
from facecli.core.errors import FacecliError
from facecli.core.records import UNREADABLE, Array, MediaItem
from facecli.io.faces_csv import BOX_COLUMNS
from facecli.io.file_names import assign_file_names
from facecli.io.images import LazyImage, encode_image
from facecli.io.output_directory import OutputDirectory, find_common_directory, get_relative_name
from facecli.io.paths import PathResolver
from facecli.io.tables import encode_table
from facecli.runtime.batch_runner import NOT_DRAWN, BatchRunner
from facecli.visualization.thumbnails import make_thumbnail

CROP_SCALE = 1.8  # the crop's side, as a multiple of the box's longer side
MIN_CROP_SIZE = 16  # pixels
MAX_CROP_SIZE = 400


def open_cluster_directory(path: Path, kind: str) -> OutputDirectory:
    """Open `path`, and refuse it if the user has added or moved files: cluster IDs change between runs."""
    directory = OutputDirectory(path, kind)
    if not directory.contains_only_generated_files():
        raise FacecliError(f"{path}: is not empty, and may hold your own sorting; choose a new directory")
    return directory


def label_clustered_faces(embeddings: Embeddings, cluster_ids: Array, names: Array) -> Embeddings:
    """Return `embeddings` with each face labeled by its cluster's name or else its ID, and "" if it is unclustered.

    `cluster_ids` and `names` have shape (N,). A negative ID means unclustered.
    """
    titles = [
        (name or f"group-{cluster_id:04}") if cluster_id >= 0 else ""
        for cluster_id, name in zip(cluster_ids, names, strict=True)
    ]
    return replace(embeddings, faces=embeddings.faces.replace_columns(label=titles), faceless_items=[])


def save_cluster_crops(directory: OutputDirectory, embeddings: Embeddings, runner: BatchRunner) -> None:
    """Write each labeled face's crop, in which it is the main face, to the subdirectory of its label."""
    clustered = embeddings[embeddings.faces.label != ""]
    if not clustered.faces.has_box.all():
        raise FacecliError(f"{directory.path}: the embeddings have no boxes to crop by")
    root = find_common_directory(embeddings.path)
    resolver = PathResolver(directory.path / "crops.csv")
    rows = []
    directory_names = assign_file_names(clustered.faces.label)
    file_names = assign_file_names(get_relative_name(path, root) for path in clustered.path)
    crop_runner = runner.for_repeat_pass()
    for item, crops in crop_runner.map(_encode_crops, list(clustered.iterate_media_items())):
        for crop, number, title, box in zip(
            crops, item.detections.number, item.detections.label, item.detections.box, strict=True
        ):
            name = f"{file_names[get_relative_name(item.path, root)]}_{number}.jpg"
            directory.write(os.path.join(directory_names[title], name), crop, item.path)
            rows.append([name, resolver.to_stored_path(item.path), number, *box])
    runner.counts[NOT_DRAWN] += crop_runner.counts[UNREADABLE]
    directory.write("crops.csv", encode_table(["crop", "path", "face", *BOX_COLUMNS], rows))
    directory.remove_stale_files()


def _encode_crops(image: LazyImage, item: MediaItem) -> list[bytes]:
    regions = boxes.to_square_boxes(item.detections.box, CROP_SCALE)
    sizes = (regions[:, 2] - regions[:, 0]).clip(MIN_CROP_SIZE, MAX_CROP_SIZE).astype(int).tolist()
    return [
        encode_image(make_thumbnail(image, box, CROP_SCALE, size))
        for box, size in zip(item.detections.box, sizes, strict=True)
    ]
