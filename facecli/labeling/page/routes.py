"""The URLs of the labeling page."""

import os
import threading
from pathlib import Path

from flask import Blueprint, Response, jsonify, request, send_from_directory

from facecli.labeling.album import Album
from facecli.labeling.page.actions import apply_action
from facecli.labeling.page.media import MediaSource
from facecli.labeling.page.views import PageViews

STATIC_DIRECTORY = Path(__file__).with_name("static")
# The system's table can be wrong, as in some Windows registries, and a browser refuses a module of another type.
MIME_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}


def create_blueprint(album: Album, media: MediaSource, views: PageViews) -> Blueprint:
    blueprint = Blueprint("page", __name__)
    lock = threading.Lock()  # of `album` and `views`

    @blueprint.get("/")
    @blueprint.get("/static/<name>")
    def get_static_file(name: str = "page.html") -> Response:
        return send_from_directory(STATIC_DIRECTORY, name, mimetype=MIME_TYPES.get(os.path.splitext(name)[1]))

    @blueprint.get("/state")
    def get_state() -> Response:
        with lock:
            return jsonify(views.get_state(*(request.args.get(name, "") for name in ("kind", "key", "order"))))

    @blueprint.post("/change")
    def apply_change() -> Response:
        action = request.get_json()
        with lock:
            return jsonify(apply_action(album, media, action))

    @blueprint.get("/merge-candidates")
    def list_merge_candidates() -> Response:
        with lock:
            return jsonify(views.list_merge_candidates(request.args["identity"]))

    @blueprint.get("/tiles")
    def list_tile_details() -> Response:
        return jsonify(list(map(views.get_tile_details, request.args.getlist("id", int))))

    @blueprint.get("/faces/<int(signed=True):tile_id>.jpg")
    def get_thumbnail(tile_id: int) -> Response:
        return Response(media.encode_thumbnail(tile_id), mimetype="image/jpeg")

    @blueprint.get("/photos/<int(signed=True):tile_id>.jpg")
    def get_photo_image(tile_id: int) -> Response:
        return Response(media.encode_photo(tile_id), mimetype="image/jpeg")

    @blueprint.get("/photos/<int(signed=True):tile_id>")
    def get_photo(tile_id: int) -> Response:
        size = media.load_image(tile_id).size
        with lock:
            return jsonify(views.get_photo(tile_id, size))

    return blueprint
