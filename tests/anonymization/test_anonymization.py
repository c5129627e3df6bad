"""Anonymization of images and videos with `blur-faces`."""

import io
import subprocess
from pathlib import Path

import av
import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image, ImageCms

import facecli
from facecli.anonymization.masking import MaskAction
from facecli.anonymization.video_masks import VideoMasks
from facecli.core.records import Faces
from facecli.core.tracks import Tracks
from facecli.io.images import LazyImage
from recipes.clips import compose_frame, write_clip
from tests.anonymization.visibility import (
    BACKGROUND,
    LEFT_CENTER,
    RIGHT_CENTER,
    get_visibility,
    measure_retained_detail,
    read_frames,
    read_pixels,
)
from tests.helpers import (
    COLLINS_BOX,
    read_rows,
    run_and_parse_csv,
    run_command,
    run_expecting_error,
    save_image,
    write_rows,
)
from tests.programs import find_program


def open_image_file(path):
    if Path(path).suffix == ".heic":
        return pillow_heif.open_heif(path).to_pillow()
    return Image.open(io.BytesIO(Path(path).read_bytes()))


def list_private_metadata(path):
    """Return the kinds of metadata in the image file at `path` that can reveal a location or an unmasked face."""
    image = open_image_file(path)
    exif = image.getexif()
    values = {
        "GPS": exif.get_ifd(ExifTags.IFD.GPSInfo),
        "XMP": image.info.get("xmp"),
        "thumbnail": exif.get_ifd(ExifTags.IFD.IFD1) or image.info.get("thumbnails"),
        "further images": getattr(image, "n_frames", 1) > 1,
    }
    return [kind for kind, value in values.items() if value]


@pytest.mark.parametrize("style", ["blur", "mosaic", "solid"])
@pytest.mark.parametrize("scale", [0.3, 1, 5])
def test_masked_face_fails_verification_at_its_original_box(collins_image, style, scale):
    save_image(collins_image.resize([round(512 * scale)] * 2, Image.LANCZOS), "album/a.png")
    run_command("window-detect", "album", "-o", "faces.csv")
    run_command("blur-faces", "album", "-o", "public", "--style", style, *(["--min-face", 64] if scale > 1 else []))
    face = run_and_parse_csv("window-detect", "album")[0]
    write_rows("hidden.csv", list(face)[:17], [["public/a.png", *list(face.values())[1:17]]])
    run_command("embed", "hidden.csv", "album", "-o", "both.h5")
    options = "--embeddings", "both.h5", "--min-quality", 0
    assert run_and_parse_csv("verify-pairs", "album/a.png", "public/a.png", *options)[0]["match"] == "0"
    is_changed = (read_pixels("public/a.png") != read_pixels("album/a.png")).any(axis=2)
    left, top, right, bottom = (COLLINS_BOX * scale).astype(int)
    assert is_changed[top:bottom, left:right].mean() > 0.98 and is_changed.mean() < 0.25


@pytest.mark.parametrize("quarter_turns", [1, 2, 3])
def test_rotated_face_is_masked(probe_images, quarter_turns):
    original = compose_frame(BACKGROUND, (probe_images["Ann"].rotate(90 * quarter_turns, expand=True), LEFT_CENTER))
    run_command("blur-faces", save_image(Image.fromarray(original), "a.png"), "-o", "public")
    assert measure_retained_detail(read_pixels("public/a.png"), original, LEFT_CENTER) < 0.1


def test_only_allowed_identities_stay_visible(probe_images, gallery_directory):
    original = compose_frame(BACKGROUND, (probe_images["Ann"], LEFT_CENTER), (probe_images["Bob"], RIGHT_CENTER))
    save_image(Image.fromarray(original), "a.png")

    def run_and_get_visibility(*options):
        stderr = run_command("blur-faces", "a.png", "-o", "public", *options).stderr
        return get_visibility(read_pixels("public/a.png"), original), stderr

    assert run_and_get_visibility("--keep", gallery_directory)[0] == [True, True]
    is_visible, stderr = run_and_get_visibility("--keep", gallery_directory, "--person", "Bob")
    assert is_visible == [False, True] and "1 kept (Bob 1)" in stderr
    assert run_and_get_visibility("--keep", gallery_directory / "Ann/1.jpg")[0] == [True, False]
    columns = ["path", "min_x", "min_y", "max_x", "max_y", "label", "verdict"]
    write_rows(
        "labels.csv", columns, [["a.png", 85, 50, 155, 140, "Ann", "no"], ["a.png", 325, 50, 395, 140, "Bob", ""]]
    )
    assert run_and_get_visibility("--keep", gallery_directory, "--labels", "labels.csv")[0] == [False, True]
    assert run_and_get_visibility("--labels", "labels.csv", "--person", "Bob")[0] == [False, True]
    assert run_and_get_visibility("--labels", "labels.csv")[0] == [False, False]
    assert "nobody of that name" in run_expecting_error(
        "blur-faces", "a.png", "-o", "public", "--keep", gallery_directory, "--person", "Bobby"
    )


def test_labeled_box_masks_an_undetected_face():
    noise = np.random.default_rng(0).integers(0, 256, BACKGROUND.shape, np.uint8)
    save_image(Image.fromarray(noise), "a.png")
    write_rows("labels.csv", ["path", "min_x", "min_y", "max_x", "max_y", "label"], [["a.png", 90, 60, 150, 120, "x"]])
    run_command("blur-faces", "a.png", "-o", "public", "--labels", "labels.csv")
    assert get_visibility(read_pixels("public/a.png"), noise) == [False, True]


@pytest.mark.parametrize("name", ["a.jpg", "a.mpo", "a.png", "a.webp", "a.tif", "a.avif", "a.heic"])
def test_image_copy_is_upright_in_same_format_without_metadata(probe_images, name):
    upright = compose_frame(BACKGROUND, (probe_images["Ann"], LEFT_CENTER))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif[ExifTags.Base.Artist] = "Ann Smith"
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSLatitudeRef: "N", ExifTags.GPS.GPSLatitude: (48.0, 51.0, 30.0)}
    stored = Image.fromarray(np.rot90(upright))
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
    extras = {"exif": exif.tobytes(), "xmp": b"<x:xmpmeta>Ann Smith</x:xmpmeta>", "icc_profile": profile.tobytes()}
    if name == "a.heic":
        pillow_heif.from_pillow(stored).save(name, thumbnails=[64], **extras)
    else:
        stored.save(name, **extras, **({"save_all": True, "append_images": [stored]} if name[2:] in "mpo tif" else {}))
    run_command("blur-faces", name, "-o", "public")
    copy = Path("public", name)
    assert (
        measure_retained_detail(read_pixels(copy), upright, LEFT_CENTER) < 0.1
        and abs(read_pixels(copy) - 110.0)[:, 300:].max() < 4
    )
    assert b"Ann Smith" not in copy.read_bytes() and copy.read_bytes()[:2] == Path(name).read_bytes()[:2]
    assert not LazyImage.read(copy).has_multiple_frames
    assert "GPS" in list_private_metadata(name) and not list_private_metadata(copy)
    copied_profile = ImageCms.ImageCmsProfile(io.BytesIO(open_image_file(copy).info["icc_profile"]))
    assert ImageCms.getProfileDescription(copied_profile) == ImageCms.getProfileDescription(profile)
    if exiftool := find_program("exiftool"):
        tags = subprocess.check_output([exiftool, "-a", "-ee", "-s", copy], text=True)
        assert "ProfileDescription" in tags and not any(word in tags for word in ("GPS", "Thumbnail", "MPImage"))


def test_unreadable_files_are_not_copied_and_inputs_are_not_overwritten(probe_images):
    save_image(probe_images["Ann"], "album/a.jpg")
    save_image(probe_images["Bob"], "album/deep/b.jpg")
    Path("album/notes.txt").write_text("x")
    run_command("blur-faces", "album", "-o", "public")
    Path("album/deep/b.jpg").write_bytes(Path("album/deep/b.jpg").read_bytes()[:900])
    Path("album/c.mp4").write_bytes(b"not a video")
    assert "2 had errors" in run_command("blur-faces", "album", "-o", "public", "--videos").stderr
    assert [path.name for path in Path("public").rglob("[!.]*")] == ["a.jpg"]
    original = Path("album/a.jpg").read_bytes()
    for source in "album", "album/a.jpg":
        assert "overwrit" in run_expecting_error("blur-faces", source, "-o", "album")
    assert Path("album/a.jpg").read_bytes() == original


@pytest.mark.parametrize(
    ("name", "settings", "quarter_turns"),
    [
        ("portrait.mp4", {"rotation": -90, "has_audio": True}, 1),
        ("hdr.mov", {"rotation": 90, "codec": "libx265", "pixel_format": "yuv420p10le", "has_audio": True}, 3),
        ("full-range.mkv", {"pixel_format": "yuvj420p", "has_audio": True}, 0),
        ("web.webm", {"codec": "libvpx-vp9"}, 0),
    ],
)
def test_video_copy_preserves_audio_timestamps_and_orientation(
    probe_images, gallery_directory, name, settings, quarter_turns
):
    background = BACKGROUND * (np.arange(480) > 20)[:, None] // 3
    times = np.cumsum([0, *[1, 2, 4] * 6]) / 50
    frames = [
        compose_frame(background, (probe_images["Ann"], LEFT_CENTER), (probe_images["Bob"], (330 + 3 * index, 90)))
        for index in range(len(times))
    ]
    write_clip(name, (np.rot90(frame, quarter_turns) for frame in frames), times, **settings)
    assert (
        "1 kept (1 1)"
        in run_command("blur-faces", name, "-o", "public", "--keep", gallery_directory / "Ann/1.jpg").stderr
    )
    copied = read_frames(Path("public", name))
    assert [time for time, _ in copied] == pytest.approx([time for time, _ in read_frames(name)], abs=1e-3)
    for index, ((_, copy), original) in enumerate(zip(copied, frames, strict=True)):
        assert (
            measure_retained_detail(copy, original, LEFT_CENTER) > 0.5
            and measure_retained_detail(copy, original, (330 + 3 * index, 90)) < 0.1
        )
        assert abs(copy[:10, :60].mean() - original[:10, :60].mean()) < 2

    def read_audio_and_bit_depth(path):
        with av.open(path) as container:
            audio_packets = [bytes(packet) for stream in container.streams.audio for packet in container.demux(stream)]
            return audio_packets, container.streams.video[0].cctx.format.components[0].bits

    assert read_audio_and_bit_depth(Path("public", name)) == read_audio_and_bit_depth(name)
    with av.open(name) as container:
        assert "48.858" in str(container.metadata)
    with av.open(Path("public", name)) as container:
        assert "location" not in str(container.metadata).lower()
    if exiftool := find_program("exiftool"):
        assert not subprocess.check_output([exiftool, "-ee", "-GPS*", "-Location*", Path("public", name)])


def test_masks_pad_tracks_and_include_single_frame_detections(probe_images):
    noise = np.random.default_rng(0).integers(60, 160, (45, 120, 3), np.uint8).repeat(4, 0).repeat(4, 1)
    frames = [noise] * 50
    frames[15:25] = [compose_frame(noise, (probe_images["Ann"], LEFT_CENTER))] * 10
    frames[43] = compose_frame(noise, (probe_images["Bob"], RIGHT_CENTER))
    run_command("blur-faces", write_clip("a.mp4", frames), "-o", "public")
    copies = [copy for _, copy in read_frames("public/a.mp4")]
    masked_indices = [
        index for index in range(50) if measure_retained_detail(copies[index], frames[index], LEFT_CENTER) < 0.2
    ]
    assert set(range(11, 29)) <= set(masked_indices) <= set(range(7, 33))
    assert measure_retained_detail(copies[43], frames[43], RIGHT_CENTER) < 0.1


def test_impostor_at_position_of_allowed_identity_is_masked(probe_images, gallery_directory):
    frames = [
        compose_frame(BACKGROUND, (probe_images["Ann" if index < 12 else "Bob"], LEFT_CENTER)) for index in range(30)
    ]
    run_command(
        "blur-faces", write_clip("a.mp4", frames), "-o", "public", "--keep", gallery_directory, "--person", "Ann"
    )
    copies = [copy for _, copy in read_frames("public/a.mp4")]
    assert facecli.verify(copies[0], gallery_directory / "Ann/1.jpg").match
    assert all(measure_retained_detail(copies[index], frames[index], LEFT_CENTER) < 0.1 for index in range(12, 30))


def test_resumed_run_skips_completed_videos(probe_images, monkeypatch):
    from facecli.anonymization import anonymizer

    clips = [
        write_clip(f"{name}.mp4", [compose_frame(BACKGROUND, (head, LEFT_CENTER))] * 3)
        for name, head in probe_images.items()
    ]
    written_paths = []
    original_write = anonymizer.write_video_copy

    def fail_on_second_write(source, *arguments, **options):
        written_paths.append(source)
        if len(written_paths) == 2:
            raise OSError(28, "No space left on device")
        original_write(source, *arguments, **options)

    monkeypatch.setattr(anonymizer, "write_video_copy", fail_on_second_write)
    assert "No space" in run_expecting_error("blur-faces", *clips, "-o", "public")
    run_command("blur-faces", *clips, "-o", "public")
    assert written_paths == ["Ann.mp4", "Bob.mp4", "Bob.mp4"]
    assert sorted(path.name for path in Path("public").iterdir()) == [".facecli-made", ".facecli-output", *clips]


def test_rejection_label_on_any_frame_masks_the_track(probe_images, gallery_directory):
    frames = [compose_frame(BACKGROUND, (probe_images["Ann"], (70 + 12 * index, 90))) for index in range(28)]
    run_command("track-faces", write_clip("a.mp4", frames), "-o", "tracks.csv")
    for row in read_rows("tracks.csv")[::13]:
        write_rows("labels.csv", [*row, "verdict"], [[*(row | {"label": "Ann"}).values(), "no"]])
        stderr = run_command(
            "blur-faces", "a.mp4", "-o", "public", "--keep", gallery_directory, "--labels", "labels.csv"
        ).stderr
        assert " 0 kept" in stderr and "Warning" not in stderr
    write_rows("labels.csv", ["path", "time", "label", "verdict"], [["a.mp4", 99, "Ann", "no"]])
    assert (
        " 0 kept"
        in run_command(
            "blur-faces", "a.mp4", "-o", "public", "--keep", gallery_directory, "--labels", "labels.csv"
        ).stderr
    )
    assert " 1 kept" in run_command("blur-faces", "a.mp4", "-o", "public", "--keep", gallery_directory / "Ann").stderr


def test_unverified_frames_of_visible_track_are_masked():
    observations = np.array([[frame, 0, 0, 9, 9, 1, 1, 0, 0] for frame in range(6)])
    tracks = Tracks(Faces.of([0, 0, 9, 9]), np.arange(6) / 25, [observations], [np.array([1, 3])])
    video_masks = VideoMasks.from_tracks(tracks, np.array([MaskAction.UNMASKED]), (), "blur")
    assert list(video_masks.masks.actions == MaskAction.MASK_HIGH_CONFIDENCE) == [1, 0, 1, 0, 1, 1]


def test_face_is_masked_after_aspect_ratio_change(probe_images):
    portrait_frame = compose_frame(
        np.full((480, 180, 3), 110, np.uint8), (probe_images["Bob"].resize((172, 210)), (90, 240))
    )
    clips = (
        write_clip("1.h264", [compose_frame(BACKGROUND, (probe_images["Ann"], LEFT_CENTER))] * 5),
        write_clip("2.h264", [portrait_frame] * 20),
    )
    Path("both.h264").write_bytes(b"".join(Path(clip).read_bytes() for clip in clips))
    with av.open("both.h264") as source, av.open("a.mts", "w") as container:
        stream = container.add_stream_from_template(source.streams.video[0])
        stream.cctx.width, stream.cctx.height = 480, 180
        for index, packet in enumerate(packet for packet in source.demux() if packet.size):
            packet.pts = packet.dts = round(index / 25 / packet.time_base)
            packet.stream = stream
            container.mux(packet)
    run_command("blur-faces", "a.mts", "-o", "public")
    original, copy = (read_frames(path)[-1][1] for path in ("a.mts", "public/a.mts"))
    (box,) = facecli.detect(original).box
    assert measure_retained_detail(copy, original, (box[:2] + box[2:]) / 2) < 0.1


def test_copy_of_deleted_original_is_neither_removed_nor_overwritten(probe_images):
    save_image(probe_images["Ann"], "card/a.jpg")
    save_image(probe_images["Bob"], "other/a.jpg")
    save_image(probe_images["Bob"], "other/b.jpg")
    run_command("blur-faces", "card", "-o", "public")
    copy = Path("public/a.jpg").read_bytes()
    Path("card/a.jpg").unlink()
    stderr = run_command("blur-faces", "other", "-o", "public").stderr
    assert "1 photos and 0 videos copied" in stderr and "1 had errors" in stderr
    assert Path("public/a.jpg").read_bytes() == copy and Path("public/b.jpg").exists()
