from pathlib import Path

import click

from facecli.cli import options
from facecli.cli.base import COUNT, INPUT, OUTPUT_DIRECTORY, command, print_status
from facecli.cli.metrics import print_metrics


@command("inspect-data")
@click.argument("file", type=INPUT)
@click.option(
    "-o", "--output", "--draw", type=OUTPUT_DIRECTORY, help="Save the first samples here, with their labels drawn."
)
@click.option("-n", "--first", "sample_count", type=COUNT, default=10, help="Number of samples to save.")
@options.images
def main(file: Path, output: Path | None, sample_count: int, images: Path | None) -> None:
    """Summarize any of the toolchain's files, and extract its first samples.

    \b
      inspect-data known.h5
      inspect-data train.lmdb -n 24 -o samples/
    """
    from itertools import islice

    from facecli.visualization.inspection import inspect_file
    from facecli.visualization.result_images import save_crops

    summary, samples = inspect_file(file, images)
    print_metrics(summary)
    if output:
        print_status(f"{save_crops(output, islice(samples, sample_count))} samples saved in {output}")
