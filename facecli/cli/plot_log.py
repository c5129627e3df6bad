from pathlib import Path

import click

from facecli.cli.base import COUNT, INPUT, CommaSeparated, OutputPath, command, print_status
from facecli.core.file_kinds import FileKind


@command("plot-log")
@click.argument("logs", nargs=-1, required=True, type=INPUT)
@click.option(
    "-o",
    "--output",
    "--plot",
    type=OutputPath(".png", ".svg", ".pdf", kind=FileKind.PLOT),
    help="The plot to write.  [default: beside the first log]",
)
@click.option(
    "--terms", type=CommaSeparated(click.STRING), default="loss", help="The columns to plot, such as points,structure."
)
@click.option("--start", type=click.IntRange(0), default=1, help="The first epoch.")
@click.option("--end", type=click.IntRange(0), help="The last epoch.")
@click.option("--step", type=COUNT, default=1, help="Interval between plotted epochs.")
@click.option("--log-scale", is_flag=True, help="Use a logarithmic loss axis.")
def main(
    logs: tuple[Path, ...],
    output: Path | None,
    terms: tuple[str, ...],
    start: int,
    end: int | None,
    step: int,
    log_scale: bool,
) -> None:
    """Plot the loss terms of training logs.

    \b
      plot-log plain.log.csv structure.log.csv --terms loss,points --start 5 -o loss.png
    """
    from facecli.io.kind_detection import require_kind
    from facecli.io.tables import normalize_column_name
    from facecli.visualization.plots import plot_logs

    if output is None:
        output = logs[0].parent / f"{logs[0].stem}.png"
        require_kind(output, FileKind.PLOT)
    epochs = range(start, 2**31 if end is None else end + 1, step)
    plot_logs(output, logs, list(map(normalize_column_name, terms)), epochs, log_scale=log_scale)
    print_status(f"{output} written")
