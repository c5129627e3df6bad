"""Find the XMP packets that describe a photo, and locate their face regions in the upright image."""

import logging
import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from facecli.core.cache_keys import compute_digest
from facecli.core.errors import UnreadableMediaError
from facecli.core.identity import is_identity_name
from facecli.core.labels import find_face
from facecli.core.records import Array, Faces, Label
from facecli.detection.stage import DetectionStage
from facecli.io.directory_scan import IMAGE_SUFFIXES, UNSUPPORTED_SUFFIXES
from facecli.io.image_decoding import (
    EXIF_ORIENTATION_AXES,
    get_orientation,
    get_stored_orientation,
    open_image,
    read_embedded_xmp,
    translate_decode_errors,
)
from facecli.io.images import LazyImage, read_image_bytes
from facecli.io.tables import parse_number
from facecli.io.xmp import XmpDocument, XmpError
from facecli.io.xmp_regions import MICROSOFT, MWG, SCHEMAS, ImageGeometry, Region, RegionSchema, get_applied_size
from facecli.labeling.box_matching import Box, find_overlaps, match_one_to_one

SIDECAR_SUFFIXES = (".xmp", ".XMP")
ASPECT_RATIO_TOLERANCE = 0.02  # relative; a RAW file has a few more rows and columns than the camera's JPEG
MIN_UPRIGHT_IOU_GAIN = 0.1  # below it, as for a face at the center, the detections favor neither interpretation

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class XmpSource:
    path: str
    document: XmpDocument
    is_shared: bool = False  # a PHOTO.xmp that may describe another image with the same stem, usually a RAW file


@dataclass
class TaggedFace:
    """One face, with its region in each schema that has one. The MWG region is first."""

    box: Box
    regions: list[Region] = field(default_factory=list)

    @property
    def name(self) -> str:
        return next((region.name for region in self.regions if is_identity_name(region.name)), "")


class ImageStemIndex:
    """Counts the image files with each stem, listing each directory once."""

    def __init__(self) -> None:
        self._counts_by_directory: dict[Path, Counter[str]] = {}

    def count_images(self, path: Path) -> int:
        """Return the number of images, RAW files included, with the directory and stem of `path`."""
        if path.parent not in self._counts_by_directory:
            suffixes = IMAGE_SUFFIXES | UNSUPPORTED_SUFFIXES
            stems = (sibling.stem for sibling in path.parent.iterdir() if sibling.suffix.lower() in suffixes)
            self._counts_by_directory[path.parent] = Counter(stems)
        return self._counts_by_directory[path.parent][path.stem]


class TaggedPhoto:
    """A photo's metadata. Its pixels are decoded only when a detection is needed."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._content = read_image_bytes(path)
        self.digest = compute_digest(self._content)
        with translate_decode_errors():
            self.image = open_image(self._content)
        upright_size = self.image.size[::-1] if get_orientation(self.image) > 4 else self.image.size
        self.geometry = ImageGeometry(upright_size, get_stored_orientation(self.image))

    def read_sources(self, stem_index: ImageStemIndex) -> list[XmpSource]:
        """Return PHOTO.jpg.xmp, PHOTO.xmp and the embedded packet, in that order of precedence, where readable."""
        sources = []
        for path, content in self._iterate_packets():
            try:
                document = XmpDocument(content)
            except XmpError as error:
                log.warning("%s: %s", path, error)
                continue
            is_shared = not path.startswith(self.path) and self._is_shared(document, stem_index)
            sources.append(XmpSource(path, document, is_shared))
        return sources

    def infer_geometry(self, document: XmpDocument, schema: RegionSchema) -> ImageGeometry:
        """Return the transform for the regions of `schema` in `document`.

        Regions normally refer to the stored pixels, but some programs write them for the upright image. That
        interpretation is used only if it fits the detected faces clearly better, and for MWG regions only if
        AppliedToDimensions is not the size of the stored pixels.
        """
        upright = replace(self.geometry, orientation=1)
        if self.geometry == upright or (schema is MWG and get_applied_size(document) == self.geometry.stored_size):
            return self.geometry
        regions = self._read_face_regions(document, schema)
        gain = self._compute_total_iou(regions, upright) - self._compute_total_iou(regions, self.geometry)
        return upright if gain > MIN_UPRIGHT_IOU_GAIN else self.geometry

    def locate_faces(self, document: XmpDocument, geometry: ImageGeometry | None = None) -> list[TaggedFace]:
        """Return the faces of `document`, with `geometry` or else the inferred one."""
        mwg_faces, microsoft_faces = (
            _convert_to_faces(
                self._read_face_regions(document, schema), geometry or self.infer_geometry(document, schema)
            )
            for schema in (MWG, MICROSOFT)
        )
        assignment = match_one_to_one([face.box for face in microsoft_faces], [face.box for face in mwg_faces])
        for microsoft_index, mwg_index in assignment.items():
            mwg_faces[mwg_index].regions += microsoft_faces[microsoft_index].regions
        return mwg_faces + [face for index, face in enumerate(microsoft_faces) if index not in assignment]

    def locate_shared_faces(self, source: XmpSource) -> list[TaggedFace]:
        """Return the named faces of another image's sidecar if all of them fit this photo, or else none."""
        document = source.document
        if not any(region.name for schema in SCHEMAS for region in self._read_face_regions(document, schema)):
            return []
        if self._has_same_framing(document):
            sidecar_orientation = int(parse_number(document.get_text("tiff:Orientation")) or 0)
            for candidate in dict.fromkeys((sidecar_orientation, self.geometry.orientation)):
                if candidate in EXIF_ORIENTATION_AXES:
                    geometry = replace(self.geometry, orientation=candidate)
                    faces = [face for face in self.locate_faces(document, geometry) if face.name]
                    if self.check_faces([face.box for face in faces]).all():
                        return faces
        log.warning(
            "%s: its regions are skipped: they describe another image, and do not fit %s", source.path, self.path
        )
        return []

    def count_invalid_regions(self, document: XmpDocument) -> int:
        """Return the number of named MWG face regions that have no usable area."""
        return sum(not region.area and bool(region.name) for region in self._read_face_regions(document, MWG))

    def check_faces(self, face_boxes: Sequence[Box]) -> Array:
        """Return whether the detector finds a face in each of `face_boxes`, shape (N,)."""
        box_array = np.reshape(face_boxes, (-1, 4))
        nearby_faces = DetectionStage().detect_faces_near(self._lazy_image, box_array, "cpu")
        has_face = np.array(list(map(bool, find_overlaps(box_array, nearby_faces.box))), bool)
        if not has_face.all():  # the slower search of the whole image also finds rotated faces, and those at its border
            has_face[~has_face] = list(map(bool, find_overlaps(box_array[~has_face], self._detections.box)))
        return has_face

    def resolve_box(self, label: Label) -> Label | None:
        """Return `label` with a box: its own, or that of the detection it refers to. None if there is no such face."""
        if label.box:
            return label
        index = find_face(label, self._detections)
        return None if index is None else replace(label, box=tuple(self._detections.box[index].tolist()))

    @cached_property
    def _lazy_image(self) -> LazyImage:
        return LazyImage(self._content)

    @cached_property
    def _detections(self) -> Faces:
        return DetectionStage(expect_face=True).detect_faces(self._lazy_image)

    def _iterate_packets(self) -> Iterator[tuple[str, bytes]]:
        for base in dict.fromkeys((self.path, os.path.splitext(self.path)[0])):
            if path := next(filter(os.path.isfile, (base + suffix for suffix in SIDECAR_SUFFIXES)), None):
                try:
                    content = read_image_bytes(path)
                except UnreadableMediaError as error:
                    raise UnreadableMediaError(f"its sidecar {path} is unreadable: {error}") from error
                if content.strip():
                    yield path, content
        if packet := read_embedded_xmp(self.image):
            yield self.path, packet

    def _is_shared(self, document: XmpDocument, stem_index: ImageStemIndex) -> bool:
        path = Path(self.path)
        extension = document.get_text("photoshop:SidecarForExtension")
        # Metadata of a JPEG that was developed from a RAW file also names that file, with AlreadyApplied set.
        if not extension and document.get_text("crs:AlreadyApplied").casefold() != "true":
            extension = document.get_text("crs:RawFileName")
        if extension:
            return extension.rpartition(".")[2].lower() != path.suffix[1:].lower()
        return stem_index.count_images(path) > 1

    def _has_same_framing(self, document: XmpDocument) -> bool:
        sizes = (get_applied_size(document) or self.geometry.upright_size, self.geometry.upright_size)
        applied_ratio, photo_ratio = (max(size) / min(size) for size in sizes)
        is_cropped = document.get_text("crs:HasCrop").casefold() == "true"
        return math.isclose(applied_ratio, photo_ratio, rel_tol=ASPECT_RATIO_TOLERANCE) and not is_cropped

    def _read_face_regions(self, document: XmpDocument, schema: RegionSchema) -> list[Region]:
        return [region for region in schema.read_regions(document, self.geometry.stored_size) if region.is_face]

    def _compute_total_iou(self, regions: Iterable[Region], geometry: ImageGeometry) -> float:
        """Return the sum over `regions` of the IoU with the matching detection."""
        face_boxes = [face.box for face in _convert_to_faces(regions, geometry)]
        overlaps = find_overlaps(face_boxes, self._detections.box) if face_boxes else []
        return sum(max(ious.values(), default=0) for ious in overlaps)


def _convert_to_faces(regions: Iterable[Region], geometry: ImageGeometry) -> list[TaggedFace]:
    areas = {region: region.area for region in regions if region.area}
    face_boxes = geometry.convert_to_boxes(list(areas.values())).tolist()
    return [TaggedFace(tuple(box), [region]) for box, region in zip(face_boxes, areas, strict=True)]
