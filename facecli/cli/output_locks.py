"""The locks that a command holds on its output files."""

from pathlib import Path

import click

from facecli.core.file_kinds import FileKind

ERASABLE_KINDS = (FileKind.TABLE, FileKind.EMBEDDINGS, FileKind.CLASSIFIER)  # the results that forget-person rewrites


def lock_outputs(ctx: click.Context) -> None:
    """Lock the command's outputs of `ERASABLE_KINDS` until `ctx` closes. Call it before any input is read.

    forget-person then waits for the run, which would otherwise write an erased name back from what it had read.
    A run fails if another process holds a lock, except that runs with `--append` wait for their turn.
    """
    for param in ctx.command.params:
        path = ctx.params.get(param.name or "")
        if isinstance(path, Path) and getattr(param.type, "kind", None) in ERASABLE_KINDS:
            from facecli.io.locking import lock_for_update  # filelock takes 5% of the start-up time

            ctx.with_resource(lock_for_update(path, fail_on_timeout=not ctx.params.get("append")))
