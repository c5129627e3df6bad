"""Erasure of one identity from a live gallery's rows, without the full enrollment that `forget-person` runs."""

import numpy as np

from facecli.core.cache_keys import parse_digest
from facecli.core.embeddings import Embeddings
from facecli.core.identity import get_identity_key
from facecli.io.embeddings_filter import RowFilter
from facecli.labeling.erasure_evidence import is_named_in_path, match_identity
from facecli.recognition.identification import identify_probes
from facecli.recognition.live_gallery import LiveGallery


def make_erasure_filter(name: str, embeddings: Embeddings, gallery: LiveGallery) -> RowFilter | None:
    """Return the rows of `embeddings` that remain without the identity `name`, or None if no row has that label.

    Unlabeled rows are erased too if `gallery` identifies them as `name`, or if they share a photo with one of
    its faces and the photo's path has that name.
    """
    key = get_identity_key(name)
    faces = embeddings.faces
    is_erased = match_identity(faces.label, key)
    is_erased_faceless = match_identity([item.label for item in embeddings.faceless_items], key)
    if not is_erased.any() and not is_erased_faceless.any():
        return None
    (unlabeled,) = np.nonzero(faces.identity == "")
    if len(unlabeled) and gallery.spec.matches(embeddings.spec) and (classifier := gallery.get_classifier()):
        result = identify_probes([classifier], [faces[unlabeled]], embeddings.path[unlabeled], min_quality=0)
        is_erased[unlabeled] = match_identity(result.labels, key)
    changed_paths = set(embeddings.path[is_erased])
    named_paths = {path for path in changed_paths if is_named_in_path(path, key)}
    is_erased[unlabeled] |= np.array([path in named_paths for path in embeddings.path[unlabeled]], bool)
    # A cache key without its settings makes the next `embed` process the photo again, not reuse its other faces.
    cache_keys = [
        parse_digest(cache_key) if path in changed_paths else cache_key
        for path, cache_key in zip(embeddings.path, embeddings.cache_key, strict=True)
    ]
    return RowFilter(~is_erased, ~is_erased_faceless, {"stamp": np.array(cache_keys, object), "face": faces.number})
