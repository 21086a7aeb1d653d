"""APP and the options that `serve` and `check` share, made from the directives' declarations."""

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import click

from fpm.config.catalogue import ALL_DIRECTIVES
from fpm.config.declaration import Directive
from fpm.config.load import Sources
from fpm.config.settings import PoolSettings

Result = TypeVar("Result")
Override = tuple[str, str, str]

_WITH_FLAGS = [declared for declared in ALL_DIRECTIVES.values() if declared.flags]
_DEFAULT_ADDRESS = PoolSettings.listen[0].address


def settings_options(command: Callable[..., Result]) -> Callable[..., Result]:
    """Add the options, and pass the command what they say as one argument, `sources`.

    Values stay text here, so that a bad one is reported by load_config like a bad line in a file.
    """

    @functools.wraps(command)
    def with_sources(*args: Any, **values: Any) -> Result:
        overrides = (
            *(each for d in _WITH_FLAGS for each in _overrides(d, values.pop(d.attribute))),
            *_host_and_port(values.pop("host"), values.pop("port")),
            *(_pair("{}", text, "-o") for text in values.pop("option")),
        )
        sources = Sources(values.pop("config"), values.pop("app"), overrides, values.pop("prefix"))
        return command(*args, sources=sources, **values)

    decorators = [
        click.argument("app", required=False),
        click.option(
            *("-y", "--config", "--fpm-config"),
            metavar="PATH",
            help="A pool file, or a folder of *.conf.",
        ),
        click.option("--host", metavar="HOST", help="Listen on this host."),
        click.option("--port", metavar="PORT", help="Listen on this port."),
        *map(_option, _WITH_FLAGS),
        click.option(
            "-p", "--prefix", metavar="DIR", help="Where relative paths in pool files start."
        ),
        click.option(
            "-o", "--option", metavar="KEY=VALUE", multiple=True, help="Set any directive."
        ),
    ]
    decorated: Callable[..., Result] = with_sources
    for decorate in reversed(decorators):
        decorated = decorate(decorated)
    return decorated


def _option(declared: Directive) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return click.option(
        *declared.flags,
        declared.attribute,
        metavar="KEY=VALUE" if declared.kind.shape == "map" else declared.kind.name.upper(),
        multiple=True,
        help=declared.meaning.replace("`", ""),
    )


def _overrides(declared: Directive, texts: tuple[str, ...]) -> Iterator[Override]:
    flag = next(flag for flag in declared.flags if flag.startswith("--"))
    for text in texts:
        if declared.kind.shape == "map":
            yield _pair(declared.name + "[{}]", text, flag)
        else:
            yield declared.name, text, flag


def _pair(key_form: str, text: str, flag: str) -> Override:
    """Split KEY=VALUE. Text of another form gets an empty key, which load_config refuses."""
    key, equals, value = text.partition("=")
    return (key_form.format(key), value, flag) if key and equals else ("", text, flag)


def _host_and_port(host: str | None, port: str | None) -> Iterator[Override]:
    if host is None and port is None:
        return
    flags = " and ".join(f for f, v in (("--host", host), ("--port", port)) if v is not None)
    host = _DEFAULT_ADDRESS.host if host is None else host.strip("[]")
    if port is None:
        port = os.environ.get(ALL_DIRECTIVES["listen"].variable) or str(_DEFAULT_ADDRESS.port)
    yield "listen", f"[{host}]:{port}" if ":" in host else f"{host}:{port}", flags
