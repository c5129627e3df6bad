"""The history of a training run, and the checkpoint from which it resumes."""

import json
import logging
from dataclasses import dataclass, field
from pathlib import Path

import keras
import numpy as np

from facecli.core.records import Array
from facecli.io.arrays import read_arrays, write_arrays

log = logging.getLogger(__name__)


@dataclass
class History:
    rows: list[dict[str, float]] = field(default_factory=list)  # the training log, one row per epoch
    best_weights: list[Array] = field(default_factory=list)  # empty without validation

    @property
    def epoch(self) -> int:
        return int(self.rows[-1]["epoch"]) if self.rows else 0

    @property
    def best_row(self) -> dict[str, float]:
        """The row with the lowest validation loss, or the last row if there is no validation."""
        return min(self.rows, key=lambda row: row.get("val_loss", -row["epoch"]), default={"epoch": 0})

    @property
    def best_epoch(self) -> int:
        return int(self.best_row["epoch"])

    def record(self, row: dict[str, float], network: keras.Model) -> None:
        """Append `row`, and keep `network`'s weights if `row` has the lowest validation loss so far."""
        self.rows.append(row)
        if "val_loss" in row and self.best_row is row:
            self.best_weights = network.get_weights()


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    fingerprint: str  # digest of the options and the data
    model: keras.Model  # compiled

    def save(self, history: History) -> None:
        state = {
            f"state{index}": keras.ops.convert_to_numpy(variable)
            for index, variable in enumerate(self._get_state_variables())
        }
        best_weights = {f"best{index}": weight for index, weight in enumerate(history.best_weights)}
        write_arrays(
            self.path, [], {"identity": self.fingerprint, "rows": json.dumps(history.rows), **state, **best_weights}
        )

    def resume(self) -> History:
        """Restore the model and the optimizer, and return the history, which is empty without a matching checkpoint."""
        if not self.path.exists():
            return History()
        arrays = read_arrays(self.path, "a training checkpoint", ["identity", "rows"])
        if str(arrays["identity"]) != self.fingerprint:
            log.warning(
                "%s: written with different options or data, so training restarts from the first epoch", self.path
            )
            return History()
        for index, variable in enumerate(self._get_state_variables()):
            variable.assign(np.array(arrays[f"state{index}"]))
        best_weights = [arrays[name] for name in arrays if name.startswith("best")]
        history = History(json.loads(str(arrays["rows"])), best_weights)
        log.warning("%s: resuming after epoch %d", self.path, history.epoch)
        return history

    def _get_state_variables(self) -> list[keras.Variable]:
        return [*self.model.variables, *self.model.optimizer.variables]
