"""The training loop of all tasks: seeding, validation, early stopping, logging, checkpoints and saving."""

import hashlib
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import keras
import numpy as np

from facecli import __version__
from facecli.core.errors import FacecliError
from facecli.core.file_kinds import FileKind
from facecli.core.records import Array
from facecli.io.kind_detection import require_kind
from facecli.io.model_file import ModelFile, write_model
from facecli.io.tables import write_table
from facecli.runtime.model_registry import resolve_bundled_path
from facecli.runtime.progress import show_progress
from facecli.training.checkpoint import Checkpoint, History
from facecli.training.config import TrainingConfig
from facecli.training.data.loader import BatchRequest, prefetch_batches
from facecli.training.data.samples import Samples
from facecli.training.export import load_weights, save_model
from facecli.training.layers import Tensor

CHECKPOINT_INTERVAL_SECONDS = 20
WARMUP_FRACTION = 0.03  # of all steps

type Terms = dict[str, Tensor]

log = logging.getLogger(__name__)


class Objective(keras.Model):
    """A network with its loss, the sum of named terms weighted by `term_weights`. Terms in `logged` are only logged."""

    def __init__(self, network: keras.Model, term_weights: dict[str, float], logged: tuple[str, ...] = ()) -> None:
        super().__init__()
        self.network = network
        self.term_weights = {name: weight for name, weight in term_weights.items() if weight}
        self.term_means = [keras.metrics.Mean(name=name) for name in (*self.term_weights, *logged)]

    def compute_terms(self, batch: Terms, training: bool) -> Terms:
        """Return each term's scalar value on `batch`, by name."""
        raise NotImplementedError

    def call(self, batch: Terms, training: bool = False) -> Terms:
        return self.compute_terms(batch, training)

    def compute_loss(
        self, x: Terms, y: None, y_pred: Terms, sample_weight: None = None, training: bool = True
    ) -> Tensor:
        batch_size = keras.ops.shape(next(iter(x.values())))[0]
        for mean in self.term_means:
            mean.update_state(y_pred[mean.name], batch_size)
        return sum(weight * y_pred[name] for name, weight in self.term_weights.items())

    def reset_metrics(self) -> None:
        """Do nothing. Keras would reset the means at every batch, which takes as long as a small network's step."""

    def compute_mean_terms(
        self, run_step: Callable[..., dict[str, float]], batches: Iterable[dict[str, Array]]
    ) -> dict[str, float]:
        """Call `run_step` on each of `batches`, and return each term's mean to six significant digits, `loss` first."""
        super().reset_metrics()
        means: dict[str, float] = {}
        for batch in batches:
            means = run_step(batch, return_dict=True)
        return {name: float(f"{means[name]:.6g}") for name in sorted(means, key=lambda name: name != "loss")}


@dataclass(frozen=True)
class TrainingData:
    samples: Samples
    training_indices: Array
    validation_indices: Array
    validation_samples: Samples | None = None  # None if `validation_indices` index `samples`


@dataclass
class Trainer:
    """Trains one model file in one or more stages. A repeated command resumes each stage from its checkpoint."""

    output: Path
    config: TrainingConfig
    _checkpoints: list[Checkpoint] = field(default_factory=list)
    _stages: dict[str, dict[str, int]] = field(default_factory=dict)

    def build_network(self, make_network: Callable[[], keras.Model]) -> keras.Model:
        """Seed Keras, call `make_network`, and load the initial weights if `init` is set."""
        keras.backend.clear_session()  # so that layers get the same names in every run
        keras.utils.set_random_seed(self.config.seed)
        network = make_network()
        if self.config.init:
            load_weights(network, resolve_bundled_path(self.config.init))
        return network

    def fit(self, objective: Objective, data: TrainingData, stage: str = "", **overrides: Any) -> History:
        """Train one `stage`, with `overrides` applied to the configuration.

        The network ends with the weights of its lowest validation loss, or its last weights if there is no validation.
        """
        run_name = f"{self.output.stem}.{stage}" if stage else self.output.stem
        log_path = (self.config.log_dir or self.output.parent) / f"{run_name}.log.csv"
        require_kind(log_path, FileKind.TRAINING_LOG)
        config = replace(self.config, **overrides)
        epochs = config.epochs or 0
        batch_size = min(config.batch_size or 1, len(data.training_indices))
        steps_per_epoch = len(data.training_indices) // batch_size
        objective.compile(
            optimizer=_make_optimizer(config, epochs * steps_per_epoch, objective), jit_compile=_should_jit_compile()
        )
        objective.optimizer.build(objective.trainable_variables)
        fingerprint = hashlib.sha256(repr((config.recipe, config.data_digest, epochs)).encode()).hexdigest()
        checkpoint = Checkpoint(self.output.with_name(f".{run_name}.checkpoint.npz"), fingerprint, objective)
        self._checkpoints.append(checkpoint)
        history = checkpoint.resume()
        last_save_time = time.monotonic()
        if not history.rows and len(data.validation_indices):  # the initial weights can be the best
            history.record({"epoch": 0, **_compute_validation_terms(objective, data, batch_size)}, objective.network)
        requests = _iterate_batch_requests(
            data.training_indices, batch_size, config.seed, range(history.epoch + 1, epochs + 1)
        )
        with closing(prefetch_batches(data.samples, requests, config.loaders)) as batches:
            for epoch in show_progress(range(history.epoch + 1, epochs + 1), epochs - history.epoch, "epochs"):
                if config.patience and history.epoch - history.best_epoch >= config.patience:
                    break
                row = _train_epoch(objective, islice(batches, steps_per_epoch), steps_per_epoch * batch_size)
                if not math.isfinite(row["loss"]):
                    raise FacecliError(f"{self.output}: training diverged in epoch {epoch}; try a lower `lr=`")
                history.record(
                    {"epoch": epoch, **row, **_compute_validation_terms(objective, data, batch_size)}, objective.network
                )
                _write_log(log_path, history)
                if time.monotonic() - last_save_time > CHECKPOINT_INTERVAL_SECONDS:
                    checkpoint.save(history)
                    last_save_time = time.monotonic()
        checkpoint.save(history)
        objective.network.set_weights(history.best_weights or objective.network.get_weights())
        stage_summary = {
            "epochs_run": history.epoch,
            "best_epoch": history.best_epoch,
            "samples": len(data.training_indices),
        }
        self._stages[stage or "main"] = stage_summary
        return history

    def save(self, network: keras.Model | None, model: ModelFile, metrics: dict[str, Any]) -> None:
        """Write `model` with its provenance, and delete the checkpoints. If `network` is None, write only `model`."""
        hyperparameters = {
            name: getattr(self.config, name) for name in ("epochs", "batch_size", "lr", "weight_decay", "optimizer")
        }
        provenance = {"facecli": __version__, "keras": keras.__version__, "backend": keras.backend.backend()}
        provenance |= {"options": self.config.recipe | hyperparameters, "stages": self._stages, "validation": metrics}
        model = replace(model, provenance=model.provenance | provenance)
        if network is None:
            write_model(self.output, model)
        else:
            save_model(self.output, network, model)
        for checkpoint in self._checkpoints:
            checkpoint.path.unlink(missing_ok=True)


def _write_log(path: Path, history: History) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    columns = list(history.rows[-1])
    write_table(path, columns, ([row.get(key) for key in columns] for row in history.rows))


def _should_jit_compile() -> bool:
    """Return whether to use XLA. JAX requires it, but it makes TensorFlow slower on a CPU."""
    return bool(keras.backend.backend() == "jax")


def _make_optimizer(config: TrainingConfig, total_steps: int, objective: Objective) -> keras.Optimizer:
    """Build the optimizer, with linear warmup and cosine decay. Biases and scales have no weight decay."""
    warmup_steps = int(WARMUP_FRACTION * total_steps)
    learning_rate = keras.optimizers.schedules.CosineDecay(
        0.0, max(1, total_steps - warmup_steps), 0.005, warmup_target=config.lr, warmup_steps=warmup_steps
    )
    if config.optimizer == "nesterov":
        optimizer = keras.optimizers.SGD(
            learning_rate, config.momentum, nesterov=True, weight_decay=config.weight_decay or None
        )
    else:
        optimizer = keras.optimizers.AdamW(learning_rate, config.weight_decay or 0.0, config.momentum)
    if undecayed_weights := [weight for weight in objective.trainable_variables if len(weight.shape) < 2]:
        optimizer.exclude_from_weight_decay(undecayed_weights)
    return optimizer


def _iterate_batch_requests(indices: Array, batch_size: int, seed: int, epochs: range) -> Iterator[BatchRequest]:
    for epoch in epochs:
        shuffled = np.random.default_rng([seed, epoch]).permutation(indices)
        for step in range(len(indices) // batch_size):
            yield shuffled[step * batch_size : (step + 1) * batch_size], (seed, epoch, step + 1)


def _train_epoch(objective: Objective, batches: Iterable[dict[str, Array]], sample_count: int) -> dict[str, float]:
    start_time = time.monotonic()
    means = objective.compute_mean_terms(objective.train_on_batch, batches)
    return means | {"samples_per_second": round(sample_count / (time.monotonic() - start_time), 1)}


def _compute_validation_terms(objective: Objective, data: TrainingData, batch_size: int) -> dict[str, float]:
    samples = data.validation_samples or data.samples
    indices = data.validation_indices
    batches = (
        samples.get_batch(indices[start : start + batch_size], None) for start in range(0, len(indices), batch_size)
    )
    return {
        f"val_{name}": value for name, value in objective.compute_mean_terms(objective.test_on_batch, batches).items()
    }
