"""Calling a WSGI app, as PEP 3333 describes."""

import io
import sys
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import IO, Any
from wsgiref.util import FileWrapper

from fpm.config.settings import PoolSettings
from fpm.gateway.exchange import ClientGone, Exchange, Reporter
from fpm.wire.errors import BadResponse
from fpm.wire.request import Request
from fpm.wire.response import ResponseHead, build_head

WsgiApp = Callable[[dict[str, Any], Callable[..., Any]], Iterable[bytes]]

_FILE_BLOCK = 256 * 1024
# Others, such as a GzipFile, have a descriptor whose bytes are not the ones that they read.
_PLAIN_FILES = (io.BufferedReader, io.BufferedRandom, io.FileIO)


class WsgiExchange(Exchange, eq=False):
    def start_response(
        self, status: str, headers: Iterable[tuple[str, str]], exc_info: Any = None
    ) -> Callable[[bytes], None]:
        if exc_info is not None:
            if self.is_started:
                raise exc_info[1].with_traceback(exc_info[2])
        elif self.head is not None:
            if self.failure:
                raise ClientGone
            raise BadResponse("start_response was called twice")
        try:
            self.head = _cached_head(status, *headers)
        except TypeError:  # a header that is a list cannot be a key
            self.head = _head(status, *headers)
        return self.write

    def write(self, data: bytes) -> None:
        if self.send_more(data):
            self.transport.wait_for_room()

    def send_iterable(self, body: Iterable[bytes]) -> None:
        if type(body) is FileWrapper:
            file = body.filelike
            if isinstance(file, _PLAIN_FILES) and file.seekable():
                file.flush()
                if self.send_file(file.fileno(), file.tell()):
                    return
                self._send_blocks(file.read, _FILE_BLOCK)
            else:
                self._send_blocks(file.read, body.blksize)  # a pipe would wait to fill a larger one
            return
        for piece in body:
            if not piece:
                is_delivered = self.is_complete and self.has_body and not self.failure
                if self.transport.is_gone and not is_delivered:
                    raise ClientGone
            elif not self.is_started:
                self.send_body(piece, False)  # for most frameworks, this is all of it
                if not self.is_complete:
                    self.transport.wait_for_room()
            elif self.is_complete and not self.has_body:
                return
            else:
                self.write(piece)
        if not self.is_complete:
            self.send_body(b"", True)

    def _send_blocks(self, read: Callable[[int], bytes], size: int) -> None:
        """Send a file up to its end or, as sendfile would, up to Content-Length."""
        while not self.is_complete:
            left = self.head.length - self.sent if self.head else -1
            if block := read(min(left, size) if left >= 0 else size):
                self.write(block)
            else:
                self.send_body(b"", True)


class WsgiGateway:
    def __init__(self, app: WsgiApp, settings: PoolSettings, report: Reporter) -> None:
        self._app = app
        self._report = report
        self._environ: dict[str, Any] = {
            "wsgi.version": (1, 0),
            "wsgi.errors": sys.stderr,
            "wsgi.multithread": settings.threads > 1,
            "wsgi.multiprocess": True,
            "wsgi.run_once": False,
            "wsgi.input_terminated": True,
            "wsgi.file_wrapper": FileWrapper,
            "SERVER_SOFTWARE": "fpm",
        }

    def serve(self, exchange: WsgiExchange, body: IO[bytes]) -> None:
        """Run the app and send its response. Whatever happens, the exchange ends complete."""
        try:
            result = self._app(self._environ_for(exchange.request, body), exchange.start_response)
            if type(result) is list and len(result) == 1:
                exchange.send_body(result[0], True)
                return
            try:
                exchange.send_iterable(result)
            finally:
                if hasattr(result, "close"):
                    result.close()
        except ClientGone:
            exchange.fail(500)
        except BaseException as error:
            exchange.report_error(self._report, error)
            exchange.fail(500)

    def _environ_for(self, request: Request, body: IO[bytes]) -> dict[str, Any]:
        layout = request.layout
        if layout.environ is None:
            # With every key in place, the copy never has to grow.
            keys = dict.fromkeys(filter(None, (*layout.keys, *_REQUEST_KEYS)))
            layout.environ = self._environ | keys | layout.constants
        environ = layout.environ.copy()
        layout.fill(environ, request.values)
        origin = request.origin
        environ["wsgi.input"] = body
        environ["wsgi.url_scheme"] = origin.scheme
        environ["REQUEST_METHOD"] = request.method
        environ["REQUEST_URI"] = environ["RAW_URI"] = request.target
        environ["SCRIPT_NAME"] = request.mount
        environ["PATH_INFO"] = request.path
        environ["QUERY_STRING"] = request.query
        environ["SERVER_PROTOCOL"] = request.version
        environ["REMOTE_ADDR"] = origin.client_host
        environ["REMOTE_PORT"] = origin.client_port
        if origin.server_port:
            environ["SERVER_NAME"] = origin.server_host
            environ["SERVER_PORT"] = origin.server_port
        else:
            server = _named_server(environ.get("HTTP_HOST") or "localhost", origin.scheme)
            environ["SERVER_NAME"], environ["SERVER_PORT"] = server
        if request.length:
            # Django reads only this many bytes, also of a body that came in chunks.
            environ["CONTENT_LENGTH"] = str(request.length)
        return environ


_REQUEST_KEYS = (
    "wsgi.input", "wsgi.url_scheme", "REQUEST_METHOD", "REQUEST_URI", "RAW_URI", "SCRIPT_NAME",
    "PATH_INFO", "QUERY_STRING", "SERVER_PROTOCOL", "REMOTE_ADDR", "REMOTE_PORT",
    "SERVER_NAME", "SERVER_PORT",
)  # fmt: skip


@lru_cache(maxsize=16)
def _named_server(host: str, scheme: str) -> tuple[str, str]:
    """A unix socket has no name or port, so take those that the client asked for."""
    name, _, port = host.rpartition(":")
    return (name, port) if name and port.isdigit() else (host, "443" if scheme == "https" else "80")


def _head(status: str, *headers: tuple[str, str]) -> ResponseHead:
    if not isinstance(status, str):
        raise BadResponse(f"the status must be a string: {status!r}")
    return build_head(status, headers)


# Most responses repeat the head of a recent one, which then needs no second check.
_cached_head = lru_cache(maxsize=256)(_head)
