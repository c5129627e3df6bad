"""No output replaces a file of another kind."""

import shutil
from pathlib import Path

import h5py
import lmdb
import numpy as np
import pytest
from PIL import Image

from facecli.core.file_kinds import FileKind
from facecli.io.kind_detection import detect_kind
from facecli.runtime.model_registry import BUNDLED_DIRECTORY
from tests.helpers import FIXTURES, run_command, run_expecting_error, write_rows

FILE_KINDS = {
    "embeddings.h5": FileKind.EMBEDDINGS,
    "embeddings.npz": FileKind.EMBEDDINGS,
    "embeddings.csv": FileKind.EMBEDDINGS,
    "classifier.h5": FileKind.CLASSIFIER,
    "verifier.h5": FileKind.VERIFIER,
    "landmarks.h5": FileKind.LANDMARK_MODEL,
    "facebox.h5": FileKind.DETECTOR,
    "faceid.h5": FileKind.EMBEDDER,
    "keypoints.npz": FileKind.KEYPOINTS,
    "windows.npz": FileKind.WINDOWS,
    "samples.lmdb": FileKind.SAMPLE_STORE,
    "labels.csv": FileKind.LABELS,
    "typed.csv": FileKind.LABELS,
    "names.csv": FileKind.TABLE,
    "model.log.csv": FileKind.TRAINING_LOG,
    "photo.png": FileKind.MEDIA,
    "photo.jpg": FileKind.MEDIA,
    **dict.fromkeys(["foreign.h5", "foreign.npz", "foreign.lmdb", "coco.json", "index.html"], FileKind.OTHER),
    **dict.fromkeys(["thesis.pdf", "photo.xmp", "weights.pt"], FileKind.OTHER),
}


@pytest.fixture
def existing_files():
    shutil.copytree(FIXTURES / "v1", ".", dirs_exist_ok=True)
    for name in "facebox.h5", "faceid.h5":
        shutil.copy(BUNDLED_DIRECTORY / name, name)
    write_rows("labels.csv", ["path", "label", "verdict", "note"], [["a.jpg", "Ann", "no", ""]])
    Path("typed.csv").write_text("Image;Name;Note\r\na.jpg;Ann;Lisbon\r\n", encoding="utf-8-sig")
    write_rows("names.csv", ["path", "face", "label", "score", "status"], [["a.jpg", 0, "Ann", 0.5, "ok"]])
    write_rows("model.log.csv", ["epoch", "loss"], [[1, 0.5]])
    for name in "photo.png", "photo.jpg":
        Image.new("RGB", (8, 8)).save(name)
    with h5py.File("foreign.h5", "w") as file:
        file["weights"] = [1.0]
    np.savez("foreign.npz", weights=[1.0])
    with lmdb.open("foreign.lmdb") as environment, environment.begin(write=True) as transaction:
        transaction.put(b"key", b"value")
    Path("coco.json").write_text('{"images": [], "annotations": []}')
    for name in "index.html", "thesis.pdf", "photo.xmp":
        Path(name).write_text("<p>text</p>")
    Path("weights.pt").write_bytes(b"\x80\x02\0")


def read_content(name):
    return Path(name, "data.mdb").read_bytes() if Path(name).is_dir() else Path(name).read_bytes()


def test_kind_is_detected_from_content(existing_files):
    assert {name: detect_kind(Path(name)) for name in FILE_KINDS} == FILE_KINDS


@pytest.mark.parametrize(
    ("command", "outputs"),
    [
        ("calibrate-embedder missing -o", "embeddings.h5 classifier.h5 foreign.h5"),
        ("train-embedder missing -o", "embeddings.h5 facebox.h5"),
        ("train-classifier missing -o", "embeddings.h5 verifier.h5"),
        ("train-verifier missing -o", "embeddings.h5 classifier.h5"),
        ("train-detector missing -o", "embeddings.h5 landmarks.h5"),
        ("train-landmarks missing -o", "embeddings.h5 faceid.h5"),
        ("embed missing -o", "faceid.h5 classifier.h5 windows.npz foreign.npz labels.csv names.csv"),
        ("classify-faces missing --pseudo-labels", "classifier.h5"),
        ("classify-faces missing -o", "labels.csv typed.csv embeddings.csv photo.xmp weights.pt"),
        ("window-detect missing -o", "labels.csv model.log.csv samples.lmdb/data.mdb"),
        ("window-detect missing --draw", "samples.lmdb"),
        ("import-labels missing --labels", "embeddings.csv"),
        ("prepare-windows missing -o", "embeddings.npz keypoints.npz"),
        ("prepare-keypoints missing -o", "windows.npz"),
        ("build-lmdb missing -o", "foreign.lmdb"),
        ("plot-log missing -o", "photo.png thesis.pdf"),
        ("eval-landmarks missing --truth missing --worst", "photo.jpg"),
        ("review-faces missing -o", "index.html"),
        ("verify-pairs missing --metrics", "coco.json"),
    ],
)
def test_other_kind_is_rejected_before_inputs_are_read(existing_files, command, outputs):
    for output in outputs.split():
        content = read_content(output)
        assert f"{output}: is {detect_kind(Path(output)).value}, and would be" in run_expecting_error(
            *command.split(), output
        )
        assert read_content(output) == content


def test_default_plot_path_does_not_replace_a_photo(existing_files):
    content = read_content("photo.png")
    assert "photo.png: is a photo" in run_expecting_error("plot-log", shutil.copy("model.log.csv", "photo.csv"))
    assert read_content("photo.png") == content


def test_training_log_does_not_replace_a_labels_file(existing_files):
    content = read_content(shutil.copy("labels.csv", "m.final.log.csv"))
    error = run_expecting_error("train-classifier", "embeddings.h5", "--epochs", 1, "-o", "m.h5")
    assert "m.final.log.csv: is a labels file" in error
    assert read_content("m.final.log.csv") == content


@pytest.mark.parametrize(
    "command",
    [
        "embed -o faces.h5",
        "import-labels --labels labels.csv",
        "forget-person Ann faces.h5 --yes --labels",
        "blur-faces photo.jpg -o",
        "window-detect photo.jpg --draw",
        "cluster-faces photo.jpg --folders",
    ],
)
def test_empty_path_is_not_the_working_directory(command):
    assert "the path is empty" in run_command(*command.split(), "", status=2).stderr
    assert not any(Path().iterdir())


def test_corrupt_file_is_kept_and_empty_file_is_replaced(hopper_image):
    hopper_image.save("photo.jpg")
    Path("damaged.h5").write_bytes((FIXTURES / "v1/classifier.h5").read_bytes()[:1000])
    assert "delete it" in run_expecting_error("embed", "photo.jpg", "-o", "damaged.h5")
    Path("empty.h5").touch()
    run_command("embed", "photo.jpg", "-o", "empty.h5")
    assert detect_kind(Path("empty.h5")) is FileKind.EMBEDDINGS


@pytest.mark.parametrize(
    "command",
    [
        *(f"plot-log log.csv -o plot{suffix}" for suffix in (".png", ".svg", ".pdf")),
        "review-faces names.csv -o page.html",
        *(
            f"eval-landmarks landmarks.h5 --truth samples.lmdb --metrics metrics.json --worst sheet{suffix}"
            for suffix in (".png", ".jpg")
        ),
    ],
)
def test_a_report_replaces_its_previous_version(hopper_image, command):
    shutil.copytree(FIXTURES / "v1", ".", dirs_exist_ok=True)
    hopper_image.save("photo.jpg")
    write_rows("log.csv", ["epoch", "loss"], [[1, 0.5], [2, 0.4]])
    header = ["path", "face", "label", "score", "top5", "status", "min_x", "min_y", "max_x", "max_y"]
    write_rows("names.csv", header, [["photo.jpg", 0, "Ann", 0.5, "Ann", "ok", 100, 100, 300, 300]])
    output = Path(command.split()[-1])
    run_command(*command.split())
    first_inode = output.stat().st_ino
    run_command(*command.split())
    assert output.stat().st_ino != first_inode


def test_submission_is_not_detected_as_labels_file(gallery_directory):
    for _ in range(2):
        run_command(
            "classify-faces",
            gallery_directory / "Ann/1.jpg",
            "--gallery",
            gallery_directory,
            "--submission",
            "submission.csv",
        )
    assert detect_kind(Path("submission.csv")) is FileKind.TABLE
