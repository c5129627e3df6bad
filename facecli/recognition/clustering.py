"""Clustering of faces by identity."""

import numpy as np

from facecli.core.captures import get_capture_ids
from facecli.core.embedder_spec import EmbedderSpec
from facecli.core.embeddings import Embeddings
from facecli.core.records import IGNORED, LOW_QUALITY, OK, Array, Faces
from facecli.recognition.impostor_model import ImpostorModel, compute_score_per_decade, get_cluster_threshold
from facecli.recognition.linkage import Constraints, run_average_linkage
from facecli.recognition.quality_threshold import passes_quality_threshold
from facecli.recognition.similarity import (
    compute_group_means,
    compute_pair_scores,
    copy_to_metric_space,
    group_indices,
    iterate_chunks,
    squared_distance_to_score,
)
from facecli.recognition.user_labels import UserLabels

NO_CLUSTER = -1
# Operating points of a face against the rest of the album: the FPIR at which a cluster of two or three is retained.
PAIR_CLUSTER_FAR = 0.02
TRIPLE_CLUSTER_FAR = 0.16
# Impostors in one album are more similar than in the calibration, and a cluster of two depends on one score. It needs
# a margin above the threshold, in decades, which is interpolated from 0 between two album sizes, in faces.
PAIR_CLUSTER_MARGIN = 0.5
MARGIN_ALBUM_SIZES = (10, 100)


def get_clustering_status(
    faces: Faces, min_quality: float | None, min_size: float, min_sharpness: float, user_labels: UserLabels
) -> Array:
    """Return for each face "ok", or the reason to exclude it from clustering. A confirmed face is always "ok"."""
    conditions = [
        user_labels.names != "",
        user_labels.is_ignored,
        faces.size < min_size,
        faces.sharpness < min_sharpness,
        ~passes_quality_threshold(faces, min_quality),
    ]
    return np.select(conditions, [OK, IGNORED, "too small", "blurred", LOW_QUALITY], OK).astype(object)


def cluster_embeddings(
    embeddings: Embeddings,
    usable: Array,
    threshold: float | None,
    min_faces: int,
    user_labels: UserLabels | None = None,
) -> Array:
    """Return each face's cluster ID, in descending order of cluster size, or `NO_CLUSTER`.

    Only faces in the mask `usable` are clustered. Near-duplicates count once toward `min_faces`, and so do the
    still and the video of a Live Photo.
    """
    cluster_ids = np.full(len(embeddings), NO_CLUSTER)
    spec = embeddings.spec
    user_labels = user_labels or UserLabels(len(embeddings))
    if not usable.any():
        return cluster_ids
    linkage_threshold = get_cluster_threshold(spec) if threshold is None else threshold
    constraints = _build_constraints(embeddings, usable, user_labels)
    linkage = run_average_linkage(spec, embeddings.faces.embedding, linkage_threshold, usable, constraints)
    memberships = np.column_stack([linkage.cluster_ids, get_capture_ids(embeddings)[usable]])[linkage.is_distinct]
    distinct_counts = np.bincount(np.unique(memberships, axis=0)[:, 0])
    is_retained = distinct_counts >= min_faces
    if threshold is None and spec.calibration.impostor_scores:
        is_retained &= ~_find_spurious_clusters(spec, distinct_counts, linkage.mean_squared_distances)
    is_retained[linkage.cluster_ids[list(constraints.names)]] = True
    sizes = np.bincount(linkage.cluster_ids) * is_retained
    cluster_ids[usable] = np.where(is_retained, np.argsort(-sizes, kind="stable").argsort(), NO_CLUSTER)[
        linkage.cluster_ids
    ]
    return cluster_ids


def get_cluster_labels(cluster_ids: Array, user_labels: UserLabels) -> Array:
    """Return for each face the confirmed label in its cluster, or ""."""
    label_by_cluster = {
        cluster_id: name for cluster_id, name in zip(cluster_ids.tolist(), user_labels.names, strict=True) if name
    }
    return np.array([label_by_cluster.get(cluster_id, "") for cluster_id in cluster_ids.tolist()], object)


def _build_constraints(embeddings: Embeddings, usable: Array, user_labels: UserLabels) -> Constraints:
    usable_indices = (np.cumsum(usable) - 1).tolist()
    return Constraints(
        {usable_indices[index]: frames for index, frames in _find_cooccurrences(embeddings).items() if usable[index]},
        {index: name for index, name in enumerate(user_labels.names[usable]) if name},
        {usable_indices[index]: names for index, names in user_labels.rejected_names.items() if usable[index]},
        embeddings.faces.quality[usable],
    )


def _find_cooccurrences(embeddings: Embeddings) -> dict[int, set[str]]:
    """Map face indices to the frames that they share: a photo's path, or the start time of an overlapping track."""
    multi_face_paths = set(embeddings.path[embeddings.faces.number > 0])
    start_times = embeddings.faces.seconds[:, 0]
    frames = {index: {path} for index, path in enumerate(embeddings.path) if path in multi_face_paths}
    (track_indices,) = np.nonzero(np.isfinite(start_times))
    for indices in (track_indices[group] for group in group_indices(embeddings.path[track_indices])):
        for index in indices.tolist():
            shared_times = start_times[indices][~embeddings.faces[index].is_absent_at(start_times[indices])]
            frames[index] = {f"{embeddings.path[index]} at {time}" for time in shared_times}
    return frames


def _find_spurious_clusters(spec: EmbedderSpec, sizes: Array, mean_squared_distances: Array) -> Array:
    """Return the mask of clusters of at most three faces whose similarity impostors reach in an album this large."""
    impostor_model = ImpostorModel(spec, int(sizes.sum()))
    min_scores = np.where(sizes > 2, *map(impostor_model.predict_score, (TRIPLE_CLUSTER_FAR, PAIR_CLUSTER_FAR)))
    margin = np.interp(
        np.log(sizes.sum()), np.log(MARGIN_ALBUM_SIZES), (0, PAIR_CLUSTER_MARGIN)
    ) * compute_score_per_decade(spec)
    min_scores = np.maximum(min_scores, get_cluster_threshold(spec) + (sizes == 2) * margin)
    return (sizes <= 3) & (squared_distance_to_score(spec, mean_squared_distances) < min_scores)


def compute_centroid_scores(embeddings: Embeddings, cluster_ids: Array) -> Array:
    """Return each face's score against its cluster's centroid, or NaN for a face in no cluster."""
    scores = np.full(len(embeddings), np.nan)
    is_clustered = cluster_ids != NO_CLUSTER
    if is_clustered.any():
        members = copy_to_metric_space(embeddings.spec, embeddings.faces.embedding, is_clustered)
        member_cluster_ids = cluster_ids[is_clustered]
        centroids = compute_group_means(members, member_cluster_ids)
        scores[is_clustered] = np.concatenate(
            [
                compute_pair_scores(embeddings.spec, members[chunk], centroids[member_cluster_ids[chunk]])
                for chunk in iterate_chunks(*members.shape)
            ]
        )
    return scores.round(4)
