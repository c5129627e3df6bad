from pathlib import Path

import click

from facecli.cli.base import INPUT, OutputPath, command, print_status
from facecli.core.file_kinds import FileKind


@command("prepare-keypoints")
@click.argument("csv", type=INPUT)
@click.option(
    "-o", "--output", type=OutputPath(".npz", kind=FileKind.KEYPOINTS), required=True, help="The npz to write."
)
@click.option("--complete-only", is_flag=True, help="Drop the rows that lack any keypoint, instead of masking them.")
def main(csv: Path, output: Path, complete_only: bool) -> None:
    """Convert a CSV of Kaggle's Facial Keypoints Detection, training or test, to npz.

    \b
      prepare-keypoints training.csv -o keypoints.npz
    """
    from facecli.core.errors import FacecliError
    from facecli.io.datasets.kaggle import read_keypoints, write_keypoints

    keypoints = read_keypoints(csv)
    if complete_only and not keypoints.is_complete.any():
        raise FacecliError(f"{csv}: no row has all its keypoints")
    write_keypoints(output, keypoints[keypoints.is_complete] if complete_only else keypoints)
    action = "dropped" if complete_only else "masked"
    print_status(f"{len(keypoints)} rows processed, {(~keypoints.is_complete).sum()} lack keypoints and were {action}")
