from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from facecli.cli import options
from facecli.cli.base import COUNT, INPUT, CommaSeparated, FiniteFloatRange, command
from facecli.cli.metrics import MetricsReporter
from facecli.core.file_kinds import FileKind

if TYPE_CHECKING:
    from facecli.training.config import TrainingConfig


@command("train-landmarks")
@click.argument("data", type=INPUT)
@options.add_model_output_option(FileKind.LANDMARK_MODEL)
@click.option("--val", type=INPUT, help="Validate on this npz or LMDB, instead of a fraction of DATA.")
@click.option(
    "--folds", type=click.IntRange(2, 100), help="Cross-validate in this many folds, then train on everything."
)
@options.group_options(
    "model_options",
    dict,
    click.option("--arch", type=click.Choice(["conv", "mlp"]), default="conv", help="The network."),
    click.option(
        "--input-size", type=click.IntRange(16, 512), metavar="PX", help="Network input size.  [default: up to 96]"
    ),
    click.option("--width", type=click.IntRange(4, 128), default=16, help="Scales the channels of conv."),
    click.option(
        "--hidden",
        type=CommaSeparated(COUNT),
        default="100",
        help="Widths of the hidden layers of mlp, such as 500,100.",
    ),
    click.option(
        "--augment/--no-augment", default=None, help="Augment each sample randomly.  [default: on, but off for mlp]"
    ),
    click.option("--subtract-mean", is_flag=True, help="Subtract the data's mean image."),
    click.option(
        "--structure-weight",
        type=FiniteFloatRange(0),
        default=0.0,
        help="Weight of the loss on groups' roots and offsets.",
    ),
    click.option(
        "--context-weight",
        type=FiniteFloatRange(0),
        default=0.0,
        help="Weight of the loss on a frozen ResNet-18's features.",
    ),
)
@options.add_training_options()
@options.add_metrics_options("nme rmse failure_rate")
def main(
    data: Path,
    output: Path,
    val: Path | None,
    folds: int | None,
    model_options: dict[str, Any],
    config: TrainingConfig,
    reporter: MetricsReporter,
) -> None:
    """Train a landmark model on an npz or an LMDB.

    Missing and invisible landmarks are excluded from the loss. After an interruption, the same command resumes.

    \b
      train-landmarks keypoints.npz -o keypoints.h5
      train-landmarks train.lmdb --val test.lmdb --epochs 50 -o points.h5
    """
    from facecli.landmarks.dataset import open_dataset

    if model_options["arch"] == "conv" and (model_options["input_size"] or 0) % 16:
        raise click.UsageError("--input-size must be a multiple of 16")
    dataset = open_dataset(data)
    validation = open_dataset(val) if val else None
    from facecli.training.tasks.landmarks import LandmarkConfig, train_landmarks

    metrics = train_landmarks(dataset, validation, LandmarkConfig(**model_options), folds or 0, config, output)
    reporter.report(metrics, f"{output} written", "faces", "rmse", "nme")
