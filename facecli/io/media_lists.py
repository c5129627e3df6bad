"""Collecting the input media from files, directories, list files and standard input."""

import logging
import os
import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from facecli.core.cache_keys import parse_digest
from facecli.core.errors import FacecliError
from facecli.core.identity import IdentitySpellings, is_same_identity
from facecli.core.labels import collect_labels
from facecli.core.records import MediaItem
from facecli.io.directory_scan import is_image, scan_directory
from facecli.io.faces_csv import read_faces
from facecli.io.images import compute_media_digest
from facecli.io.labels_file import read_labels
from facecli.io.paths import MediaIndex, PathResolver
from facecli.io.spellings import canonicalize_media_items
from facecli.io.tables import read_header, read_lines
from facecli.io.videos import is_video, require_pyav

FORMAT_DESCRIPTION = "a list of photos: a path on each line, or a CSV with a path column"
LIST_SUFFIXES = {".txt", ".csv", ".tsv", ".lst", ".list"}
DATA_SUFFIXES = {".h5", ".hdf5", ".npz", ".onnx", ".mat", ".json"}

log = logging.getLogger(__name__)


def collect_media(
    sources: Sequence[Path],
    images: Path | None = None,
    *,
    keep_boxes: bool = True,
    people: bool | None = None,
    videos: bool = False,
    keep_raw_pairs: bool = False,
) -> list[MediaItem]:
    """Return each file of `sources` once, in order, with the labels of all sources and any faces from a table.

    A table's row matches a file in a source directory even if it has moved. The row's box is dropped for such a file,
    and for all files with `keep_boxes=False`, so that detection runs again. `people` says whether subdirectories name
    identities; with None, their labels are tentative. Videos are included if they are named explicitly, and from
    directories with `videos=True`. With `keep_raw_pairs`, directories also give the RAW files that have a JPEG.
    """
    scan = partial(scan_directory, people=people, videos=videos, keep_raw_pairs=keep_raw_pairs)
    parts = [(source, scan(source) if source.is_dir() else _read_source(source, images, people)) for source in sources]
    scanned_index = MediaIndex(
        [item.path for source, part in parts if source.is_dir() for item in part], compute_media_digest
    )
    items: dict[str, MediaItem] = {}
    for source, part in parts:
        unmatched_label_count = 0
        for item in part:
            matches = [] if source.is_dir() else scanned_index.find_paths(item.path, parse_digest(item.cache_key))
            if not matches and item.labels and not os.path.exists(item.path):
                unmatched_label_count += len(item.labels)
                continue
            for path in matches or [item.path]:
                occurrence = _drop_boxes(replace(item, path=path)) if matches or not keep_boxes else item
                earlier = items.get(key := os.path.abspath(path))
                items[key] = (
                    replace(earlier, labels=earlier.labels + collect_labels(occurrence)) if earlier else occurrence
                )
        if unmatched_label_count:
            log.warning("%s: %d labels found no photo", source, unmatched_label_count)
    if not items:
        raise FacecliError(f"{', '.join(map(str, sources))}: no photos found")
    if video := next(filter(is_video, items), None):
        require_pyav(items[video].path)
    return canonicalize_media_items(list(items.values()), IdentitySpellings(), ", ".join(map(str, sources)))


def collect_videos(sources: Sequence[Path], images: Path | None) -> list[MediaItem]:
    """Return the videos of `sources`, with a warning if images are skipped."""
    items = collect_media(sources, images, keep_boxes=False, videos=True)
    videos = [item for item in items if is_video(item.path)]
    if not videos:
        raise FacecliError(f"{', '.join(map(str, sources))}: no videos found; window-detect finds faces in photos")
    if len(videos) < len(items):
        log.warning("%d photos skipped: only videos have tracks", len(items) - len(videos))
    return videos


def read_plain_list(source: Path, resolver: PathResolver) -> list[MediaItem]:
    """Read one path per line of `source`, skipping comment lines and leading titles."""
    lines = [line for line in read_lines(source, FORMAT_DESCRIPTION) if not line.text.startswith("#")]
    paths = [resolver.resolve(line.text.strip('"')) for line in lines]
    if not any(is_video(path) or is_image(path) for path in paths):
        raise FacecliError(f"{source}: expected {FORMAT_DESCRIPTION}")
    first_index = next(index for index, path in enumerate(paths) if os.path.exists(path) or re.search(r"\.\w+$", path))
    for title in lines[:first_index]:
        title.skip_as_title()
    return [MediaItem(path) for path in paths[first_index:]]


def _drop_boxes(item: MediaItem) -> MediaItem:
    return MediaItem(item.path, item.label, labels=collect_labels(replace(item, label="")))


def _mark_directory_label(item: MediaItem) -> MediaItem:
    """Make the label of `item` tentative if a command that computes no embeddings took it from a directory's name."""
    faces = item.detections
    label = next(iter(faces.label[faces.number == 0]), item.label)
    if not label or not item.cache_key:
        return item
    directories = (parent for parent in reversed(Path(item.path).parents) if is_same_identity(parent.name, label))
    return replace(item, label_directory=str(next(directories, "")))


def _read_source(source: Path, images: Path | None, people: bool | None) -> list[MediaItem]:
    if str(source) == "-":
        resolver = PathResolver(None, images)
        return [
            MediaItem(resolver.resolve(os.fsdecode(line)))
            for line in sys.stdin.buffer.read().splitlines()
            if line.strip()
        ]
    if is_image(source):
        return [MediaItem(str(source))]
    source.stat()  # a missing directory or list is an error, not an unreadable image
    if source.suffix.lower() in DATA_SUFFIXES:
        raise FacecliError(f"{source}: expected a photo, a directory or {FORMAT_DESCRIPTION}")
    if source.suffix.lower() not in LIST_SUFFIXES:
        return [MediaItem(str(source))]
    if read_header(source, FORMAT_DESCRIPTION, ["path", "verdict"]):
        labels_by_file = defaultdict(list)
        for row in read_labels(source, images):
            labels_by_file[row.path, row.digest].append(row.label)
        return [
            MediaItem(path, cache_key=digest, labels=tuple(labels)) for (path, digest), labels in labels_by_file.items()
        ]
    if read_header(source, FORMAT_DESCRIPTION, ["path"]):
        items = read_faces(source, images, ["path"], FORMAT_DESCRIPTION)
        items = list(map(_mark_directory_label, items)) if people is None else items
        return [MediaItem(item.path, item.label) if item.is_unreadable else item for item in items]
    return read_plain_list(source, PathResolver(source, images))
