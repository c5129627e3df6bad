"""Conversion between model files and the classifiers and verifiers of `facecli.recognition`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from facecli.core.embedder_spec import EmbedderSpec
from facecli.core.numeric import sigmoid
from facecli.core.records import Array
from facecli.embedding.lookup import complete_spec
from facecli.io.arrays import Arrays
from facecli.io.model_file import ModelFile, read_model
from facecli.recognition.classifier import Classifier
from facecli.recognition.gallery import Gallery
from facecli.recognition.prototypes import Prototypes
from facecli.recognition.similarity import to_metric_space
from facecli.recognition.verification import Scorer
from facecli.runtime.onnx_session import OnnxSession

# The key in a classifier file of each `Prototypes` field.
PROTOTYPE_KEYS = {"identity_ids": "identity_ids", "means": "centres", "variances": "spread", "weights": "weights"}
LEGACY_COHORT_WEIGHT = 0.3  # of each of the two cohort means, in the scores of a file without `offsets`


def load_classifier(
    path: Path, far: float | None, embedders: Sequence[str] = (), threshold: float | None = None
) -> Classifier:
    """Read a classifier file, for the FPIR `far` (None is the stored one) or else the similarity `threshold`.

    `embedders` are the names or files among which the classifier's embedder and its calibration are looked up.
    """
    model = read_model(path, "classifier")
    settings = model.settings
    arrays = model.arrays
    spec = complete_spec(EmbedderSpec.from_fields(settings["space"]), embedders)
    names = np.array(settings["labels"], object)
    if "offsets" in arrays:
        prototypes = Prototypes(**{field: arrays[key] for field, key in PROTOTYPE_KEYS.items()})
        gallery = Gallery(spec, names, prototypes, arrays["offsets"], arrays["strangers"])
    else:
        gallery = _migrate_gallery(spec, names, arrays)
    if threshold is None and far in (None, settings["far"]):  # the stored rate was checked when the file was written
        classifier = Classifier(gallery, gallery.impostor_model.compute_threshold(settings["far"]), settings["far"])
    else:
        classifier = Classifier.from_gallery(gallery, far, threshold)
    network = OnnxSession(model.graphs["classify"], name=path) if model.graphs else None
    return replace(classifier, network=network, network_weight=settings["network_weight"])


def _migrate_gallery(spec: EmbedderSpec, names: Array, arrays: Arrays) -> Gallery:
    """Convert the gallery of a file of version 0.2 or earlier, which has one centroid per identity and no weights.

    Its held-out scores move by the mean difference between the two normalizations.
    """
    weights = np.full(len(names), np.inf, np.float32)
    prototypes = Prototypes(np.arange(len(names)), arrays["centres"], arrays["spread"], weights)
    gallery = Gallery.from_prototypes(spec, names, prototypes)
    shift = 2 * (LEGACY_COHORT_WEIGHT * arrays["crowding"].mean() - np.median(gallery.offsets))
    return replace(gallery, held_out_scores=arrays["strangers"] + shift)


def serialize_classifier(classifier: Classifier, graph: bytes | None) -> ModelFile:
    """Return the model file of `classifier`. `graph` is its network in ONNX format, or None if it has no network."""
    gallery = classifier.gallery
    settings = {
        "space": gallery.spec.to_fields(),
        "labels": gallery.names.tolist(),
        "far": classifier.far,
        "threshold": classifier.threshold,
        "network_weight": classifier.network_weight,
    }
    arrays = {key: getattr(gallery.prototypes, field) for field, key in PROTOTYPE_KEYS.items()}
    arrays |= {"offsets": gallery.offsets, "strangers": gallery.held_out_scores}
    return ModelFile("classifier", settings, {"classify": graph} if graph else {}, arrays)


def load_verifier(path: Path) -> Scorer:
    """Read a verifier file, as a scorer whose score is the probability of a match."""
    model = read_model(path, "verifier")
    spec = complete_spec(EmbedderSpec.from_fields(model.settings["space"]))
    session = OnnxSession(model.graphs["verify"], name=path)

    def compute_probabilities(first: Array, second: Array) -> Array:
        logits = session(to_metric_space(spec, first), to_metric_space(spec, second))[0][:, 0]
        return sigmoid(logits)

    return Scorer(spec, compute_probabilities, model.settings["threshold"])
