"""A `serve-faces` process on 127.0.0.1, and synthetic galleries."""

import os
from pathlib import Path
from urllib.parse import quote

import numpy as np
import requests

from facecli.core.records import Faces, MediaItem
from facecli.embedding.lookup import find_embedder
from facecli.io.embeddings import write_embeddings
from tests.helpers import start_command

EMBEDDER = "faceid-small"
KEY = "test-key"


class Server:
    def __init__(self, gallery_path, *options, key=KEY):
        self.gallery_path = Path(gallery_path)
        arguments = ["--gallery", gallery_path, "--embedder", EMBEDDER, "-j", 1, *options]
        self.process = start_command("serve-faces", *arguments, env=os.environ | {"FACECLI_API_KEY": key})
        self.url = self.process.stdout.readline().strip()
        assert self.url.startswith("http://127.0.0.1:"), self.process.stderr.read()
        self.key = key or self.process.stderr.readline().strip().removeprefix("FACECLI_API_KEY=")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()

    def send(self, method, path, *images, **options):
        """Send `images`, which are paths or bytes, as the field `image`, and return the response."""
        contents = [image if isinstance(image, bytes) else Path(image).read_bytes() for image in images]
        options.setdefault("files", [("image", ("image", content)) for content in contents])
        options.setdefault("headers", {"Authorization": f"Bearer {self.key}"})
        with requests.Session() as session:
            session.trust_env = False  # no proxy
            return session.request(method, self.url + path, timeout=120, **options)

    def post(self, path, *images, **fields):
        response = self.send("POST", path, *images, data=fields)
        assert response.status_code == 200, response.text
        return response.json()

    def enroll(self, name, image):
        return self.post(f"/identities/{quote(name, safe='')}", image)

    def list_names(self):
        return self.send("GET", "/identities").json()["identities"]


def make_face(seed):
    """Return one face with a random embedding of the length of `EMBEDDER`'s."""
    return Faces.of([0, 0, 9, 9], embedding=np.random.default_rng(seed).normal(size=(1, 512)), quality=[0.9])


def write_synthetic_gallery(path, identity_count):
    items = [
        MediaItem(f"{seed}.jpg", faces=make_face(seed).replace_columns(label=[f"id{seed}"]))
        for seed in range(identity_count)
    ]
    write_embeddings(Path(path), find_embedder(EMBEDDER).spec, 512, items)
    return Path(path)


def find_traces(directory, *byte_strings):
    """Return the files in `directory` that contain one of `byte_strings`."""
    files = filter(Path.is_file, Path(directory).iterdir())
    return [path.name for path in files if any(content in path.read_bytes() for content in byte_strings)]
