"""Canonicalizing the spelling of each identity when labels are loaded, so that later stages compare names with `==`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from facecli.core.embeddings import Embeddings
from facecli.core.identity import IdentitySpellings
from facecli.core.records import Faces, MediaItem


def canonicalize_embeddings(embeddings: Embeddings, spellings: IdentitySpellings, source: object) -> Embeddings:
    """Return `embeddings` with its labels as in `spellings`. `source` names it in the report of merged spellings."""
    names = [*embeddings.faces.label, *(item.label for item in embeddings.faceless_items)]
    if not (replacements := spellings.register(names, source)):
        return embeddings
    faceless = [_replace_item_names(item, replacements) for item in embeddings.faceless_items]
    return replace(embeddings, faces=_replace_face_names(embeddings.faces, replacements), faceless_items=faceless)


def canonicalize_media_items(
    items: Sequence[MediaItem], spellings: IdentitySpellings, source: object
) -> list[MediaItem]:
    """Return `items` with their labels, pending ones included, spelled as in `spellings`."""
    replacements = spellings.register((name for item in items for name in _list_item_names(item)), source)
    return [_replace_item_names(item, replacements) for item in items] if replacements else list(items)


def _list_item_names(item: MediaItem) -> list[str]:
    face_names = () if item.faces is None else item.faces.label
    return [item.label, *face_names, *(label.name for label in item.labels)]


def _replace_item_names(item: MediaItem, replacements: Mapping[str, str]) -> MediaItem:
    return replace(
        item,
        label=replacements.get(item.label, item.label),
        faces=item.faces and _replace_face_names(item.faces, replacements),
        labels=tuple(replace(label, name=replacements.get(label.name, label.name)) for label in item.labels),
    )


def _replace_face_names(faces: Faces, replacements: Mapping[str, str]) -> Faces:
    return faces.replace_columns(label=[replacements.get(name, name) for name in faces.label])
