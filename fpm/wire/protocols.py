"""A pool's wire protocols, and which of them a connection speaks."""

from collections.abc import Callable

from fpm.config.settings import PoolSettings
from fpm.wire.base import Wire
from fpm.wire.fastcgi import VERSION, FastCgi
from fpm.wire.http import Http
from fpm.wire.uwsgi import Uwsgi


class Protocols:
    def __init__(self, settings: PoolSettings) -> None:
        self.warn: Callable[[str], None] = lambda text: None  # each worker puts its own here
        self._http = Http(settings, lambda text: self.warn(text))
        self._fastcgi = FastCgi(settings)
        wires = (self._http, self._fastcgi, Uwsgi(settings))
        self._by_name: dict[str, Wire] = {wire.name: wire for wire in wires}
        self._has_warned = False

    def choose(self, protocol: str, data: bytes) -> Wire:
        """The wire for a listener's protocol, given a connection's first bytes."""
        looks_like_fastcgi = data[0] == VERSION
        if protocol == "auto":
            return self._fastcgi if looks_like_fastcgi else self._http
        if looks_like_fastcgi and protocol == "http" and not self._has_warned:
            self.warn(
                "refused FastCGI on a listener that serves HTTP alone; if only the proxy can "
                "reach it, set listen.protocol = fastcgi or begin its address with fastcgi://"
            )
            self._has_warned = True
        return self._by_name[protocol]
