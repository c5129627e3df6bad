from pathlib import Path
from typing import TYPE_CHECKING

import click

from facecli.cli import options
from facecli.cli.base import INPUT, RATE, FiniteFloat, command, print_status
from facecli.cli.metrics import MetricsReporter, format_metric
from facecli.cli.preloading import preload_default_embedder

if TYPE_CHECKING:
    from facecli.pipeline.embedding_loader import EmbeddingLoader


@command("verify-pairs")
@preload_default_embedder(unless=("embeddings", "verifier", "known"))
@click.argument("sources", metavar="PAIRS | PHOTO PHOTO", nargs=-1, required=True, type=INPUT)
@options.table_output
@options.stored_embeddings
@click.option("--verifier", type=INPUT, help="Score with this model from train-verifier.")
@click.option("--threshold", type=FiniteFloat(), help="Minimum score of a match.  [default: the model's]")
@click.option("--far", type=RATE, help="Set the threshold for this false match rate (FMR) of impostor pairs.")
@click.option("--known", type=INPUT, multiple=True, help="Labeled photos or embeddings to measure --far on.")
@options.min_quality
@options.plot
@options.add_metrics_options(
    "accuracy accuracy_at_threshold cross_validated_accuracy auc eer far frr tar_at_far_* matches no_verdict score "
    "groups.*.*"
)
@options.add_loader_options(options.whole_image_fallback)
def main(
    sources: tuple[Path, ...],
    output: Path | None,
    embeddings: tuple[Path, ...],
    verifier: Path | None,
    threshold: float | None,
    far: float | None,
    known: tuple[Path, ...],
    min_quality: float | None,
    plot: Path | None,
    reporter: MetricsReporter,
    loader: EmbeddingLoader,
) -> None:
    """Verify whether two photos, or each pair in a file, show the same person.

    PAIRS is a CSV with path1,path2 and optionally same and group, or a list in LFW's format. Labels give the
    accuracy at the threshold, and the ROC. A pair with a missing or low-quality face gets no decision, and counts as
    an error.

    \b
      verify-pairs a.jpg b.jpg
      verify-pairs pairs.txt --images lfw/ -o scores.csv --plot roc.png --require 'accuracy>=0.99'
      verify-pairs a.jpg b.jpg --far 0.001 --known known.h5
    """
    from facecli.evaluation.verification_metrics import compute_verification_metrics
    from facecli.io.pairs import write_scores
    from facecli.pipeline.verification import VerificationConfig, collect_pairs, find_multi_face_paths, verify_pairs
    from facecli.visualization.plots import plot_roc

    if len(sources) > 2:
        raise click.UsageError("give one pairs file, or two photos")
    if (far and threshold is not None) or (known and not far):
        raise click.UsageError("give --threshold, or --far with or without --known")
    if directory := next(filter(Path.is_dir, sources), None):
        raise click.UsageError(
            f"{directory} is a directory; to search it for a person, use: find-faces {directory} --like PHOTO"
        )
    if embeddings:
        options.reject_media_options([*embeddings, *known])
    pairs = collect_pairs(sources, loader.images)
    if len(sources) == 2 and not embeddings:
        for path in pairs[0].first, pairs[0].second:
            Path(path).stat()  # a nonexistent path is an error, not a pair without a decision
    if plot and len({pair.same for pair in pairs} - {None}) < 2:
        raise click.UsageError("--plot needs pairs labeled as the same person, and as different people")
    config = VerificationConfig(verifier, threshold, far, known, min_quality)
    pairs, threshold = verify_pairs(pairs, sources[0], config, embeddings, loader)
    write_scores(output, pairs, loader.images, threshold)
    metrics, roc = compute_verification_metrics(pairs, threshold)
    if plot and roc:
        plot_roc(plot, roc)
    for group, rates in metrics.get("groups", {}).items():
        formatted_rates = (f"{name} {format_metric(rates[name])}" for name in ("labelled", "accuracy", "far", "frr"))
        print_status(f"group {group!r}: {', '.join(formatted_rates)}")
    summary = f"{len(pairs)} pairs processed, {metrics['matches']} match, {metrics['no_verdict']} without a decision"
    if reused_count := loader.runner.counts["reused"]:
        summary += f"; {reused_count} photos reused"
    if len(sources) == 2:
        summaries = {True: "same person", False: "different people", None: f"no decision: {pairs[0].status}"}
        summary = summaries[pairs[0].match]
        metrics["score"] = pairs[0].score
    if multi_face_paths := find_multi_face_paths(pairs):
        subject = multi_face_paths[0] if len(multi_face_paths) == 1 else f"{len(multi_face_paths)} photos"
        summary += f"; of several faces in {subject}, the main one was compared"
    reporter.report(metrics, summary, "score", "threshold", "accuracy", "cross_validated_accuracy", "auc", "eer")
