"""Split the data sets into the bundled embedders' training lists, whitening cohort and calibration list.

Usage: python recipes/faceid_lists.py DATA_DIRECTORY OUTPUT_DIRECTORY

training.csv has all training images, and third.csv those of a third of the identities.
FairFace's photos after 35000.jpg are for tests, and are in no list.
"""

import csv
import sys
from collections import defaultdict
from pathlib import Path

from facecli.io.tables import write_table

CALIBRATION_INTERVAL = 10
SUBSET_INTERVAL = 3
LAST_FAIRFACE_NUMBER = 35_000
COHORT_STRIDES = {"baby": 1, "child": 2, "other": 9}  # oversample the ages with the highest impostor similarity


def iterate_images(data_directory):
    """Yield each image's path, its label (empty except in CelebA), and the number that determines its split."""
    for path in sorted((data_directory / "celeba").glob("*.jpg")):
        identity = path.name.partition("_")[0]
        yield path, f"celeba-{identity}", int(identity)
    for number in range(1, LAST_FAIRFACE_NUMBER + 1):
        yield data_directory / f"fairface/train/{number}.jpg", "", number
    for path in sorted((data_directory / "aaf").glob("*.jpg")):
        yield path, "", int(path.name.partition("A")[0])


def get_age_group(path, fairface_ages):
    """Return the key of `COHORT_STRIDES` for `path`. `fairface_ages` maps file names to FairFace's age ranges."""
    if path.parent.name == "aaf":
        return "baby" if int(path.stem.partition("A")[2]) < 8 else "other"
    return {"0-2": "baby", "3-9": "child", "03-Sep": "child"}.get(fairface_ages.get(path.name), "other")


def main(data_directory, output_directory):
    training_rows = []
    subset_rows = []
    calibration_rows = []
    rows_by_age = defaultdict(list)
    with open(data_directory / "fairface/fairface_label_train.csv", newline="") as file:
        fairface_ages = {Path(row["file"]).name: row["age"] for row in csv.DictReader(file)}
    for path, label, number in iterate_images(data_directory.resolve()):
        if number % CALIBRATION_INTERVAL:
            training_rows.append([str(path), label])
            if number % SUBSET_INTERVAL == 0:
                subset_rows.append([str(path), label])
            rows_by_age[get_age_group(path, fairface_ages)].append([str(path)])
        else:  # nearly all unlabeled faces are distinct identities
            calibration_rows.append([str(path), label or f"{path.parent.name}-{path.stem}"])
    write_table(output_directory / "training.csv", ["path", "label"], training_rows)
    write_table(output_directory / "third.csv", ["path", "label"], subset_rows)
    write_table(output_directory / "calibration.csv", ["path", "label"], calibration_rows)
    cohort_rows = [row for age, stride in COHORT_STRIDES.items() for row in rows_by_age[age][::stride]]
    write_table(output_directory / "cohort.csv", ["path"], cohort_rows)
    write_table(output_directory / "cohort-half.csv", ["path"], cohort_rows[::2])


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
