"""The Python API: a gallery that changes, embedded faces as arguments, and argument errors."""

import io
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import facecli
from facecli import EmbeddedFaces, FacecliError, Gallery
from tests.helpers import (
    BOX_COLUMNS,
    ROOT,
    list_images_by_identity,
    load_stored_embeddings,
    parse_landmarks,
    run_and_parse_csv,
    run_command,
    save_image,
    write_rows,
)

EMBEDDER = "faceid-small"
BLANK = np.zeros((40, 40, 3), np.uint8)


@pytest.fixture(scope="module")
def portraits(identity_directory):
    return list(list_images_by_identity(identity_directory, 4).values())


def make_faces(seed):
    return EmbeddedFaces.from_embeddings(np.random.default_rng(seed).normal(size=512), EMBEDDER)


def test_gallery_changes_match_the_saved_file(portraits):
    gallery = Gallery(embedder=EMBEDDER)
    probe = portraits[0][2]
    assert gallery.people == [] and gallery.name(probe).labels.tolist() == ["unknown"]
    gallery.save("known.h5")
    gallery = Gallery.load("known.h5")
    gallery.add_identity("Ann", [portraits[0][0], facecli.embed(portraits[0][1], embedder=EMBEDDER)])
    gallery.add_identity("Bob", portraits[1][0])
    with pytest.raises(FacecliError, match=r"faces\[1\].*no face"):
        gallery.add_identity("Cy", [portraits[2][0], BLANK])
    gallery.save("known.h5")
    (row,) = run_and_parse_csv("classify-faces", probe, "--gallery", "known.h5")
    result = gallery.name(probe)
    assert (result.labels[0], result.scores[0]) == ("Ann", float(row["score"])) and gallery.people == ["Ann", "Bob"]
    gallery.remove_identity("ANN")
    gallery.save("known.h5")
    assert gallery.name(probe).labels.tolist() == ["unknown"] and b"Ann" not in Path("known.h5").read_bytes()
    gallery.remove_identity("Bob")
    assert gallery.people == [] and gallery.name(probe).labels.tolist() == ["unknown"]
    with pytest.raises(FacecliError, match="name='Bob'"):
        gallery.remove_identity("Bob")


def test_gallery_copies_its_arguments_and_rejects_low_quality():
    gallery = Gallery()
    faces = make_faces(0)
    gallery.add_identity("Ann", faces)
    faces.embedding[:] = make_faces(1).embedding
    assert gallery.verify(make_faces(0), "Ann").score == 1
    with pytest.raises(FacecliError, match="low quality"):
        gallery.add_identity("Bob", faces.replace_columns(quality=[0.1]))


def test_threads_change_one_gallery():
    gallery = Gallery()

    def enroll_and_identify(seed):
        gallery.add_identity(f"id{seed}", make_faces(seed))
        labels = gallery.name(make_faces(seed)).labels.tolist()
        if seed % 2:
            gallery.remove_identity(f"id{seed}")
            gallery.save("known.npz")
        return labels

    with ThreadPoolExecutor(8) as executor:
        assert list(executor.map(enroll_and_identify, range(24))) == [[f"id{seed}"] for seed in range(24)]
    assert gallery.people == sorted(f"id{seed}" for seed in range(0, 24, 2))


def test_save_loses_no_other_writers_data():
    first = Gallery()
    first.add_identity("Ann", make_faces(0))
    first.save("known.h5")
    second = Gallery.load("known.h5")
    second.add_identity("Bob", make_faces(1))
    second.save("known.h5")
    with pytest.raises(FacecliError, match="another writer"):
        first.save("known.h5")
    Gallery(embedder=EMBEDDER).save("known.h5")
    assert Gallery.load(*Path().glob("known.replaced-*.h5")).people == ["Ann", "Bob"]
    write_rows("labels.csv", ["path", "label"], [["a.jpg", "Ann"]])
    with pytest.raises(FacecliError, match="would be overwritten"):
        first.save("labels.csv")


def test_verify_accepts_embedded_faces_vectors_and_file_objects(portraits):
    first, second = portraits[0][:2]
    expected = facecli.verify(first, second, embedder=EMBEDDER)
    faces = facecli.embed(first, embedder=EMBEDDER)
    stored = EmbeddedFaces.from_embeddings(faces.embedding[0].tolist(), EMBEDDER)
    with second.open("rb") as file:
        assert facecli.verify(faces, file) == facecli.verify(faces, file) == expected
    assert facecli.verify(io.BytesIO(second.read_bytes()), stored).score == expected.score
    assert facecli.verify(faces, stored, far=1e-6).threshold > expected.threshold
    assert facecli.verify(faces[:0], stored).match is None
    with pytest.raises(FacecliError, match="cannot be compared"):
        facecli.verify(faces, EmbeddedFaces.from_embeddings(np.ones(512)))


def test_given_boxes_and_landmarks_match_the_commands(portraits):
    path = portraits[0][0]
    boxes = [[10, 25, 85, 105], [5, 5, 40, 40]]
    write_rows("faces.csv", ["path", *BOX_COLUMNS], [[path, *box] for box in boxes])
    run_command("embed", "faces.csv", "--embedder", EMBEDDER, "-o", "faces.h5")
    faces = facecli.embed(path, boxes=boxes, embedder=EMBEDDER)
    np.testing.assert_array_equal(faces.box, boxes)
    np.testing.assert_array_equal(faces.embedding, load_stored_embeddings("faces.h5").faces.embedding)
    assert facecli.embed(path, boxes=[], embedder=EMBEDDER).embedding.shape == (0, 512)
    (row,) = run_and_parse_csv("predict-landmarks", path)
    np.testing.assert_allclose(facecli.predict_landmarks(path).points[0], parse_landmarks(row, 68), atol=1e-4)
    assert facecli.predict_landmarks(BLANK).points.shape == (0, 68, 2)


def test_clusters_match_the_command(portraits):
    paths = [*portraits[0][:3], *portraits[1][:2], portraits[2][0]]
    results = [facecli.embed(image, embedder=EMBEDDER) for image in (*paths, BLANK)]
    rows = run_and_parse_csv("cluster-faces", *paths, "--embedder", EMBEDDER, "-j", 1)
    cluster_ids = [ids.tolist() for ids in facecli.cluster_faces(results)]
    assert cluster_ids == [*([int(row["cluster"])] for row in rows), []] == [[0], [0], [0], [1], [1], [-1], []]
    assert facecli.cluster_faces([]) == [] and facecli.cluster_faces(results[-1:])[0].size == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: facecli.detect(BLANK, threshold="high"), "threshold='high'"),
        (lambda: facecli.detect(BLANK, threshold=np.nan), "threshold=nan"),
        (lambda: facecli.detect(BLANK, min_face=np.inf), "min_face=inf"),
        (lambda: facecli.detect(BLANK, detector=None), "detector=None"),
        (lambda: facecli.detect(""), "image=''"),
        (lambda: facecli.detect(io.StringIO("text")), "binary mode"),
        (lambda: facecli.detect(np.broadcast_to(BLANK[0, 0], (10**5, 10**5, 3))), "(100000, 100000, 3)>`: larger"),
        (lambda: facecli.embed(BLANK, flip="no"), "flip='no'"),
        (lambda: facecli.embed(BLANK, boxes=[[0, 0, np.nan, 9]]), "boxes=[[0, 0, nan, 9]]"),
        (lambda: facecli.embed(BLANK, boxes=[[30, 0, 10, 9]]), "boxes=[[30.0, 0.0, 10.0, 9.0]]"),
        (lambda: facecli.embed(BLANK, boxes=[[50, 50, 90, 90]]), "40×40 image"),
        (lambda: facecli.embed(BLANK, boxes=[[0, 0, 9]]), "N×4"),
        (lambda: facecli.embed(BLANK, boxes=np.ones((10**5, 4))), "at most 10000"),
        (lambda: facecli.verify(make_faces(0), 7), "second=7"),
        (lambda: facecli.verify(BLANK, BLANK, far=0), "far=0"),
        (lambda: facecli.verify(make_faces(0), make_faces(1), far=0.1, threshold=0.5), "not both"),
        (lambda: facecli.verify(make_faces(0), make_faces(1), far=1e-12), "far=1e-12"),
        (lambda: facecli.verify(make_faces(0), make_faces(1).replace_columns(embedding=[[np.nan] * 512])), "second"),
        (lambda: facecli.cluster_faces(make_faces(0)), "faces=<EmbeddedFaces>"),
        (lambda: facecli.cluster_faces([], min_faces=0), "min_faces=0"),
        (lambda: facecli.read(None), "path=None"),
        (lambda: EmbeddedFaces.from_embeddings(np.ones(128), EMBEDDER), "shape (128,)>`: expected N×512"),
        (lambda: Gallery(min_quality=2), "min_quality=2"),
        (lambda: Gallery.load("known.h5", far=True), "far=True"),
        (lambda: Gallery().add_identity(7, make_faces(0)), "name=7"),
        (lambda: Gallery().add_identity(" Unknown", make_faces(0)), "name=' Unknown'"),
        (lambda: Gallery().add_identity("Ann", []), "faces=[]"),
        (lambda: Gallery().save("known.pkl"), "path='known.pkl'"),
    ],
)
def test_invalid_argument_is_reported_with_its_value(call, message):
    with pytest.raises(FacecliError, match=re.escape(message)):
        call()


def test_migration_recipe_runs(portraits, capsys):
    encodings = [facecli.embed(paths[0], embedder="dlib").embedding[0].astype(float) for paths in portraits[:3]]
    save_image(Image.open(portraits[1][1]), "new.jpg")
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/migrate.md").read_text(), re.DOTALL)
    exec("\n".join(examples), {"known_face_encodings": encodings, "known_face_names": ["Ann", "Bob", "Zoë"]})
    assert capsys.readouterr().out == "['Bob']\n"
    assert run_and_parse_csv("classify-faces", "new.jpg", "--gallery", "known.h5")[0]["label"] == "Bob"
    verdict = facecli.verify(*(EmbeddedFaces.from_embeddings(encoding, "dlib") for encoding in encodings[:2]))
    assert (verdict.threshold, 1 - verdict.score) == pytest.approx(
        (0.4, np.linalg.norm(encodings[0] - encodings[1])), abs=1e-5
    )
