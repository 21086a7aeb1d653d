"""How a command finds a master: an abstract unix socket, which needs no file and no set-up.

Anyone may bind any abstract name, so a name only says where to look. The kernel's word on
who is at the other end decides, on both sides.
"""

import math
import os
import re
import socket
import struct
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fpm.system.descriptors import peer_credentials
from fpm.system.privileges import user_name

_TIMEVAL = struct.Struct("ll")
_FULL_BACKLOG_PATIENCE = 2.0


class NoMasterError(Exception):
    """There is not exactly one master for this user to command. The text says why."""


@dataclass(frozen=True)
class Master:
    name: str
    pid: int
    uid: int

    @property
    def user(self) -> str:
        name = user_name(self.uid)
        return f"uid {name}" if name.isdecimal() else name

    def connect(self) -> socket.socket:
        """Raise OSError if the master has gone, also if another process has taken its name."""
        sock = _connect(self.name, _FULL_BACKLOG_PATIENCE)
        if peer_credentials(sock) != (self.pid, self.uid):
            sock.close()
            raise ConnectionRefusedError("another process has its control socket")
        return sock


def bind_control_socket() -> socket.socket:
    sock = socket.socket(socket.AF_UNIX)
    # The random part keeps another user from taking the name beforehand.
    sock.bind(f"\0{_prefix()}/{os.getpid()}/{os.urandom(8).hex()}")
    sock.listen(socket.SOMAXCONN)
    return sock


def is_operator(sock: socket.socket) -> bool:
    """Whether the peer is a local process of root or of this process's user."""
    return sock.family == socket.AF_UNIX and peer_credentials(sock)[1] in (0, os.geteuid())


def find_master(pid: int | None) -> Master:
    return choose_master(_running_masters(pid), pid, os.geteuid())


def choose_master(masters: list[Master], pid: int | None, uid: int) -> Master:
    """A user's own masters come first, so that nobody else can make the choice ambiguous."""
    if not masters:
        with_pid = "" if pid is None else f" with pid {pid}"
        raise NoMasterError(f"no fpm master{with_pid} is running")
    usable = [master for master in masters if master.uid == uid]
    if not usable and uid == 0:
        usable = masters
    if not usable:
        raise NoMasterError(f"only its own user and root may command fpm: found {_list(masters)}")
    if len(usable) > 1:
        raise NoMasterError(f"several masters are running; choose with --pid: {_list(usable)}")
    return usable[0]


def _list(masters: list[Master]) -> str:
    ordered = sorted(masters, key=lambda master: master.pid)
    return ", ".join(f"pid {master.pid} ({master.user})" for master in ordered)


def _prefix() -> str:
    # Containers may share abstract names and still each have a PID 1.
    return f"fpm/{os.stat('/proc/self/ns/pid').st_ino}"


def _running_masters(pid: int | None) -> list[Master]:
    wanted = r"\d+" if pid is None else pid
    pattern = re.compile(rf" @({_prefix()}/({wanted})/[0-9a-f]{{16}})$", re.MULTILINE | re.ASCII)
    names = dict(pattern.findall(Path("/proc/net/unix").read_text("latin-1")))
    masters = []
    for name, named_pid in names.items():
        # The patience is shared, so that many sockets that never accept cost no more than one.
        with suppress(OSError), _connect(name, _FULL_BACKLOG_PATIENCE / len(names)) as sock:
            master = Master(name, *peer_credentials(sock))
            if master.pid == int(named_pid):
                masters.append(master)
    return masters


def _connect(name: str, patience: float) -> socket.socket:
    sock = socket.socket(socket.AF_UNIX)
    # Python's own timeout would fail at once on a full backlog; the kernel's waits in line.
    timeval = _TIMEVAL.pack(*divmod(math.ceil(patience * 1e6), 10**6))
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeval)
    try:
        sock.connect(f"\0{name}")
    except OSError:
        sock.close()
        raise
    return sock
