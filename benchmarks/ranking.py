"""Benchmarks of rank-faces: head pose and eye openness against annotations, and the order of portraits."""

import csv
from pathlib import Path

import cv2
import numpy as np
from harness import COMMON_300W, print_metrics, run_benchmarks, run_facecli, write_path_list
from sklearn.metrics import roc_auc_score

from facecli.core import boxes, iou_and_nms, transforms
from facecli.io.datasets.landmark_annotations import read_landmarks
from facecli.io.faces_csv import BOX_COLUMNS
from facecli.io.images import LazyImage, encode_image
from facecli.landmarks.head_pose import estimate_head_pose, measure_eye_openness

CLOSED_EYE_RATIO = 0.15
CROP_SIZE = 320  # pixels; the face is half as wide
BLUR_SIGMA = 2.0  # pixels of the crop


def read_common_subset():
    """Return the paths and the N×68×2 annotations of 300-W's common test set."""
    items = [item for directory in COMMON_300W for item in read_landmarks(directory)]
    return np.array([item.path for item in items]), np.concatenate([item.detections.points for item in items])


def measure_faces(name, paths, true_boxes):
    """Run rank-faces on `paths`, and return its numeric columns for the face at each of `true_boxes`, NaN if missed."""
    run_facecli("rank-faces", write_path_list(f"{name}.txt", paths), "-o", f"{name}.csv")
    rows_by_path = {}
    for row in csv.DictReader(Path(f"{name}.csv").read_text().splitlines()):
        if row["face"]:
            rows_by_path.setdefault(row["path"], []).append(row)
    columns = {
        column: np.full(len(paths), np.nan) for column in ("yaw", "pitch", "roll", "eye_openness", "portrait_score")
    }
    for index, (path, true_box) in enumerate(zip(paths, true_boxes, strict=True)):
        rows = rows_by_path.get(str(path), [])
        detected_boxes = np.reshape([[float(row[column]) for column in BOX_COLUMNS] for row in rows], (-1, 4))
        ious = iou_and_nms.compute_iou(true_box[None], detected_boxes)[0]
        for column, values in columns.items() if ious.max(initial=0) >= 0.3 else ():
            values[index] = rows[ious.argmax()][column]
    return columns


def benchmark_annotations():
    paths, landmarks = read_common_subset()
    columns = measure_faces("common", paths, boxes.estimate_boxes_from_landmarks(landmarks))
    is_detected = np.isfinite(columns["yaw"])
    metrics = {"faces": len(paths), "missed": int((~is_detected).sum())}
    for name, angles in zip(("yaw", "pitch", "roll"), estimate_head_pose(landmarks).T, strict=True):
        metrics[f"{name}_error"] = np.nanmean(abs(columns[name] - angles))
    print_metrics("300-W common", metrics)
    for threshold in 0.1, CLOSED_EYE_RATIO, 0.2:
        is_closed = measure_eye_openness(landmarks)[is_detected] < threshold
        auc = roc_auc_score(is_closed, -columns["eye_openness"][is_detected])
        print_metrics(f"eye aspect ratio below {threshold}", {"faces": is_closed.sum(), "auc": auc})


def benchmark_order():
    """Compare each frontal face with its blurred copy, and with a turned face and a blink of other people.

    300-W has one photo per person. All faces are cropped to one size, and none is enlarged by more than a third.
    """
    paths, landmarks = read_common_subset()
    face_boxes = boxes.estimate_boxes_from_landmarks(landmarks)
    yaw, pitch, _ = abs(estimate_head_pose(landmarks)).T
    eye_openness = measure_eye_openness(landmarks)
    is_large = boxes.get_box_sizes(face_boxes).max(axis=1) >= 0.75 * CROP_SIZE / 2
    is_frontal = is_large & (yaw < 10) & (pitch < 15) & (eye_openness >= 0.25)
    Path("crops").mkdir(exist_ok=True)

    def score_crops(name, mask, sigma=0.0):
        crop_paths = []
        for path, box in zip(paths[mask], face_boxes[mask], strict=True):
            to_crop = transforms.make_crop_transform(boxes.to_square_boxes(box, 2), CROP_SIZE)
            crop = LazyImage.read(path).crop(to_crop, CROP_SIZE)
            crop_paths.append(Path(f"crops/{name}-{len(crop_paths)}.jpg").resolve())
            crop_paths[-1].write_bytes(encode_image(cv2.GaussianBlur(crop, (0, 0), sigma) if sigma else crop))
        central_boxes = np.tile(np.array([1, 1, 3, 3]) * CROP_SIZE / 4, (len(crop_paths), 1))
        return measure_faces(name, crop_paths, central_boxes)["portrait_score"]

    frontal = score_crops("frontal", is_frontal)[:, None]
    rates = {
        "blurred": frontal > score_crops("blurred", is_frontal, BLUR_SIGMA)[:, None],
        "turned": frontal > score_crops("turned", is_large & (yaw > 30)),
        "blink": frontal > score_crops("blink", is_large & (eye_openness < CLOSED_EYE_RATIO)),
    }
    print_metrics(
        "faces", {"frontal": len(frontal), "turned": rates["turned"].shape[1], "blink": rates["blink"].shape[1]}
    )
    rates = {name: is_first.mean(axis=1) for name, is_first in rates.items()}
    rates["all three"] = np.prod(list(rates.values()), axis=0)
    print_metrics("the frontal face is first", {name: rate.mean() for name, rate in rates.items()})


run_benchmarks(benchmark_annotations, benchmark_order)
