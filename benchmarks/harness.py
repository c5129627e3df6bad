"""Shared benchmark utilities. `make bench` runs the benchmarks; data/README.md lists the data sets in DATA."""

import csv
import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from facecli.io.datasets.box_annotations import read_boxes
from facecli.io.embeddings import write_embeddings
from facecli.pipeline.embedding_loader import load_embeddings

DATA = Path(os.environ.get("DATA", "data")).resolve()
WORK = Path(os.environ.get("WORK", "out/bench")).resolve()
PEER_PYTHON = Path(os.environ.get("PEER", "out/peer")).resolve() / "bin/python"
PEERS_SCRIPT = Path(__file__).with_name("peers.py").resolve()
YUNET = DATA / "models/yunet_n_dynamic.onnx"
MOBILEFACENET = DATA / "models/mobilefacenet.onnx"
OPENCV_MODELS = [DATA / "models/face_detection_yunet_2023mar.onnx", DATA / "models/face_recognition_sface_2021dec.onnx"]
ROUND_COUNT = int(os.environ.get("ROUNDS", "3"))  # of each timed comparison
COMMON_300W = [DATA / "300w/lfpw/testset", DATA / "300w/helen/testset"]
TRAINING_300W = [DATA / "300w/lfpw/trainset", DATA / "300w/helen/trainset", DATA / "300w/afw"]
NEGATIVE_SYNSET_RANGES = ("n01440764", "n02655020"), ("n07579787", "n07932039"), ("n11879895", "n13133613")
# Model-labelled: the classes whose image has a detection of a real person.
CLASSES_WITH_PEOPLE = re.compile(
    "hammerhead|grey_whale|toy_terrier|bloodhound|Kerry_blue_terrier|Scotch_terrier|West_Highland_white_terrier|Lhasa|"
    "English_springer|Old_English_sheepdog|Appenzeller|bull_mastiff|Leonberg|Great_Pyrenees|miniature_poodle|"
    "hippopotamus|Arabian_camel|barracouta|coho|sturgeon|gar|head_cabbage|dough"
)

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # for the peers too
WORK.mkdir(parents=True, exist_ok=True)
os.chdir(WORK)


@dataclass
class ResourceUsage:
    seconds: float
    megabytes: float  # peak resident memory of the largest process


# A child's peak memory starts from its parent's, so a minimal intermediate process starts each command.
MEASUREMENT_SCRIPT = """
import os, subprocess, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
print(time.perf_counter() - start, usage.ru_maxrss / 1024)
sys.exit(bool(status))
"""


def measure_command(*command):
    """Run `command` and return its `ResourceUsage`. Exit if it fails."""
    process = subprocess.run(
        [sys.executable, "-c", MEASUREMENT_SCRIPT, *map(str, command)], capture_output=True, text=True, check=False
    )
    if process.returncode:
        sys.exit(f"{command[:3]} failed: {process.stderr}")
    return ResourceUsage(*map(float, process.stdout.split()))


def run_facecli(name, *arguments):
    """Run the facecli command `name` and return its `ResourceUsage`."""
    return measure_command(Path(sys.executable).with_name(name), *arguments)


def run_facecli_uncached(name, *arguments, output):
    """Delete `output`, so that no result is reused, then run the command `name` and return its `ResourceUsage`."""
    if Path(output).is_file():
        Path(output).unlink()
    return run_facecli(name, *arguments, "-o", output)


def run_peer(name, *arguments):
    """Run the program `name` of peers.py and return its `ResourceUsage`."""
    python = PEER_PYTHON if name.startswith(("dlib", "face_recognition")) else sys.executable
    return measure_command(python, PEERS_SCRIPT, name, *arguments)


def compare_speed(title, run_facecli_command, run_peer_command, round_count=ROUND_COUNT):
    """Run the two callables alternately, `round_count` times each, and print their median times and the speedup."""
    timings = [(run_facecli_command().seconds, run_peer_command().seconds) for _ in range(round_count)]
    facecli_seconds, peer_seconds = map(median, zip(*timings, strict=True))
    speedup = peer_seconds / facecli_seconds
    print(f"{title}: {facecli_seconds:.2f} s against {peer_seconds:.2f} s, {speedup:.2f}x", flush=True)


def run_and_load_metrics(name, *arguments):
    """Run the command `name` and return its metrics."""
    run_facecli(name, *arguments, "--metrics", "metrics.json")
    return json.loads(Path("metrics.json").read_text())


def print_metrics(title, values, *names):
    """Print the entries `names` of the dict `values`, or all of them, on one line."""
    selected = {name: values.get(name) for name in names or values}
    print(
        f"{title}:",
        ", ".join(
            f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}" for name, value in selected.items()
        ),
        flush=True,
    )


def run_benchmarks(*functions):
    """Run the `functions` named on the command line (without the prefix `benchmark_`), or all if none is named."""
    for function in functions:
        if function.__name__.removeprefix("benchmark_") in sys.argv[1:] or len(sys.argv) == 1:
            function()


def write_path_list(name, paths):
    """Write `paths` to the file `name`, one per line, and return `name`."""
    Path(name).write_text("".join(f"{path}\n" for path in paths))
    return name


def write_csv(name, header, rows):
    """Write the CSV file `name` and return `name`."""
    with open(name, "w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return name


def list_images(*directories):
    return sorted(
        path for directory in directories for path in directory.rglob("*") if path.suffix in (".jpg", ".png", ".pgm")
    )


def list_images_without_people():
    return [
        path
        for path in sorted((DATA / "imagenet").glob("*.JPEG"))
        if any(first <= path.name[:9] <= last for first, last in NEGATIVE_SYNSET_RANGES)
        and not CLASSES_WITH_PEOPLE.fullmatch(path.stem[10:])
    ]


def list_fddb_images(folds="FDDB-folds"):
    return [os.path.abspath(annotation.path) for annotation in read_boxes(DATA / "fddb" / folds, DATA / "fddb")]


def embed_and_load(name, *arguments):
    """Run `embed` into the file `name` and load it. The file is a cache: `embed` recomputes only stale rows."""
    run_facecli("embed", *arguments, "-o", name)
    return load_embeddings([Path(name)])


def write_embedding_subset(name, embeddings, indices):
    """Write `embeddings[indices]` to the file `name` and return `name`."""
    write_embeddings(
        Path(name), embeddings.spec, embeddings.faces.embedding.shape[1], embeddings[indices].iterate_media_items()
    )
    return name


def prepare_mobilefacenet():
    """Link the MobileFaceNet ONNX file here, write its TOML description, and return its path for `--embedder`."""
    if not Path("mobilefacenet.onnx").exists():
        Path("mobilefacenet.onnx").symlink_to(MOBILEFACENET)
    Path("mobilefacenet.toml").write_text(
        'size = 112\nmean = 127.5\nscale = 127.5\ntemplate = "arcface"\nmetric = "cosine"\nthreshold = 0.35\n'
    )
    return "mobilefacenet.onnx"
