"""Starting a template: a fresh interpreter, with the pool's user, folder and environment."""

import os
import subprocess
import sys
from dataclasses import replace

from fpm import __version__
from fpm.config.settings import PoolSettings
from fpm.system import systemd
from fpm.system.denial import explain_denial
from fpm.system.privileges import Confinement, Identity, PrivilegeError, find_identity

# The master's interpreter may need these to start and to find fpm, so clear_env spares them.
_INTERPRETER_VARIABLES = ("LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH", "PYTHONUSERBASE")


class LaunchError(Exception):
    """The text is for the operator."""


def pin_paths(settings: PoolSettings) -> PoolSettings:
    """Follow symlinks now, so that a generation keeps to the release that it began with."""
    if settings.chroot:
        return replace(settings, python=settings.python or sys.executable)
    # A virtualenv's interpreter is itself a link, and only by that name does it find its packages.
    folder, name = os.path.split(settings.python or sys.executable)
    return replace(
        settings,
        python=os.path.join(os.path.realpath(folder), name),
        chdir=os.path.realpath(settings.chdir),
        pythonpath=tuple(map(os.path.realpath, settings.pythonpath)),
    )


def identity_of(settings: PoolSettings) -> Identity:
    """As in php-fpm, `user` and `group` count only when the master is root."""
    return find_identity(*((settings.user, settings.group) if os.geteuid() == 0 else ("", "")))


def launch(settings: PoolSettings, channel: int, stdout: int, stderr: int) -> int:
    """Return the template's pid."""
    try:
        identity = identity_of(settings)
        confinement = Confinement(
            identity,
            settings.chroot,
            settings.process_priority,
            settings.rlimit_files,
            settings.rlimit_core,
        )
        with confinement.preexec() as enter:
            # -P keeps the working folder off the import path until fpm itself has loaded.
            process = subprocess.Popen(
                [settings.python, "-P", "-m", "fpm.worker", __version__, str(channel)],
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                pass_fds=[channel],
                cwd=settings.chroot + settings.chdir,
                env=_environment(settings, identity),
                start_new_session=True,  # a terminal's Ctrl-C is for the master alone
                preexec_fn=enter,
            )
    except PrivilegeError as error:
        raise LaunchError(str(error)) from None
    except OSError as error:
        subject = f"cannot use {error.filename}" if error.filename else "cannot start a process"
        raise LaunchError(f"{subject}: {error.strerror}") from None
    process.returncode = 0  # the master reaps it, so subprocess must not try to
    return process.pid


def explain_access(settings: PoolSettings) -> str:
    """A line to add to a failure, if the pool's user is denied something that it needs."""
    try:
        identity = identity_of(settings)
    except PrivilegeError:
        return ""
    needs = {
        "run the interpreter": [settings.python],
        "load fpm": [os.path.dirname(os.path.dirname(__file__))] * _is_own_python(settings),
        "read the app": [settings.chdir, *settings.pythonpath],
    }
    for purpose, paths in needs.items():
        for path in paths:
            if denial := explain_denial(settings.chroot + path, identity):
                return f"\nthe pool's user cannot {purpose}: {denial}"
    return ""


def _is_own_python(settings: PoolSettings) -> bool:
    return os.path.dirname(settings.python) == os.path.realpath(os.path.dirname(sys.executable))


def _environment(settings: PoolSettings, identity: Identity) -> dict[str, str | bytes]:
    environment = {}
    if _is_own_python(settings):
        environment = {k: v for k, v in os.environ.items() if k in _INTERPRETER_VARIABLES}
    if not settings.clear_env:
        environment = {k: v for k, v in os.environ.items() if k not in systemd.VARIABLES}
        environment["PWD"] = settings.chdir
    if settings.clear_env or identity.uid != os.geteuid():
        environment |= {"USER": identity.name, "HOME": identity.home or "/"}
    # Pool files are UTF-8, whatever the master's locale.
    own = {name: value.encode(errors="surrogateescape") for name, value in settings.env.items()}
    return {**environment, **own}
