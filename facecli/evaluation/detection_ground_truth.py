"""Ground truth for detector evaluation: pairing annotations with detections, and WIDER's subsets."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from facecli.core.errors import FacecliError
from facecli.core.records import Faces, MediaItem
from facecli.evaluation.detection_metrics import AnnotatedDetections
from facecli.io.datasets.box_annotations import WIDER_SUBSETS, read_boxes, read_wider_subset
from facecli.io.paths import get_path_key, infer_image_directory

log = logging.getLogger(__name__)


def pair_with_ground_truth(items: list[MediaItem], sources: Sequence[Path], images: Path | None) -> AnnotatedDetections:
    """Pair each annotation in `sources` with its detections in `items`.

    The faces of an annotated image with no item count as missed, unless the image file itself is missing.
    """
    faces_by_path = {get_path_key(item.path): item.detections for item in items}
    ground_truth = []
    for source in sources:
        annotations = read_boxes(source, images)
        if not images and faces_by_path.keys().isdisjoint(get_path_key(annotation.path) for annotation in annotations):
            annotations = read_boxes(
                source,
                infer_image_directory(
                    source, [annotation.path for annotation in annotations], [item.path for item in items]
                ),
            )
        ground_truth += annotations
    if faces_by_path.keys().isdisjoint(get_path_key(annotation.path) for annotation in ground_truth):
        raise FacecliError(
            f"{sources[0]}: none of its images is among the detections; pass their directory as `images=`"
        )
    if any(os.path.exists(annotation.path) for annotation in ground_truth):
        available = [
            annotation
            for annotation in ground_truth
            if os.path.exists(annotation.path) or get_path_key(annotation.path) in faces_by_path
        ]
        if len(available) < len(ground_truth):
            log.warning(
                "%d of the %d annotated images are missing and were skipped",
                len(ground_truth) - len(available),
                len(ground_truth),
            )
        ground_truth = available
    return [(annotation, faces_by_path.get(get_path_key(annotation.path), Faces.of())) for annotation in ground_truth]


def load_wider_subsets(truth_path: Path, directory: Path | None) -> dict[str, dict[str, np.ndarray]]:
    """Load the easy, medium and hard subsets from `directory`.

    Without `directory`, and if `truth_path` is WIDER's validation list, look where WIDER's evaluation kit stores them.
    """
    if not directory and not truth_path.name.startswith("wider_face_val"):
        return {}
    candidates = [directory] if directory else [truth_path.parent, truth_path.parent.parent / "ground_truth"]
    candidate = next((candidate for candidate in candidates if (candidate / "wider_easy_val.mat").exists()), directory)
    return {name: read_wider_subset(candidate / f"wider_{name}_val.mat") for name in WIDER_SUBSETS} if candidate else {}
