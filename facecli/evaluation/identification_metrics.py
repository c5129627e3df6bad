"""Metrics of open-set identification: rank accuracy, TPIR and FPIR."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from facecli.core.embeddings import Embeddings
from facecli.core.records import UNKNOWN
from facecli.recognition.identification import IdentificationResult
from facecli.recognition.score_fusion import TOP_K


def compute_ranking_metrics(rankings: Sequence[Sequence[str]], true_labels: Sequence[str]) -> dict[str, Any]:
    """Return rank-1 and rank-5 accuracy, and the mean reciprocal rank as `map5`."""
    ranks = np.array(
        [
            list(ranking).index(label) + 1 if label in ranking else np.inf
            for ranking, label in zip(rankings, true_labels, strict=True)
        ]
    )
    if not len(ranks):
        return {}
    return {"top1": np.mean(ranks == 1), "top5": np.mean(ranks <= TOP_K), "map5": np.mean(1 / ranks)}


def compute_top_k_metrics(
    result: IdentificationResult, labels: Sequence[str], faceless_labels: Sequence[str] = ()
) -> dict[str, Any]:
    """Return the ranking metrics of enrolled identities. Unscored faces and `faceless_labels` count as misses."""
    rankings = [
        candidates if is_scored else () for candidates, is_scored in zip(result.top, result.is_scored, strict=True)
    ]
    return compute_ranking_metrics([*rankings, *[()] * len(faceless_labels)], [*labels, *faceless_labels])


def compute_identification_metrics(
    embeddings: Embeddings, result: IdentificationResult, enrolled: set[str]
) -> dict[str, Any]:
    """Return counts, TPIR (`named_right`) and FPIR (`strangers_named`).

    A face whose label is not in `enrolled` is an impostor. A photo without a face, or an unscored face, counts as
    unidentified.
    """
    metrics: dict[str, Any] = {
        "faces": len(embeddings),
        "named": int(result.named.sum()),
        "no_verdict": int((~result.is_scored).sum()),
    }
    (labeled_indices,) = np.nonzero(embeddings.faces.label != "")
    faceless_labels = [item.label for item in embeddings.faceless_items if item.label]
    true_labels = np.array(
        [
            label if label in enrolled else UNKNOWN
            for label in (*embeddings.faces.label[labeled_indices], *faceless_labels)
        ],
        object,
    )
    if not len(true_labels):
        return metrics
    is_enrolled = true_labels != UNKNOWN
    predicted_labels = np.array([*result.labels[labeled_indices], *[UNKNOWN] * len(faceless_labels)], object)
    enrolled_indices = labeled_indices[is_enrolled[: len(labeled_indices)]]
    candidates = result.get_ranked_labels()
    metrics |= {
        "known": int(is_enrolled.sum()),
        "strangers": int((~is_enrolled).sum()),
        "accuracy": np.mean(predicted_labels == true_labels),
    }
    metrics |= compute_top_k_metrics(
        result[enrolled_indices],
        embeddings.faces.label[enrolled_indices].tolist(),
        [label for label in faceless_labels if label in enrolled],
    )
    open_set_metrics = compute_ranking_metrics(
        [*(candidates[index] for index in labeled_indices), *[[UNKNOWN]] * len(faceless_labels)], true_labels.tolist()
    )
    metrics["map5"] = open_set_metrics["map5"]
    if is_enrolled.any():
        metrics["named_right"] = np.mean(predicted_labels[is_enrolled] == true_labels[is_enrolled])
        metrics["named_wrong"] = np.mean(
            (predicted_labels[is_enrolled] != true_labels[is_enrolled]) & (predicted_labels[is_enrolled] != UNKNOWN)
        )
    if not is_enrolled.all():
        metrics["strangers_named"] = np.mean(predicted_labels[~is_enrolled] != UNKNOWN)
    return metrics
