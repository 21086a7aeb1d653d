"""What the master and its children say to each other. Deadlines are on the monotonic clock."""

from typing import Literal

from msgspec import Struct

from fpm.config.listen import Protocol
from fpm.config.settings import PoolSettings
from fpm.ipc.snapshot import Stack

Interface = Literal["wsgi", "asgi"]
Level = Literal["error", "warning", "notice", "info"]
# How much a template does before it forks. Each worker does the rest.
Preparation = Literal["nothing", "import", "warm up"]

ACTIVE_INTERVAL = 1.0  # the least time between a worker's Active messages

# WebSocket close codes
GOING_AWAY = 1001
SERVICE_RESTART = 1012


class Endpoint(Struct, frozen=True):
    """A listener, as those who accept from it need to know it."""

    protocol: Protocol
    host: str  # or the path of a unix socket
    port: str  # empty for a unix socket
    has_proxy_header: bool
    allowed_clients: tuple[str, ...]


class _Message(Struct, tag=True, frozen=True):
    pass


# From the master to a template


class Load(_Message, frozen=True):
    settings: PoolSettings
    preparation: Preparation
    stop_timeout: float
    is_dumpable: bool


class Fork(_Message, frozen=True):
    """Comes with the worker's channel, standard output and standard error."""

    row: int


class Kill(_Message, frozen=True):
    """For a worker that has not yet told the master its pid."""

    row: int


# From the master to a worker


class Assign(_Message, frozen=True):
    """Comes with descriptors, in this order: the stack dump, the scoreboard, the feed, the
    returns socket, the listeners, and the access log if there is one."""

    endpoints: list[Endpoint]


class Drain(_Message, frozen=True):
    """Hand on what has not begun, finish the rest, and exit."""

    deadline: float
    keep_websockets: bool


class Stop(_Message, frozen=True):
    """Serve what has arrived, and exit."""

    deadline: float


class ReplaceAccessLog(_Message, frozen=True):
    """Comes with the new descriptor."""


class DumpStacks(_Message, frozen=True):
    pass


# From children to the master


class Log(_Message, frozen=True):
    level: Level
    text: str


class Failed(_Message, frozen=True):
    """The app did not load or start. The child exits next."""

    text: str


class Loaded(_Message, frozen=True):
    pass


class Unshareable(_Message, frozen=True):
    """The template holds something that workers must not share. It exits next."""

    finding: str
    made_by: Preparation


class Exited(_Message, frozen=True):
    """The master also sends it, to a rebuilt template, for a worker of the one before."""

    pid: int
    wait_status: int


class Hello(_Message, frozen=True):
    """A worker's first message. The kernel adds its pid."""


class Ready(_Message, frozen=True):
    interface: Interface


class Active(_Message, frozen=True):
    """The worker has had work lately. Only a pool that scales needs to be told."""


class Due(_Message, frozen=True):
    """The worker should be replaced, and serves on until it is."""

    reason: Literal["max_requests", "max_memory", "timeout", "operator"]


class Leaving(_Message, frozen=True):
    """The worker is stuck, and has begun to drain without an order."""


class Slow(_Message, frozen=True):
    began: float
    stack: Stack


class TimedOut(_Message, frozen=True):
    directive: Literal["timeout", "request_terminate_timeout"]
    stack: Stack


class Stacks(_Message, frozen=True):
    stacks: list[Stack]


Message = (
    Load | Fork | Kill | Assign | Drain | Stop | ReplaceAccessLog | DumpStacks
    | Log | Failed | Loaded | Unshareable | Exited
    | Hello | Ready | Active | Due | Leaving | Slow | TimedOut | Stacks
)  # fmt: skip
