"""Real faces and real weights for every test, from PyPI packages. More tests run where ../shared is present."""

import gc
import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings
from PIL import Image

from recipes import samples
from tests.helpers import list_images_by_identity, run_command, save_image
from tests.programs import require_program, shadow_optional_programs

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

THREAD_COUNT_VARIABLES = "OPENBLAS_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"


def pytest_configure(config):
    if config.getoption("numprocesses", None):  # each xdist worker has one core, and idle threads would spin
        for name in THREAD_COUNT_VARIABLES:
            os.environ.setdefault(name, "1")


def pytest_collection_finish():
    gc.freeze()  # each training runs a full garbage collection, which would traverse all of TensorFlow's modules


@pytest.fixture(scope="session", autouse=True)
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    samples.populate_model_directory(directory)
    os.environ["FACECLI_MODELS"] = str(directory)
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return directory


@pytest.fixture(scope="session", autouse=True)
def _shadow_optional_programs(tmp_path_factory):
    shadow_optional_programs(tmp_path_factory.mktemp("stubs"))


@pytest.fixture(scope="session", autouse=True)
def _default_to_one_worker_process():
    """Forking a process with TensorFlow loaded is slow. `--workers` and commands in subprocesses are not affected."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("facecli.runtime.batch_runner.count_usable_cpus", lambda: 1)
        yield


@pytest.fixture(scope="session")
def chromium():
    return require_program("chromium")


@pytest.fixture(scope="session")
def exiftool():
    return require_program("exiftool")


@pytest.fixture(scope="session")
def exiv2():
    return require_program("exiv2")


@pytest.fixture(autouse=True)
def _use_temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def identity_directory(tmp_path_factory):
    """248 ORL photos and two portraits, in one directory per identity."""
    directory = tmp_path_factory.mktemp("people")
    samples.copy_sample_identities(directory)
    return directory


@pytest.fixture(scope="session")
def embeddings_path(identity_directory, tmp_path_factory):
    """The embeddings of `identity_directory`. They come from two workers, and tests compare them with those of one."""
    path = tmp_path_factory.mktemp("embedded") / "people.h5"
    run_command("embed", identity_directory, "-o", path, "--workers", 2)
    return path


@pytest.fixture(scope="session")
def gallery_directory(identity_directory, tmp_path_factory):
    """A gallery directory with three images each of two of those identities, named Ann and Bob."""
    directory = tmp_path_factory.mktemp("known")
    for name, paths in zip(("Ann", "Bob"), list_images_by_identity(identity_directory, 4).values(), strict=False):
        for number, path in enumerate(paths[:4]):
            save_image(
                Image.open(path).convert("RGB"), directory / (f"{name}/{number}.jpg" if number else f".{name}.png")
            )
    return directory


@pytest.fixture
def probe_images(gallery_directory):
    """One probe image of each gallery identity, which is not in the gallery."""
    return {name: Image.open(gallery_directory / f".{name}.png") for name in ("Ann", "Bob")}


@pytest.fixture
def collins_image():
    return Image.open(samples.get_portrait_paths()["Eileen Collins"]).convert("RGB")


@pytest.fixture
def hopper_image():
    return Image.open(samples.get_portrait_paths()["Grace Hopper"]).convert("RGB")


@pytest.fixture
def faceless_image():
    return Image.open(samples.get_package_directory("skimage") / "data/coffee.png").convert("RGB")


@pytest.fixture(scope="session")
def shared_data_directory():
    directory = Path(__file__).resolve().parents[2] / "shared/data"
    if not directory.is_dir():
        pytest.skip("the benchmark samples are not beside this checkout")
    return directory
