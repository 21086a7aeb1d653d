"""Turning a connection into a parcel for another process, and back."""

from __future__ import annotations

import contextlib
import os
import socket
from typing import TYPE_CHECKING

import msgspec

from fpm.ipc.handoff import MAX_INLINE, Handoff, Parcel
from fpm.system.linux import memory_file
from fpm.wire.bodies import Decoder
from fpm.wire.errors import Interjection, Refusal
from fpm.wire.request import Origin, Request
from fpm.worker.connection import BODY, HEAD, WAITING, Connection
from fpm.worker.spool import MAX_IN_MEMORY, Spool, write_all

if TYPE_CHECKING:
    from fpm.worker.switchboard import Switchboard

_read_decoder = msgspec.msgpack.Decoder(Decoder).decode


def send_away(connection: Connection, returns: socket.socket, since: float, for_page: bool) -> bool:
    """Pass a connection to the master and close it here. If that fails, nothing has changed."""
    origin, request, body = connection.origin, connection.request, connection.body
    parcel = Parcel(
        connection.wire.name if connection.wire else connection.protocol,
        connection.has_proxy_header,
        (origin.client_host, origin.client_port, origin.server_host, origin.server_port),
        connection.deadline,
        since,
        awaits_worker=connection.phase == WAITING
        or (request is not None and _is_whole(connection, request)),
        awaits_page=for_page,
    )
    data = (
        connection.pending if request is None else request.head + request.body + connection.pending
    )
    if request is not None and body is not None:
        parcel.decoder = msgspec.msgpack.encode(request.decoder)
        parcel.expects_continue = request.expects_continue
    with contextlib.ExitStack() as cleanup:
        file = None
        if body is None:
            body = cleanup.enter_context(contextlib.closing(Spool(connection.board.spool_space)))
        if body.file is None and body.size + len(data) <= MAX_INLINE:
            parcel.data, parcel.body = data, body.in_memory()
        else:
            try:
                file = _as_file(body, data, cleanup)
            except OSError:
                return False
            parcel.body_size, parcel.data_size = body.size, len(data)
        if not Handoff(parcel, connection.fd, file).send(returns):
            return False
    connection.close()
    return True


def _as_file(body: Spool, data: bytes, cleanup: contextlib.ExitStack) -> int:
    try:
        return body.write_after_body(data)
    except OSError:
        if body.file is not None:
            raise
    # With no disk, as in a read-only container, a request that is in memory can still move.
    file = memory_file("fpm-parcel")
    cleanup.callback(os.close, file)
    write_all(file, body.in_memory() + data, 0)
    return file


def _is_whole(connection: Connection, request: Request) -> bool:
    """Whether a worker could call the app without hearing from the client again."""
    return (
        connection.phase != BODY or connection.board.streams_bodies or not request.has_unread_body()
    )


def unpack(board: Switchboard, handoff: Handoff) -> Connection:
    parcel = handoff.parcel
    origin = Origin(*parcel.origin)
    connection = Connection(
        board, handoff.connection, origin, parcel.protocol, parcel.has_proxy_header
    )
    connection.pending = handoff.read_data(parcel.data_size)
    if not parcel.decoder:
        handoff.close_file()
    return connection


def take_up(connection: Connection, handoff: Handoff) -> None:
    """Go on from where the last worker stopped."""
    parcel, board, data = handoff.parcel, connection.board, connection.pending
    if parcel.decoder:
        _take_up_body(connection, handoff)
    elif data:
        connection.take_head(data)
        if connection.phase == HEAD and connection.pending == data:
            connection.deadline = parcel.deadline  # moving buys a slow head no more time
            board.sweep_by(parcel.deadline)


def _take_up_body(connection: Connection, handoff: Handoff) -> None:
    parcel, board, data = handoff.parcel, connection.board, connection.pending
    if handoff.file is not None and parcel.body_size > MAX_IN_MEMORY:
        body = connection.body = Spool.adopt(board.spool_space, handoff.file, parcel.body_size)
    else:
        body = connection.body = Spool(board.spool_space)
        if handoff.file is not None:
            parcel.body = os.pread(handoff.file, parcel.body_size, 0)
            handoff.close_file()
    wire = connection.wire = board.protocols.choose(parcel.protocol, data)
    try:
        body.append(parcel.body)
        request = wire.parse(data, connection.origin)
    except Refusal as refusal:  # a reload has lowered a limit
        connection.refuse(refusal, data)
        return
    except Interjection:
        request = None
    assert request is not None, "the head was whole for the last worker"
    request.decoder = _read_decoder(parcel.decoder)
    request.expects_continue = parcel.expects_continue
    connection.request = request
    connection.pending = data[len(request.head) :]
    connection.begin_body(request, body)
