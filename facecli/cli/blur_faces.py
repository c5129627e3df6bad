from pathlib import Path
from typing import TYPE_CHECKING

import click

from facecli.cli import options
from facecli.cli.base import INPUT, OUTPUT_DIRECTORY, OutputPath, command, print_status
from facecli.core.errors import FacecliError
from facecli.core.file_kinds import FileKind

if TYPE_CHECKING:
    from facecli.pipeline.embedding_loader import EmbeddingLoader


@command("blur-faces")
@click.argument("sources", metavar="INPUTS...", nargs=-1, required=True, type=INPUT)
@click.option(
    "-o", "--output", "output_directory", type=OUTPUT_DIRECTORY, required=True, help="The directory for the copies."
)
@click.option(
    "--keep", type=INPUT, multiple=True, help="People to leave visible: a directory per person, a list or embeddings."
)
@click.option("--hide", type=INPUT, multiple=True, help="Mask only these people, given as for --keep.")
@click.option(
    "--person", "identities", metavar="NAME", multiple=True, help="Only these, from --keep, --hide or --labels."
)
@options.labels
@click.option("--style", type=click.Choice(["blur", "mosaic", "solid"]), default="blur", help="How a face is masked.")
@click.option(
    "--keep-copyright", "keep_attribution", is_flag=True, help="Keep the author and the copyright notice in the copies."
)
@click.option(
    "--review",
    "review_path",
    type=OutputPath(".html", ".htm", kind=FileKind.REVIEW_PAGE, allow_stream=False),
    help="Write a private page of the visible faces, the least certain masks and the copies.",
)
@options.add_loader_options(with_flip=False)
def main(
    sources: tuple[Path, ...],
    output_directory: Path,
    keep: tuple[Path, ...],
    hide: tuple[Path, ...],
    identities: tuple[str, ...],
    labels: Path | None,
    style: str,
    keep_attribution: bool,
    review_path: Path | None,
    loader: EmbeddingLoader,
) -> None:
    """Copy photos and videos with the faces masked: all, all but some people's, or only some people's.

    INPUTS are files, directories or lists. Low-confidence detections are masked too, as are the boxes in a list, and
    the copies have no metadata. A face can still be missed, so look at the copies before you publish them.

    \b
      blur-faces party/ -o public/ --review check.html
      blur-faces clip.mp4 -o public/ --keep agreed/
      blur-faces event/ -o public/ --hide opted-out/
    """
    from facecli.anonymization.anonymizer import Anonymizer, CopyOptions
    from facecli.anonymization.mask_rows import read_input_boxes
    from facecli.anonymization.policy import MaskingPolicy
    from facecli.io.media_lists import collect_media
    from facecli.pipeline.identification import IdentificationConfig

    options.reject_options(["keep"] if hide else [], "with --hide")
    options.reject_options([] if keep or hide or labels else ["identities"], "without --labels, --keep or --hide")
    options.reject_options([] if keep or hide or identities else ["embedder"], "where nobody is kept or hidden")
    if review_path and review_path.resolve().is_relative_to(output_directory.resolve()):
        raise click.UsageError(f"--review shows unmasked faces, so it must be outside {output_directory}")
    items = collect_media(
        sources, loader.images, keep_boxes=False, people=False, videos=loader.videos, keep_raw_pairs=True
    )
    anonymizer = Anonymizer(output_directory, sources, items, CopyOptions(style, keep_attribution), loader)
    config = IdentificationConfig(gallery=keep or hide, labels=labels)
    input_rows = read_input_boxes(sources, loader.images)
    result = anonymizer.write(MaskingPolicy.load(config, identities, input_rows, loader, is_blocklist=bool(hide)))
    if review_path:
        from facecli.anonymization.review import write_review_page

        write_review_page(review_path, result, loader.runner.for_repeat_pass())
    print_status(result.format_summary())
    if result.unmet_paths:
        raise FacecliError(f"{result.unmet_paths[0]}: a row asks for a mask in it, but it was not copied")
