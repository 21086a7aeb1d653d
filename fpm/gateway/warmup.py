"""Requests made in-process, so that the first real one finds the app's caches filled."""

import io
from collections.abc import Sequence
from urllib.parse import quote, urlsplit

from fpm.config.settings import PoolSettings
from fpm.gateway.exchange import Exchange, FileSlice, Reporter
from fpm.gateway.loading import LoadError
from fpm.gateway.wsgi import WsgiApp, WsgiExchange, WsgiGateway
from fpm.ipc.messages import Level
from fpm.wire.base import Buffer
from fpm.wire.errors import Refusal
from fpm.wire.http import Http
from fpm.wire.request import Origin, Request


class Rehearsal:
    """A transport that discards the response, and a reporter that keeps the app's errors."""

    is_gone = False
    backlog = 0

    def __init__(self, url: str, settings: PoolSettings) -> None:
        self._url = url
        self._errors = ""
        self.request = _request_for(url, settings)

    def report(self, level: Level, text: str) -> None:
        self._errors += f"\n{text}"

    def judge(self, exchange: Exchange, report: Reporter) -> None:
        if exchange.status >= 400:
            raise LoadError(f"warmup[] = {self._url} gave status {exchange.status}{self._errors}")
        if exchange.status >= 300:
            report("warning", f"warmup[] = {self._url} gave a redirect, so it warmed up little")

    def write(self, data: bytes) -> None: ...
    def reply(self, message: bytes) -> None: ...
    def write_parts(self, parts: Sequence[Buffer | FileSlice]) -> None: ...
    def write_piece(self, parts: Sequence[Buffer], size: int) -> bool:
        return False

    def wait_for_room(self) -> None: ...
    def break_off(self, farewell: bytes | None) -> None: ...
    def set_reading(self, wanted: bool) -> None: ...
    def open_tunnel(self) -> None: ...
    def release(self, exchange: Exchange) -> None: ...


def warm_up_wsgi(app: WsgiApp, settings: PoolSettings, report: Reporter) -> None:
    for url in settings.warmup:
        rehearsal = Rehearsal(url, settings)
        exchange = WsgiExchange(rehearsal.request, rehearsal, 0.0)
        WsgiGateway(app, settings, rehearsal.report).serve(exchange, io.BytesIO())
        rehearsal.judge(exchange, report)


def _request_for(url: str, settings: PoolSettings) -> Request:
    parts = urlsplit(url)
    scheme = parts.scheme or "http"
    target = quote(f"{parts.path or '/'}?{parts.query}".removesuffix("?"), safe="!$%&'()*+,/:;=?@")
    host = parts.netloc or "localhost"
    head = f"GET {target} HTTP/1.1\r\nHost: {host}\r\nUser-Agent: fpm-warmup\r\n\r\n"
    origin = Origin("127.0.0.1", "0", "", "", scheme)
    try:
        request = Http(settings, lambda _: None).parse(head.encode(), origin)
    except Refusal as refusal:
        raise LoadError(f"warmup[] = {url} cannot be requested: {refusal}") from None
    assert request is not None
    return request
