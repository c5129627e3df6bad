"""A cache that limits the repeated identification of one album to the faces that can be identified."""

import numpy as np

from facecli.core.records import Array, EmbeddingMatrix
from facecli.recognition.classifier import Classifier
from facecli.recognition.impostor_model import compute_score_per_decade
from facecli.recognition.similarity import compute_norms, iterate_chunks

ROUNDING_TOLERANCE = 0.01  # in decades; exceeds the rounding of similarities and of the reported scores
CACHE_SLACK = 0.5  # decades by which a prototype's minimum similarity can fall before its entry is recomputed

type _Entry = tuple[float, Array, Array]  # a minimum similarity, and the indices and similarities that reach it


class ProbeFilter:
    """Selects among `embeddings`, (N, D). It compares them only with the prototypes that changed since recent calls."""

    def __init__(self, embeddings: EmbeddingMatrix) -> None:
        self._embeddings = embeddings
        self._norms = compute_norms(embeddings)
        self._entries: dict[bytes, _Entry] = {}
        self._previous_entries: dict[bytes, _Entry] = {}  # an identification has two passes, with different centroids

    def select_probes(self, classifier: Classifier) -> Array:
        """Return an (N,) mask that includes every face whose margin for any identity of `classifier` is at least 0."""
        prototypes = classifier.gallery.prototypes
        decade = compute_score_per_decade(classifier.spec)
        min_similarities = np.full(len(prototypes.means), classifier.threshold - ROUNDING_TOLERANCE * decade)
        if not classifier.is_raw:
            min_similarities += classifier.gallery.compute_min_deductions()
        keys = [row.tobytes() for row in np.column_stack([prototypes.means, prototypes.variances])]
        entries = self._previous_entries | self._entries
        stale_rows = np.flatnonzero(
            [key not in entries or entries[key][0] > bound for key, bound in zip(keys, min_similarities, strict=True)]
        )
        # Equal prototypes share an entry, so the lowest minimum must be stored last.
        stale_rows = stale_rows[np.argsort(-min_similarities[stale_rows])]
        for chunk in iterate_chunks(len(stale_rows), len(self._embeddings)):
            rows = stale_rows[chunk]
            columns = prototypes[rows].compute_similarities(classifier.spec, self._embeddings, norms=self._norms).T
            for row, similarities in zip(rows, columns, strict=True):
                bound = min_similarities[row] - CACHE_SLACK * decade
                (indices,) = np.nonzero(similarities >= bound)
                entries[keys[row]] = bound, indices, similarities[indices]
        self._previous_entries = self._entries
        self._entries = {key: entries[key] for key in keys}
        is_selected = np.zeros(len(self._embeddings), bool)
        for key, bound in zip(keys, min_similarities, strict=True):
            _, indices, similarities = entries[key]
            is_selected[indices[similarities >= bound]] = True
        return is_selected
