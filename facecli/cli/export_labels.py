from pathlib import Path

import click

from facecli.cli import options
from facecli.cli.base import INPUT, command, print_status


@command("export-labels")
@click.argument("table_path", metavar="TABLE", type=INPUT)
@options.images
def main(table_path: Path, images: Path | None) -> None:
    """Write the names of a labels or names CSV into PHOTO.jpg.xmp sidecars, for digiKam, Immich and others.

    No photo is changed. A new sidecar starts from the photo's metadata. In a sidecar that exists, only the
    regions of these faces change, and only a confirmed label replaces a name.

    \b
      export-labels labels.csv
    """
    from facecli.labeling.xmp_export import export_regions

    counts = export_regions(table_path, images)
    print_status(
        f"{counts['faces']} faces named in {counts['sidecars']} sidecars, {counts['errors']} photos had errors"
    )
