"""The effective settings, as the master and the workers see them.

An attribute is its directive's name with dots turned to underscores. Times are seconds, sizes
are bytes and paths are absolute. Every worker imports this module, so it must stay light.
"""

from dataclasses import dataclass, field

from fpm.config.directives.application import Application, Surroundings
from fpm.config.directives.master import GlobalSettings
from fpm.config.directives.reporting import Reporting
from fpm.config.directives.traffic import Requests, Sockets
from fpm.config.directives.workers import Recycling, Scaling
from fpm.config.listen import Listen

__all__ = ["Config", "GlobalSettings", "Listen", "PoolSettings"]


# Dataclasses collect fields from the last base to the first, so these read backwards.
@dataclass(frozen=True, kw_only=True)
class PoolSettings(Reporting, Requests, Recycling, Scaling, Sockets, Surroundings, Application):
    name: str = "www"
    from_file: bool = False


@dataclass(frozen=True)
class Config:
    settings: GlobalSettings
    pools: tuple[PoolSettings, ...]
    notices: tuple[str, ...] = ()
    # Section ("global" or a pool's name) -> directive -> where it was set. Defaults are absent.
    origins: dict[str, dict[str, str]] = field(default_factory=dict, compare=False)
