from pathlib import Path
from typing import TYPE_CHECKING

import click

from facecli.cli import options
from facecli.cli.base import FRACTION, INPUT, MODEL, RATE, FiniteFloatRange, OutputPath, command, print_status
from facecli.core.file_kinds import FileKind

if TYPE_CHECKING:
    from facecli.runtime.batch_runner import BatchRunner


@command("prepare-windows")
@click.argument("annotations", nargs=-1, required=True, type=INPUT)
@click.option("-o", "--output", type=OutputPath(".npz", kind=FileKind.WINDOWS), required=True, help="The npz to write.")
@click.option(
    "--held-out",
    type=OutputPath(".npz", kind=FileKind.WINDOWS),
    help="Put the crops of some of the photos in this file instead.",
)
@click.option("--held-out-fraction", type=RATE, default=0.2, help="Fraction of photos for --held-out.")
@click.option("--per-face", type=click.IntRange(1, 100), default=2, help="Slightly shifted crops of each face.")
@click.option(
    "--negatives", type=click.IntRange(0, 200), default=10, help="Background crops per photo; up to half are hard ones."
)
@click.option("--detector", "--mine-with", type=MODEL, help="Take this detector's false positives as hard negatives.")
@click.option("--threshold", type=FRACTION, default=0.2, help="Minimum probability of such a false positive.")
@click.option(
    "--min-face", type=FiniteFloatRange(min=4), metavar="PX", help="Minimum size of a false positive; larger is faster."
)
@options.images
@options.seed
@options.add_batch_options()
def main(
    annotations: tuple[Path, ...],
    output: Path,
    held_out: Path | None,
    held_out_fraction: float,
    per_face: int,
    negatives: int,
    detector: str | None,
    threshold: float,
    min_face: float | None,
    images: Path | None,
    seed: int,
    runner: BatchRunner,
) -> None:
    """Extract 64×64 face and background crops for train-detector --arch vgg.

    ANNOTATIONS are FDDB ellipse lists, WIDER lists (.txt or .mat), faces CSVs or COCO JSON. Hard negatives are parts
    of faces, and a detector's false positives.

    \b
      prepare-windows wider_face_train.mat --images WIDER_train/images -o windows.npz --held-out test.npz
      prepare-windows faces.csv --detector first.h5 -o mined.npz
    """
    import numpy as np

    from facecli.detection.stage import DetectionStage
    from facecli.io.datasets.box_annotations import read_available_annotations
    from facecli.io.datasets.windows import write_windows
    from facecli.training.data.splits import split_by_group
    from facecli.training.data.window_dataset import WindowSampler, crop_windows

    mining_stage = DetectionStage(detector, threshold, min_face) if detector else None
    sampler = WindowSampler(per_face, negatives, mining_stage, seed, runner.device)
    windows_per_image = crop_windows(read_available_annotations(annotations, images), sampler, runner)
    if held_out and len(windows_per_image) < 2:
        raise click.UsageError("--held-out needs at least two readable photos")
    splits = split_by_group(np.arange(len(windows_per_image)), held_out_fraction if held_out else 0, seed)
    for path, indices in zip((output, held_out), splits, strict=True):
        if path:
            write_windows(path, [windows_per_image[index] for index in indices])
    positive_count = sum(int(windows.target.sum()) for windows in windows_per_image)
    window_count = sum(len(windows.target) for windows in windows_per_image)
    print_status(
        f"{positive_count} face and {window_count - positive_count} background crops; {runner.format_summary()}"
    )
