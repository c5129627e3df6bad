from pathlib import Path
from typing import TYPE_CHECKING

import click

from facecli.cli import options
from facecli.cli.base import INPUT, OutputPath, command
from facecli.cli.metrics import MetricsReporter

if TYPE_CHECKING:
    from facecli.pipeline.embedding_loader import EmbeddingLoader

FINDING_METRICS = ("mislabeled", "duplicate", "same_identity", "overlap", "no_face", "low_quality")


@command("audit-faces")
@click.argument("sources", metavar="INPUTS...", nargs=-1, required=True, type=INPUT)
@click.option(
    "--against",
    "other_sources",
    metavar="INPUTS",
    type=INPUT,
    multiple=True,
    help="Find the people who are also in this set; may be repeated.",
)
@options.table_output
@click.option(
    "--cleaned",
    "cleaned_path",
    type=OutputPath(".csv", allow_stream=False),
    help="Save the list of the faces to keep, with one label per person.",
)
@options.min_quality
@options.add_metrics_options(" ".join([*FINDING_METRICS, "findings", "faces", "kept"]))
@options.add_loader_options(with_flip=False)
def main(
    sources: tuple[Path, ...],
    other_sources: tuple[Path, ...],
    output: Path | None,
    cleaned_path: Path | None,
    min_quality: float | None,
    reporter: MetricsReporter,
    loader: EmbeddingLoader,
) -> None:
    """Find mislabeled faces, duplicate photos, and people with two labels or in two data sets.

    INPUTS are directories with a subdirectory per person, lists, or embeddings files. No input is changed.

    \b
      audit-faces people/ -o findings.csv --cleaned clean.csv
      audit-faces train.h5 --against test.h5 --require 'overlap==0'
    """
    from facecli.evaluation.dataset_audit import audit_dataset, load_audited_sets
    from facecli.io.faces_csv import write_faces
    from facecli.io.findings_csv import write_findings

    options.reject_media_options([*sources, *other_sources])
    embeddings, other = load_audited_sets(sources, other_sources, loader)
    audit = audit_dataset(embeddings, other, min_quality, loader.runner)
    write_findings(output, audit.findings, loader.images)
    if cleaned_path:
        write_faces(cleaned_path, audit.cleaned.iterate_media_items(), loader.images)
    metrics: dict[str, int | None] = dict(audit.compute_metrics())
    if other is None:
        metrics["overlap"] = None  # not measured, so that a --require on it fails
    reporter.report(metrics, f"{audit.face_count} faces audited; {loader.format_summary(embeddings)}", *FINDING_METRICS)
