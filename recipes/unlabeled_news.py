"""List the news photos in FDDB's archive that are safe to train on.

The labeled images, which are a test set, are excluded. So are their near-duplicates, since agencies reissue photos.

Usage: python recipes/unlabeled_news.py FDDB_DIRECTORY > news.txt
"""

import sys
from pathlib import Path

import cv2
import numpy as np

from facecli.io.datasets.box_annotations import read_boxes

DUPLICATE_CORRELATION = 0.8


def compute_descriptors(paths):
    """Return normalized 16×16 thumbnails, shape (N, 256), whose dot products are correlations; NaN if unreadable."""
    gray_images = (cv2.imread(path, cv2.IMREAD_REDUCED_GRAYSCALE_8) for path in paths)
    thumbnails = [
        np.zeros(256) if gray_image is None else cv2.resize(gray_image, (16, 16), interpolation=cv2.INTER_AREA).ravel()
        for gray_image in gray_images
    ]
    centered = np.float32(thumbnails) - np.mean(thumbnails, axis=1, keepdims=True, dtype=np.float32)
    with np.errstate(invalid="ignore"):
        return centered / np.linalg.norm(centered, axis=1, keepdims=True)


def main(directory):
    test_paths = [annotation.path for annotation in read_boxes(directory / "FDDB-folds", directory)]
    paths = np.array(sorted(map(str, directory.rglob("*.jpg"))))
    similarity = (compute_descriptors(paths) @ compute_descriptors(test_paths).T).max(axis=1)
    print(*paths[similarity < DUPLICATE_CORRELATION], sep="\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
