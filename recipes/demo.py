"""The first and last steps of `make demo`.

Usage: python recipes/demo.py prepare DIRECTORY [PHOTOS]     write the gallery, probe and pair lists
       python recipes/demo.py report DIRECTORY               print a summary of the results
"""

import json
import sys
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

from samples import copy_sample_identities

from facecli.core.errors import FacecliError
from facecli.io.faces_csv import read_faces
from facecli.io.media_lists import collect_media
from facecli.io.paths import PathResolver
from facecli.io.tables import write_table

IMPOSTOR_INTERVAL = 6  # every sixth identity is left out of the gallery


def write_lists(directory, image_directory=None):
    """Write known.csv, new.csv and pairs.csv to `directory`, from `image_directory` or else the sample faces."""
    if image_directory is None:
        copy_sample_identities(image_directory := directory / "photos")
    resolver = PathResolver(directory / "known.csv")
    paths_by_identity = defaultdict(list)
    for item in collect_media([image_directory]):
        paths_by_identity[item.label].append(resolver.to_stored_path(item.path))
    probe_rows = [[path, ""] for path in paths_by_identity.pop("", [])]
    if sum(map(len, paths_by_identity.values())) < 2:
        sys.exit(f"{image_directory}: the demo needs a subdirectory per person, and at least two photos in total")
    gallery_rows = []
    for number, (identity, paths) in enumerate(paths_by_identity.items(), 1):
        enrolled_count = 0 if number % IMPOSTOR_INTERVAL == 0 else -(-2 * len(paths) // 3)
        gallery_rows += [[path, identity] for path in paths[:enrolled_count]]
        probe_rows += [[path, identity] for path in paths[enrolled_count:]]
    write_table(directory / "known.csv", ["path", "label"], gallery_rows)
    write_table(directory / "new.csv", ["path", "label"], probe_rows or gallery_rows)
    path_lists = list(paths_by_identity.values())
    genuine_pairs = [[*pair, 1] for paths in path_lists for pair in pairwise(paths)]
    impostor_pairs = [
        [*pair, 0]
        for first_paths, second_paths in pairwise(path_lists)
        for pair in zip(first_paths, second_paths, strict=False)
    ]
    write_table(directory / "pairs.csv", ["path1", "path2", "same"], genuine_pairs + impostor_pairs)


def print_report(directory):
    """Print the metrics that the demo's commands saved in `directory`."""
    items = read_faces(directory / "faces.csv")
    verification, identification, clustering = (
        json.loads((directory / f"{name}.json").read_text()) for name in ("scores", "names", "clusters")
    )
    rates = [
        f"{identification[rate_key]:.0%} of {identification[count_key]} {description}"
        for rate_key, count_key, description in (
            ("named_right", "known", "new photos of enrolled people identified correctly"),
            ("strangers_named", "strangers", "impostor photos falsely identified"),
        )
        if rate_key in identification
    ]
    face_count = sum(len(item.detections) for item in items)
    print(f"""
Detected   {face_count} faces in {len(items)} photos; images in {directory}/detected/
Verified   {verification["accuracy"]:.1%} of {verification["pairs"]} pairs decided correctly, in {directory}/scores.csv
Clustered  {clustering["clusters"]} clusters and {clustering["ungrouped"]} unclustered, in {directory}/clusters.csv
Identified {", ".join(rates)}; images in {directory}/named/

Open {directory}/review.html in a browser to review the labels.""")


if __name__ == "__main__":
    try:
        {"prepare": write_lists, "report": print_report}[sys.argv[1]](*map(Path, sys.argv[2:]))
    except (FacecliError, OSError) as error:
        sys.exit(str(error))
