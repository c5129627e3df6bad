"""The shape and the content of masks, and the detections that get one."""

from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from PIL import Image

from facecli.anonymization.detection import MaskDetectionStage
from facecli.anonymization.masking import MaskAction, Masks, draw_masks
from facecli.core import transforms
from facecli.core.records import Faces
from facecli.detection.stage import DetectionStage
from facecli.io.images import LazyImage
from recipes.clips import compose_frame
from tests.anonymization.visibility import read_pixels
from tests.helpers import COLLINS_BOX, run_command, save_image

HIGH = MaskAction.MASK_HIGH_CONFIDENCE
LOW = MaskAction.MASK_LOW_CONFIDENCE
SIZE = 201
NOISE = np.random.default_rng(0).integers(100, 256, (SIZE, SIZE, 3), np.uint8)
UPRIGHT_FACE = Faces.of([70, 60, 130, 140], points=[[[88, 90], [112, 90], [100, 105], [90, 120], [110, 120]]])


def draw_copy(pixels, faces, actions, style="solid"):
    copy = pixels.copy()
    draw_masks((copy, np.eye(3), 0), Masks.from_faces(faces, np.array(actions)), style)
    return copy


@pytest.mark.parametrize("degrees", [0, 30, -45, 90, 180])
def test_mask_is_feathered_ellipse_that_follows_roll(degrees):
    white = np.full((SIZE, SIZE), 255, np.uint8)
    face = transforms.transform_faces(UPRIGHT_FACE, transforms.make_centered_similarity(SIZE, degrees))
    copy = draw_copy(white, face, [HIGH])
    expected = cv2.ellipse(np.zeros_like(white), ((100, 100), (60 * 1.36, 80 * 1.36), degrees), 1, -1) > 0
    assert ((copy == 0) & expected).sum() / ((copy == 0) | expected).sum() > 0.9
    outline = cv2.ellipse(np.zeros_like(white), ((100, 100), (60 * 1.25, 80 * 1.25), degrees), 1, -1) > 0
    assert not copy[outline].any()
    assert abs(np.diff(copy.astype(int))).max() < 60


def test_blur_retains_only_mean_color_of_adjacent_faces():
    faces = Faces.of([[20, 60, 80, 140], [122, 60, 182, 140]])
    shuffled = NOISE.copy()
    for left in 35, 137:
        patch = shuffled[80:120, left : left + 30]
        patch[:] = np.sort(patch.reshape(-1, 3), axis=0).reshape(patch.shape)
    assert np.array_equal(*(draw_copy(pixels, faces, [HIGH, HIGH], "blur") for pixels in (NOISE, shuffled)))


def test_given_box_is_opaque_to_its_corners_also_at_image_border():
    copy = NOISE.astype(np.uint16)
    given_boxes = np.array([[20, 90, 180, 100], [-30, -30, 5, 5], [900, 900, 950, 950]], float)
    draw_masks((copy, np.eye(3), 0), Masks.from_boxes(given_boxes), "solid")
    assert not copy[90:101, 20:181].any() and not copy[:6, :6].any() and copy[150:].all()


@pytest.mark.parametrize("style", ["blur", "mosaic", "solid"])
def test_only_high_confidence_mask_covers_visible_face(style):
    faces = Faces.of([[70, 60, 130, 140], [120, 80, 160, 130], [10, 10, 190, 190]])
    is_changed = (draw_copy(NOISE, faces, [MaskAction.UNMASKED, LOW, LOW], style) != NOISE).any(axis=2)
    assert not is_changed[60:141, 70:131].any() and not is_changed[:, :70].any()
    assert is_changed[90:120, 142:160].all()
    assert (draw_copy(NOISE, faces[:2], [MaskAction.UNMASKED, HIGH], style) != NOISE).any(axis=2)[90:120, 120:130].all()


def test_small_faces_are_detected_in_every_tile_of_large_image(collins_image):
    head = collins_image.crop((150, 30, 300, 210)).resize((24, 29), Image.LANCZOS)  # a face of about 16 px
    centers = [(40, 40), (2100, 150), (4150, 260)]  # the second is in the middle tile
    centers += [(1400, 100), (2802, 200)]  # on the borders between tiles
    overlays = [(collins_image.resize((300, 300)), (700, 150)), *((head, center) for center in centers)]
    pixels = compose_frame(np.full((300, 4200, 3), 110, np.uint8), *overlays)
    stage = MaskDetectionStage.from_options(DetectionStage(), "cpu", is_video=False)
    face_boxes = stage.detect_faces(LazyImage(pixels)).box
    for center in [*centers, (682, 68)]:
        assert ((face_boxes[:, :2] < center) & (face_boxes[:, 2:] > center)).all(axis=1).sum() == 1


def test_minimum_face_size_does_not_grow_with_image(collins_image):
    head = collins_image.crop((150, 30, 300, 210)).resize((25, 30), Image.LANCZOS)  # a face of about 17 px
    original = compose_frame(np.full((1200, 2800, 3), 110, np.uint8), (head, (1500, 500)))
    run_command("blur-faces", save_image(Image.fromarray(original), "a.bmp"), "-o", "public", "--style", "solid")
    assert not read_pixels("public/a.bmp")[496:505, 1497:1504].any()


def test_large_low_confidence_box_is_kept_only_if_identifiable(collins_image):
    image = LazyImage(np.asarray(collins_image))
    face = DetectionStage().detect_faces(image)[:1]
    suit = transforms.transform_faces(face, transforms.make_translation(-60, 280))
    speck = Faces.of([400, 400, 415, 415], points=suit.points)
    faces = Faces.concat([face, suit, suit, speck]).replace_columns(prob=[0.2, 0.2, 0.7, 0.06], number=range(4))
    detector = SimpleNamespace(threshold=0.6, upright_confidence=0.99)
    stage = MaskDetectionStage(threshold=0.05)
    assert list(stage._drop_implausible_boxes(faces, image, detector).number) == [0, 2, 3]


def test_box_over_much_of_a_photo_must_be_confident_or_hold_a_face(collins_image):
    image = LazyImage(np.asarray(collins_image.crop((100, 0, 400, 512))))
    face = DetectionStage().detect_faces(image)[:1]
    suit = transforms.transform_faces(face, transforms.make_translation(-40, 280))
    faces = Faces.concat([face, suit, suit]).replace_columns(prob=[0.7, 0.7, 0.96], number=range(3))
    detector = SimpleNamespace(threshold=0.6, upright_confidence=0.99)
    assert list(MaskDetectionStage(threshold=0.05)._drop_implausible_boxes(faces, image, detector).number) == [0, 2]


def test_low_confidence_box_around_a_confident_face_is_dropped(collins_image):
    image = LazyImage(np.asarray(collins_image))
    face = DetectionStage().detect_faces(image)[:1]
    surrounding = face.replace_columns(box=face.box + np.array([-50, -50, 50, 50]))
    faces = Faces.concat([face, surrounding]).replace_columns(prob=[1, 0.96], number=range(2))
    detector = SimpleNamespace(threshold=0.6, upright_confidence=0.99)
    stage = MaskDetectionStage(threshold=0.05)
    assert list(stage._drop_implausible_boxes(faces, image, detector).number) == [0]
    assert list(stage._drop_implausible_boxes(faces[1], image, detector).number) == [1]


def test_masks_have_the_size_of_faces(collins_image, faceless_image):
    head = collins_image.crop((150, 30, 300, 210)).resize((150, 180), Image.LANCZOS)
    gradient = np.linspace(60, 200, 1200).astype(np.uint8)[None, :, None].repeat(900, 0).repeat(3, 2)
    group = Image.fromarray(compose_frame(gradient, *((head, (x, y)) for x in (300, 900) for y in (250, 650))))
    save_image(faceless_image, "album/drink.png")
    save_image(collins_image, "album/portrait.png")
    for width in 160, 320, 640:
        save_image(group.resize((width, width * 3 // 4), Image.LANCZOS), f"album/{width}.png")
    run_command("blur-faces", "album", "-o", "public", "--style", "solid", "-j", 1)

    def find_masked_pixels(name):
        return (read_pixels(f"public/{name}.png") != read_pixels(f"album/{name}.png")).any(axis=2)

    for width in 160, 320, 640:
        is_masked = find_masked_pixels(width)
        regions = cv2.dilate(is_masked.view(np.uint8), np.ones((9, 9)))
        assert is_masked.mean() < 0.1 and cv2.connectedComponents(regions)[0] - 1 == 4
    assert find_masked_pixels("drink").mean() < 0.01
    run_command("blur-faces", "album/portrait.png", "-o", "public", "--keep", "album/portrait.png")
    left, top, right, bottom = COLLINS_BOX.astype(int)
    assert not find_masked_pixels("portrait")[top:bottom, left:right].any()
