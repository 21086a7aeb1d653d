"""A client's connection, from its first byte through each request to its close."""

from __future__ import annotations

import contextlib
import os
from math import inf
from select import EPOLLERR, EPOLLHUP, EPOLLIN, EPOLLOUT
from time import monotonic
from typing import TYPE_CHECKING

from fpm.config.listen import Protocol
from fpm.gateway.exchange import ClientGone, Exchange
from fpm.system.descriptors import await_events, half_close, reset_on_close
from fpm.wire.base import Wire
from fpm.wire.bodies import Sized, Tunnel
from fpm.wire.errors import Interjection, Refusal
from fpm.wire.http import CONTINUE
from fpm.wire.proxy_header import read_proxy_header
from fpm.wire.request import Origin, Request
from fpm.wire.response import plain_page
from fpm.worker.spool import MAX_IN_MEMORY, Spool
from fpm.worker.stream import UNWATCHED, Stream

if TYPE_CHECKING:
    from fpm.worker.switchboard import Switchboard

# The phases, as plain numbers since an Enum's members are slow to reach.
# Up to WAITING, no app has seen the request and the connection can change workers.
HEAD = 0  # between requests, or part way through a head
BODY = 1  # gathering the body for an app that needs it whole
WAITING = 2  # has a request, or unparsed bytes, and waits for the worker to have room
RUNNING = 3
FLUSHING = 4  # the response is over, but the client has not taken all of it
LINGERING = 5  # reading on for a while, since closing with unread data would reset the response

LINGER_SECONDS = 2.0

_HEAD_READ = 120 * 1024  # malloc maps anything much larger afresh, at each read
_BODY_READ = 256 * 1024
_MAX_PIPELINED = 64 * 1024


class Connection(Stream, eq=False):
    board: Switchboard
    fd: int
    origin: Origin
    protocol: Protocol
    has_proxy_header: bool
    deadline: float = inf  # for the client to go on
    phase: int = HEAD
    wire: Wire | None = None
    pending: bytes = b""  # read, and not yet parsed or decoded
    request: Request | None = None
    body: Spool | None = None
    exchange: Exchange | None = None
    held: bytes = b""  # a whole response, which the batch will send before it moves on
    read_size: int = _HEAD_READ
    must_linger: bool = False
    is_surplus: bool = False  # over the limit on open connections

    def on_event(self, events: int) -> None:
        if events != EPOLLIN:
            if events & EPOLLOUT:
                self.flush()
            if not events & EPOLLIN or self.is_gone:
                # Ask again: with threads, the event may be of an earlier owner of this number.
                if events & (EPOLLHUP | EPOLLERR) and await_events(self.fd, 0):
                    self.lose()
                return
        try:
            data = os.read(self.fd, self.read_size)
        except BlockingIOError:
            self.watch()
            return
        except OSError:
            self.lose()
            return
        if not data:
            self._on_eof()
        elif self.phase != HEAD:
            self._take_more(data)
        elif self.pending:
            self.take_head(self.pending + data, len(self.pending))
        else:
            self.take_head(data)

    def take_head(self, data: bytes, seen: int = 0) -> None:
        try:
            if (wire := self.wire) is None:
                if self.has_proxy_header:
                    self._take_proxy_header(data, seen)
                    return
                wire = self.wire = self.board.protocols.choose(self.protocol, data)
                if self.is_surplus:
                    raise Refusal(503, "the worker has as many open connections as it may")
            request = wire.parse(data, self.origin, seen)
        except Refusal as refusal:
            self.refuse(refusal, data)
            return
        except Interjection as interjection:
            self._answer_interjection(interjection, data)
            return
        if request is None:
            self._await_head(data, seen)
            return
        self.request = request
        self.pending = data[len(request.head) :]
        if type(request.decoder) is Sized and len(self.pending) >= request.length:
            self.pending = request.absorb_body(self.pending)
        if request.script in self.board.page_paths and self.board.hand_on(self, awaits_page=True):
            return
        if request.decoder is None:
            self.board.dispatch(self)
        else:
            self.begin_body(request, Spool(self.board.spool_space))

    def _take_proxy_header(self, data: bytes, seen: int) -> None:
        if (header := read_proxy_header(data, self.origin)) is not None:
            self.origin, size = header
            self.has_proxy_header = False
            data = data[size:]
        if self.has_proxy_header or not data:
            self._await_head(data, seen)
        else:
            self.take_head(data)

    def _await_head(self, data: bytes, seen: int) -> None:
        if self.has_eof:
            self.close()
            return
        if not seen and not self.is_surplus:
            self.deadline = self.board.now + self.board.head_limit
        self.pending = data
        self.watch()
        self.board.on_idle(self)

    def _answer_interjection(self, interjection: Interjection, data: bytes) -> None:
        self.pending = data[interjection.size :]
        with contextlib.suppress(ClientGone):
            if interjection.reply:
                self.write(interjection.reply)
            self._go_on(self.deadline)

    def begin_body(self, request: Request, body: Spool) -> None:
        self.phase = BODY
        self.is_reading = True
        self.body = body
        if request.length > _HEAD_READ or not request.length:
            self.read_size = _BODY_READ
        if not self.board.streams_bodies:
            try:
                if request.length - body.size > MAX_IN_MEMORY:
                    self.board.spool_space.require_disk(request.length - body.size)
                if request.expects_continue:
                    request.expects_continue = False
                    self.write(CONTINUE)
            except Refusal as refusal:
                self.refuse(refusal, request.head)
            except ClientGone:
                return
        if self.phase == BODY:
            self._take_body(request, b"")

    def _take_more(self, data: bytes) -> None:
        if self.must_linger or self.phase == LINGERING:
            return
        request = self.request
        if request is not None and request.has_unread_body():
            self._take_body(request, data)
            return
        self.pending += data
        if len(self.pending) > _MAX_PIPELINED:
            self.is_reading = False
            self.watch()

    def _take_body(self, request: Request, data: bytes) -> None:
        decoder = request.decoder
        assert decoder is not None
        try:
            chunk = b""
            if not decoder.done:
                chunk, self.pending = decoder.feed(self.pending + data)
            if chunk:
                request.expects_continue = False
            is_due = not decoder.done and type(decoder) is not Tunnel
            self.deadline = self.board.now + self.board.read_limit if is_due else inf
            if self.exchange is not None:
                self.exchange.on_body(chunk, decoder.done)
                return
            assert self.body is not None
            self.body.append(chunk)
        except Refusal as refusal:
            self.refuse(refusal, request.head)
            return
        if decoder.done:
            request.length = self.body.size
            self.read_size = _HEAD_READ
        elif self.has_eof:
            self.close()
            return
        else:
            self.watch()
        if self.phase == BODY and (decoder.done or self.board.streams_bodies):
            self.board.dispatch(self)

    def open_tunnel(self) -> None:
        assert self.request is not None
        with self.board.baton:
            self.request.decoder = Tunnel()
            self.read_size = _BODY_READ
            self.set_reading(True)
            self._take_body(self.request, b"")

    def set_reading(self, wanted: bool) -> None:
        if wanted and len(self.pending) > _MAX_PIPELINED and not self._expects_body():
            return
        if wanted and self._expects_body():
            self.deadline = monotonic() + self.board.read_limit
        super().set_reading(wanted)

    def _expects_body(self) -> bool:
        decoder = self.request.decoder if self.request is not None else None
        return decoder is not None and not decoder.done and type(decoder) is not Tunnel

    def reply(self, message: bytes) -> None:
        board, request = self.board, self.request
        # New and closing connections are not held, since a backlog of them would pile up here.
        if not (board.is_batching and request and request.keep_alive) or self.interest == UNWATCHED:
            self.write(message)
            return
        self.held = message
        board.batch.append(self)
        if not board.is_batching:  # the watchdog has just stepped in
            with board.baton:
                board.batch.send()

    def release(self, exchange: Exchange) -> None:
        if not self.held:
            with self.board.baton:
                if self.exchange is exchange:
                    self.move_on(exchange)

    def move_on(self, exchange: Exchange) -> None:
        """As `release`, for a caller that holds the baton."""
        board = self.board
        self.exchange = None
        board.record(exchange)
        if self.is_gone:
            os.close(self.fd)
        elif not exchange.request.keep_alive:
            self._end()
        elif self.pending or self.outbox is not None or self.has_eof or board.is_leaving:
            self.request = None
            self._go_on(board.now + board.idle_limit)
        else:
            self.request = None
            self.phase = HEAD
            self.deadline = board.now + board.idle_limit
            if self.interest != EPOLLIN:
                self.is_reading = True
                self.watch()

    def _go_on(self, deadline: float) -> None:
        """Turn to the next request, but only once the client has taken the last response."""
        self.deadline = deadline
        if self.outbox is not None:
            self.phase = FLUSHING
        elif self.pending:
            # In its turn, so that one pipelining client cannot keep the worker to itself.
            self.board.waiting.add(self)
        elif self.has_eof:
            self.close()
        else:
            self.phase = HEAD
            self.is_reading = True
            self.watch()
            self.board.on_idle(self)

    def resume(self) -> None:
        """The wait is over."""
        if self.request is not None:
            self.board.dispatch(self)
            return
        self.phase = HEAD
        self.is_reading = len(self.pending) <= max(_MAX_PIPELINED, self.board.max_head)
        self.watch()
        self.take_head(self.pending)

    def on_flushed(self) -> None:
        if self.exchange is not None:
            self.exchange.on_room()
        elif self.phase == FLUSHING:
            if self.must_linger:
                self._end()
            else:
                self._go_on(self.board.now + self.board.idle_limit)

    def _end(self) -> None:
        """Close, once the client has had all of the response."""
        request = self.request
        has_unread = request is not None and request.has_unread_body()
        if self.outbox is not None:
            self.phase = FLUSHING
            self.must_linger = True
            self.is_reading = True  # a client may read nothing until it has sent everything
            self.watch()
        elif (has_unread or self.pending or self.must_linger) and not self.has_eof:
            half_close(self.fd)
            self.phase = LINGERING
            self.pending = b""
            self.deadline = self.board.now + LINGER_SECONDS
            self.board.sweep_by(self.deadline)
            self.is_reading = True
            self.watch()
        else:
            self.close()

    def break_off(self, farewell: bytes | None) -> None:
        assert self.request is not None
        self.request.keep_alive = False
        if farewell is None:
            with self.board.baton:
                reset_on_close(self.fd)
                self.sever()
        elif farewell:
            self.write(farewell)

    def refuse(self, refusal: Refusal, data: bytes) -> None:
        self.board.note_refusal(self, refusal)
        self.must_linger = True
        if (exchange := self.exchange) is not None:
            exchange.fail(refusal.status, str(refusal))
            exchange.request.keep_alive = False
            exchange.on_eof()
            self.release(exchange)
            return
        self.board.waiting.pop(self, None)
        self._drop_body()
        wire = self.wire or self.board.protocols.choose(self.protocol, data)
        with contextlib.suppress(ClientGone):
            self.write(wire.last_message(data, *plain_page(refusal.status, str(refusal))))
            self._end()

    def next_deadline(self) -> float:
        if self.outbox is not None:
            return self.outbox.deadline
        if self.phase == RUNNING:
            assert self.request is not None
            is_due = self._expects_body() and self.is_reading and not self.request.expects_continue
            return self.deadline if is_due else inf
        return inf if self.phase == WAITING else self.deadline

    def expire(self) -> None:
        if self.outbox is not None or self.phase == LINGERING:
            self.lose()
        elif self.phase != HEAD or (self.pending and self.wire is not None):
            data = self.pending if self.request is None else self.request.head
            self.refuse(Refusal(408, "the request took longer than request.read_timeout"), data)
        else:
            self.close()

    def _on_eof(self) -> None:
        self.has_eof = True
        if self.phase in (HEAD, BODY, LINGERING):
            self.close()
            return
        self.watch()
        if self.exchange is not None:
            self.exchange.on_eof()

    def lose(self) -> None:
        if self.exchange is None:
            self.close()
        elif not self.is_gone:
            self.sever()
            self.exchange.on_eof()

    def close(self) -> None:
        if not self.is_gone:
            self.detach()
            if self.body is not None:
                self._drop_body()
            os.close(self.fd)

    def _drop_body(self) -> None:
        if self.body is not None:
            self.body.close()
            self.body = None
