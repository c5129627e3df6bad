"""Import and export of XMP face regions."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.helpers import (
    BOX_COLUMNS,
    COLLINS_BOX,
    parse_box,
    read_rows,
    run_and_parse_csv,
    run_command,
    run_expecting_error,
    save_image,
    write_rows,
)
from tests.io.test_images import TRANSPOSE_BY_ORIENTATION
from tests.programs import find_program
from tests.xmp_samples import (
    COLLINS_AREA,
    build_microsoft_regions,
    build_mwg_item,
    build_mwg_regions,
    build_packet,
    export_rows,
    import_rows,
    read_values,
)

NAME = 'Zoë <b>&"李"'
MWG_REGIONS = """<m:Regions rdf:parseType="Resource"><m:RegionList><rdf:Bag>
<rdf:li><rdf:Description m:Name="Eileen" m:Type="Face">
<m:Area a:x="0.44" a:y="0.24" a:w="0.18" a:h="0.22"/></rdf:Description></rdf:li>
<rdf:li rdf:parseType="Resource"><m:Name>Rex</m:Name><m:Type>Pet</m:Type>
<m:Area a:x="0.8" a:y="0.8" a:w="0.1" a:h="0.1"/></rdf:li>
<rdf:li rdf:parseType="Resource"><m:Name>Far</m:Name><m:Area rdf:parseType="Resource">
<a:x>0.1</a:x><a:y>0.9</a:y><a:w>0.1</a:w><a:h>0.1</a:h></m:Area></rdf:li></rdf:Bag></m:RegionList></m:Regions>"""
MICROSOFT_REGIONS = """<MP:RegionInfo rdf:parseType="Resource"><MPRI:Regions><rdf:Bag>
<rdf:li MPReg:PersonDisplayName="Eileen" MPReg:Rectangle="0.35, 0.13, 0.18, 0.22"/>
</rdf:Bag></MPRI:Regions></MP:RegionInfo>"""


def save_oriented_photo(collins, orientation, suffix):
    upright = collins.crop((0, 0, 400, 240))
    exif = Image.Exif()
    exif[0x0112] = orientation
    return save_image(
        upright.transpose(TRANSPOSE_BY_ORIENTATION[orientation]) if orientation > 1 else upright,
        f"a.{suffix}",
        exif=exif.tobytes(),
    )


def get_stored_area(orientation):
    """Return the face's area in the stored pixels of `save_oriented_photo`, and their size."""
    mask = Image.new("L", (400, 240))
    mask.paste(255, COLLINS_BOX.tolist())
    mask = mask.transpose(TRANSPOSE_BY_ORIENTATION[orientation]) if orientation > 1 else mask
    left, top, right, bottom = np.divide(mask.getbbox(), mask.size * 2).tolist()
    return ((left + right) / 2, (top + bottom) / 2, right - left, bottom - top), mask.size


def assert_imports_collins():
    (row,) = import_rows()
    assert row["label"] == "Eileen"
    np.testing.assert_allclose(parse_box(row), COLLINS_BOX, atol=1)


@pytest.mark.parametrize(
    ("orientation", "suffix"), [*((number, "jpg") for number in range(1, 9)), (6, "tif"), (8, "png")]
)
def test_exported_area_refers_to_stored_pixels_and_round_trips(collins_image, orientation, suffix):
    path = save_oriented_photo(collins_image, orientation, suffix)
    content = Path(path).read_bytes()
    export_rows((path, COLLINS_BOX, NAME, "yes"))
    area = [float(*read_values(f"a:{key}", f"{path}.xmp")) for key in "xywh"]
    expected_area, stored_size = get_stored_area(orientation)
    np.testing.assert_allclose(area, expected_area, atol=0.003)
    assert read_values("d:w", f"{path}.xmp") == [str(stored_size[0])]
    if exiftool := find_program("exiftool"):
        (tags,) = json.loads(subprocess.check_output([exiftool, "-json", "-struct", "-n", f"{path}.xmp"]))
        (region,) = tags["RegionInfo"]["RegionList"]
        assert (region["Name"], region["Type"], [region["Area"][key] for key in "XYWH"]) == (NAME, "Face", area)
    (row,) = import_rows()
    np.testing.assert_allclose(parse_box(row), COLLINS_BOX, atol=0.01)
    assert row["label"] == NAME and Path(path).read_bytes() == content


@pytest.mark.parametrize("regions", [MWG_REGIONS, MICROSOFT_REGIONS, MWG_REGIONS + MICROSOFT_REGIONS])
@pytest.mark.parametrize("source", ["photo", "a.xmp", "a.jpg.xmp"])
def test_regions_are_imported_from_every_source_once(collins_image, regions, source):
    packet = build_packet(regions)
    save_image(collins_image, "a.jpg", **({"xmp": packet} if source == "photo" else {}))
    Path(source).write_bytes(packet)
    assert (
        import_rows() == import_rows()
        and [row["label"] for row in import_rows()] == ["Eileen", "Far"][: 1 + (MWG_REGIONS in regions)]
    )
    assert run_and_parse_csv("classify-faces", "a.jpg", "--labels", "imported.csv")[0]["label"] == "Eileen"


def test_import_preserves_file_layout_and_corrections(collins_image):
    save_image(collins_image, "a.jpg", xmp=build_packet(MWG_REGIONS))
    original = "\ufeffMy labels\r\nPath;Name;Note\r\nother.jpg;Ann;a, b\r\n"
    Path("imported.csv").write_bytes(original.encode())
    run_command("import-labels", "a.jpg", "--labels", "imported.csv")
    text = Path("imported.csv").read_bytes().decode()
    assert text.startswith("\ufeffMy labels\r\nPath;Name;Note;min_x;") and "\r\nother.jpg;Ann;a, b;" in text
    Path("imported.csv").write_bytes(corrected := text.replace(";yes;", ";no;").encode())
    assert "0 labels added" in run_command("import-labels", "a.jpg", "--labels", "imported.csv").stderr
    assert Path("imported.csv").read_bytes() == corrected


@pytest.mark.parametrize("row", ["a.jpg,Anna,", "a.jpg,Eileen,no", "a.jpg,,ignore"])
def test_import_never_overrides_typed_row(collins_image, row):
    save_image(collins_image, "a.jpg", xmp=build_packet(MICROSOFT_REGIONS))
    Path("imported.csv").write_text(f"path,label,verdict\n{row}\n")
    assert len(import_rows()) == 1


def test_import_uses_label_column_of_empty_file(collins_image):
    save_image(collins_image, "a.jpg", xmp=build_packet(MICROSOFT_REGIONS))
    Path("imported.csv").write_text("path,person\n")
    assert [row["person"] for row in import_rows()] == ["Eileen"]


def test_export_finds_moved_photos_by_digest(collins_image, hopper_image):
    save_image(collins_image, "people/Eileen/a.jpg")
    save_image(hopper_image, "people/Grace/a.jpg")
    run_command("classify-faces", "people", "--gallery", "people", "-o", "names.csv")
    os.rename("people/Eileen/a.jpg", "spare")
    os.replace("people/Grace/a.jpg", "people/Eileen/a.jpg")
    assert "it has changed since it was labeled" in run_command("export-labels", "names.csv").stderr
    assert [row["label"] for row in import_rows()] == ["Grace"] and not Path("imported.csv").unlink()
    os.renames("spare", "people/2020/b.jpg")
    run_command("export-labels", "names.csv", "--images", "people")
    assert [(row["path"], row["label"]) for row in import_rows()] == [
        ("people/2020/b.jpg", "Eileen"),
        ("people/Eileen/a.jpg", "Grace"),
    ]


def test_export_changes_only_the_regions_of_its_faces(collins_image):
    save_image(collins_image, "a.jpg")
    Path("a.jpg.xmp").write_bytes(build_packet(MWG_REGIONS, 'xmp:Rating="4"'))
    write_rows("labels.csv", ["path", "label"], [["a.jpg", "Collins"], ["gone.jpg", "Ann"]])
    assert "1 faces named in 1 sidecars, 1 photos had errors" in run_command("export-labels", "labels.csv").stderr
    first_export = Path("a.jpg.xmp").read_text()
    assert (
        all(text in first_export for text in ('xmp:Rating="4"', "<!-- comment -->", "Rex", "Far", "<?xpacket end"))
        and "Eileen" not in first_export
    )
    run_command("export-labels", "labels.csv")
    assert Path("a.jpg.xmp").read_text() == first_export and [row["label"] for row in import_rows()] == [
        "Collins",
        "Far",
    ]
    run_command(
        "export-labels",
        write_rows(
            "labels.csv", ["path", *BOX_COLUMNS, "label", "verdict"], [["a.jpg", *COLLINS_BOX, "Collins", "no"]]
        ),
    )
    assert "Collins" not in Path("a.jpg.xmp").read_text()


def test_damaged_sidecar_is_reported_and_unchanged(collins_image):
    save_image(collins_image, "a.jpg")
    Path("a.jpg.xmp").write_text("<x:xmpmeta")
    assert "its XMP is damaged" in run_command("import-labels", ".", "--labels", "labels.csv").stderr
    assert "no sidecar could be written" in run_expecting_error(
        "export-labels", write_rows("labels.csv", ["path", "label"], [["a.jpg", "Ann"]])
    )
    assert Path("a.jpg.xmp").read_text() == "<x:xmpmeta"


@pytest.mark.parametrize("orientation", [3, 6, 8])
@pytest.mark.parametrize("is_upright", [False, True])
def test_microsoft_region_is_located_under_either_convention(collins_image, orientation, is_upright):
    save_oriented_photo(collins_image, orientation, "jpg")
    area, _ = get_stored_area(1 if is_upright else orientation)
    Path("a.jpg.xmp").write_bytes(build_packet(build_microsoft_regions(("Eileen", area))))
    assert_imports_collins()
    export_rows(("a.jpg", COLLINS_BOX, "Collins", "yes"))
    assert read_values("MPReg:PersonDisplayName") == read_values("m:Name") == ["Collins"]


@pytest.mark.parametrize("size", [(400, 240), (800, 480), None])
def test_pixel_units_refer_to_applied_dimensions(collins_image, size):
    save_oriented_photo(collins_image, 1, "jpg")
    area = np.multiply(get_stored_area(1)[0], (size or (400, 240)) * 2)
    Path("a.xmp").write_bytes(build_packet(build_mwg_regions(build_mwg_item("Eileen", area, unit="pixel"), size=size)))
    assert_imports_collins()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_sidecar_is_read_in_every_unicode_encoding(collins_image, encoding):
    save_oriented_photo(collins_image, 1, "jpg")
    packet = build_packet(build_mwg_regions(build_mwg_item("Eileen", get_stored_area(1)[0])), 'xmp:Label="李"')
    Path("a.jpg.xmp").write_bytes(f"{packet.decode()}\r\n".encode(encoding))
    assert_imports_collins()
    export_rows(("a.jpg", COLLINS_BOX, "Collins", "yes"))
    assert "李" in Path("a.jpg.xmp").read_text("utf-8") and read_values("m:Name") == ["Collins"]


@pytest.mark.parametrize("attribute", ["", 'photoshop:SidecarForExtension="NEF"'])
def test_raw_sidecar_is_read_with_its_own_orientation(collins_image, attribute):
    save_oriented_photo(collins_image, 1, "jpg")
    Path("a.NEF").touch()
    area, size = get_stored_area(6)
    regions = build_mwg_regions(build_mwg_item("Eileen", area), size=size)
    Path("a.xmp").write_bytes(build_packet(regions, f'tiff:Orientation="6" xmp:Rating="4" {attribute}'))
    assert_imports_collins()
    export_rows(("a.jpg", (5, 5, 40, 40), "Bob", "yes"))
    assert read_values("m:Name") == ["Eileen", "Bob"]
    assert read_values("xmp:Rating") == ["4"] and not read_values("tiff:Orientation")


@pytest.mark.parametrize(
    ("area", "size", "attribute"),
    [
        (COLLINS_AREA, (600, 400), ""),
        ((0.8, 0.8, 0.2, 0.2), (512, 512), ""),
        (COLLINS_AREA, None, 'crs:HasCrop="True"'),
    ],
)
def test_raw_sidecar_with_other_framing_is_skipped(collins_image, area, size, attribute):
    save_image(collins_image, "a.jpg")
    Path("a.CR2").touch()
    Path("a.xmp").write_bytes(build_packet(build_mwg_regions(build_mwg_item("Bob", area), size=size), attribute))
    assert "do not fit" in run_command("import-labels", "a.jpg", "--labels", "labels.csv").stderr
    assert not read_rows("labels.csv")


def test_regions_without_face_or_box_are_reported(collins_image):
    items = [build_mwg_item("Eileen"), build_mwg_item("Far", (0.1, 0.9, 0.1, 0.1)), build_mwg_item("Out", (9, 9, 1, 1))]
    save_image(collins_image, "a.jpg", xmp=build_packet(build_mwg_regions(*items)))
    stderr = run_command("import-labels", "a.jpg", "--labels", "labels.csv").stderr
    assert "no face was found in the region of Far;" in stderr and "1 named regions are skipped" in stderr
    assert [row["label"] for row in read_rows("labels.csv")] == ["Eileen", "Far"]


def test_import_compares_names_by_identity_key(collins_image):
    save_image(collins_image, "a.jpg", xmp=build_packet(build_mwg_regions(build_mwg_item("Ann Lee"))))
    write_rows("imported.csv", ["path", "label", "verdict"], [["a.jpg", "ann\u00a0lee", "no"]])
    assert len(import_rows()) == 1


def test_import_keeps_rows_that_are_saved_while_it_reads_photos(collins_image, monkeypatch):
    def read_after_concurrent_save(path):
        write_rows("imported.csv", ["path", "label"], [["b.jpg", "Bob"]])
        return Path(path).read_bytes()

    save_image(collins_image, "a.jpg", xmp=build_packet(MICROSOFT_REGIONS))
    monkeypatch.setattr("facecli.labeling.xmp_sources.read_image_bytes", read_after_concurrent_save)
    monkeypatch.setattr("facecli.labeling.xmp_import._report_regions_without_faces", lambda rows: None)
    assert [row["label"] for row in import_rows()] == ["Bob", "Eileen"]


def test_import_and_export_use_first_spelling(collins_image):
    save_image(collins_image, "a.jpg")
    export_rows(("a.jpg", COLLINS_BOX, "Ann Lee", "yes"), ("a.jpg", (5, 5, 50, 50), "ann  lee", "yes"))
    assert read_values("m:Name") == ["Ann Lee"] * 2
    write_rows("imported.csv", ["path", "label"], [["b.jpg", "ANN LEE"]])
    assert [row["label"] for row in import_rows()] == ["ANN LEE"] * 3


def test_worker_processes_report_each_region_without_face(collins_image, monkeypatch):
    monkeypatch.setattr("facecli.labeling.xmp_import.DETECTION_CHUNK_SIZE", 1)
    monkeypatch.setattr("facecli.labeling.xmp_import.count_usable_cpus", lambda: 2)
    for name, area in {"Ann": COLLINS_AREA, "Bob": (0.1, 0.9, 0.1, 0.1), "Eve": COLLINS_AREA}.items():
        save_image(collins_image, f"{name}.jpg", xmp=build_packet(build_mwg_regions(build_mwg_item(name, area))))
    warning, _ = run_command("import-labels", ".", "--labels", "labels.csv").stderr.splitlines()
    assert "Bob.jpg: no face was found in the region of Bob;" in warning
