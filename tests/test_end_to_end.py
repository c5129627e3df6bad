"""The README's main job, through the installed executables. `make test-plain` runs it on an install without extras."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.helpers import list_images_by_identity, read_rows

EXECUTABLE_DIRECTORY = Path(os.environ.get("FACECLI_PLAIN_INSTALL", sys.prefix), "bin")


def run_executable(command, *arguments):
    """Run `command` with no model directory and an unreachable mirror, so that it cannot download. Return stderr."""
    environment = os.environ | {"FACECLI_MODELS": "no-models", "FACECLI_MIRROR": "file:///nowhere"}
    result = subprocess.run(
        [EXECUTABLE_DIRECTORY / command, *arguments], capture_output=True, text=True, env=environment
    )
    assert result.returncode == 0 and not Path("no-models").exists(), result.stderr
    return result.stderr


def test_executables_verify_cluster_and_identify(identity_directory):
    paths_by_identity = list(list_images_by_identity(identity_directory, 6).items())[:4]
    for identity, paths in paths_by_identity:
        Path("people", identity).mkdir(parents=True)
        for path in paths[:3]:
            shutil.copy(path, Path("people", identity))
    assert run_executable("verify-pairs", *paths_by_identity[0][1][:2]).startswith("same person")
    run_executable("embed", "people", "-o", "known.h5")
    assert "4 clusters, 0 unclustered" in run_executable("cluster-faces", "known.h5", "--folders", "groups")
    run_executable(
        "classify-faces", *(paths[3] for _, paths in paths_by_identity), "--gallery", "known.h5", "-o", "names.csv"
    )
    assert [row["label"] for row in read_rows("names.csv")] == [identity for identity, _ in paths_by_identity]
    assert "shows 4 faces" in run_executable("review-faces", "names.csv", "-o", "names.html")
    run_executable(
        "python",
        "-c",
        "import facecli; assert len(facecli.read('names.csv')) == len(facecli.Gallery.load('people').people)",
    )
