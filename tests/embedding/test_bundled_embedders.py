"""The bundled EdgeNeXt embedders."""

import numpy as np
import pytest

from facecli.embedding.lookup import find_embedder
from facecli.recognition.similarity import l2_normalize
from facecli.runtime.model_registry import BUNDLED_DIRECTORY
from tests.edgenext_samples import make_random_crops
from tests.helpers import load_stored_embeddings, run_and_parse_csv, run_command, save_image

BUNDLED_EMBEDDERS = ["faceid-large", "faceid-small"]


@pytest.mark.parametrize("name", BUNDLED_EMBEDDERS)
def test_embedding_does_not_depend_on_its_batch(name):
    embedder = find_embedder(name)
    crops = make_random_crops(9)
    batch = np.concatenate([crops, np.zeros_like(crops[:1]), np.full_like(crops[:1], 255)])
    np.testing.assert_array_equal(embedder.embed(batch), np.concatenate([embedder.embed(crop[None]) for crop in batch]))


@pytest.mark.parametrize("name", BUNDLED_EMBEDDERS)
def test_bundled_embedder_separates_identities_in_integers_and_floats(name, gallery_directory):
    run_command("embed", gallery_directory, "--embedder", name, "-o", "quantized.h5")
    run_command("embed", gallery_directory, "--embedder", name, "--exact", "-o", "exact.h5")
    stored = load_stored_embeddings("quantized.h5")
    quantized = l2_normalize(stored.faces.embedding)
    exact = l2_normalize(load_stored_embeddings("exact.h5").faces.embedding)
    assert stored.spec.name == name and 0.98 < (quantized * exact).sum(axis=1).min() < 1
    is_genuine = stored.faces.label[:, None] == stored.faces.label
    np.testing.assert_array_equal(quantized @ quantized.T >= stored.spec.calibration.threshold, is_genuine)


@pytest.mark.parametrize("name", BUNDLED_EMBEDDERS)
def test_bundled_embedder_carries_its_license(name):
    assert "CC BY-NC-SA 4.0" in find_embedder(name).license
    assert f"{name}.h5" in (BUNDLED_DIRECTORY / "EdgeFace-NOTICE.txt").read_text("utf-8")


def test_photos_are_compared_with_stored_faceid_embeddings_through_faceid(gallery_directory, probe_images):
    run_command("embed", gallery_directory, "--embedder", "faceid", "-o", "known.h5")
    (row,) = run_and_parse_csv("classify-faces", save_image(probe_images["Ann"], "new.png"), "--gallery", "known.h5")
    assert row["label"] == "Ann"


def test_calibration_defaults_to_the_embedder_of_stored_embeddings(identity_directory):
    run_command("embed", identity_directory, "--embedder", "faceid-small", "-o", "people.h5")
    run_command("calibrate-embedder", "people.h5", "-o", "mine.h5")
    assert find_embedder("mine.h5").spec.matches(find_embedder("faceid-small").spec)
