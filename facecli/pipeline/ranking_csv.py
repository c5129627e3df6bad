"""CSV output of ranked faces."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from facecli.core.cache_keys import parse_digest
from facecli.core.numeric import round_for_output
from facecli.core.records import OK, MediaItem
from facecli.io.faces_csv import BOX_COLUMNS, TIME_COLUMNS
from facecli.io.paths import PathResolver
from facecli.io.result_tables import write_result_table
from facecli.pipeline.ranking import RankedFace

MEASUREMENT_COLUMNS = ("rank", "portrait_score", "yaw", "pitch", "roll", "eye_openness", "sharpness")


def write_ranking(
    path: Path | None, ranking: Sequence[RankedFace], items: Sequence[MediaItem], images: Path | None
) -> None:
    """Write one row per face of `ranking`, then one for each of `items` that is unreadable or has no face."""
    resolver = PathResolver(path, images)

    def iterate_rows() -> Iterator[list[Any]]:
        for ranked in ranking:
            face = ranked.item.detections
            yield [
                resolver.to_stored_path(ranked.item.path),
                face.number[0],
                ranked.identity,
                ranked.rank,
                float(f"{ranked.portrait_score:.4g}"),
                *round_for_output(ranked.pose, 1),
                round(float(ranked.eye_openness), 3),
                face.sharpness[0],
                OK,
                *face.box[0],
                parse_digest(ranked.item.cache_key),
                *face.seconds[0],
            ]
        for item in items:
            if item.status != OK:
                yield [
                    resolver.to_stored_path(item.path),
                    None,
                    item.label,
                    *[None] * len(MEASUREMENT_COLUMNS),
                    item.status,
                ]

    columns = ["path", "face", "label", *MEASUREMENT_COLUMNS, "status", *BOX_COLUMNS, "digest", *TIME_COLUMNS]
    write_result_table(path, columns, iterate_rows())
