"""POSIX access control lists, in the form that Linux keeps in an extended attribute."""

import errno
import os
import struct
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

_ATTRIBUTE = "system.posix_acl_access"
_HEADER = struct.pack("<I", 2)  # the format's version
_ENTRY = struct.Struct("<HHI")
_NO_ID = 0xFFFFFFFF
_NO_LIST = (errno.ENODATA, errno.ENOTSUP)


class Tag(IntEnum):
    OWNER = 0x01
    USER = 0x02
    OWNING_GROUP = 0x04
    GROUP = 0x08
    MASK = 0x10
    OTHERS = 0x20


class Entry(NamedTuple):
    tag: int
    rights: int  # a sum of os.R_OK, os.W_OK and os.X_OK
    id: int = _NO_ID


def _entries_of_mode(mode: int) -> list[Entry]:
    return [
        Entry(Tag.OWNER, mode >> 6 & 7),
        Entry(Tag.OWNING_GROUP, mode >> 3 & 7),
        Entry(Tag.OTHERS, mode & 7),
    ]


def set_permissions(path: str, mode: int, uids: Iterable[int], gids: Iterable[int]) -> None:
    """Give a file this mode, plus reading and writing for these users and groups alone."""
    read_write = os.R_OK | os.W_OK
    named = {Entry(Tag.USER, read_write, uid) for uid in uids}
    named |= {Entry(Tag.GROUP, read_write, gid) for gid in gids}
    if named:
        named.add(Entry(Tag.MASK, read_write | mode >> 3 & 7))
    entries = sorted([*_entries_of_mode(mode), *named])  # the kernel insists on this order
    try:
        # With nobody named, this is a chmod that also removes any earlier list.
        os.setxattr(path, _ATTRIBUTE, _HEADER + b"".join(_ENTRY.pack(*each) for each in entries))
    except OSError as error:
        if named or error.errno != errno.ENOTSUP:
            raise
        os.chmod(path, mode)


def allows(path: str, uid: int, gids: set[int], wanted: int) -> bool:
    """Whether a file's mode and list give the wanted rights to an unprivileged user."""
    status = os.stat(path)
    try:
        packed = os.getxattr(path, _ATTRIBUTE)[len(_HEADER) :]
        entries = [Entry(*fields) for fields in _ENTRY.iter_unpack(packed)]
    except OSError as error:
        if error.errno not in _NO_LIST:
            raise
        entries = _entries_of_mode(status.st_mode)

    def rights(tag: Tag, ids: Iterable[int] = (_NO_ID,)) -> list[int]:
        return [entry.rights for entry in entries if entry.tag == tag and entry.id in ids]

    mask = min(rights(Tag.MASK), default=7)
    as_group = rights(Tag.GROUP, gids) + (rights(Tag.OWNING_GROUP) if status.st_gid in gids else [])
    # Only the first class that the user belongs to counts: owner, named user, group, others.
    if uid == status.st_uid:
        granted = rights(Tag.OWNER)
    else:
        granted = [each & mask for each in rights(Tag.USER, [uid]) or as_group]
    return any(each & wanted == wanted for each in granted or rights(Tag.OTHERS))
