"""The two operating points of anonymization on the identification rule. docs/anonymize.md gives their origin."""

from collections import Counter
from collections.abc import Set

import numpy as np

from facecli.core.embedder_spec import EmbedderSpec
from facecli.core.labels import LabelState
from facecli.core.records import Array, Faces
from facecli.recognition.classifier import Classifier
from facecli.recognition.gallery import Gallery
from facecli.recognition.identification import IdentificationResult, identify_probes
from facecli.recognition.impostor_model import DEFAULT_PAIR_FAR, compute_score_per_decade, extrapolate_impostor_score
from facecli.recognition.user_labels import UserLabels

# Decades above the similarity at `DEFAULT_PAIR_FAR`. The score's threshold falls with the number of identities, but
# each identity has as many relatives in a small gallery as in a large one.
KEEP_SIMILARITY_MARGIN = 3.0
MIN_KEEP_SCORE = 0.5
# A face is ruled out below this score. It must be less than 0.269, the score of a tie between two identities.
RULE_OUT_SCORE = 0.25
MIN_RULE_OUT_QUALITY = 0.8  # a small, blurred or occluded face has a low score even against its own identity


def get_min_keep_similarity(spec: EmbedderSpec) -> float:
    margin = KEEP_SIMILARITY_MARGIN * compute_score_per_decade(spec)
    return float(extrapolate_impostor_score(spec, DEFAULT_PAIR_FAR)) + margin


def match_kept_identities(
    classifier: Classifier, identities: Set[str], faces: Faces, paths: Array, user_labels: UserLabels
) -> tuple[IdentificationResult, Array]:
    """Identify N `faces`, jointly within each of `paths`, (N,). Also return whether each is one of `identities`.

    There are no pseudo-labels, because a false one could expose all faces of an impostor.
    """
    result = identify_probes([classifier], [faces], paths, user_labels=user_labels, adapt=False)
    is_similar = result.similarities >= get_min_keep_similarity(classifier.spec)
    is_match = (result.scores >= MIN_KEEP_SCORE) & (is_similar | (user_labels.names != ""))
    return result, is_match & np.isin(result.labels, list(identities))


def rule_out_identities(
    classifier: Classifier, identities: Set[str], faces: Faces, user_labels: UserLabels
) -> tuple[IdentificationResult, Array]:
    """Score N `faces` against `identities` alone. Also return whether each face is none of them.

    The steps that make identification stricter are omitted: other enrolled identities and other faces in a photo do not
    compete, and relatives among `identities` do not raise the threshold. Only rejections in `user_labels` apply.
    """
    is_selected = np.isin(classifier.names, list(identities))
    selected = classifier.gallery.rename_identities(np.where(is_selected, classifier.names, ""))
    gallery = Gallery.from_prototypes(selected.spec, selected.names, selected.prototypes)
    rejections = {index: LabelState(rejected_names=names) for index, names in user_labels.rejected_names.items()}
    result = identify_probes(
        [Classifier.from_gallery(gallery)],
        [faces],
        np.arange(len(faces)),
        user_labels=UserLabels(len(faces), rejections),
    )
    is_reliable = result.is_scored & ~(faces.quality < MIN_RULE_OUT_QUALITY)
    return result, is_reliable & ~(result.scores >= RULE_OUT_SCORE)


def find_aliases(result: IdentificationResult, user_labels: UserLabels) -> dict[str, str]:
    """Map each confirmed name to the identity that `result` gives to at least half of its faces that have a score.

    A name is no alias of an identity that one of its faces rejects.
    """
    is_selected = (user_labels.names != "") & result.is_scored
    face_counts = Counter(user_labels.names[is_selected])
    is_match = is_selected & result.named
    match_counts = Counter(zip(user_labels.names[is_match], result.top[is_match, 0], strict=True))
    rejections = {(state.name, name) for state in user_labels.states.values() for name in state.rejected_names}
    return {
        name: identity
        for (name, identity), count in match_counts.items()
        if 2 * count >= face_counts[name] and (name, identity) not in rejections
    }
