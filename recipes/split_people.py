"""Write the identity-disjoint lists of `make embedder`: training images, calibration images and test pairs.

Usage: python recipes/split_people.py PEOPLE OUTPUT_DIRECTORY [IMAGES]
"""

import sys
from pathlib import Path

from facecli.core.errors import FacecliError
from facecli.io.pairs import write_pairs
from facecli.io.tables import write_table
from facecli.runtime.batch_runner import BatchRunner
from facecli.training.data.pair_candidates import group_images_by_identity
from facecli.training.data.pairs import PairConfig, make_pairs

MIN_IDENTITY_COUNT = 25


def main(source, output_directory, images=None):
    with BatchRunner() as runner:
        paths_by_identity = group_images_by_identity([source.absolute()], images and images.absolute(), runner)
    if len(paths_by_identity) < MIN_IDENTITY_COUNT:
        sys.exit(
            f"{source}: {len(paths_by_identity)} people are too few to train, calibrate and test on; "
            f"give {MIN_IDENTITY_COUNT}"
        )
    identities = sorted(paths_by_identity.items(), key=lambda entry: -len(entry[1]))
    training = identities[0::5] + identities[2::5] + identities[4::5]
    calibration = identities[1::5]
    test = dict(identities[3::5])
    for name, split in ("training", training), ("calibration", calibration):
        write_table(
            output_directory / f"{name}.csv",
            ["path", "label"],
            ([path, identity] for identity, paths in split for path in paths),
        )
    write_pairs(output_directory / "pairs.csv", make_pairs(test, PairConfig())[0])


if __name__ == "__main__":
    try:
        main(*map(Path, sys.argv[1:]))
    except (FacecliError, OSError) as error:
        sys.exit(str(error))
