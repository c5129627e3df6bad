"""The conventions that all commands share, and the docs that describe them."""

import configparser
import os
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from facecli.cli import COMMANDS
from facecli.cli.base import format_message
from recipes.clips import write_clip
from recipes.command_reference import format_command_reference
from tests.helpers import (
    FIXTURES,
    ROOT,
    list_images_by_identity,
    run_command,
    run_expecting_error,
    save_image,
    write_rows,
)
from tests.programs import OPTIONAL_PROGRAMS

AUDIT_SCRIPT = """
import sys
def report_network_access(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto", "socket.gethostbyname"):
        print("NETWORK", event, arguments[1:])
sys.addaudithook(report_network_access)

from facecli.cli import main
for line in sys.argv[1:]:
    main(line.split(), standalone_mode=False)
print("LOADED", *sorted({name.split(".")[0] for name in sys.modules}))
"""


def run_audited_commands(*command_lines):
    """Run `command_lines` in a new interpreter, and assert that none uses the network.

    Return the names of the loaded packages, and the lines of standard error.
    """
    result = subprocess.run(
        [sys.executable, "-c", AUDIT_SCRIPT, *command_lines], capture_output=True, text=True, check=True
    )
    assert "NETWORK" not in result.stdout
    return set(result.stdout.rpartition("LOADED")[2].split()), result.stderr.splitlines()


def test_help_loads_no_heavy_library():
    modules, _ = run_audited_commands("--help", *(f"{name} --help" for name in COMMANDS))
    assert not {"numpy", "cv2", "onnxruntime", "PIL"} & modules


def test_inference_uses_neither_network_nor_tensorflow(identity_directory, embeddings_path):
    os.symlink(embeddings_path, "everybody.h5")
    os.symlink(identity_directory / "s2", "album")
    os.symlink(FIXTURES / "v1", "v1")
    first, second = sorted(Path("album").iterdir())[:2]
    modules, _ = run_audited_commands(
        "fetch-models dlib mtcnn",
        "window-detect album --detector mtcnn -o faces.csv",
        "eval-detector facebox --truth faces.csv",
        "prepare-windows faces.csv -o windows.npz",
        "embed album -o e.h5",
        f"verify-pairs {first} {second} --verifier v1/verifier.h5",
        "classify-faces album --classifier v1/classifier.h5 -o names.csv",
        "cluster-faces e.h5",
        "calibrate-embedder everybody.h5 -o calibrated.h5",
        "review-faces names.csv -o page.html",
        "predict-landmarks album -o points.csv",
        "build-lmdb points.csv -o a.lmdb",
        "eval-landmarks face68 --truth a.lmdb --plot errors.png",
        "inspect-data v1/classifier.h5",
    )
    assert "onnxruntime" in modules and not {"tensorflow", "keras", "mtcnn"} & modules


def test_training_does_not_use_the_network_and_suppresses_tensorflow_log_messages():
    import_module("matplotlib.font_manager")  # builds the font cache, which can print a message
    os.symlink(FIXTURES / "v1", "v1")
    modules, stderr_lines = run_audited_commands(
        "train-classifier v1/embeddings.h5 -o m.h5 --epochs 1", "plot-log m.final.log.csv -o loss.png"
    )
    assert "tensorflow" in modules
    assert stderr_lines[0].startswith("m.h5 knows 2 people") and stderr_lines[1:] == ["loss.png written"]


def test_telemetry_is_disabled_before_onnxruntime_loads():
    script = "import os, sys, facecli; print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "0"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "1 False\n"


def test_every_command_has_an_entry_point_and_a_launcher():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    entries = dict(re.findall(r"(\S+) = (\S+)", setup["options.entry_points"]["console_scripts"]))
    assert entries == {"facecli": "facecli.cli:main"} | {
        name: f"facecli.cli.{name.replace('-', '_')}:main" for name in COMMANDS
    }
    assert sorted(os.listdir(ROOT / "bin")) == sorted(entries)
    assert "Compute an embedding" in subprocess.check_output([ROOT / "bin/embed", "--help"], text=True)


@pytest.mark.parametrize("name", OPTIONAL_PROGRAMS)
def test_optional_program_cannot_be_called_by_name(name):
    assert subprocess.run([name, "-version"], capture_output=True).returncode == 127


def test_command_reference_matches_help():
    assert (ROOT / "docs/commands.md").read_text() == format_command_reference(), "run: make docs"


def test_relative_links_in_docs_resolve():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("models/*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links and not [(page.name, link) for page, link in links if not (page.parent / link).exists()]


def test_readme_commands_succeed(identity_directory):
    for name, paths in list(list_images_by_identity(identity_directory, 6).items())[:3]:
        for index, path in enumerate(paths[:6]):
            for directory in (f"people/{name}" if index < 4 else "new"), "album":
                Path(directory).mkdir(parents=True, exist_ok=True)
                os.symlink(path, f"{directory}/{name}-{path.name}")
    os.symlink(paths[0], "a.jpg")
    os.symlink(paths[1], "b.jpg")
    write_clip("clip.mp4", [np.asarray(Image.open(paths[5]).convert("RGB"))] * 5)
    script = re.search(r"## Use it\n.*?```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    subprocess.run(["bash", "-euc", script], check=True)
    assert Path("names.html").read_text().count("<img") == 6
    assert Path("names.csv").read_text().count(",unknown,") == 0


def test_outputs_and_options_are_validated_before_inputs_are_read():
    assert "there is no directory" in run_expecting_error("embed", "missing/", "-o", "nowhere/e.h5")
    assert "missing: No such file" in run_expecting_error("embed", "missing", "-o", "e.h5")
    run_command("embed", "missing", "-o", "e.txt", status=2)
    run_command("verify-pairs", "missing.csv", "--require", "acuracy>=0.9", status=2)
    run_command("verify-pairs", "missing.csv", "--threshold", "nan", status=2)
    run_command("verify-pairs", "missing.csv", "--far", "nan", status=2)


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("cluster-faces v1/embeddings.h5 --detector mtcnn", "--detector cannot apply to stored embeddings"),
        ("classify-faces v1/embeddings.h5 --gallery v1/embeddings.npz --flip", "--flip cannot apply"),
        ("verify-pairs a.jpg b.jpg --embeddings v1/embeddings.h5 --flip", "--flip cannot apply"),
        ("window-detect a.jpg --stride 4", "--stride cannot apply to the detector facebox"),
        ("window-detect a.jpg --embedder dlib", "--embedder cannot apply without --crops"),
        ("embed a.jpg --aligned --min-face 30", "--min-face cannot apply"),
        ("verify-pairs a.jpg v1", "use: find-faces v1 --like"),
    ],
)
def test_inapplicable_option_is_usage_error(command_line, message):
    os.symlink(FIXTURES / "v1", "v1")
    assert message in run_command(*command_line.split(), status=2).stderr


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("set `min_face=20` or `far=1e-3`", "set --min-face 20 or --far 1e-3"),
        ("pass `images=`", "pass --images"),
        ("pass `flip=True`", "pass --flip"),
        ("a=b.csv: no column `label`, x=1 or `same`", "a=b.csv: no column `label`, x=1 or `same`"),
    ],
)
def test_keyword_arguments_in_messages_are_formatted_as_options(message, expected):
    assert format_message(message) == expected


def test_output_cannot_overwrite_input(hopper_image):
    content = Path(write_rows("list.csv", ["path"], [[save_image(hopper_image, "a.jpg")]])).read_bytes()
    os.symlink("list.csv", "alias.csv")
    assert "would overwrite an input" in run_expecting_error("window-detect", "list.csv", "-o", "alias.csv")
    run_command("window-detect", "list.csv", "-o", "a.jpg", status=2)
    assert Path("list.csv").read_bytes() == content


def test_named_pipe_output_is_streamed(hopper_image):
    os.mkfifo("pipe")
    with subprocess.Popen(["cat", "pipe"], stdout=subprocess.PIPE, text=True) as reader:
        run_command("window-detect", save_image(hopper_image, "a.jpg"), "--count", "-o", "pipe")
        assert reader.communicate(timeout=10)[0] == "path,count,status\na.jpg,1,ok\n"


def test_output_cannot_overwrite_image_in_input_directory(hopper_image):
    content = Path(save_image(hopper_image, "album/a.tiff")).read_bytes()
    assert "would be overwritten" in run_expecting_error("window-detect", "album", "-o", "album/a.tiff")
    assert Path("album/a.tiff").read_bytes() == content


def test_non_utf8_file_name_round_trips_through_csv(hopper_image):
    save_image(hopper_image, os.fsdecode(b"album/caf\xe9.jpg"))
    run_command("window-detect", "album", "-o", "faces.csv")
    assert "1 faces, 0 had errors" in run_command("embed", "faces.csv", "-o", "e.h5").stderr
