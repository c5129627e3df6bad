from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from facecli.cli import options
from facecli.cli.base import INPUT, CommaSeparated, FiniteFloatRange, OutputPath, command, print_status
from facecli.core.file_kinds import FileKind

if TYPE_CHECKING:
    from facecli.runtime.batch_runner import BatchRunner


def _create_crop_rule(**values: Any) -> Any:
    from facecli.training.data.lmdb_builder import CropRule

    return CropRule(**values)


@command("build-lmdb")
@click.argument("annotations", nargs=-1, required=True, type=INPUT)
@click.option(
    "-o",
    "--output",
    type=OutputPath(kind=FileKind.SAMPLE_STORE, is_directory=True),
    required=True,
    help="The LMDB directory to write.",
)
@options.images
@options.group_options(
    "crop_rule",
    _create_crop_rule,
    click.option("--size", type=click.IntRange(16, 2048), default=160, metavar="PX", help="Size of each square crop."),
    click.option("--grey", "--gray", "is_grayscale", is_flag=True, help="Store grayscale crops."),
    click.option(
        "--margin", type=FiniteFloatRange(0, 2), default=0.35, help="Margin on each side of the box, in box widths."
    ),
    click.option("--quality", type=click.IntRange(30, 100), default=95, help="JPEG quality of the stored crops."),
    click.option("--mirror", is_flag=True, help="Add each face's mirror image."),
    click.option("--rotate", is_flag=True, help="Add each face rotated by each of --angles."),
    click.option("--mirror-rotate", is_flag=True, help="Add each mirror image rotated by each of --angles."),
    click.option(
        "--angles", type=CommaSeparated(FiniteFloatRange(-180, 180)), default="-15,15", help="In degrees, clockwise."
    ),
)
@click.option("--five-points", is_flag=True, help="Reduce the landmarks to eyes, nose and mouth corners.")
@options.scheme
@options.add_batch_options()
def main(
    annotations: tuple[Path, ...],
    output: Path,
    images: Path | None,
    crop_rule: Any,
    five_points: bool,
    scheme_file: Path | None,
    runner: BatchRunner,
) -> None:
    """Crop annotated faces into an LMDB, for training or testing a landmark model.

    ANNOTATIONS are lists of 'path x1 x2 y1 y2' and x,y pairs (LFW_NET, AFLW), MTFL lists, directories of .pts files, or
    landmark CSVs.

    \b
      build-lmdb trainImageList.txt -o train.lmdb --mirror --rotate --mirror-rotate
      build-lmdb helen/testset --size 224 -o test.lmdb
    """
    from facecli.training.data.lmdb_builder import build_store, read_annotations

    items, scheme = read_annotations(annotations, images, five_points=five_points, scheme_file=scheme_file)
    sample_count = build_store(output, items, scheme, crop_rule, runner)
    print_status(f"{sample_count} samples of {scheme.landmark_count} points; {runner.format_summary()}")
