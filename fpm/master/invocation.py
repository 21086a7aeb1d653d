"""How fpm was invoked, and the settings that follow from that."""

import os
from dataclasses import dataclass, field, replace

from fpm.config.errors import ConfigError
from fpm.config.load import Sources, load_config
from fpm.config.settings import Config, Listen, PoolSettings
from fpm.master.launch import identity_of
from fpm.system.address import Address
from fpm.system.privileges import PrivilegeError
from fpm.system.systemd import activated_descriptors


@dataclass(frozen=True)
class Invocation:
    sources: Sources
    allow_root: bool = False
    watch_files: bool = False
    activated: list[int] = field(default_factory=activated_descriptors)

    def load(self) -> Config:
        """Read the settings afresh, and check them against this machine. Raises ConfigError."""
        config = load_config(self.sources)
        for pool in config.pools:
            self._check_user(pool)
        if os.geteuid() != 0:
            config = replace(config, notices=(*config.notices, *_ignored_users(config)))
        if config.settings.daemonize and not config.settings.error_log and not _stderr_is_a_file():
            notice = "a daemon's log is discarded once it has started; set error_log to keep it"
            config = replace(config, notices=(*config.notices, notice))
        first, *others = config.pools
        if self.activated and not others and "listen" not in config.origins[first.name]:
            addresses = (Address("fd", fd=descriptor) for descriptor in self.activated)
            listen = tuple(Listen(address, first.listen_protocol) for address in addresses)
            config = replace(config, pools=(replace(first, listen=listen),))
        return config

    def _check_user(self, pool: PoolSettings) -> None:
        try:
            identity = identity_of(pool)
        except PrivilegeError as error:
            raise ConfigError(f"[pool {pool.name}] {error}") from None
        if pool.from_file and identity.uid == 0 and not self.allow_root:
            raise ConfigError(
                f"[pool {pool.name}] the app would run as root; set `user`, or allow it with -R"
            )


def _stderr_is_a_file() -> bool:
    return os.path.isfile("/proc/self/fd/2")


def _ignored_users(config: Config) -> list[str]:
    return [
        f"[pool {pool.name}] `user` and `group` are ignored, since fpm does not run as root"
        for pool in config.pools
        if pool.user or pool.group
    ]
