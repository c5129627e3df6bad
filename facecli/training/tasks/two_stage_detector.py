"""The two-stage detector's networks and loss.

Both stages train together. The second learns from a sample of the first one's best proposals, so every step mines
new hard negatives.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from facecli.core import boxes, transforms
from facecli.core.records import Array
from facecli.detection.two_stage import CROP_SCALE, CROP_SIZE, STRIDES, make_anchor_grid
from facecli.io.datasets.box_annotations import Annotation
from facecli.io.model_file import ModelFile
from facecli.runtime.onnx_session import OnnxSession
from facecli.training.config import TrainingConfig
from facecli.training.data.detector_dataset import FACE, IGNORED_FACE, SAMPLE_BOX, SAMPLE_SIZE, DetectorDataset
from facecli.training.data.splits import split_by_group
from facecli.training.detector_thresholds import fit_thresholds
from facecli.training.export import to_onnx
from facecli.training.grid_sampling import rewrite_with_grid_sample
from facecli.training.layers import (
    RegionPool,
    Tensor,
    apply_conv_block,
    apply_residual_block,
    compute_l2_norm,
    compute_masked_mean,
    merge_top_down,
    normalize_pixels,
    sample_regions,
)
from facecli.training.quantization.detector import quantize_graph
from facecli.training.trainer import Objective, Terms, Trainer, TrainingData

FACE_SIZE_RANGES = ((0, 40), (32, 96), (80, 1e4))  # in pixels, of the faces assigned to each stride
FEATURE_CHANNELS = 32
POOLED_SIZE = CROP_SIZE // 8
PROPOSAL_COUNT = 16  # per sample
MAX_PRIORITY_LOGIT = -2.0  # proposals above it are equally likely to be sampled
CALIBRATION_SAMPLE_COUNT = 64


def train_two_stage_detector(
    annotations: list[Annotation], validation: list[Annotation], config: TrainingConfig, output: Path
) -> dict[str, Any]:
    """Train the detector, write it to `output`, and return its thresholds and the log row of its best epoch.

    If `validation` is empty, `config.val_fraction` of the images in `annotations` are held out.
    """
    config = config.with_defaults(epochs=60, batch_size=16, lr=3e-3, optimizer="adamw", weight_decay=0.05)
    trainer = Trainer(output, config)
    dataset = DetectorDataset(annotations)
    training_indices, validation_indices = split_by_group(
        np.array([annotation.path for annotation in annotations]), 0 if validation else config.val_fraction, config.seed
    )
    # A batch's loss is divided by its face count, so shuffle to keep images without faces from filling a batch.
    validation_indices = np.random.default_rng(0).permutation(
        np.arange(len(validation)) if validation else validation_indices
    )
    data = TrainingData(
        dataset,
        dataset.get_epoch_indices(training_indices),
        validation_indices,
        DetectorDataset(validation) if validation else None,
    )
    network = trainer.build_network(_build_network)
    metrics = trainer.fit(DetectionLoss(network), data).best_row
    graphs = _export_quantized_graphs(
        network, dataset.get_batch(training_indices[:: 1 + len(training_indices) // CALIBRATION_SAMPLE_COUNT], None)
    )
    has_landmarks = any(np.isfinite(annotation.faces.points).any() for annotation in annotations)
    model = ModelFile("detector", {"architecture": "proposal", "threshold": 0.5, "points": has_landmarks}, graphs)
    held_out = validation or [annotations[index] for index in validation_indices]
    thresholds = fit_thresholds(model, held_out or annotations)
    metrics = metrics | thresholds
    trainer.save(network, replace(model, settings=model.settings | thresholds), metrics)
    return metrics


def _export_quantized_graphs(network: keras.Model, batch: dict[str, Array]) -> dict[str, bytes]:
    """Export both stages with 8-bit quantization, calibrated on `batch`'s images and their four largest faces."""
    proposal_graph = quantize_graph(to_onnx(network.get_layer("propose")), ([image[None]] for image in batch["image"]))
    first_stage = OnnxSession(proposal_graph, name="the first stage")
    regions = boxes.to_square_boxes(
        np.where(batch["state"][:, :4, None], batch["box"][:, :4], SAMPLE_BOX / 2), CROP_SCALE
    )
    calibration_inputs = (
        [transforms.crop_boxes(image, image_regions, CROP_SIZE), first_stage(image[None])[-1], image_regions[None]]
        for image, image_regions in zip(batch["image"], regions, strict=True)
    )
    refinement_graph = rewrite_with_grid_sample(to_onnx(network.get_layer("judge")), POOLED_SIZE)
    return {"propose": proposal_graph, "judge": quantize_graph(refinement_graph, calibration_inputs)}


def _build_network() -> keras.Model:
    proposal_network = _build_proposal_network()
    refinement_network = _build_refinement_network()
    image = keras.Input((None, None, 3), name="image")
    crops = keras.Input((CROP_SIZE, CROP_SIZE, 3), name="crops")
    regions = keras.Input((None, 4), name="regions")
    *head_outputs, features = proposal_network(image)
    return keras.Model([image, crops, regions], [*head_outputs, refinement_network([crops, features, regions])])


def _build_proposal_network() -> keras.Model:
    """Build the first stage: from an image with sides divisible by 32, one head per stride and the shared features."""
    image = keras.Input((None, None, 3), name="image")
    fine = apply_residual_block(
        apply_conv_block(
            apply_conv_block(apply_conv_block(normalize_pixels(image), 16, stride=2), 16, stride=2),
            FEATURE_CHANNELS,
            stride=2,
        )
    )
    middle = apply_residual_block(apply_conv_block(fine, 64, stride=2))
    coarse = apply_residual_block(apply_residual_block(apply_conv_block(middle, 64, stride=2)))
    middle = apply_conv_block(merge_top_down(middle, coarse, 64), 48)
    fine = apply_conv_block(merge_top_down(fine, middle, FEATURE_CHANNELS), FEATURE_CHANNELS)
    prior_bias = keras.initializers.Constant(
        [-4.5, 0, 0, 1, 1.2]
    )  # few cells are positive, and a face is about three strides wide
    kernel_initializer = keras.initializers.RandomNormal(stddev=0.01)
    head_outputs = [
        layers.Conv2D(5, 1, kernel_initializer=kernel_initializer, bias_initializer=prior_bias)(x)
        for x in (fine, middle, coarse)
    ]
    return keras.Model(image, [*head_outputs, fine], name="propose")


def _build_refinement_network() -> keras.Model:
    """Build the second stage: from each region's crop and shared features, a logit, a box and five landmarks."""
    crops = keras.Input((CROP_SIZE, CROP_SIZE, 3), name="crops")
    features = keras.Input((None, None, FEATURE_CHANNELS), name="features")
    regions = keras.Input((None, 4), name="regions")
    x = apply_conv_block(
        apply_conv_block(apply_conv_block(apply_conv_block(normalize_pixels(crops), 16, stride=2), 32, stride=2), 32),
        64,
        stride=2,
    )
    x = layers.Add()([x, apply_conv_block(RegionPool(POOLED_SIZE, STRIDES[0])([features, regions]), 64, 1, relu=False)])
    x = apply_conv_block(apply_conv_block(apply_residual_block(x), 64, stride=2), 128, padding="valid")
    predictions = layers.Dense(15, kernel_initializer=keras.initializers.RandomNormal(stddev=0.001))(
        layers.Flatten()(x)
    )
    return keras.Model([crops, features, regions], predictions, name="judge")


class DetectionLoss(Objective):
    def __init__(self, network: keras.Model) -> None:
        super().__init__(network, {"objectness": 1.0, "proposal_box": 2.0, "score": 2.0, "box": 6.0, "points": 6.0})
        self._anchor_centers, self._anchor_strides = np.hsplit(make_anchor_grid(*[SAMPLE_SIZE // STRIDES[-1]] * 2), [2])
        self._min_face_sizes, self._max_face_sizes = np.hsplit(
            np.array(FACE_SIZE_RANGES, "float32")[np.searchsorted(STRIDES, self._anchor_strides[:, 0])], 2
        )
        self.jitter_seed = keras.random.SeedGenerator(0)

    def compute_terms(self, batch: Terms, training: bool) -> Terms:
        image = ops.cast(batch["image"], "float32")
        *head_outputs, features = self.network.get_layer("propose")(image, training=training)
        cells = _flatten_levels(head_outputs)
        center = self._anchor_centers + cells[..., 1:3] * self._anchor_strides
        extent = ops.exp(ops.clip(cells[..., 3:], -4, 4)) * self._anchor_strides
        terms = self._compute_proposal_terms(cells[..., 0], _cxcywh_to_xyxy(center, extent), batch)

        peaks = _flatten_levels(
            [ops.where(x[..., :1] < ops.max_pool(x[..., :1], 3, 1, "same"), -1e4, x[..., :1]) for x in head_outputs]
        )
        priority = peaks[..., 0]
        if training:  # in a crowd, the easiest faces would otherwise fill the second stage's batch
            priority = ops.minimum(priority, MAX_PRIORITY_LOGIT) + keras.random.uniform(
                ops.shape(priority), seed=self.jitter_seed
            )
        top_indices = ops.top_k(priority, PROPOSAL_COUNT)[1]
        center, extent = (ops.stop_gradient(_gather_per_sample(values, top_indices)) for values in (center, extent))
        if training:
            noise = keras.random.normal((ops.shape(image)[0], PROPOSAL_COUNT, 3), stddev=0.06, seed=self.jitter_seed)
            center = center + noise[..., :2] * extent
            extent = extent * ops.exp(noise[..., 2:])
        size = ops.max(extent, axis=-1, keepdims=True) * CROP_SCALE
        regions = _cxcywh_to_xyxy(center, size)
        # As in inference, large regions are sampled from a downscaled image to avoid aliasing.
        crops = ops.where(
            ops.reshape(size, (-1, 1, 1, 1)) > 2.8 * CROP_SIZE,
            sample_regions(ops.average_pool(image, 4, 4), regions, CROP_SIZE, 4),
            sample_regions(image, regions, CROP_SIZE, 1),
        )
        predictions = self.network.get_layer("judge")([crops, features, regions], training=training)
        return terms | self._compute_refinement_terms(
            ops.reshape(predictions, (-1, PROPOSAL_COUNT, 15)), center, extent, size, batch
        )

    def _compute_proposal_terms(self, logits: Tensor, proposals: Tensor, batch: Terms) -> Terms:
        """Compute the first stage's loss terms. A cell is positive near the center of a face in its stride's range."""
        ground_truth = batch["box"][:, None]
        state = batch["state"][:, None]
        # x and y are separate tensors: broadcasting over a last axis of length 2 is several times slower.
        extent = [ground_truth[..., axis + 2] - ground_truth[..., axis] for axis in (0, 1)]
        center_offset = [
            ops.abs(self._anchor_centers[:, axis, None] - ground_truth[..., axis] - extent[axis] / 2) for axis in (0, 1)
        ]
        size = ops.maximum(*extent)
        stride = self._anchor_strides
        distance = ops.maximum(
            *(center_offset[axis] / ops.maximum(0.2 * extent[axis], 0.6 * stride) for axis in (0, 1))
        )
        is_inside = ops.logical_and(
            *(center_offset[axis] < ops.maximum(0.5 * extent[axis], 0.6 * stride) for axis in (0, 1))
        )
        is_in_range = (size >= self._min_face_sizes) & (size <= self._max_face_sizes)
        is_near_range = (size >= self._min_face_sizes / 1.5) & (size <= self._max_face_sizes * 1.5)
        is_near = (state == FACE) & is_near_range & (distance < 1.3)
        positive = ops.cast(ops.any(is_near & is_in_range & (distance < 1), axis=-1), "float32")
        regressed = ops.cast(ops.any(is_near, axis=-1), "float32")
        ignored = ops.cast(ops.any((state == IGNORED_FACE) & is_near_range & is_inside, axis=-1), "float32")
        loss_mask = ops.maximum(positive, (1 - regressed) * (1 - ignored))
        cross_entropy = ops.binary_crossentropy(positive, logits, from_logits=True)
        target = _gather_per_sample(batch["box"], ops.argmin(ops.where(is_near, distance, 9.0), axis=-1))
        return {
            "objectness": ops.sum(cross_entropy * loss_mask) / ops.maximum(ops.sum(positive), 1.0),
            "proposal_box": compute_masked_mean(1 - _compute_tensor_iou(proposals, target), regressed),
        }

    def _compute_refinement_terms(
        self, predictions: Tensor, center: Tensor, extent: Tensor, size: Tensor, batch: Terms
    ) -> Terms:
        """Compute the second stage's loss terms. A proposal is positive above IoU 0.45 and negative below 0.25."""
        ious = _compute_tensor_iou(_cxcywh_to_xyxy(center, extent)[:, :, None], batch["box"][:, None])
        state = batch["state"][:, None]
        face_ious = ops.where(state == FACE, ious, 0.0)
        best_iou = ops.max(face_ious, axis=-1)
        face_indices = ops.argmax(face_ious, axis=-1)
        positive, regressed = (ops.cast(best_iou > min_iou, "float32") for min_iou in (0.45, 0.3))
        negative = ops.cast(
            (best_iou < 0.25) & (ops.max(ops.where(state == IGNORED_FACE, ious, 0.0), axis=-1) < 0.15), "float32"
        )
        cross_entropy = ops.binary_crossentropy(positive, predictions[..., 0], from_logits=True)
        ground_truth = ops.concatenate([batch["box"], ops.reshape(batch["points"], (-1, state.shape[-1], 10))], axis=-1)
        targets = (
            ops.reshape(_gather_per_sample(ground_truth, face_indices), (-1, PROPOSAL_COUNT, 7, 2)) - center[:, :, None]
        ) / size[..., None]
        distances = compute_l2_norm(ops.reshape(predictions[..., 1:], (-1, PROPOSAL_COUNT, 7, 2)) - targets)
        return {
            "score": ops.sum(cross_entropy * (positive + negative)) / ops.maximum(ops.sum(positive), 1.0),
            "box": compute_masked_mean(ops.mean(distances[..., :2], axis=-1), regressed),
            "points": compute_masked_mean(
                distances[..., 2:], _gather_per_sample(batch["known"], face_indices) * regressed[..., None]
            ),
        }


def _flatten_levels(head_outputs: list[Tensor]) -> Tensor:
    sizes = [SAMPLE_SIZE // stride for stride in STRIDES]
    return ops.concatenate(
        [ops.reshape(x, (-1, size * size, x.shape[-1])) for x, size in zip(head_outputs, sizes, strict=True)], axis=1
    )


def _gather_per_sample(values: Tensor, indices: Tensor) -> Tensor:
    """Gather B×N×C values from the B×M×C `values`, by the B×N `indices`."""
    row_offsets = ops.arange(ops.shape(values)[0], dtype="int32")[:, None] * values.shape[1]
    return ops.take(ops.reshape(values, (-1, values.shape[-1])), row_offsets + ops.cast(indices, "int32"), axis=0)


def _cxcywh_to_xyxy(center: Tensor, extent: Tensor) -> Tensor:
    return ops.concatenate([center - extent / 2, center + extent / 2], axis=-1)


def _compute_tensor_iou(first: Tensor, second: Tensor) -> Tensor:
    def compute_area(sizes: Tensor) -> Tensor:
        return sizes[..., 0] * sizes[..., 1]

    intersection = compute_area(
        ops.relu(ops.minimum(first[..., 2:], second[..., 2:]) - ops.maximum(first[..., :2], second[..., :2]))
    )
    return intersection / (
        compute_area(first[..., 2:] - first[..., :2])
        + compute_area(second[..., 2:] - second[..., :2])
        - intersection
        + 1e-6
    )
