"""Labeled verification scores, one array per column."""

from dataclasses import dataclass

from facecli.core.records import Array


@dataclass(frozen=True)
class ScoreTable:
    """N labeled pairs. A higher score means more similar faces."""

    name: str
    scores: Array  # (N,); -inf for a pair without a score, which no threshold accepts
    is_genuine: Array  # (N,)
    group_masks: dict[str, Array]  # (N,) for each named group
    identities: Array | None  # (N, 2) identity indices; None if the table names neither identities nor photos
    matches: Array | None  # (N,) decisions; None if the table has none
    threshold: float | None  # the threshold of `matches`, if the table states a single one
