"""Galleries with one photo for each identity, which the file's name labels: `selfies/Ann.jpg`."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from facecli.core.embeddings import Embeddings
from facecli.core.identity import get_identity_key
from facecli.core.records import Array, MediaItem
from facecli.recognition.similarity import compute_pair_scores

NUMBER_SUFFIX_PATTERN = re.compile(r"[ _-]*(\d+|\(\d+\))$")
# A file is compared with every identity, so a match must exceed the threshold by this fraction of the range above it.
SEARCH_MARGIN = 0.2

log = logging.getLogger(__name__)


def label_by_file_name(items: Sequence[MediaItem], sources: Sequence[Path]) -> list[MediaItem]:
    """Label each unlabeled item that is one of `sources`, or directly inside one, with the stem of its path."""
    source_paths = set(map(os.path.abspath, sources))

    def is_top_level(path: str) -> bool:
        return not source_paths.isdisjoint((path, os.path.dirname(path)))

    return [
        replace(item, label=Path(item.path).stem.strip())
        if not item.label and not item.labels and is_top_level(os.path.abspath(item.path))
        else item
        for item in items
    ]


def merge_file_identities(gallery: Embeddings, paths: Sequence[str]) -> Embeddings:
    """Return `gallery` without the duplicate identities that the file names of `paths` added.

    Two labels for one person would make each of that person's faces ambiguous. Files whose names differ only in a
    number are merged if their faces match. A file loses its label if it matches an identity that has a directory.
    """
    path_set = set(paths)
    is_labeled = gallery.faces.identity != ""
    is_file_label = np.array([path in path_set for path in gallery.path], bool) & is_labeled
    file_indices = np.flatnonzero(is_file_label)
    directory_indices = np.flatnonzero(is_labeled & ~is_file_label)
    if not len(directory_indices) and (name := _find_common_identity(gallery[file_indices])):
        labels = np.where(is_file_label, name, gallery.faces.label)
        return replace(gallery, faces=gallery.faces.replace_columns(label=labels))
    labels = _separate_namesakes(gallery, file_indices)
    keys = np.array(list(map(get_identity_key, labels)), object)
    base_keys = np.array([NUMBER_SUFFIX_PATTERN.sub("", key) for key in keys], object)
    for index in file_indices[~np.isin(keys[file_indices], keys[directory_indices])].tolist():
        path = gallery.path[index]
        series = np.flatnonzero((base_keys == base_keys[index]) & is_labeled & (labels != labels[index]))
        unnumbered = series[keys[series] == base_keys[index]]
        if matches := _find_matches(gallery, index, unnumbered) or _find_matches(gallery, index, series, SEARCH_MARGIN):
            merged_labels = labels[[matches[0], index]]
            label = min(merged_labels, key=lambda name: (len(name), name))
            log.warning("%s: enrolled as %s, with %s, whose face it matches", path, label, gallery.path[matches[0]])
            labels[np.isin(labels, merged_labels)] = label
        elif matches := _find_matches(gallery, index, directory_indices, SEARCH_MARGIN):
            log.warning("%s: not enrolled as %s, because its face matches %s", path, labels[index], labels[matches[0]])
            labels[index] = ""
            is_labeled[index] = False
    return replace(gallery, faces=gallery.faces.replace_columns(label=labels))


def _separate_namesakes(gallery: Embeddings, file_indices: Array) -> Array:
    """Return the labels of `gallery`, with its whole file name for each namesake among `file_indices`.

    A namesake has the label of an earlier file in its directory, but not its face. As one identity, the two people
    would get each other's photos.
    """
    labels = gallery.faces.label.copy()
    first_index_by_key: dict[tuple[Path, str], int] = {}
    for index in file_indices.tolist():
        path = Path(gallery.path[index])
        first_index = first_index_by_key.setdefault((path.parent, get_identity_key(labels[index])), index)
        if first_index != index and not _find_matches(gallery, index, np.array([first_index])):
            log.warning("%s: enrolled as %s, because it does not match %s", path, path.name, gallery.path[first_index])
            labels[index] = path.name
    return labels


def _find_common_identity(files: Embeddings) -> str:
    """Return the name of the directory of `files` if they are numbered photos of one person, or else ""."""
    directories = {Path(os.path.abspath(path)).parent for path in files.path}
    if len(files) < 2 or len(directories) > 1 or not all(map(NUMBER_SUFFIX_PATTERN.search, files.faces.label)):
        return ""
    best_index = int(np.nan_to_num(files.faces.quality).argmax())
    is_one_person = len(_find_matches(files, best_index, np.arange(len(files)))) == len(files)
    return directories.pop().name if is_one_person else ""


def _find_matches(gallery: Embeddings, index: int, candidates: Array, margin: float = 0) -> list[int]:
    """Return the indices in `candidates` whose faces match the face at `index`. See `SEARCH_MARGIN` for `margin`."""
    threshold = gallery.spec.calibration.threshold
    scores = compute_pair_scores(gallery.spec, gallery.faces.embedding[[index]], gallery.faces.embedding[candidates])
    return list(candidates[scores >= threshold + margin * (1 - threshold)])
