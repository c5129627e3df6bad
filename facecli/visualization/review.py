"""The review page: one HTML file of face thumbnails, with the lowest-confidence results first."""

import base64
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader

from facecli.core.errors import FacecliError
from facecli.core.findings import FaceLocation, Finding, FindingKind
from facecli.core.identity import IdentitySpellings
from facecli.core.pairs import Pair
from facecli.core.records import OK, UNKNOWN, Faces, MediaItem
from facecli.detection.stage import DetectionStage
from facecli.io.atomic import write_bytes_atomically
from facecli.io.faces_csv import BOX_COLUMNS, read_box, read_seconds
from facecli.io.findings_csv import REQUIRED_COLUMNS, read_findings
from facecli.io.images import LazyImage, encode_image
from facecli.io.pairs import PAIR_COLUMNS, read_pairs
from facecli.io.paths import PathResolver
from facecli.io.tables import Row, Table, read_header
from facecli.runtime.batch_runner import BatchRunner
from facecli.visualization.thumbnails import make_thumbnail

EXPECTED_FORMATS = "a CSV from window-detect, classify-faces, cluster-faces, verify-pairs or audit-faces"
THUMBNAIL_SIZE = 96  # pixels
THUMBNAIL_SCALE = 1.35
JPEG_QUALITY = 70
UNCLUSTERED_TITLE = "In no group"
FINDING_TITLES = {
    FindingKind.MISLABELED: "Mislabeled: the face, then the label that it matches, or its own",
    FindingKind.DUPLICATE: "Duplicates: the copy, then the photo to keep",
    FindingKind.SAME_IDENTITY: "One person under two labels",
    FindingKind.OVERLAP: "Also in the other set",
    FindingKind.LOW_QUALITY: "Low quality",
}


@dataclass(frozen=True)
class Card:
    faces: tuple[FaceLocation, ...]
    caption: str
    confidence: float
    detail: str = ""
    labels: tuple[str, ...] = ()  # shown under the faces


@dataclass
class Section:
    title: str
    cards: list[Card]
    omitted_count: int = 0


@dataclass
class Review:
    sections: list[Section]
    failures: list[tuple[str, str]] = field(default_factory=list)  # path and cause


def read_review(result_path: Path, image_directory: Path | None, max_cards: int) -> Review:
    """Build the review of `result_path`. Above `max_cards` in total, each section keeps its lowest-confidence cards."""
    if read_header(result_path, EXPECTED_FORMATS, PAIR_COLUMNS):
        review = _build_pair_review(read_pairs(result_path, image_directory), result_path)
    elif read_header(result_path, EXPECTED_FORMATS, REQUIRED_COLUMNS):
        review = _build_finding_review(read_findings(result_path, image_directory))
    else:
        review = _build_face_review(result_path, image_directory)
    review.sections = [section for section in review.sections if section.cards]
    sizes = np.array([len(section.cards) for section in review.sections])
    section_limit = min(max_cards, int(sizes.max(initial=1)))
    while section_limit > 1 and sizes.clip(max=section_limit).sum() > max_cards:
        section_limit -= 1
    for section in review.sections:
        section.omitted_count = max(0, len(section.cards) - section_limit)
        section.cards = sorted(section.cards, key=lambda card: card.confidence)[:section_limit]
    return review


def write_review(output: Path, title: str, review: Review, runner: BatchRunner) -> int:
    """Write the HTML page to `output`, and return the number of thumbnails."""
    faces_by_path: dict[str, list[FaceLocation]] = defaultdict(list)
    for face in dict.fromkeys(face for section in review.sections for card in section.cards for face in card.faces):
        faces_by_path[face.path].append(face)
    items = [
        MediaItem(path, faces=_to_faces(faces) if faces[0].box else None, cache_key=faces[0].digest)
        for path, faces in faces_by_path.items()
    ]
    # A changed or missing file only loses its thumbnails. If no file exists, the paths are wrong, which is an error.
    crop_runner = (
        runner.for_repeat_pass() if any(os.path.exists(item.path) for item in items) else runner.for_other_inputs()
    )
    thumbnails = {
        faces_by_path[item.path][number]: thumbnail
        for item, encoded in crop_runner.map(encode_thumbnails, items)
        for number, thumbnail in encoded.items()
    }
    runner.counts.update(crop_runner.counts)
    environment = Environment(
        loader=PackageLoader(__package__, ""), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    page = environment.get_template("review.html").render(
        title=title, review=review, thumbnails=thumbnails, size=THUMBNAIL_SIZE
    )
    write_bytes_atomically(output, page.encode(errors="backslashreplace"))
    return len(thumbnails)


def _to_faces(faces: list[FaceLocation]) -> Faces:
    return Faces.of([face.box for face in faces], seconds=np.array([[face.time] * 3 for face in faces], float))


def encode_thumbnails(image: LazyImage, item: MediaItem) -> dict[int, str]:
    """Return a Base64 JPEG thumbnail for each face of `item`, by face number."""
    faces = item.faces or DetectionStage(expect_face=True, whole_image_fallback=True).detect_faces(image)[:1]
    crops = (make_thumbnail(image, box, THUMBNAIL_SCALE, THUMBNAIL_SIZE) for box in faces.box)
    encoded = (base64.b64encode(encode_image(crop, quality=JPEG_QUALITY)).decode() for crop in crops)
    return dict(zip(faces.number.tolist(), encoded, strict=True))


def _build_face_review(result_path: Path, image_directory: Path | None) -> Review:
    table = Table(result_path, EXPECTED_FORMATS, ["path", *BOX_COLUMNS])
    resolver = PathResolver(result_path, image_directory)
    cards_by_title: dict[str, list[Card]] = defaultdict(list)
    failures = []
    spellings = IdentitySpellings()
    for row in table:
        path = resolver.resolve(row.get_required("path"))
        if row["face"] or row["min_x"]:
            box = tuple(read_box(row)) if row["min_x"] else ()
            *_, time = read_seconds(row)
            face = FaceLocation(path, box, row["stamp"] or row["digest"], None if math.isnan(time) else time)
            title, card = _build_card(row, table.columns, face)
            cards_by_title[spellings.canonicalize(title)].append(card)
        else:
            failures.append((path, row["status"]))
    titles = sorted(
        cards_by_title,
        key=lambda title: (
            title in (UNKNOWN, UNCLUSTERED_TITLE),
            min(card.confidence for card in cards_by_title[title]),
        ),
    )
    return Review([Section(title, cards_by_title[title]) for title in titles], failures)


def _build_card(row: Row, columns: Sequence[str], face: FaceLocation) -> tuple[str, Card]:
    """Return the section title and the card for `row`. `columns` determines the kind of result."""
    if "cluster" in columns:
        cluster_id = row.get_integer("cluster", -1)
        score = row.get_float("score", math.inf)
        if cluster_id < 0:
            return UNCLUSTERED_TITLE, Card(
                (face,), "alone" if row["status"] in (OK, "") else row["status"], row["status"] != OK
            )
        return f"Group {cluster_id}", Card((face,), f"{score:.2f}" if row["score"] else "", score)
    if "score" in columns:
        score = row.get_float("score", 0)
        name = row["label"] or UNKNOWN
        caption = f"{score:.2f}" if row["score"] else row["status"]
        return name, Card((face,), caption, -score if name == UNKNOWN else score, row["top5"])
    confidence = row.get_float("prob", 1)
    return row["label"] or "Faces", Card((face,), f"{confidence:.2f}", confidence)


def _build_finding_review(findings: list[Finding]) -> Review:
    """Return a section per kind of finding. A photo without a face has no thumbnail, and is listed as a failure."""
    sections = {kind: Section(title, []) for kind, title in FINDING_TITLES.items()}
    failures = []
    for finding in findings:
        if finding.kind is FindingKind.NO_FACE:
            failures.append((finding.face.path, finding.status))
            continue
        faces = tuple(face for face in (finding.face, finding.other) if face)
        caption = "" if math.isnan(finding.score) else f"{finding.score:.2f}"
        # The lower these two scores are, the more certain the finding is.
        sign = -1 if finding.kind in (FindingKind.MISLABELED, FindingKind.LOW_QUALITY) else 1
        card = Card(faces, caption, sign * finding.score, labels=tuple(face.label for face in faces))
        sections[finding.kind].cards.append(card)
    return Review(list(sections.values()), failures)


def _build_pair_review(pairs: list[Pair], result_path: Path) -> Review:
    if all(pair.match is None and pair.status == OK for pair in pairs):
        raise FacecliError(f"{result_path}: these pairs have no scores; verify-pairs writes them")
    # By (ground truth, decision): the section title, and the sign that turns a score into a confidence.
    outcomes: dict[tuple[bool | None, bool | None], tuple[str, int]] = {
        (False, True): ("Different people, wrongly matched", -1),
        (True, False): ("The same person, wrongly rejected", 1),
        (None, True): ("Matched", 1),
        (None, False): ("Rejected", -1),
        (True, True): ("Rightly matched", 1),
        (False, False): ("Rightly rejected", -1),
    }
    sections = [
        Section(
            title,
            [
                Card((FaceLocation(pair.first), FaceLocation(pair.second)), f"{pair.score:.3f}", sign * pair.score)
                for pair in pairs
                if (pair.same, pair.match) == outcome
            ],
        )
        for outcome, (title, sign) in outcomes.items()
    ]
    return Review(sections, [(f"{pair.first}, {pair.second}", pair.status) for pair in pairs if pair.match is None])
