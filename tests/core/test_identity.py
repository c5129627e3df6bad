"""Spellings of a name that differ in case, Unicode form or whitespace denote one identity in every command."""

import unicodedata
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from facecli.core.embeddings import Embeddings
from facecli.core.errors import FacecliError
from facecli.core.identity import get_identity_key, validate_identity_name
from facecli.core.records import Faces, MediaItem
from facecli.detection.stage import DetectionStage
from facecli.io.embeddings import write_embeddings
from facecli.io.labels_document import LabelsDocument
from facecli.io.media_lists import collect_media
from facecli.io.model_file import write_model
from facecli.labeling.album import Album
from facecli.pipeline.model_loading import serialize_classifier
from facecli.recognition.classifier import Classifier
from facecli.recognition.enrollment import prepare_enrollment
from facecli.runtime.batch_runner import InProcessBatchRunner
from facecli.training.data.face_sources import FaceSources
from tests.helpers import (
    load_stored_embeddings,
    make_uncalibrated_spec,
    read_rows,
    run_and_parse_csv,
    run_and_parse_metrics,
    run_command,
    save_image,
    write_rows,
)

FIRST_SPELLING = "Ann Lée"
OTHER_SPELLINGS = ["ann lée", "ANN\xa0LÉE", "Ann  Le\u0301e", "\u200eAnn\u3000Lée"]
LABELS_HEADER = ["path", "label", "verdict"]


@pytest.fixture
def write_faces(embeddings_path):
    """Return a function that stores faces of one identity under `names`, then three faces of Bob as `other_name`."""
    source = load_stored_embeddings(embeddings_path)
    labels = source.faces.label
    first_indices, second_indices, *_ = (
        indices for name in dict.fromkeys(labels) if len(indices := np.flatnonzero(labels == name)) >= 6
    )

    def write_subset(path, names, other_name="Bob"):
        subset = source[np.r_[first_indices[: len(names)], second_indices[:3]]]
        subset = replace(
            subset, faces=subset.faces.replace_columns(label=[*names, *[other_name] * 3]), faceless_items=[]
        )
        write_embeddings(Path(path), subset.spec, subset.faces.embedding.shape[1], subset.iterate_media_items())
        return subset

    return write_subset


def get_labels(*arguments):
    return [row["label"] for row in run_and_parse_csv(*arguments)]


@given(st.text(st.characters(categories=["L", "M", "Zs"])), st.sampled_from(["NFC", "NFD", "NFKC", "NFKD"]))
def test_key_is_invariant_under_normalization_and_padding(name, form):
    assert get_identity_key(f"\t{unicodedata.normalize(form, name)}\xa0") == get_identity_key(name)


def test_key_equates_spellings_and_distinguishes_names():
    assert set(map(get_identity_key, OTHER_SPELLINGS)) == {get_identity_key(FIRST_SPELLING)}
    assert get_identity_key("STRASSE") == get_identity_key("Straße")
    assert len(set(map(get_identity_key, [FIRST_SPELLING, "Ann Lee", "AnnLée", "Ann-Lée"]))) == 4


@pytest.mark.parametrize("name", ["", " \xa0", "\u200b", " Unknown", "a\nb", "a\ufffe", "a" * 201])
def test_blank_reserved_and_malformed_names_are_rejected(name):
    with pytest.raises(FacecliError):
        validate_identity_name(name)


def test_directories_with_two_spellings_give_one_label(hopper_image, caplog):
    paths = [
        save_image(hopper_image, f"people{index}/{name}/a.png") for index, name in enumerate(["Ann Lee", "ann\xa0lee"])
    ]
    photos = collect_media([Path(path).parents[1] for path in paths])
    assert [photo.label for photo in photos] == ["Ann Lee"] * 2
    assert r"'ann\xa0lee' into 'Ann Lee'" in caplog.text


def test_stored_gallery_with_several_spellings_is_merged_and_unchanged(write_faces):
    write_faces("gallery.h5", [FIRST_SPELLING, *OTHER_SPELLINGS])
    write_faces("probes.h5", ["ann LÉE"] * 6, "BOB")
    content = Path("gallery.h5").read_bytes()
    result = run_command(
        "classify-faces", "probes.h5", "--gallery", "gallery.h5", "-o", "names.csv", "--folders", "sorted"
    )
    assert [row["label"] for row in read_rows("names.csv")] == [FIRST_SPELLING] * 6 + ["Bob"] * 3
    assert sorted(path.name for path in Path("sorted").glob("[!.]*")) == [FIRST_SPELLING, "Bob"]
    assert result.stderr.count("gallery.h5: merged spellings") == 1
    assert Path("gallery.h5").read_bytes() == content
    metrics = run_and_parse_metrics("classify-faces", "probes.h5", "--gallery", "gallery.h5")
    assert (metrics["named_right"], metrics["strangers"]) == (1, 0)


def test_stored_classifier_with_two_spellings_matches_merged_gallery(write_faces):
    gallery = write_faces("gallery.h5", [FIRST_SPELLING] * 2 + ["ann lée"] * 2)
    classifier = Classifier.of(prepare_enrollment(gallery, confirmed=gallery))
    assert {FIRST_SPELLING, "ann lée"} < set(classifier.names)
    write_model(Path("classifier.h5"), serialize_classifier(classifier, None))
    write_faces("probes.h5", [""] * 6, "")
    result = run_command("classify-faces", "probes.h5", "--classifier", "classifier.h5", "-o", "names.csv")
    assert [row["label"] for row in read_rows("names.csv")] == [FIRST_SPELLING] * 6 + ["Bob"] * 3
    assert "'ann lée' into 'Ann Lée'" in result.stderr and "ann lée" not in Path("names.csv").read_text()


@pytest.mark.parametrize("spelling", OTHER_SPELLINGS)
def test_labels_rows_and_person_option_match_any_spelling(write_faces, spelling):
    write_faces("gallery.h5", [FIRST_SPELLING] * 3)
    paths = write_faces("probes.h5", [""] * 6, "").path
    write_rows("labels.csv", LABELS_HEADER, [[paths[4], spelling, "yes"], [paths[5], spelling, "no"]])
    arguments = ["probes.h5", "--gallery", "gallery.h5", "--labels", "labels.csv"]
    assert get_labels("classify-faces", *arguments)[:6] == [FIRST_SPELLING] * 5 + ["unknown"]
    assert get_labels("find-faces", *arguments, "--person", spelling) == [FIRST_SPELLING] * 5


def test_labels_file_with_several_spellings_has_one_identity(write_faces):
    paths = write_faces("album.h5", [""] * 6, "").path
    write_rows("labels.csv", LABELS_HEADER, zip(paths, [FIRST_SPELLING, *OTHER_SPELLINGS], strict=False))
    for command in "classify-faces", "cluster-faces":
        assert get_labels(command, "album.h5", "--labels", "labels.csv")[:6] == [FIRST_SPELLING] * 6


def test_person_option_keeps_a_face_under_any_spelling(write_faces):
    paths = write_faces("gallery.h5", [FIRST_SPELLING] * 3).path
    result = run_command("blur-faces", paths[0], "--keep", "gallery.h5", "--person", "ann\xa0lée", "-o", "masked")
    assert FIRST_SPELLING in result.stderr


def test_embedder_training_sees_one_identity_across_sources(hopper_image):
    paths = [
        save_image(hopper_image, f"people{index}/{name}/a.png") for index, name in enumerate(["Ann Lee", "ann lee"])
    ]
    examples = FaceSources([Path(path).parents[1] for path in paths], None, DetectionStage(), labeled_only=True)
    assert examples.collect_columns(lambda *_: {}, InProcessBatchRunner())["identity"].tolist() == ["Ann Lee"] * 2


def create_album():
    faces = Faces.of([0, 0, 50, 50], embedding=[[1, 0]])
    items = [MediaItem(f"{index}.jpg", faces=faces) for index in range(4)]
    return Album(Embeddings.of(make_uncalibrated_spec("cosine", 0.5), items), LabelsDocument(Path("labels.csv")))


def test_training_labels_take_the_spelling_of_the_embeddings():
    embeddings = create_album().embeddings
    embeddings = replace(embeddings, faces=embeddings.faces.replace_columns(label=["Ann", "Ann", "", ""]))
    write_rows("labels.csv", LABELS_HEADER, [["1.jpg", "ANN", "no"], ["2.jpg", "ANN", "yes"]])
    relabeled = create_album().load_user_labels().override_labels(embeddings)
    assert relabeled.faces.label.tolist() == ["Ann", "", "Ann", ""]


def test_page_decisions_and_renames_use_identity_keys(caplog):
    write_rows("labels.csv", LABELS_HEADER, [["0.jpg", "Ann Lee"], ["1.jpg", "ann lee"], ["2.jpg", "ANN LEE", "no"]])
    album = create_album()
    assert "'ann lee' into 'Ann Lee'" in caplog.text
    assert album.load_user_labels().rejected_names == {2: {"Ann Lee"}}
    album.label_faces([2], "yes", "ann\xa0LEE")
    album.label_faces([3], "yes", "Bob")
    assert [row["label"] for row in read_rows("labels.csv")] == ["Ann Lee", "ann lee", "Ann Lee", "Bob"]
    assert album.load_user_labels().names.tolist() == ["Ann Lee"] * 3 + ["Bob"]
    assert album.rename_identity("Ann Lee", "ann LEE") == "ann LEE"
    assert album.rename_identity("Bob", "Ann Lee") == "ann LEE"
    assert [row["label"] for row in read_rows("labels.csv")] == ["ann LEE"] * 4
