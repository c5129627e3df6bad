"""The images of the labeling page. A tile ID is a face index, or else −1, −2, … for the photos without a face."""

import math
import os

from werkzeug.exceptions import NotFound

from facecli.core.errors import UnreadableMediaError
from facecli.core.records import MediaItem
from facecli.io.images import WORKING_SIZE, LazyImage, encode_image, load_image_at
from facecli.io.videos import is_video
from facecli.labeling.album import Album
from facecli.visualization.thumbnails import make_thumbnail

THUMBNAIL_SIZE = 160  # pixels
THUMBNAIL_SCALE = 1.5  # relative to the face box
MAX_PHOTO_SIZE = 2 * WORKING_SIZE  # pixels; faces that the detector missed are often small


class MediaSource:
    """Decodes the media files of `album`, and encodes JPEGs, which every browser shows."""

    def __init__(self, album: Album) -> None:
        self._album = album
        self.faceless_items = [
            item for item in album.embeddings.faceless_items if not item.is_unreadable and not is_video(item.path)
        ]

    def get_item(self, tile_id: int) -> MediaItem:
        """Return the media file of `tile_id`, with only its face. Raise `NotFound` for an unknown ID."""
        try:
            return self.faceless_items[-1 - tile_id] if tile_id < 0 else self._album.get_face_item(tile_id)
        except LookupError:
            raise NotFound from None

    def get_time(self, tile_id: int) -> float:
        """Return the time in seconds of the video frame of `tile_id`, or NaN for a photo."""
        return float(next(iter(self.get_item(tile_id).detections.time), math.nan))

    def load_image(self, tile_id: int) -> LazyImage:
        """Raise `UnreadableMediaError`, with the path, if the file is missing or has changed since it was embedded."""
        item = self.get_item(tile_id)
        try:
            return load_image_at(item.path, self.get_time(tile_id), item.cache_key)
        except UnreadableMediaError as error:
            raise UnreadableMediaError(f"{format_path(item.path)}: {error}") from error

    def encode_thumbnail(self, tile_id: int) -> bytes:
        image = self.load_image(tile_id)
        if faces := self.get_item(tile_id).faces:
            pixels = make_thumbnail(image, faces.box[0], THUMBNAIL_SCALE, THUMBNAIL_SIZE, keep_inside=True)
        else:
            pixels, _ = image.resize_by_scale(min(1, 2 * THUMBNAIL_SIZE / max(image.size)))
        return encode_image(pixels, quality=85)

    def encode_photo(self, tile_id: int) -> bytes:
        image = self.load_image(tile_id)
        return encode_image(image.resize_by_scale(min(1, MAX_PHOTO_SIZE / max(image.size)))[0], quality=88)


def format_path(path: str) -> str:
    """Return `path` as valid Unicode. A file name's bytes need not be UTF-8."""
    return os.fsencode(path).decode(errors="replace")
