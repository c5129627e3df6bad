"""The record of what is masked in one file."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from facecli.anonymization.mask_rows import MaskRow
from facecli.core.records import Array, Boxes, MediaItem


class Decision(IntEnum):
    VISIBLE = 0
    MASKED = 1  # it is not a high-confidence match of a kept identity
    SELECTED = 2  # masked because it is a hidden identity, or because a row says so
    NOT_RULED_OUT = 3  # masked because it may be a hidden identity
    IGNORED = 4  # a false detection, by an `ignore` row


@dataclass(frozen=True, kw_only=True)
class MaskPlan(MediaItem):
    """An image or a video, with a decision for each of its N faces."""

    is_blocklist: bool  # whether the identities are hidden, as opposed to kept
    decisions: Array  # (N,) `Decision` values
    nearest_identities: Array  # (N,) each face's confirmed name or best candidate; "" if nobody is enrolled
    scores: Array  # (N,) the identification scores of `nearest_identities`; NaN where there is none
    box_rows: tuple[MaskRow, ...] = ()  # the rows whose boxes are masked in addition to the faces
    undetected_rows: tuple[MaskRow, ...] = ()  # the rows that ask for a mask, and match no face
    correction_rows: tuple[MaskRow, ...] = ()  # the rows without which a face might be visible

    @property
    def kept_identities(self) -> list[str]:
        """The identity of each face that is visible because of who it is."""
        return [] if self.is_blocklist else list(self.nearest_identities[self.decisions == Decision.VISIBLE])

    @property
    def row_boxes(self) -> Boxes:
        return np.array([row.label.box for row in self.box_rows], float).reshape(-1, 4)
