from pathlib import Path
from typing import TYPE_CHECKING

import click

from facecli.cli import options
from facecli.cli.base import COUNT, INPUT, OUTPUT_DIRECTORY, command, print_status
from facecli.core.errors import FacecliError

if TYPE_CHECKING:
    from facecli.detection.stage import DetectionStage
    from facecli.runtime.batch_runner import BatchRunner


@command("rank-faces")
@click.argument("sources", metavar="INPUTS...", nargs=-1, required=True, type=INPUT)
@click.option("--top", type=COUNT, metavar="N", help="Keep each person's N best faces.  [default: all]")
@options.table_output
@click.option(
    "--folders", "links_path", type=OUTPUT_DIRECTORY, help="Link each person's photos into a directory here, by rank."
)
@options.copy
@options.images
@options.videos
@options.add_detector_options(options.expect_face)
@options.add_batch_options()
def main(
    sources: tuple[Path, ...],
    top: int | None,
    output: Path | None,
    links_path: Path | None,
    copy: bool,
    images: Path | None,
    videos: bool,
    detection_stage: DetectionStage,
    runner: BatchRunner,
) -> None:
    """Rank each person's faces, best portrait first: frontal, with open eyes, sharp and large.

    INPUTS are a table from classify-faces, a directory per person, or labeled embeddings. Faces without a name are
    omitted. If the inputs have no labels at all, all faces are ranked together.

    \b
      rank-faces people/ --top 1
      rank-faces names.csv -o ranked.csv --folders delivery/ --copy
    """
    from facecli.io.output_directory import LINKS_KIND, OutputDirectory
    from facecli.pipeline.ranking import collect_portraits, has_labels, measure_portraits, rank_faces
    from facecli.pipeline.ranking_csv import write_ranking
    from facecli.visualization.identity_directories import export_ranked_media

    options.reject_options([] if links_path else ["copy"], "without --folders")
    options.reject_media_options(sources)
    items = collect_portraits(sources, images, videos=videos)
    if links_path and not has_labels(items):
        raise FacecliError(
            f"{sources[0]}: no face has a label, which --folders needs; give the table of classify-faces"
        )
    if links_path:
        OutputDirectory(links_path, LINKS_KIND)  # validate the directory before measuring
    measured_items = measure_portraits(items, detection_stage, runner, output)
    ranking = rank_faces(measured_items, top)
    write_ranking(output, ranking, measured_items, images)
    if links_path:
        export_ranked_media(links_path, ranking, [item.path for item in items], copy=copy)
    identity_count = len({ranked.identity for ranked in ranking if ranked.identity})
    owners = f" of {identity_count} people" if identity_count else ""
    print_status(f"{len(ranking)} faces{owners} ranked; {runner.format_summary()}")
