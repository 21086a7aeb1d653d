"""The rules that settings must keep between them."""

from collections.abc import Callable

from fpm.config.catalogue import POOL_DIRECTIVES
from fpm.config.errors import ConfigError
from fpm.config.settings import Config, PoolSettings
from fpm.system.address import Address

Blame = Callable[[str, str], ConfigError]  # (directive, cause) -> an error that says where


def check_pool(pool: PoolSettings, error: Blame) -> None:
    if not pool.app:
        raise error(
            "app",
            f"pool {pool.name} has no application; give one as in 'fpm serve module:name', "
            "or set 'app' in a pool file",
        )
    if not pool.listen:
        raise error("listen", "a pool needs an address")
    if pool.pm != "static" and not pool.pm_max_children:
        raise error("pm", f"{pool.pm} needs pm.max_children")
    if pool.pm == "dynamic":
        for name in ("pm.min_spare_servers", "pm.max_spare_servers"):
            if not _value(pool, name):
                raise error("pm", f"dynamic needs {name} of 1 or more")
    for lesser, greater in _ordered_pairs(pool):
        if _value(pool, lesser) > _value(pool, greater):
            raise error(
                lesser,
                f"{_value(pool, lesser):.10g} is more than {greater}, "
                f"which is {_value(pool, greater):.10g}",
            )
    if pool.ping_path and pool.ping_path == pool.pm_status_path:
        raise error("ping.path", "it is the same as pm.status_path")


def check_addresses(config: Config) -> None:
    claims = [("global", "admin.listen", config.settings.admin_listen)]
    for pool in config.pools:
        claims += [(pool.name, "listen", listen.address) for listen in pool.listen]
        if pool.pm_status_listen:
            claims.append((pool.name, "pm.status_listen", pool.pm_status_listen.address))

    holders: dict[Address, str] = {}
    for section, name, address in claims:
        if address is None or (address.kind == "tcp" and address.port == 0):
            continue
        origin = config.origins[section].get(name, "default")
        if address in holders:
            raise ConfigError(
                f"{origin}: {name}: [{section}] cannot have {address}, which {holders[address]}"
            )
        holders[address] = f"is the {name} of [{section}] ({origin})"


def _ordered_pairs(pool: PoolSettings) -> list[tuple[str, str]]:
    """Pairs of directives of which the first must not exceed the second."""
    pairs = []
    if pool.pm == "dynamic":
        pairs += [
            ("pm.min_spare_servers", "pm.max_spare_servers"),
            ("pm.max_spare_servers", "pm.max_children"),
            ("pm.start_servers", "pm.max_spare_servers"),
            ("pm.min_spare_servers", "pm.start_servers"),
        ]
    if pool.pm == "adaptive":
        pairs.append(("pm.min_children", "pm.max_children"))
    if pool.request_terminate_timeout:
        pairs.append(("request_slowlog_timeout", "request_terminate_timeout"))
    if pool.pm_restart_backoff_max:
        pairs.append(("pm.restart_backoff", "pm.restart_backoff_max"))
    return pairs


def _value(pool: PoolSettings, name: str) -> float:
    value: float = getattr(pool, POOL_DIRECTIVES[name].attribute)
    return value
