"""The service manager's protocols: readiness, watchdog and socket activation."""

import contextlib
import os
import socket

VARIABLES = (
    "LISTEN_FDNAMES",
    "LISTEN_FDS",
    "LISTEN_PID",
    "LISTEN_PIDFDID",
    "NOTIFY_SOCKET",
    "WATCHDOG_PID",
    "WATCHDOG_USEC",
)
"""These speak to the master alone, so its children must not inherit them."""

_FIRST_ACTIVATED_DESCRIPTOR = 3


def notify(**fields: object) -> None:
    """Send fields such as `READY=1` or `status="..."`, if a manager listens and has room."""
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    if address.startswith("@"):
        address = "\0" + address[1:]
    # A newline in a value would start another field.
    lines = (f"{name.upper()}={value}".replace("\n", " ") for name, value in fields.items())
    message = "\n".join(lines).encode(errors="backslashreplace")
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
        sock.sendto(message, socket.MSG_DONTWAIT, address)


def watchdog_interval() -> float | None:
    """Seconds to leave between `notify(WATCHDOG=1)` calls: half of the manager's timeout."""
    if _number("WATCHDOG_PID") not in (0, os.getpid()):
        return None
    return _number("WATCHDOG_USEC") / 2e6 or None


def activated_descriptors() -> list[int]:
    """The sockets that the manager opened for this process."""
    count = _number("LISTEN_FDS") if _number("LISTEN_PID") == os.getpid() else 0
    return [_FIRST_ACTIVATED_DESCRIPTOR + index for index in range(count)]


def _number(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0
