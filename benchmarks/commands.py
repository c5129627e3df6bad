"""Timings of the commands that speed.py omits, with the default models, compared with a peer where one exists.

Other scripts time the rest: track-faces in video.py, serve-faces in service.py, label-faces in scale.py, and the
train commands in training_rate.py. timing.py describes the selection of rows. The rows on stored embeddings read the
labeled file EMBEDDINGS. Without it, they embed all of LFW first.
"""

import os
import shutil
from functools import cache
from pathlib import Path

from harness import (
    DATA,
    PEER_PYTHON,
    WORK,
    compare_speed,
    embed_and_load,
    list_images,
    measure_command,
    print_metrics,
    run_facecli,
    run_facecli_uncached,
    run_peer,
    write_csv,
    write_embedding_subset,
    write_path_list,
)
from timing import run_rows, sample_inputs, scale_count

from facecli.pipeline.embedding_loader import load_embeddings

LFW = DATA / "lfw"
WIDER = DATA / "wider/wider_face_split/wider_face_val.mat"


def copy_files(directory, paths):
    """Recreate `directory` with copies of `paths`, and return the paths of the copies."""
    shutil.rmtree(directory, ignore_errors=True)
    Path(directory).mkdir()
    return [shutil.copy(path, directory) for path in paths]


def time_command(name, *arguments, subject=""):
    """Run the command `name` once, and print its time and peak memory. `subject` describes its input."""
    print_metrics(f"{name}, {subject}" if subject else name, vars(run_facecli(name, *arguments)))


@cache
def prepare_embeddings():
    """Write the stored embeddings to a new directory, and return that file, its embeddings and their description."""
    source = os.environ.get("EMBEDDINGS")
    embeddings = load_embeddings([Path(source)]) if source else embed_and_load("lfw.h5", LFW)
    selected_paths = set(sorted(set(embeddings.path))[: scale_count(len(set(embeddings.path)))])
    indices = [index for index, path in enumerate(embeddings.path) if path in selected_paths]
    shutil.rmtree(WORK / "stored", ignore_errors=True)
    (WORK / "stored").mkdir()
    file = write_embedding_subset("stored/faces.h5", embeddings, indices)
    return file, embeddings[indices], f"{len(indices):,} stored faces"


def time_on_embeddings(name, *arguments):
    file, _, subject = prepare_embeddings()
    time_command(name, file, *arguments, subject=subject)


def benchmark_classify_photos():
    """Enroll 100 identities with one image each, as face_recognition's command requires."""
    eligible = [paths for directory in sorted(LFW.iterdir()) if len(paths := list_images(directory)) >= 4]
    paths_by_identity = eligible[: scale_count(100)]
    gallery_paths = copy_files("known", (paths[0] for paths in paths_by_identity))
    probe_paths = copy_files("new", (path for paths in paths_by_identity for path in paths[1:4]))
    gallery = write_csv("gallery.csv", ["path", "label"], ([path, Path(path).stem] for path in gallery_paths))
    compare_speed(
        f"classify-faces, {len(probe_paths)} photos among {len(gallery_paths)} people, face_recognition",
        lambda: run_facecli("classify-faces", "new", "--gallery", gallery),
        lambda: measure_command(PEER_PYTHON.with_name("face_recognition"), "--cpus", 2, "known", "new"),
        1,
    )
    compare_speed(
        "verify-pairs, two photos, face_recognition",
        lambda: run_facecli("verify-pairs", *paths_by_identity[0][:2]),
        lambda: run_peer("face_recognition", write_path_list("photos.txt", paths_by_identity[0][:2])),
    )


def benchmark_cluster():
    file, _, subject = prepare_embeddings()
    compare_speed(
        f"cluster-faces, {subject}, SciPy's average linkage",
        lambda: run_facecli_uncached("cluster-faces", file, output="stored/clusters.csv"),
        lambda: run_peer("scipy_cluster", file),
        1,
    )


def benchmark_review():
    file, _, subject = prepare_embeddings()
    run_facecli("cluster-faces", file, "-o", "stored/clusters.csv")
    time_command("review-faces", "stored/clusters.csv", "-o", "stored/clusters.html", subject=subject)


def benchmark_search():
    file, embeddings, _ = prepare_embeddings()
    time_on_embeddings("find-faces", "--like", embeddings.path[0])
    time_on_embeddings("classify-faces", "--gallery", file, "-o", "stored/names.csv")
    time_on_embeddings("inspect-data")


def benchmark_pairs():
    file, _, subject = prepare_embeddings()
    time_on_embeddings("make-pairs", "-o", "stored/pairs.csv")
    time_command("verify-pairs", "stored/pairs.csv", "--embeddings", file, "-o", "stored/scores.csv", subject=subject)
    pair_count = len(Path("stored/scores.csv").read_text().splitlines()) - 1
    time_command("eval-scores", "stored/scores.csv", "--plot", "stored/det.png", subject=f"{pair_count:,} pairs")


def benchmark_audit():
    time_on_embeddings("audit-faces", "-o", "stored/findings.csv")


def benchmark_rank():
    time_on_embeddings("rank-faces", "-o", "stored/ranked.csv")


def benchmark_calibrate():
    time_on_embeddings("calibrate-embedder", "-o", "stored/calibrated.h5")


def benchmark_forget():
    file, embeddings, subject = prepare_embeddings()
    name = next(filter(None, embeddings.faces.label))
    time_command("forget-person", name, *copy_files("erased", [file]), "--yes", subject=subject)


def benchmark_sidecars():
    paths = copy_files("tagged", list_images(LFW)[: scale_count(1000)])
    rows = ([path, 70, 60, 180, 190, Path(path).stem] for path in paths)
    labels = write_csv("tags.csv", ["path", "min_x", "min_y", "max_x", "max_y", "label"], rows)
    time_command("export-labels", labels, subject=f"{len(paths):,} photos")

    def run_import():
        Path("imported.csv").unlink(missing_ok=True)
        return run_facecli("import-labels", "tagged", "--labels", "imported.csv")

    def run_exiftool():
        return measure_command("exiftool", "-json", "-struct", "-RegionInfo", "-Orientation", "tagged")

    compare_speed(f"import-labels, {len(paths):,} sidecars, ExifTool", run_import, run_exiftool)


def benchmark_anonymization():
    paths = copy_files("crowds", sample_inputs(list_images(DATA / "wider/WIDER_val")[::8]))
    shutil.rmtree("anonymized", ignore_errors=True)
    compare_speed(
        f"blur-faces, {len(paths)} WIDER photos, deface",
        lambda: run_facecli("blur-faces", *paths, "-o", "anonymized"),
        lambda: measure_command(PEER_PYTHON.with_name("deface"), *paths),
        1,
    )


def benchmark_detector_utilities():
    images_option = ["--images", DATA / "wider/WIDER_val/images"]
    run_facecli("window-detect", images_option[1], "-o", "wider.csv")
    time_command("eval-detector", "wider.csv", "--truth", WIDER, *images_option)
    time_command("prepare-windows", WIDER, *images_option, "-o", "windows.npz")


def benchmark_utilities():
    write_csv("synthetic.log.csv", ["epoch", "loss"], ([epoch, 1 / epoch] for epoch in range(1, 401)))
    time_command("eval-landmarks", "face5", "--truth", DATA / "lfwnet/testImageList.txt")
    time_command("plot-log", "synthetic.log.csv", "-o", "loss.png")
    time_command("fetch-models", "--list")


run_rows(globals())
