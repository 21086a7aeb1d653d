"""The directives that say what a pool runs, and as whom."""

# ruff: noqa: RUF009 (`directive` returns a dataclass field)

from dataclasses import dataclass
from typing import Literal, get_args

from fpm.config import kinds
from fpm.config.declaration import directive
from fpm.config.kinds import ACCOUNT, HOOK, PATH, SWITCH, Kind, auto_or, choice, list_of, matching

Interface = Literal["auto", "wsgi", "asgi"]

_APP = matching(
    "module:name",
    r"(?:[\w.-]+|[^:]+\.py)(?::[\w.]+(?:\(.*\))?)?",
    "module:name, module, module:factory() or path/file.py:name",
)
_WARMUP = matching("URL", r"(/|https?://[^/\s])\S*", "a path such as /health, or a full URL")


@dataclass(frozen=True, kw_only=True)
class Application:
    """The application"""

    app: str = directive(
        "app",
        _APP,
        "",
        "`module:name`, `module` (tries `application`, then `app`) or `module:factory()`. "
        "`path/file.py` may stand for the module.",
        shown_default="APP on the command line",
    )
    interface: Interface = directive(
        "interface", choice(*get_args(Interface)), "auto", "Set it where detection is wrong."
    )
    lifespan: Literal["auto", "on", "off"] = directive(
        "lifespan",
        auto_or("on", "off"),
        "auto",
        "ASGI lifespan. Under `auto`, an app that raises or returns before it answers "
        "`lifespan.startup` is served without it.",
    )
    preload: Literal["auto", "yes", "no"] = directive(
        "preload",
        auto_or("yes", "no"),
        "auto",
        "Import the app once and fork workers from it. Under `auto`, each worker imports it "
        "itself if the import leaves connections, open files or threads.",
    )
    warmup: tuple[str, ...] = directive(
        "warmup",
        list_of(_WARMUP),
        "",
        "Paths or full URLs requested in-process before a worker counts as ready. "
        "A status of 400 or more fails the start.",
    )
    root_path: str = directive(
        "root_path",
        kinds.ROOT_PATH,
        "",
        "The URL prefix that the app is mounted under.",
        variable="SCRIPT_NAME",
    )
    hook_after_fork: str = directive("hook.after_fork", HOOK, "", "Called in each new worker.")
    hook_before_exit: str = directive(
        "hook.before_exit", HOOK, "", "Called in a worker before it exits."
    )
    hook_child_exit: str = directive(
        "hook.child_exit",
        HOOK,
        "",
        "Called in the template with the pid of a worker that has gone, however it went.",
    )


@dataclass(frozen=True, kw_only=True)
class Surroundings:
    """User, folder and environment"""

    user: str = directive(
        "user",
        ACCOUNT,
        "",
        "The user that workers run as, if the master is root.",
        shown_default="the master's",
    )
    group: str = directive("group", ACCOUNT, "", "Their group.", shown_default="the user's")
    prefix: str = directive(
        "prefix",
        PATH,
        "",
        "The folder that this pool's relative paths start from.",
        shown_default="`--prefix`, else the working folder",
    )
    chroot: str = directive(
        "chroot",
        PATH,
        "",
        "The workers' root folder. `chdir`, `python` and `pythonpath` are inside it, so it must "
        "hold Python and fpm.",
    )
    chdir: str = directive(
        "chdir",
        PATH,
        "",
        "The folder that the app runs in and is imported from.",
        flags=("--chdir",),
        shown_default="the working folder",
    )
    python: str = directive(
        "python",
        PATH,
        "",
        "The pool's interpreter or virtualenv, which must have a matching fpm. "
        "A relative path starts from `chdir`.",
        shown_default="the master's",
    )
    pythonpath: tuple[str, ...] = directive(
        "pythonpath",
        list_of(PATH, commas=True),
        "",
        "More folders to import from. A relative path starts from `chdir`.",
    )
    env: dict[str, str] = directive(
        "env",
        Kind("text", str, shape="map"),
        "",
        "Set an environment variable for the app.",
        flags=("-e", "--env"),
    )
    clear_env: bool = directive(
        "clear_env",
        SWITCH,
        "no",
        "Keep the master's environment from the app. The default in a pool file is `no` where "
        "the pool names its own `app` and runs as the master's user.",
        file_default="yes",
    )
    process_priority: int | None = directive(
        "process.priority",
        kinds.PRIORITY,
        None,
        "Nice value of the workers, from -19 to 20.",
        shown_default="inherited",
    )
    process_dumpable: bool = directive(
        "process.dumpable",
        SWITCH,
        "no",
        "Allow core dumps and debuggers for workers that changed their user.",
    )
    rlimit_files: int | None = directive(
        "rlimit_files",
        kinds.FILES_RLIMIT,
        None,
        "Limit on a worker's open descriptors.",
        shown_default="inherited",
    )
    rlimit_core: int | None = directive(
        "rlimit_core",
        kinds.RLIMIT,
        None,
        "Limit on a worker's core dump in bytes, or `unlimited`.",
        shown_default="inherited",
    )
