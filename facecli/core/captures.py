"""Captures and their times. One capture may have several files, such as a still, a RAW file and a video."""

import os
import re
from contextlib import suppress
from datetime import datetime

import numpy as np

from facecli.core.embeddings import Embeddings
from facecli.core.records import Array

# What Apple Photos and Pixel phones append to the common stem of a capture's files.
VARIANT_PATTERN = re.compile(r"(?<=-[0-9a-f]{12})_[34]$|(\.raw-0\d)?(\.mp)?(\.cover|\.original)?$")


def get_capture_stem(path: str) -> str:
    """Return the part of `path` that all files of one capture share, in lower case."""
    return VARIANT_PATTERN.sub("", os.path.splitext(path)[0].casefold())


def format_capture_times(times: Array) -> Array:
    """Return `times`, of dtype datetime64, as ISO 8601 strings. An unknown time is ""."""
    return np.where(np.isnat(times), "", np.datetime_as_string(times)).astype(object)


def parse_capture_times(texts: Array) -> Array:
    """Invert `format_capture_times`. A text that is not in ISO 8601 format gives NaT."""
    times = np.full(len(texts), "NaT", "datetime64[s]")
    for index in np.flatnonzero(texts != "").tolist():
        with suppress(ValueError):
            times[index] = datetime.fromisoformat(texts[index]).replace(tzinfo=None)
    return times


def get_capture_ids(embeddings: Embeddings) -> Array:
    """Return an ID for each face. The faces of one Live Photo share an ID, and any other face has its own."""
    capture_ids = np.arange(len(embeddings))
    is_track = np.isfinite(embeddings.faces.time)
    if not is_track.any():
        return capture_ids
    names = [path.casefold() for path in embeddings.path]
    stems = list(map(get_capture_stem, names))
    track_indices_by_stem: dict[str, list[int]] = {}
    for index in np.flatnonzero(is_track).tolist():
        track_indices_by_stem.setdefault(stems[index], []).append(index)
    for index in np.flatnonzero(~is_track).tolist():
        # The video of IMG_1.JPG is IMG_1.MOV or IMG_1.JPG.MOV.
        if track_indices := track_indices_by_stem.get(stems[index]) or track_indices_by_stem.get(names[index]):
            capture_ids[[index, *track_indices]] = track_indices[0]
    return capture_ids
