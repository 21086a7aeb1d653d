"""Closing a TCP listener to newcomers, while those already connected can still be accepted."""

import contextlib
import ctypes
import socket
import struct

_SO_ATTACH_FILTER = 26
_INSTRUCTION = struct.Struct("HBBI")  # operation, jump if true, jump if false, operand
_DROP_SYN = (
    (0x30, 0, 0, 13),  # load the flags of the TCP header
    (0x45, 0, 1, 0x02),  # if SYN is set
    (0x06, 0, 0, 0),  # keep nothing
    (0x06, 0, 0, 0xFFFFFFFF),  # else keep all
)


def ignore_new_connections(listener: socket.socket) -> None:
    """Their clients send the SYN again a second later, and so have sent no request to lose."""
    program = ctypes.create_string_buffer(b"".join(_INSTRUCTION.pack(*each) for each in _DROP_SYN))
    reference = struct.pack("HP", len(_DROP_SYN), ctypes.addressof(program))
    with contextlib.suppress(OSError):  # some sandboxes have no socket filters
        listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, reference)
