"""Looks directives up by name, and knows the php-fpm names that fpm has no use for."""

import difflib

from fpm.config.declaration import directives_of
from fpm.config.settings import GlobalSettings, PoolSettings

GLOBAL_DIRECTIVES = directives_of(GlobalSettings)
POOL_DIRECTIVES = directives_of(PoolSettings)
ALL_DIRECTIVES = GLOBAL_DIRECTIVES | POOL_DIRECTIVES

IGNORED = (
    "php_value",
    "php_flag",
    "php_admin_value",
    "php_admin_flag",
    "security.limit_extensions",
    "events.mechanism",
    "log_buffering",
    "listen.setfib",
)

# To ignore these would run an app with less confinement than its operator asked for.
REFUSED = {"apparmor_hat": "fpm does not change hats; confine the whole service with a profile"}


def nearest_directive(name: str) -> str | None:
    """The directive that a misspelt name, or the name of an option, most likely means."""
    meanings = {known: known for known in (*ALL_DIRECTIVES, *IGNORED, "include")}
    for known, declared in ALL_DIRECTIVES.items():
        for spelling in (known.rpartition(".")[2], *declared.flags):
            meanings.setdefault(spelling.lstrip("-"), known)
    matches = difflib.get_close_matches(name, meanings, n=1, cutoff=0.7)
    return meanings[matches[0]] if matches else None
