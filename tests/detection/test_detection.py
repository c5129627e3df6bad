"""Detection, through window-detect and the Python API, and the metrics of eval-detector."""

import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageEnhance

import facecli
from facecli.core import iou_and_nms
from facecli.core.records import Faces
from facecli.detection.stage import DetectionStage
from facecli.detection.two_stage import TwoStageDetector
from facecli.evaluation import detection_metrics
from facecli.io.datasets.box_annotations import Annotation, read_boxes
from facecli.io.images import LazyImage
from recipes.samples import get_package_directory
from tests.helpers import (
    BOX_COLUMNS,
    COLLINS_BOX,
    COLLINS_EYES,
    compose_group_image,
    list_images_by_identity,
    parse_box,
    parse_landmarks,
    read_rows,
    run_and_parse_csv,
    run_and_parse_metrics,
    run_command,
    run_expecting_error,
    save_image,
    write_rows,
)

parametrize_detectors = pytest.mark.parametrize("detector", ["facebox", "mtcnn"])


def compute_row_iou(row, box):
    return iou_and_nms.compute_iou(parse_box(row)[None], np.array([box])).item()


@parametrize_detectors
def test_portrait_box_and_landmarks_are_accurate(collins_image, detector):
    (face,) = run_and_parse_csv("window-detect", save_image(collins_image, "a.png"), "--detector", detector)
    assert ",".join(face).startswith("path,face,min_x,min_y,max_x,max_y,prob,x0,y0,x1,y1,x2,y2,x3,y3,x4,y4,status")
    assert compute_row_iou(face, COLLINS_BOX) > 0.7 and float(face["prob"]) > 0.9
    np.testing.assert_allclose(parse_landmarks(face)[:2], COLLINS_EYES, atol=4)


@parametrize_detectors
@pytest.mark.parametrize("height", [48, 200, 700, 3000])
def test_face_filling_the_image_is_detected(collins_image, height, detector):
    save_image(collins_image.crop(COLLINS_BOX.tolist()).resize((height * 92 // 112, height)), "a.jpg")
    (face,) = run_and_parse_csv("window-detect", "a.jpg", "--detector", detector)
    assert compute_row_iou(face, [0, 0, height * 92 / 112, height]) > 0.55


@parametrize_detectors
def test_large_and_small_faces_in_one_image_are_detected(collins_image, detector):
    canvas = Image.new("RGB", (4000, 3000), (90, 110, 130))
    head = collins_image.crop((150, 30, 300, 210))
    expected = []
    for height, corner in (1500, (900, 300)), (80, (3500, 2500)):
        scale = height / 112
        canvas.paste(head.resize((round(150 * scale), round(180 * scale))), corner)
        expected.append((COLLINS_BOX - (150, 30, 150, 30)) * scale + np.tile(corner, 2))
    detections = run_and_parse_csv("window-detect", save_image(canvas, "a.jpg"), "--detector", detector)
    assert [compute_row_iou(face, box) > 0.6 for face, box in zip(detections, expected, strict=True)] == [True, True]
    assert len(run_and_parse_csv("window-detect", "a.jpg", "--detector", detector, "--min-face", 200)) == 1


def test_all_faces_in_crowd_are_detected(collins_image):
    head = collins_image.crop((150, 30, 300, 210)).resize((50, 60))
    canvas = Image.new("RGB", (1000, 600))
    for x, y in np.ndindex(20, 10):
        canvas.paste(head, (50 * x, 60 * y))
    assert run_and_parse_csv("window-detect", save_image(canvas, "a.jpg"), "--count")[0]["count"] == "200"


@pytest.mark.parametrize("degradation", ["rotated", "dark", "occluded"])
def test_rotated_dark_or_occluded_face_is_detected(collins_image, degradation):
    if degradation == "rotated":
        collins_image = collins_image.rotate(40, center=(224, 122))
    elif degradation == "dark":
        collins_image = ImageEnhance.Brightness(collins_image).enhance(0.12)
    else:
        collins_image.paste((200, 220, 240), (180, 128, 270, 180))
    assert compute_row_iou(run_and_parse_csv("window-detect", save_image(collins_image, "a.jpg"))[0], COLLINS_BOX) > 0.5


def test_images_without_faces_have_no_false_positives():
    names = ["coffee.png", "rocket.jpg", "grass.png", "gravel.png", "brick.png", "moon.png", "motorcycle_left.png"]
    paths = [get_package_directory("skimage") / "data" / name for name in names]
    paths += (get_package_directory("sklearn") / "datasets/images").glob("*.jpg")
    detections = run_and_parse_csv("window-detect", *paths, "--expect-face")
    assert [(row["face"], row["status"]) for row in detections] == [("", "no face")] * 9


def test_expect_face_retry_detects_truncated_face(collins_image):
    save_image(collins_image.crop((192, 88, 258, 160)), "a.png")
    options = ["--detector", "mtcnn", "--threshold", 0.99999]
    assert run_and_parse_csv("window-detect", "a.png", *options)[0]["status"] == "no face"
    assert run_and_parse_csv("window-detect", "a.png", *options, "--expect-face")[0]["status"] == "ok"


def test_main_face_is_central_rather_than_largest(collins_image):
    head = collins_image.crop((150, 30, 300, 210))
    canvas = Image.new("RGB", (600, 300))
    canvas.paste(head.resize((190, 228)), (0, 30))
    canvas.paste(head, (225, 60))
    main, other = run_and_parse_csv("window-detect", save_image(canvas, "a.png"))
    assert parse_box(main)[0] > 225 > parse_box(other)[2]


def test_output_paths_are_relative_to_csv_and_resolve_from_any_directory(collins_image, monkeypatch):
    save_image(collins_image, "photos/Ann/a.jpg")
    os.mkdir("out")
    run_command("window-detect", "-", "-o", "out/faces.csv", stdin=b"photos/Ann/a.jpg\r\n")
    assert read_rows("out/faces.csv")[0]["path"] == "../photos/Ann/a.jpg"
    assert run_and_parse_csv("window-detect", "photos", "--images", "photos")[0]["path"] == "Ann/a.jpg"
    monkeypatch.chdir("photos")
    assert run_and_parse_csv("embed", "../out/faces.csv")[0]["path"] == "Ann/a.jpg"


def test_drawings_and_crops_have_unique_paths_and_overwrite_no_file(collins_image, hopper_image):
    save_image(collins_image, "album/x/a.png")
    save_image(hopper_image, "album/y/a.png")
    for _ in range(2):  # the second run must not read the first run's outputs as inputs
        assert len(run_and_parse_csv("window-detect", "album", "--draw", "album/drawn", "--crops", "crops")) == 2
    assert sorted(map(str, Path("crops").rglob("*.png"))) == ["crops/x/a.png_0.png", "crops/y/a.png_0.png"]
    changed = np.argwhere((np.asarray(Image.open("album/drawn/x/a.png")) != np.asarray(collins_image)).any(axis=2))
    np.testing.assert_allclose([*changed.min(axis=0)[::-1], *changed.max(axis=0)[::-1]], COLLINS_BOX, atol=14)
    assert "would overwrite" in run_expecting_error("window-detect", "album", "--draw", "album")
    assert "would be overwritten" in run_expecting_error("window-detect", "album/x", "--draw", "album/y")


def test_head_shots_have_margin_and_source_resolution(collins_image):
    image = collins_image.resize((2400, 2400))
    options = ["--crops", "heads", "--crop-style", "head", "--crop-margin", 0.25, "--min-face", 200]
    box = parse_box(run_and_parse_csv("window-detect", save_image(image, "a.png"), *options)[0])
    head_shot = np.asarray(Image.open("heads/a.png_0.jpg"), int)
    assert len(head_shot) == pytest.approx(1.5 * (box[2:] - box[:2]).max(), abs=1)
    left, top = ((box[:2] + box[2:]) / 2 + 0.5 - len(head_shot) / 2).round().astype(int)
    assert abs(head_shot - np.asarray(image)[top : top + len(head_shot), left : left + len(head_shot)]).mean() < 2


def test_eval_detector_computes_precision_recall_and_ap():
    write_rows(
        "truth.csv", ["path", *BOX_COLUMNS], [["a.jpg", 0, 0, 10, 10], ["a.jpg", 20, 0, 30, 10], ["b.jpg", 0, 0, 9, 9]]
    )
    true_positive = [0, 0, 10, 10, 0.9]
    duplicate = [1, 0, 10, 10, 0.8]
    false_positive = [50, 50, 60, 60, 0.7]
    second_true_positive = [20, 1, 30, 10, 0.6]
    write_rows(
        "found.csv",
        ["path", *BOX_COLUMNS, "prob"],
        [["a.jpg", *row] for row in (true_positive, duplicate, false_positive, second_true_positive)],
    )
    metrics = run_and_parse_metrics("eval-detector", "found.csv", "--truth", "truth.csv", "--plot", "curve.png")
    assert [metrics[name] for name in ("precision", "recall", "ap")] == pytest.approx([0.5, 2 / 3, 0.5])
    assert Image.open("curve.png").width > 500
    run_command("eval-detector", "found.csv", "--truth", "truth.csv", "--require", "ap>0.5", status=3)


def test_wider_subset_ap_ignores_faces_outside_subset():
    truth = Faces.of([[0, 0, 10, 10], [20, 0, 30, 10]])
    annotated_detections = [
        (Annotation("x/a.jpg", truth, np.zeros(2, bool)), truth[[1, 0]].replace_columns(prob=[0.9, 0.8]))
    ]
    metrics, _ = detection_metrics.compute_detection_metrics(
        annotated_detections, 0.5, {"easy": {"a.jpg": np.array([0])}}
    )
    assert metrics["ap_easy"] == 1


def test_ellipse_iou_matches_rasterized_iou():
    Path("truth.txt").write_text("a\n1\n60 30 0.7 100 100 1\n")
    y, x = np.indices((800, 800)) / 4 - 100
    ellipse = ((x * np.cos(0.7) + y * np.sin(0.7)) / 60) ** 2 + ((y * np.cos(0.7) - x * np.sin(0.7)) / 30) ** 2 <= 1
    box = (x >= -10) & (x < 70) & (y >= -20) & (y < 45)
    computed = detection_metrics._compute_ellipse_iou(
        np.array([[90, 80, 170, 145.0]]), read_boxes(Path("truth.txt"))[0]
    )
    assert computed.item() == pytest.approx((ellipse & box).sum() / (ellipse | box).sum(), abs=0.005)


@pytest.mark.parametrize(("detector", "recall"), [("facebox", 0.94), ("mtcnn", 0.92)])
def test_fddb_recall_reaches_minimum(shared_data_directory, detector, recall):
    run_command("window-detect", shared_data_directory / "fddb", "--detector", detector, "-o", "faces.csv")
    assert (
        run_and_parse_metrics("eval-detector", "faces.csv", "--truth", shared_data_directory / "fddb/FDDB-folds")[
            "recall_at_0.1_fppi"
        ]
        >= recall
    )


@pytest.mark.parametrize("quarter_turns", [1, 2, 3])
@pytest.mark.parametrize("scale", [1, 6])
def test_rotated_image_yields_same_faces_in_its_own_coordinates(identity_directory, quarter_turns, scale):
    group_image = compose_group_image(
        [paths[0] for paths in list_images_by_identity(identity_directory, 3).values()][:3], [1.2, 2, 1.5]
    )
    upright = np.asarray(group_image.resize((group_image.width * scale, group_image.height * scale), Image.BICUBIC))
    expected = facecli.embed(upright)
    detections = facecli.embed(np.rot90(upright, quarter_turns))
    landmarks = expected.points
    size = np.array(upright.shape[1::-1])
    for _ in range(quarter_turns):
        landmarks = np.stack([landmarks[..., 1], size[0] - 1 - landmarks[..., 0]], axis=-1)
        size = size[::-1]
    assert len(expected) == 3
    np.testing.assert_allclose(detections.points, landmarks, atol=0.1)
    assert np.diagonal(np.corrcoef(expected.embedding, detections.embedding), 3).min() > 0.97


def test_upright_image_needs_one_detector_call(collins_image, faceless_image, monkeypatch):
    calls = []
    detect_batch = TwoStageDetector.detect_batch
    monkeypatch.setattr(
        TwoStageDetector, "detect_batch", lambda *arguments: calls.append(1) or detect_batch(*arguments)
    )
    assert len(facecli.detect(collins_image)) == len(calls) == 1
    assert not facecli.detect(faceless_image) and len(calls) == 5


@pytest.mark.parametrize("size", [(16000, 2000), (2000, 16000)])
def test_small_faces_are_detected_at_extreme_aspect_ratios(collins_image, size):
    canvas = Image.new("RGB", size, "gray")
    for fraction in 0.1, 0.5, 0.9:
        canvas.paste(
            collins_image.resize((300, 300)), (round(fraction * (size[0] - 300)), round(fraction * (size[1] - 300)))
        )
    assert (abs(facecli.detect(canvas).size - 62) < 15).sum() == 3


def test_box_is_clipped_to_image(collins_image):
    (box,) = facecli.detect(collins_image.crop((190, 85, 400, 300))).box
    assert box[:2].tolist() == [0, 0]


def test_detections_are_independent_of_the_batch(collins_image, hopper_image, faceless_image):
    sources = [faceless_image, collins_image, hopper_image.rotate(90, expand=True), collins_image.resize((1300, 1300))]
    images = [LazyImage.of(source) for source in [*sources, Image.new("RGB", (1, 1))]]
    stage = DetectionStage()
    batch_detections = stage.detect_batch(images, "cpu")
    assert list(map(len, batch_detections)) == [0, 1, 1, 1, 0]
    for image, faces in zip(images, batch_detections, strict=True):
        expected = stage.detect_faces(image)
        for column in "box", "prob", "points":
            np.testing.assert_array_equal(faces.columns[column], expected.columns[column])
