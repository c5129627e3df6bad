import os
from pathlib import Path
from typing import TYPE_CHECKING

import click

from facecli.cli import options
from facecli.cli.base import COUNT, MODEL, RATE, OutputPath, command, print_status
from facecli.core.file_kinds import FileKind

if TYPE_CHECKING:
    from facecli.detection.stage import DetectionStage

KEY_VARIABLE = "FACECLI_API_KEY"
# Not the option's `type`, which would lock the file for the whole run. The service locks it for each change.
GALLERY_PATH = OutputPath(".h5", ".npz", kind=FileKind.EMBEDDINGS, allow_stream=False)


@command("serve-faces")
@click.option(
    "--gallery",
    metavar="FILE",
    callback=lambda ctx, param, value: GALLERY_PATH.convert(value, param, ctx),
    required=True,
    help="The embeddings file of the enrolled identities. It is created if it does not exist.",
)
@click.option("--host", default="127.0.0.1", help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="Server port; 0 selects a free one.")
@click.option("--embedder", type=MODEL, help="A name or a file.  [default: the gallery's, or faceid-large]")
@click.option("--far", type=RATE, help="Target false positive identification rate (FPIR).  [default: 0.01]")
@options.min_quality
@options.add_detector_options()
@click.option("-j", "--workers", type=COUNT, help="Number of worker processes.  [default: the usable CPUs]")
@click.option("--queue-size", type=COUNT, help="Maximum requests in progress.  [default: 16 per worker, at least 64]")
def main(
    gallery: Path,
    host: str,
    port: int,
    embedder: str | None,
    far: float | None,
    min_quality: float | None,
    detection_stage: DetectionStage,
    workers: int | None,
    queue_size: int | None,
) -> None:
    """Serve detection, embedding, verification and identification over HTTP, with a gallery that can change.

    The base URL is printed when the service is ready. Requests need the header `Authorization: Bearer KEY`. The key is
    FACECLI_API_KEY, or else a random one that is printed on standard error. Ctrl-C or SIGTERM stops the service.

    \b
      serve-faces --gallery known.h5 --port 8000
    """
    import secrets

    from facecli.server.runner import ServiceConfig, run_service

    if not host.strip():
        raise click.UsageError("--host is empty; to listen on every address, give 0.0.0.0")
    GALLERY_PATH.validate_path(gallery)
    given_key = os.environ.get(KEY_VARIABLE, "").strip()
    key = given_key or secrets.token_hex(24)

    def announce_url(url: str) -> None:
        if not given_key:
            print_status(f"{KEY_VARIABLE}={key}")
        click.echo(url)

    config = ServiceConfig(gallery, key, host, port, detection_stage, embedder, far, min_quality, workers, queue_size)
    run_service(config, announce_url)
