"""Builds a pool's settings: the defaults that depend on other settings, and whom it trusts."""

import os
import sys
from dataclasses import replace

from fpm.config.catalogue import POOL_DIRECTIVES
from fpm.config.draft import Draft
from fpm.config.listen import Listen, is_loopback
from fpm.config.rules import check_pool
from fpm.config.settings import PoolSettings
from fpm.system.privileges import PrivilegeError, find_gid, find_uid

_FOLDERS = ("prefix", "chroot", "chdir", "python", "pythonpath")


def build_pool(draft: Draft, app: str | None, prefix: str, working_folder: str) -> PoolSettings:
    prefix = _resolve_folders(draft, prefix, working_folder)
    for name, declared in POOL_DIRECTIVES.items():
        if name not in _FOLDERS:
            draft.resolve(declared, prefix)
    names_its_app = bool(draft.values.get("app"))
    if app and not names_its_app:
        draft.assign_default(POOL_DIRECTIVES["app"], app, "APP")

    pool = PoolSettings(
        name=draft.section.name, from_file=bool(draft.section.origin), **draft.values
    )
    if pool.pm == "dynamic" and not pool.pm_start_servers:
        midway = (pool.pm_min_spare_servers + pool.pm_max_spare_servers) // 2
        pool = replace(pool, pm_start_servers=midway)
    if pool.pm_max_spare_servers and "pm" not in draft.origins:
        origin = draft.origins["pm.max_spare_servers"]
        draft.notices.append(f"{origin}: spare servers are ignored without 'pm = dynamic'")
    check_pool(pool, draft.error)
    changes_user = _check_accounts(pool, draft)
    if "clear_env" not in draft.origins and names_its_app and not changes_user:
        pool = replace(pool, clear_env=False)

    status = pool.pm_status_listen
    return replace(
        pool,
        listen=tuple(_with_protocol(each, "listen", pool, draft) for each in pool.listen),
        pm_status_listen=status and _with_protocol(status, "pm.status_listen", pool, draft),
    )


def _resolve_folders(draft: Draft, prefix: str, working_folder: str) -> str:
    """Settle the paths that start from one another, and return where the others start."""
    prefix = draft.resolve(POOL_DIRECTIVES["prefix"], prefix) or prefix
    root = draft.resolve(POOL_DIRECTIVES["chroot"], prefix) or ""
    chdir = draft.resolve(
        POOL_DIRECTIVES["chdir"], "/" if root else prefix, options_too=bool(root)
    ) or ("/" if root else working_folder)
    draft.values["chdir"] = chdir
    for name, folder in (("prefix", prefix), ("chroot", root), ("chdir", root + chdir)):
        if folder and not os.path.isdir(folder):
            raise draft.error(name, f"{folder!r} is not a folder")

    draft.resolve(POOL_DIRECTIVES["pythonpath"], chdir, options_too=True)
    python = draft.resolve(POOL_DIRECTIVES["python"], chdir, options_too=True)
    if python and os.path.isdir(root + python):
        python = draft.values["python"] = os.path.join(python, "bin", "python")
    if root:
        # A link in there cannot be followed from out here.
        if not os.path.lexists(root + (python or sys.executable)):
            raise draft.error(
                "python" if python else "chroot",
                f"there is no interpreter at {python or sys.executable!r} inside the chroot, "
                "which must hold Python and fpm",
            )
    elif python and not (os.path.isfile(python) and os.access(python, os.X_OK)):
        raise draft.error("python", f"there is no interpreter at {python!r}")
    return prefix


def _check_accounts(pool: PoolSettings, draft: Draft) -> bool:
    """Check that the users and groups exist, and say whether workers leave the master's user."""
    if os.geteuid() != 0:
        return False  # Only root can act on these names, so they need not exist here.
    for directive, find, names in (
        ("user", find_uid, [pool.user]),
        ("group", find_gid, [pool.group]),
        ("listen.owner", find_uid, [pool.listen_owner]),
        ("listen.group", find_gid, [pool.listen_group]),
        ("listen.acl_users", find_uid, pool.listen_acl_users),
        ("listen.acl_groups", find_gid, pool.listen_acl_groups),
    ):
        try:
            for name in filter(None, names):
                find(name)
        except PrivilegeError as error:
            raise draft.error(directive, str(error)) from None
    return bool(pool.user) and find_uid(pool.user) != 0


def _with_protocol(listen: Listen, name: str, pool: PoolSettings, draft: Draft) -> Listen:
    """A FastCGI peer can claim any client address or user, so `auto` offers it to few."""
    if listen.protocol != "auto":
        return listen
    if pool.listen_protocol != "auto" or listen.address.kind != "tcp":
        return replace(listen, protocol=pool.listen_protocol)
    assignments = draft.assignments_to(name)
    if assignments and assignments[-1].in_file:
        if is_loopback(listen.address) or pool.listen_allowed_clients:
            return listen
        draft.notices.append(
            f"{draft.origins[name]}: {listen.address} serves HTTP only, since other machines can "
            "reach it; for FastCGI, set listen.allowed_clients or listen.protocol = fastcgi"
        )
    return replace(listen, protocol="http")
