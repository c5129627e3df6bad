"""Faces at any roll angle."""

import numpy as np
import pytest
from PIL import Image

import facecli
from facecli.core import boxes
from facecli.detection.tta import TtaDetectionStage
from facecli.io.images import LazyImage
from recipes.samples import get_package_directory

TILE_SIZE = 200


def compose_rolled_faces(collins_image, angles):
    """Return a row of heads, each rotated clockwise by one of `angles`, in degrees."""
    canvas = Image.new("RGB", (TILE_SIZE * len(angles), TILE_SIZE))
    for index, angle in enumerate(angles):
        head = collins_image.rotate(-angle, Image.BICUBIC, center=(224, 122)).crop((124, 22, 324, 222))
        canvas.paste(head, (TILE_SIZE * index, 0))
    return canvas


def compute_roll(faces):
    """Return the clockwise angle from the eyes-to-mouth direction to the downward one, in degrees."""
    downward = faces.points[:, 3:].mean(axis=1) - faces.points[:, :2].mean(axis=1)
    return np.degrees(np.arctan2(-downward[:, 0], downward[:, 1]))


@pytest.mark.parametrize("angles", [range(0, 360, 30), (0, 90), (0, 180), (135, 225)])
def test_each_face_is_detected_once_with_its_own_roll(collins_image, angles):
    faces = facecli.detect(compose_rolled_faces(collins_image, angles))
    faces = faces[np.argsort(faces.box[:, 0])]
    assert (boxes.get_box_centers(faces.box)[:, 0] // TILE_SIZE).tolist() == list(range(len(angles)))
    assert abs((compute_roll(faces) - angles + 180) % 360 - 180).max() < 20


@pytest.mark.parametrize("name", ["coffee.png", "chelsea.png", "rocket.jpg", "motorcycle_left.png"])
def test_rotated_copies_add_no_face_to_an_image_without_people(name):
    image = LazyImage.read(str(get_package_directory("skimage") / "data" / name))
    assert not TtaDetectionStage().detect_faces(image)
