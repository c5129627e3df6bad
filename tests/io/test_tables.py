"""Reading tables and lists in the variants that users and spreadsheets save."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from facecli.core.errors import FacecliError
from facecli.io.datasets import kaggle
from facecli.io.datasets.box_annotations import read_boxes
from facecli.io.datasets.landmark_annotations import read_landmarks
from facecli.io.faces_csv import read_faces
from facecli.io.labels_file import read_labels
from facecli.io.media_lists import collect_media
from facecli.io.pairs import read_pairs
from facecli.io.tables import MAX_LINE_LENGTH, Table, write_table
from tests.helpers import run_expecting_error

PIXEL_CELL = " ".join(str(value % 256) for value in range(96 * 96))
KAGGLE_CSV = f"{','.join(kaggle.KEYPOINT_COLUMNS)},Image\n{','.join(['12.5'] * 28)},,,{PIXEL_CELL}\n"
TABLES_BY_READER = {
    read_pairs: "path1,path2,same,group\na.jpg,b.jpg,1,x\nc.jpg,d.jpg,0,y\n",
    read_faces: "path,face,min_x,min_y,max_x,max_y,label\na.jpg,0,1.5,2.25,30.125,40,007\na.jpg,1,5,6,7.5,8,NA\n",
    read_labels: "path,min_x,min_y,max_x,max_y,label,verdict\na.jpg,1.5,2.25,30.125,40,007,no\nb.jpg,,,,,NA,\n",
    read_boxes: "path,min_x,min_y,max_x,max_y\na.jpg,1.5,2.25,30.125,40\n",
    read_landmarks: "path,x0,y0,x1,y1\na.jpg,1.5,2.25,30.125,40\n",
    kaggle.read_keypoints: KAGGLE_CSV,
}
LISTS_BY_READER = {
    read_pairs: "2\t1\nAnn\t1\t2\nAnn\t1\tBob\t3\nBob\t1\t2\nBob\t2\tAnn\t3\n",
    read_boxes: "0--x/a.jpg\n1\n1 2 30 40 0 0 0 0 0 0\n0--x/b.jpg\n0\n0 0 0 0 0 0 0 0 0 0\n",
    read_landmarks: "set/a.jpg 1 50 2 60 10.5 11 20.5 21\nset/b.jpg 1 50 2 60 10.5 11 20.5 21\n",
}


def to_decimal_commas(text):
    return text.replace(",", ";").replace(".", ",").replace(",jpg", ".jpg")


COMMON_VARIANTS = {
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n\n,,\n"),
    "title": lambda text: "Our data, exported in May\n\n" + text,
    "leading spaces": lambda text: " " + text.replace("\n", "\n "),
    "totals": lambda text: text + "Total,,2\n",
    "backslashes": lambda text: text.replace("/", "\\"),
}
TABLE_VARIANTS = {
    "semicolons and decimal commas": to_decimal_commas,
    "tabs": lambda text: text.replace(",", "\t"),
    "spaces after commas": lambda text: text.replace(",", ", "),
    "header case": lambda text: text.split("\n", 1)[0].upper() + "\n" + text.split("\n", 1)[1],
}


def parse_to_repr(reader, text):
    Path("file.csv").write_bytes(text.encode())
    with np.printoptions(threshold=10_000):
        return repr(reader(Path("file.csv")))


@pytest.mark.parametrize("variant", COMMON_VARIANTS | TABLE_VARIANTS)
@pytest.mark.parametrize("reader", TABLES_BY_READER)
def test_table_variant_parses_like_canonical_table(reader, variant):
    assert parse_to_repr(
        reader, (COMMON_VARIANTS | TABLE_VARIANTS)[variant](TABLES_BY_READER[reader])
    ) == parse_to_repr(reader, TABLES_BY_READER[reader])


@pytest.mark.parametrize("variant", [*COMMON_VARIANTS, "semicolons"])
@pytest.mark.parametrize("reader", LISTS_BY_READER)
def test_list_variant_parses_like_canonical_list(reader, variant):
    apply_variant = COMMON_VARIANTS.get(
        variant, lambda text: to_decimal_commas(text.replace(" ", ",").replace("\t", ","))
    )
    assert parse_to_repr(reader, apply_variant(LISTS_BY_READER[reader])) == parse_to_repr(
        reader, LISTS_BY_READER[reader]
    )


@pytest.mark.parametrize(
    ("reader", "text", "message"),
    [
        (read_faces, "path,min_x,min_y,max_x,max_y\na.jpg,1,5,2,5,30,40\n", "line 2: 7 cells under 5 columns"),
        (read_faces, 'path,min_x,min_y,max_x,max_y\na.jpg,1,2,"1,234",40\n', "line 2: max_x .* decimals or thousands"),
        (read_faces, "path,min_x,min_y,max_x,max_y\n\na.jpg,50,2,30,40\n", "line 3: the box is empty"),
        (read_faces, "path,path,min_x,min_y,max_x,max_y\n", "two columns are named path"),
        (read_pairs, "path1,path2,same\na.jpg,b.jpg,maybe\n", "line 2: same is 'maybe'"),
        (read_pairs, 'path1,path2\n"a.jpg,b.jpg\nc.jpg,d.jpg\n', "line 2: unexpected end"),
        (read_labels, "path,label,verdict\na.jpg,Ann,maybe\n", "line 2: verdict is 'maybe'; write yes, no or ignore"),
        (read_labels, "path,cluster\na.jpg,3\n", "head that column `label`"),
        (read_pairs, "Ann 1 2\nBob 1\n", "line 2: expected"),
        (read_boxes, "a.jpg\n2\n1 2 3 4\n", "line 2: 2 faces are announced, but 1 follow"),
        (read_landmarks, "a.jpg 1 50 2 60 10 11 20 21\nb.jpg 1 50 2 60 10 11\n", "line 2: 6 numbers"),
        (kaggle.read_keypoints, KAGGLE_CSV.replace(" 17 ", " ", 1), "line 2: Image holds 9215 pixels"),
        (kaggle.read_keypoints, KAGGLE_CSV.replace(" 17 ", " 256 ", 1), "line 2: Image must hold integers"),
        (kaggle.read_keypoints, KAGGLE_CSV.replace(" 17 ", " 1017 ", 1), "line 2: Image must hold integers"),
        (kaggle.read_keypoints, KAGGLE_CSV.replace(" 17 ", " -17 ", 1), "line 2: Image must hold integers"),
        (read_pairs, "path1,path2\n" + "a" * (MAX_LINE_LENGTH + 1), "line 2: longer than the limit"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_invalid_input_error_names_line_and_cause(reader, text, message):
    with pytest.raises(FacecliError, match=message):
        parse_to_repr(reader, text)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_non_utf8_encoding_is_rejected(encoding):
    Path("pairs.csv").write_bytes("path1,path2\nJosé.jpg,b.jpg\n".encode(encoding))
    assert "not UTF-8" in run_expecting_error("verify-pairs", "pairs.csv")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)
@given(st.lists(st.text(st.sampled_from("=+-@' \t\r\n,;\"a0é中"), max_size=5), min_size=1, max_size=4))
def test_text_cells_round_trip_with_formulas_escaped(texts):
    write_table(Path("t.csv"), ["row", "label"], enumerate(texts))
    table = list(Table(Path("t.csv"), "a table", ["label"]))
    assert [row["label"] for row in table] == texts
    assert not any(row.cells["label"].lstrip().startswith(tuple("=+-@")) for row in table)


def test_each_list_format_parses_to_expected_values():
    Path("list.txt").write_text("my photos\\a b.jpg 1 50 2 60 10 11 20 21\n")
    (item,) = read_landmarks(Path("list.txt"))
    assert (item.path, item.faces.box.tolist()) == ("my photos/a b.jpg", [[1, 2, 50, 60]])
    Path("mtfl.txt").write_text("a.jpg 11 21 16 12 20 31 31 41 51 51 1 2 2 3\n")
    assert read_landmarks(Path("mtfl.txt"))[0].faces.points[0].tolist() == [
        [10, 30],
        [20, 30],
        [15, 40],
        [11, 50],
        [19, 50],
    ]
    for count in 18, 19:
        Path("aflw.txt").write_text(f"a.jpg 1 50 2 60 {'10 20 ' * count}0 {'1 ' * (count - 1)}480 640\n")
        landmarks = read_landmarks(Path("aflw.txt"))[0].faces.points[0]
        assert np.isnan(landmarks[0]).all() and landmarks[1:].tolist() == [[10, 20]] * (count - 1)
    Path("wider.txt").write_text(LISTS_BY_READER[read_boxes])
    assert [annotation.faces.box.tolist() for annotation in read_boxes(Path("wider.txt"))] == [
        [[0.5, 1.5, 30.5, 41.5]],
        [],
    ]
    Path("fddb.txt").write_text("2002/img_1\n1\n20 10 1.5707963 100 50  1\n")
    (annotation,) = read_boxes(Path("fddb.txt"))
    assert (annotation.path, annotation.faces.box.round(3).tolist()) == ("2002/img_1.jpg", [[90, 30, 110, 70]])
    Path("k.csv").write_text(KAGGLE_CSV)
    keypoints = kaggle.read_keypoints(Path("k.csv"))
    assert keypoints.image.ravel().tolist() == list(map(int, PIXEL_CELL.split()))
    assert np.isnan(keypoints.landmarks[0, 14]).all() and (keypoints.landmarks[0, :14] == 12.5).all()


def test_coco_reads_only_face_category():
    Path("coco.json").write_text("""{"images": [{"id": 1, "file_name": "a.jpg"}, {"id": 2, "file_name": "b.jpg"}],
        "categories": [{"id": 1, "name": "Face"}, {"id": 2, "name": "dog"}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [1, 2, 30, 40]},
                        {"image_id": 1, "category_id": 1, "bbox": [5, 5, 9, 9], "iscrowd": 1},
                        {"image_id": 2, "category_id": 2, "bbox": [1, 2, 3, 4]}]}""")
    first, second = read_boxes(Path("coco.json"))
    assert (first.faces.box[0].tolist(), first.is_ignored.tolist(), len(second.faces)) == (
        [0.5, 1.5, 30.5, 41.5],
        [False, True],
        0,
    )


def test_coco_accepts_mixed_id_types_and_rejects_person_category():
    text = """{"images": [{"id": "1", "file_name": "a.jpg"}], "categories": [{"id": 7, "name": null}],
        "annotations": [{"image_id": 1, "category_id": "7", "bbox": [1, 2, 30, 40], "keypoints": null}]}"""
    Path("coco.json").write_text(text)
    assert len(read_boxes(Path("coco.json"))[0].faces) == 1
    Path("coco.json").write_text(text.replace("null", '"person"', 1))
    with pytest.raises(FacecliError, match="denotes bodies"):
        read_boxes(Path("coco.json"))


def test_name_column_gives_labels_unless_it_holds_file_names():
    Path("list.csv").write_text("path,name\nx/a.jpg,Ann\n")
    assert collect_media([Path("list.csv")])[0].label == "Ann"
    Path("list.csv").write_text("path,name\nx/a.jpg,a.jpg\n")
    assert collect_media([Path("list.csv")])[0].label == ""


def test_first_data_line_is_not_skipped_as_title():
    Path("pairs.txt").write_text("Al B/1.jpg,Al B/2.jpg,1\nc.jpg d.jpg 0\n")
    assert [(pair.first, pair.same) for pair in read_pairs(Path("pairs.txt"))] == [
        ("Al B/1.jpg", True),
        ("c.jpg", False),
    ]
    Path("list.txt").write_text("Our photos\nshot.cr2\na.jpg\n")
    assert [item.path for item in collect_media([Path("list.txt")])] == ["shot.cr2", "a.jpg"]
