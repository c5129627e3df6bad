"""Photo libraries: the speed of RAW files, and how often directory labels are kept or dropped correctly."""

import resource
import shutil
from pathlib import Path

import numpy as np
import rawpy
from harness import DATA, embed_and_load, run_benchmarks, run_facecli_uncached

from facecli.recognition.label_support import measure_label_support
from facecli.recognition.quality_threshold import passes_quality_threshold

COPY_COUNT = 30  # of each RAW file
TRIAL_COUNT = 500
DIRECTORY_COUNT = 8
PHOTOS_PER_DIRECTORY = 8
FAMILY_SHARES = (0.4, 0.3, 0.2, 0.1)  # of the main faces in an album


def measure_cpu_seconds(directory):
    start = resource.getrusage(resource.RUSAGE_CHILDREN)
    run_facecli_uncached("embed", directory, "-j", 1, output="formats.h5")
    end = resource.getrusage(resource.RUSAGE_CHILDREN)
    return end.ru_utime + end.ru_stime - start.ru_utime - start.ru_stime


def benchmark_raw():
    """Compare `embed` on copies of each RAW file and of its JPEG preview, in CPU time."""
    for path in sorted(path for path in (DATA / "formats/raw").rglob("*") if path.is_file()):
        with rawpy.imread(str(path)) as raw:
            preview = raw.extract_thumb().data
        seconds = {}
        for suffix, content in (path.suffix, path.read_bytes()), (".jpg", preview):
            directory = Path("format-copies")
            directory.mkdir(exist_ok=True)
            for index in range(COPY_COUNT):
                (directory / f"{index}{suffix}").write_bytes(content + bytes(index))  # distinct digests
            seconds[suffix] = measure_cpu_seconds(directory)
            shutil.rmtree(directory)
        raw_seconds, jpeg_seconds = seconds.values()
        print(f"{path.name}: RAW {raw_seconds:.2f} s, JPEG {jpeg_seconds:.2f} s, {jpeg_seconds / raw_seconds:.2f}x")


def measure_label_decisions(embeddings):
    """Return the fraction of the simulated directory trees of each kind whose names are taken as people."""
    embeddings = embeddings[(embeddings.faces.number == 0) & passes_quality_threshold(embeddings.faces)]
    _, identity_ids = np.unique([str(Path(path).parent) for path in embeddings.path], return_inverse=True)
    rng = np.random.default_rng(0)

    def is_accepted(identities):
        """`identities` has a row per directory, and a column per photo."""
        pools = {index: list(rng.permutation(np.flatnonzero(identity_ids == index))) for index in set(identities.flat)}
        photos = [(pools[index].pop(), row) for (row, _), index in np.ndenumerate(identities) if pools[index]]
        indices, group_ids = np.array(photos).T
        return measure_label_support(embeddings.spec, embeddings.faces.embedding[indices], group_ids).is_sufficient

    shape = DIRECTORY_COUNT, PHOTOS_PER_DIRECTORY
    decisions = []
    for _ in range(TRIAL_COUNT):
        first = rng.integers(identity_ids.max() + 2 - DIRECTORY_COUNT)  # consecutive identities of FIW are relatives
        people = np.broadcast_to(first + np.arange(DIRECTORY_COUNT)[:, None], shape)
        noisy = np.where(rng.random(shape) < 0.2, first + rng.integers(DIRECTORY_COUNT, size=shape), people)
        album = first + rng.choice(len(FAMILY_SHARES), (4, 4), p=FAMILY_SHARES)
        decisions.append(list(map(is_accepted, (people, noisy, album))))
    return dict(zip(("people", "20% wrong labels", "family album"), np.mean(decisions, axis=0).tolist(), strict=True))


def benchmark_directory_labels():
    for name in "orl", "rof/masked":
        print(name, measure_label_decisions(embed_and_load(f"{Path(name).name}.h5", DATA / name, "--people")))


if __name__ == "__main__":
    run_benchmarks(benchmark_raw, benchmark_directory_labels)
