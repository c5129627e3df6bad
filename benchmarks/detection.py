"""Recall on FDDB, WIDER and ROF, and false positives on images without people, compared with the peers."""

from pathlib import Path

import numpy as np
from harness import (
    DATA,
    YUNET,
    embed_and_load,
    list_fddb_images,
    list_images,
    list_images_without_people,
    print_metrics,
    run_and_load_metrics,
    run_benchmarks,
    run_facecli,
    run_facecli_uncached,
    run_peer,
    write_path_list,
)
from PIL import Image
from scipy.io import loadmat

from facecli.core import iou_and_nms
from facecli.evaluation.detection_ground_truth import pair_with_ground_truth
from facecli.evaluation.detection_metrics import LOOSE_IOU_THRESHOLD, match_detections
from facecli.io.datasets.box_annotations import read_boxes
from facecli.io.faces_csv import read_faces
from facecli.recognition.similarity import compute_pair_scores

FOLDS = "FDDB-folds"
FIRST_FOLD = "FDDB-folds/FDDB-fold-01-ellipseList.txt"
WIDER = DATA / "wider/wider_face_split/wider_face_val.mat"
WIDER_IMAGES = DATA / "wider/WIDER_val/images"
VGG_DIRECTORY = Path(__file__).resolve().parents[1] / "models/vgg"
TARGET_RECALL = 0.94
EQUAL_PRECISION = 0.93


def evaluate_on_fddb(title, run_detector, folds=FOLDS):
    cost = run_detector(write_path_list("photos.txt", list_fddb_images(folds)))
    metrics = run_and_load_metrics(
        "eval-detector", "found.csv", "--truth", DATA / "fddb" / folds, "--images", DATA / "fddb"
    )
    print_metrics(
        f"{title} on {folds}",
        metrics | vars(cost),
        "recall_at_0.1_fppi",
        "fddb_recall_at_500_fp",
        "recall",
        "false_positives",
        "seconds",
    )


def make_facecli_runner(*options):
    return lambda image_list: run_facecli_uncached("window-detect", image_list, *options, output="found.csv")


def run_opencv(image_list):
    return run_peer("opencv_detect", image_list, YUNET, "found.csv")


COMPARED_DETECTORS = ("facebox", make_facecli_runner()), ("OpenCV's YuNet", run_opencv)


def benchmark_fddb():
    for title, run_detector in COMPARED_DETECTORS:
        evaluate_on_fddb(title, run_detector)


def benchmark_mtcnn_package():
    evaluate_on_fddb("the mtcnn package", lambda image_list: run_peer("mtcnn_package", image_list, "found.csv"))
    for detector in "facebox", "mtcnn":
        evaluate_on_fddb(f"--detector {detector}", make_facecli_runner("--detector", detector))


def compute_recall_by_attribute():
    """Compute the recall of WIDER's faces of 32 px or more, by WIDER's attributes."""
    faces_by_name = {Path(annotation.path).name: annotation.faces for annotation in read_boxes(Path("found.csv"))}
    mat = loadmat(WIDER)
    face_rows = []
    attributes = {"atypical pose": "pose", "occluded": "occlusion", "extreme light": "illumination", "blurred": "blur"}
    flags = [
        [cell[0].ravel() for event in mat[f"{name}_label_list"] for cell in event[0]] for name in attributes.values()
    ]
    for annotation, *attribute_flags in zip(read_boxes(WIDER, WIDER_IMAGES), *flags, strict=True):
        if Path(annotation.path).exists() and annotation.faces:
            detected_boxes = (
                faces_by_name[Path(annotation.path).name].box
                if Path(annotation.path).name in faces_by_name
                else np.empty((0, 4))
            )
            is_detected = iou_and_nms.compute_iou(annotation.faces.box, detected_boxes).max(axis=1, initial=0) >= 0.4
            face_rows.append(
                np.column_stack([is_detected, *attribute_flags, annotation.faces.size >= 300])[
                    (annotation.faces.size >= 32) & ~annotation.is_ignored
                ]
            )
    is_detected, *attribute_flags = np.concatenate(face_rows).T > 0
    return {"all": is_detected.mean()} | {
        attribute: is_detected[mask].mean()
        for attribute, mask in zip([*attributes, "300 px or more"], attribute_flags, strict=True)
    }


def benchmark_wider():
    for title, run_detector in *COMPARED_DETECTORS, ("facebox --min-face 8", make_facecli_runner("--min-face", 8)):
        cost = run_detector(write_path_list("photos.txt", list_images(WIDER_IMAGES)))
        metrics = run_and_load_metrics("eval-detector", "found.csv", "--truth", WIDER, "--images", WIDER_IMAGES)
        print_metrics(
            f"{title} on WIDER", metrics | vars(cost), "ap_easy", "ap_medium", "ap_hard", "precision", "seconds"
        )
        print_metrics("  recall", compute_recall_by_attribute())


def benchmark_curves():
    """Score each detector's whole curve, and its recall on WIDER at `EQUAL_PRECISION`. YuNet runs in facecli here."""
    image_list = write_path_list("photos.txt", list_images(WIDER_IMAGES))
    for detector in "facebox", YUNET:
        metrics = run_and_load_metrics("eval-detector", detector, "--truth", WIDER, "--images", WIDER_IMAGES)
        print_metrics(f"{detector} on WIDER", metrics, "ap_easy", "ap_medium", "ap_hard", "precision", "recall")
        make_facecli_runner("--detector", detector, "--threshold", 0.3)(image_list)
        detections = pair_with_ground_truth(list(read_faces(Path("found.csv"))), [WIDER], WIDER_IMAGES)
        roc = match_detections(detections, 0.5)
        print_metrics(
            f"  at a precision of {EQUAL_PRECISION}", {"recall": roc.recall[roc.precision >= EQUAL_PRECISION][-1]}
        )
        metrics = run_and_load_metrics(
            "eval-detector", detector, "--truth", DATA / "fddb" / FOLDS, "--images", DATA / "fddb"
        )
        print_metrics(f"{detector} on FDDB", metrics, "recall_at_0.1_fppi", "fddb_recall_at_500_fp")


def benchmark_masked():
    """Measure the detection rate on images that each show one masked face."""
    paths = list_images(DATA / "rof/masked")
    for title, run_detector in COMPARED_DETECTORS:
        run_detector(write_path_list("photos.txt", paths))
        detected_count = sum(bool(item.detections) for item in read_faces(Path("found.csv")))
        print_metrics(f"{title} on ROF masked", {"photos": len(paths), "with a face": detected_count / len(paths)})


def benchmark_false_faces():
    """Count false positives at the default thresholds, and at those that give `TARGET_RECALL` on FDDB."""
    paths = list_images_without_people()
    for title, run_detector in COMPARED_DETECTORS:
        run_detector(write_path_list("photos.txt", list_fddb_images()))
        annotated_detections = pair_with_ground_truth(
            list(read_faces(Path("found.csv"))), [DATA / "fddb" / FOLDS], DATA / "fddb"
        )
        roc = match_detections(annotated_detections, LOOSE_IOU_THRESHOLD)
        threshold = roc.thresholds[roc.recall >= TARGET_RECALL][0]
        run_detector(write_path_list("photos.txt", paths))
        prob = np.concatenate([item.detections.prob for item in read_faces(Path("found.csv"))])
        print_metrics(
            title, {"photos": len(paths), "false faces": len(prob), "at equal recall": np.sum(prob >= threshold)}
        )


def benchmark_rotated():
    """Measure the fraction of rotated images with a face that matches the upright main face by a score of 0.7."""
    for title, paths in (
        ("LFW", list_images(DATA / "lfw")[::66]),
        ("Pins", list_images(DATA / "pins")[::40]),
        ("FDDB", list_fddb_images()[::14]),
        ("WIDER", list_images(WIDER_IMAGES)[::2]),
    ):
        directory = Path("rotated", title)
        matches = []
        directory.mkdir(parents=True, exist_ok=True)
        for index, path in enumerate(paths):
            upright = Image.open(path).convert("RGB")
            for degrees in 0, 90, 180, 270:
                upright.rotate(degrees, expand=True).save(directory / f"{index}-{degrees}.jpg", quality=95)
        embeddings = embed_and_load("rotated.h5", directory)
        names = np.array([Path(path).stem for path in embeddings.path])
        for index in range(len(paths)):
            for expected in embeddings.faces.embedding[names == f"{index}-0"][:1]:
                for degrees in 90, 180, 270:
                    rotated_embeddings = embeddings.faces.embedding[names == f"{index}-{degrees}"]
                    scores = compute_pair_scores(
                        embeddings.spec, rotated_embeddings, np.broadcast_to(expected, rotated_embeddings.shape)
                    )
                    matches.append(scores.max(initial=0) >= 0.7)
        print_metrics(f"{title}, rotated", {"photos": len(matches), "alike": np.mean(matches)})


def benchmark_vgg():
    """Evaluate `make vgg`'s model. Half of the negatives are parts of faces or the previous round's false positives."""
    model = VGG_DIRECTORY / "model.h5"
    mining_options = ["--detector", VGG_DIRECTORY / "second.h5", "--min-face", 64, "-o", "windows.npz"]
    for truth in [VGG_DIRECTORY / "unseen.csv"], [DATA / "fddb" / FIRST_FOLD, "--images", DATA / "fddb"]:
        run_facecli("prepare-windows", *truth, *mining_options)
        print_metrics(
            f"vgg on crops of {truth[0].name}", run_and_load_metrics("eval-detector", model, "--truth", "windows.npz")
        )
    for proposals, folds in ("sliding-window", FOLDS), ("sliding-window", FIRST_FOLD), ("selective-search", FIRST_FOLD):
        evaluate_on_fddb(proposals, make_facecli_runner("--detector", model, "--proposals", proposals), folds)


run_benchmarks(
    benchmark_fddb,
    benchmark_mtcnn_package,
    benchmark_wider,
    benchmark_curves,
    benchmark_masked,
    benchmark_false_faces,
    benchmark_rotated,
    benchmark_vgg,
)
