"""A client's socket: its place in epoll, and writing to it without blocking.

Whichever thread runs the app writes straight to the socket. All else needs the worker's baton.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from select import EPOLLIN, EPOLLOUT, POLLOUT
from time import monotonic
from typing import TYPE_CHECKING, cast

from msgspec import Struct

from fpm.gateway.exchange import ClientGone, FileSlice
from fpm.system.descriptors import await_events, reset_on_close, void
from fpm.wire.base import Buffer
from fpm.worker.outbox import MAX_BUFFERS, Outbox, unsent

if TYPE_CHECKING:
    from fpm.worker.switchboard import Switchboard

UNWATCHED = -1

_BACKLOG_PER_RESPONSE = 4 * 1024 * 1024
_BACKLOG_PER_WORKER = 64 * 1024 * 1024
_BURST_GAP = 0.0001  # pieces that follow each other this closely are written together
_BURST_BYTES = 64 * 1024
_BURST_PIECES = 128


class Stream(Struct, eq=False, gc=False, kw_only=True):
    board: Switchboard
    fd: int
    outbox: Outbox | None = None
    interest: int = UNWATCHED
    is_reading: bool = True
    has_eof: bool = False
    is_gone: bool = False
    is_awaiting_room: bool = False
    gathered: int = 0  # pieces in the outbox that have not been offered to the socket
    piece_at: float = 0.0

    def on_flushed(self) -> None:
        raise NotImplementedError

    def lose(self) -> None:
        """The connection has failed."""
        raise NotImplementedError

    def watch(self) -> None:
        """Bring epoll up to date. One that is served and closed at once never costs a call."""
        interest = EPOLLIN if self.is_reading and not self.has_eof else 0
        if self.outbox is not None:
            interest |= EPOLLOUT
        if interest != self.interest and not self.is_gone:
            epoll = self.board.epoll
            (epoll.register if self.interest == UNWATCHED else epoll.modify)(self.fd, interest)
            self.interest = interest

    def sever(self) -> None:
        """Close the socket under an app that may still write to it."""
        if not self.is_gone:
            if self.outbox is not None:
                reset_on_close(self.fd)
            self.detach()
            void(self.fd)

    def detach(self) -> None:
        self.is_gone = True
        if self.interest != UNWATCHED:
            # A registration follows the open file, which can outlive this descriptor.
            self.board.epoll.unregister(self.fd)
        self.board.forget(self)
        if self.outbox is not None:
            self.outbox.discard()
            self._drop_outbox()

    @property
    def backlog(self) -> int:
        outbox = self.outbox
        return outbox.size if outbox is not None else 0

    def write(self, data: bytes) -> None:
        sent = 0
        if self.outbox is None:
            try:
                sent = os.write(self.fd, data)
                if sent == len(data):
                    return
            except OSError as error:
                self._check_write_error(error)
        self._keep([memoryview(data)[sent:]])

    def write_parts(self, parts: Sequence[Buffer | FileSlice]) -> None:
        if not parts:
            return
        is_direct = len(parts) <= MAX_BUFFERS and not isinstance(parts[0], FileSlice)
        if self.outbox is None and is_direct:
            buffers = cast(list[Buffer], parts)
            try:
                parts = unsent(buffers, os.writev(self.fd, buffers))
            except OSError as error:
                self._check_write_error(error)
        if parts:
            self._keep(parts)
            if self.gathered:
                with self.board.baton:
                    self.flush()

    def write_piece(self, parts: Sequence[Buffer], size: int) -> bool:
        """A write costs more than making a small piece. So a burst of them waits in the outbox,
        which whoever polls next will flush: the watchdog, if the app pauses.
        """
        outbox = self.outbox
        now, last = monotonic(), self.piece_at
        held = size if outbox is None else size + outbox.size
        if now - last < _BURST_GAP and held < _BURST_BYTES and self.gathered < _BURST_PIECES:
            self._keep([b"".join(parts)])
            self.gathered += 1
            self.piece_at = now
            return False
        self.write_parts(parts)
        self.piece_at = monotonic()
        return self.outbox is not None

    def _check_write_error(self, error: OSError) -> None:
        if not isinstance(error, BlockingIOError):
            with self.board.baton:
                self.lose()
            raise ClientGone from None

    def _keep(self, parts: Sequence[Buffer | FileSlice]) -> None:
        with self.board.baton:
            if self.is_gone:
                raise ClientGone
            if self.outbox is None:
                outbox = Outbox()
                outbox.add(parts)
                outbox.deadline = monotonic() + self.board.write_limit
                self.outbox = outbox
                self.board.sending.add(self)
                self.watch()
            else:
                self.outbox.add(parts)

    def flush(self) -> None:
        outbox = self.outbox
        if outbox is None:
            return
        self.gathered = 0
        try:
            if outbox.parts and outbox.flush(self.fd):
                outbox.deadline = monotonic() + self.board.write_limit
        except OSError:
            self.lose()
            return
        if not outbox.parts:
            self._drop_outbox()
            self.watch()
            self.on_flushed()

    def push(self) -> None:
        """Send what waits, from a thread that may not tell the app."""
        if self.outbox is not None and self.outbox.parts:
            with contextlib.suppress(OSError):  # the next flush meets it again
                self.outbox.flush(self.fd)

    def _drop_outbox(self) -> None:
        self.outbox = None
        self.board.sending.discard(self)

    def wait_for_room(self, limit: int = _BACKLOG_PER_RESPONSE) -> None:
        while (outbox := self.outbox) is not None:
            with self.board.baton:
                self.flush()
                if monotonic() > outbox.deadline:
                    self.lose()
                held = sum(stream.backlog for stream in self.board.sending)
                self.is_awaiting_room = self.backlog > (limit if held < _BACKLOG_PER_WORKER else 0)
            if not self.is_awaiting_room:
                break
            await_events(self.fd, POLLOUT, 0.25)
        self.is_awaiting_room = False
        if self.is_gone:
            raise ClientGone

    def leave_to_finish(self) -> None:
        """The app is done. Block only if the worker holds too much for slow clients already."""
        try:
            self.wait_for_room(_BACKLOG_PER_WORKER)
        except ClientGone:
            return

    def set_reading(self, wanted: bool) -> None:
        with self.board.baton:
            self.is_reading = wanted
            self.watch()
