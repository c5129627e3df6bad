from pathlib import Path

from facecli.cli import options
from facecli.cli.base import command, print_status


@command("import-labels")
@options.media_sources
@options.writable_labels
@options.images
def main(sources: tuple[Path, ...], labels: Path, images: Path | None) -> None:
    """Add the faces that were named in digiKam, Lightroom, Picasa or Windows to your labels file.

    It reads the face regions in each photo's XMP, and in PHOTO.xmp and PHOTO.jpg.xmp beside it.

    \b
      import-labels album/ --labels labels.csv
    """
    from facecli.io.labels_document import LabelsDocument
    from facecli.io.media_lists import collect_media
    from facecli.labeling.xmp_import import import_regions

    document = LabelsDocument(labels, images)
    items = collect_media(sources, images)
    counts = import_regions(items, document)
    print_status(
        f"{len(items)} photos processed, {counts['added']} labels added, {counts['existing']} known already, "
        f"{counts['errors']} had errors"
    )
