"""The master's listeners, which outlive reloads for as long as some pool names them."""

from dataclasses import dataclass

from fpm.config.settings import Listen, PoolSettings
from fpm.ipc.messages import Endpoint
from fpm.system.address import Address
from fpm.system.listeners import Listener, SocketAccess, open_listener

_PROTOCOL_NAMES = {
    "auto": "HTTP and FastCGI",
    "http": "HTTP",
    "fastcgi": "FastCGI",
    "uwsgi": "uwsgi",
}


@dataclass(frozen=True)
class Door:
    """A listener, with what one generation's settings say about it."""

    listener: Listener
    endpoint: Endpoint
    is_for_pages: bool = False  # pm.status_listen, which workers never see

    def describe(self) -> str:
        protocol = _PROTOCOL_NAMES[self.endpoint.protocol]
        subject = "the status page" if self.is_for_pages else protocol
        return f"listening for {subject} on {self.listener.describe()}"


class Sockets:
    def __init__(self) -> None:
        self._open: dict[tuple[Address, str], Listener] = {}

    def listener(self, address: Address, user: str, backlog: int, access: SocketAccess) -> Listener:
        """May raise ListenError. Each `user` of port 0 has a socket to itself."""
        key = (address, user if address.kind == "tcp" and not address.port else "")
        if key not in self._open:
            self._open[key] = open_listener(address, backlog, access)
        return self._open[key]

    def doors(self, settings: PoolSettings) -> list[Door]:
        listens = [(listen, False) for listen in settings.listen]
        if settings.pm_status_listen is not None:
            listens.append((settings.pm_status_listen, True))
        doors = []
        for number, (listen, is_for_pages) in enumerate(listens):
            user = f"{settings.name} {number}"
            listener = self.listener(
                listen.address, user, settings.listen_backlog, access_of(settings)
            )
            doors.append(
                Door(listener, _endpoint(listen, listener, settings, is_for_pages), is_for_pages)
            )
        return doors

    def close_all_but(self, wanted: set[Listener]) -> None:
        for key, listener in list(self._open.items()):
            if listener not in wanted:
                del self._open[key]
                listener.close()


def access_of(settings: PoolSettings) -> SocketAccess:
    return SocketAccess(
        settings.listen_owner,
        settings.listen_group,
        settings.listen_mode,
        settings.listen_acl_users,
        settings.listen_acl_groups,
    )


def _endpoint(
    listen: Listen, listener: Listener, settings: PoolSettings, is_for_pages: bool
) -> Endpoint:
    bound = listener.bound
    is_inherited_tcp = listen.address.kind == "fd" and not listener.is_unix
    protocol = "http" if listen.protocol == "auto" and is_inherited_tcp else listen.protocol
    host, port = (bound.path, "") if listener.is_unix else (bound.host, str(bound.port))
    has_proxy_header = settings.listen_proxy_protocol and not is_for_pages
    return Endpoint(protocol, host, port, has_proxy_header, settings.listen_allowed_clients)
