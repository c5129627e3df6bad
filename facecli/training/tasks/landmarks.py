"""Landmark networks, and their loss with the structure and context terms of Zeng et al. (IEEE TIP, 2018)."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from facecli.core import boxes, transforms
from facecli.core.errors import FacecliError
from facecli.core.records import Array
from facecli.core.serialization import serialize_record
from facecli.evaluation.landmark_metrics import LandmarkComparison
from facecli.io.model_file import ModelFile
from facecli.landmarks.cropping import denormalize_landmarks, make_landmark_crop_transform
from facecli.landmarks.dataset import Dataset, Sample
from facecli.landmarks.predictor import LandmarkModel
from facecli.landmarks.scheme import Scheme
from facecli.training.config import TrainingConfig
from facecli.training.data.landmark_dataset import LandmarkDataset, compute_mean_shape
from facecli.training.data.splits import assign_group_folds, split_by_group
from facecli.training.export import to_onnx
from facecli.training.layers import (
    OffsetsFromRoots,
    PointVotes,
    SubtractMean,
    Tensor,
    apply_conv_block,
    apply_residual_block,
    compute_l2_norm,
    compute_masked_mean,
    merge_top_down,
    normalize_pixels,
    sample_bilinear,
)
from facecli.training.tasks import context_network
from facecli.training.trainer import Objective, Terms, Trainer, TrainingData

DEFAULT_TOTAL_SAMPLES = 140_000  # the default epoch count gives about this many training samples in total
MAX_EPOCHS = 400
MAX_BIAS_SAMPLES = 2000
# Strong augmentation helps small data sets, but reduces precision on clear faces. So training ends with a fine-tuning
# stage, at these fractions of the main stage's epochs, learning rate and augmentation strength.
FINETUNE_EPOCH_FRACTION = 1 / 7
FINETUNE_LR_FRACTION = 0.2
FINETUNE_STRENGTH = 0.2

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LandmarkConfig:
    """The architecture and loss weights. Each field has the name of its `train-landmarks` option."""

    arch: str
    input_size: int | None
    width: int
    hidden: tuple[int, ...]
    augment: bool | None
    subtract_mean: bool
    structure_weight: float
    context_weight: float


def train_landmarks(
    dataset: Dataset,
    validation: Dataset | None,
    model_config: LandmarkConfig,
    fold_count: int,
    config: TrainingConfig,
    output: Path,
) -> dict[str, Any]:
    """Train a model on `dataset`, save it to `output`, and return its validation metrics.

    If `fold_count` is not 0, the metrics come from cross-validation, and the saved model is trained on all samples.
    """
    if model_config.structure_weight and not dataset.scheme.groups:
        raise FacecliError(
            f"the scheme of {dataset.scheme.landmark_count} landmarks has no groups for `structure_weight=`"
        )
    if validation and (validation.scheme.landmark_count, validation.is_grayscale) != (
        dataset.scheme.landmark_count,
        dataset.is_grayscale,
    ):
        raise FacecliError("`val=` must have the landmark count and color mode of the training data")
    if fold_count > len(set(dataset.group_ids)):
        raise FacecliError(f"`folds={fold_count}` needs at least that many source images")
    epochs = min(MAX_EPOCHS, -(-DEFAULT_TOTAL_SAMPLES // len(dataset.group_ids)))
    if model_config.arch == "mlp":
        config = config.with_defaults(
            epochs=MAX_EPOCHS, batch_size=128, lr=0.03, optimizer="nesterov", weight_decay=0.0
        )
    else:
        config = config.with_defaults(epochs=epochs, batch_size=32, lr=4e-3, optimizer="adamw", weight_decay=0.05)
    trainer = Trainer(output, config)
    fold_ids = assign_group_folds(dataset.group_ids, fold_count, config.seed)
    fold_metrics = [
        _fit_model(
            trainer,
            dataset,
            np.flatnonzero(fold_ids != fold),
            dataset,
            np.flatnonzero(fold_ids == fold),
            model_config,
            f"fold{fold + 1}",
        )[2]
        for fold in range(fold_count)
    ]
    indices, validation_indices = split_by_group(
        dataset.group_ids, 0 if validation or fold_count else config.val_fraction, config.seed
    )
    validation_indices = np.arange(len(validation.group_ids)) if validation else validation_indices
    network, model, metrics = _fit_model(
        trainer, dataset, indices, validation or dataset, validation_indices, model_config, ""
    )
    for name in ("rmse", "nme") if fold_count else ():
        values = [fold_result[name] for fold_result in fold_metrics]
        metrics = (
            {name: float(np.mean(values))}
            | metrics
            | {f"fold_{name}": values, f"fold_{name}_std": float(np.std(values))}
        )
    trainer.save(network, model, metrics)
    return metrics


def _fit_model(
    trainer: Trainer,
    dataset: Dataset,
    indices: Array,
    validation: Dataset,
    validation_indices: Array,
    model_config: LandmarkConfig,
    stage: str,
) -> tuple[keras.Model, ModelFile, dict[str, Any]]:
    """Train on `dataset` at `indices`. Return the network, its model file, and its metrics on `validation_indices`."""
    scheme = dataset.scheme
    validation_indices = validation_indices[~validation.is_augmented[validation_indices]]
    size = _get_input_size(model_config, dataset)
    mean_shape = compute_mean_shape(dataset, indices, size)
    if np.isnan(mean_shape).all():
        raise FacecliError("the training data has no labeled landmarks")
    template = (
        mean_shape if (model_config.arch != "mlp" if model_config.augment is None else model_config.augment) else None
    )
    network = trainer.build_network(lambda: _build_network(model_config, dataset, size))
    samples = LandmarkDataset(dataset, size, template)
    loss = LandmarkLoss(network, scheme, model_config)
    history = trainer.fit(
        loss, TrainingData(samples, indices, validation_indices, LandmarkDataset(validation, size, None)), stage
    )
    effective_epochs = min(history.epoch, 2 * history.best_epoch)  # an early best epoch indicates overfitting
    if template is not None and (epochs := int(effective_epochs * FINETUNE_EPOCH_FRACTION)):
        # Fine-tuning epochs differ by less than the noise of the validation loss, so keep the last one.
        finetune_samples = replace(samples, strength=FINETUNE_STRENGTH)
        learning_rate = FINETUNE_LR_FRACTION * (trainer.config.lr or 0)
        trainer.fit(
            loss,
            TrainingData(finetune_samples, indices, validation_indices[:0]),
            f"{stage}.gentle".lstrip("."),
            epochs=epochs,
            lr=learning_rate,
        )
    settings = {
        "architecture": model_config.arch,
        "scheme": serialize_record(scheme),
        "size": size,
        "zoom": dataset.crop_scale,
        "grey": dataset.is_grayscale,
    }
    model = ModelFile(
        "landmarks", settings, {"points": to_onnx(network)}, {} if template is None else {"template": template}
    )
    if template is not None and scheme.mirror_indices:
        model = _add_bias(model, dataset, indices)
    if not len(validation_indices):
        return network, model, {}

    def predict_mean_shape(sample: Sample) -> Array:
        return transforms.transform_points(
            np.nan_to_num(mean_shape), np.linalg.inv(make_landmark_crop_transform(sample.box, dataset.crop_scale, size))
        )

    metrics = _evaluate_predictor(LandmarkModel(model).predict_sample, validation, validation_indices)
    metrics["mean_shape_rmse"] = _evaluate_predictor(predict_mean_shape, validation, validation_indices)["rmse"]
    if metrics["rmse"] > metrics["mean_shape_rmse"]:
        log.warning("%s: the validation RMSE is worse than the mean shape's; train for more epochs", trainer.output)
    return network, model, metrics


def _add_bias(model: ModelFile, dataset: Dataset, indices: Array) -> ModelFile:
    """Return `model` with its `bias` array, estimated on the samples at `indices`.

    Mirror augmentation makes a network symmetric, but labels often have a lateral bias, as those of 300-W do.
    """
    indices = indices[~dataset.is_augmented[indices]]
    zero_bias = np.zeros((dataset.scheme.landmark_count, 2))
    unbiased = LandmarkModel(replace(model, arrays=model.arrays | {"bias": zero_bias}))
    bias = unbiased.estimate_bias(dataset[index] for index in indices[:: 1 + len(indices) // MAX_BIAS_SAMPLES])
    return replace(model, arrays=model.arrays | {"bias": bias})


def _evaluate_predictor(predict: Callable[[Sample], Array], dataset: Dataset, indices: Array) -> dict[str, Any]:
    true_items = []
    predicted_items = []
    for index in indices:
        sample = replace(dataset[index], path=str(index))
        true_items.append(sample.to_media_item(sample.landmarks))
        predicted_items.append(sample.to_media_item(predict(sample)))
    metrics = LandmarkComparison.from_items(
        true_items, predicted_items, dataset.scheme, "eyes" if dataset.scheme.eyes else "box", str
    ).compute_metrics([0.1])
    return {name: metrics[name] for name in ("faces", "rmse", "nme", "normalisation", "failure_rate")}


def _get_input_size(model_config: LandmarkConfig, dataset: Dataset) -> int:
    if model_config.input_size:
        return model_config.input_size
    return min(dataset.size, 96) if model_config.arch == "mlp" else int(np.clip(dataset.size // 16 * 16, 32, 96))


def _build_network(model_config: LandmarkConfig, dataset: Dataset, size: int) -> keras.Model:
    """Build a network that outputs (x, y) in -1 to 1 per landmark, then per group root if the structure term is on."""
    groups = list(dataset.scheme.groups.values()) if model_config.structure_weight else []
    pixels = keras.Input((size, size, 1 if dataset.is_grayscale else 3), name="pixels")
    if model_config.subtract_mean:
        subtract = SubtractMean()
        x = layers.Rescaling(1 / 128)(subtract(pixels))
        transform = make_landmark_crop_transform(boxes.to_square_boxes(dataset[0].box), dataset.crop_scale, size)
        subtract.set_weights(
            [transforms.warp_image(dataset.get_mean_image(), transform, size).reshape(pixels.shape[1:])]
        )
    else:
        x = normalize_pixels(pixels)
    output_count = dataset.scheme.landmark_count + len(groups)
    coordinates = (
        _apply_mlp(x, model_config.hidden, output_count)
        if model_config.arch == "mlp"
        else _apply_convnet(x, model_config.width, output_count)
    )
    return keras.Model(pixels, OffsetsFromRoots(groups)(coordinates) if groups else coordinates)


def _apply_mlp(x: Tensor, hidden: tuple[int, ...], output_count: int) -> Tensor:
    x = layers.Flatten()(x)
    for width in hidden:
        x = layers.Dense(width, activation="relu")(x)
    return layers.Reshape((output_count, 2))(layers.Dense(2 * output_count, kernel_initializer="zeros")(x))


def _apply_convnet(x: Tensor, width: int, output_count: int) -> Tensor:
    x = apply_conv_block(x, 16, stride=2)
    x = apply_conv_block(x, 2 * width, stride=2)
    x = apply_conv_block(x, 2 * width)
    fine = apply_residual_block(apply_conv_block(x, 3 * width, stride=2))
    coarse = apply_residual_block(apply_residual_block(apply_conv_block(fine, 4 * width, stride=2)))
    x = apply_conv_block(merge_top_down(fine, coarse, 3 * width), 3 * width)
    return PointVotes()(layers.Conv2D(3 * output_count, 1, kernel_initializer="zeros")(x))


class LandmarkLoss(Objective):
    """The landmark, structure and context loss terms. Each excludes unlabeled landmarks."""

    def __init__(self, network: keras.Model, scheme: Scheme, model_config: LandmarkConfig) -> None:
        super().__init__(
            network, {"points": 1.0, "structure": model_config.structure_weight, "context": model_config.context_weight}
        )
        self._landmark_count = scheme.landmark_count
        self._size = network.input_shape[1]
        self._uses_squared_error = model_config.arch == "mlp"
        self._group_membership = np.array(
            [np.isin(np.arange(scheme.landmark_count), group) for group in scheme.groups.values()], "float32"
        )
        self.features = context_network.build_context_network(self._size) if model_config.context_weight else None

    def compute_terms(self, batch: Terms, training: bool) -> Terms:
        image = ops.cast(batch["image"], "float32")
        truth = batch["points"]
        is_labeled = batch["known"]
        output = self.network(image, training=training)
        landmarks = output[:, : self._landmark_count]
        roots = output[:, self._landmark_count :]
        terms = {"points": compute_masked_mean(self._compute_error(landmarks - truth), is_labeled)}
        if "structure" in self.term_weights:
            terms["structure"] = self._compute_structure_loss(landmarks, roots, truth, is_labeled)
        if self.features is not None:
            terms["context"] = compute_masked_mean(self._compute_context_loss(image, landmarks, truth), is_labeled)
        return terms

    def _compute_error(self, difference: Tensor) -> Tensor:
        return ops.mean(ops.square(difference), axis=-1) if self._uses_squared_error else compute_l2_norm(difference)

    def _compute_structure_loss(self, landmarks: Tensor, roots: Tensor, truth: Tensor, is_labeled: Tensor) -> Tensor:
        """Return the mean error of the group `roots` plus that of each landmark's offset from its root."""
        group_sizes = self._group_membership.sum(axis=1)
        true_roots = ops.einsum("gk,bkd->bgd", self._group_membership / group_sizes[:, None], truth)
        is_group_labeled = ops.cast(ops.matmul(is_labeled, self._group_membership.T) > group_sizes - 0.5, "float32")
        offset_errors = (landmarks - truth)[:, None] - (roots - true_roots)[:, :, None]
        offset_loss = compute_masked_mean(
            self._compute_error(offset_errors), is_group_labeled[:, :, None] * self._group_membership
        )
        return compute_masked_mean(self._compute_error(roots - true_roots), is_group_labeled) + offset_loss

    def _compute_context_loss(self, image: Tensor, landmarks: Tensor, truth: Tensor) -> Tensor:
        """Return log(1 + feature distance) between `landmarks` and `truth`, shape (B, K). The log dampens outliers."""
        feature_maps = ops.stop_gradient(self.features(ops.repeat(image, 3 // image.shape[-1], axis=-1)))  # type: ignore[misc]
        feature_maps = feature_maps / compute_l2_norm(feature_maps)[..., None]
        predicted_features, true_features = (
            sample_bilinear(feature_maps, denormalize_landmarks(coordinates, self._size) / context_network.STRIDE)
            for coordinates in (landmarks, truth)
        )
        return ops.log1p(compute_l2_norm(predicted_features - true_features))
