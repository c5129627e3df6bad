from pathlib import Path
from typing import TYPE_CHECKING

import click

from facecli.cli import options
from facecli.cli.base import INPUT, MODEL, RATE, command
from facecli.cli.metrics import MetricsReporter, print_metrics

if TYPE_CHECKING:
    from facecli.runtime.batch_runner import BatchRunner


@command("eval-detector")
@click.argument("model_or_results", metavar="MODEL|FACES.csv", type=MODEL)
@click.option(
    "--truth", type=INPUT, required=True, multiple=True, help="A windows npz, or annotations; may be repeated."
)
@click.option("--iou", type=RATE, default=0.5, help="Minimum IoU of a true positive, for precision, recall and ap.")
@click.option("--wider-subsets", type=INPUT, help="The directory of wider_{easy,medium,hard}_val.mat.")
@options.plot
@options.images
@options.add_metrics_options(
    "ap ap_* precision recall recall_at_0.1_fppi fddb_recall_at_* false_positives "
    "accuracy threshold best_accuracy best_threshold auc"
)
@options.add_batch_options()
def main(
    model_or_results: str,
    truth: tuple[Path, ...],
    iou: float,
    wider_subsets: Path | None,
    plot: Path | None,
    images: Path | None,
    reporter: MetricsReporter,
    runner: BatchRunner,
) -> None:
    """Evaluate a classifier on windows, or a detector or its faces CSV on annotated photos.

    FDDB's ellipses add its discrete ROC, and WIDER's validation list adds the easy, medium and hard AP.

    \b
      eval-detector vgg.h5 --truth test.npz --plot roc.png
      eval-detector faces.csv --truth FDDB-folds/ --require 'recall_at_0.1_fppi>=0.95'
    """
    from facecli.evaluation.detection import evaluate_on_images, evaluate_on_windows
    from facecli.visualization import plots

    if truth[0].suffix.lower() == ".npz":
        metrics, roc = evaluate_on_windows(model_or_results, truth, runner.device)
        summary = f"{metrics['windows']} windows"
        plot_curve = plots.plot_roc
    else:
        metrics, roc = evaluate_on_images(model_or_results, truth, images, iou, wider_subsets, runner)
        summary = f"{metrics['faces']} faces in {metrics['photos']} photos"
        plot_curve = plots.plot_detections
    if plot:
        plot_curve(plot, roc)
    print_metrics(metrics)
    reporter.report(metrics, summary, "accuracy", "auc", "ap", "precision", "recall")
