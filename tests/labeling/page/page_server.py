"""A labeling server in the test's process, on an album of synthetic embeddings and small images."""

import threading
from pathlib import Path

import numpy as np
from PIL import Image
from werkzeug.test import Client
from werkzeug.wrappers import Request

from facecli.core.cache_keys import make_cache_key
from facecli.core.embeddings import Embeddings
from facecli.core.records import NO_FACE, Faces, MediaItem
from facecli.embedding.lookup import find_embedder
from facecli.io.embeddings import write_embeddings
from facecli.io.images import compute_media_digest
from facecli.io.labels_document import LabelsDocument
from facecli.labeling.album import Album
from facecli.labeling.page.media import MediaSource
from facecli.labeling.page.routes import create_blueprint
from facecli.labeling.page.server import start_server
from facecli.labeling.page.views import PageViews
from facecli.labeling.sections import SectionBuilder
from tests.helpers import read_rows, save_image

BOX = (10, 20, 50, 60)
IMAGE_SIZE = (160, 120)
DIMENSION_COUNT = 128
LABELS_PATH = Path("labels.csv")


def create_embeddings(face_counts=(5, 4, 3, 1)):
    """Save album/a0.png, a1.png, … b0.png, … with one face each and one letter per identity, and album/empty.png.

    The default has faces 0 to 4, 5 to 8, 9 to 11, and 12. Later faces have earlier capture times.
    """
    rng = np.random.default_rng(0)
    items = []

    def add_item(name, **fields):
        path = save_image(Image.new("RGB", IMAGE_SIZE, (len(items) % 256, len(items) // 256, 0)), f"album/{name}.png")
        items.append(MediaItem(path, cache_key=make_cache_key(compute_media_digest(path), b""), **fields))

    for letter, face_count in zip("abcdefghijklmnop", face_counts, strict=False):
        centroid = rng.normal(size=DIMENSION_COUNT)
        for number in range(face_count):
            embedding = centroid + 0.5 * rng.normal(size=DIMENSION_COUNT)
            capture_time = np.datetime64("2020-12-31") - np.timedelta64(len(items), "D")
            add_item(
                f"{letter}{number}",
                faces=Faces.of(BOX, embedding=[embedding], quality=[1], capture_time=[capture_time]),
            )
    add_item("empty", faces=Faces.of(), status=NO_FACE)
    spec = find_embedder("faceid-small").spec
    write_embeddings(Path("album.h5"), spec, DIMENSION_COUNT, items)
    return Embeddings.of(spec, items)


def read_saved_labels():
    rows = read_rows(LABELS_PATH) if LABELS_PATH.exists() else []
    return [(Path(row["path"]).stem, row["label"], row["verdict"]) for row in rows]


class PageServer:
    """`intercept`, if set, gets each request first, and can delay it or return a response in its place."""

    def __init__(self, embeddings, document=None):
        self.album = Album(embeddings, document or LabelsDocument(LABELS_PATH))
        media = MediaSource(self.album)
        views = PageViews(self.album, SectionBuilder(self.album, None, None), media, [Path("album.h5")])
        self._server, self.url = start_server(create_blueprint(self.album, media, views), 0)
        self._app = self._server.app
        self._server.app = self._handle_request
        self._thread = threading.Thread(target=self._server.serve_forever, args=[0.01])
        self._thread.start()
        self.intercept = None

    def _handle_request(self, environment, start_response):
        response = self.intercept and self.intercept(Request(environment, shallow=True))
        return (response or self._app)(environment, start_response)

    def stop(self):
        self._server.shutdown()
        self._thread.join()

    def _send_request(self, method, path, **options):
        origin, token, _ = self.url.rsplit("/", 2)
        return Client(self._app).open(f"/{token}/{path}", origin, method=method, **options)

    def get(self, path, **query):
        return self._send_request("GET", path, query_string=query)

    def post(self, action, **fields):
        """Send `action`, by default as from a page that is up to date."""
        self.album.load_user_labels()
        request = {"action": action, "revision": self.album.history.revision, **fields}
        return self._send_request("POST", "change", json=request)

    def apply(self, action, **fields):
        """Send `action`, which must succeed, and return the response's JSON."""
        response = self.post(action, **fields)
        assert response.status_code == 200, response.text
        return response.json

    def get_state(self, **query):
        return self.get("state", **query).json

    def list_sections(self):
        return [(section["kind"], section["key"], section["count"]) for section in self.get_state()["sections"]]
