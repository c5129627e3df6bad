"""The constraints of other platforms, simulated with mocks."""

import errno
import fcntl
import os
import resource
import shlex
import sqlite3
import sys
from pathlib import Path

import cv2
import h5py
import onnxruntime
import pytest

from facecli.core.extras import format_install_command
from facecli.runtime import executor, onnx_session
from facecli.visualization import result_images
from tests.helpers import FIXTURES, read_rows, run_command, run_expecting_error, save_image, start_command
from tests.tiny_embedder import write_embedder

TRAIN_ARGUMENTS = "train-classifier", FIXTURES / "v1/embeddings.h5", "--epochs", 1, "-o", "m.h5"


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS])
def test_commands_work_on_file_system_without_locks(hopper_image, monkeypatch, code):
    def raise_os_error(*_):
        raise OSError(code, os.strerror(code))

    def connect(database, connect=sqlite3.connect, **options):
        return connect(database, **options) if "nolock=1" in str(database) else raise_os_error()

    def open_h5(self, name, *arguments, init=h5py.File.__init__, **options):
        if isinstance(name, str | Path) and options.get("locking") is not False:
            raise_os_error()
        init(self, name, *arguments, **options)

    monkeypatch.setattr(fcntl, "lockf", raise_os_error)
    monkeypatch.setattr(sqlite3, "connect", connect)
    monkeypatch.setattr(h5py.File, "__init__", open_h5)
    run_command("embed", save_image(hopper_image, "a.jpg"), "-o", "e.h5")
    assert "1 reused" in run_command("embed", "a.jpg", "-o", "e.h5").stderr
    run_command(*TRAIN_ARGUMENTS)
    run_command(*TRAIN_ARGUMENTS[:-1], "again.h5", "--init", "m.h5")


def test_full_disk_during_model_save_prints_one_error_line():
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))

    process = start_command(*TRAIN_ARGUMENTS, preexec_fn=limit_file_size)
    _, stderr = process.communicate(timeout=120)
    assert (process.returncode, len(stderr.splitlines()), Path("m.h5").exists()) == (1, 1, False), stderr


@pytest.mark.skipif(sys.platform != "linux", reason="lists the open files")
def test_no_open_file_is_deleted_or_replaced(hopper_image, monkeypatch):
    def wrap_with_open_file_check(operation):
        def call_checked(*paths, **options):
            open_paths = {os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()}
            # A lock file is unlinked while open on purpose. Windows refuses that, and there filelock deletes it.
            assert open_paths.isdisjoint(os.path.realpath(path) for path in paths if Path(path).suffix != ".lock")
            return operation(*paths, **options)

        return call_checked

    for name in "unlink", "replace":
        monkeypatch.setattr(os, name, wrap_with_open_file_check(getattr(os, name)))
    for output in ["e.h5", "e.npz", "e.csv"] * 2:
        run_command("embed", save_image(hopper_image, "a.jpg"), "-o", output)
    assert sorted(os.listdir()) == [".e.csv.digest", "a.jpg", "e.csv", "e.h5", "e.npz"]


def test_inputs_and_outputs_may_be_on_different_drives(hopper_image, monkeypatch):
    def require_same_drive(*paths):
        if len({"D" in Path(os.path.abspath(path)).parts for path in paths}) > 1:
            raise ValueError("path is on mount 'D:', start on mount 'C:'")

    relpath = os.path.relpath
    commonpath = os.path.commonpath
    monkeypatch.setattr(
        os.path, "relpath", lambda path, start=".": require_same_drive(path, start) or relpath(path, start)
    )
    monkeypatch.setattr(os.path, "commonpath", lambda paths: require_same_drive(*paths) or commonpath(paths))
    run_command(
        "window-detect",
        save_image(hopper_image, "a.jpg"),
        save_image(hopper_image, "D/a.jpg"),
        "-o",
        "D/faces.csv",
        "--draw",
        "drawn",
    )
    assert [row["path"] for row in read_rows("D/faces.csv")] == [os.path.abspath("a.jpg"), "a.jpg"]
    assert len(list(Path("drawn").rglob("a.jpg"))) == 2 and "2 faces" in run_command("embed", "D/faces.csv").stderr


def test_files_are_copied_without_symlink_permission(hopper_image, collins_image, monkeypatch):
    def raise_os_error(*_, **__):
        raise PermissionError("A required privilege is not held by the client")

    monkeypatch.setattr(os, "symlink", raise_os_error)
    save_image(hopper_image, "people/Grace/a.jpg")
    save_image(hopper_image, "new/b.jpg")
    run_command("classify-faces", "new", "--gallery", "people", "--folders", "sorted")
    assert Path("sorted/Grace/b.jpg").read_bytes() == Path("new/b.jpg").read_bytes()
    save_image(collins_image, "new/b.jpg")
    run_command("classify-faces", "new", "--gallery", "people", "--folders", "sorted")
    assert not Path("sorted/Grace").exists()


def test_worker_count_is_capped_at_61_on_windows(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert executor.WorkerPool(128).count == 61


def test_onnx_runtime_telemetry_events_are_disabled(monkeypatch):
    calls = []
    monkeypatch.setattr(onnxruntime, "disable_telemetry_events", lambda: calls.append("off"))
    exec(Path(onnx_session.__file__).read_text(), {})
    assert calls == ["off"]


def test_cuda_runs_only_float_graphs_with_heuristic_search(hopper_image, monkeypatch):
    requested_providers = []
    session_class = onnxruntime.InferenceSession

    def create_fake_session(graph, options, providers, **_):
        requested_providers.extend(providers)
        session = session_class(graph, options, ["CPUExecutionProvider"])
        session.get_providers = lambda: [providers[0][0]]
        return session

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: list(onnx_session.PROVIDERS.values()))
    monkeypatch.setattr(onnxruntime, "InferenceSession", create_fake_session)
    run_command(
        "embed", save_image(hopper_image, "a.jpg"), "--device", "cuda", "--embedder", write_embedder("tiny.onnx")
    )
    on_cpu = ("CPUExecutionProvider", {})
    on_cuda = ("CUDAExecutionProvider", {"cudnn_conv_algo_search": "HEURISTIC"})
    assert requested_providers == [on_cuda, on_cpu, on_cpu]


@pytest.mark.parametrize("error", [MemoryError(), cv2.error()])
def test_out_of_memory_while_drawing_is_reported_and_counted(hopper_image, monkeypatch, error):
    def raise_out_of_memory(*_):
        error.code = cv2.Error.StsNoMem
        raise error

    monkeypatch.setattr(result_images, "draw_faces", raise_out_of_memory)
    stderr = run_command(
        "window-detect", save_image(hopper_image, "a.jpg"), "--draw", "drawn", "-o", "faces.csv"
    ).stderr
    assert (
        "a.jpg: not enough memory" in stderr and "1 could not be drawn" in stderr and len(read_rows("faces.csv")) == 1
    )


def test_install_command_names_extra_packages_and_current_interpreter(identity_directory, monkeypatch):
    command = shlex.split(format_install_command("train"))
    assert command[:4] == [sys.executable, "-m", "pip", "install"] and "numpy<2.6" in command
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert "pip install 'distributed>=" in run_expecting_error(
        "embed", identity_directory, "--scheduler", "127.0.0.1:1"
    )
