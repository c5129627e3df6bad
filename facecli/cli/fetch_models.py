import click

from facecli.cli.base import command, print_status


@command("fetch-models")
@click.argument("names", nargs=-1)
@click.option("--list", "list_only", is_flag=True, help="List the models and their locations without downloading.")
def main(names: tuple[str, ...], list_only: bool) -> None:
    """Download pretrained models to the model directory, so that later commands need no network.

    The default models are bundled, and need no download. The directory is $FACECLI_MODELS, or else the user's cache
    directory.

    \b
      fetch-models --list
      fetch-models sface yunet
    """
    from facecli.embedding.lookup import DEFAULT_EMBEDDER
    from facecli.io.tables import write_table
    from facecli.pipeline.model_catalog import list_models, prepare_model
    from facecli.runtime.model_registry import get_model_directory

    if list_only:
        write_table(None, ["name", "kind", "licence", "where"], list_models())
        return
    names = names or (DEFAULT_EMBEDDER,)
    for name in names:
        prepare_model(name)
    print_status(f"{', '.join(names)} ready; the model directory is {get_model_directory()}")
