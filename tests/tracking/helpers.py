import numpy as np

from tests.helpers import parse_box, run_and_parse_csv

GRAY = np.full((180, 480, 3), 110, np.uint8)
BLUE = np.full((180, 480, 3), (20, 40, 170), np.uint8)


def run_tracking(path):
    """Run `track-faces` on `path`, and return each track's CSV rows by frame index, sorted by start."""
    tracks = {}
    for row in run_and_parse_csv("track-faces", path):
        tracks.setdefault(row["track"], {})[int(row["frame"])] = row
    return sorted(tracks.values(), key=lambda track: (min(track), get_center_x(track[min(track)])))


def get_center_x(row):
    return parse_box(row)[::2].mean()


def get_track_spans(path):
    return [(min(track), max(track)) for track in run_tracking(path)]
