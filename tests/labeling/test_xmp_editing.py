"""`export-labels` edits XMP and preserves everything that it does not own."""

import io
import struct
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.sax.saxutils import escape, quoteattr

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from lxml import etree
from PIL import ExifTags, Image

from facecli.core import iou_and_nms
from facecli.labeling.xmp_export import export_regions
from tests.helpers import BOX_COLUMNS, COLLINS_BOX, run_command, save_image, write_rows
from tests.xmp_samples import (
    COLLINS_AREA,
    RDF_NAMESPACE,
    assert_valid_rdf,
    assert_valid_sidecar,
    build_keywords,
    build_microsoft_regions,
    build_mwg_item,
    build_mwg_regions,
    build_packet,
    export_rows,
    import_rows,
    read_values,
)

SIDECAR = Path("a.jpg.xmp")
CORNER_AREA = (0.9, 0.9, 0.1, 0.1)
CORNER_BOX = (435, 435, 486, 486)
DESCRIPTION = "<m:Description>at the launch</m:Description>"
BOTH_SCHEMAS = build_mwg_regions(build_mwg_item("Eileen", fields=DESCRIPTION)) + build_microsoft_regions(
    ("Eileen", COLLINS_AREA)
)


@pytest.fixture(autouse=True)
def _save_photo(_use_temporary_working_directory, collins_image):
    save_image(collins_image, "a.jpg")


def test_new_sidecar_starts_from_embedded_xmp_and_stem_sidecar(collins_image):
    embedded_regions = build_mwg_regions(build_mwg_item("Old"), build_mwg_item("Rex", CORNER_AREA, region_type="Pet"))
    save_image(
        collins_image,
        "a.jpg",
        xmp=build_packet(embedded_regions + build_keywords("a", "b"), 'xmp:Rating="1" xmp:Label="Red"'),
    )
    Path("a.xmp").write_bytes(stem_sidecar := build_packet(BOTH_SCHEMAS + build_keywords("b", "c"), 'xmp:Rating="4"'))
    export_rows(("a.jpg", (5, 5, 50, 50), "Bob", "yes"))
    assert read_values("m:Name") == ["Eileen", "Rex", "Bob"]
    assert read_values("MPReg:PersonDisplayName") == ["Eileen", "Bob"]
    assert read_values("dc:subject") == ["b", "c", "a"]
    assert read_values("xmp:Rating") + read_values("xmp:Label") == ["4", "Red"]
    assert read_values("m:Description") == ["at the launch"] and Path("a.xmp").read_bytes() == stem_sidecar
    assert_valid_sidecar()


def test_new_sidecar_includes_iptc_and_exif_descriptions(collins_image):
    exif = Image.Exif()
    exif[ExifTags.Base.Artist] = "Zoë".encode()
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.UserComment: b"ASCII\0\0\0scanned"}
    collins_image.save(stream := io.BytesIO(), "JPEG", exif=exif)
    datasets = b"".join(b"\x1c\x02\x19" + struct.pack(">H", len(word)) + word for word in (b"beach", b"caf\xe9s"))
    resource = b"Photoshop 3.0\x008BIM\x04\x04\0\0" + struct.pack(">I", len(datasets)) + datasets
    segment = b"\xff\xed" + struct.pack(">H", len(resource) + 2) + resource
    Path("a.jpg").write_bytes(stream.getvalue()[:2] + segment + stream.getvalue()[2:])
    export_rows(("a.jpg", COLLINS_BOX, "Eileen", "yes"))
    assert read_values("dc:subject") == ["beach", "cafés"] and read_values("dc:creator") == ["Zoë"]
    assert read_values("exif:UserComment") == ["scanned"]
    assert_valid_sidecar()


@pytest.mark.parametrize("content", [b"", build_packet(attributes='xmp:Rating="4"')])
def test_sidecar_without_regions_inherits_embedded_regions(collins_image, content):
    save_image(collins_image, "a.jpg", xmp=build_packet(BOTH_SCHEMAS))
    SIDECAR.write_bytes(content)
    export_rows(("a.jpg", CORNER_BOX, "Bob", "yes"))
    assert read_values("m:Name") == read_values("MPReg:PersonDisplayName") == ["Eileen", "Bob"]


@pytest.mark.parametrize(("name", "verdict"), [("", "ignore"), ("Bob", "no"), ("unknown", "yes"), ("EILEEN", "yes")])
def test_rows_that_confirm_no_other_name_leave_sidecar_unchanged(name, verdict):
    SIDECAR.write_bytes(content := build_packet(BOTH_SCHEMAS))
    export_rows(("a.jpg", COLLINS_BOX, name, verdict))
    assert SIDECAR.read_bytes() == content


def test_unedited_round_trip_leaves_overlapping_regions_unchanged():
    items = [build_mwg_item("Eileen", fields=DESCRIPTION), build_mwg_item("Bob", (0.48, 0.24, 0.18, 0.22))]
    SIDECAR.write_bytes(content := build_packet(build_mwg_regions(*items, build_mwg_item("Duplicate"))))
    assert len(import_rows()) == 3
    assert "Warning" not in run_command("export-labels", "imported.csv").stderr
    assert SIDECAR.read_bytes() == content


def test_prediction_names_only_unnamed_faces():
    SIDECAR.write_bytes(build_packet(BOTH_SCHEMAS))
    lines = [["a.jpg", *COLLINS_BOX, "Ann", 1.0], ["a.jpg", *CORNER_BOX, "Bob", 0.7]]
    stderr = run_command(
        "export-labels", write_rows("names.csv", ["path", *BOX_COLUMNS, "label", "score"], lines)
    ).stderr
    assert "a face stays Eileen, because the name Ann is not confirmed" in stderr and "1 faces named" in stderr
    assert read_values("m:Name") == read_values("MPReg:PersonDisplayName") == ["Eileen", "Bob"]


@pytest.mark.parametrize(
    ("name", "verdict", "expected_names", "message"),
    [("Ann", "yes", ["Ann"], "Eileen is replaced by Ann"), ("eileen", "no", [], "Eileen is removed")],
)
def test_changed_name_is_reported_and_applies_to_both_schemas(name, verdict, expected_names, message):
    SIDECAR.write_bytes(build_packet(BOTH_SCHEMAS))
    assert export_rows(("a.jpg", COLLINS_BOX, name, verdict)).count(message) == 1
    assert read_values("m:Name") == read_values("MPReg:PersonDisplayName") == expected_names
    assert read_values("m:Description") == ["at the launch"] and read_values("a:x") == ["0.44"]
    assert_valid_sidecar()


def test_named_regions_precede_unnamed_regions():
    SIDECAR.write_bytes(build_packet(build_mwg_regions(build_mwg_item("", CORNER_AREA), build_mwg_item(""))))
    export_rows(("a.jpg", COLLINS_BOX, "Ann", "yes"), ("a.jpg", (5, 5, 50, 50), "Bob", "yes"))
    assert read_values("m:Name") == ["Ann", "Bob"] and read_values("a:x")[::2] == ["0.44", "0.9"]


@pytest.mark.parametrize(
    "regions",
    [
        "<m:Regions/>",
        '<m:Regions other:Note="x"/>',
        '<m:Regions rdf:parseType="Resource"><m:AppliedToDimensions d:w="512" d:h="512" d:unit="pixel"/></m:Regions>',
        '<m:Regions><rdf:Description><m:AppliedToDimensions d:w="0"/><m:RegionList/></rdf:Description></m:Regions>',
        build_mwg_regions(build_mwg_item("Eileen"), size=None),
        '<m:Regions rdf:parseType="Resource"/>' + build_mwg_regions(build_mwg_item("Eileen")),
        '<MP:RegionInfo rdf:parseType="Resource"/>',
    ],
)
def test_incomplete_region_list_is_completed(regions):
    SIDECAR.write_bytes(build_packet(regions))
    export_rows(("a.jpg", COLLINS_BOX, "Ann", "yes"))
    assert read_values("m:Name") == ["Ann"] and read_values("d:w") == read_values("d:h") == ["512"]
    assert_valid_sidecar()


@pytest.mark.parametrize(("path", "name"), [("b.jpg", "A\ufffe"), ("b.jpg", "A\x01"), (f"{'b' * 249}.jpg", "Bob")])
def test_failed_photo_gives_one_line_and_other_photos_finish(collins_image, path, name):
    save_image(collins_image, path)
    warning, summary = export_rows((path, COLLINS_BOX, name, "yes"), ("a.jpg", COLLINS_BOX, "Ann", "yes")).splitlines()
    assert f"{path}.xmp" in warning and summary == "1 faces named in 1 sidecars, 1 photos had errors"
    assert {file.name for file in Path().iterdir()} == {"a.jpg", "a.jpg.xmp", "labels.csv", path}


@pytest.mark.parametrize("path", [f"{'b' * 247}.jpg", f"{'李' * 82}.jpg"])
def test_longest_possible_sidecar_name_is_written(collins_image, path):
    export_rows((save_image(collins_image, path), COLLINS_BOX, "Ann", "yes"))
    assert read_values("m:Name", f"{path}.xmp") == ["Ann"]


def test_box_outside_image_is_reported_and_not_written():
    assert "matches no face" in export_rows(("a.jpg", (600, 600, 700, 700), "Ann", "yes"))
    assert not SIDECAR.exists()


def test_second_export_of_many_regions_makes_linear_number_of_comparisons(monkeypatch):
    def count_calls(first, second):
        pair_counts.append(len(first) * len(second))
        return compute_iou(first, second)

    corners = [(25 * column, 30 * row) for column in range(20) for row in range(15)]
    label_rows = [("a.jpg", (x, y, x + 10, y + 10), f"P{x}-{y}", "yes") for x, y in corners]
    export_rows(*label_rows)
    content = SIDECAR.read_bytes()
    pair_counts = []
    compute_iou = iou_and_nms.compute_iou
    monkeypatch.setattr(iou_and_nms, "compute_iou", count_calls)
    export_rows(*label_rows)
    assert SIDECAR.read_bytes() == content and len(read_values("m:Name")) == 300
    assert 0 < len(pair_counts) <= 2 * 300 and sum(pair_counts) <= 20 * 300


def test_concurrent_exports_lose_no_region():
    tables = [
        Path(
            write_rows(
                f"{index}.csv",
                ["path", *BOX_COLUMNS, "label"],
                [["a.jpg", 30 * index, 0, 30 * index + 20, 20, f"P{index}"]],
            )
        )
        for index in range(16)
    ]
    with ThreadPoolExecutor(8) as executor:
        list(executor.map(export_regions, tables, [None] * 16))
    assert sorted(read_values("m:Name")) == sorted(f"P{index}" for index in range(16))


TEXT = st.text("aZ é李<>&\"'\n😀", min_size=1, max_size=8).filter(str.strip)


@st.composite
def draw_foreign_fields(draw, depth=2):
    """Return fields of an unknown namespace: simple values, arrays and nested structures, with comments."""
    fields = []
    for index in range(draw(st.integers(0, 3))):
        text = draw(TEXT)
        tag = f"other:Field{index}"
        forms = [
            f"<{tag}>{escape(text)}</{tag}><!-- note -->",
            f"<{tag} other:Inner={quoteattr(text)}/>",
            f'<{tag}><rdf:Alt><rdf:li xml:lang="de">{escape(text)}</rdf:li></rdf:Alt></{tag}>',
            f"<{tag}><rdf:Seq><rdf:li>{escape(text)}</rdf:li><rdf:li>b</rdf:li></rdf:Seq></{tag}>",
        ]
        if depth and draw(st.booleans()):
            forms = [f'<{tag} rdf:parseType="Resource">{draw(draw_foreign_fields(depth - 1))}</{tag}>']
        fields.append(draw(st.sampled_from(forms)))
    return "".join(fields)


def flatten_values(node, path=()):
    """Return (path, value) for each value below `node`, whichever RDF form it has."""
    if node.tag is etree.Comment:
        return [((*path, "comment"), node.text)]
    name = etree.QName(node).localname
    path = path if node.tag == f"{{{RDF_NAMESPACE}}}Description" else (*path, name)
    values = [((*path, etree.QName(key).localname), text) for key, text in node.items() if RDF_NAMESPACE not in key]
    values += [(path, node.text)] if (node.text or "").strip() else []
    return values + [value for child in node for value in flatten_values(child, path)]


def summarize_packet(content):
    """Return the values outside the MWG list, in order, and the multiset of its regions' values."""
    root = etree.fromstring(content)
    items = root.xpath("//*[local-name() = 'RegionList']/*/*")
    regions = Counter(tuple(sorted(flatten_values(item))) for item in items)
    for item in items:
        item.getparent().remove(item)
    return flatten_values(root), regions


@settings(
    max_examples=60, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow]
)
@given(
    foreign_fields=draw_foreign_fields(),
    regions=st.lists(
        st.tuples(
            st.sampled_from(["", "Ann", "Bob"]),
            st.sampled_from(["Face", "Pet"]),
            draw_foreign_fields(1),
            st.sampled_from(["absent", "yes", "no", "ignore"]),
        ),
        max_size=5,
    ),
    encoding=st.sampled_from(["utf-8", "utf-16"]),
)
def test_export_changes_only_names_of_edited_regions(foreign_fields, regions, encoding):
    original_items = []
    expected_items = []
    label_rows = [("a.jpg", (0, 0, 9, 9), "", "ignore")]
    for index, (name, region_type, fields, verdict) in enumerate(regions):
        area = ((index + 0.5) / 8, 0.5, 0.125, 0.125)
        expected_name = name
        if region_type == "Face" and verdict != "absent":
            label_rows.append(("a.jpg", (64 * index, 224, 64 * index + 64, 288), "Ann", verdict))
            if verdict == "yes":
                expected_name = "Ann"
            elif (verdict, name) == ("no", "Ann"):
                expected_name = ""
        original_items.append(build_mwg_item(name, area, fields, region_type=region_type))
        expected_items.append(build_mwg_item(expected_name, area, fields, region_type=region_type))
    original, expected = (
        build_packet(foreign_fields + build_mwg_regions(*items), 'xmp:Rating="4"')
        for items in (original_items, expected_items)
    )
    SIDECAR.write_bytes(encoded := original.decode().encode(encoding))
    export_rows(*label_rows)
    content = SIDECAR.read_bytes()
    assert summarize_packet(content) == summarize_packet(expected)
    assert_valid_rdf(etree.fromstring(content))
    assert content == encoded or original != expected
    export_rows(*label_rows)
    assert SIDECAR.read_bytes() == content
