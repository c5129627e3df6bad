"""Suggest an identity for each face of an album, from the faces that the user confirmed."""

import numpy as np

from facecli.core.embeddings import Embeddings
from facecli.core.records import Array
from facecli.recognition.classifier import Classifier
from facecli.recognition.identification import identify_probes
from facecli.recognition.probe_filter import ProbeFilter
from facecli.recognition.user_labels import UserLabels


def suggest_identities(
    embeddings: Embeddings,
    user_labels: UserLabels,
    threshold: float | None,
    min_quality: float | None,
    probe_filter: ProbeFilter | None = None,
) -> tuple[Array, Array]:
    """Return each face's best identity and its score, both of shape (N,), as `classify-faces --labels` gives them.

    `threshold` is the minimum similarity of a match, or None for the default FPIR. A face without a score has 0,
    as has one that `probe_filter` excludes because it cannot be identified.
    """
    confirmed = user_labels.select_confirmed_faces(embeddings)
    if not confirmed:
        return user_labels.names, np.zeros(len(embeddings))
    classifier = Classifier.from_confirmed(embeddings.spec, confirmed.faces, threshold=threshold)
    result = identify_probes(
        [classifier],
        [embeddings.faces],
        embeddings.path,
        min_quality=min_quality,
        user_labels=user_labels,
        probe_filter=probe_filter,
    )
    return result.top[:, 0], np.nan_to_num(result.scores)
