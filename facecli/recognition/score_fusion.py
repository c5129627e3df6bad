"""The ranking of identities by the weighted mean of several classifiers' margins."""

from collections.abc import Mapping, Sequence, Set

import numpy as np

from facecli.core.records import Array, Faces
from facecli.recognition.classifier import MIN_TOP2_MARGIN, Classifier
from facecli.recognition.similarity import get_top_k_indices, iterate_chunks

TOP_K = 5
MIN_UNSCALED_MARGIN = -MIN_TOP2_MARGIN  # the lowest margin at which a runner-up can prevent an identification


def rank_identities(
    classifiers: Sequence[Classifier],
    weights: Sequence[float],
    faces: Sequence[Faces],
    rejected: Mapping[int, Set[str]],
) -> tuple[Array, Array]:
    """Return the `TOP_K` names of each face, and their margins in descending order.

    An identity's margin is the weighted mean over the `classifiers` that enroll it. `faces` has the same faces for each
    classifier, from that classifier's embedder; a face has a label only if it was given to `Classifier.add_faces`.
    `rejected` maps a face index to the names whose margin is -inf.
    """
    names = np.unique(np.concatenate([classifier.names for classifier in classifiers]))
    columns = [
        np.searchsorted(names, classifier.names) if len(classifier.names) < len(names) else slice(None)
        for classifier in classifiers
    ]
    fusion_weights = np.zeros((len(classifiers), len(names)), np.float32)
    for classifier_weights, classifier_columns, weight in zip(fusion_weights, columns, weights, strict=True):
        classifier_weights[classifier_columns] = weight
    fusion_weights /= fusion_weights.sum(axis=0)
    shape = len(faces[0]), min(TOP_K, len(names))
    top_indices = np.empty(shape, int)
    top_margins = np.empty(shape)
    column_count = max(faces[0].embedding.shape[1], *(len(classifier.gallery.offsets) for classifier in classifiers))
    for chunk in iterate_chunks(len(faces[0]), column_count):
        all_margins = [
            classifier.compute_margins(probes.embedding[chunk], probes[chunk])
            for classifier, probes in zip(classifiers, faces, strict=True)
        ]
        margins = _fuse_margins(all_margins, columns, fusion_weights) if len(all_margins) > 1 else all_margins[0]
        for index, rejected_names in rejected.items():
            if chunk.start <= index < chunk.stop:
                margins[index - chunk.start, np.isin(names, list(rejected_names))] = -np.inf
        top_indices[chunk] = get_top_k_indices(margins, shape[1])
        top_margins[chunk] = np.take_along_axis(margins, top_indices[chunk], 1)
    return names[top_indices], top_margins


def _fuse_margins(all_margins: Sequence[Array], columns: Sequence[Array | slice], fusion_weights: Array) -> Array:
    """Return the (N, K) weighted mean of each classifier's margins for its `columns`. `fusion_weights` is (S, K).

    Classifiers differ in how far below the threshold they put impostors. An identity that only the more lenient one
    enrolls would then rank first for every impostor, so margins are rescaled. Those above `MIN_UNSCALED_MARGIN` are
    not, because they decide the top-2 margin.
    """
    fused_margins = np.zeros((len(all_margins[0]), fusion_weights.shape[1]), np.float32)
    for margins, classifier_columns, classifier_weights in zip(all_margins, columns, fusion_weights, strict=True):
        fused_margins[:, classifier_columns] += margins * classifier_weights[classifier_columns]
    impostor_scales = (
        np.column_stack([np.maximum(MIN_UNSCALED_MARGIN - margins.mean(axis=1), 1) for margins in all_margins])
        @ fusion_weights
    )
    return fused_margins + np.minimum(fused_margins - MIN_UNSCALED_MARGIN, 0) * (
        impostor_scales.max(axis=1, keepdims=True) / impostor_scales - 1
    )
