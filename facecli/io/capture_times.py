"""When a photo or a video was taken, from its metadata or from a Google Takeout sidecar. No pixel is decoded."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
from PIL import ExifTags, Image

from facecli.core.records import MediaItem
from facecli.io import jpeg_xl
from facecli.io.directory_scan import RAW_SUFFIXES
from facecli.io.image_decoding import FORMATS, open_image
from facecli.io.images import read_image_bytes
from facecli.io.videos import is_video, open_video

TIME_PATTERN = re.compile(r"(\d{4})[:-](\d\d)[:-](\d\d)[ T](\d\d):(\d\d):(\d\d)")
RAW_TIME_PATTERN = re.compile(rb"([12]\d{3}:\d\d:\d\d \d\d:\d\d:\d\d)\0")
XMP_TIME_PATTERN = re.compile(rb"""(?:exif:DateTimeOriginal|photoshop:DateCreated|xmp:CreateDate)[>="']+([\d:T-]+)""")
RAW_HEADER_BYTES = 2**18
EPOCH_DATES = ("1904-01-01", "1970-01-01")  # what a device without a clock writes
TAKEOUT_MAX_STEM_LENGTH = 46  # Takeout truncates the name of a sidecar
TAKEOUT_NAME_PATTERN = re.compile(r"(.*?)(?:-edited)?(\(\d+\))?(\.[^.]*)?$", re.DOTALL)


def add_capture_time(item: MediaItem) -> MediaItem:
    """Return `item` with the `capture_time` of its faces, unless they already have one."""
    faces = item.detections
    if not np.isnat(faces.capture_time).any() or (time := read_capture_time(item.path)) is None:
        return item
    return replace(item, faces=faces.replace_columns(capture_time=np.full(len(faces), np.datetime64(time, "s"))))


def read_capture_time(path: str) -> datetime | None:
    """Return the naive capture time of `path`: local time if the file records that, or else UTC. None if unknown."""
    for read_texts in (_read_video_times if is_video(path) else _read_image_times, _read_takeout_times):
        with suppress(Exception):  # damaged metadata raises errors of many kinds
            if time := next(filter(None, map(_parse_time, read_texts(path))), None):
                return time
    return None


def _parse_time(text: object) -> datetime | None:
    if match := TIME_PATTERN.match(str(text)):
        with suppress(ValueError):
            time = datetime.fromisoformat("{}-{}-{}T{}:{}:{}".format(*match.groups()))
            return None if time.date().isoformat() in EPOCH_DATES else time
    return None


def _read_image_times(path: str) -> list[object]:
    if os.path.splitext(path)[1].lower() in RAW_SUFFIXES:
        return _read_raw_times(path)
    try:
        with Image.open(path, formats=FORMATS) as image:
            return _get_metadata_times(image)
    except Image.UnidentifiedImageError:
        content = read_image_bytes(path)
    if not content.startswith(jpeg_xl.SIGNATURES):
        return _get_metadata_times(open_image(content))
    box = jpeg_xl.read_metadata_box(content, b"Exif")  # it starts with the offset of the TIFF header
    header = Image.Image()
    header.info["exif"] = box[4 + int.from_bytes(box[:4]) :]
    return _get_metadata_times(header)


def _get_metadata_times(image: Image.Image) -> list[object]:
    tags = Image.Image.getexif(image).get_ifd(ExifTags.IFD.Exif)  # PNG's override would decode the pixels
    xmp_times = map(bytes.decode, XMP_TIME_PATTERN.findall(image.info.get("xmp") or b""))
    return [tags.get(ExifTags.Base.DateTimeOriginal), tags.get(ExifTags.Base.DateTimeDigitized), *xmp_times]


def _read_raw_times(path: str) -> list[object]:
    """Return the EXIF times in the header of any RAW container, the most frequent and then the earliest first.

    The original and the digitized time are equal, and a modification time is later. LibRaw would first decode the file.
    """
    with open(path, "rb") as file:
        counts = Counter(RAW_TIME_PATTERN.findall(file.read(RAW_HEADER_BYTES)))
    return [text.decode() for text in sorted(counts, key=lambda text: (-counts[text], text))]


def _read_video_times(path: str) -> list[object]:
    with open_video(path) as video:
        tags = {key.lower(): value for key, value in video.container.metadata.items()}
    return [tags.get("com.apple.quicktime.creationdate"), tags.get("creation_time")]  # local time, then UTC


def _read_takeout_times(path: str) -> Iterator[object]:
    """Yield the times in the sidecars of `path`. That of `a(1).jpg` is `a.jpg.supplemental-metadata(1).json`."""
    directory, name = os.path.split(path)
    stem, number, suffix = TAKEOUT_NAME_PATTERN.findall(name)[0]
    for media_name, counter in dict.fromkeys([(name, ""), (stem + suffix, number)]):
        for sidecar_stem in (f"{media_name}.supplemental-metadata", media_name):
            for length in {TAKEOUT_MAX_STEM_LENGTH, max(len(sidecar_stem), TAKEOUT_MAX_STEM_LENGTH)}:
                sidecar_path = os.path.join(directory, f"{sidecar_stem[:length]}{counter}.json")
                if os.path.isfile(sidecar_path):
                    timestamp = json.loads(read_image_bytes(sidecar_path))["photoTakenTime"]["timestamp"]
                    yield datetime.fromtimestamp(int(timestamp), UTC)
