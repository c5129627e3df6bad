"""The segments of a video: parallel work, resuming, truncation and sparse frames."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import facecli
from facecli.io.videos import open_video
from facecli.tracking.stage import TrackingStage
from recipes.clips import compose_frame, write_clip
from tests.helpers import load_stored_embeddings, run_and_parse_csv, run_command
from tests.tracking.helpers import BLUE, GRAY


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mp4", "libx264"),
        ("a.mov", "libx265"),
        ("a.mkv", "libx264"),
        ("a.mts", "libx264"),
        ("a.avi", "libx264"),
        ("a.mpg", "mpeg2video"),
        ("a.wmv", "wmv2"),
        ("a.flv", "libx264"),
    ],
)
def test_segments_partition_the_frames_at_any_boundaries(name, codec):
    write_clip(
        name,
        (np.roll(GRAY * (np.arange(480) < 40)[:, None], 3 * index, 1) for index in range(120)),
        codec=codec,
        gop_size=15,
    )

    def read_frames(*span):
        with open_video(name) as video:
            return [
                (frame.time, int(frame.make_thumbnail().mean(axis=0).argmax())) for frame in video.iterate_frames(*span)
            ]

    all_frames = read_frames()
    assert len(all_frames) == 120
    assert (
        read_frames(0, 0.1) + read_frames(0.1, 1.2) + read_frames(1.2, 1.25) + read_frames(1.25, 3.1) + read_frames(3.1)
        == all_frames
    )
    for time, stripe_column in all_frames[::17]:
        with open_video(name) as video:
            assert video.read_frame_at(time).make_thumbnail().mean(axis=0).argmax() == stripe_column


KILLED_RUN = """
import os, signal
from facecli.cli import main
from facecli.runtime import batch_runner, result_cache
from facecli.tracking.stage import TrackingStage

def detect_or_kill(*arguments, calls=[], detect_segment=TrackingStage.detect_segment):
    calls.append(1)
    return detect_segment(*arguments) if len(calls) <= 2 else os.kill(os.getpid(), signal.SIGKILL)

TrackingStage.detect_segment = detect_or_kill
batch_runner.BatchRunner._uses_workers = lambda *_: False
result_cache.COMMIT_INTERVAL_SECONDS = 0
main(["embed", "long.mp4", "-o", "long.h5"])
"""


@pytest.fixture
def segment_calls(monkeypatch):
    """A list that gets an element for each segment that is processed, which then happens in this process."""
    calls = []
    detect_segment = TrackingStage.detect_segment
    monkeypatch.setattr("facecli.runtime.batch_runner.BatchRunner._uses_workers", lambda *_: False)
    monkeypatch.setattr(
        TrackingStage, "detect_segment", lambda *arguments: calls.append(1) or detect_segment(*arguments)
    )
    return calls


def test_tracks_span_segments_and_killed_run_resumes(probe_images, segment_calls):
    frames = (
        compose_frame((GRAY if index < 24 else BLUE)[:, :160], (probe_images["Ann"], (80, 90))) for index in range(40)
    )
    write_clip("long.mp4", frames, 0.75 * np.arange(40), gop_size=4)
    assert subprocess.run([sys.executable, "-c", KILLED_RUN], check=False).returncode == -signal.SIGKILL
    run_command("embed", "long.mp4", "-o", "long.h5")
    assert len(segment_calls) == 2  # of 4
    np.testing.assert_allclose(load_stored_embeddings("long.h5").faces.seconds[:, :2], [[0, 17.25], [18, 29.25]])
    Path("long.mp4").rename("moved.mp4")
    assert "1 reused" in run_command("embed", "moved.mp4", "-o", "long.h5").stderr
    assert len(segment_calls) == 2 and not Path(".long.h5.resume").exists()


@pytest.mark.parametrize(("name", "gop_size"), [("a.mp4", 25), ("a.mkv", 5)])
def test_work_on_a_sparse_video_follows_its_frame_count(probe_images, segment_calls, name, gop_size):
    times = 1800 * np.arange(20)
    frames = (
        compose_frame(GRAY[:, :160], (probe_images["Bob" if time == 9000 else "Ann"], (80, 90))) for time in times
    )
    write_clip(name, frames, times, gop_size=gop_size)
    assert sorted(float(row["time"]) for row in run_and_parse_csv("track-faces", name)) == pytest.approx(times)
    assert sorted(float(row["start"]) for row in run_and_parse_csv("embed", name)) == [0, 9000, 10800]
    run_command("blur-faces", name, "-o", "public")
    with open_video(f"public/{name}") as video:
        copies = list(video.iterate_frames())
        assert [frame.time for frame in copies] == pytest.approx(times)
        assert not facecli.detect(copies[5].to_rgb())
    assert len(segment_calls) <= 3 * 20


def test_truncated_video_is_read_partially_with_a_warning(probe_images):
    frames = (compose_frame(GRAY[:, :240], (probe_images["Ann"], (70 + index % 100, 90))) for index in range(190))
    content = Path(write_clip("whole.mp4", frames, options={"movflags": "+faststart"})).read_bytes()
    Path("short.mp4").write_bytes(content[: len(content) // 2])
    assert "truncated" in run_command("embed", "short.mp4", "-o", "short.h5").stderr
    assert 2 < load_stored_embeddings("short.h5").faces.seconds[0, 1] < 5
    assert "Warning" not in run_command("embed", "whole.mp4", "-o", "whole.h5").stderr
