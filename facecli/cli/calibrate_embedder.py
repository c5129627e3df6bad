from pathlib import Path
from typing import TYPE_CHECKING

import click

from facecli.cli import options
from facecli.cli.base import INPUT, MODEL, RATE, command
from facecli.cli.metrics import MetricsReporter
from facecli.core.file_kinds import FileKind

if TYPE_CHECKING:
    from facecli.detection.stage import DetectionStage
    from facecli.runtime.batch_runner import BatchRunner


@command("calibrate-embedder")
@click.argument("sources", metavar="PEOPLE...", nargs=-1, required=True, type=INPUT)
@click.option(
    "--embedder",
    type=MODEL,
    help="A name, or an h5 or ONNX file.  [default: that of stored embeddings, or faceid-large]",
)
@options.add_model_output_option(FileKind.EMBEDDER)
@click.option("--far", type=RATE, help="Target false match rate (FMR) of impostor pairs.  [default: 0.001]")
@click.option("--cohort", type=INPUT, multiple=True, help="Whiten the embeddings against these photos of many people.")
@options.images
@options.add_metrics_options(
    "threshold cluster_threshold lowest_far frr eer auc tar faces people mislabeled same_identity"
)
@options.add_detector_options()
@options.add_batch_options()
def main(
    sources: tuple[Path, ...],
    embedder: str | None,
    output: Path,
    far: float | None,
    cohort: tuple[Path, ...],
    images: Path | None,
    reporter: MetricsReporter,
    detection_stage: DetectionStage,
    runner: BatchRunner,
) -> None:
    """Measure an embedder's thresholds and quality on labeled photos, and save it with them.

    PEOPLE are directories with a subdirectory per person, lists, or embeddings files. Use people that the embedder
    was not trained on. Give the result to other commands as --embedder.

    \b
      calibrate-embedder people/ --embedder sface -o sface.h5
      calibrate-embedder people/ --embedder mine.onnx --cohort crowd/ -o mine.h5
    """
    from facecli.training.calibrated_embedder import write_calibrated_embedder
    from facecli.training.data.face_sources import FaceSources

    metrics = write_calibrated_embedder(
        embedder, FaceSources(sources, images, detection_stage, True), cohort, far, runner, output
    )
    summary = f"{output} calibrated on {metrics['faces']} faces of {metrics['people']} people"
    reporter.report(metrics, summary, "threshold", "far", "frr", "cluster_threshold")
