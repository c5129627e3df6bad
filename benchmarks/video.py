"""Benchmarks on video: tracking accuracy on synthetic clips, a sweep of masked faces, speed and memory."""

import csv
import shutil
import sys
from collections import defaultdict
from itertools import cycle, islice
from pathlib import Path

import av
import cv2
import numpy as np
from harness import (
    DATA,
    OPENCV_MODELS,
    PEER_PYTHON,
    compare_speed,
    list_images,
    measure_command,
    print_metrics,
    run_benchmarks,
    run_facecli,
    run_facecli_uncached,
    run_peer,
    write_csv,
)
from PIL import Image

import facecli
from facecli.io.faces_csv import BOX_COLUMNS, get_landmark_columns
from facecli.io.images import LazyImage
from facecli.io.videos import open_video

sys.path.append(str(Path(__file__).resolve().parents[1]))
from recipes.clips import compose_frame, write_clip

VIDEO_DIRECTORY = DATA / "videos"
SHOT_COUNT = 60
SWEEP_SIZES = 12, 14, 16, 20, 24, 32, 64  # of a face's box, in pixels
SWEEP_FRAME_RATES = 30, 60, 120, 240
SWEEP_FRAME_SIZE = 1920, 1080
CELL_SIZE = 154  # pixels
SWEEP_COLUMNS = 12
SWEEP_ROWS = 7


def read_frames(path):
    with open_video(str(path)) as video:
        yield from (frame.to_rgb() for frame in video.iterate_frames())


def generate_shots(rng):
    """Yield (pixels, shot index, centers of the unoccluded faces by identity) for each frame.

    A shot is a GRID speaker's original video, or the heads of two or three speakers that cross over a blurred image.
    """
    speakers = [list(read_frames(path)) for path in sorted((VIDEO_DIRECTORY / "grid").iterdir())]
    background_paths = list_images(DATA / "wider/WIDER_val")
    previous_identity = -1
    for shot in range(SHOT_COUNT):
        candidates = [identity for identity in range(len(speakers)) if identity != previous_identity]
        identities = rng.permutation(candidates)[: 1 + shot % 3]
        background = cv2.resize(
            cv2.resize(LazyImage.read(rng.choice(background_paths)).decode_at_scale()[0], (16, 9)), (1280, 720)
        )
        frame_count = rng.integers(25, 75)
        widths = rng.integers(70, 220, len(identities))
        previous_identity = identities[0]
        trajectories = [
            np.linspace((x, rng.uniform(300, 420)), (1280 - x, rng.uniform(300, 420)), frame_count)
            for x in (150, 1130, 640)
        ]
        for index in range(frame_count):
            if len(identities) == 1:
                yield (
                    cv2.resize(speakers[previous_identity][index][45:248], (1280, 720)),
                    shot,
                    {previous_identity: (620, 430)},
                )
                continue
            heads = [
                (
                    Image.fromarray(speakers[identity][index][50:, 85:265]).resize((width, round(width * 1.32))),
                    path[index],
                )
                for identity, width, path in zip(identities, widths.tolist(), trajectories, strict=False)
            ]
            centers = [center for _, center in heads]
            visible_centers = {
                identity: centers[position]
                for position, identity in enumerate(identities)
                if all(
                    abs(centers[position][0] - centers[other_position][0])
                    > (widths[position] + widths[other_position]) / 2
                    for other_position in range(position + 1, len(identities))
                )
            }
            yield compose_frame(background, *heads), shot, visible_centers


def benchmark_tracks():
    """Measure the fraction of appearances, runs of frames with an unoccluded face, that one track covers by 95%."""
    truth = []

    def iterate_frames():
        for pixels, shot, visible_centers in generate_shots(np.random.default_rng(0)):
            truth.append((shot, visible_centers))
            yield pixels

    run_facecli("track-faces", write_clip("composed.mp4", iterate_frames()), "-o", "tracks.csv")
    boxes = defaultdict(dict)
    appearances = defaultdict(list)
    identities_by_track = defaultdict(set)
    start_frames = {}
    for row in csv.DictReader(Path("tracks.csv").read_text().splitlines()):
        boxes[int(row["frame"])][row["track"]] = np.array(
            [float(row[f"{end}_{axis}"]) for end in ("min", "max") for axis in "xy"]
        )
    for frame, (shot, visible_centers) in enumerate(truth):
        start_frames = {(shot, identity): start_frames.get((shot, identity), frame) for identity in visible_centers}
        for identity, center in visible_centers.items():
            covering_tracks = [
                track for track, box in boxes[frame].items() if (box[:2] < center).all() and (center < box[2:]).all()
            ]
            appearances[identity, start_frames[shot, identity]].append(covering_tracks)
            if len(covering_tracks) == 1:
                identities_by_track[covering_tracks[0]].add((shot, identity))
    is_fully_tracked = [
        max(
            (np.mean([track in members for members in frame_tracks]) for track in set().union(*frame_tracks)), default=0
        )
        >= 0.95
        for frame_tracks in appearances.values()
    ]
    print_metrics(
        "composed clip",
        {
            "frames": len(truth),
            "appearances": len(is_fully_tracked),
            "one track": np.mean(is_fully_tracked),
            "tracks": len(identities_by_track),
        }
        | {"with two people or shots": sum(len(members) > 1 for members in identities_by_track.values())},
    )


def run_blur_faces(*arguments):
    shutil.rmtree("hidden", ignore_errors=True)
    return run_facecli("blur-faces", *arguments, "-o", "hidden")


def write_sweep_clip(path, probes, sizes, frame_rate):
    """Write a clip in which each of `probes`, resized to its entry of `sizes`, is in one frame only.

    A probe is (identity, image, main face). Each has its own grid cell, so no mask covers another's face. Return each
    one's frame index, and its box and landmarks in the frame.
    """
    background = cv2.resize(cv2.resize(np.asarray(probes[0][1]), (4, 3)), SWEEP_FRAME_SIZE)
    overlays_by_frame = defaultdict(list)
    placements = []
    for index, ((_, image, face), size) in enumerate(zip(probes, sizes, strict=True)):
        row, column = divmod(index, SWEEP_COLUMNS)
        side = round(image.width * size / face.size[0])
        corner = np.array([column, row]) * CELL_SIZE + (CELL_SIZE - side) // 2
        frame_index = 1 + 2 * row
        overlays_by_frame[frame_index].append((image.resize((side, side)), corner + side / 2))
        keypoints = np.vstack([face.box.reshape(2, 2), face.points[0]])
        placements.append((frame_index, (keypoints + 0.5) * side / image.width - 0.5 + corner))
    frame_count = 2 + max(overlays_by_frame)
    frames = (compose_frame(background, *overlays_by_frame[index]) for index in range(frame_count))
    write_clip(path, frames, np.arange(frame_count) / frame_rate)
    return placements


def load_sweep_probes():
    """Embed a gallery of two LFW images per identity, and return (identity, image, main face) of a third."""
    paths_by_identity = (
        paths for directory in sorted((DATA / "lfw").iterdir()) if len(paths := list_images(directory)) >= 3
    )
    paths_by_identity = list(islice(paths_by_identity, SWEEP_COLUMNS * SWEEP_ROWS))
    write_csv(
        "known.csv", ["path", "label"], ([path, path.parent.name] for paths in paths_by_identity for path in paths[:2])
    )
    run_facecli("embed", "known.csv", "-o", "sweep-gallery.h5")
    return [(paths[2].parent.name, Image.open(paths[2]), facecli.detect(paths[2])[0]) for paths in paths_by_identity]


def benchmark_sweep():
    """Measure how often a face that is in one frame is identified in the copy, given its original box and landmarks."""
    probes = load_sweep_probes()
    header = ["path", "label", *BOX_COLUMNS, *get_landmark_columns(5)]
    is_identified = defaultdict(list)
    for rate_index, frame_rate in enumerate(SWEEP_FRAME_RATES):
        sizes = np.roll(np.resize(SWEEP_SIZES, len(probes)), rate_index)
        placements = write_sweep_clip("sweep.mp4", probes, sizes, frame_rate)
        run_blur_faces("sweep.mp4")
        for version, path in ("original", "sweep.mp4"), ("copy", "hidden/sweep.mp4"):
            frames = list(read_frames(path))
            rows = []
            for index, (frame_index, keypoints) in enumerate(placements):
                left, top = (keypoints[:2].mean(axis=0) - CELL_SIZE / 2).clip(0).astype(int)
                Image.fromarray(frames[frame_index][top : top + CELL_SIZE, left : left + CELL_SIZE]).save(
                    f"cell-{index}.png"
                )
                rows.append([f"cell-{index}.png", "", *(keypoints - (left, top)).ravel()])
            options = "--gallery", "sweep-gallery.h5", "--min-quality", 0
            run_facecli_uncached("classify-faces", write_csv("cells.csv", header, rows), *options, output="named.csv")
            results = csv.DictReader(Path("named.csv").read_text().splitlines())
            for (identity, *_), size, result in zip(probes, sizes, results, strict=True):
                for group in f"{size} px", f"{frame_rate} fps":
                    is_identified[version, group].append(result["label"] == identity)
    for group in [f"{size} px" for size in SWEEP_SIZES] + [f"{rate} fps" for rate in SWEEP_FRAME_RATES]:
        counts = {
            f"identified in the {version}": sum(is_identified[version, group]) for version in ("original", "copy")
        }
        print_metrics(group, {"faces": len(is_identified["copy", group])} | counts)


def generate_clips():
    """Yield 20-second clips of one speaker and of a crowd, looped forward and backward, at 720p and 1080p."""
    for title, name in ("speaker", "WolfgangLanger_Pexels.mp4"), ("crowd", "video.mp4"):
        for size in (1280, 720), (1920, 1080):
            if not (path := Path(f"{title}-{size[1]}p.mp4")).exists():
                frames = list(read_frames(VIDEO_DIRECTORY / name))
                write_clip(path, (cv2.resize(frame, size) for frame in islice(cycle(frames + frames[::-1]), 500)))
            yield path


def benchmark_embed():
    for clip in generate_clips():
        compare_speed(
            f"embed, {clip}, OpenCV's YuNet and SFace",
            lambda clip=clip: run_facecli_uncached("embed", clip, output="e.h5"),
            lambda clip=clip: run_peer("opencv_video", clip, *OPENCV_MODELS),
        )


def benchmark_track():
    print_metrics(
        "track-faces, crowd-720p.mp4",
        vars(run_facecli_uncached("track-faces", list(generate_clips())[2], output="tracks.csv")),
    )


def benchmark_blur():
    for clip in generate_clips():
        compare_speed(
            f"blur-faces, {clip}, deface",
            lambda clip=clip: run_blur_faces(clip),
            lambda clip=clip: measure_command(PEER_PYTHON.with_name("deface"), clip, "-o", "defaced.mp4"),
            1,
        )


def benchmark_memory():
    """Measure peak memory on long videos, made by remuxing a 3-second clip repeatedly."""
    short_clip = write_clip("short.mp4", read_frames(min((VIDEO_DIRECTORY / "grid").iterdir())))
    for minutes in 6, 60:
        with av.open("long.mp4", "w") as container:
            for repetition in range(20 * minutes):
                with av.open(short_clip) as source:
                    stream = (
                        container.streams.video[0]
                        if repetition
                        else container.add_stream_from_template(source.streams.video[0])
                    )
                    for packet in (packet for packet in source.demux(video=0) if packet.size):
                        offset = round(3 * repetition / packet.time_base)
                        packet.pts += offset
                        packet.dts += offset
                        packet.stream = stream
                        container.mux(packet)
        print_metrics(f"embed, {minutes} minutes", vars(run_facecli_uncached("embed", "long.mp4", output="e.h5")))


run_benchmarks(benchmark_tracks, benchmark_sweep, benchmark_embed, benchmark_track, benchmark_blur, benchmark_memory)
