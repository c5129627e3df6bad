from pathlib import Path
from typing import TYPE_CHECKING

import click

from facecli.cli import options
from facecli.cli.base import INPUT, command, print_status
from facecli.core.errors import FacecliError

if TYPE_CHECKING:
    from facecli.pipeline.embedding_loader import EmbeddingLoader


@command("forget-person")
@click.argument("name")
@click.argument("files", nargs=-1, type=INPUT)
@click.option("--labels", type=INPUT, help="Your labels file. It identifies their faces; those rows are removed.")
@click.option("--yes", is_flag=True, help="Execute the plan. Without this, it is only printed.")
@options.add_loader_options()
def main(name: str, files: tuple[Path, ...], labels: Path | None, yes: bool, loader: EmbeddingLoader) -> None:
    """Remove a person's name and embeddings from embeddings files, classifiers and tables.

    Unlabeled faces are also removed if classify-faces would identify them as that person. Either every file is changed
    or none is. No photo is changed, so embedding their photos again restores their faces, and a directory that is
    named after them restores the name too.

    \b
      forget-person Ann album.h5 names.csv --labels labels.csv
      forget-person Ann album.h5 names.csv --labels labels.csv --yes
    """
    from facecli.core.identity import is_identity_name
    from facecli.labeling.erasure import lock_files, plan_erasure

    if not is_identity_name(name):
        raise click.BadParameter(f"{name!r} is blank or reserved, and names nobody", param_hint="NAME")
    if not files and not labels:
        raise click.UsageError("give the files to remove the person from")
    paths = [*files, labels] if labels else files
    with lock_files(paths if yes else []):
        plan = plan_erasure(name, files, labels, loader)
        for file in plan.files:
            click.echo(f"{file.path}: {file.description}")
        if yes:
            plan.execute()
        if not plan.has_identity:
            raise FacecliError(f"{name}: nobody of that name is in these files")
        if yes:
            print_status(f"{name} was removed from {len(plan.changes)} files")
        else:
            print_status("nothing was changed; add --yes to carry out this plan")
