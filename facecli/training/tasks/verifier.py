"""The Siamese head over frozen embeddings. It replaces the distance or PLDA only if it is significantly better."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from facecli.core.errors import FacecliError
from facecli.core.records import Array
from facecli.io.model_file import ModelFile
from facecli.recognition.similarity import to_metric_space
from facecli.recognition.verification import EmbeddedPairs
from facecli.training.config import TrainingConfig
from facecli.training.data.pairs import infer_pair_identities
from facecli.training.data.samples import InMemorySamples
from facecli.training.data.splits import split_pairs
from facecli.training.export import to_onnx
from facecli.training.layers import Distance, NeuralTensor, RadialBasis
from facecli.training.plda import Plda
from facecli.training.tasks.verifier_baseline import PairLabels, select_baseline
from facecli.training.tasks.verifier_report import ValidationResult, compute_verifier_metrics
from facecli.training.trainer import Objective, Terms, Trainer, TrainingData

MIN_PAIRS_PER_CLASS = 5

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class VerifierConfig:
    slices: int
    rbf: bool
    hidden: int


def train_verifier(
    embedded_pairs: EmbeddedPairs, head_config: VerifierConfig, config: TrainingConfig, output: Path
) -> dict[str, Any]:
    usable = embedded_pairs.is_usable
    labels = PairLabels(
        np.array([bool(pair.same) for pair in embedded_pairs.pairs]), infer_pair_identities(embedded_pairs.pairs)
    )[usable]
    is_genuine = labels.same
    if min(is_genuine.sum(), (~is_genuine).sum()) < MIN_PAIRS_PER_CLASS:
        raise FacecliError(
            f"training needs {MIN_PAIRS_PER_CLASS} pairs of the same person "
            f"and {MIN_PAIRS_PER_CLASS} of different people, with faces"
        )
    first, second = (
        to_metric_space(embedded_pairs.spec, embedded_pairs.embeddings[side])
        for side in embedded_pairs.pair_indices[usable].T
    )
    baseline = select_baseline(first, second, labels, config.seed)
    training_indices, validation_indices = split_pairs(labels.identities, config.val_fraction, config.seed)
    if not (labels[training_indices].has_both_classes and labels[validation_indices].has_both_classes):
        training_indices = np.arange(len(is_genuine))
        validation_indices = np.arange(0)

    trainer = Trainer(
        output, config.with_defaults(epochs=40, batch_size=64, lr=5e-4, optimizer="adamw", weight_decay=0.01)
    )
    initial_model = baseline.fit(first[training_indices], second[training_indices], labels[training_indices])
    network = trainer.build_network(lambda: _build_network(initial_model, head_config))
    if len(validation_indices) or config.init:  # a new network that cannot be tested would not be kept
        trainer.fit(PairLoss(network), _make_training_data(first, second, labels, training_indices, validation_indices))
    logits = ops.convert_to_numpy(network([first[validation_indices], second[validation_indices]]))[:, 0]
    validation = ValidationResult(
        labels[validation_indices],
        logits,
        initial_model.compute_scores(first[validation_indices], second[validation_indices]),
    )

    metrics: dict[str, Any] = {"pairs": len(is_genuine), "validation_pairs": len(validation_indices)}
    if config.init and not validation.is_significant_loss:
        method = "network"
        log.warning("%s: it may have seen these people, so no accuracy is reported; try verify-pairs", config.init)
    elif validation.is_significant_gain:
        method = "network"
        metrics |= compute_verifier_metrics(labels, baseline, validation)
    else:
        network.set_weights(_build_network(baseline.fit(first, second, labels), head_config).get_weights())
        method = "distance" if baseline.shrinkage is None else "plda"
        metrics |= compute_verifier_metrics(labels, baseline)
    metrics |= {"method": method, "improved_on_distance": method != "distance"}
    model = ModelFile(
        "verifier", {"space": embedded_pairs.spec.to_fields(), "threshold": 0.5}, {"verify": to_onnx(network)}
    )
    trainer.save(network, model, metrics)
    return metrics


def _make_training_data(
    first: Array, second: Array, labels: PairLabels, training_indices: Array, validation_indices: Array
) -> TrainingData:
    weights = np.zeros(len(first), np.float32)
    for indices in (
        training_indices,
        validation_indices,
    ):  # the split drops more impostor pairs, so each subset is balanced separately
        weights[indices] = labels[indices].compute_weights()
    columns = {"first": first, "second": second, "same": labels.same.astype(np.float32), "weight": weights}
    return TrainingData(InMemorySamples(columns), training_indices, validation_indices)


def _build_network(baseline: Plda, head_config: VerifierConfig) -> keras.Model:
    """Return a network whose logit is that of `baseline`, plus a learned correction that is initially 0."""
    size = len(baseline.mean)
    inputs = [keras.Input((size,), name=name) for name in ("first", "second")]
    projection_layer = layers.Dense(size)
    pair = list(map(projection_layer, inputs))
    projection_layer.set_weights([baseline.projection, -baseline.mean @ baseline.projection])
    features = NeuralTensor(head_config.slices)(pair)
    if head_config.rbf:
        features = layers.Concatenate()([features, RadialBasis()(Distance()(pair))])
    correction = layers.Dense(1, kernel_initializer="zeros")(
        layers.Dense(head_config.hidden, activation="relu")(features)
    )
    difference_and_sum = layers.Concatenate()([layers.Subtract()(pair), layers.Add()(pair)])
    score_layer = layers.Dense(1)
    score = score_layer(layers.Multiply()([difference_and_sum] * 2))
    score_layer.set_weights(
        [np.append(baseline.difference_weights, baseline.sum_weights)[:, None], np.array([baseline.offset])]
    )
    return keras.Model(inputs, layers.Add()([score, layers.Rescaling(4.0)(correction)]))


class PairLoss(Objective):
    def __init__(self, network: keras.Model) -> None:
        super().__init__(network, {"cross_entropy": 1.0}, ("accuracy",))

    def compute_terms(self, batch: Terms, training: bool) -> Terms:
        logits = self.network([batch["first"], batch["second"]], training=training)[:, 0]
        is_genuine = batch["same"]
        return {
            "cross_entropy": ops.mean(ops.binary_crossentropy(is_genuine, logits, from_logits=True) * batch["weight"]),
            "accuracy": ops.mean(ops.cast((logits > 0) == (is_genuine > 0.5), "float32")),
        }
