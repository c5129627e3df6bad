"""End-to-end time of each command compared with its peer, as the median of alternating runs.

Each `benchmark_` function is one row. timing.py describes how to run single rows once, or on part of their input.
"""

import math
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from timeit import timeit

from harness import (
    COMMON_300W,
    DATA,
    MOBILEFACENET,
    OPENCV_MODELS,
    PEER_PYTHON,
    PEERS_SCRIPT,
    ROUND_COUNT,
    YUNET,
    compare_speed,
    list_fddb_images,
    list_images,
    measure_command,
    run_facecli,
    run_facecli_uncached,
    run_peer,
    write_path_list,
)
from iresnet import build_iresnet50
from keypoints_csv import write_keypoints_csv
from timing import run_rows, sample_inputs, scale_count

import facecli
from facecli.io.images import LazyImage

# Each peer's program in peers.py, and its model files.
EMBED_PEERS = {
    "OpenCV's YuNet and SFace": ["opencv_embed", *OPENCV_MODELS],
    "OpenCV's YuNet and a MobileFaceNet": ["opencv_embed", YUNET, MOBILEFACENET],
    "YuNet and a random IResNet-50": ["onnx_runtime_embed", OPENCV_MODELS[0], MOBILEFACENET, "iresnet50.onnx"],
    "face_recognition": ["face_recognition"],
}
DEFAULT_PEER = "OpenCV's YuNet and SFace"
SMALL_MODEL_OPTIONS = ["--embedder", "faceid-small"]
STARTUP_ROUND_COUNT = 2 * ROUND_COUNT + 3
LARGE_PHOTO_PIXEL_RANGE = range(10_000_000, 14_500_000)


def compare_embed_speed(title, paths, options=(), peer=DEFAULT_PEER, round_count=ROUND_COUNT):
    list_path = write_path_list("photos.txt", paths)
    program, *models = EMBED_PEERS[peer]
    compare_speed(
        f"{' '.join(['embed', *options])}, {len(paths):,} {title}, {peer}",
        lambda: run_facecli_uncached("embed", list_path, *options, output="e.h5"),
        lambda: run_peer(program, list_path, *models),
        round_count,
    )


def compare_on_lfw(options=(), peer=DEFAULT_PEER, photo_count=1500, round_count=ROUND_COUNT):
    compare_embed_speed("from LFW", list_images(DATA / "lfw")[: scale_count(photo_count)], options, peer, round_count)


def compare_on_large_photos(options=(), photo_count=200):
    """HELEN has few photos of about 12 MP, so they are copied until there are `photo_count` files."""
    sources = [
        path
        for path in list_images(DATA / "300w/helen")
        if math.prod(LazyImage.read(path).size) in LARGE_PHOTO_PIXEL_RANGE
    ]
    with tempfile.TemporaryDirectory(dir=".") as directory:
        paths = [
            shutil.copy(source, Path(directory, f"{index}.jpg"))
            for index, source in enumerate(islice(cycle(sources), scale_count(photo_count)))
        ]
        compare_embed_speed("of 12 MP", paths, options)


def benchmark_startup():
    print(f"embed --help: {median(run_facecli('embed', '--help').seconds for _ in range(9)):.3f} s")
    pair = list_images(DATA / "lfw/Aaron_Peirsol")[:2]
    compare_speed(
        f"verify-pairs, two photos, {DEFAULT_PEER}",
        lambda: run_facecli("verify-pairs", *pair),
        lambda: measure_command(sys.executable, PEERS_SCRIPT.with_name("peer_verify.py"), *OPENCV_MODELS, *pair),
        STARTUP_ROUND_COUNT,
    )
    compare_on_lfw(photo_count=1, round_count=STARTUP_ROUND_COUNT)


def benchmark_startup_against_face_recognition():
    compare_on_lfw(peer="face_recognition", photo_count=1, round_count=STARTUP_ROUND_COUNT)


def benchmark_embed_lfw():
    compare_on_lfw()


def benchmark_embed_12mp():
    compare_on_large_photos()


def benchmark_embed_small_model_lfw():
    compare_on_lfw(SMALL_MODEL_OPTIONS)


def benchmark_embed_small_model_12mp():
    compare_on_large_photos(SMALL_MODEL_OPTIONS)


def benchmark_embed_sface():
    yunet_path, sface_path = OPENCV_MODELS
    compare_on_lfw(["--embedder", str(sface_path), "--detector", str(yunet_path)])


def benchmark_embed_against_mobilefacenet():
    compare_on_lfw(SMALL_MODEL_OPTIONS, "OpenCV's YuNet and a MobileFaceNet")


def benchmark_embed_against_iresnet50():
    Path("iresnet50.onnx").write_bytes(build_iresnet50())
    compare_on_lfw(peer="YuNet and a random IResNet-50", photo_count=400, round_count=1)


def benchmark_embed_against_face_recognition():
    compare_on_lfw(peer="face_recognition", round_count=1)


def compare_warm_speed(peer_title, peer_python, peer_name, *models):
    """Compare the median time of `facecli.embed` on an array with that of the program `peer_name` in peers.py."""
    for title, paths in ("LFW", list_images(DATA / "lfw")[:200]), ("HELEN", list_images(COMMON_300W[1])[::20]):
        list_path = write_path_list("photos.txt", paths[: 1 + scale_count(len(paths))])
        facecli_seconds = float(subprocess.check_output([sys.executable, PEERS_SCRIPT, "facecli_warm", list_path]))
        peer_seconds = float(subprocess.check_output([peer_python, PEERS_SCRIPT, peer_name, list_path, *models]))
        timings = f"{1000 * facecli_seconds:.1f} ms against {1000 * peer_seconds:.1f} ms"
        print(f"facecli.embed, {title} arrays, {peer_title}: {timings}, {peer_seconds / facecli_seconds:.1f}x")


def benchmark_api():
    compare_warm_speed(DEFAULT_PEER, sys.executable, "opencv_warm", *OPENCV_MODELS)


def benchmark_api_against_face_recognition():
    compare_warm_speed("face_recognition", PEER_PYTHON, "face_recognition_warm")


def benchmark_api_functions():
    """Time each function of the API in this process, after a first call that loads its models."""
    images = [LazyImage.read(path).decode_at_scale()[0] for path in list_images(DATA / "lfw")[: scale_count(200)]]
    embedded = list(map(facecli.embed, images))
    gallery = facecli.Gallery()
    for name, function in {
        "detect": lambda index: facecli.detect(images[index]),
        "predict_landmarks": lambda index: facecli.predict_landmarks(images[index]),
        "embed": lambda index: facecli.embed(images[index]),
        "verify, embedded faces": lambda index: facecli.verify(embedded[0], embedded[index]),
        "Gallery.add_identity, embedded faces": lambda index: gallery.add_identity(f"{index}", embedded[index]),
        "Gallery.name, embedded faces": lambda index: gallery.name(embedded[index]),
    }.items():
        seconds = [timeit(partial(function, index), number=1) for index in range(len(images))]
        print(f"facecli.{name}: {1000 * median(seconds[1:]):.2f} ms")
    seconds = timeit(lambda: facecli.cluster_faces(embedded), number=1)
    print(f"facecli.cluster_faces, {len(images)} photos: {1000 * seconds:.0f} ms")


def compare_detection_speed(title, paths):
    paths = sample_inputs(paths)
    list_path = write_path_list("photos.txt", paths)
    compare_speed(
        f"window-detect, {len(paths):,} from {title}, OpenCV's YuNet",
        lambda: run_facecli_uncached("window-detect", list_path, output="f.csv"),
        lambda: run_peer("opencv_detect", list_path, YUNET, "peer.csv"),
    )


def benchmark_detect_fddb():
    compare_detection_speed("FDDB", list_fddb_images())


def benchmark_detect_wider():
    compare_detection_speed("WIDER validation", list_images(DATA / "wider/WIDER_val"))


def benchmark_landmarks():
    paths = sample_inputs(list_images(*COMMON_300W))
    list_path = write_path_list("photos.txt", paths)
    compare_speed(
        f"predict-landmarks, {len(paths)} from 300-W common, dlib",
        lambda: run_facecli_uncached("predict-landmarks", list_path, output="p.csv"),
        lambda: run_peer("dlib_landmarks", list_path),
    )


def benchmark_prepare_keypoints():
    header, *rows = Path(write_keypoints_csv("few.csv", COMMON_300W[:1], 0.7)).read_text().splitlines(keepends=True)
    Path("training.csv").write_text("".join([header, *islice(cycle(rows), 7049)]))
    compare_speed(
        "prepare-keypoints, 7,049 rows, pandas",
        lambda: run_facecli_uncached("prepare-keypoints", "training.csv", output="k.npz"),
        lambda: run_peer("pandas_keypoints", "training.csv"),
    )
    usage = run_facecli_uncached("prepare-keypoints", "training.csv", output="k.npz")
    print(f"prepare-keypoints peak: {usage.megabytes:.0f} MB")


def benchmark_build_lmdb():
    annotations = DATA / "lfwnet/trainImageList.txt"
    flags = ["--mirror", "--rotate", "--mirror-rotate"]
    compare_speed(
        f"build-lmdb, {6 * len(annotations.read_text().splitlines()):,} samples, an OpenCV loop",
        lambda: run_facecli_uncached("build-lmdb", annotations, "--size", 224, *flags, output="big.lmdb"),
        lambda: run_peer("opencv_lmdb", annotations, 224),
    )
    shutil.rmtree("big.lmdb")
    shutil.rmtree("peer.lmdb")


run_rows(globals())
