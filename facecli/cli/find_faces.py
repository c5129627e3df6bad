from pathlib import Path
from typing import TYPE_CHECKING

import click

from facecli.cli import options
from facecli.cli.base import INPUT, command, print_status

if TYPE_CHECKING:
    from facecli.pipeline.embedding_loader import EmbeddingLoader


@command("find-faces")
@click.argument("sources", metavar="INPUTS...", nargs=-1, required=True, type=INPUT)
@click.option("--like", "examples", type=INPUT, multiple=True, help="A photo of a person; may be repeated.")
@click.option(
    "--person", "identities", metavar="NAME", multiple=True, help="From --labels or --gallery; may be repeated."
)
@options.labels
@options.gallery
@options.identification_threshold
@options.min_quality
@options.table_output
@click.option("--paths", "paths_only", is_flag=True, help="Print only the photos' paths.")
@options.add_loader_options()
def main(
    sources: tuple[Path, ...],
    examples: tuple[Path, ...],
    identities: tuple[str, ...],
    labels: Path | None,
    gallery: tuple[Path, ...],
    threshold: float | None,
    min_quality: float | None,
    output: Path | None,
    paths_only: bool,
    loader: EmbeddingLoader,
) -> None:
    """Find every photo of a person, or of several people together, best first.

    INPUTS are photos or embeddings files. The result has the columns of classify-faces. Several --like photos of one
    person find that person; those of different people find the photos that show them all.

    \b
      find-faces album.h5 --like selfie.jpg -o found.csv
      find-faces album.h5 --labels labels.csv --person Ann --person Bob --paths
    """
    from facecli.pipeline.identification import IdentificationConfig
    from facecli.pipeline.identification_csv import write_identifications
    from facecli.pipeline.retrieval import retrieve_by_example, retrieve_by_identity

    if bool(examples) == bool(identities) or bool(identities) != bool(labels or gallery):
        raise click.UsageError("give --like PHOTO, or else --person NAME with --labels or --gallery")
    options.reject_media_options([*sources, *gallery, *examples, *filter(None, [labels])])
    config = IdentificationConfig(gallery=gallery, labels=labels, threshold=threshold, min_quality=min_quality)
    matches, result = (
        retrieve_by_example(sources, examples, config, loader)
        if examples
        else retrieve_by_identity(sources, identities, config, loader)
    )
    media_paths = list(dict.fromkeys(matches.path))
    if output or not paths_only:
        write_identifications(output, matches, result, loader.images)
    for path in media_paths if paths_only else ():
        click.echo(path.encode(errors="surrogateescape"))
    print_status(f"{len(matches)} faces found in {len(media_paths)} photos")
