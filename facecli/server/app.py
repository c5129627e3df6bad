"""The ASGI application: routes, authentication, admission and the JSON form of results and errors."""

import asyncio
import hmac
import math
import re
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor
from contextlib import suppress
from typing import Any

from starlette.applications import Starlette
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from facecli.core.errors import FacecliError, UnreadableMediaError
from facecli.core.identity import MAX_NAME_LENGTH, validate_identity_name
from facecli.core.numeric import round_for_output
from facecli.core.records import Array, Faces
from facecli.recognition.live_gallery import UnknownIdentityError, UnusableFaceError
from facecli.recognition.verdict import select_pair_threshold, verify_main_faces
from facecli.server.forms import read_form, read_image
from facecli.server.gallery_store import GalleryStore
from facecli.server.inference import InferencePool, Task
from facecli.server.limits import WRITE_QUEUE_TIMEOUT_SECONDS, TooLargeError, UnavailableError
from facecli.server.openapi import NAME_PATTERN, build_document

type Json = dict[str, Any]
type Handler = Callable[[Request], Awaitable[Json]]

STATUS_BY_ERROR = {  # any other `FacecliError` is 400
    UnknownIdentityError: 404,
    TooLargeError: 413,
    UnreadableMediaError: 422,
    UnusableFaceError: 422,
    UnavailableError: 503,
}


class _TextConvertor(PathConvertor):
    regex = "(?s:.*)"  # so that a name with a line break gets its own error message, not 404


register_url_convertor("text", _TextConvertor())


class Service:
    """The request handlers. They run in the event loop, and wait for `pool`, `writer` or a thread for anything slow."""

    def __init__(self, store: GalleryStore, pool: InferencePool, writer: Executor, key: str, queue_size: int) -> None:
        self._store = store
        self._pool = pool
        self._writer = writer
        self._key = key.encode(errors="surrogateescape")
        self._queue_size = queue_size
        self._request_count = 0

    def create_app(self) -> Starlette:
        document = build_document()
        routes = [
            Route("/identify", self._guard({"POST": self._identify}), methods=["POST"]),
            Route("/detect", self._guard({"POST": self._detect}), methods=["POST"]),
            Route("/embed", self._guard({"POST": self._embed}), methods=["POST"]),
            Route("/verify", self._guard({"POST": self._verify}), methods=["POST"]),
            Route("/identities", self._guard({"GET": self._list, "HEAD": self._list}), methods=["GET"]),
            Route(
                "/identities/{name:text}",
                self._guard({"POST": self._enroll, "DELETE": self._erase}),
                methods=["POST", "DELETE"],
            ),
            Route("/health", _serve_constant({"status": "ok"})),
            Route("/openapi.json", _serve_constant(document)),
        ]
        app = Starlette(routes=routes, exception_handlers={HTTPException: _answer_http_error})
        app.router.redirect_slashes = False
        return app

    def _guard(self, handlers: dict[str, Handler]) -> Callable[[Request], Awaitable[Response]]:
        """Return an endpoint that checks the key and the queue before it reads the body and calls a handler."""

        async def handle_request(request: Request) -> Response:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(key.strip(" ").encode("latin-1"), self._key):
                return _make_error_response(401, "expected the header `Authorization: Bearer KEY`, with the right key")
            if self._request_count >= self._queue_size:
                return _make_error_response(503, f"the queue is full, with {self._queue_size} requests")
            if request.scope["query_string"]:
                return _make_error_response(400, "no request takes query parameters")
            self._request_count += 1
            try:
                return JSONResponse(await handlers[request.method](request))
            except FacecliError as error:
                status = next((status for kind, status in STATUS_BY_ERROR.items() if isinstance(error, kind)), 400)
                return _make_error_response(status, str(error))
            finally:
                self._request_count -= 1

        return handle_request

    async def _detect(self, request: Request) -> Json:
        return _format_faces(await self._run(Task.DETECT, await read_image(request)))

    async def _embed(self, request: Request) -> Json:
        faces = await self._run(Task.EMBED, await read_image(request))
        formatted = _format_faces(faces, embedding=faces.embedding, quality=round_for_output(faces.quality, 4))
        return formatted | {"embedder": self._store.spec.name}

    async def _identify(self, request: Request) -> Json:
        faces, result = await self._run(Task.IDENTIFY, await read_image(request))
        return _format_faces(
            faces,
            label=result.labels,
            score=result.scores,
            status=result.status,
            similarity=result.similarities,
            quality=round_for_output(faces.quality, 4),
        )

    async def _verify(self, request: Request) -> Json:
        form = await read_form(request, ("identity", "far"))
        if len(form.images) + ("identity" in form.fields) != 2:
            raise FacecliError("expected two files in the field 'image', or one and the field 'identity'")
        far = _parse_rate(form.fields["far"]) if "far" in form.fields else None
        threshold = select_pair_threshold(self._store.spec, None, far)
        centroids = []
        if "identity" in form.fields:
            name = _parse_name(form.fields["identity"])
            centroids.append(await asyncio.to_thread(lambda: self._store.get_gallery().get_centroid(name)))
        outcomes = await asyncio.gather(*(self._run(Task.VERIFY, image) for image in form.images))
        first, second = outcomes + centroids
        verdict = verify_main_faces(self._store.spec, first, second, threshold, self._store.min_quality)
        return {
            "match": verdict.match,
            "score": _replace_nan(verdict.score),
            "status": verdict.status,
            "threshold": verdict.threshold,
        }

    async def _list(self, _request: Request) -> Json:
        def list_identities() -> Json:
            gallery = self._store.get_gallery()
            return {"identities": gallery.names, "pending_changes": gallery.changed_count}

        return await asyncio.to_thread(list_identities)

    async def _enroll(self, request: Request) -> Json:
        name = _parse_path_name(request)
        faces = await self._run(Task.EMBED, await read_image(request))
        name = await self._write(lambda: self._store.enroll(name, faces))
        formatted = _format_faces(faces[0], quality=round_for_output(faces.quality[:1], 4))
        return {"identity": name, "face": formatted["faces"][0], "face_count": len(faces)}

    async def _erase(self, request: Request) -> Json:
        name = _parse_path_name(request)
        await self._write(lambda: self._store.erase(name))
        return {"identity": name}

    async def _run(self, task: Task, content: bytes) -> Any:
        return await asyncio.wrap_future(self._pool.submit(task, content))

    async def _write[T](self, change: Callable[[], T]) -> T:
        """Run `change` after the earlier changes, unless they take longer than `WRITE_QUEUE_TIMEOUT_SECONDS`."""
        deadline = time.monotonic() + WRITE_QUEUE_TIMEOUT_SECONDS

        def run_before_deadline() -> T:
            if time.monotonic() > deadline:
                raise UnavailableError(f"earlier changes took over {WRITE_QUEUE_TIMEOUT_SECONDS} seconds")
            return change()

        return await asyncio.wrap_future(self._writer.submit(run_before_deadline))


def _parse_path_name(request: Request) -> str:
    return _parse_name(request.path_params["name"].removesuffix("/"))


def _parse_name(text: str) -> str:
    # The pattern excludes the replacement character, which would make different names in another encoding equal.
    if len(text) > MAX_NAME_LENGTH or not re.fullmatch(NAME_PATTERN, text):
        raise FacecliError(f"a name is one line of at most {MAX_NAME_LENGTH} characters, encoded in UTF-8")
    return validate_identity_name(text)


def _parse_rate(text: str) -> float:
    with suppress(ValueError):
        if 0 < (rate := float(text)) < 1:
            return rate
    raise FacecliError(f"`far={text[:40]!r}`: expected a rate above 0 and below 1")


def _format_faces(faces: Faces, **extra_columns: Array) -> Json:
    columns = {
        "box": round_for_output(faces.box),
        "prob": round_for_output(faces.prob, 5),
        "points": round_for_output(faces.points),
        **extra_columns,
    }
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return {"faces": [dict(zip(columns, map(_replace_nan, row), strict=True)) for row in rows]}


def _replace_nan(value: Any) -> Any:
    """Return None for NaN, which JSON lacks, and any other `value` unchanged."""
    return None if isinstance(value, float) and math.isnan(value) else value


def _serve_constant(content: Json) -> Callable[[Request], Awaitable[Response]]:
    async def handle_request(_request: Request) -> Response:
        return JSONResponse(content)

    return handle_request


def _make_error_response(status: int, message: str) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(status)
    return JSONResponse({"error": message.encode(errors="backslashreplace").decode()}, status, headers)


async def _answer_http_error(_request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return JSONResponse({"error": error.detail}, error.status_code, error.headers)
