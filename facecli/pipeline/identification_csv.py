"""CSV output of identification results and of suspected mislabels."""

from collections.abc import Sequence
from pathlib import Path

from facecli.core.embeddings import Embeddings
from facecli.io.paths import PathResolver
from facecli.io.result_tables import write_result_table
from facecli.io.results_csv import join_names, write_face_results
from facecli.recognition.enrollment import SuspectedMislabel
from facecli.recognition.identification import IdentificationResult


def write_identifications(
    path: Path | None, embeddings: Embeddings, result: IdentificationResult, images: Path | None
) -> None:
    top5 = [join_names(labels[scores >= 0]) for labels, scores in zip(result.top, result.top_scores, strict=True)]
    write_face_results(
        path,
        embeddings,
        {"label": result.labels, "score": result.scores, "top5": top5, "status": result.status},
        images,
        {"similarity": result.similarities},
    )


def write_suspects(path: Path, suspects: Sequence[SuspectedMislabel], images: Path | None) -> None:
    resolver = PathResolver(path, images)
    rows = (
        [
            resolver.to_stored_path(suspect.path),
            suspect.face,
            suspect.label,
            suspect.score,
            suspect.nearest_label,
            int(suspect.is_excluded),
        ]
        for suspect in suspects
    )
    write_result_table(path, ["path", "face", "label", "score", "looks_like", "left_out"], rows)
