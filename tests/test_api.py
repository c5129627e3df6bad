"""The public Python API."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import facecli
from tests.helpers import (
    FIXTURES,
    ROOT,
    compose_group_image,
    list_images_by_identity,
    load_stored_embeddings,
    parse_box,
    run_and_parse_csv,
    run_command,
    run_expecting_error,
    save_image,
)

PROCESS_SETTINGS_SCRIPT = """
import csv, logging, os, signal, sys, threading, warnings
import cv2, numpy, pandas
from PIL import Image
Image.init()
def get_settings():
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    return (
        cv2.getNumThreads(), Image.MAX_IMAGE_PIXELS, sorted(Image.OPEN), list(warnings.filters), environment,
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)], csv.field_size_limit(),
        logging.root.handlers[:], logging.root.manager.disable, numpy.geterr(), threading.active_count(),
    )
before = get_settings()
import facecli
assert "onnxruntime" not in sys.modules
os.fork = None
facecli.verify("a.heic", "people/Eileen/0.jpg")
facecli.Gallery.load("people").name("a.heic")
facecli.read("faces.csv")
assert get_settings() == before, [pair for pair in zip(before, get_settings()) if pair[0] != pair[1]]
"""


def test_every_image_type_gives_same_embedding_as_command(collins_image):
    run_command("embed", save_image(collins_image, "a.png"), "-o", "a.h5")
    expected = load_stored_embeddings("a.h5").faces
    pixels = np.asarray(collins_image)
    strided = np.ascontiguousarray(pixels[..., ::-1])[..., ::-1]
    for image in (
        "a.png",
        Path("a.png"),
        Path("a.png").read_bytes(),
        collins_image,
        pixels,
        strided,
        np.asarray(collins_image.convert("RGBA")),
    ):
        np.testing.assert_equal(facecli.embed(image).columns, expected.columns)
    np.testing.assert_allclose(
        facecli.detect(pixels).box[0], parse_box(run_and_parse_csv("window-detect", "a.png")[0]), atol=1e-4
    )


def test_pil_image_is_exif_oriented_and_not_modified(collins_image):
    exif = Image.Exif()
    exif[0x0112] = 6
    image = Image.open(save_image(collins_image.crop((0, 0, 400, 240)).transpose(Image.ROTATE_90), "a.png", exif=exif))
    np.testing.assert_array_equal(facecli.embed(image).embedding, facecli.embed("a.png").embedding)
    assert image.size == (240, 400)


def test_main_face_is_first_and_faces_are_iterable(identity_directory):
    paths = [paths[0] for paths in list_images_by_identity(identity_directory, 3).values()][:3]
    faces = facecli.embed(compose_group_image(paths, [1.2, 2.4, 1.3]))
    assert faces.embedding.shape == (3, 512) and 230 < faces.box[0, 0] < 460
    assert [face.box.shape for face in faces] == [(1, 4)] * 3 and faces[1].spec == faces.spec


def test_verify_matches_command_output(collins_image, hopper_image, faceless_image):
    paths = (
        save_image(collins_image, "a.jpg"),
        save_image(collins_image.rotate(9), "b.jpg"),
        save_image(hopper_image, "c.jpg"),
        save_image(faceless_image, "d.jpg"),
    )
    for other, match in zip(paths[1:], (True, False, None), strict=True):
        verdict = facecli.verify("a.jpg", other)
        (row,) = run_and_parse_csv("verify-pairs", "a.jpg", other)
        assert verdict.match is match and bool(verdict) == bool(match) and verdict.status == row["status"]
        np.testing.assert_equal(verdict.score, float(row["score"] or "nan"))


def test_identification_matches_command_output(identity_directory, embeddings_path, faceless_image):
    gallery = facecli.Gallery.load(embeddings_path)
    path = identity_directory / "Grace Hopper/grace_hopper.jpg"
    (row,) = run_and_parse_csv("classify-faces", path, "--gallery", embeddings_path)
    names = gallery.name(facecli.embed(path))
    assert (names.labels.tolist(), names.scores.tolist()) == ([row["label"]], [float(row["score"])])
    assert facecli.embed(faceless_image).embedding.shape == (0, 512) and not len(gallery.name(faceless_image).labels)


def test_gallery_uses_its_own_embedder_and_rejects_other_embeddings(hopper_image):
    gallery = facecli.Gallery.load(FIXTURES / "v1/embeddings.h5")
    assert gallery.name(hopper_image).labels.tolist() == ["Grace Hopper"]
    with pytest.raises(facecli.FacecliError, match="cannot be compared"):
        gallery.name(facecli.embed(hopper_image))
    with pytest.raises(facecli.FacecliError, match="no embeddings"):
        gallery.name(facecli.detect(hopper_image))


@pytest.mark.parametrize("name", ["missing.jpg", "empty.jpg", "text.jpg", "cut.jpg"])
def test_unreadable_image_raises_same_message_as_command(hopper_image, name):
    Path("empty.jpg").touch()
    Path("text.jpg").write_text("hello")
    Path("cut.jpg").write_bytes(Path(save_image(hopper_image, "whole.jpg")).read_bytes()[:3000])
    with pytest.raises(facecli.FacecliError) as raised:
        facecli.embed(name)
    assert f"Error: {raised.value}" == run_expecting_error("embed", name)


@pytest.mark.parametrize(
    "image", [None, 7, np.zeros((9, 9, 3)), np.zeros((3, 9, 9), np.uint8), np.zeros((0, 0, 3), np.uint8)]
)
def test_non_image_argument_is_rejected(image):
    with pytest.raises(facecli.FacecliError, match="uint8 RGB array"):
        facecli.detect(image)


def test_missing_file_raises_facecli_error():
    for function in facecli.read, facecli.Gallery.load:
        with pytest.raises(facecli.FacecliError, match=r"missing\.h5: No such file"):
            function("missing.h5")


def test_threaded_calls_match_sequential_calls(identity_directory):
    paths = sorted(identity_directory.glob("s1*/*"))
    with ThreadPoolExecutor(8) as pool:
        threaded_embeddings = [faces.embedding for faces in pool.map(facecli.embed, paths)]
    np.testing.assert_array_equal(threaded_embeddings, [facecli.embed(path).embedding for path in paths])


def test_api_does_not_change_process_settings(collins_image):
    import pillow_heif

    pillow_heif.from_pillow(collins_image).save("a.heic")
    for number in range(3):
        save_image(collins_image.rotate(number), f"people/Eileen/{number}.jpg")
    run_command("window-detect", "people", "-o", "faces.csv")
    subprocess.run([sys.executable, "-c", PROCESS_SETTINGS_SCRIPT], check=True)


def test_read_returns_same_frame_for_every_embeddings_format(hopper_image, faceless_image):
    save_image(hopper_image, "album/007/a.jpg")
    save_image(hopper_image, "album/NA/=b.jpg")
    save_image(faceless_image, "album/cup.jpg")
    Path("out").mkdir()
    for name in "e.h5", "e.npz", "e.csv":
        run_command("embed", "album", "-o", f"out/{name}")
        pd.testing.assert_frame_equal(facecli.read(f"out/{name}"), facecli.read("out/e.h5"))
    frame = facecli.read("out/e.h5")
    assert frame.label.tolist() == ["007", "NA", ""] and frame.status.tolist() == ["ok", "ok", "no face"]
    np.testing.assert_array_equal(frame.embedding[1], facecli.embed(frame.path[1]).embedding[0])


def test_read_infers_column_types(hopper_image, faceless_image):
    paths = save_image(hopper_image, "album/007/a.jpg"), save_image(faceless_image, "album/cup.jpg")
    run_command("classify-faces", *paths, "--gallery", "album", "-o", "names.csv")
    run_command("verify-pairs", *paths, "-o", "scores.csv")
    names = facecli.read("names.csv")
    scores = facecli.read("scores.csv")
    assert (names.label[0], names.top5[0], names.face.tolist()) == ("007", "007", [0, pd.NA]) and names.score[0] > 0.9
    assert scores.match.tolist() == [pd.NA] and scores.quality1[0] > 0.5
    with pytest.raises(facecli.FacecliError, match="expected a result file"):
        facecli.read(FIXTURES / "v1/classifier.h5")


def test_documentation_examples_run(identity_directory, capsys):
    for name, paths in zip(("Ann", "Bob"), list_images_by_identity(identity_directory, 6).values(), strict=False):
        for number, path in enumerate(paths[:3]):
            save_image(Image.open(path), f"people/{name}/{number}.jpg")
    for name, path in zip(("a.jpg", "b.jpg", "party.jpg"), paths[3:], strict=False):
        save_image(Image.open(path), name)
    run_command("embed", "people", "-o", "known.h5")
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    exec("\n".join(examples), {})
    output = capsys.readouterr().out
    assert "same person" in output and re.search(r"^Bob 0\.9|^Bob 1\.0", output, re.MULTILINE)
