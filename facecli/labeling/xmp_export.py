"""Write the names of a labels or names table to XMP sidecars. No photo is modified."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from facecli.core.errors import FacecliError, UnreadableMediaError, describe_os_error
from facecli.core.identity import IdentitySpellings, is_identity_name, is_same_identity
from facecli.core.labels import LabelState
from facecli.core.records import Label
from facecli.io.atomic import write_bytes_atomically
from facecli.io.directory_scan import scan_directory
from facecli.io.faces_csv import find_label_column
from facecli.io.images import compute_media_digest, has_content_changed
from facecli.io.labels_file import LABELS_FORMAT, canonicalize_rows, parse_label_row
from facecli.io.locking import lock_for_update
from facecli.io.paths import MediaIndex, PathResolver
from facecli.io.tables import Table
from facecli.io.videos import is_video
from facecli.io.xmp import XmpDocument, XmpError
from facecli.io.xmp_regions import MICROSOFT, MWG, Region, reorder_edited_regions, repair_region_lists
from facecli.labeling.box_matching import find_overlaps, group_boxes
from facecli.labeling.xmp_inheritance import build_sidecar, inherit_regions
from facecli.labeling.xmp_sources import ImageStemIndex, TaggedFace, TaggedPhoto
from facecli.runtime.progress import show_progress

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportRow:
    label: Label
    digest: str
    is_prediction: bool  # a row of a result, which has a `score` and no `verdict`


@dataclass
class FaceUpdate:
    """The rows about one face, and the regions that it already has."""

    face: TaggedFace
    confirmed: LabelState = field(default_factory=LabelState)
    prediction: str = ""

    def choose_name(self) -> str:
        """Return the name to export, or "" for none."""
        if self.confirmed.name or self.confirmed.is_ignored or self.confirmed.is_rejected(self.prediction):
            name = self.confirmed.name
        else:
            name = self.prediction
        return name if is_identity_name(name) else ""


def export_regions(table_path: Path, images: Path | None) -> Counter[str]:
    """Update the sidecar of each photo in the table. A moved photo is searched for by digest, also below `images`.

    Return the counts of exported `faces`, of their `sidecars`, and of photos with `errors`.
    """
    rows_by_path = _read_rows_by_path(table_path, images)
    if videos := list(filter(is_video, rows_by_path)):
        log.warning("%d videos, such as %s, get no sidecar: an XMP region has no time", len(videos), videos[0])
    paths = [path for path in rows_by_path if not is_video(path)]
    counts = Counter[str]()
    stem_index = ImageStemIndex()
    for path in show_progress(paths, len(paths), "photos"):
        try:
            face_count = _export_photo(path, rows_by_path[path], stem_index)
        except (FacecliError, OSError) as error:
            log.warning("%s", _describe_error(path, error))
            counts["errors"] += 1
        else:
            counts.update(faces=face_count, sidecars=min(face_count, 1))
    if paths and counts["errors"] == len(paths):
        hint = "" if all(map(os.path.exists, paths)) else "; if the photos have moved, give `images=`"
        raise FacecliError(f"{paths[0]}: no sidecar could be written{hint}")
    return counts


def _describe_error(photo_path: str, error: FacecliError | OSError) -> str:
    match error:
        case UnreadableMediaError():
            return f"{photo_path}: {error}"
        case XmpError():
            return f"{photo_path}.xmp: {error}"
        case OSError():
            return describe_os_error(error)
    return str(error)


def _read_rows_by_path(table_path: Path, images: Path | None) -> dict[str, list[ExportRow]]:
    table = Table(table_path, LABELS_FORMAT, ["path"])
    resolver = PathResolver(table_path, images)
    label_column = find_label_column(table, required=True)
    parsed_rows = []
    prediction_flags = []
    for table_row in table:
        if parsed := parse_label_row(table_row, label_column, resolver):
            parsed_rows.append(parsed)
            prediction_flags.append(bool(table_row["score"]) and not table_row["verdict"])
    rows = canonicalize_rows(parsed_rows, IdentitySpellings(), table_path)
    candidates = [row.path for row in rows]
    if images:
        candidates += [item.path for item in scan_directory(images, False)]
    index = MediaIndex(list(filter(os.path.exists, dict.fromkeys(candidates))), compute_media_digest)
    rows_by_path = defaultdict(list)
    for row, is_prediction in zip(rows, prediction_flags, strict=True):
        for path in index.find_paths(row.path, row.digest) or [row.path]:
            rows_by_path[path].append(ExportRow(row.label, row.digest, is_prediction))
    return rows_by_path


def _export_photo(path: str, rows: list[ExportRow], stem_index: ImageStemIndex) -> int:
    """Update the sidecar of the photo at `path`, and return the number of faces that have their exported name."""
    photo = TaggedPhoto(path)
    rows = [row for row in rows if not has_content_changed(row.digest, photo.digest)]
    if not rows:
        raise UnreadableMediaError("it has changed since it was labeled; clear its digest to export the labels anyway")
    sidecar_path = Path(f"{path}.xmp")
    with lock_for_update(sidecar_path):
        content = sidecar_path.read_bytes() if sidecar_path.exists() else b""
        if content.strip():
            document = XmpDocument(content)
            original = document.serialize()
            inherit_regions(document, photo, stem_index)
        else:
            document = build_sidecar(photo, stem_index)
            original = b""
        repair_region_lists(document, photo.geometry.stored_size)
        face_count, changes = _edit_regions(document, photo, rows)
        if (face_count or changes) and (updated := document.serialize()) != original:
            write_bytes_atomically(sidecar_path, updated, flush=False)
    for message in changes:
        log.warning("%s: %s", sidecar_path, message)
    return face_count


def _edit_regions(document: XmpDocument, photo: TaggedPhoto, rows: list[ExportRow]) -> tuple[int, list[str]]:
    """Apply `rows` to `document`. Return the number of exported faces, and a message for each changed name."""
    exported: list[tuple[TaggedFace, str]] = []
    edited_regions: list[Region] = []
    changes = []
    for update in _assign_rows(photo.locate_faces(document), photo, rows):
        name = update.choose_name()
        previous_names = [region.name for region in update.face.regions if is_identity_name(region.name)]
        if not update.confirmed.name and name:
            kept_name = next(
                (previous for previous in previous_names if not update.confirmed.is_rejected(previous)), name
            )
            if not is_same_identity(kept_name, name):
                log.warning("%s: a face stays %s, because the name %s is not confirmed", photo.path, kept_name, name)
                name = ""
        for region in update.face.regions:
            if _should_rename(region, name, update):
                if is_identity_name(region.name):
                    changes.append(f"{region.name} is replaced by {name}" if name else f"{region.name} is removed")
                region.set_name(name)
                edited_regions.append(region)
        if name:
            exported.append((update.face, name))
    edited_regions += _add_missing_regions(document, photo, exported)
    reorder_edited_regions(document, edited_regions)
    repair_region_lists(document, photo.geometry.stored_size)
    return len(exported), [f"the name {change}" for change in dict.fromkeys(changes)]


def _should_rename(region: Region, name: str, update: FaceUpdate) -> bool:
    """Return whether `region` gets `name`, where an empty `name` only removes a rejected one."""
    if is_identity_name(region.name) and not update.confirmed.is_rejected(region.name):
        return bool(name and update.confirmed.name) and not is_same_identity(region.name, name)
    return bool(name) or is_identity_name(region.name)


def _add_missing_regions(
    document: XmpDocument, photo: TaggedPhoto, exported: Sequence[tuple[TaggedFace, str]]
) -> list[Region]:
    """Give each face an MWG region, and also a Microsoft one if `document` uses that schema."""
    new_faces = [(face, name) for face, name in exported if not face.regions or face.regions[0].schema is not MWG]
    regions = []
    for schema in (MWG, MICROSOFT) if document.find_properties(MICROSOFT.root_property) else (MWG,):
        if faces := [(face, name) for face, name in new_faces if schema is MWG or not face.regions]:
            geometry = photo.infer_geometry(document, schema)
            regions += schema.add_regions(
                document, [(name, geometry.convert_to_area(face.box)) for face, name in faces]
            )
    return regions


def _assign_rows(faces: list[TaggedFace], photo: TaggedPhoto, rows: list[ExportRow]) -> list[FaceUpdate]:
    """Assign each row to the best-overlapping one of `faces`, or else to a new face without regions."""
    entries = []
    for row in rows:
        label = photo.resolve_box(row.label)
        if label and label.box and min(photo.geometry.convert_to_area(label.box)[2:]) > 0:
            entries.append((row, label.box))
        elif is_identity_name(row.label.name):
            log.warning("%s: the row for %s matches no face in the image", photo.path, row.label.name)
    updates = [FaceUpdate(face) for face in faces]
    unmatched = []
    for (row, box), ious in zip(
        entries, find_overlaps([box for _, box in entries], [face.box for face in faces]), strict=True
    ):
        if ious:
            # Of duplicate regions, prefer the one that already has the row's name.
            index = max(ious, key=lambda index: (ious[index], is_same_identity(faces[index].name, row.label.name)))
            _apply_row(updates[index], row, photo.path)
        else:
            unmatched.append((row, box))
    new_updates: dict[int, FaceUpdate] = {}
    for (row, box), first_index in zip(unmatched, group_boxes([box for _, box in unmatched]), strict=True):
        _apply_row(new_updates.setdefault(first_index, FaceUpdate(TaggedFace(box))), row, photo.path)
    return updates + list(new_updates.values())


def _apply_row(update: FaceUpdate, row: ExportRow, photo_path: str) -> None:
    if row.is_prediction:
        update.prediction = row.label.name
    else:
        update.confirmed.apply_label(row.label, photo_path)
