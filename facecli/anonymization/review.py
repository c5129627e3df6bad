"""The review page of `blur-faces`: the visible faces, the least certain masks, and a thumbnail of every copy."""

import base64
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.request import pathname2url

import numpy as np
from jinja2 import Environment, PackageLoader

from facecli.anonymization.anonymizer import AnonymizationResult
from facecli.anonymization.mask_plan import Decision, MaskPlan
from facecli.anonymization.policy import NOT_A_FACE
from facecli.core.cache_keys import parse_digest
from facecli.core.records import IGNORE, NO, Faces, MediaItem
from facecli.io.atomic import write_bytes_atomically
from facecli.io.images import LazyImage, encode_image
from facecli.io.labels_document import VIDEO_COLUMNS
from facecli.io.paths import make_relative_path
from facecli.io.tables import encode_table
from facecli.io.videos import is_video
from facecli.runtime.batch_runner import BatchRunner
from facecli.visualization.review import JPEG_QUALITY, encode_thumbnails

MAX_MASK_COUNT = 200  # in each section of masks
COPY_THUMBNAIL_SIZE = 360  # the longer side, in pixels


@dataclass(frozen=True)
class _Card:
    """One face of an original."""

    plan: MaskPlan
    index: int

    @property
    def score(self) -> float:
        return float(np.nan_to_num(self.plan.scores[self.index]))

    @property
    def prob(self) -> float:
        return float(self.plan.detections.prob[self.index])

    @property
    def identity(self) -> str:
        return str(self.plan.nearest_identities[self.index])

    @property
    def correction(self) -> str:
        """The row of a labels file that reverses the decision on this face."""
        label = NOT_A_FACE
        verdict = IGNORE
        if self.plan.decisions[self.index] == Decision.VISIBLE:
            label, verdict = ("", "") if self.plan.is_blocklist else (self.identity, NO)
        faces = self.plan.detections
        digest = parse_digest(self.plan.cache_key)
        cells = [
            os.path.abspath(self.plan.path),
            *faces.box[self.index],
            label,
            verdict,
            digest,
            faces.time[self.index],
        ]
        return encode_table(VIDEO_COLUMNS, [cells]).decode().split("\n", 1)[1].strip()


@dataclass(frozen=True)
class _Section:
    title: str
    advice: str
    cards: list[_Card]
    caption_field: str  # the `_Card` property that is shown under each face
    omitted_count: int = 0


def write_review_page(output: Path, result: AnonymizationResult, runner: BatchRunner) -> None:
    sections = [section for section in _iterate_sections(result.plans) if section.cards]
    indices_by_path = defaultdict(list)
    for card in (card for section in sections for card in section.cards):
        indices_by_path[card.plan.path].append(card.index)
    originals = [
        MediaItem(plan.path, faces=plan.detections[indices_by_path[plan.path]], cache_key=plan.cache_key)
        for plan in result.plans
        if plan.path in indices_by_path
    ]
    face_thumbnails = {
        (item.path, index): thumbnail
        for item, thumbnails in runner.map(encode_thumbnails, originals)
        for index, thumbnail in thumbnails.items()
    }
    copies = [_select_copy_frame(plan, result.copy_paths[plan.path]) for plan in result.plans]
    copy_thumbnails = {Path(item.path): thumbnail for item, thumbnail in runner.map(_encode_copy_thumbnail, copies)}
    copied_paths = {plan.path for plan in result.plans}
    environment = Environment(
        loader=PackageLoader(__package__, ""), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    page = environment.get_template("review.html").render(
        summary=result.format_summary(),
        header=",".join(VIDEO_COLUMNS),
        sections=sections,
        face_thumbnails=face_thumbnails,
        copy_paths=[result.copy_paths[plan.path] for plan in sorted(result.plans, key=lambda plan: bool(plan.faces))],
        copy_thumbnails=copy_thumbnails,
        copy_path_by_source=result.copy_paths,
        to_url=lambda path: pathname2url(make_relative_path(path, output.absolute().parent)),
        failed_paths=[path for path in result.copy_paths if path not in copied_paths],
    )
    write_bytes_atomically(output, page.encode(errors="backslashreplace"))


def _iterate_sections(plans: Sequence[MaskPlan]) -> Iterator[_Section]:
    def select_cards(decision: Decision) -> list[_Card]:
        return [_Card(plan, index) for plan in plans for index in np.flatnonzero(plan.decisions == decision).tolist()]

    visible_cards = sorted(select_cards(Decision.VISIBLE), key=lambda card: card.score)
    if plans[0].is_blocklist:
        advice = "Nobody here may be a person to hide. The most similar come first."
        yield _Section("Visible", advice, visible_cards[::-1], "score")
        advice = "These are masked as people to hide. The least certain come first."
        cards = sorted(select_cards(Decision.SELECTED), key=lambda card: card.score)
        yield _limit_cards(_Section("Hidden", advice, cards, "score"))
    else:
        for identity in sorted({card.identity for card in visible_cards}):
            advice = "Every face here must be this person. The least certain come first."
            cards = [card for card in visible_cards if card.identity == identity]
            yield _Section(f"Visible as {identity}", advice, cards, "score")
    advice = "These are masked because they may be people to hide. To show a face, put its own name and yes in its row."
    cards = sorted(select_cards(Decision.NOT_RULED_OUT), key=lambda card: -card.prob)
    yield _limit_cards(_Section("Not ruled out", advice, cards, "prob"))
    cards = sorted(select_cards(Decision.MASKED), key=lambda card: card.prob)
    yield _limit_cards(_Section("Least certain masks", "These may not be faces.", cards, "prob"))


def _limit_cards(section: _Section) -> _Section:
    omitted_count = max(0, len(section.cards) - MAX_MASK_COUNT)
    return replace(section, cards=section.cards[:MAX_MASK_COUNT], omitted_count=omitted_count)


def _select_copy_frame(plan: MaskPlan, copy_path: Path) -> MediaItem:
    """Return the item that loads `copy_path`: for a video, at the frame of its main face, or else at its start."""
    if not is_video(str(copy_path)):
        return MediaItem(str(copy_path))
    return MediaItem(str(copy_path), faces=plan.detections[:1] or Faces.of([0, 0, 1, 1], seconds=[[0, 0, 0]]))


def _encode_copy_thumbnail(image: LazyImage, _item: MediaItem) -> str:
    pixels, _ = image.resize_by_scale(min(1, COPY_THUMBNAIL_SIZE / max(image.size)))
    return base64.b64encode(encode_image(pixels, quality=JPEG_QUALITY)).decode()
