"""Tracking real faces through encoded videos."""

import numpy as np
import pytest
from PIL import ImageFilter

import facecli
from facecli.tracking import track_embedder
from recipes.clips import compose_frame, write_clip
from tests.helpers import load_stored_embeddings, run_and_parse_csv, run_command
from tests.tracking.helpers import BLUE, GRAY, get_center_x, get_track_spans, run_tracking


def test_track_has_a_box_in_every_frame(probe_images):
    def compute_x(frame):
        return 240 + 150 * np.sin(frame / 9)

    frames = (
        compose_frame(GRAY, (probe_images["Ann"], (compute_x(frame), 90))) if 7 <= frame <= 61 else GRAY
        for frame in range(70)
    )
    (track,) = run_tracking(write_clip("clip.mp4", frames))
    assert list(track) == list(range(7, 62))
    assert max(abs(get_center_x(row) - compute_x(frame)) for frame, row in track.items()) < 12
    assert [float(row["time"]) for row in track.values()] == pytest.approx(np.arange(7, 62) / 25)


def test_face_is_embedded_again_once_it_is_sharp(probe_images):
    radii = np.interp(np.arange(50), [15, 25], [5, 0]).tolist()
    frames = (
        compose_frame(GRAY, (probe_images["Ann"].filter(ImageFilter.GaussianBlur(radius)), (240, 90)))
        for radius in radii
    )
    (track,) = run_and_parse_csv("embed", write_clip("clip.mp4", frames))
    assert float(track["quality"]) > 0.5 and (float(track["start"]), float(track["end"])) == (0, 1.96)


@pytest.mark.parametrize("reverses_direction", [False, True])
def test_crossing_faces_cause_no_identity_switch(probe_images, reverses_direction):
    """Velocity alone would predict that faces that reverse direction have crossed."""

    def compute_offset(frame):
        return abs(150 - 7.5 * frame) if reverses_direction else 150 - 7.5 * frame

    frames = (
        compose_frame(
            GRAY,
            (probe_images["Ann"], (240 - compute_offset(frame), 90)),
            (probe_images["Bob"], (240 + compute_offset(frame), 90)),
        )
        for frame in range(41)
    )
    ann, bob = run_tracking(write_clip("clip.mp4", frames))
    assert [get_center_x(ann[0]), get_center_x(ann[40]), get_center_x(bob[40])] == pytest.approx(
        [90, 240 - compute_offset(40), 240 + compute_offset(40)], abs=12
    )


def test_cut_ends_a_track_but_flash_or_short_gap_does_not(probe_images):
    def make_frame(index):
        background = GRAY + 120 if index == 10 else GRAY if index < 50 or index >= 75 else BLUE
        is_absent = 20 <= index < 32 or 85 <= index < 125
        return background if is_absent else compose_frame(background, (probe_images["Ann"], (240, 90)))

    assert get_track_spans(write_clip("clip.mp4", map(make_frame, range(140)))) == [
        (0, 49),
        (50, 74),
        (75, 84),
        (125, 139),
    ]


def test_no_embedding_is_reused_after_a_cut(probe_images, gallery_directory, monkeypatch):
    monkeypatch.setattr(track_embedder, "_make_thumbnail", lambda *_: np.ones(1))  # any two faces count as unchanged
    frames = [compose_frame(GRAY, (probe_images["Ann"], (240, 90)))] * 27 + [
        compose_frame(BLUE, (probe_images["Bob"], (240, 90)))
    ] * 15
    rows = run_and_parse_csv(
        "classify-faces", write_clip("clip.mp4", frames), "--gallery", gallery_directory, "--workers", 1
    )
    assert [row["label"] for row in rows] == ["Ann", "Bob"]


def test_different_identity_at_same_position_starts_a_new_track(probe_images):
    background = np.full((360, 960, 3), 110, np.uint8)  # large enough that the change of face is not a cut
    frames = (
        compose_frame(background, (probe_images["Ann" if index < 25 else "Bob"], (240, 90))) for index in range(50)
    )
    (_, ann_end), (bob_start, _) = get_track_spans(write_clip("clip.mp4", frames))
    assert ann_end < 25 <= bob_start


@pytest.mark.parametrize(
    ("name", "settings", "quarter_turns"),
    [
        ("portrait.mp4", {"rotation": -90}, 1),
        ("upside-down.MOV", {"rotation": 180, "codec": "libx265"}, 2),
        ("hdr.mov", {"rotation": 90, "codec": "libx265", "pixel_format": "yuv420p10le"}, 3),
        ("web.webm", {"codec": "libvpx-vp9"}, 0),
    ],
)
def test_rotated_variable_rate_video_matches_the_upright_image(probe_images, name, settings, quarter_turns):
    upright = compose_frame(GRAY, (probe_images["Ann"], (100, 80)))
    times = np.cumsum([0, 1, 1, 3, 1, 9, 1, 2]) / 50
    run_command("embed", write_clip(name, [np.rot90(upright, quarter_turns)] * 8, times, **settings), "-o", "clip.h5")
    track = load_stored_embeddings("clip.h5").faces
    face = facecli.embed(upright)
    np.testing.assert_allclose(track.box, face.box, atol=4)
    np.testing.assert_allclose(track.seconds[:, :2], [[0, 0.36]], atol=1e-3)
    assert np.corrcoef(track.embedding, face.embedding)[0, 1] > 0.85
    assert [float(row["time"]) for row in run_and_parse_csv("track-faces", name)] == pytest.approx(times, abs=1e-3)
