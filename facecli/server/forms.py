"""Reading a request's multipart form, in memory and within the limits."""

import asyncio
from collections.abc import AsyncGenerator, Collection
from dataclasses import dataclass

from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request

from facecli.core.errors import FacecliError
from facecli.server.limits import BODY_TIMEOUT_SECONDS, MAX_BODY_BYTES, MAX_FIELD_BYTES, TooLargeError

IMAGE_FIELD = "image"
MAX_PART_COUNT = 8


@dataclass(frozen=True)
class Form:
    images: list[bytes]
    fields: dict[str, str]


class _InMemoryParser(MultiPartParser):
    spool_max_size = MAX_BODY_BYTES + 1  # no image reaches a temporary file


async def read_form(request: Request, field_names: Collection[str] = ()) -> Form:
    """Return the files of the field `image`, and the text fields in `field_names`. Any other field is an error."""
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise _make_size_error()
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise FacecliError(f"expected a multipart/form-data body with the file field {IMAGE_FIELD!r}")
    parser = _InMemoryParser(
        request.headers,
        _iterate_body(request),
        max_files=MAX_PART_COUNT,
        max_fields=MAX_PART_COUNT,
        max_part_size=MAX_FIELD_BYTES,
    )
    try:
        async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
            parts = await parser.parse()
    except TimeoutError:
        raise HTTPException(408, f"the body did not arrive within {BODY_TIMEOUT_SECONDS} seconds") from None
    except (MultiPartException, ClientDisconnect, ValueError) as error:
        raise FacecliError(f"the multipart body is invalid: {error}") from None
    form = Form([], {})
    for name, value in parts.multi_items():
        if name == IMAGE_FIELD and not isinstance(value, str):
            with value.file as file:
                form.images.append(file.read())
        elif name == IMAGE_FIELD:
            raise FacecliError(f"{name!r} must be a file with a file name, not text: no path or URL is read")
        elif name in field_names and name not in form.fields and isinstance(value, str):
            form.fields[name] = value
        else:
            expected = ", ".join([f"{IMAGE_FIELD} (a file)", *(f"{name} (text, once)" for name in field_names)])
            raise FacecliError(f"unexpected field {name[:40]!r}; the fields are {expected}")
    return form


async def read_image(request: Request) -> bytes:
    """Return the only image of a request that has no other field."""
    form = await read_form(request)
    if len(form.images) != 1:
        raise FacecliError(f"expected one file in the field {IMAGE_FIELD!r}, not {len(form.images)}")
    return form.images[0]


async def _iterate_body(request: Request) -> AsyncGenerator[bytes]:
    byte_count = 0
    async for chunk in request.stream():
        byte_count += len(chunk)
        if byte_count > MAX_BODY_BYTES:
            raise _make_size_error()
        yield chunk


def _make_size_error() -> TooLargeError:
    return TooLargeError(f"the body exceeds the limit of {MAX_BODY_BYTES >> 20} MiB")
