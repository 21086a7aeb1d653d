"""Listening sockets: bound here, or inherited from whatever started the master."""

import contextlib
import errno
import os
import socket
from collections.abc import Iterator
from typing import Any

from fpm.system import systemd
from fpm.system.address import Address
from fpm.system.privileges import PrivilegeError, describe_ownership
from fpm.system.socket_file import SocketAccess, SocketFile
from fpm.system.syn_filter import ignore_new_connections

__all__ = ["ListenError", "Listener", "SocketAccess", "open_listener"]

_DEFAULT_ACCESS = SocketAccess()
_LARGEST_BACKLOG = 2**31 - 1  # the kernel lowers this to net.core.somaxconn
_ALL_INTERFACES = ("::", "0.0.0.0")
_FAMILY_UNAVAILABLE = (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)
# accept() reports these for a connection that failed while it waited; the next may be fine.
_CONNECTION_FAILED = (
    errno.ECONNABORTED,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.ENETDOWN,
    errno.ENETUNREACH,
    errno.ENONET,
    errno.EPROTO,
)

# Inherited descriptors stay open, so that a later reload can ask for one again.
_inherited: set[int] = set()


class ListenError(Exception):
    """An address cannot be listened on."""


class Listener:
    def __init__(
        self,
        sock: socket.socket,
        address: Address,
        file: SocketFile | None = None,
        inherited: bool = False,
    ) -> None:
        self.socket = sock
        self.address = address
        self.bound = _local_address(sock)
        self.is_unix = self.bound.kind == "unix"
        self.inherited = inherited
        self._file = file
        self._accepting = True
        sock.setblocking(False)
        if not self.is_unix:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def describe(self) -> str:
        notes = ["inherited"] if self.inherited else []
        if self.is_unix and not _is_abstract(self.bound):
            with contextlib.suppress(OSError):
                notes.append(describe_ownership(os.stat(self.bound.path)))
        name = str(self.bound).replace("\0", "@")
        return f"{name} ({', '.join(notes)})" if notes else name

    def configure(self, backlog: int, access: SocketAccess) -> None:
        """Apply settings. An inherited socket keeps those that its maker gave it."""
        if self.inherited or not self._accepting:
            return
        with _explaining(self.address):
            if self._file:
                self._file.grant(access)
            self.socket.listen(backlog if 0 <= backlog < _LARGEST_BACKLOG else _LARGEST_BACKLOG)

    def accept(self) -> int | None:
        """Take a waiting connection, as a non-blocking descriptor."""
        while self._accepting:
            try:
                # The public accept() builds a socket object, which costs more than the call.
                descriptor: int = self.socket._accept()[0]  # type: ignore[attr-defined]
            except BlockingIOError:
                break
            except OSError as error:
                if error.errno not in _CONNECTION_FAILED:
                    raise
            else:
                os.set_blocking(descriptor, False)
                return descriptor
        return None

    def shut(self) -> list[int]:
        """Refuse new connections, in every process, and return those that were waiting."""
        if not self._accepting:
            return []
        # A unix socket keeps its backlog through a shutdown, but TCP resets it.
        if self.is_unix and not self.inherited:
            self.socket.shutdown(socket.SHUT_RD)
        elif not self.inherited:
            ignore_new_connections(self.socket)
        waiting: list[int] = []
        with contextlib.suppress(OSError):  # out of descriptors: serve those that were taken
            while (descriptor := self.accept()) is not None:
                waiting.append(descriptor)
        if not self.is_unix and not self.inherited:
            self.socket.shutdown(socket.SHUT_RD)
        self._accepting = False
        return waiting

    def close(self) -> None:
        self._accepting = False
        if self._file:
            self._file.remove()
            self._file = None
        self.socket.close()


def open_listener(
    address: Address, backlog: int = -1, access: SocketAccess = _DEFAULT_ACCESS
) -> Listener:
    """Listen on an address. A backlog of -1 is the kernel's maximum."""
    with _explaining(address):
        if address.kind == "fd":
            return Listener(_adopt(address.fd), address, inherited=True)
        if activated := _find_activated(address):
            return Listener(activated, address, inherited=True)
        listener = _bind_unix(address) if address.kind == "unix" else _bind_tcp(address)
    try:
        listener.configure(backlog, access)
    except ListenError:
        listener.close()
        raise
    return listener


@contextlib.contextmanager
def _explaining(address: Address) -> Iterator[None]:
    try:
        yield
    except (OSError, PrivilegeError, ValueError, OverflowError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        if isinstance(error, PermissionError) and 0 < address.port < 1024:
            cause += " (ports below 1024 need root or CAP_NET_BIND_SERVICE)"
        raise ListenError(f"cannot listen on {address}: {cause}") from error


@contextlib.contextmanager
def _closed_on_error(sock: socket.socket) -> Iterator[socket.socket]:
    try:
        yield sock
    except BaseException:
        sock.close()
        raise


def _is_abstract(address: Address) -> bool:
    return address.path.startswith("\0")


def _local_address(sock: socket.socket) -> Address:
    name = sock.getsockname()
    if sock.family == socket.AF_UNIX:
        return Address("unix", path=os.fsdecode(name))
    return Address("tcp", host=name[0], port=name[1])


def _bind_unix(address: Address) -> Listener:
    with _closed_on_error(socket.socket(socket.AF_UNIX)) as sock:
        if _is_abstract(address):
            sock.bind(address.path)
            return Listener(sock, address)
        return Listener(sock, address, SocketFile(sock, address.path))


def _resolve(address: Address) -> list[tuple[socket.AddressFamily, tuple[Any, ...]]]:
    """The socket addresses that a TCP address may stand for, best first."""
    if not address.host:
        return [(socket.AF_INET6, ("::", address.port)), (socket.AF_INET, ("", address.port))]
    found = socket.getaddrinfo(address.host, None, type=socket.SOCK_STREAM)
    # IPv4 first: clients told to use "localhost" do not all try ::1.
    found.sort(key=lambda each: each[0] != socket.AF_INET)
    return [(family, (name[0], address.port, *name[2:])) for family, _, _, _, name in found]


def _bind_tcp(address: Address) -> Listener:
    def bind(family: socket.AddressFamily, name: tuple[Any, ...]) -> Listener:
        with _closed_on_error(socket.socket(family)) as sock:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if family == socket.AF_INET6 and not address.host:
                sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            sock.bind(name)
            return Listener(sock, address)

    *preferred, last = _resolve(address)
    for choice in preferred:
        try:
            return bind(*choice)
        except OSError as error:
            if error.errno not in _FAMILY_UNAVAILABLE:
                raise
    return bind(*last)


def _adopt(descriptor: int) -> socket.socket:
    if descriptor not in _inherited:
        # All that the master opens is close-on-exec, so this cannot be another pool's socket.
        try:
            passed_in = os.get_inheritable(descriptor)
        except OSError:
            passed_in = False
        if not passed_in:
            raise OSError(errno.EBADF, "no such descriptor was passed to fpm")
    copy = os.dup(descriptor)
    try:
        sock = socket.socket(fileno=copy)
    except OSError:
        os.close(copy)
        raise OSError(errno.ENOTSOCK, "it is not a socket") from None
    listening = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
    known_family = sock.family in (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6)
    if not (listening and known_family and sock.type == socket.SOCK_STREAM):
        sock.close()
        raise OSError(errno.EINVAL, "it is not a listening TCP or unix stream socket")
    os.set_inheritable(descriptor, False)
    _inherited.add(descriptor)
    return sock


def _find_activated(address: Address) -> socket.socket | None:
    for descriptor in systemd.activated_descriptors():
        try:
            sock = _adopt(descriptor)
        except OSError:
            continue
        with _closed_on_error(sock):
            if _is_same_place(address, _local_address(sock)):
                return sock
        sock.close()
    return None


def _is_same_place(asked: Address, bound: Address) -> bool:
    if (asked.kind, asked.port) != (bound.kind, bound.port):
        return False
    if asked.kind == "tcp":
        hosts = [name[0] for _, name in _resolve(asked)] if asked.host else _ALL_INTERFACES
        return bound.host in hosts
    if _is_abstract(asked) or _is_abstract(bound):
        return asked.path == bound.path
    return os.path.realpath(asked.path) == os.path.realpath(bound.path)  # /var/run is /run
