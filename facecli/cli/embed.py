from pathlib import Path
from typing import TYPE_CHECKING

import click

from facecli.cli import options
from facecli.cli.base import OutputPath, command, print_status
from facecli.cli.preloading import preload_default_embedder
from facecli.core.file_kinds import FileKind
from facecli.io.atomic import is_stream

if TYPE_CHECKING:
    from facecli.detection.stage import DetectionStage
    from facecli.runtime.batch_runner import BatchRunner


@command("embed")
@preload_default_embedder(unless=("append", "exact"))
@options.media_sources
@click.option(
    "-o",
    "--output",
    type=OutputPath(".h5", ".npz", ".csv", kind=FileKind.EMBEDDINGS),
    help="The file to write.  [default: CSV on standard output]",
)
@click.option("--append", is_flag=True, help="Keep the other rows of the -o file, and use its embedder.")
@options.embedder
@options.flip
@click.option("--exact", is_flag=True, help="Run the network in floats, not in 8-bit integers.")
@click.option("--aligned", is_flag=True, help="The photos are crops that are already aligned for the embedder.")
@click.option(
    "--augment-to",
    type=click.IntRange(0, 1000),
    default=0,
    help="Add augmented copies until each person has this many faces.",
)
@click.option(
    "--people/--no-people",
    default=None,
    help="Whether subdirectory names, or else file names, are identities.  [default: as the faces support]",
)
@options.seed
@options.images
@options.videos
@options.add_detector_options(options.expect_face, options.whole_image_fallback)
@options.add_batch_options(shard=True)
def main(
    sources: tuple[Path, ...],
    output: Path | None,
    append: bool,
    embedder: str | None,
    flip: bool,
    exact: bool,
    aligned: bool,
    augment_to: int,
    people: bool | None,
    seed: int,
    images: Path | None,
    videos: bool,
    detection_stage: DetectionStage,
    runner: BatchRunner,
) -> None:
    """Compute an embedding for every face.

    PHOTOS are files, directories, lists, a faces CSV, or - for paths on standard input. The first
    subdirectory's name labels each photo's main face, if the subdirectories show one person each. A later source's
    label takes precedence. In a video, each track gets one embedding. A rerun with the same -o processes only new or
    unfinished photos.

    \b
      embed people/ -o known.h5
      embed new/ -o known.h5 --append
      embed faces.csv -o faces.npz
    """
    from facecli.embedding.stage import EmbeddingStage
    from facecli.io.media_lists import collect_media
    from facecli.pipeline.directory_labels import IDENTITY_DIRECTORIES
    from facecli.pipeline.embed_media import EmbeddingJob, append_to_file, embed_to_file
    from facecli.pipeline.face_pipeline import Pipeline
    from facecli.pipeline.file_name_labels import label_by_file_name
    from facecli.tracking.stage import TrackingStage

    if augment_to and runner.shard:
        raise click.UsageError("--augment-to counts each person's photos, so it cannot be used with --shard")
    if append and (output is None or is_stream(output)):
        raise click.UsageError("--append needs -o with the embeddings file to add to")
    options.reject_options(options.DETECTOR_OPTION_NAMES if aligned else (), "to crops that are --aligned")
    items = collect_media(sources, images, people=people, videos=videos)
    if people and not any(item.label for item in items):
        items = label_by_file_name(items, sources)

    def create_job(embedder_name: str | None) -> EmbeddingJob:
        pipeline = Pipeline(detection_stage, EmbeddingStage(embedder_name, flip, exact, aligned, seed))
        return EmbeddingJob(
            sources,
            items,
            pipeline,
            TrackingStage(detection_stage, pipeline.embedding_stage),
            runner,
            augment_to,
            images,
        )

    if append and output:
        photo_count = append_to_file(output, embedder, images, create_job)
        notes = [f"{output} now holds {photo_count} photos"]
    else:
        embed_to_file(output, create_job(embedder))
        notes = []
    if runner.counts[IDENTITY_DIRECTORIES]:
        notes.append(f"{runner.counts[IDENTITY_DIRECTORIES]} {IDENTITY_DIRECTORIES}")
    print_status("; ".join([runner.format_summary(), *notes]))
