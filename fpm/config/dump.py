"""Shows each effective value and where it came from."""

from collections.abc import Iterator, Mapping
from typing import Any

from fpm.config.declaration import Directive, directives_of
from fpm.config.pool_files import GLOBAL
from fpm.config.settings import Config

_COMMENT_COLUMN = 50


def dump(config: Config) -> str:
    sections = {GLOBAL: config.settings, **{pool.name: pool for pool in config.pools}}
    return "\n".join(
        f"[{name}]\n" + "".join(_lines(settings, config.origins.get(name, {})))
        for name, settings in sections.items()
    )


def _lines(settings: object, origins: Mapping[str, str]) -> Iterator[str]:
    for declared in directives_of(type(settings)).values():
        value = getattr(settings, declared.attribute)
        default = "default"
        if declared.shown_default and not value:
            default += ": " + declared.shown_default.replace("`", "")
        for key, text in _entries(declared, value):
            line = f"{key} = {text if text.isprintable() else repr(text)}"
            yield f"{line:{_COMMENT_COLUMN}} ; {origins.get(key, default)}\n"


def _entries(declared: Directive, value: Any) -> list[tuple[str, str]]:
    name, show = declared.name, declared.kind.show
    if declared.kind.shape == "map":
        return [(f"{name}[{key}]", show(item)) for key, item in value.items()]
    if declared.is_list:
        return [(name, ", ".join(map(show, value)))]
    if declared.secret and value:
        return [(name, "(hidden)")]
    return [(name, "" if value is None else show(value))]
