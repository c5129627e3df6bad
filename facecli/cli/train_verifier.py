from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from facecli.cli import options
from facecli.cli.base import COUNT, INPUT, command, print_status
from facecli.cli.metrics import MetricsReporter
from facecli.core.file_kinds import FileKind

if TYPE_CHECKING:
    from facecli.pipeline.embedding_loader import EmbeddingLoader
    from facecli.training.config import TrainingConfig

METHOD_DESCRIPTIONS = {
    "distance": "gained nothing, and so scores by the plain distance",
    "plda": "and scores by PLDA",
    "network": "and scores by its trained network",
}


@command("train-verifier")
@click.argument("pairs", type=INPUT)
@options.add_model_output_option(FileKind.VERIFIER)
@options.stored_embeddings
@options.group_options(
    "model_options",
    dict,
    click.option("--slices", type=click.IntRange(1, 256), default=4, help="Slices of the neural tensor layer."),
    click.option("--rbf/--no-rbf", default=True, help="Give the classifier an RBF similarity too."),
    click.option("--hidden", type=COUNT, default=32, help="Width of the classifier's hidden layer."),
)
@options.add_training_options(patience=10, val_fraction=0.2)
@options.add_metrics_options("accuracy standard_error auc distance_accuracy distance_auc")
@options.add_loader_options()
def main(
    pairs: Path,
    output: Path,
    embeddings: tuple[Path, ...],
    model_options: dict[str, Any],
    config: TrainingConfig,
    reporter: MetricsReporter,
    loader: EmbeddingLoader,
) -> None:
    """Train a decision head on labeled pairs, for verify-pairs --verifier.

    It can help where the embedder was not trained for your task, such as kinship verification. If it does not clearly
    outperform the plain distance on held-out people, it scores by that distance.

    \b
      train-verifier pairs.csv -o verifier.h5
    """
    from facecli.core.errors import FacecliError
    from facecli.io.pairs import read_pairs
    from facecli.pipeline.verification import embed_pairs

    if embeddings:
        options.reject_media_options(embeddings)
    labeled_pairs = [pair for pair in read_pairs(pairs, loader.images) if pair.same is not None]
    if len({pair.same for pair in labeled_pairs}) < 2:
        raise FacecliError(f"{pairs}: training needs a column `same`, with both 1 and 0 in it")
    embedded_pairs = embed_pairs(labeled_pairs, embeddings, replace(loader, output=None), min_quality=0)
    config = config.with_input_values([embedded_pairs.spec.checksum, embedded_pairs.spec.preprocessing])
    if not embeddings:
        config = config.with_input_files(
            dict.fromkeys(path for pair in labeled_pairs for path in (pair.first, pair.second))
        )
    from facecli.training.tasks.verifier import VerifierConfig, train_verifier

    metrics = train_verifier(embedded_pairs, VerifierConfig(**model_options), config, output)
    if metrics.get("accuracy", 1) < metrics.get("distance_accuracy", 0):
        print_status(f"Warning: {output}: it is less accurate than the plain distance on the held-out pairs")
    method_description = METHOD_DESCRIPTIONS[metrics["method"]]
    summary = f"{output} learned from {metrics['pairs']} of {len(labeled_pairs)} pairs, {method_description}"
    reporter.report(metrics, summary, "accuracy", "standard_error", "distance_accuracy")
