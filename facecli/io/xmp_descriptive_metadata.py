"""Convert a photo's descriptive IPTC and EXIF fields to XMP.

digiKam treats these fields as deleted when the photo has a sidecar that lacks them.
"""

from contextlib import suppress

from PIL import ExifTags, Image, IptcImagePlugin

from facecli.io.xmp import INVALID_XML_CHARACTER, XmpDocument

IPTC_APPLICATION_RECORD = 2
# XMP property: its array type, its IPTC dataset, and the EXIF tag that is used if that dataset is missing.
PROPERTY_SOURCES = {
    "dc:title": ("Alt", 5, None),
    "dc:subject": ("Bag", 25, None),
    "dc:creator": ("Seq", 80, ExifTags.Base.Artist),
    "dc:rights": ("Alt", 116, ExifTags.Base.Copyright),
    "dc:description": ("Alt", 120, ExifTags.Base.ImageDescription),
    "photoshop:Urgency": ("", 10, None),
    "photoshop:Category": ("", 15, None),
    "photoshop:SupplementalCategories": ("Bag", 20, None),
    "photoshop:Instructions": ("", 40, None),
    "photoshop:AuthorsPosition": ("", 85, None),
    "photoshop:City": ("", 90, None),
    "photoshop:State": ("", 95, None),
    "photoshop:Country": ("", 101, None),
    "photoshop:TransmissionReference": ("", 103, None),
    "photoshop:Headline": ("", 105, None),
    "photoshop:Credit": ("", 110, None),
    "photoshop:Source": ("", 115, None),
    "photoshop:CaptionWriter": ("", 122, None),
    "Iptc4xmpCore:Location": ("", 92, None),
    "Iptc4xmpCore:CountryCode": ("", 100, None),
}


def convert_descriptive_metadata(image: Image.Image) -> XmpDocument:
    """Return the fields of `image` in `PROPERTY_SOURCES`, and its comment. Damaged metadata counts as missing."""
    datasets: dict[tuple[int, int], bytes | list[bytes]] = {}
    exif = Image.Exif()
    user_comment = ""
    with suppress(Exception):  # Pillow raises many exception types for damaged metadata
        datasets = IptcImagePlugin.getiptcinfo(image) or {}  # type: ignore[arg-type]
    with suppress(Exception):
        exif = image.getexif()
        user_comment = _decode_user_comment(exif)
    document = XmpDocument()
    if user_comment:
        document.add_text_property("exif:UserComment", "Alt", [user_comment])
    for name, (array_type, dataset, exif_tag) in PROPERTY_SOURCES.items():
        value = datasets.get((IPTC_APPLICATION_RECORD, dataset)) or (exif_tag and exif.get(exif_tag))
        if isinstance(value, str):
            value = value.encode("latin-1", "replace")  # undo Pillow's decoding of EXIF text
        items = value if isinstance(value, list) else [value]
        if texts := [text for item in items if isinstance(item, bytes) and (text := _decode_text(item))]:
            document.add_text_property(name, array_type, texts)
    return document


def _decode_user_comment(exif: Image.Exif) -> str:
    """Return EXIF's UserComment, whose first 8 bytes name its encoding."""
    value = exif.get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.UserComment, b"")
    if value.startswith(b"UNICODE"):
        return _decode_text(value[8:].decode("utf-16-le" if exif.endian == "<" else "utf-16-be").encode())
    return _decode_text(value[8:]) if value.startswith(b"ASCII") else ""


def _decode_text(value: bytes) -> str:
    """Decode `value` as the MWG guidelines specify: as UTF-8 if it is valid UTF-8, else as a legacy encoding."""
    try:
        text = value.decode()
    except UnicodeDecodeError:
        text = value.decode("cp1252", "replace")
    return INVALID_XML_CHARACTER.sub("", text).strip()
