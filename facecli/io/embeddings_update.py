"""Merging or backing up the rows of an existing embeddings file that `embed` rewrites."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from facecli.core.cache_keys import parse_digest
from facecli.core.identity import get_identity_key
from facecli.core.labels import apply_labels, collect_labels
from facecli.core.records import Faces, MediaItem
from facecli.io.paths import get_path_key
from facecli.io.result_tables import save_backup

log = logging.getLogger(__name__)


def merge_media_items(
    stored: Iterable[MediaItem], inputs: Sequence[MediaItem], results: Iterable[MediaItem]
) -> list[MediaItem]:
    """Return the `stored` photos in their order, updated with `results`, which correspond one to one to `inputs`.

    A result replaces the stored photo at its path, or else a missing one with its content, which has been moved.
    An unreadable result never replaces stored faces.
    """
    merged = list(stored)
    index_by_path = {get_path_key(item.path): index for index, item in enumerate(merged)}
    missing_by_digest = {
        parse_digest(item.cache_key): index
        for index, item in enumerate(merged)
        if parse_digest(item.cache_key) and not os.path.exists(item.path)
    }
    for source, result in zip(inputs, results, strict=True):
        index = index_by_path.get(get_path_key(result.path))
        if index is None:
            index = missing_by_digest.pop(parse_digest(result.cache_key), None)
        if index is None:
            merged.append(result)
        elif not result.is_unreadable or not merged[index].faces:
            merged[index] = result if collect_labels(source) else _inherit_labels(result, merged[index])
    return merged


def _inherit_labels(result: MediaItem, stored: MediaItem) -> MediaItem:
    """Return `result` with the labels of `stored`, unless the photo's content has changed."""
    if parse_digest(stored.cache_key) not in ("", parse_digest(result.cache_key)):
        return result
    originals = replace(stored, faces=stored.detections[stored.detections.copy == 0])
    return replace(result, label=stored.label, faces=apply_labels(result.detections, originals))


def find_unrelated_items(
    stored: Iterable[MediaItem], inputs: Sequence[MediaItem], sources: Sequence[Path]
) -> list[MediaItem]:
    """Return the `stored` photos with faces that are neither among `inputs` nor deleted from among them.

    A missing photo counts as deleted if it was below a directory in `sources`, or beside one of the `inputs`.
    """
    input_paths = {os.path.abspath(item.path) for item in inputs}
    input_directories = set(map(os.path.dirname, input_paths))
    source_directories = [os.path.abspath(source) for source in sources if source.is_dir()]

    def is_related(path: str) -> bool:
        if path in input_paths:
            return True
        if os.path.exists(path):
            return False
        return os.path.dirname(path) in input_directories or any(map(Path(path).is_relative_to, source_directories))

    return [item for item in stored if item.faces and not is_related(os.path.abspath(item.path))]


def back_up_dropped_items(
    path: Path, unrelated: Sequence[MediaItem], results: Iterable[MediaItem]
) -> Iterator[MediaItem]:
    """Yield `results`. Then copy `path` and warn, if it has `unrelated` photos whose content is not among them.

    The writer exhausts this iterator before it replaces `path`, so the copy is complete first.
    """
    digests = set()
    for result in results:
        digests.add(parse_digest(result.cache_key))
        yield result
    digests.discard("")
    if dropped := [item for item in unrelated if parse_digest(item.cache_key) not in digests]:
        faces = Faces.concat([item.detections for item in dropped])
        names = list({get_identity_key(name): name for name in faces.identity if name}.values())
        log.warning(
            "%s: dropping %d faces of %d photos that are not among the inputs, such as %s%s. "
            "The previous file is kept as %s. To add to a file instead of replacing it, give `append=True`",
            path,
            len(faces),
            len(dropped),
            dropped[0].path,
            f", with the labels of {len(names)} identities, such as {names[0]}" if names else "",
            save_backup(path, "replaced").name,
        )
