"""The VGG-style face/background classifier for 64×64 windows."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from facecli.core.errors import FacecliError
from facecli.detection.sliding_window import WINDOW_BATCH_SIZE, WindowDetector
from facecli.evaluation.detection_metrics import compute_window_metrics
from facecli.evaluation.roc import Roc
from facecli.io.model_file import ModelFile
from facecli.training.config import TrainingConfig
from facecli.training.data.splits import split_by_group
from facecli.training.data.window_dataset import WindowDataset
from facecli.training.export import to_onnx
from facecli.training.layers import apply_conv_block, normalize_pixels
from facecli.training.trainer import Objective, Terms, Trainer, TrainingData

LABEL_SMOOTHING = 0.004  # keeps probabilities below 1, where they would saturate and no longer rank detections


def train_vgg(
    windows: WindowDataset, validation: WindowDataset | None, config: TrainingConfig, output: Path
) -> dict[str, Any]:
    """Train and save the classifier, with the most accurate threshold on the validation windows."""
    if len(np.unique(windows.target)) < 2:
        raise FacecliError("the windows must contain both faces and background")
    config = config.with_defaults(epochs=15, batch_size=64, lr=3e-3, optimizer="adamw", weight_decay=0.05)
    trainer = Trainer(output, config)
    training_indices, validation_indices = split_by_group(
        windows.groups, 0 if validation else config.val_fraction, config.seed
    )
    if validation:
        validation_indices = np.arange(len(validation.target))
    else:
        validation = windows
    network = trainer.build_network(_build_network)
    trainer.fit(WindowLoss(network), TrainingData(windows, training_indices, validation_indices, validation))
    model = ModelFile("detector", {"architecture": "vgg", "threshold": 0.5}, {"classify": to_onnx(network)})
    metrics: dict[str, Any] = {}
    if len(np.unique(validation.target[validation_indices])) == 2:
        detector = WindowDetector(model, "cpu", output)
        index_batches = np.array_split(validation_indices, 1 + len(validation_indices) // WINDOW_BATCH_SIZE)
        prob = np.concatenate(
            [detector.classify(validation.get_batch(indices, None)["input"]) for indices in index_batches]
        )
        target = validation.target[validation_indices, 0]
        window_metrics, _ = compute_window_metrics(prob, target, Roc.of(prob, target).find_best_threshold())
        metrics = {name: window_metrics[name] for name in ("accuracy", "auc", "threshold", "windows")}
        model = replace(model, settings=model.settings | {"threshold": window_metrics["threshold"]})
    trainer.save(network, model, metrics)
    return metrics


def _build_network() -> keras.Model:
    """Build a fully convolutional network without padding: one logit per 64×64 crop, or a logit map per image."""
    pixels = keras.Input((None, None, 3), name="pixels")
    # The first convolution has a stride of 2, because a block at full resolution would double the run time.
    x = apply_conv_block(normalize_pixels(pixels), 16, 6, 2, padding="valid")
    for width, kernels in (32, (3, 3)), (64, (3, 2)):
        for kernel in kernels:
            x = apply_conv_block(x, width, kernel, padding="valid")
        x = layers.MaxPooling2D()(x)
    x = layers.Dropout(0.2)(apply_conv_block(x, 128, 5, padding="valid"))
    return keras.Model(pixels, layers.Conv2D(1, 1)(x))


class WindowLoss(Objective):
    def __init__(self, network: keras.Model) -> None:
        super().__init__(network, {"cross_entropy": 1.0}, ("accuracy",))

    def compute_terms(self, batch: Terms, training: bool) -> Terms:
        logits = self.network(ops.cast(batch["input"], "float32"), training=training)[:, 0, 0]
        target = batch["target"]
        smoothed = target * (1 - 2 * LABEL_SMOOTHING) + LABEL_SMOOTHING
        return {
            "cross_entropy": ops.mean(ops.binary_crossentropy(smoothed, logits, from_logits=True)),
            "accuracy": ops.mean(ops.cast((logits > 0) == (target > 0.5), "float32")),
        }
