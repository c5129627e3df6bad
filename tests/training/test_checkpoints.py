"""A checkpoint is resumed if and only if the training data is unchanged."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from facecli.training.checkpoint import Checkpoint
from facecli.training.tasks import verifier
from facecli.training.tasks.verifier_baseline import Baseline
from tests.helpers import BOX_COLUMNS, FIXTURES, list_images_by_identity, run_command, save_image, write_rows
from tests.training.untrained_embedder import write_untrained_embedder


@pytest.fixture
def get_checkpoint_fingerprint(monkeypatch):
    """Return a function that runs a training command as far as its checkpoint, and returns its fingerprint."""
    fingerprints = []

    def record_and_interrupt(checkpoint):
        fingerprints.append(checkpoint.fingerprint)
        raise KeyboardInterrupt

    def run_until_checkpoint(*arguments):
        fingerprints.clear()
        stderr = run_command(*arguments, "-o", "model.h5", status=1).stderr
        assert fingerprints, stderr
        return fingerprints[0]

    monkeypatch.setattr(Checkpoint, "resume", record_and_interrupt)
    return run_until_checkpoint


def overwrite_keeping_timestamps(path, content):
    stat_result = os.stat(path)
    Path(path).write_bytes(content)
    os.utime(path, ns=(stat_result.st_atime_ns, stat_result.st_mtime_ns))


def test_embedder_checkpoint_depends_on_images_and_labels(gallery_directory, probe_images, get_checkpoint_fingerprint):
    shutil.copytree(gallery_directory, "people")
    initial_embedder = write_untrained_embedder("untrained.h5")
    command = ["train-embedder", "people", "--images", ".", "--init", initial_embedder, "--freeze", 0]
    fingerprints = [get_checkpoint_fingerprint(*command)]
    Path("model.log.csv").touch()
    os.utime("people/Ann/1.jpg", (0, 0))
    assert get_checkpoint_fingerprint(*command) == fingerprints[0]
    save_image(probe_images["Ann"], "people/Ann/4.jpg")
    fingerprints.append(get_checkpoint_fingerprint(*command))
    os.rename("people/Ann/4.jpg", "people/Bob/0.jpg")
    fingerprints.append(get_checkpoint_fingerprint(*command))
    overwrite_keeping_timestamps("people/Bob/0.jpg", Path("people/Bob/1.jpg").read_bytes())
    fingerprints.append(get_checkpoint_fingerprint(*command))
    assert len(set(fingerprints)) == 4


def test_detector_checkpoint_depends_on_listed_images(collins_image, hopper_image, get_checkpoint_fingerprint):
    rows = [[save_image(collins_image, name), 170, 60, 275, 185] for name in ("a.jpg", "b.jpg")]
    command = ["train-detector", write_rows("faces.csv", ["path", *BOX_COLUMNS], rows)]
    fingerprint = get_checkpoint_fingerprint(*command)
    assert get_checkpoint_fingerprint(*command) == fingerprint
    save_image(hopper_image, "b.jpg")
    assert get_checkpoint_fingerprint(*command) != fingerprint


def test_verifier_checkpoint_depends_on_paired_images(identity_directory, monkeypatch, get_checkpoint_fingerprint):
    rows = []
    for index, image_paths in enumerate(list(list_images_by_identity(identity_directory, 3).values())[:24]):
        paths = [shutil.copy(image_path, f"{index}-{image_path.name}") for image_path in image_paths[:3]]
        rows.append([paths[0], paths[1], 1])
        if index % 2:
            rows += [[rows[-2][index_in_pair], paths[index_in_pair], 0] for index_in_pair in (0, 1)]
    command = ["train-verifier", write_rows("pairs.csv", ["path1", "path2", "same"], rows), "--val-fraction", 0.5]
    # Skip the slow cross-validation.
    monkeypatch.setattr(verifier, "select_baseline", lambda *_: Baseline(None, (1.0, 0.0)))
    fingerprint = get_checkpoint_fingerprint(*command)
    shutil.copyfile(paths[2], paths[1])
    assert get_checkpoint_fingerprint(*command) != fingerprint


def test_landmark_checkpoint_depends_on_lmdb_content(get_checkpoint_fingerprint):
    shutil.copytree(FIXTURES / "v1/samples.lmdb", "samples.lmdb")
    command = ["train-landmarks", "samples.lmdb", "--arch", "mlp"]
    fingerprint = get_checkpoint_fingerprint(*command)
    content = Path("samples.lmdb/data.mdb").read_bytes()
    overwrite_keeping_timestamps("samples.lmdb/data.mdb", content.replace(b'"face": 0', b'"face": 1'))
    assert get_checkpoint_fingerprint(*command) != fingerprint


def test_classifier_checkpoint_depends_on_content_of_equal_size(get_checkpoint_fingerprint):
    labels = np.repeat(["Ann", "Bob", "Eve"], 8)
    embeddings = np.eye(3, 512).repeat(8, axis=0) + np.random.default_rng(0).normal(0, 0.02, (24, 512))
    fingerprints = set()
    for scale in 1, 1, 2:
        paths = [f"{index}.jpg" for index in range(24)]
        np.savez("known.npz", embedding=scale * embeddings, label=labels, path=paths, embedder="faceid")
        os.utime("known.npz", (0, 0))
        fingerprints.add(get_checkpoint_fingerprint("train-classifier", "known.npz"))
    assert len(fingerprints) == 2
