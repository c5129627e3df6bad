from pathlib import Path
from typing import TYPE_CHECKING

import click

from facecli.cli import options
from facecli.cli.base import COUNT, INPUT, RATE, TABLE, CommaSeparated, command
from facecli.cli.metrics import MetricsReporter
from facecli.core.file_kinds import FileKind

if TYPE_CHECKING:
    from facecli.training.config import TrainingConfig


@command("train-classifier")
@click.argument("embeddings", nargs=-1, required=True, type=INPUT)
@options.add_model_output_option(FileKind.CLASSIFIER)
@click.option("--far", type=RATE, help="Target fraction of impostors identified (FPIR).  [default: 0.01]")
@options.labels
@options.min_quality
@click.option("--hidden", type=CommaSeparated(COUNT), default="512,256", help="Widths of the hidden layers.")
@click.option("--suspects", "suspects_file", type=TABLE, help="Save the list of photos that look mislabeled.")
@options.images
@options.add_training_options(patience=10, val_fraction=0.2)
@options.add_metrics_options("top1 top5 map5 network_* people suspects")
def main(
    embeddings: tuple[Path, ...],
    output: Path,
    far: float | None,
    labels: Path | None,
    min_quality: float | None,
    hidden: tuple[int, ...],
    suspects_file: Path | None,
    images: Path | None,
    config: TrainingConfig,
    reporter: MetricsReporter,
) -> None:
    """Train a classifier on labeled embeddings, for classify-faces.

    It reports top-1, top-5 and MAP@5 on a 60/20/20 split of each person's photos, fits on everything, and sets the
    threshold for `unknown` by holding whole identities out as impostors.

    \b
      train-classifier known.h5 -o people.h5
      train-classifier known.h5 pseudo-labels.h5 -o people.h5 --far 0.001
    """
    from facecli.io.labels_file import read_labels
    from facecli.pipeline.embedding_loader import load_embeddings
    from facecli.pipeline.identification import enroll_embeddings
    from facecli.pipeline.identification_csv import write_suspects
    from facecli.pipeline.label_resolution import report_unresolved_labels, resolve_user_labels

    labeled = load_embeddings(embeddings, images)
    user_labels = resolve_user_labels(read_labels(labels, images) if labels else [], labeled)
    report_unresolved_labels(labels, len(user_labels.external_rows) + user_labels.unmatched_count)
    enrollment = enroll_embeddings(
        user_labels.override_labels(labeled), embeddings[0], min_quality, user_labels.select_confirmed_faces(labeled)
    )
    if suspects_file:
        write_suspects(suspects_file, enrollment.suspects, images)
    from facecli.training.tasks.classifier import train_classifier

    metrics = train_classifier(enrollment, hidden, far, config, output) | {"suspects": len(enrollment.suspects)}
    reporter.report(
        metrics, f"{output} knows {metrics['people']} people from {metrics['faces']} faces", "top1", "top5", "map5"
    )
