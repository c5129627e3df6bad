"""Long runs: resuming, updating, crashes, shards and clusters."""

import json
import multiprocessing
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from distributed import Client

from facecli.io.media_lists import collect_media
from facecli.runtime.batch_runner import BatchRunner
from facecli.runtime.executor import count_usable_cpus
from facecli.runtime.result_cache import open_resume_cache
from tests.helpers import (
    load_stored_embeddings,
    run_command,
    run_expecting_error,
    save_image,
    start_command,
    wait_for_commit,
    write_rows,
)

# Forked workers inherit the delay, so a run lasts long enough to be interrupted, and uses little CPU time.
DELAYED_COMMAND_SCRIPT = """
import time
from facecli.cli import main
from facecli.runtime import worker_tasks

read_image_bytes = worker_tasks.read_image_bytes
worker_tasks.read_image_bytes = lambda path: time.sleep(0.3) or read_image_bytes(path)
main()
"""


@pytest.fixture
def input_directory(identity_directory):
    """A directory of about 35 images, which a delayed command takes 10 s to read."""
    for name in "s2", "s3", "s4", "s5", "s6":
        shutil.copytree(identity_directory / name, f"many/{name}")
    return "many"


def start_delayed_command(*arguments, **options):
    """Start a command with one worker that waits before it reads each image, and return its `Popen`."""
    command = [sys.executable, "-c", DELAYED_COMMAND_SCRIPT, *arguments, "--workers", "1"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def wait_until(condition, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def list_remaining_files():
    """Return the sorted names in the working directory, except digest files."""
    return sorted(name for name in os.listdir() if not name.endswith(".digest"))


@pytest.mark.parametrize(
    ("command", "output", "signal_number"),
    [("embed", "e.h5", signal.SIGKILL), ("window-detect", "f.csv", signal.SIGINT)],
)
def test_interrupted_run_resumes_to_identical_output(input_directory, command, output, signal_number):
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore it
    process = start_delayed_command(command, input_directory, "-o", output, preexec_fn=restore_sigint)
    wait_for_commit(process, f".{output}.resume")
    process.send_signal(signal_number)
    _, stderr = process.communicate(timeout=30)  # which also waits for the workers, which share its pipes
    assert process.returncode and "Traceback" not in stderr and not Path(output).exists()
    assert "reused" in run_command(command, input_directory, "-o", output).stderr
    assert list_remaining_files() == sorted([input_directory, output])
    run_command(command, input_directory, "-o", f"whole-{output}")
    assert Path(output).read_bytes() == Path(f"whole-{output}").read_bytes()


@pytest.mark.parametrize("output", ["e.h5", "e.npz", "e.csv"])
def test_full_disk_prints_one_error_line_and_rerun_succeeds(input_directory, embeddings_path, output):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))

    process = start_command("embed", input_directory, "-o", output, preexec_fn=limit_file_size)
    _, stderr = process.communicate(timeout=60)
    assert (process.returncode, len(stderr.splitlines()), Path(output).exists()) == (1, 1, False), stderr
    run_command("embed", input_directory, "-o", output)
    all_faces = load_stored_embeddings(embeddings_path).faces
    expected_faces = all_faces[np.isin(all_faces.label, os.listdir(input_directory))]
    np.testing.assert_array_equal(load_stored_embeddings(output).faces.embedding, expected_faces.embedding)
    assert list_remaining_files() == [output, input_directory]


@pytest.mark.parametrize(
    ("command", "output"), [("embed", "e.h5"), ("embed", "e.npz"), ("embed", "e.csv"), ("window-detect", "f.csv")]
)
def test_rerun_processes_only_changed_images(identity_directory, collins_image, faceless_image, command, output):
    first, second, third, *remaining_paths = sorted(
        Path(shutil.copytree(identity_directory / "s2", "album/Ann")).iterdir()
    )
    save_image(faceless_image, "album/cup.jpg")
    run_command(command, "album", "-o", output)
    original_stat = second.stat()
    first.unlink()
    shutil.copyfile(third, second)
    save_image(collins_image, "album/new.jpg")
    os.utime(second, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))  # same size, same time, other content
    assert f"{len(remaining_paths) + 2} reused" in run_command(command, "album", "-o", output).stderr
    run_command(command, "album", "-o", f"fresh-{output}")
    assert Path(output).read_bytes() == Path(f"fresh-{output}").read_bytes()
    assert "reused" not in run_command(command, "album", "-o", output, "--min-face", 30).stderr
    assert "reused" not in run_command(command, "album", "-o", output, "--min-face", 30, "--detector", "mtcnn").stderr


def test_moved_and_renamed_images_hit_cache(identity_directory):
    count = len(os.listdir(shutil.copytree(identity_directory / "s2", "album/Ann")))
    run_command("embed", "album", "-o", "e.h5")
    os.renames("album/Ann", "moved/Anna")
    assert f"{count} reused" in run_command("embed", "moved", "-o", "e.h5").stderr
    run_command("embed", "moved", "-o", "fresh.h5")
    assert Path("e.h5").read_bytes() == Path("fresh.h5").read_bytes()


@pytest.mark.parametrize("command", ["classify-faces", "cluster-faces", "verify-pairs"])
def test_comparison_commands_reuse_cached_embeddings(identity_directory, embeddings_path, collins_image, command):
    inputs = sorted(Path(shutil.copytree(identity_directory / "s2", "album")).iterdir())
    pairs = write_rows("pairs.csv", ["path1", "path2"], pairwise(inputs))
    arguments = {"classify-faces": ["album", "--gallery", embeddings_path], "verify-pairs": [pairs]}.get(
        command, ["album"]
    )
    assert "reused" not in run_command(command, *arguments, "-o", "out.csv").stderr
    first = Path(".out.csv.faces").read_bytes()
    replaced_embedding = load_stored_embeddings(embeddings_path)[
        load_stored_embeddings(embeddings_path).path == str(identity_directory / "s2" / inputs[0].name)
    ].faces.embedding.tobytes()
    save_image(collins_image.convert("L"), inputs[0])
    assert re.search(rf"\b{len(inputs) - 1} (photos )?reused", run_command(command, *arguments, "-o", "out.csv").stderr)
    assert Path("out.csv").read_text() == run_command(command, *arguments).stdout
    assert replaced_embedding[:64] in first and replaced_embedding[:64] not in Path(".out.csv.faces").read_bytes()
    assert Path(".out.csv.faces").stat().st_mode & 0o077 == 0


def test_killed_clustering_run_resumes_from_cache(input_directory):
    process = start_delayed_command("cluster-faces", input_directory, "-o", "groups.csv")
    wait_for_commit(process, ".groups.csv.faces")
    process.kill()
    process.communicate(timeout=30)
    assert "reused" in run_command("cluster-faces", input_directory, "-o", "groups.csv").stderr


def test_concurrent_run_on_same_output_is_rejected(identity_directory):
    with open_resume_cache(Path("e.h5"), lambda _: []):
        process = start_command("embed", identity_directory, "-o", "e.h5")
        assert "another run is writing it" in process.communicate(timeout=60)[1]
    assert os.listdir() == []


def crash_on_large_image(image, item):
    if image.size[0] > 500:
        os._exit(9)
    return image.size


def test_worker_crash_fails_only_its_own_image(identity_directory):
    inputs = collect_media([identity_directory / "s2", identity_directory / "Grace Hopper", identity_directory])
    runner = BatchRunner(workers=2)
    completed_paths = [item.path for item, _ in runner.map(crash_on_large_image, inputs)]
    assert completed_paths == [item.path for item in inputs if item.path.endswith(".pgm")]
    assert "2 had errors" in runner.format_summary()


def test_multithreaded_process_is_never_forked(identity_directory, monkeypatch):
    monkeypatch.setattr(os, "fork", lambda: pytest.fail("forked"))
    with ThreadPoolExecutor(1) as thread, BatchRunner(workers=2) as runner:
        assert (
            len(
                thread.submit(
                    list, runner.map(crash_on_large_image, collect_media([identity_directory / "s2"]))
                ).result()
            )
            > 2
        )


def test_runner_shuts_down_workers_of_interrupted_pass(identity_directory):
    with BatchRunner(workers=2) as runner:
        unfinished = runner.map(crash_on_large_image, collect_media([identity_directory / "s2"]))
        next(unfinished)
        assert multiprocessing.active_children()
    assert not multiprocessing.active_children()


def test_concatenated_shards_equal_unsharded_output(identity_directory, input_directory):
    for index in 1, 2, 3:
        run_command("embed", input_directory, "--shard", f"{index}/3", "-o", f"{index}.h5")
    run_command("embed", input_directory, "--workers", 2, "-o", "whole.h5")
    assert (
        run_command("cluster-faces", "1.h5", "2.h5", "3.h5").stdout == run_command("cluster-faces", "whole.h5").stdout
    )
    run_command("embed", identity_directory / "Grace Hopper", "--shard", "1/2", "-o", "empty.csv")
    assert len(load_stored_embeddings("empty.csv", "1.h5")) == len(load_stored_embeddings("1.h5"))
    run_command("embed", identity_directory, "--shard", "0/3", status=2)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_usable_cpu_count_follows_affinity():
    affinity = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(affinity)})
    try:
        assert count_usable_cpus() == 1
    finally:
        os.sched_setaffinity(0, affinity)


def test_cuda_without_provider_reports_missing_package(identity_directory):
    assert "onnxruntime-gpu" in run_expecting_error("embed", identity_directory, "--device", "cuda")


def start_dask_process(stack, *arguments):
    options = [
        "--host",
        "127.0.0.1",
        "--scheduler-file",
        "cluster.json",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
    ]
    command = [sys.executable, "-m", "dask", *arguments, *options]
    process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
    stack.callback(process.kill)
    return process


def test_dask_result_equals_local_result_after_worker_loss(identity_directory):
    with ExitStack() as stack:
        start_dask_process(stack, "scheduler", "--port", "0")
        workers = [start_dask_process(stack, "worker", "--nthreads", "1", "--no-nanny") for _ in range(2)]
        wait_until(Path("cluster.json").exists)
        client = stack.enter_context(Client(scheduler_file="cluster.json", set_as_default=False))
        client.wait_for_workers(2, timeout=60)
        process = start_command(
            "embed", identity_directory, "-o", "cluster.csv", "--scheduler", client.scheduler.address
        )
        wait_until(lambda: all(client.run(lambda dask_worker: dask_worker.state.executed_count > 1).values()))
        assert process.poll() is None
        workers[0].kill()
        assert "250 photos processed" in process.communicate(timeout=120)[1]
        cluster_output = run_command(
            "cluster-faces", identity_directory / "s2", "--scheduler", client.scheduler.address
        ).stdout
    assert cluster_output == run_command("cluster-faces", identity_directory / "s2").stdout
    run_command("embed", identity_directory, "-o", "local.csv")
    assert Path("cluster.csv").read_bytes() == Path("local.csv").read_bytes()


def test_dask_client_waits_for_workers_and_reports_scheduler_disconnect(identity_directory):
    with ExitStack() as stack:
        scheduler = start_dask_process(stack, "scheduler", "--port", "0")
        wait_until(lambda: Path("cluster.json").exists() and Path("cluster.json").read_text().strip().endswith("}"))
        address = json.loads(Path("cluster.json").read_text())["address"]
        process = start_command("embed", identity_directory, "-o", "e.h5", "--scheduler", address)
        stack.callback(process.kill)
        assert "has no workers; waiting" in process.stderr.readline()
        scheduler.kill()
        _, stderr = process.communicate(timeout=90)
    assert process.returncode == 1 and stderr.splitlines() == [
        f"Error: {address}: the Dask scheduler disconnected; run the same command to resume"
    ]


def test_shards_write_crops_to_same_directory(hopper_image):
    inputs = [save_image(hopper_image, f"{name}/1.jpg") for name in "AB"]
    for index in 1, 2:
        run_command("window-detect", *inputs, "--shard", f"{index}/2", "--crops", "crops")
    assert len(list(Path("crops").rglob("*.png"))) == 2
