"""Videos as inputs of the image commands."""

from pathlib import Path

import pytest
from PIL import Image

import facecli
from facecli.io import videos as video_reader
from facecli.io.labels_document import VIDEO_COLUMNS, LabelsDocument
from facecli.labeling.album import Album
from recipes.clips import compose_frame, write_clip
from tests.helpers import (
    load_stored_embeddings,
    read_rows,
    run_and_parse_csv,
    run_command,
    run_expecting_error,
    save_image,
    write_rows,
)
from tests.tracking.helpers import BLUE, GRAY


@pytest.fixture
def three_shot_video(probe_images):
    """A video of three 1-second shots, with the face at the same position: Ann, Bob, Ann."""
    shots = [(GRAY, probe_images["Ann"]), (BLUE, probe_images["Bob"]), (GRAY, probe_images["Ann"])]
    return write_clip(
        "interview.mp4",
        (compose_frame(background[:, :160], (head, (80, 90))) for background, head in shots for _ in range(25)),
    )


def test_invalid_video_does_not_affect_other_inputs(three_shot_video, probe_images):
    save_image(probe_images["Ann"], "ann.jpg")
    Path("empty.mov").touch()
    Path("list.mp4").write_text(f"ffconcat version 1.0\nfile {three_shot_video}\n")
    rows = run_and_parse_csv("window-detect", "empty.mov", "ann.jpg", "list.mp4", "--count")
    unreadable = "unreadable: not a video in a known format"
    assert [row["status"].partition(",")[0] for row in rows] == [unreadable, "ok", unreadable]
    assert "not a video" in run_expecting_error("track-faces", "empty.mov")
    assert "no videos found" in run_expecting_error("track-faces", "ann.jpg")


def test_missing_pyav_error_has_the_install_command(three_shot_video, monkeypatch):
    monkeypatch.setattr(video_reader, "find_spec", lambda _: None)
    assert "pip install" in run_expecting_error("embed", three_shot_video)


def test_directory_scan_includes_videos_only_with_the_option(three_shot_video, probe_images):
    save_image(probe_images["Bob"], "z.jpg")
    result = run_command("window-detect", ".", "--count")
    assert "1 videos skipped; --videos" in result.stderr and "interview" not in result.stdout
    assert [row["count"] for row in run_and_parse_csv("window-detect", ".", "--count", "--videos")] == ["3", "1"]


def test_identification_reports_start_and_end_of_each_track(three_shot_video, gallery_directory):
    rows = run_and_parse_csv("classify-faces", three_shot_video, "--gallery", gallery_directory, "--draw", "drawn")
    assert [
        (row["label"], float(row["start"]), float(row["end"])) for row in sorted(rows, key=lambda row: row["start"])
    ] == [("Ann", 0, 0.96), ("Bob", 1, 1.96), ("Ann", 2, 2.96)]
    assert len(list(Path("drawn").glob("interview.mp4_*s.jpg"))) == 3
    (match,) = run_and_parse_csv("find-faces", three_shot_video, "--like", gallery_directory / "Bob/1.jpg")
    assert (match["start"], match["end"]) == ("1.0", "1.96")
    end_times = {row["track"]: row["time"] for row in run_and_parse_csv("track-faces", three_shot_video)}
    assert end_times == {row["face"]: row["end"] for row in rows}


@pytest.mark.parametrize("suffix", [".h5", ".npz", ".csv"])
def test_stored_tracks_cluster_with_images_and_crop_their_frames(three_shot_video, gallery_directory, suffix):
    run_command("embed", three_shot_video, gallery_directory, "-o", f"all{suffix}")
    assert list(facecli.read(f"all{suffix}")["end"].dropna().sort_values()) == pytest.approx([0.96, 1.96, 2.96])
    run_command("cluster-faces", f"all{suffix}", f"all{suffix}", "-o", "groups.csv", "--folders", "groups")
    cluster_ids = {row["start"] or Path(row["path"]).parent.name: row["cluster"] for row in read_rows("groups.csv")}
    assert cluster_ids["0.0"] == cluster_ids["2.0"] == cluster_ids["Ann"] != cluster_ids["Bob"] == cluster_ids["1.0"]
    (crop,) = Path("groups", f"group-{int(cluster_ids['Bob']):04}").glob("*interview*")
    assert facecli.verify(crop, gallery_directory / "Bob/1.jpg").match
    run_command("review-faces", "groups.csv", "-o", "groups.html")
    assert Path("groups.html").read_text().count("data:image/jpeg") == len(read_rows("groups.csv"))


def test_simultaneous_tracks_are_not_clustered_together(gallery_directory):
    first, second = (Image.open(gallery_directory / f"Ann/{number}.jpg") for number in (1, 2))
    simultaneous_clip = write_clip("together.mp4", [compose_frame(GRAY, (first, (100, 90)), (second, (380, 90)))] * 6)
    sequential_clip = write_clip(
        "in-turn.mp4", [compose_frame(GRAY, (first, (100, 90)))] * 6 + [compose_frame(BLUE, (second, (380, 90)))] * 6
    )
    assert [
        [row["cluster"] for row in run_and_parse_csv("cluster-faces", clip)]
        for clip in (simultaneous_clip, sequential_clip)
    ] == [["-1", "-1"], ["0", "0"]]


def test_label_resolves_to_its_track_by_time(three_shot_video):
    run_command("embed", three_shot_video, "-o", "clip.h5")
    embeddings = load_stored_embeddings("clip.h5")
    album = Album(embeddings, LabelsDocument(Path("labels.csv"), columns=VIDEO_COLUMNS))
    album.label_faces([int(embeddings.faces.seconds[:, 0].argmax())], "yes", "Ann")
    write_rows("typed.csv", ["path", "time", "label"], [[three_shot_video, 2.5, "Ann"]])
    for labels in "labels.csv", "typed.csv":
        rows = run_and_parse_csv("classify-faces", three_shot_video, "--labels", labels, "--embedder", "dlib")
        assert [row["start"] for row in rows if row["score"] == "1.0"] == ["2.0"]
    assert "no sidecar" in run_command("export-labels", "labels.csv").stderr


def test_tracks_from_a_table_use_their_representative_frames(three_shot_video, gallery_directory):
    run_command("window-detect", three_shot_video, "-o", "faces.csv", "--crops", "crops")
    assert len(list(Path("crops").glob("*.png"))) == 3
    rows = run_and_parse_csv("classify-faces", "faces.csv", "--gallery", gallery_directory)
    assert {row["start"]: row["label"] for row in rows} == {"0.0": "Ann", "1.0": "Bob", "2.0": "Ann"}
    for source in three_shot_video, "faces.csv":
        assert [bool(row["x67"] and row["time"]) for row in run_and_parse_csv("predict-landmarks", source)] == [
            True
        ] * 3
    run_command("track-faces", three_shot_video, "-o", "tracks.csv")
    assert "tracks 3" in " ".join(run_command("inspect-data", "tracks.csv").stdout.split())
    assert "a row for every frame" in run_expecting_error("embed", "tracks.csv")
