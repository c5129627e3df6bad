"""The identity classifier: a network with two hidden layers, and the gallery that rejects impostors."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from facecli.core.records import Array, Faces
from facecli.evaluation.identification_metrics import compute_ranking_metrics, compute_top_k_metrics
from facecli.pipeline.model_loading import serialize_classifier
from facecli.recognition.classifier import Classifier
from facecli.recognition.enrollment import Enrollment
from facecli.recognition.gallery import Gallery
from facecli.recognition.identification import identify_probes
from facecli.recognition.impostor_model import MIN_TAIL_COUNT, compute_score_per_decade
from facecli.recognition.score_fusion import TOP_K
from facecli.recognition.similarity import get_top_k_indices, iterate_chunks, to_metric_space
from facecli.runtime.onnx_session import OnnxSession
from facecli.training.config import TrainingConfig
from facecli.training.data.samples import InMemorySamples
from facecli.training.data.splits import TEST, TRAIN, VALIDATION, split_within_identities
from facecli.training.export import to_onnx
from facecli.training.layers import make_standardization_layer
from facecli.training.trainer import Objective, Terms, Trainer, TrainingData

NETWORK_WEIGHTS = (0.02, 0.0, 0.06, 0.2)  # in score units per nat; the first wins ties
MIN_STEPS = 300
BATCH_SIZE = 128


def train_classifier(
    enrollment: Enrollment, hidden: tuple[int, ...], far: float | None, config: TrainingConfig, output: Path
) -> dict[str, Any]:
    """Evaluate on a split, then fit on all faces for the same number of epochs. Write `output` and return metrics.

    New images include low-quality faces and outliers, so the test set samples those that were not enrolled.
    """
    enrolled = enrollment.enrolled
    excluded = enrollment.excluded
    spec = enrolled.spec
    faces = enrolled.faces
    classifier = Classifier.of(enrollment, far)
    gallery = classifier.gallery
    network_weights = [weight * compute_score_per_decade(spec) for weight in NETWORK_WEIGHTS]
    embeddings = to_metric_space(spec, faces.embedding)
    identities = np.searchsorted(gallery.names, faces.label)
    samples = InMemorySamples({"embedding": embeddings, "identity": identities.astype(np.int32)})
    subsets = split_within_identities(enrolled, config.val_fraction, config.seed)
    train = np.flatnonzero(subsets == TRAIN)
    validation, test = (np.flatnonzero((subsets == subset) & (faces.copy == 0)) for subset in (VALIDATION, TEST))
    rng = np.random.default_rng(config.seed)
    test_faces = Faces.concat([faces[test], excluded.faces[rng.random(len(excluded)) < config.val_fraction]])
    undetected_labels = [item.label for item in excluded.faceless_items if rng.random() < config.val_fraction]
    epochs = int(np.clip(MIN_STEPS * BATCH_SIZE / len(enrolled), 8 if len(enrolled) > 20_000 else 20, 100))
    trainer = Trainer(
        output,
        config.with_defaults(epochs=epochs, batch_size=BATCH_SIZE, lr=3e-3, optimizer="adamw", weight_decay=0.05),
    )

    def fit_network(data: TrainingData, stage: str, **changes: Any) -> tuple[keras.Model, int]:
        network = trainer.build_network(
            lambda: _build_network(embeddings[data.training_indices], hidden, len(gallery.names))
        )
        return network, trainer.fit(ClassificationLoss(network), data, stage, **changes).epoch

    metrics: dict[str, Any] = {
        "people": len(gallery.names),
        "faces": int((faces.copy == 0).sum()),
        "test_faces": len(test_faces) + len(undetected_labels),
    }
    weight = network_weights[0]
    epochs_run = trainer.config.epochs
    if len(validation) or len(test):
        network, epochs_run = fit_network(TrainingData(samples, train, validation), "")
        candidate = Classifier(
            Gallery.enroll(spec, faces[train]), 0, network=OnnxSession(to_onnx(network), name=output)
        )

        weight = max(
            network_weights,
            key=lambda weight: _evaluate_classifier(replace(candidate, network_weight=weight), faces[validation]).get(
                "map5", 0
            ),
        )
        # The validation photos have done their job. With them enrolled, the test comes closer to the final model.
        candidate = replace(candidate, gallery=Gallery.enroll(spec, faces[subsets != TEST]), network_weight=weight)
        metrics |= _evaluate_classifier(candidate, test_faces, undetected_labels) | _evaluate_network(
            candidate, embeddings[test], faces.label[test]
        )
    network, _ = fit_network(TrainingData(samples, np.arange(len(enrolled)), np.arange(0)), "final", epochs=epochs_run)
    classifier = replace(classifier, network_weight=weight)
    metrics |= {
        "far": classifier.far,
        "threshold": classifier.threshold,
        "calibrated": classifier.far * len(gallery.held_out_scores) >= MIN_TAIL_COUNT,
        "network_weight": weight,
    }
    trainer.save(network, serialize_classifier(classifier, to_onnx(network)), metrics)
    return metrics


def _evaluate_classifier(
    candidate: Classifier, probes: Faces, undetected_labels: Sequence[str] = ()
) -> dict[str, float]:
    result = identify_probes([candidate], [probes], np.arange(len(probes)), adapt=False)
    return compute_top_k_metrics(result, probes.label.tolist(), undetected_labels)


def _evaluate_network(candidate: Classifier, embeddings: Array, true_labels: Array) -> dict[str, float]:
    names = candidate.gallery.names
    network = candidate.network
    top = [
        row
        for rows in iterate_chunks(len(embeddings), len(names))
        if network
        for row in names[get_top_k_indices(network(embeddings[rows])[0], TOP_K)]
    ]
    return {f"network_{name}": value for name, value in compute_ranking_metrics(top, true_labels.tolist()).items()}


def _build_network(embeddings: Array, hidden: tuple[int, ...], identity_count: int) -> keras.Model:
    embedding = keras.Input(embeddings.shape[1:], name="embedding")
    x = make_standardization_layer(embeddings, float(np.sqrt(embeddings.var(axis=0).mean())) + 1e-4)(embedding)
    x = layers.GaussianNoise(0.5)(x)  # simulates the variation of unseen images
    for width in hidden:
        x = layers.Dense(width, activation="relu")(x)
    return keras.Model(embedding, layers.Dense(identity_count)(layers.Dropout(0.2)(x)))


class ClassificationLoss(Objective):
    def __init__(self, network: keras.Model) -> None:
        super().__init__(network, {"cross_entropy": 1.0}, ("accuracy",))

    def compute_terms(self, batch: Terms, training: bool) -> Terms:
        logits = self.network(batch["embedding"], training=training)
        return {
            "cross_entropy": ops.mean(ops.sparse_categorical_crossentropy(batch["identity"], logits, from_logits=True)),
            "accuracy": ops.mean(ops.cast(ops.argmax(logits, axis=1) == batch["identity"], "float32")),
        }
