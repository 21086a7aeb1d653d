"""Who may come in by a listener, and what they are known as."""

from typing import Any

from fpm.ipc.messages import Endpoint
from fpm.wire.forwarding import Networks
from fpm.wire.request import Origin


class Entrance:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._allowed = Networks(endpoint.allowed_clients) if endpoint.allowed_clients else None
        self._unix_origin = None if endpoint.port else Origin("", "", endpoint.host, "")

    def admit(self, peer: Any) -> Origin | None:
        """The origin for an address from accept(), or None if it is not an allowed client."""
        if self._unix_origin is not None:
            return self._unix_origin
        host = peer[0]
        if host[0] == ":" and "." in host:
            host = host.removeprefix("::ffff:")  # IPv4, on a listener for both families
        if self._allowed is not None and not self._allowed.holds(host):
            return None
        return Origin(host, str(peer[1]), self.endpoint.host, self.endpoint.port)

    @staticmethod
    def explain_refusal(peer: Any) -> str:
        return f"refused a connection from {peer[0]}, which is not in listen.allowed_clients"
