"""Loading of the people to keep or to hide."""

import logging
import os
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from pathlib import Path

import numpy as np

from facecli.anonymization.mask_rows import read_mask_rows, select_tables
from facecli.anonymization.operating_points import get_min_keep_similarity
from facecli.core.cache_keys import parse_digest
from facecli.core.captures import get_capture_stem
from facecli.core.embeddings import Embeddings
from facecli.core.errors import FacecliError
from facecli.core.identity import get_identity_key, is_identity_name
from facecli.core.records import YES, Array
from facecli.io.directory_scan import CACHE_AND_TRASH_PATTERN, IMAGE_SUFFIXES, UNSUPPORTED_SUFFIXES
from facecli.io.paths import get_path_key
from facecli.io.videos import is_video
from facecli.pipeline.embedding_loader import EmbeddingLoader, are_embedding_files
from facecli.recognition.clustering import cluster_embeddings
from facecli.recognition.impostor_model import get_verification_threshold
from facecli.recognition.quality_threshold import passes_quality_threshold

log = logging.getLogger(__name__)


def load_kept_gallery(sources: Sequence[Path], loader: EmbeddingLoader, *, keeps_all: bool) -> Embeddings:
    """Load the gallery `sources`. If it has no labels, each photo's main face is a person to keep.

    Unless `keeps_all` is true, two photos get one label only if one face would be kept as the other.
    """
    gallery = _drop_replaced_photos(loader.load_gallery(sources, file_names=False), sources, loader.images)
    if gallery.faces.identity.any():
        return gallery
    threshold = (get_verification_threshold if keeps_all else get_min_keep_similarity)(gallery.spec)
    return _label_by_file_name(gallery, gallery.faces.number == 0, threshold)


def load_hidden_gallery(sources: Sequence[Path], loader: EmbeddingLoader) -> Embeddings:
    """Load the gallery `sources`. The main face of each photo without a label is a person to hide as well.

    Raise FacecliError if such a photo has no face. A labeled embeddings file contributes only its labeled faces.
    """
    gallery = _drop_replaced_photos(loader.load_gallery(sources, file_names=False), sources, loader.images)
    is_labeled = gallery.faces.identity != ""
    if is_labeled.any() and all(are_embedding_files([source]) for source in sources):
        return gallery
    if item := next((item for item in gallery.faceless_items if not item.label), None):
        raise FacecliError(f"{item.path}: {item.status}, so its person cannot be hidden; give another photo")
    is_selected = (gallery.faces.number == 0) & ~np.isin(gallery.path, gallery.path[is_labeled])
    return _label_by_file_name(gallery, is_selected, get_min_keep_similarity(gallery.spec))


def iterate_declared_identities(sources: Sequence[Path], gallery: Embeddings, images: Path | None) -> Iterator[str]:
    """Yield the names in `sources` that `gallery` may lack: those in tables, and of entries that were not read."""
    for table in select_tables(sources, ["label"]):
        yield from (row.label.name for row in read_mask_rows(table, images) if row.label.verdict == YES)
    loaded_paths = list(map(os.path.abspath, {*gallery.path, *(item.path for item in gallery.faceless_items)}))
    # The video of IMG_1.JPG is IMG_1.MOV or IMG_1.JPG.MOV.
    loaded_stems = {stem for path in loaded_paths for stem in (get_capture_stem(path), path.casefold())}
    loaded_directories = {parent for path in loaded_paths for parent in Path(path).parents}
    for path in (path for source in sources if source.is_dir() for path in Path(os.path.abspath(source)).iterdir()):
        entry = path.with_name(path.stem[1:]) if path.match(".?*.icloud") else path  # a file that is not downloaded
        if entry.name.startswith(".") or CACHE_AND_TRASH_PATTERN.search(entry.name) or entry in loaded_directories:
            continue
        is_media = is_video(entry) or entry.suffix.lower() in IMAGE_SUFFIXES | UNSUPPORTED_SUFFIXES
        if entry.is_dir():
            yield entry.name
        elif is_media and get_capture_stem(str(entry)) not in loaded_stems:
            yield entry.stem


def split_mixed_identities(gallery: Embeddings, identities: Set[str]) -> tuple[Embeddings, frozenset[str]]:
    """Cluster the faces of each of `identities`. Return `gallery` and `identities` with a label for each cluster.

    Enrollment excludes or averages out a face that does not match the rest of its label, so it would not be hidden.
    """
    labels = gallery.faces.label.copy()
    is_usable = passes_quality_threshold(gallery.faces) & (gallery.faces.copy == 0)
    threshold = get_verification_threshold(gallery.spec)
    new_identities = set(identities)
    for identity in identities:
        indices = np.flatnonzero(is_usable & (gallery.faces.label == identity))
        if len(indices) > 1:
            cluster_ids = cluster_embeddings(gallery[indices], np.ones(len(indices), bool), threshold, 1)
            for cluster_id in range(1, cluster_ids.max() + 1):  # the largest cluster keeps the label
                labels[indices[cluster_ids == cluster_id]] = label = f"{identity} ({cluster_id + 1})"
                new_identities.add(label)
    return replace(gallery, faces=gallery.faces.replace_columns(label=labels)), frozenset(new_identities)


def get_digests(embeddings: Embeddings) -> dict[str, str]:
    """Return the content digest of each file of `embeddings` that has one, by `get_path_key`."""
    cache_keys = dict(zip(embeddings.path, embeddings.cache_key, strict=True))
    return {get_path_key(path): digest for path, key in cache_keys.items() if (digest := parse_digest(key))}


def _drop_replaced_photos(gallery: Embeddings, sources: Sequence[Path], images: Path | None) -> Embeddings:
    """Drop the photos of `gallery` whose digest differs from that of their row in a table among `sources`."""
    digests = get_digests(gallery)
    replaced_keys = set()
    for table in select_tables(sources, ["label", "digest"]):
        for row in read_mask_rows(table, images):
            if row.digest and digests.get(get_path_key(row.path), row.digest) != row.digest:
                log.warning("%s: %s has changed since it was labeled, so it is not enrolled", row.location, row.path)
                replaced_keys.add(get_path_key(row.path))
    if not replaced_keys:
        return gallery
    return gallery[np.array([get_path_key(path) not in replaced_keys for path in gallery.path], bool)]


def _label_by_file_name(gallery: Embeddings, is_selected: Array, threshold: float) -> Embeddings:
    """Cluster the faces of `gallery` where `is_selected`, (N,), at `threshold`. A file name labels each cluster."""
    if not is_selected.any():
        return gallery
    selected = gallery[is_selected]
    cluster_ids = cluster_embeddings(selected, np.ones(len(selected), bool), threshold, 1).tolist()
    labels = gallery.faces.label.copy()
    used_keys = set(map(get_identity_key, labels))
    name_by_cluster: dict[int, str] = {}
    for cluster_id, path in zip(cluster_ids, selected.path, strict=True):
        if cluster_id not in name_by_cluster:
            stem = Path(path).stem
            name = stem if is_identity_name(stem) and get_identity_key(stem) not in used_keys else path
            name_by_cluster[cluster_id] = name
            used_keys.add(get_identity_key(name))
    labels[is_selected] = [name_by_cluster[cluster_id] for cluster_id in cluster_ids]
    return replace(gallery, faces=gallery.faces.replace_columns(label=labels))
