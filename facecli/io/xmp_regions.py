"""Face regions in XMP, in the schemas of the Metadata Working Group (MWG) and of Microsoft.

An area is (center x, center y, width, height), as fractions of the image before its EXIF orientation is applied.
"""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from facecli.core import boxes
from facecli.core.records import Boxes
from facecli.core.transforms import Size
from facecli.io import xmp
from facecli.io.image_decoding import EXIF_ORIENTATION_AXES
from facecli.io.tables import parse_number
from facecli.io.xmp import Element, XmpDocument

type Area = tuple[float, ...]


@dataclass(frozen=True)
class ImageGeometry:
    """The transform between areas and boxes in the pixels of the upright image."""

    upright_size: Size
    orientation: int

    @property
    def stored_size(self) -> Size:
        return self.upright_size[::-1] if self.orientation > 4 else self.upright_size

    def convert_to_boxes(self, areas: Sequence[Area]) -> Boxes:
        """Return the boxes of N `areas`, shape (N, 4)."""
        transform = np.array(EXIF_ORIENTATION_AXES[self.orientation]).T
        values = np.reshape(areas, (-1, 4))
        centers = (values[:, :2] - 0.5) @ transform + 0.5
        return boxes.cxcywh_to_xyxy(
            centers * self.upright_size - 0.5, values[:, 2:] @ abs(transform) * self.upright_size
        )

    def convert_to_area(self, box: Sequence[float]) -> Area:
        """Return the area of the part of `box` that is inside the image."""
        transform = np.array(EXIF_ORIENTATION_AXES[self.orientation])
        clipped = ((np.array(box) + 0.5) / (self.upright_size * 2)).clip(0, 1)
        return (
            *(boxes.get_box_centers(clipped) - 0.5) @ transform + 0.5,
            *boxes.get_box_sizes(clipped) @ abs(transform),
        )


@dataclass(frozen=True, eq=False)
class Region:
    """One item of a region list."""

    schema: RegionSchema
    item: Element
    area: Area | None  # None for a point, and for coordinates that are missing or outside the image
    is_face: bool = True

    @property
    def name(self) -> str:
        return xmp.get_field_text(self.item, self.schema.name_field)

    def set_name(self, name: str) -> None:
        """Replace the name, or remove it if `name` is empty. The other fields are unchanged."""
        xmp.set_field_text(self.item, self.schema.name_field, name)

    def remove(self) -> None:
        self.item.getparent().remove(self.item)


class RegionSchema(Protocol):
    """The operations on one schema's region list. `MWG` and `MICROSOFT` implement it."""

    root_property: str
    list_field: str
    name_field: str

    def parse_item(self, item: Element, reference_size: Size) -> Region:
        """Parse `item`, whose pixel coordinates refer to an image of `reference_size`."""

    def write_area(self, item: Element, area: Area) -> None:
        """Add the fields of a face at `area` to the new `item`."""

    def list_items(self, document: XmpDocument) -> list[Element]:
        roots = document.find_properties(self.root_property)
        return [item for root in roots for item in xmp.list_array_items(xmp.find_field(root, self.list_field))]

    def read_regions(self, document: XmpDocument, stored_size: Size) -> list[Region]:
        reference_size = get_applied_size(document) or stored_size
        return [self.parse_item(item, reference_size) for item in self.list_items(document)]

    def ensure_list(self, document: XmpDocument) -> Element:
        """Return the array of regions, after adding whichever of its ancestors are missing."""
        roots = document.find_properties(self.root_property)
        root = roots[0] if roots else document.add_property(self.root_property, xmp.STRUCT_ATTRIBUTES)
        return xmp.ensure_array(xmp.ensure_field(root, self.list_field))

    def add_regions(self, document: XmpDocument, named_areas: Sequence[tuple[str, Area]]) -> list[Region]:
        if not named_areas:
            return []
        array = self.ensure_list(document)
        regions = []
        for name, area in named_areas:
            region = Region(self, xmp.add_element(array, "rdf:li", xmp.STRUCT_ATTRIBUTES), area)
            region.set_name(name)
            self.write_area(region.item, area)
            regions.append(region)
        return regions

    def extend_list(self, document: XmpDocument, source: XmpDocument) -> None:
        """Append the regions of `source`, with all their fields, to a list that `document` already has."""
        if document.find_properties(self.root_property) and (items := self.list_items(source)):
            self.ensure_list(document).extend(map(copy.deepcopy, items))


class MwgSchema(RegionSchema):
    root_property = "mwg-rs:Regions"
    list_field = "mwg-rs:RegionList"
    name_field = "mwg-rs:Name"

    def parse_item(self, item: Element, reference_size: Size) -> Region:
        is_face = xmp.get_field_text(item, "mwg-rs:Type").casefold() in ("face", "")
        struct = xmp.find_field(item, "mwg-rs:Area")
        if struct is None:
            return Region(self, item, None, is_face)
        x, y, width, height, diameter = (parse_number(xmp.get_field_text(struct, f"stArea:{key}")) for key in "xywhd")
        is_in_pixels = xmp.get_field_text(struct, "stArea:unit").casefold() == "pixel"
        if diameter and not (width and height):  # a normalized diameter is a fraction of the shorter side
            width, height = (diameter * (1 if is_in_pixels else min(reference_size) / side) for side in reference_size)
        values = [x, y, width, height]
        if is_in_pixels:
            values = [value and value / side for value, side in zip(values, reference_size * 2, strict=True)]
        return Region(self, item, _validate_area(values), is_face)

    def write_area(self, item: Element, area: Area) -> None:
        xmp.set_field_text(item, "mwg-rs:Type", "Face")
        coordinates = {f"stArea:{key}": f"{value:.6f}" for key, value in zip("xywh", area, strict=True)}
        xmp.add_element(item, "mwg-rs:Area", coordinates | {"stArea:unit": "normalized"})


class MicrosoftSchema(RegionSchema):
    root_property = "MP:RegionInfo"
    list_field = "MPRI:Regions"
    name_field = "MPReg:PersonDisplayName"

    def parse_item(self, item: Element, reference_size: Size) -> Region:
        match [parse_number(part) for part in xmp.get_field_text(item, "MPReg:Rectangle").split(",")]:
            case [float(left), float(top), float(width), float(height)]:
                return Region(self, item, _validate_area([left + width / 2, top + height / 2, width, height]))
        return Region(self, item, None)

    def write_area(self, item: Element, area: Area) -> None:
        x, y, width, height = area
        rectangle = (max(x - width / 2, 0), max(y - height / 2, 0), width, height)
        xmp.set_field_text(item, "MPReg:Rectangle", ", ".join(f"{value:.6f}" for value in rectangle))


MWG = MwgSchema()
MICROSOFT = MicrosoftSchema()
SCHEMAS: tuple[RegionSchema, ...] = (MWG, MICROSOFT)


def get_applied_size(document: XmpDocument) -> Size | None:
    """Return MWG's AppliedToDimensions: the size of the image in which the regions were marked."""
    for root in document.find_properties(MWG.root_property):
        if (struct := xmp.find_field(root, "mwg-rs:AppliedToDimensions")) is not None:
            width, height = (parse_number(xmp.get_field_text(struct, f"stDim:{key}")) or 0 for key in "wh")
            if min(width, height) >= 1:
                return round(width), round(height)
    return None


def repair_region_lists(document: XmpDocument, stored_size: Size) -> None:
    """Merge duplicate region properties, which Exiv2 rejects, and add the AppliedToDimensions that Immich requires."""
    for schema in SCHEMAS:
        roots = document.find_properties(schema.root_property)
        for duplicate in roots[1:]:
            xmp.merge_struct(roots[0], duplicate)
    if MWG.list_items(document) and get_applied_size(document) is None:
        struct = xmp.ensure_field(document.find_properties(MWG.root_property)[0], "mwg-rs:AppliedToDimensions")
        for key, value in zip(("w", "h", "unit"), (*stored_size, "pixel"), strict=True):
            xmp.set_field_text(struct, f"stDim:{key}", str(value))


def reorder_edited_regions(document: XmpDocument, edited_regions: Iterable[Region]) -> None:
    """Move `edited_regions` so that named ones precede unnamed ones: digiKam stops at an unnamed MWG region."""
    edited_items = {region.item for region in edited_regions}
    first_unnamed = None
    for item in MWG.list_items(document):
        if xmp.get_field_text(item, MWG.name_field):
            if item in edited_items and first_unnamed is not None:
                first_unnamed.addprevious(item)
        elif item in edited_items:
            item.getparent().append(item)
        elif first_unnamed is None:
            first_unnamed = item


def _validate_area(values: Sequence[float | None]) -> Area | None:
    area = tuple(value for value in values if value is not None)
    is_valid = len(area) == 4 and all(0 <= value <= 1 for value in area[:2]) and all(0 < side <= 2 for side in area[2:])
    return area if is_valid else None
