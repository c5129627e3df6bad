"""No frame of a video's masked copy shows a face that should be masked."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from facecli.detection.stage import DetectionStage
from facecli.io.videos import open_video
from facecli.tracking.config import ANONYMIZATION_CONFIG
from facecli.tracking.stage import TrackingStage
from recipes.clips import compose_frame, write_clip
from tests.helpers import run_command
from tests.tracking.helpers import BLUE, GRAY

CENTER = (120, 90)
SMALL_GRAY = GRAY[:, :240]


def find_visible_frames(path, frames, centers, radius=20):
    """Return whether the copy of `path` retains the detail of each of `frames` around its center."""

    def extract_detail(pixels, center):
        patch = cv2.getRectSubPix(pixels, (2 * radius, 2 * radius), center).mean(axis=2)
        return (patch - cv2.GaussianBlur(patch, (0, 0), radius / 6)).ravel()

    with open_video(str(Path("public", path))) as video:
        copies = [frame.to_rgb() for frame in video.iterate_frames()]
    details = [
        (extract_detail(copy, center), extract_detail(frame, center))
        for copy, frame, center in zip(copies, frames, centers, strict=True)
    ]
    return np.array([copied @ original > 0.25 * original @ original + 1 for copied, original in details])


@pytest.mark.parametrize("frame_rate", [60, 120, 240])
def test_face_in_a_single_frame_is_masked(probe_images, frame_rate):
    frames = [SMALL_GRAY] * 12
    frames[3] = compose_frame(SMALL_GRAY, (probe_images["Ann"], CENTER))
    run_command("blur-faces", write_clip("a.mp4", frames, np.arange(12) / frame_rate), "-o", "public")
    assert not find_visible_frames("a.mp4", frames, [CENTER] * 12)[3]


def test_small_face_in_a_single_4k_frame_is_masked(collins_image):
    portrait = collins_image.crop((24, 0, 424, 244)).reduce(4)  # the face is at its center, and 28 px high
    background = np.full((1600, 3840, 3), 110, np.uint8)
    frames = [background, compose_frame(background, (portrait, CENTER)), background]
    run_command("blur-faces", write_clip("a.mp4", frames, np.arange(3) / 240), "-o", "public")
    assert not find_visible_frames("a.mp4", frames, [CENTER] * 3, radius=6)[1]


def test_only_unchanged_frames_are_skipped(probe_images, monkeypatch):
    """Neither a 12 px face nor a fade, in steps too small to count as changes, goes unnoticed."""
    head = probe_images["Ann"].resize((12, 15))
    frames = [GRAY] * 3 + [compose_frame(GRAY, (head, CENTER))] + [GRAY + level for level in range(30)]
    searched_images = []
    detect_faces = DetectionStage.detect_faces

    def record_image(stage, image, device):
        searched_images.append(image.decode_at_scale()[0])
        return detect_faces(stage, image, device)

    monkeypatch.setattr(DetectionStage, "detect_faces", record_image)
    with open_video(write_clip("a.mp4", frames, np.arange(34) / 240)) as video:
        TrackingStage(DetectionStage(), None, config=ANONYMIZATION_CONFIG).detect_segment(video.iterate_frames(), "cpu")
    assert sum(image.std() > 0.5 and np.ptp(image) > 30 for image in searched_images) == 1
    assert 6 <= len(searched_images) <= 12


@pytest.fixture(params=["--keep", "--hide"])
def show_ann_options(request, gallery_directory):
    """Options that leave Ann visible and mask Bob."""
    return request.param, gallery_directory / ("Ann/1.jpg" if request.param == "--keep" else "Bob/1.jpg")


def test_decision_is_not_transferred_by_a_dissolve_a_cut_or_a_single_frame(probe_images, show_ann_options):
    ann, bob = probe_images.values()
    weights = np.array([0] * 8 + [1] + [0] * 8 + [0.2, 0.4, 0.6, 0.8] + [1] * 3)
    frames = [compose_frame(SMALL_GRAY, (Image.blend(ann, bob, weight), CENTER)) for weight in weights]
    frames += [compose_frame(BLUE[:, :240], (ann, CENTER))] * 6 + [compose_frame(SMALL_GRAY, (bob, CENTER))] * 3
    weights = np.append(weights, [0] * 6 + [1] * 3)
    run_command("blur-faces", write_clip("a.mp4", frames, np.arange(33) / 10), "-o", "public", *show_ann_options)
    is_visible = find_visible_frames("a.mp4", frames, [CENTER] * 33)
    assert not is_visible[weights > 0.5].any()
    assert is_visible[:4].all() and is_visible[26:28].any()


@pytest.mark.parametrize("reverses_direction", [False, True])
def test_decision_is_not_transferred_by_a_crossing(probe_images, show_ann_options, reverses_direction):
    offsets = np.linspace(100, -100, 9)
    offsets = abs(offsets) if reverses_direction else offsets
    ann_centers, bob_centers = ([(240 + sign * offset, 90) for offset in offsets] for sign in (-1, 1))
    frames = [
        compose_frame(GRAY, (probe_images["Ann"], ann_center), (probe_images["Bob"], bob_center))
        for ann_center, bob_center in zip(ann_centers, bob_centers, strict=True)
    ]
    run_command("blur-faces", write_clip("a.mp4", frames, np.arange(9) / 10), "-o", "public", *show_ann_options)
    assert not find_visible_frames("a.mp4", frames, bob_centers).any()
    assert find_visible_frames("a.mp4", frames, ann_centers)[[0, -1]].all()
