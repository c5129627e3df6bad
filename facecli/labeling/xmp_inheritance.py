"""Carry a photo's existing metadata into PHOTO.jpg.xmp, which photo managers read in place of the other sources."""

from facecli.io.xmp import XmpDocument, qualify_name
from facecli.io.xmp_descriptive_metadata import convert_descriptive_metadata
from facecli.io.xmp_regions import MWG, SCHEMAS, repair_region_lists
from facecli.labeling.box_matching import match_one_to_one
from facecli.labeling.xmp_sources import ImageStemIndex, TaggedFace, TaggedPhoto, XmpSource

REGION_PROPERTIES = tuple(qualify_name(schema.root_property) for schema in SCHEMAS)
# Namespaces and properties that describe one image file's pixels, and do not apply to another image of the capture.
FILE_SPECIFIC_PREFIXES = (
    *REGION_PROPERTIES,
    *map(qualify_name, ("tiff:", "crs:", "darktable:", "acdsee-rs:", "dc:format", "photoshop:SidecarForExtension")),
    *map(qualify_name, ("exif:PixelXDimension", "exif:PixelYDimension")),
)


def build_sidecar(photo: TaggedPhoto, stem_index: ImageStemIndex) -> XmpDocument:
    """Return the union of the photo's other sidecars, its embedded XMP, and its descriptive IPTC and EXIF fields."""
    document = XmpDocument()
    for source in photo.read_sources(stem_index):
        _merge_regions(document, photo, source)
        document.merge_properties(source.document, _is_file_independent if source.is_shared else bool)
    document.merge_properties(convert_descriptive_metadata(photo.image))
    return document


def inherit_regions(document: XmpDocument, photo: TaggedPhoto, stem_index: ImageStemIndex) -> None:
    """Copy the embedded regions into an existing sidecar that has no MWG list: a new list would hide them in Immich."""
    if not document.find_properties(MWG.root_property):
        for source in photo.read_sources(stem_index):
            if source.path == photo.path:
                _merge_regions(document, photo, source)


def _is_file_independent(tag: str) -> bool:
    return not tag.startswith(FILE_SPECIFIC_PREFIXES)


def _merge_regions(document: XmpDocument, photo: TaggedPhoto, source: XmpSource) -> None:
    """Add the regions of `source`, which is modified, to `document`, whose names have precedence."""
    if source.is_shared:
        shared_faces = photo.locate_shared_faces(source)
        source = XmpSource(source.path, XmpDocument())
        MWG.add_regions(
            source.document, [(face.name, photo.geometry.convert_to_area(face.box)) for face in shared_faces]
        )
    repair_region_lists(source.document, photo.geometry.stored_size)
    if faces := photo.locate_faces(document):
        source_faces = photo.locate_faces(source.document)
        assignment = match_one_to_one([face.box for face in source_faces], [face.box for face in faces])
        for source_index, index in assignment.items():
            _merge_face(faces[index], source_faces[source_index])
    for schema in SCHEMAS:
        schema.extend_list(document, source.document)
    document.merge_properties(source.document, REGION_PROPERTIES.__contains__)


def _merge_face(face: TaggedFace, source_face: TaggedFace) -> None:
    """Give both the same name, and remove each region of `source_face` in a schema that `face` already has."""
    if not face.name and source_face.name:
        for region in face.regions:
            region.set_name(source_face.name)
    schemas = [region.schema for region in face.regions]
    for region in source_face.regions:
        if region.schema in schemas:
            region.remove()
        else:
            region.set_name(face.name)
