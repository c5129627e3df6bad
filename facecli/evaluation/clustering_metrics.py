"""Pairwise precision, recall and F-score of a clustering."""

from typing import Any

import numpy as np

from facecli.core.records import Array


def compute_clustering_metrics(cluster_ids: Array, labels: Array) -> dict[str, Any]:
    """Return cluster counts, and pairwise metrics over the faces whose label is not "". ID -1 is no cluster."""
    metrics: dict[str, Any] = {
        "faces": len(cluster_ids),
        "clusters": int(cluster_ids.max(initial=-1)) + 1,
        "ungrouped": int((cluster_ids < 0).sum()),
    }

    def count_pairs(*keys: Array) -> int:
        counts = np.unique(np.column_stack(keys), axis=0, return_counts=True)[1]
        return int(counts @ (counts - 1)) // 2

    identity_ids = np.unique(labels[labels != ""], return_inverse=True)[1]
    cluster_ids = cluster_ids[labels != ""]
    if genuine_count := count_pairs(identity_ids):
        predicted_count = count_pairs(cluster_ids[cluster_ids >= 0])
        true_positive_count = count_pairs(cluster_ids[cluster_ids >= 0], identity_ids[cluster_ids >= 0])
        metrics |= {
            "precision": true_positive_count / predicted_count if predicted_count else None,
            "recall": true_positive_count / genuine_count,
            "pairwise_f": 2 * true_positive_count / (predicted_count + genuine_count),
        }
    return metrics
