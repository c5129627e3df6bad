"""Select the photos of animals and objects in which a detector finds a face, in any rotation or mirror image.

They become training images without faces. A small, upright detection may be a bystander, so it is ignored in training.

Usage: python recipes/mine_false_detections.py DETECTOR IMAGES.txt LABELS.csv
"""

import sys
from pathlib import Path

from facecli.core.records import MediaItem
from facecli.detection.interface import DetectorConfig
from facecli.detection.rotation import ROTATIONS, detect_reoriented
from facecli.detection.stage import load_detector
from facecli.detection.tta import MIRROR
from facecli.io.faces_csv import write_faces
from facecli.io.images import LazyImage

MINING_THRESHOLD = 0.3
FACES_ACROSS = 16  # an image's longer side / the minimum face size; large false detections do the most harm
MAX_BYSTANDER_FRACTION = 0.3  # of the image's shorter side
ORIENTATIONS = ROTATIONS[0], ROTATIONS[1] @ MIRROR, ROTATIONS[2] @ MIRROR


def mine_images(detector, paths):
    """Yield an item for each of `paths` with a detection. Its faces are possible bystanders, at half their `prob`."""
    for path in paths:
        image = LazyImage.read(path)
        config = DetectorConfig(MINING_THRESHOLD, max(16, max(image.size) / FACES_ACROSS), 0, 0, "")
        faces = detector.detect(image, config)
        if faces or any(detect_reoriented(detector, image, config, axes) for axes in ORIENTATIONS):
            bystanders = faces[(faces.size < MAX_BYSTANDER_FRACTION * min(image.size)) & (faces.prob > 0.5)]
            yield MediaItem(path, faces=bystanders.replace_columns(prob=bystanders.prob / 2))


if __name__ == "__main__":
    model, list_path, labels_path = sys.argv[1:]
    write_faces(Path(labels_path), mine_images(load_detector(model, "cpu"), Path(list_path).read_text().splitlines()))
