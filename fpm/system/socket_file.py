"""The file that names a unix socket: claiming its path, and who may connect through it."""

import contextlib
import errno
import os
import socket
import stat
from dataclasses import dataclass

from fpm.system import acl
from fpm.system.privileges import find_gid, find_uid, primary_gid


@dataclass(frozen=True)
class SocketAccess:
    """Who may connect. As in php-fpm, an ACL takes the place of `owner` and `group`."""

    owner: str = ""
    group: str = ""
    mode: int = 0o660
    acl_users: tuple[str, ...] = ()
    acl_groups: tuple[str, ...] = ()


class SocketFile:
    """Binds a socket to a path, where nobody can connect until `grant` is called."""

    def __init__(self, sock: socket.socket, path: str) -> None:
        self._path = os.path.abspath(path)
        _remove_if_stale(path)
        os.fchmod(sock.fileno(), 0)  # bind gives the file the socket's own mode
        sock.bind(path)
        # The folder may belong to a pool's user, who could swap in a link to another file.
        # So changes go through this descriptor, never through the path.
        self._descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        self._created = os.fstat(self._descriptor)
        if not stat.S_ISSOCK(self._created.st_mode) or self._created.st_nlink != 1:
            os.close(self._descriptor)
            raise OSError(errno.EEXIST, "the socket file was replaced while it was being made")

    def grant(self, access: SocketAccess) -> None:
        uids = [find_uid(user) for user in access.acl_users]
        gids = [find_gid(group) for group in access.acl_groups]
        uid, gid = self._ownership(SocketAccess() if uids or gids else access)
        file = f"/proc/self/fd/{self._descriptor}"
        before = os.stat(file)
        if (uid, gid) != (before.st_uid, before.st_gid):
            # The new owners must not have the old mode, even for a moment.
            os.chmod(file, before.st_mode & access.mode)
            try:
                os.chown(file, uid, gid)
            except OSError as error:
                os.chmod(file, stat.S_IMODE(before.st_mode))
                cause = f"cannot change its owner to {uid}:{gid}: {error.strerror}"
                raise OSError(error.errno, cause) from None
        try:
            acl.set_permissions(file, access.mode, uids, gids)
        except OSError as error:
            raise OSError(error.errno, f"cannot set its mode or ACL: {error.strerror}") from None

    def _ownership(self, access: SocketAccess) -> tuple[int, int]:
        uid = find_uid(access.owner) if access.owner else self._created.st_uid
        if access.group:
            return uid, find_gid(access.group)
        gid = primary_gid(uid) if access.owner else None
        return uid, self._created.st_gid if gid is None else gid

    def remove(self) -> None:
        """Unlink the file, unless another server has taken the path since."""
        with contextlib.suppress(OSError):
            if os.path.samestat(os.lstat(self._path), self._created):
                os.unlink(self._path)
        os.close(self._descriptor)


def _remove_if_stale(path: str) -> None:
    try:
        mode = os.lstat(path).st_mode
    except FileNotFoundError:
        folder = os.path.dirname(os.path.abspath(path))
        if not os.path.isdir(folder):
            raise OSError(errno.ENOENT, f"the folder {folder} does not exist") from None
        return
    if not stat.S_ISSOCK(mode):
        raise OSError(errno.EEXIST, "the path exists and is not a socket")
    # A datagram probe tells a bound socket from a dead one, and its owner notices nothing.
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        outcome = probe.connect_ex(path)
    if outcome in (0, errno.EPROTOTYPE):
        raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE))
    if outcome != errno.ECONNREFUSED:
        cause = f"cannot tell whether the socket there is in use: {os.strerror(outcome)}"
        raise OSError(outcome, cause)
    os.unlink(path)
