from pathlib import Path
from typing import TYPE_CHECKING

import click

from facecli.cli import options
from facecli.cli.base import COUNT, INPUT, OUTPUT_DIRECTORY, FiniteFloatRange, command
from facecli.cli.metrics import MetricsReporter

if TYPE_CHECKING:
    from facecli.pipeline.embedding_loader import EmbeddingLoader


@command("cluster-faces")
@click.argument("sources", metavar="INPUTS...", nargs=-1, required=True, type=INPUT)
@options.table_output
@options.labels
@click.option(
    "--threshold",
    type=FiniteFloatRange(-1, 1),
    help="Mean score at which two clusters merge.  [default: the embedder's]",
)
@click.option("--min-faces", type=COUNT, default=2, help="Minimum faces per cluster; duplicates count once.")
@options.min_quality
@click.option("--min-size", type=FiniteFloatRange(0), default=0, metavar="PX", help="Smaller faces are not clustered.")
@click.option("--min-sharpness", type=FiniteFloatRange(0), default=0, help="Blurrier faces are not clustered.")
@click.option(
    "--folders",
    "crops_path",
    type=OUTPUT_DIRECTORY,
    help="Save a crop of each face here, in a directory per cluster, to rename and embed.",
)
@click.option("--copy", is_flag=True, help="Fill --folders with copies of the whole photos, in place of crops.")
@options.add_metrics_options("pairwise_f precision recall clusters ungrouped")
@options.add_loader_options(with_flip=False)
def main(
    sources: tuple[Path, ...],
    output: Path | None,
    labels: Path | None,
    threshold: float | None,
    min_faces: int,
    min_quality: float | None,
    min_size: float,
    min_sharpness: float,
    crops_path: Path | None,
    copy: bool,
    reporter: MetricsReporter,
    loader: EmbeddingLoader,
) -> None:
    """Cluster faces by identity, for an unknown number of people.

    INPUTS are embeddings files or photos. Cluster 0 is the largest, and -1 means unclustered.

    \b
      cluster-faces album.h5 -o clusters.csv --folders people/
    """
    from facecli.core.records import OK
    from facecli.evaluation.clustering_metrics import compute_clustering_metrics
    from facecli.io.labels_file import read_labels
    from facecli.io.output_directory import CLUSTER_COPIES_KIND, CLUSTERS_KIND
    from facecli.io.results_csv import write_face_results
    from facecli.pipeline.label_resolution import report_unresolved_labels, resolve_user_labels
    from facecli.recognition.clustering import (
        cluster_embeddings,
        compute_centroid_scores,
        get_cluster_labels,
        get_clustering_status,
    )
    from facecli.visualization.cluster_directories import (
        label_clustered_faces,
        open_cluster_directory,
        save_cluster_crops,
    )
    from facecli.visualization.identity_directories import export_media

    options.reject_options([] if crops_path else ["copy"], "without --folders")
    options.reject_media_options(sources)
    directory_kind = CLUSTER_COPIES_KIND if copy else CLUSTERS_KIND
    cluster_directory = crops_path and open_cluster_directory(crops_path, directory_kind)
    label_rows = read_labels(labels, loader.images) if labels else []
    embeddings = loader.load(sources).drop_augmented()
    user_labels = resolve_user_labels(label_rows, embeddings)
    report_unresolved_labels(labels, len(user_labels.external_rows) + user_labels.unmatched_count)
    status = get_clustering_status(embeddings.faces, min_quality, min_size, min_sharpness, user_labels)
    cluster_ids = cluster_embeddings(embeddings, status == OK, threshold, min_faces, user_labels)
    cluster_labels = get_cluster_labels(cluster_ids, user_labels)
    columns = {
        "cluster": cluster_ids,
        **({"label": cluster_labels} if labels else {}),
        "score": compute_centroid_scores(embeddings, cluster_ids),
    }
    write_face_results(output, embeddings, columns | {"status": status}, loader.images)
    if cluster_directory:
        clustered = label_clustered_faces(embeddings, cluster_ids, cluster_labels)
        if copy:
            export_media(cluster_directory.path, clustered, copy=True, kind=directory_kind)
        else:
            save_cluster_crops(cluster_directory, clustered, loader.runner)
    metrics = compute_clustering_metrics(cluster_ids, embeddings.faces.identity)
    summary = f"{len(embeddings)} faces processed, {metrics['clusters']} clusters, {metrics['ungrouped']} unclustered"
    reporter.report(metrics, f"{summary}; {loader.format_summary(embeddings)}", "pairwise_f")
