from pathlib import Path
from typing import TYPE_CHECKING

import click

from facecli.cli import options
from facecli.cli.base import INPUT, MODEL, RATE, CommaSeparated, OutputPath, command
from facecli.cli.metrics import MetricsReporter, print_metrics
from facecli.core.file_kinds import FileKind

if TYPE_CHECKING:
    from facecli.detection.stage import DetectionStage
    from facecli.runtime.batch_runner import BatchRunner


@command("eval-landmarks")
@click.argument("model_or_results", metavar="MODEL|POINTS.csv", type=MODEL)
@click.option("--truth", type=INPUT, required=True, help="An LMDB, an npz, or annotations as build-lmdb reads them.")
@click.option(
    "--norm", type=click.Choice(["eyes", "box"]), default="eyes", help="Divide errors by eye distance or box width."
)
@click.option(
    "--failure-thresholds",
    "--threshold",
    "failure_thresholds",
    type=CommaSeparated(RATE),
    default="0.1,0.05",
    help="Errors above these are failures.",
)
@options.plot
@click.option(
    "--worst",
    type=OutputPath(".png", ".jpg", kind=FileKind.CONTACT_SHEET),
    help="Save a contact sheet of the worst faces.",
)
@options.images
@options.scheme
@options.add_metrics_options(
    "nme nme_without_gross rmse mean_error auc failure_rate* point_failure_rate_* faces missed gross_errors"
)
@options.add_detector_options(options.expect_face)
@options.add_batch_options()
def main(
    model_or_results: str,
    truth: Path,
    norm: str,
    failure_thresholds: tuple[float, ...],
    plot: Path | None,
    worst: Path | None,
    images: Path | None,
    scheme_file: Path | None,
    reporter: MetricsReporter,
    detection_stage: DetectionStage,
    runner: BatchRunner,
) -> None:
    """Evaluate landmarks against the ground truth, in the source photos' pixels.

    Each annotated face is matched to the nearest prediction in its photo. A face with none is a failure.

    \b
      eval-landmarks face68 --truth test.lmdb --plot errors.png --worst worst.png
      eval-landmarks points.csv --truth testImageList.txt --require 'nme<=0.04'
    """
    from facecli.evaluation.landmarks import compare_landmarks
    from facecli.visualization import contact_sheet, plots

    comparison = compare_landmarks(model_or_results, truth, images, norm, scheme_file, detection_stage, runner)
    metrics = comparison.compute_metrics(failure_thresholds)
    if plot:
        plots.plot_errors(plot, comparison.errors, max(failure_thresholds), comparison.normalization)
    if worst:
        contact_sheet.save_worst_landmarks(worst, comparison, truth)
    print_metrics(metrics)
    reporter.report(metrics, f"{metrics['faces']} faces, by {comparison.normalization}", "nme", "failure_rate", "rmse")
