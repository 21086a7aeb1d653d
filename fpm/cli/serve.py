"""`fpm serve` and `fpm check`. The master is imported on use, so other commands start fast."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import replace
from importlib import import_module

import click

from fpm.cli.options import settings_options
from fpm.config.errors import ConfigError
from fpm.config.load import Sources, dump
from fpm.system.logfiles import printable

EXIT_BAD_SETTINGS = 78

allow_root_option = click.option(
    "-R",
    "--allow-to-run-as-root",
    "allow_root",
    is_flag=True,
    help="Let a pool file's app be root.",
)


@click.command()
@settings_options
@click.option("--reload", is_flag=True, help="Reload when a source file changes (development).")
@click.option("-F", "--nodaemonize", is_flag=True, help="Stay in the foreground.")
@click.option("-D", "--daemonize", is_flag=True, help="Run in the background.")
@click.option("-O", "--force-stderr", is_flag=True, help="Log to stderr, whatever error_log says.")
@click.option("-t", "--test", count=True, help="Do as `fpm check`, and exit. -tt adds --dump.")
@allow_root_option
def serve(
    sources: Sources,
    reload: bool,
    nodaemonize: bool,
    daemonize: bool,
    force_stderr: bool,
    test: int,
    allow_root: bool,
) -> None:
    """Serve APP, or the pools of --config.

    APP is module:name, module (which tries `application`, then `app`) or module:factory().
    """
    _import_asyncio_without_tls()
    from fpm.master import run
    from fpm.master.invocation import Invocation

    require_app(sources)
    flags = {
        ("daemonize", "yes", "-D"): daemonize,
        ("daemonize", "no", "-F"): nodaemonize,
        ("error_log", "", "-O"): force_stderr,
    }
    sources = replace(sources, overrides=(*sources.overrides, *filter(flags.get, flags)))
    if test:
        _check(sources, allow_root, show_dump=test > 1)
        return
    with reporting_bad_settings():
        try:
            run.serve(Invocation(sources, allow_root, reload))
        except run.StartError as error:
            _complain(str(error))
            sys.exit(1)


def _import_asyncio_without_tls() -> None:
    """The master speaks none, and OpenSSL would be a tenth of its memory."""
    if "ssl" not in sys.modules:
        sys.modules["ssl"] = None  # type: ignore[assignment]
        import_module("asyncio")
        del sys.modules["ssl"]


@click.command()
@settings_options
@click.option("--dump", "show_dump", is_flag=True, help="Print each value and where it came from.")
@allow_root_option
def check(sources: Sources, show_dump: bool, allow_root: bool) -> None:
    """Validate the settings and import each app, binding nothing."""
    require_app(sources)
    _check(sources, allow_root, show_dump)


def _check(sources: Sources, allow_root: bool, show_dump: bool) -> None:
    import asyncio

    from fpm.master.inspection import import_apps
    from fpm.master.invocation import Invocation
    from fpm.master.logs.error_log import close_error_log, log

    with reporting_bad_settings():
        config = Invocation(sources, allow_root).load()
    if show_dump:
        click.echo(dump(config).rstrip("\n"))
    for notice in config.notices:
        log.notice("%s", notice)
    if is_sound := asyncio.run(import_apps(config)):
        log.notice("the settings are valid, and each app loads")
    close_error_log()
    sys.exit(0 if is_sound else 1)


def require_app(sources: Sources) -> None:
    is_named = sources.app or any(key == "app" for key, _, _ in sources.overrides)
    if not is_named and sources.config is None:
        raise click.UsageError("name an APP, such as app:application, or give --config")


@contextlib.contextmanager
def reporting_bad_settings() -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        _complain(str(error))
        sys.exit(EXIT_BAD_SETTINGS)


def _complain(text: str) -> None:
    if text:
        click.echo("Error: " + "\n".join(map(printable, text.split("\n"))), err=True)
