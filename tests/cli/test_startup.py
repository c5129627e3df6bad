"""The start-up of commands on one or two photos, which is mostly imports and model loading."""

import json
import subprocess
import sys
import threading
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from facecli.core.errors import FacecliError
from facecli.embedding.lookup import find_embedder
from facecli.embedding.weights import StoredWeights
from facecli.io.model_file import ModelFile

REPORT_SCRIPT = """
import json, sys, threading
preloaded = set(sys.modules)
from facecli.cli import main
from facecli.runtime.onnx_session import OnnxSession

load_session = OnnxSession.__init__
background_loads = []
def record_load(self, graph, device, name):
    if threading.current_thread() is not threading.main_thread():
        background_loads.append(name)
    load_session(self, graph, device, name)
OnnxSession.__init__ = record_load

main(sys.argv[1:], standalone_mode=False)
modules = [name for name, module in sys.modules.items() if name not in preloaded and getattr(module, "__file__", None)]
print(json.dumps({"modules": modules, "background_loads": background_loads}))
"""
REQUIRED_LIBRARIES = {"facecli", "click", "numpy", "cv2", "PIL", "simplejpeg", "h5py", "onnxruntime"}
SLOW_STANDARD_MODULES = {"asyncio", "email", "http", "multiprocessing", "ssl", "unittest", "xml"}
UNRELATED_PACKAGES = {"anonymization", "api", "labeling", "server", "training"}


@pytest.fixture(scope="module")
def pair_report(identity_directory, tmp_path_factory):
    """What a new interpreter imports and loads for `verify-pairs a.jpg b.jpg`."""
    paths = [tmp_path_factory.mktemp("pair") / name for name in ("a.jpg", "b.jpg")]
    for source, path in zip(sorted((identity_directory / "s2").iterdir()), paths, strict=False):
        Image.open(source).save(path)
    output = subprocess.check_output([sys.executable, "-c", REPORT_SCRIPT, "verify-pairs", *paths], text=True)
    return json.loads(output.splitlines()[-1])


def test_one_pair_imports_only_the_required_libraries(pair_report):
    """If this fails, move the new import into the function that uses it."""
    packages = {name.partition(".")[0] for name in pair_report["modules"]}
    libraries = {name for name in packages - sys.stdlib_module_names if not name.startswith("_sysconfigdata")}
    assert libraries == REQUIRED_LIBRARIES
    assert not packages & SLOW_STANDARD_MODULES
    assert not {f"facecli.{name}" for name in UNRELATED_PACKAGES} & set(pair_report["modules"])


def test_one_pair_loads_the_embedder_on_a_second_thread(pair_report):
    assert pair_report["background_loads"] == ["embedder faceid-large"]


def test_first_use_joins_the_loading_thread_so_that_workers_can_fork():
    embedder = replace(find_embedder("faceid-small"))  # a copy has no session
    threads = set(threading.enumerate())
    embedder.start_loading()
    dimension_count = embedder.get_dimension_count()
    assert set(threading.enumerate()) <= threads
    assert embedder.embed(np.zeros((1, 112, 112, 3), np.uint8)).shape == (1, dimension_count)


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_loading_error_is_raised_at_first_use():
    weights = StoredWeights(ModelFile("embedder", {}, {"embed": b"not a graph"}))
    embedder = replace(find_embedder("faceid-small"), weights=weights)
    embedder.start_loading()
    with pytest.raises(FacecliError, match="cannot be loaded as an ONNX model"):
        embedder.get_dimension_count()
