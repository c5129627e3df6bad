"""The OpenAPI 3.1 description of the service, which /openapi.json serves."""

from typing import Any

from facecli import __version__
from facecli.core.identity import MAX_NAME_LENGTH
from facecli.core.records import LOW_QUALITY, OK
from facecli.server.limits import BODY_TIMEOUT_SECONDS, MAX_BODY_BYTES, MAX_IMAGE_PIXELS

type Json = dict[str, Any]

ERROR_DESCRIPTIONS = {
    400: "The form, a field or the name is invalid.",
    401: "The key is missing or wrong.",
    404: "No identity of that name is enrolled.",
    408: f"The body did not arrive within {BODY_TIMEOUT_SECONDS} seconds.",
    413: f"The body exceeds {MAX_BODY_BYTES >> 20} MiB, or the image {MAX_IMAGE_PIXELS // 10**6} megapixels.",
    422: "The image cannot be decoded or, in an enrollment, has no face of the minimum quality.",
    503: "The queue is full, or the gallery file is locked or unusable. Repeat the request later.",
}
KEY_ERRORS = (400, 401, 503)
IMAGE_ERRORS = (*KEY_ERRORS, 408, 413, 422)

NUMBER = {"type": "number"}
IMAGE = {"type": "string", "format": "binary", "description": "The content of an image file."}
NAME_PATTERN = r"^[^\u0000-\u001f\ufffd-\uffff]*$"
NAME = {
    "type": "string",
    "minLength": 1,
    "maxLength": MAX_NAME_LENGTH,
    "pattern": NAME_PATTERN,
    "description": 'It matches in any case, Unicode form and spacing, and cannot be blank or "unknown".',
}
FAR = {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1, "description": "The target false match rate."}
QUALITY = {"type": ["number", "null"], "minimum": 0, "maximum": 1}


def build_document() -> Json:
    name_parameter = {"name": "name", "in": "path", "required": True, "schema": NAME}
    image_form = _make_object({"image": IMAGE})
    verification_form = {
        "oneOf": [
            _make_object({"image": _make_array(IMAGE, 2)}, far=FAR),
            _make_object({"image": IMAGE, "identity": NAME}, far=FAR),
        ]
    }
    embedded_faces = _make_array(_make_face(embedding=_make_array(NUMBER), quality=QUALITY))
    identified_face = _make_face(
        label={"type": "string", "description": 'A name, or "unknown".'},
        score={"type": ["number", "null"], "minimum": 0, "maximum": 1, "description": "0.5 or more gives a name."},
        status={"enum": [OK, LOW_QUALITY]},
        similarity={"type": ["number", "null"], "description": "To the best candidate, in the embedder's units."},
        quality=QUALITY,
    )
    verdict = {
        "match": {"type": ["boolean", "null"], "description": "Null if a face is missing or of low quality."},
        "score": {"type": ["number", "null"]},
        "status": {"type": "string", "description": '"ok", or the reason why there is no decision.'},
        "threshold": NUMBER,
    }
    identities = {
        "identities": _make_array({"type": "string"}),
        "pending_changes": {
            "type": "integer",
            "description": "Changed identities that the threshold does not reflect.",
        },
    }
    enrollment = {
        "identity": {"type": "string"},
        "face": _make_face(quality=QUALITY),
        "face_count": {"type": "integer", "minimum": 1, "description": "Of the image. Only the main face is enrolled."},
    }
    detections = {"faces": _make_array(_make_face())}
    embeddings = {"faces": embedded_faces, "embedder": {"type": "string"}}
    identifications = {"faces": _make_array(identified_face)}
    erasure = {"identity": {"type": "string"}}
    paths = {
        "/detect": {"post": _make_operation("detect", "Detect faces.", detections, IMAGE_ERRORS, image_form)},
        "/embed": {"post": _make_operation("embed", "Detect and embed faces.", embeddings, IMAGE_ERRORS, image_form)},
        "/identify": {
            "post": _make_operation("identify", "Identify faces.", identifications, IMAGE_ERRORS, image_form)
        },
        "/verify": {
            "post": _make_operation(
                "verify", "Compare two main faces.", verdict, (*IMAGE_ERRORS, 404), verification_form
            )
        },
        "/identities": {"get": _make_operation("listIdentities", "List the names.", identities, KEY_ERRORS)},
        "/identities/{name}": {
            "parameters": [name_parameter],
            "post": _make_operation("enroll", "Enroll the main face.", enrollment, IMAGE_ERRORS, image_form),
            "delete": _make_operation("erase", "Erase the identity.", erasure, (*KEY_ERRORS, 404)),
        },
        "/health": {"get": _make_operation("getHealth", "Check that the service runs.", {"status": {"const": OK}})},
        "/openapi.json": {"get": _make_operation("getDescription", "Get this document.", None)},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "facecli", "version": __version__, "description": "There is no liveness check."},
        "paths": paths,
        "components": {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }


def _make_operation(
    identifier: str, summary: str, properties: Json | None, errors: tuple[int, ...] = (), form: Json | None = None
) -> Json:
    """Describe an operation that answers with `properties`, or any object if None. With 401 it requires the key."""
    error = _make_object({"error": {"type": "string"}})
    responses = {
        "200": _make_response("Success.", _make_object(properties) if properties else {"type": "object"}),
        **{str(status): _make_response(ERROR_DESCRIPTIONS[status], error) for status in sorted(errors)},
    }
    body = {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": form}}}} if form else {}
    security: list[Json] = [{"key": []}] if 401 in errors else []
    return {"operationId": identifier, "summary": summary, "security": security, **body, "responses": responses}


def _make_response(description: str, schema: Json) -> Json:
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def _make_face(**extra_properties: Json) -> Json:
    return _make_object(
        {
            "box": _make_array(NUMBER, 4) | {"description": "min_x, min_y, max_x, max_y, in the upright image."},
            "prob": {"type": "number", "minimum": 0, "maximum": 1},
            "points": _make_array(_make_array(NUMBER, 2), 5) | {"description": "The eyes, nose and mouth corners."},
            **extra_properties,
        }
    )


def _make_object(required: Json, **optional: Json) -> Json:
    return {
        "type": "object",
        "properties": required | optional,
        "required": list(required),
        "additionalProperties": False,
    }


def _make_array(items: Json, length: int | None = None) -> Json:
    return {"type": "array", "items": items} | ({"minItems": length, "maxItems": length} if length else {})
