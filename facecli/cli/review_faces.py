from pathlib import Path
from typing import TYPE_CHECKING

import click

from facecli.cli import options
from facecli.cli.base import COUNT, INPUT, OutputPath, command, print_status
from facecli.core.file_kinds import FileKind

if TYPE_CHECKING:
    from facecli.runtime.batch_runner import BatchRunner


@command("review-faces")
@click.argument("result_path", metavar="RESULT", type=INPUT)
@click.option(
    "-o",
    "--output",
    type=OutputPath(".html", ".htm", kind=FileKind.REVIEW_PAGE),
    required=True,
    help="The page to write.",
)
@click.option(
    "--most",
    "max_entries",
    type=COUNT,
    default=10_000,
    help="Above this many faces or pairs, each section keeps its least confident.",
)
@options.images
@options.add_batch_options()
def main(result_path: Path, output: Path, max_entries: int, images: Path | None, runner: BatchRunner) -> None:
    """Make a page of thumbnails, to check faces, names, clusters, scores or findings visually.

    The page is one file and loads nothing from the network. It holds people's faces, so share it with care.

    \b
      review-faces names.csv -o names.html
    """
    from facecli.visualization.review import read_review, write_review

    face_count = write_review(output, result_path.name, read_review(result_path, images, max_entries), runner)
    print_status(f"{output} shows {face_count} faces; {runner.format_summary()}")
