"""Who a pool runs as, and the limits that it runs under."""

import contextlib
import grp
import os
import pwd
import resource
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

_MAX_ID = 2**32 - 2  # one more means "leave unchanged" to the kernel


class PrivilegeError(Exception):
    """A user or group is unknown, or a process could not be confined."""


@dataclass(frozen=True)
class Identity:
    uid: int
    gid: int
    groups: tuple[int, ...]  # supplementary
    name: str  # the uid in digits, for a user with no passwd entry
    home: str  # empty for such a user


def _find_id(kind: str, text: str, look_up: Callable[[str], int]) -> int:
    if text.isdecimal() and int(text) <= _MAX_ID:
        return int(text)
    try:
        return look_up(text)
    except (KeyError, ValueError):
        raise PrivilegeError(f"there is no {kind} {text!r}") from None


def find_uid(user: str) -> int:
    return _find_id("user", user, lambda name: pwd.getpwnam(name).pw_uid)


def find_gid(group: str) -> int:
    return _find_id("group", group, lambda name: grp.getgrnam(name).gr_gid)


def _account(uid: int) -> pwd.struct_passwd | None:
    try:
        return pwd.getpwuid(uid)
    except KeyError:
        return None


def user_name(uid: int) -> str:
    account = _account(uid)
    return account.pw_name if account else str(uid)


def group_name(gid: int) -> str:
    try:
        return grp.getgrgid(gid).gr_name
    except KeyError:
        return str(gid)


def describe_ownership(status: os.stat_result) -> str:
    owner = f"{user_name(status.st_uid)}:{group_name(status.st_gid)}"
    return f"owner {owner}, mode {status.st_mode & 0o7777:04o}"


def primary_gid(uid: int) -> int | None:
    account = _account(uid)
    return account.pw_gid if account else None


def find_identity(user: str, group: str) -> Identity:
    """Look up names or numbers. No user means the current one, and no group the user's own."""
    uid = find_uid(user) if user else os.geteuid()
    account = _account(uid)
    # Only root can change its groups, so anyone else who names themselves stays as they are.
    stays = not user or uid == os.geteuid() != 0
    if group:
        gid = find_gid(group)
    elif stays:
        gid = os.getegid()
    elif account:
        gid = account.pw_gid
    else:
        raise PrivilegeError(f"user {uid} has no passwd entry, so its group must be named too")
    if stays:
        groups = os.getgroups()
    else:
        groups = os.getgrouplist(account.pw_name, gid) if account else [gid]
    home = account.pw_dir if account else ""
    return Identity(uid, gid, tuple(sorted(groups)), user_name(uid), home)


@dataclass(frozen=True)
class Confinement:
    identity: Identity
    chroot: str = ""
    priority: int | None = None
    rlimit_files: int | None = None  # -1 is unlimited
    rlimit_core: int | None = None

    def enter(self) -> None:
        """Confine the calling process for good. The user changes last, as the rest needs root."""
        if self.rlimit_files is not None:
            with _step(f"set rlimit_files to {self.rlimit_files}"):
                files = _most_open_files() if self.rlimit_files == -1 else self.rlimit_files
                resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
        if self.rlimit_core is not None:
            with _step(f"set rlimit_core to {self.rlimit_core}"):
                resource.setrlimit(resource.RLIMIT_CORE, (self.rlimit_core, self.rlimit_core))
        if self.priority is not None:
            with _step(f"set the priority to {self.priority}"):
                os.setpriority(os.PRIO_PROCESS, 0, self.priority)
        if self.chroot:
            with _step(f"chroot to {self.chroot}"):
                _change_root(self.chroot)
        _become(self.identity)

    @contextlib.contextmanager
    def preexec(self) -> Iterator[Callable[[], None]]:
        """Give `enter` as a `preexec_fn` whose PrivilegeError is raised again in the parent.

        subprocess itself reports only "Exception occurred in preexec_fn".

            with confinement.preexec() as enter:
                subprocess.Popen(command, preexec_fn=enter)
        """
        reader, writer = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)

        def enter_or_report() -> None:
            try:
                self.enter()
            except PrivilegeError as error:
                os.write(writer, os.fsencode(str(error)))
                raise

        with open(reader, "rb", buffering=0) as reports, open(writer, "wb", buffering=0):
            try:
                yield enter_or_report
            except subprocess.SubprocessError:
                if report := reports.read():
                    raise PrivilegeError(os.fsdecode(report)) from None
                raise


@contextlib.contextmanager
def _step(action: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, OverflowError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        unprivileged = isinstance(error, PermissionError) and os.geteuid() != 0
        hint = " (the master does not run as root)" if unprivileged else ""
        raise PrivilegeError(f"cannot {action}: {cause}{hint}") from None


def _most_open_files() -> int:
    """Linux refuses an infinite limit on open files, so find the highest that it grants."""
    ceiling = int(Path("/proc/sys/fs/nr_open").read_text())
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (ceiling, ceiling))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[1]


def _change_root(root: str) -> None:
    inside = Path.cwd().is_relative_to(os.path.realpath(root))
    os.chroot(root)
    if not inside:  # a working folder left outside would be a way out
        os.chdir("/")


def _become(identity: Identity) -> None:
    uid, gid = identity.uid, identity.gid
    with _step(f"run as user {identity.name} and group {gid}"):
        if {gid, *identity.groups} != {gid, *os.getgroups()}:
            os.setgroups(identity.groups)
        if os.getresgid() != (gid, gid, gid):
            os.setresgid(gid, gid, gid)
        if os.getresuid() != (uid, uid, uid):
            os.setresuid(uid, uid, uid)
