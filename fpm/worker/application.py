"""The app and its hooks, loaded by the template or else by each worker."""

import os
import pkgutil
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.machinery import SourceFileLoader
from typing import Any

from fpm.config.settings import PoolSettings
from fpm.gateway.exchange import Reporter
from fpm.gateway.loading import LoadError, app_traceback, detect_interface, load
from fpm.gateway.warmup import warm_up_wsgi
from fpm.ipc.messages import Interface


@dataclass
class Application:
    callable: Callable[..., Any]
    interface: Interface
    is_warm: bool = False

    @classmethod
    def load(cls, settings: PoolSettings) -> "Application":
        app = load(settings.app)
        interface = settings.interface
        if interface == "auto":
            interface = detect_interface(app, settings.app)
        if interface == "asgi":
            _import_asgi_support()  # before the fork, so that workers share it
        return cls(app, interface)

    def warm_up(self, settings: PoolSettings, report: Reporter) -> None:
        """An ASGI app is warmed up later, since it needs its lifespan."""
        if self.interface == "wsgi" and not self.is_warm:
            warm_up_wsgi(self.callable, settings, report)
            self.is_warm = True


def _import_asgi_support() -> None:
    try:
        import_module("fpm.worker.asgi_life")
    except Exception as error:
        taken = {*sys.stdlib_module_names, "uvloop", "websockets"}
        own = [m.name for m in pkgutil.iter_modules([os.getcwd()]) if m.name in taken]
        hint = f"; the project's own {' or '.join(own)} hides a library, so rename it" * bool(own)
        raise LoadError(f"cannot import what ASGI needs: {error}{hint}") from None


def prepare_imports(settings: PoolSettings) -> None:
    sys.path[:0] = [os.getcwd(), *settings.pythonpath]
    write_bytecode = SourceFileLoader.set_data

    def write_unless_fresh(loader: SourceFileLoader, path: str, data: Any, **options: Any) -> None:
        # Bytecode is matched to its source by size and whole second. If the source may yet be
        # saved again within that second, the next reload could run the old code.
        is_dated = not any(data[4:8])  # or else it is matched by hash (PEP 552)
        if not is_dated or int.from_bytes(data[8:12], "little") < time.time() - 2:
            write_bytecode(loader, path, data, **options)

    SourceFileLoader.set_data = write_unless_fresh  # type: ignore[method-assign, assignment]


def run_hook(directive: str, spec: str, *arguments: object) -> None:
    if not spec:
        return
    hook = load_hook(directive, spec)
    try:
        hook(*arguments)
    except BaseException as error:
        raise LoadError(f"{directive} failed\n{app_traceback(error)}") from None


def load_hook(directive: str, spec: str) -> Callable[..., Any]:
    try:
        return load(spec)
    except LoadError as error:
        raise LoadError(f"{directive}: {error}") from None


def check_hooks(settings: PoolSettings) -> None:
    """Import them now, so that a wrong name fails the start and not the first recycle."""
    hooks = {
        "hook.after_fork": settings.hook_after_fork,
        "hook.before_exit": settings.hook_before_exit,
        "hook.child_exit": settings.hook_child_exit,
    }
    for directive, spec in hooks.items():
        if spec:
            load_hook(directive, spec)
