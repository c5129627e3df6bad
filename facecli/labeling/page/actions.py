"""The requests that change labels. Each names its faces and identity, and the revision in which they were shown."""

import math
from typing import Any

from werkzeug.exceptions import BadRequest

from facecli.core.errors import FacecliError
from facecli.core.identity import is_same_identity, validate_identity_name
from facecli.core.records import IGNORE, NO, YES, Label
from facecli.labeling.album import Album
from facecli.labeling.page.media import MediaSource

MIN_BOX_SIZE = 4  # pixels

type Json = dict[str, Any]


def apply_action(album: Album, media: MediaSource, request: Any) -> Json:
    """Apply `request`, and return a `message`, the saved `name`, and the `editId` with which it can be undone.

    Without `isMerge`, a rename to an existing identity returns only that `mergeTarget` and the `revision`.
    Raise `StaleRequestError` if the faces or the identity have changed, and `BadRequest` for a malformed request.
    """
    with album.lock_labels():
        match request:
            case {"action": "undo", "editId": int(edit_id)}:
                album.undo_edit(edit_id)
                return {}
            case {"action": "discardLost"}:
                album.lost_entries.clear()
                return {"message": f"Kept {album.path.name} as it is"}
            case {"action": "restoreLost"}:
                if not album.lost_entries:
                    raise FacecliError("there are no lost decisions to restore")
                result = {"message": f"Restored your decisions about {_format_count(album.restore_lost_entries())}"}
            case {"action": "draw", "photo": int(tile_id), "box": list(box), "name": str(name)}:
                result = _draw_face(album, media, tile_id, box, name)
            case {"action": "rename", "identity": str(identity), "name": str(name), "revision": int(revision)}:
                album.history.require_unchanged_identity(identity, revision)
                result = _rename_identity(album, identity, name, revision, request.get("isMerge") is True)
            case {"faces": [_, *_] as faces, "revision": int(revision)}:
                face_count = len(album.embeddings) + len(album.table.drawn_faces.items)
                if not all(type(index) is int and 0 <= index < face_count for index in faces):
                    raise BadRequest
                album.history.require_unchanged_faces(faces, revision)
                result = _label_faces(album, request, sorted(set(faces)), revision)
            case _:
                raise BadRequest
        return result | {"editId": album.history.revision} if "message" in result else result


def _label_faces(album: Album, request: object, faces: list[int], revision: int) -> Json:
    count = _format_count(len(faces))
    match request:
        case {"action": "name", "name": str(name)}:
            name = album.label_faces(faces, YES, name)
            return {"message": f"Named {count} {name}", "name": name}
        case {"action": "confirm", "identity": str(identity)}:
            album.history.require_unchanged_identity(identity, revision)
            return {"message": f"Confirmed {count} as {album.label_faces(faces, YES, identity)}"}
        case {"action": "reject", "identity": str(identity)}:
            album.history.require_unchanged_identity(identity, revision)
            return {"message": f"Marked {count} as not {album.label_faces(faces, NO, identity)}"}
        case {"action": "ignore"}:
            album.label_faces(faces, IGNORE, "")
            return {"message": f"Ignored {count}"}
        case {"action": "restore"}:
            album.remove_labels(faces, [IGNORE])
            return {"message": f"Restored {count}"}
        case {"action": "removeBox"} if faces[0] >= len(album.embeddings):
            album.remove_labels(faces)
            return {"message": f"Removed {count} that you drew"}
    raise BadRequest


def _rename_identity(album: Album, identity: str, name: str, revision: int, is_merge: bool) -> Json:
    target = album.table.canonicalize_name(validate_identity_name(name))
    # The target may be confirmed only in photos that are not among the inputs.
    labels = (entry.row.label for entry in album.table.entries.values() if entry.row)
    is_taken = any(label.verdict == YES and is_same_identity(label.name, target) for label in labels)
    if is_merge and (album.history.has_identity(target) or not is_taken):
        album.history.require_unchanged_identity(target, revision)
    if is_taken and not is_merge and not is_same_identity(identity, target):
        return {"mergeTarget": target, "revision": album.history.revision}
    count = _format_count(sum(state.name == identity for state in album.table.states.values()))
    name = album.rename_identity(identity, name)
    change = f"Merged {identity} into {name}" if is_merge else f"Renamed {identity} to {name}"
    return {"message": f"{change} ({count})", "name": name}


def _draw_face(album: Album, media: MediaSource, tile_id: int, box: list[Any], name: str) -> Json:
    if len(box) != 4 or not all(type(value) in (int, float) and abs(value) < 2**31 for value in box):
        raise BadRequest
    item = media.get_item(tile_id)
    width, height = media.load_image(tile_id).size
    limits = width, height, width, height
    box = [round(float(min(max(value, 0), limit - 1)), 2) for value, limit in zip(box, limits, strict=True)]
    if min(box[2] - box[0], box[3] - box[1]) < MIN_BOX_SIZE:
        raise FacecliError(f"the box must cover at least {MIN_BOX_SIZE}×{MIN_BOX_SIZE} pixels of the photo")
    time = media.get_time(tile_id)
    name = album.add_drawn_face(item, Label(name, tuple(box), time=None if math.isnan(time) else round(time, 3)))
    return {"message": f"Added 1 face, named {name}", "name": name}


def _format_count(face_count: int) -> str:
    return "1 face" if face_count == 1 else f"{face_count:,} faces"
