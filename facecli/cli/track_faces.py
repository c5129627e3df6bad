from pathlib import Path
from typing import TYPE_CHECKING

import click

from facecli.cli import options
from facecli.cli.base import INPUT, command, print_status

if TYPE_CHECKING:
    from facecli.detection.stage import DetectionStage
    from facecli.runtime.batch_runner import BatchRunner


@command("track-faces")
@click.argument("sources", metavar="VIDEOS...", nargs=-1, required=True, type=INPUT)
@options.table_output
@options.images
@options.add_detector_options(threshold_flag="--threshold")
@options.add_batch_options(shard=True)
def main(
    sources: tuple[Path, ...],
    output: Path | None,
    images: Path | None,
    detection_stage: DetectionStage,
    runner: BatchRunner,
) -> None:
    """Track every face through a video, with its box and five landmarks in each frame.

    VIDEOS are files, directories or lists. A track is one continuous appearance of one person. An interrupted run
    resumes.

    \b
      track-faces clip.mp4 -o tracks.csv
    """
    from facecli.io.media_lists import collect_videos
    from facecli.io.tracks_csv import write_tracks
    from facecli.runtime.result_cache import open_resume_cache
    from facecli.tracking.stage import TrackingStage

    videos = runner.select_shard(collect_videos(sources, images))
    with open_resume_cache(output) as cache:
        write_tracks(output, runner.track_videos(TrackingStage(detection_stage), videos, cache), images)
    print_status(runner.format_summary())
