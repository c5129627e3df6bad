"""The command-line interface: one module per command, with its options, a library call and its output.

Modules import the library inside the command's body, so that `--help` loads no heavy dependency.
"""

from importlib import import_module

import click

from facecli import __version__

COMMANDS = (
    *("window-detect", "embed", "verify-pairs", "classify-faces", "cluster-faces", "label-faces", "find-faces"),
    *("import-labels", "export-labels", "forget-person", "review-faces", "rank-faces", "track-faces", "blur-faces"),
    *("audit-faces", "make-pairs", "eval-scores", "train-classifier", "train-verifier", "train-embedder"),
    *("calibrate-embedder", "prepare-windows", "train-detector", "eval-detector", "prepare-keypoints", "build-lmdb"),
    *("train-landmarks", "predict-landmarks", "eval-landmarks", "inspect-data", "plot-log", "fetch-models"),
    "serve-faces",
)


class LazyCommandGroup(click.Group):
    """A group that imports a command's module only when that command is requested."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        return import_module(f"{__name__}.{name.replace('-', '_')}").main if name in COMMANDS else None


@click.command("facecli", cls=LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Detect, verify, identify and cluster the faces in your photos. Each command is also a separate executable."""
