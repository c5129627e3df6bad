from pathlib import Path
from typing import TYPE_CHECKING

import click

from facecli.cli import options
from facecli.cli.base import INPUT, OUTPUT_DIRECTORY, RATE, TABLE, CommaSeparated, FiniteFloatRange, OutputPath, command
from facecli.cli.metrics import MetricsReporter
from facecli.core.file_kinds import FileKind

if TYPE_CHECKING:
    from facecli.pipeline.embedding_loader import EmbeddingLoader


@command("classify-faces")
@click.argument("sources", metavar="INPUTS...", nargs=-1, required=True, type=INPUT)
@click.option(
    "--classifier", "classifiers", type=INPUT, multiple=True, help="A model from train-classifier; several vote."
)
@options.gallery
@options.labels
@click.option(
    "--weights",
    type=CommaSeparated(FiniteFloatRange(0, min_open=True)),
    help="Voting weights of each --classifier, then the gallery, such as 2,1.",
)
@click.option(
    "--far", type=RATE, help="Target fraction of impostors identified (FPIR).  [default: the classifier's, or 0.01]"
)
@options.identification_threshold
@click.option(
    "--adapt/--no-adapt", default=True, help="Add the high-confidence faces to the gallery, and score all again."
)
@options.min_quality
@options.table_output
@click.option(
    "--pseudo-labels",
    type=OutputPath(".h5", ".npz", ".csv", kind=FileKind.EMBEDDINGS),
    help="Save the high-confidence labels, for train-classifier.",
)
@click.option("--confidence", type=FiniteFloatRange(0.5, 1), default=0.8, help="Minimum score of a pseudo-label.")
@click.option("--submission", type=TABLE, help="Save the AIVIVN contest's submission.")
@options.draw
@click.option("--folders", "links_path", type=OUTPUT_DIRECTORY, help="Link each person's photos into a directory here.")
@options.copy
@options.add_metrics_options("named_right strangers_named named_wrong accuracy top1 top5 map5 named no_verdict")
@options.add_loader_options(options.expect_face, multiple=True, shard=True)
def main(
    sources: tuple[Path, ...],
    classifiers: tuple[Path, ...],
    gallery: tuple[Path, ...],
    labels: Path | None,
    weights: tuple[float, ...] | None,
    far: float | None,
    threshold: float | None,
    adapt: bool,
    min_quality: float | None,
    output: Path | None,
    pseudo_labels: Path | None,
    confidence: float,
    submission: Path | None,
    draw: Path | None,
    links_path: Path | None,
    copy: bool,
    reporter: MetricsReporter,
    loader: EmbeddingLoader,
) -> None:
    """Identify every face, or label it `unknown`.

    INPUTS are photos or embeddings files. A face is identified at a score of 0.5 or more, unless its quality is too
    low. If the inputs have labels, the metrics report the accuracy.

    \b
      classify-faces new/ --gallery people/ --draw named/
      classify-faces album.h5 --labels labels.csv -o names.csv
      classify-faces faces.h5 --classifier people.h5 -o names.csv --folders sorted/
    """
    from dataclasses import replace

    from facecli.evaluation.identification_metrics import compute_identification_metrics
    from facecli.io.embeddings import write_embeddings
    from facecli.io.output_directory import IMAGES_KIND, LINKS_KIND, OutputDirectory
    from facecli.io.results_csv import write_submission
    from facecli.pipeline.identification import IdentificationConfig, identify_sources
    from facecli.pipeline.identification_csv import write_identifications
    from facecli.visualization.identity_directories import export_media
    from facecli.visualization.result_images import draw_results

    if not classifiers and not gallery and not labels:
        raise click.UsageError("give --gallery, --labels or --classifier")
    if weights and len(weights) != len(classifiers) + bool(gallery or labels):
        raise click.UsageError("--weights takes one weight for each --classifier, and one for the gallery")
    if loader.runner.shard and (draw or links_path):
        raise click.UsageError("--draw and --folders need all the photos, so they cannot be used with --shard")
    options.reject_options(["far"] if threshold is not None else [], "together with --threshold")
    options.reject_options([] if pseudo_labels else ["confidence"], "without --pseudo-labels")
    options.reject_options([] if links_path else ["copy"], "without --folders")
    options.reject_media_options([*sources, *gallery, *filter(None, [labels])])
    if draw:
        OutputDirectory(draw, IMAGES_KIND)  # validate the directory before embedding
    if links_path:
        OutputDirectory(links_path, LINKS_KIND)
    config = IdentificationConfig(classifiers, gallery, labels, weights, far, threshold, min_quality, adapt)
    embeddings, result, enrolled_identities = identify_sources(sources, config, loader)
    write_identifications(output, embeddings, result, loader.images)
    identified = replace(embeddings, faces=embeddings.faces.replace_columns(label=result.labels))
    if pseudo_labels:
        high_confidence = replace(identified, faceless_items=[])[
            (result.scores >= confidence) & embeddings.faces.embedding.any(axis=1)  # a drawn face has no embedding
        ]
        write_embeddings(
            pseudo_labels,
            embeddings.spec,
            embeddings.faces.embedding.shape[1] or 1,
            high_confidence.iterate_media_items(),
            loader.images,
        )
    if submission:
        write_submission(submission, embeddings, result.get_ranked_labels())
    if draw:
        draw_results(draw, sources, list(identified.iterate_media_items()), loader.runner)
    if links_path:
        export_media(links_path, identified, copy=copy)
    metrics = compute_identification_metrics(embeddings, result, enrolled_identities)
    summary = f"{len(embeddings)} faces processed, {metrics['named']} named, {metrics['no_verdict']} without a decision"
    reporter.report(
        metrics, f"{summary}; {loader.format_summary(embeddings)}", "named_right", "strangers_named", "top1"
    )
