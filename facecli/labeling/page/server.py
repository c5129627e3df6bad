"""The HTTP server of the labeling page. It listens on the loopback interface, and every URL has a secret token."""

import errno
import logging
import secrets
import socket
from typing import Any

from flask import Blueprint, Flask, Response, abort, jsonify, request
from werkzeug.serving import BaseWSGIServer, make_server

from facecli.core.errors import FacecliError, describe_os_error
from facecli.labeling.edit_history import StaleRequestError

HOST = "127.0.0.1"
SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; base-uri 'none'; form-action 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",  # keeps face images out of the browser's disk cache
}


def start_server(blueprint: Blueprint, port: int) -> tuple[BaseWSGIServer, str]:
    """Return a server of `blueprint` that listens on `port` (0 for any) but does not serve yet, and its URL."""
    app = Flask(__name__, static_folder=None)
    token = secrets.token_urlsafe(24)
    app.config["MAX_CONTENT_LENGTH"] = 16 * 2**20
    app.register_blueprint(blueprint, url_prefix="/<token>")
    logging.getLogger("werkzeug").setLevel(logging.ERROR)  # its request log would contain the token
    with _listen_on_port(port) as listener:
        server = make_server(HOST, port, app, threaded=True, fd=listener.fileno())
    allowed_hosts = {f"{name}:{server.socket.getsockname()[1]}" for name in (HOST, "localhost")}

    @app.url_value_preprocessor
    def authorize_request(_endpoint: str | None, values: dict[str, Any] | None) -> None:
        request_token = (values or {}).pop("token", "")
        origin = f"http://{request.host}"
        if request.host not in allowed_hosts or request.headers.get("Origin", origin) != origin:
            abort(403)
        if not secrets.compare_digest(request_token.encode(errors="replace"), token.encode()):
            abort(404)

    @app.after_request
    def add_security_headers(response: Response) -> Response:
        response.headers.update(SECURITY_HEADERS)
        return response

    @app.errorhandler(FacecliError)
    @app.errorhandler(OSError)
    def handle_error(error: Exception) -> tuple[Response, int]:
        message = describe_os_error(error) if isinstance(error, OSError) else str(error)
        return jsonify(error=message, isStale=isinstance(error, StaleRequestError)), 409

    return server, f"http://{min(allowed_hosts)}/{token}/"


def _listen_on_port(port: int) -> socket.socket:
    try:
        return socket.create_server((HOST, port))
    except OSError as error:
        cause = {errno.EADDRINUSE: "another program is using it", errno.EACCES: "this account may not use it"}
        if error.errno not in cause:
            raise
        raise FacecliError(f"port {port}: {cause[error.errno]}; choose another `port=`, or omit it") from error
