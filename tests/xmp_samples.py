"""Builders of XMP packets, and a reader of them that is independent of facecli's."""

import subprocess
from pathlib import Path

from lxml import etree

from tests.helpers import BOX_COLUMNS, read_rows, run_command, write_rows
from tests.programs import find_program

NAMESPACES = {
    "xmp": "http://ns.adobe.com/xap/1.0/",
    "dc": "http://purl.org/dc/elements/1.1/",
    "tiff": "http://ns.adobe.com/tiff/1.0/",
    "exif": "http://ns.adobe.com/exif/1.0/",
    "photoshop": "http://ns.adobe.com/photoshop/1.0/",
    "crs": "http://ns.adobe.com/camera-raw-settings/1.0/",
    "other": "http://example.com/other/",
    "m": "http://www.metadataworkinggroup.com/schemas/regions/",
    "a": "http://ns.adobe.com/xmp/sType/Area#",
    "d": "http://ns.adobe.com/xap/1.0/sType/Dimensions#",
    "MP": "http://ns.microsoft.com/photo/1.2/",
    "MPRI": "http://ns.microsoft.com/photo/1.2/t/RegionInfo#",
    "MPReg": "http://ns.microsoft.com/photo/1.2/t/Region#",
}
RDF_NAMESPACE = "http://www.w3.org/1999/02/22-rdf-syntax-ns#"
COLLINS_AREA = (0.44, 0.24, 0.18, 0.22)


def build_packet(properties="", attributes=""):
    declarations = " ".join(f'xmlns:{prefix}="{uri}"' for prefix, uri in NAMESPACES.items())
    return f"""<?xpacket begin="" id="W5M0MpCehiHzreSzNTczkc9d"?><x:xmpmeta xmlns:x="adobe:ns:meta/">
<rdf:RDF xmlns:rdf="{RDF_NAMESPACE}"><!-- comment -->
<rdf:Description rdf:about="" {declarations} {attributes}>{properties}</rdf:Description>
</rdf:RDF></x:xmpmeta><?xpacket end="w"?>""".encode()


def build_mwg_item(name, area=COLLINS_AREA, fields="", unit="normalized", region_type="Face"):
    coordinates = " ".join(f'a:{key}="{value}"' for key, value in zip("xywh", area, strict=True))
    name_attribute = f'm:Name="{name}"' if name else ""
    return f"""<rdf:li><rdf:Description {name_attribute} m:Type="{region_type}">{fields}
<m:Area {coordinates} a:unit="{unit}"/></rdf:Description></rdf:li>"""


def build_mwg_regions(*items, size=(512, 512)):
    dimensions = f'<m:AppliedToDimensions d:w="{size[0]}" d:h="{size[1]}" d:unit="pixel"/>' if size else ""
    return f"""<m:Regions rdf:parseType="Resource">{dimensions}
<m:RegionList><rdf:Bag>{"".join(items)}</rdf:Bag></m:RegionList></m:Regions>"""


def build_microsoft_regions(*named_areas):
    items = "".join(
        f'<rdf:li MPReg:PersonDisplayName="{name}" MPReg:Rectangle="{x - w / 2}, {y - h / 2}, {w}, {h}"/>'
        for name, (x, y, w, h) in named_areas
    )
    return f"""<MP:RegionInfo rdf:parseType="Resource">
<MPRI:Regions><rdf:Bag>{items}</rdf:Bag></MPRI:Regions></MP:RegionInfo>"""


def build_keywords(*keywords):
    return f"<dc:subject><rdf:Bag>{''.join(f'<rdf:li>{word}</rdf:li>' for word in keywords)}</rdf:Bag></dc:subject>"


def read_values(name, path="a.jpg.xmp"):
    """Return every value of the property or field `name`, in document order."""
    query = f"//@{name} | //{name}//text()[normalize-space()]"
    return list(map(str, etree.fromstring(Path(path).read_bytes()).xpath(query, namespaces=NAMESPACES)))


def assert_valid_sidecar(path="a.jpg.xmp"):
    """Check the RDF rules that an edit could break, and ask Exiv2 and ExifTool where they are installed."""
    root = etree.fromstring(Path(path).read_bytes())
    assert_valid_rdf(root)
    if exiv2 := find_program("exiv2"):
        result = subprocess.run([exiv2, "-px", path], capture_output=True, text=True, check=True)
        assert not result.stderr and "RegionList[1]" in result.stdout
    if exiftool := find_program("exiftool"):
        assert not subprocess.check_output([exiftool, "-a", "-Warning", "-Error", path])


def assert_valid_rdf(root):
    declarations = {declaration for _, declaration in etree.iterwalk(root, events=("start-ns",))}
    assert len(declarations) == len({uri for _, uri in declarations})
    namespaces = {"rdf": RDF_NAMESPACE}
    fields = "(*|@*)[namespace-uri() != $rdf]"
    top_level_names = [
        getattr(node, "attrname", None) or node.tag
        for description in root.xpath("//rdf:RDF/*", namespaces=namespaces)
        for node in description.xpath(fields, rdf=RDF_NAMESPACE)
    ]
    assert len(top_level_names) == len(set(top_level_names))
    for element in root.xpath("//rdf:RDF/*//*[not(self::rdf:Description)]", namespaces=namespaces):
        has_attribute_fields = any("XML/1998" not in key and RDF_NAMESPACE not in key for key in element.attrib)
        has_element_fields = any(RDF_NAMESPACE not in child.tag for child in element.iterchildren(etree.Element))
        assert not (has_attribute_fields and len(element))
        assert not has_element_fields or element.get(f"{{{RDF_NAMESPACE}}}parseType") == "Resource"


def export_rows(*label_rows, status=0):
    """Export rows of (path, box, label, verdict), and return the standard error."""
    lines = [[path, *box, name, verdict] for path, box, name, verdict in label_rows]
    return run_command(
        "export-labels", write_rows("labels.csv", ["path", *BOX_COLUMNS, "label", "verdict"], lines), status=status
    ).stderr


def import_rows():
    run_command("import-labels", ".", "--labels", "imported.csv")
    return read_rows("imported.csv")
