from pathlib import Path
from typing import TYPE_CHECKING

import click

from facecli.cli import options
from facecli.cli.base import INPUT, command, print_status

if TYPE_CHECKING:
    from facecli.pipeline.embedding_loader import EmbeddingLoader


@command("label-faces")
@click.argument("sources", metavar="INPUTS...", nargs=-1, required=True, type=INPUT)
@options.writable_labels
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="Server port; 0 selects a free one.")
@click.option("--open", "open_browser", is_flag=True, help="Open the page in your browser.")
@options.identification_threshold
@options.min_quality
@options.add_loader_options(with_flip=False)
def main(
    sources: tuple[Path, ...],
    labels: Path,
    port: int,
    open_browser: bool,
    threshold: float | None,
    min_quality: float | None,
    loader: EmbeddingLoader,
) -> None:
    """Serve a page on which you label the faces of an album, and correct the labels.

    INPUTS are embeddings files or photos. The page's URL is printed, and works only on this machine. Each
    decision is saved in the labels file immediately. Ctrl-C stops the server.

    \b
      label-faces album.h5 --labels labels.csv --open
    """
    import logging
    import threading
    import webbrowser
    from contextlib import suppress
    from dataclasses import replace

    from facecli.core.errors import FacecliError
    from facecli.io.labels_document import VIDEO_COLUMNS, LabelsDocument
    from facecli.io.videos import is_video
    from facecli.labeling.album import Album
    from facecli.labeling.page.media import MediaSource
    from facecli.labeling.page.routes import create_blueprint
    from facecli.labeling.page.server import start_server
    from facecli.labeling.page.views import PageViews
    from facecli.labeling.sections import SectionBuilder

    options.reject_media_options(sources)
    document = LabelsDocument(labels, loader.images)  # validate the labels file before embedding
    embeddings = replace(loader, output=labels).load(sources).drop_augmented()
    if not embeddings or not embeddings.faces.size.min() > 0:
        raise FacecliError(
            f"{sources[0]}: {'its faces have no boxes to show them by' if embeddings else 'no face was found'}"
        )
    if any(map(is_video, embeddings.path)):
        document.require_columns(VIDEO_COLUMNS)
    album = Album(embeddings, document)
    media = MediaSource(album)
    views = PageViews(album, SectionBuilder(album, threshold, min_quality), media, sources)
    server, url = start_server(create_blueprint(album, media, views), port)
    for warning in views.list_warnings():
        logging.getLogger(__name__).warning("%s", warning)
    click.echo(url)
    print_status(
        f"{len(embeddings)} faces are ready to be named; decisions are saved in {labels}. Ctrl-C stops the server"
    )
    if open_browser:
        threading.Thread(
            target=webbrowser.open, args=[url], daemon=True
        ).start()  # it can block until the browser exits
    with suppress(KeyboardInterrupt):
        server.serve_forever()
