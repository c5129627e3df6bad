from pathlib import Path
from typing import TYPE_CHECKING

import click

from facecli.cli import options
from facecli.cli.base import INPUT, command
from facecli.cli.metrics import MetricsReporter
from facecli.core.file_kinds import FileKind

if TYPE_CHECKING:
    from facecli.runtime.batch_runner import BatchRunner
    from facecli.training.config import TrainingConfig


@command("train-detector")
@click.argument("data", nargs=-1, required=True, type=INPUT)
@options.add_model_output_option(FileKind.DETECTOR)
@click.option(
    "--arch", type=click.Choice(["vgg", "proposal"]), help="The network.  [default: vgg for an npz, else proposal]"
)
@click.option("--val", type=INPUT, help="Validate on this file, instead of a fraction of DATA's photos.")
@click.option(
    "--points",
    type=INPUT,
    help="A faces CSV or WIDER's labelv2.txt, with five landmarks for faces without any (proposal).",
)
@options.images
@options.add_training_options()
@options.add_metrics_options("accuracy auc threshold val_*")
@options.add_batch_options()
def main(
    data: tuple[Path, ...],
    output: Path,
    arch: str | None,
    val: Path | None,
    points: Path | None,
    images: Path | None,
    config: TrainingConfig,
    reporter: MetricsReporter,
    runner: BatchRunner,
) -> None:
    """Train a detector for window-detect --detector.

    DATA is windows npz files for vgg, and annotations as prepare-windows reads them for proposal. After an
    interruption, the same command resumes.

    \b
      train-detector windows.npz -o vgg.h5
      train-detector faces.csv --arch proposal --epochs 100 -o detector.h5
    """
    from facecli.io.datasets.box_annotations import read_available_annotations, read_boxes
    from facecli.io.datasets.windows import read_windows
    from facecli.training.data.detector_dataset import fill_missing_landmarks, filter_readable
    from facecli.training.data.window_dataset import WindowDataset

    if arch == "vgg" or (arch is None and data[0].suffix.lower() == ".npz"):
        windows = WindowDataset(list(map(read_windows, data)))
        validation_windows = WindowDataset([read_windows(val)]) if val else None
        from facecli.training.tasks.window_detector import train_vgg

        metrics = train_vgg(windows, validation_windows, config, output)
    else:
        training_items = fill_missing_landmarks(
            read_available_annotations(data, images), read_boxes(points, images) if points else []
        )
        training_items = filter_readable(training_items, runner)
        validation_items = filter_readable(read_available_annotations([val], images), runner) if val else []
        annotations = [*training_items, *validation_items]
        config = config.with_input_files(annotation.path for annotation in annotations)
        config = config.with_input_values(
            array.tobytes()
            for annotation in annotations
            for array in (annotation.faces.box, annotation.faces.points, annotation.faces.prob, annotation.is_ignored)
        )
        from facecli.training.tasks.two_stage_detector import train_two_stage_detector

        metrics = train_two_stage_detector(training_items, validation_items, config, output)
    reporter.report(metrics, f"{output} written", "accuracy", "auc", "threshold", "val_loss")
