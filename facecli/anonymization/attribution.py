"""Selecting the author and the copyright notice, the only descriptive metadata that a copy may keep."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from PIL import ExifTags, Image

from facecli.io.image_decoding import read_embedded_xmp
from facecli.io.xmp import XmpDocument, XmpError, list_array_items
from facecli.io.xmp_descriptive_metadata import convert_descriptive_metadata

# For each tag that is written, the lowercase tags that it is read from, in order of preference.
VIDEO_TAG_SOURCES = {
    "artist": ("artist", "author", "com.apple.quicktime.artist", "com.apple.quicktime.author"),
    "copyright": ("copyright", "com.apple.quicktime.copyright"),
}
PNG_KEYWORDS = {"dc:creator": "Author", "dc:rights": "Copyright"}


@dataclass(frozen=True)
class ImageAttribution:
    authors: tuple[str, ...] = ()
    copyright_notice: str = ""

    @classmethod
    def from_image(cls, image: Image.Image) -> Self:
        """Read each field from the first of XMP, IPTC, EXIF and PNG text that has it."""
        documents = [convert_descriptive_metadata(image)]
        with suppress(XmpError):
            documents.insert(0, XmpDocument(read_embedded_xmp(image)))

        def read_values(name: str) -> list[str]:
            candidates = [_list_texts(document, name) for document in documents]
            png_text = image.info.get(PNG_KEYWORDS[name])
            return next(filter(None, candidates), [png_text] if png_text else [])

        return cls(tuple(read_values("dc:creator")), next(iter(read_values("dc:rights")), ""))

    def __bool__(self) -> bool:
        return bool(self.authors or self.copyright_notice)

    def build_exif_tags(self) -> dict[int, bytes]:
        """Return the EXIF tags, in UTF-8 as the MWG guidelines recommend."""
        texts = {ExifTags.Base.Artist: "; ".join(self.authors), ExifTags.Base.Copyright: self.copyright_notice}
        return {tag: text.encode() for tag, text in texts.items() if text}

    def build_xmp(self) -> bytes:
        document = XmpDocument()
        if self.authors:
            document.add_text_property("dc:creator", "Seq", self.authors)
        if self.copyright_notice:
            document.add_text_property("dc:rights", "Alt", [self.copyright_notice])
        return document.serialize()


def select_video_attribution(metadata: Mapping[str, str]) -> dict[str, str]:
    """Return the `artist` and `copyright` tags for the copy of a container with `metadata`."""
    values = {key.lower(): value for key, value in metadata.items() if value}
    return {tag: values[key] for tag, keys in VIDEO_TAG_SOURCES.items() for key in reversed(keys) if key in values}


def _list_texts(document: XmpDocument, name: str) -> list[str]:
    """Return the non-blank items of the array property `name`, or its value if it is a simple property."""
    items = [item.text or "" for element in document.find_properties(name) for item in list_array_items(element)]
    return [text.strip() for text in items or [document.get_text(name)] if text.strip()]
