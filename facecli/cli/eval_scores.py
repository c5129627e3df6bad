from pathlib import Path

import click

from facecli.cli import options
from facecli.cli.base import INPUT, RATE, FiniteFloat, command
from facecli.cli.metrics import MetricsReporter, format_metric


@command("eval-scores")
@click.argument("sources", metavar="SCORES...", nargs=-1, required=True, type=INPUT)
@options.table_output
@click.option("--threshold", type=FiniteFloat(), help="Minimum score of a match.  [default: each table's decisions]")
@click.option("--far", type=RATE, help="Set each table's threshold for this false match rate (FMR).")
@options.plot
@options.add_metrics_options(
    "fmr fmr_low fmr_high fnmr fnmr_low fnmr_high fnmr_at_fmr_* eer threshold identities genuine_pairs impostor_pairs "
    "no_verdict groups.*.* tables.*.*"
)
def main(
    sources: tuple[Path, ...],
    output: Path | None,
    threshold: float | None,
    far: float | None,
    plot: Path | None,
    reporter: MetricsReporter,
) -> None:
    """Compare score tables: DET curves, FNMR at fixed FMR, and each group's error rates.

    SCORES are tables from verify-pairs, or any tables with the columns score and same. Each rate has a 95% confidence
    interval that allows for pairs that share a person. A --require condition must hold for every table.

    \b
      eval-scores old.csv new.csv --plot det.png
      eval-scores scores.csv --require 'fnmr_at_fmr_0.001<=0.03' --require 'groups.*.fmr_high<=0.01'
    """
    from facecli.evaluation.confidence_intervals import CONFIDENCE_LEVEL
    from facecli.evaluation.score_evaluation import REPORT_COLUMNS, evaluate_scores
    from facecli.io.result_tables import write_result_table
    from facecli.io.score_tables import read_score_table
    from facecli.visualization.det_plot import plot_det

    if far and threshold is not None:
        raise click.UsageError("give --threshold or --far, not both")
    evaluations = [evaluate_scores(read_score_table(path), threshold, far) for path in dict.fromkeys(sources)]
    if plot and (incomplete := [table.name for table in evaluations if not table.overall.has_curve]):
        raise click.UsageError(f"--plot needs both genuine and impostor pairs, and {incomplete[0]} has only one kind")
    write_result_table(output, REPORT_COLUMNS, [row for table in evaluations for row in table.iterate_report_rows()])
    if plot:
        plot_det(plot, evaluations)
    metrics_by_table = {table.name: table.get_metrics() for table in evaluations}
    summaries = []
    for name, metrics in metrics_by_table.items():
        keys = [key for key in ("threshold", "fmr", "fnmr", "eer") if metrics[key] is not None]
        values = [f"{key} {format_metric(metrics[key])}" for key in keys]
        summaries.append(", ".join([f"{name}: {metrics['genuine_pairs'] + metrics['impostor_pairs']} pairs", *values]))
    reporter.report({"confidence": CONFIDENCE_LEVEL, "tables": metrics_by_table}, "; ".join(summaries), scope="tables")
