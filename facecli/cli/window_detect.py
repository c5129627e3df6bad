from pathlib import Path
from typing import TYPE_CHECKING

import click

from facecli.cli import options
from facecli.cli.base import OUTPUT_DIRECTORY, FiniteFloatRange, command, print_status

if TYPE_CHECKING:
    from facecli.detection.stage import DetectionStage
    from facecli.runtime.batch_runner import BatchRunner


@command("window-detect")
@options.media_sources
@options.table_output
@click.option("--count", is_flag=True, help="Write the number of faces per photo instead.")
@options.draw
@click.option("--crops", type=OUTPUT_DIRECTORY, help="Save each face here.")
@click.option(
    "--crop-style",
    type=click.Choice(["aligned", "head"]),
    default="aligned",
    help="Aligned for the embedder, or a head shot at the photo's own resolution.",
)
@click.option("--crop-margin", type=FiniteFloatRange(0, 5), default=0.4, help="Margin of a head shot, in face widths.")
@options.embedder
@options.images
@options.videos
@options.add_detector_options(
    options.expect_face,
    click.option(
        "--scale-step",
        type=FiniteFloatRange(0.3, 0.95),
        default=0.709,
        help="Scale factor between pyramid levels (mtcnn, vgg).",
    ),
    click.option(
        "--stride", type=click.Choice([2, 4, 8, 16, 32]), default=8, help="Stride of the sliding 64 px window (vgg)."
    ),
    click.option(
        "--proposals",
        type=click.Choice(["sliding-window", "selective-search"]),
        default="sliding-window",
        help="Which regions a vgg detector scores.",
    ),
    threshold_flag="--threshold",
)
@options.add_batch_options(shard=True)
def main(
    sources: tuple[Path, ...],
    output: Path | None,
    count: bool,
    draw: Path | None,
    crops: Path | None,
    crop_style: str,
    crop_margin: float,
    embedder: str | None,
    images: Path | None,
    videos: bool,
    detection_stage: DetectionStage,
    runner: BatchRunner,
) -> None:
    """Detect every face, with its box, probability and five landmarks.

    PHOTOS are files, directories, lists, or - for paths on standard input. A rerun with the same -o processes only new
    or unfinished photos.

    \b
      window-detect party.jpg
      window-detect album/ -o faces.csv --draw drawn/
      find . -name '*.jpg' | window-detect - --count
    """
    from facecli.io.faces_csv import read_faces, write_counts, write_faces
    from facecli.io.media_lists import collect_media
    from facecli.landmarks.predictor import MissingLandmarkStage
    from facecli.runtime.result_cache import open_resume_cache
    from facecli.tracking.stage import TrackingStage
    from facecli.visualization.result_images import ResultImageWriter

    options.reject_options(detection_stage.get_unused_settings(), f"to the detector {detection_stage.detector}")
    options.reject_options([] if crops else ["embedder", "crop_style", "crop_margin"], "without --crops")
    options.reject_options(["embedder" if crop_style == "head" else "crop_margin"], f"to --crop-style {crop_style}")
    margin = crop_margin if crop_style == "head" else None
    items = collect_media(sources, images, keep_boxes=False, videos=videos)
    image_writer = ResultImageWriter(
        sources, items, runner, draw=draw, crops=crops, embedder=embedder, head_shot_margin=margin
    )
    with open_resume_cache(output, lambda path: read_faces(path, images)) as cache:
        detections = image_writer.write_images(
            runner.run(
                [detection_stage, MissingLandmarkStage()],
                runner.select_shard(items),
                cache,
                TrackingStage(detection_stage),
            )
        )
        write_results = write_counts if count else write_faces
        write_results(output, detections, images)
    print_status(runner.format_summary())
