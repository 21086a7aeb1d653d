"""What an app would see of a stream of bytes, read as a worker reads it but with no socket."""

import io
from itertools import pairwise

from fpm.config.settings import PoolSettings
from fpm.gateway.scope import make_scope
from fpm.gateway.wsgi import WsgiExchange, WsgiGateway
from fpm.wire.errors import Interjection, Refusal
from fpm.wire.protocols import Protocols
from fpm.wire.proxy_header import read_proxy_header
from fpm.wire.request import Origin

ORIGIN = Origin("127.0.0.1", "50000", "127.0.0.1", "8000")


def split(data, cuts):
    edges = sorted({0, len(data), *(cut % (len(data) + 1) for cut in cuts)})
    return [data[start:end] for start, end in pairwise(edges)]


class _NoTransport:
    is_gone = False

    def __getattr__(self, name):
        return lambda *arguments: None


class Reader:
    """One process's wire, with whatever it remembers from one connection to the next."""

    def __init__(self, protocol, parser="httptools"):
        settings = PoolSettings(
            http_parser=parser,
            request_max_head=2048,
            request_max_headers=32,
            request_max_body=4096,
            trusted_proxies=("127.0.0.1",),
        )
        self._wire = Protocols(settings).choose(protocol, b" ")
        self._gateway = WsgiGateway(self._app, settings, self._report)

    def read(self, pieces):
        """Each request and interjected reply, and then the status of a refusal if there is one."""
        outcomes = []
        try:
            self._read(pieces, outcomes)
        except Refusal as refusal:
            outcomes.append(refusal.status)
        return outcomes

    def _read(self, pieces, outcomes):
        data, request, body = b"", None, b""
        for piece in pieces:
            seen = len(data)
            data += piece
            while data:
                if request is None:
                    try:
                        request = self._wire.parse(data, ORIGIN, seen)
                    except Interjection as interjection:
                        outcomes += filter(None, [interjection.reply])
                        data, seen = data[interjection.size :], 0
                        continue
                    if request is None:
                        break
                    data, body = data[len(request.head) :], b""
                if request.decoder is not None:
                    chunk, data = request.decoder.feed(data)
                    body += chunk
                    if not request.decoder.done:
                        break
                    request.length = len(body)
                outcomes.append(self._view(request, body))
                request, seen = None, 0

    def _view(self, request, body):
        view = {"body": body, "is_kept": request.keep_alive, "scope": make_scope(request, {})}
        self._environ = self._failure = None
        self._gateway.serve(WsgiExchange(request, _NoTransport(), 0.0), io.BytesIO(body))
        assert self._failure is None, self._failure
        return view | {"environ": self._environ}

    def _app(self, environ, start_response):
        self._environ = {key: value for key, value in environ.items() if isinstance(value, str)}
        environ.clear()
        start_response("200 OK", [])
        return [b""]

    def _report(self, level, text):
        self._failure = text


def read_proxied(pieces):
    """The origin and the header's size, the status of a refusal, or None."""
    data = b""
    for piece in pieces:
        data += piece
        try:
            if header := read_proxy_header(data, ORIGIN):
                return header
        except Refusal as refusal:
            return refusal.status
    return None
