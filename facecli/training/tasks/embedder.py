"""Fine-tuning an embedder: an angular margin loss on labeled faces, and distillation from a teacher on all."""

import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from facecli.core.records import Array
from facecli.embedding import convnet
from facecli.embedding.embedder import Embedder
from facecli.embedding.weights import Backbone, StoredWeights
from facecli.embedding.whitening import Whitening
from facecli.recognition.similarity import compute_group_means, l2_normalize
from facecli.training.calibration import PairScores, transfer_calibration
from facecli.training.config import TrainingConfig
from facecli.training.data.calibration_set import CalibrationSet, embed_clean_and_degraded
from facecli.training.data.embedder_dataset import CROP_MARGIN, EmbedderDataset
from facecli.training.data.face_sources import Columns
from facecli.training.data.splits import split_embedder_faces
from facecli.training.embedder_loss import EmbedderLoss
from facecli.training.quantization.embedder import quantize_backbone
from facecli.training.tasks.embedder_network import build_network, extract_backbone
from facecli.training.trainer import Trainer, TrainingData

MARGIN_WEIGHT = 0.02  # beside distillation, whose loss is that much smaller
CENTROID_WEIGHT = 0.35  # in a labeled face's target; the centroid is less noisy than one image
QUANTIZATION_SAMPLE_COUNT = 300
PROCRUSTES_SAMPLE_COUNT = 5000
MAX_CALIBRATION_FACES = 3000

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EmbedderConfig:
    margin: float  # in radians
    freeze: int  # layers that do not learn, counted from the input
    bfloat16: bool


def train_embedder(
    faces: Columns,
    pretrained: Embedder,
    teacher: Embedder | None,
    embedder_config: EmbedderConfig,
    config: TrainingConfig,
    output: Path,
) -> dict[str, Any]:
    """Fine-tune `pretrained` on `faces`, the columns from `crop_training_faces`. Write `output` and return metrics."""
    indices, validation_indices = split_embedder_faces(faces["identity"], config.val_fraction, config.seed)
    is_labeled = faces["identity"] != ""
    identities = _number_identities(faces["identity"], indices)
    dataset = EmbedderDataset(faces["jpeg"], faces["points"], faces["teacher"], identities, convnet.SIZE)
    targets = _align_teacher_embeddings(dataset, pretrained, teacher or pretrained)
    # Errors are measured after whitening, as scores are.
    whitening = (pretrained.whitening or Whitening.fit(targets[indices])).projection
    targets = targets if pretrained.whitening else targets @ whitening
    centroids = (
        compute_group_means(targets[is_labeled], identities[is_labeled])
        if is_labeled.any()
        else np.empty((0, targets.shape[1]))
    )
    targets[is_labeled] += CENTROID_WEIGHT * (centroids[identities[is_labeled]] - targets[is_labeled])
    centroids = centroids[: identities[indices].max() + 1]  # held-out identities must not serve as negatives
    dataset = replace(dataset, targets=targets)

    defaults = {"epochs": 3, "batch_size": 32, "lr": 5e-4, "optimizer": "adamw", "weight_decay": 0.0}
    trainer = Trainer(output, replace(config, init=None).with_defaults(**defaults))
    network = trainer.build_network(
        lambda: build_network(
            pretrained.weights.load_backbone() or [], embedder_config.freeze, bfloat16=embedder_config.bfloat16
        )
    )
    term_weights = {"distillation": float(teacher is not None), "margin": MARGIN_WEIGHT * (len(centroids) > 1)}
    loss = EmbedderLoss(
        network,
        term_weights,
        whitening,
        l2_normalize(centroids),
        embedder_config.margin,
        np.mean(targets**2) * len(whitening),
    )
    history = trainer.fit(loss, TrainingData(dataset, indices, validation_indices))
    if history.best_epoch == 0:
        log.warning("%s: no epoch did better on the held-out faces, so it keeps the starting weights", output)

    trained = _build_quantized_embedder(pretrained, extract_backbone(network), dataset, indices, output.stem)
    # An unlabeled face may be of any identity, so it serves as an impostor only if there are no others.
    evaluation_indices = (
        validation_indices[is_labeled[validation_indices]]
        if len(set(identities[validation_indices]) - {-1}) > 1
        else validation_indices
    )
    before, after = (
        _make_calibration_set(embedder, dataset, evaluation_indices[:MAX_CALIBRATION_FACES], faces["identity"])
        for embedder in (pretrained, trained)
    )
    metrics: dict[str, Any] = {"faces": len(indices), "people": len(set(identities[indices]) - {-1})}
    metrics |= {
        "held_out_faces": len(validation_indices),
        "held_out_people": len(set(identities[validation_indices]) - {-1}),
    }
    metrics |= {"best_epoch": history.best_epoch, "target_cosine": history.best_row.get("val_cosine")}
    if before and after:
        metrics |= _compute_metrics(trained, after, "") | _compute_metrics(pretrained, before, "start_")
        trained = replace(trained, calibration=transfer_calibration(pretrained.spec, before, after))
    trainer.save(None, trained.to_model(), metrics)
    return metrics


def _number_identities(labels: Array, training_indices: Array) -> Array:
    """Return each face's class index, or -1 if it is unlabeled. The training identities come first."""
    training_labels = set(labels[training_indices])
    ordered = sorted(set(labels) - {""}, key=lambda label: (label not in training_labels, label))
    index_by_label = {label: index for index, label in enumerate(ordered)}
    return np.array([index_by_label.get(label, -1) for label in labels])


def _make_calibration_set(
    embedder: Embedder, dataset: EmbedderDataset, indices: Array, identities: Array
) -> CalibrationSet | None:
    if not len(indices):
        return None
    columns = embed_clean_and_degraded(
        embedder, list(map(dataset.get_clean_crop, indices)), dataset.landmarks[indices] - CROP_MARGIN
    )
    return CalibrationSet(identities[indices], **columns).apply_whitening(embedder.whitening)


def _compute_metrics(embedder: Embedder, calibration_set: CalibrationSet, prefix: str) -> dict[str, float]:
    """Return the verification metrics of clean against clean faces, and of degraded against clean faces."""
    return {
        f"{prefix}{kind}{name}": value
        for kind, probes in (("", calibration_set.clean), ("degraded_", calibration_set.degraded))
        if probes is not None
        for name, value in PairScores.of(embedder.spec, probes, calibration_set.clean, calibration_set.identity)
        .compute_metrics()
        .items()
    }


def _align_teacher_embeddings(dataset: EmbedderDataset, pretrained: Embedder, teacher: Embedder) -> Array:
    """Return the teacher's embeddings, rotated and scaled onto the student's (Procrustes). Angles are preserved.

    The rotation is fitted on held-out faces too, because a few faces would leave it arbitrary for all others.
    """
    if teacher.spec.matches(pretrained.spec):
        return dataset.targets.copy()
    sample = range(0, len(dataset.targets), math.ceil(len(dataset.targets) / PROCRUSTES_SAMPLE_COUNT))
    student_embeddings = pretrained.embed(np.array([dataset.get_clean_crop(index) for index in sample]))
    teacher_embeddings = dataset.targets - (dataset.targets.mean(axis=0) if teacher.metric == "euclidean" else 0)
    left, _, right = np.linalg.svd(teacher_embeddings[sample].T @ student_embeddings, full_matrices=False)
    return (
        teacher_embeddings
        @ left
        @ right
        * np.linalg.norm(student_embeddings)
        / np.linalg.norm(teacher_embeddings[sample])
    ).astype(np.float32)


def _build_quantized_embedder(
    pretrained: Embedder, backbone: Backbone, dataset: EmbedderDataset, indices: Array, name: str
) -> Embedder:
    sample = indices[:: math.ceil(len(indices) / QUANTIZATION_SAMPLE_COUNT)]
    examples = np.array([*map(dataset.get_clean_crop, sample), *map(dataset.get_degraded_crop, sample[::2])])
    stored = quantize_backbone(backbone, examples)
    provenance = {"started_from": f"{pretrained.name} ({pretrained.checksum})"}
    return replace(
        pretrained, name=name, checksum=stored.checksum, weights=StoredWeights(stored), provenance=provenance
    )
