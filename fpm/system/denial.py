"""Why a pool's user cannot reach a file."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from fpm.system import acl
from fpm.system.privileges import Identity, describe_ownership

_MAX_SYMLINKS = 40


def explain_denial(path: str, identity: Identity) -> str | None:
    """Name the first thing on the way to `path` that file permissions deny to this identity.

    A file that anyone may run counts as a program, and any other is to be read.
    """
    if identity.uid == 0:
        return None
    gids = {identity.gid, *identity.groups}
    with contextlib.suppress(OSError):  # a missing file is no denial
        for place, wanted, verb in _rights_needed(path):
            if not acl.allows(str(place), identity.uid, gids, wanted):
                described = describe_ownership(place.stat())
                return f"user {identity.name} may not {verb} {place} ({described})"
    return None


def _rights_needed(path: str) -> Iterator[tuple[Path, int, str]]:
    """Walk as the kernel does, through both the folder of a symlink and those of its target."""
    place = Path("/")
    ahead = list(Path(path).absolute().parts)
    symlinks = 0
    while ahead:
        if not place.is_dir() or symlinks > _MAX_SYMLINKS:
            return
        yield place, os.X_OK, "enter"
        step = place / ahead.pop(0)
        if step.is_symlink():
            symlinks += 1
            ahead[:0] = step.readlink().parts
        else:
            place = Path(os.path.normpath(step))
    if place.is_dir():
        yield place, os.X_OK, "enter"
        yield place, os.R_OK, "read"
    elif place.stat().st_mode & 0o111:
        yield place, os.X_OK, "run"
    else:
        yield place, os.R_OK, "read"
