"""Opening a file as root, by a path that leads through other users' folders."""

import contextlib
import errno
import os
import stat
from pathlib import Path

_MAX_LINKS = 40


def guarded_open(path: str, flags: int, mode: int) -> int:
    """As `os.open`, but a link that another user made may lead only into that user's folder.

    Workers get the descriptor of their log. A user who owns its folder could otherwise link the
    name to any file, and have root open it for them at the next rotation.
    """
    if os.geteuid() != 0:
        return os.open(path, flags, mode)
    try:
        return _walk_and_open(path, flags, mode)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None


def _walk_and_open(path: str, flags: int, mode: int) -> int:
    ahead = list(Path(path).absolute().parts)
    link_owners: list[int] = []
    folder = None
    with contextlib.ExitStack() as opened:
        while len(link_owners) <= _MAX_LINKS:
            name = ahead.pop(0)
            try:
                # Each step is held by descriptor, so it cannot be swapped once it has been judged.
                step = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
            except FileNotFoundError:
                if ahead:
                    raise
                return _open_last(name, flags | os.O_NOFOLLOW, mode, folder, link_owners)
            opened.callback(os.close, step)
            status = os.fstat(step)
            if not stat.S_ISLNK(status.st_mode):
                if not ahead:
                    return _open_last(name, flags | os.O_NOFOLLOW, mode, folder, link_owners)
                folder = step
            elif not ahead and _is_in_proc(status):  # it may name a pipe, which has no path
                return _open_last(name, flags, mode, folder, link_owners)
            else:
                link_owners.append(status.st_uid)
                ahead[:0] = Path(os.readlink("", dir_fd=step)).parts or ["."]
    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))


def _is_in_proc(status: os.stat_result) -> bool:
    return os.path.exists("/proc/self") and status.st_dev == os.stat("/proc/self").st_dev


def _open_last(name: str, flags: int, mode: int, folder: int | None, link_owners: list[int]) -> int:
    if folder is not None and set(link_owners) - {0, os.fstat(folder).st_uid}:
        cause = "a link of another user leads out of that user's folders; name the real path"
        raise OSError(errno.EPERM, cause)
    return os.open(name, flags, mode, dir_fd=folder)
