"""The options that all training commands share."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from facecli.io.hashing import compute_sha256


@dataclass(frozen=True)
class TrainingConfig:
    """Training hyperparameters. A field that is None takes the task's default, through `with_defaults`."""

    epochs: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    weight_decay: float | None = None
    optimizer: str | None = None  # "adamw" or "nesterov"
    momentum: float = 0.9
    patience: int | None = None  # early stopping: epochs without a lower validation loss; 0 disables it
    val_fraction: float = 0.1
    seed: int = 0
    init: Path | None = None
    log_dir: Path | None = None
    loaders: int = 0  # processes that prepare batches; 0 is one thread
    recipe: dict[str, Any] = field(default_factory=dict)  # the command's options, for the model's provenance
    data_digest: str = ""  # a digest of the inputs' content, so that a stale checkpoint is not resumed

    def with_defaults(self, **defaults: Any) -> TrainingConfig:
        """Return a copy in which the fields that are None take their values from `defaults`."""
        return TrainingConfig(
            **vars(self) | {name: value for name, value in defaults.items() if getattr(self, name) is None}
        )

    def with_input_values(self, values: Iterable[str | bytes]) -> TrainingConfig:
        """Return a copy whose `data_digest` also depends on `values`.

        Pass source data, not a network's output, which may differ on the machine that resumes the training.
        """
        digest = hashlib.sha256(self.data_digest.encode())
        for value in values:
            digest.update(repr(value).encode())
        return replace(self, data_digest=digest.hexdigest())

    def with_input_files(self, paths: Iterable[str | Path]) -> TrainingConfig:
        """Return a copy whose `data_digest` also depends on the content of these files and LMDB directories.

        Other directories are skipped, because they may also contain the training's log and checkpoint. A command
        that reads images from a directory or through a list must add those images itself.
        """
        files = (path / "data.mdb" if path.is_dir() else path for path in map(Path, paths))
        return self.with_input_values(map(_compute_file_digest, files))


def _compute_file_digest(path: Path) -> bytes:
    """Return the SHA-256, or no bytes for a pipe or an unreadable file, which the command's reader reports."""
    if path.is_file():
        with suppress(OSError):
            return bytes.fromhex(compute_sha256(path))
    return b""
