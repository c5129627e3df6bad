from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from facecli.cli import options
from facecli.cli.base import INPUT, MODEL, FiniteFloatRange, command
from facecli.cli.metrics import MetricsReporter
from facecli.core.file_kinds import FileKind

if TYPE_CHECKING:
    from facecli.detection.stage import DetectionStage
    from facecli.runtime.batch_runner import BatchRunner
    from facecli.training.config import TrainingConfig


@command("train-embedder")
@click.argument("sources", metavar="DATA...", nargs=-1, required=True, type=INPUT)
@options.add_model_output_option(FileKind.EMBEDDER)
@click.option("--teacher", type=MODEL, help="Also distill this embedder. Faces then need no label.")
@options.group_options(
    "model_options",
    dict,
    click.option(
        "--margin", type=FiniteFloatRange(0, 1), default=0.3, help="The angular margin between identities, in radians."
    ),
    click.option("--freeze", type=click.IntRange(0, 49), default=5, help="Number of frozen layers, from the input."),
    click.option(
        "--bfloat16", is_flag=True, help="Train in 16 bits: faster with hardware support, otherwise far slower."
    ),
)
@options.images
@options.add_training_options(
    init=click.option(
        "--init", type=MODEL, default="faceid-large", help="A bundled embedder, EdgeFace, esp-mbf or a trained file."
    )
)
@options.add_metrics_options("eer auc tar degraded_* start_* target_cosine")
@options.add_detector_options()
@options.add_batch_options()
def main(
    sources: tuple[Path, ...],
    output: Path,
    teacher: str | None,
    model_options: dict[str, Any],
    images: Path | None,
    config: TrainingConfig,
    reporter: MetricsReporter,
    detection_stage: DetectionStage,
    runner: BatchRunner,
) -> None:
    """Fine-tune an embedder on labeled faces, on a teacher's embeddings, or on both.

    DATA are directories with a subdirectory per person, lists, embeddings files or LMDB directories. Whole identities
    are held out, and the metrics compare the trained embedder with the initial one on them. After an interruption, the
    same command resumes.

    \b
      train-embedder people/ -o embedder.h5
      train-embedder people/ unlabeled/ --teacher faceid-large --epochs 5 -o embedder.h5
    """
    from facecli.embedding.lookup import find_embedder
    from facecli.training.data.embedder_dataset import crop_training_faces

    initial_embedder = str(config.init)
    faces = crop_training_faces(sources, images, detection_stage, initial_embedder, teacher, runner)
    teacher_spec = find_embedder(teacher or initial_embedder).spec
    config = config.with_input_values([*faces["digest"], *faces["identity"], teacher_spec.preprocessing])
    from facecli.training.tasks.embedder import EmbedderConfig, train_embedder

    metrics = train_embedder(
        faces,
        find_embedder(initial_embedder),
        find_embedder(teacher) if teacher else None,
        EmbedderConfig(**model_options),
        config,
        output,
    )
    reporter.report(metrics, f"{output} learned from {metrics['faces']} faces", "held_out_people", "eer", "start_eer")
