"""Retrieval of faces by example, and of the photos that contain several identities."""

from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np

from facecli.core.embedder_spec import EmbedderSpec
from facecli.core.embeddings import Embeddings
from facecli.core.records import Array, Faces
from facecli.recognition.classifier import Classifier
from facecli.recognition.gallery import Gallery
from facecli.recognition.identification import IdentificationResult, identify_probes
from facecli.recognition.impostor_model import DEFAULT_FAR, compute_score_per_decade, get_verification_threshold
from facecli.recognition.similarity import (
    compute_squared_distances,
    group_indices,
    l2_normalize,
    squared_distance_to_score,
    to_metric_space,
)

EXPANSION_MARGIN = 1.0  # decades above the threshold at which a match joins the query


def identify_examples(
    embeddings: Embeddings, queries: Faces, threshold: float | None, min_quality: float | None
) -> tuple[IdentificationResult, set[str]]:
    """Identify `embeddings` against the labeled `queries`. Return the result and the names of the identities.

    Queries that show one identity are enrolled together, under the label of the first.
    """
    spec = embeddings.spec

    identify_against = partial(_identify_against, embeddings, threshold=threshold, min_quality=min_quality)
    labels = queries.label.copy()
    if len(queries) > 1:
        matches = np.column_stack([identify_against(queries[index]).named for index in range(len(queries))])
        for indices in group_examples(spec, to_metric_space(spec, queries.embedding), matches, embeddings.path):
            labels[indices] = labels[indices[0]]
    return identify_against(queries.replace_columns(label=labels)), set(labels)


def _identify_against(
    embeddings: Embeddings, queries: Faces, threshold: float | None, min_quality: float | None
) -> IdentificationResult:
    """Identify `embeddings` at the operating point for a whole album, with query expansion, or at `threshold`."""
    spec = embeddings.spec
    faces = embeddings.faces
    gallery = Gallery.enroll(spec, queries)
    identify = partial(identify_probes, faces=[faces], paths=embeddings.path, min_quality=min_quality, adapt=False)
    if threshold is not None:
        return identify([Classifier.from_gallery(gallery, threshold=threshold)])
    threshold = gallery.impostor_model.compute_album_threshold(len(faces), DEFAULT_FAR)
    threshold = max(threshold, get_verification_threshold(spec))
    matches = identify([Classifier(gallery, threshold + EXPANSION_MARGIN * compute_score_per_decade(spec))])
    expanded = gallery.add_faces(faces.replace_columns(label=matches.labels)[matches.named])
    # Expansion removes the noise of the example. That divides every cosine, also a similar impostor's, by the cosine
    # between the two centroids, so the threshold follows.
    cosines = np.vecdot(l2_normalize(gallery.prototypes.means), l2_normalize(expanded.prototypes.means))
    expanded = replace(expanded, offsets=expanded.offsets + threshold * (1 / cosines - 1))
    result = identify([Classifier(expanded, threshold)])
    return replace(result, similarities=gallery.compute_paired_similarities(faces.embedding, result.top[:, 0]).round(4))


def group_examples(spec: EmbedderSpec, queries: Array, matches: Array, paths: Array) -> list[list[int]]:
    """Return the indices of each identity's `queries`. `matches` is faces × queries, and `paths` has a row per face.

    Two queries are of one identity if most matches of either also match the other, or if they match each other at a
    tenth of the default false match rate, at which fewer relatives do. They are not if one photo has a face that
    matches only the first and a face that matches only the second.
    """
    is_similar = squared_distance_to_score(
        spec, compute_squared_distances(queries, queries)
    ) >= get_verification_threshold(spec) + compute_score_per_decade(spec)
    match_counts = matches.sum(axis=0)
    identity_ids = np.arange(len(queries))
    for first, second in combinations(range(len(queries)), 2):
        shared = matches[:, first] & matches[:, second]
        have_common_matches = 2 * shared.sum() > min(match_counts[first], match_counts[second])
        cooccurrence_paths = set(paths[matches[:, first] & ~shared]) & set(paths[matches[:, second] & ~shared])
        if (is_similar[first, second] or have_common_matches) and not cooccurrence_paths:
            identity_ids[identity_ids == identity_ids[second]] = identity_ids[first]
    return [indices.tolist() for indices in group_indices(identity_ids)]


def rank_cooccurrences(
    embeddings: Embeddings, result: IdentificationResult, identities: set[str]
) -> tuple[Embeddings, IdentificationResult]:
    """Select the faces of `identities` in photos that contain all of them, ranked by the lowest identity score."""
    labels: list[str] = result.labels.tolist()
    scores = result.scores.tolist()
    best_scores_by_path = dict[str, dict[str, float]]()
    match_indices: list[int] = [index for index in np.flatnonzero(result.named).tolist() if labels[index] in identities]
    for index in match_indices:
        best_scores = best_scores_by_path.setdefault(str(embeddings.path[index]), {})
        best_scores[labels[index]] = max(scores[index], best_scores.get(labels[index], 0))
    sort_keys: dict[Any, float] = {
        path: -min(label_scores.values())
        for path, label_scores in best_scores_by_path.items()
        if len(label_scores) == len(identities)
    }
    order = sorted(
        (index for index in match_indices if embeddings.path[index] in sort_keys),
        key=lambda index: (sort_keys[embeddings.path[index]], embeddings.path[index], -scores[index]),
    )
    indices: Array = np.array(order, int)
    return replace(embeddings, faceless_items=[])[indices], result[indices]
