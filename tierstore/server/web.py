"""Serves HTTP: the dashboard, /metrics and /healthz. It changes nothing, and logs no request."""

import io
import ipaddress
import json
import logging
import socket
import socketserver
import sys
import threading
import time
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib.resources import files
from typing import Any
from urllib.parse import parse_qs, urlsplit

from prometheus_client import generate_latest

from tierstore.address import Address
from tierstore.server.access import Stranger
from tierstore.server.dashboard import KEPT_SECONDS, Dashboard
from tierstore.server.health import is_healthy
from tierstore.server.metrics import make_registry
from tierstore.server.service import Service

log = logging.getLogger("tierstore")

MAX_CONNECTIONS = 64
_PATIENCE_SECONDS = 10  # For the whole of a request to come, and again for the reply to be taken
_MAX_REQUEST_BYTES = 64 << 10
_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
    "/icon.svg": ("icon.svg", "image/svg+xml"),
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class WebServer(socketserver.ThreadingTCPServer):
    """A thread for each request. `_lock` guards the list of connections."""

    allow_reuse_address, daemon_threads, request_queue_size = True, True, 4 * MAX_CONNECTIONS

    def __init__(self, address: Address, service: Service) -> None:
        place: Any
        self.address_family, *_, place = socket.getaddrinfo(
            address.host.strip("[]"), address.port, type=socket.SOCK_STREAM
        )[0]
        super().__init__(place, _Request)
        self.service, self.registry, self.dashboard = service, make_registry(service), Dashboard(service)
        self.names = {"localhost", address.host.lower(), socket.gethostname().lower()}
        self._peers: list[socket.socket] = []
        self._lock, self._stopped = threading.Lock(), threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.1,), name="tierstore-http", daemon=True).start()
        threading.Thread(
            target=self.dashboard.record, args=(self._stopped,), name="tierstore-http", daemon=True
        ).start()

    def process_request(self, request: Any, client_address: Any) -> None:
        """The oldest connection gives way, so that idle ones can neither pile up nor keep a probe out."""
        with self._lock:
            self._peers.append(request)
            if len(self._peers) > MAX_CONNECTIONS:
                with suppress(OSError):
                    self._peers.pop(0).shutdown(socket.SHUT_RDWR)
        super().process_request(request, client_address)

    def close_request(self, request: Any) -> None:
        with self._lock, suppress(ValueError):
            self._peers.remove(request)
        request.close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):
            log.exception("an HTTP request failed")

    def close(self) -> None:
        self._stopped.set()
        self.shutdown()
        self.server_close()


class _Request(BaseHTTPRequestHandler):
    server: WebServer

    def handle(self) -> None:
        """The base class would wait for a byte at a time without end, and hold megabytes of headers."""
        head, deadline = bytearray(), time.monotonic() + _PATIENCE_SECONDS
        while b"\n\r\n" not in head and b"\n\n" not in head:
            self.connection.settimeout(max(0, deadline - time.monotonic()))
            if len(head) >= _MAX_REQUEST_BYTES or not (more := self.connection.recv(_MAX_REQUEST_BYTES)):
                return
            head += more
        self.connection.settimeout(_PATIENCE_SECONDS)
        self.rfile.close()
        self.rfile = io.BytesIO(head)
        self.handle_one_request()

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        if path == "/metrics":
            self._reply(HTTPStatus.OK, generate_latest(self.server.registry), "text/plain; version=0.0.4")
        elif path == "/healthz":
            if is_healthy(self.server.service.state):
                self._reply(HTTPStatus.OK, b"ok\n")
            else:
                self._reply(HTTPStatus.SERVICE_UNAVAILABLE, b"the store does not answer\n")
        elif path == "/overview":
            self._overview(parse_qs(query).get("seconds", ["0"])[0])
        elif path in _FILES:
            name, kind = _FILES[path]
            self._reply(HTTPStatus.OK, files("tierstore.server").joinpath("page", name).read_bytes(), kind)
        else:
            self._reply(HTTPStatus.NOT_FOUND, b"this serves /, /metrics and /healthz\n")

    do_HEAD = do_GET

    def _overview(self, seconds: str) -> None:
        admin = self._is_admin()
        if not (seconds.isdecimal() and len(seconds) < 9 and int(seconds) <= KEPT_SECONDS):
            self._reply(HTTPStatus.BAD_REQUEST, b"seconds must be from 0 to %d\n" % KEPT_SECONDS)
        elif self._token() and not admin:
            self._reply(HTTPStatus.FORBIDDEN, b"that is not the admin token\n")
        else:
            view = self.server.dashboard.view(int(seconds), models=admin or self._is_own_host(), tenants=admin)
            self._reply(HTTPStatus.OK, json.dumps(view).encode(), "application/json")

    def _token(self) -> str:
        """Any other scheme is a proxy's own login."""
        scheme, _, token = self.headers.get("Authorization", "").partition(" ")
        return token.strip() if scheme.lower() == "bearer" else ""

    def _is_admin(self) -> bool:
        try:
            return self.server.service.access.caller(self._token()) is None
        except Stranger:
            return False

    def _is_own_host(self) -> bool:
        """A web site can point its own name at this address, and then read what a browser here fetches from it."""
        try:
            host = urlsplit(f"//{self.headers.get('Host', '')}").hostname or ""
            return host in self.server.names or bool(ipaddress.ip_address(host))
        except ValueError:
            return False

    def _reply(self, status: HTTPStatus, body: bytes, kind: str = "text/plain") -> None:
        self.send_response_only(status)
        for name, value in {"Content-Type": f"{kind}; charset=utf-8", "Content-Length": len(body), **_HEADERS}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass
