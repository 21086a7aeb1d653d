"""From pool files, options and the environment to a checked Config."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from fpm.config.catalogue import (
    ALL_DIRECTIVES,
    GLOBAL_DIRECTIVES,
    IGNORED,
    POOL_DIRECTIVES,
    REFUSED,
    nearest_directive,
)
from fpm.config.draft import Draft
from fpm.config.dump import dump
from fpm.config.errors import ConfigError, blame
from fpm.config.kinds import absolute
from fpm.config.pool import build_pool
from fpm.config.pool_files import GLOBAL, Assignment, PoolFiles, Section
from fpm.config.rules import check_addresses
from fpm.config.settings import Config, GlobalSettings, PoolSettings
from fpm.config.syntax import parse_key

__all__ = ["Sources", "dump", "load_config", "working_folder"]


def working_folder() -> str:
    """The working folder as the shell names it, so that a `current` link stays in the path."""
    actual, named = os.getcwd(), os.environ.get("PWD", "")
    return named if os.path.isabs(named) and os.path.realpath(named) == actual else actual


@dataclass(frozen=True)
class Sources:
    """All that settings come from. Keep the one made at start, and load it again at each reload.

    `cwd` is fixed here because $PWD stops naming the working folder once a deploy moves the link.
    """

    config: str | None = None
    app: str | None = None
    overrides: tuple[tuple[str, str, str], ...] = ()  # directive, text, the option that gave it
    prefix: str | None = None
    environ: Mapping[str, str] = field(default_factory=lambda: dict(os.environ), repr=False)
    cwd: str = field(default_factory=working_folder)


def load_config(sources: Sources) -> Config:
    """Read and check everything, binding and importing nothing. Raises ConfigError."""
    prefix = absolute(sources.prefix or "", sources.cwd)
    if sources.prefix and not os.path.isdir(prefix):
        raise ConfigError(f"--prefix: {prefix!r} is not a folder")
    files = PoolFiles(sources.environ, prefix if sources.prefix else None)
    if sources.config is not None:
        path = absolute(sources.config, sources.cwd)
        files.read(path)
        if not files.pools:
            raise ConfigError(f"{path}: no pool is defined; begin one with a line such as [www]")
    options = _read_options(sources)
    sections = [files.global_section, *(files.pools or [Section(PoolSettings.name)])]
    ignored = _check_names(sections, options)

    drafts = [Draft(section, options, sources.environ, sources.cwd) for section in sections]
    for declared in GLOBAL_DIRECTIVES.values():
        drafts[0].resolve(declared, prefix)
    pools = tuple(build_pool(draft, sources.app, prefix, sources.cwd) for draft in drafts[1:])

    notices = files.notices + [notice for draft in drafts for notice in draft.notices]
    if ignored:
        notices.append(f"ignored, since they apply to PHP only: {', '.join(ignored)}")
    if os.path.exists(os.path.join(sources.cwd, "gunicorn.conf.py")):
        notices.append("gunicorn.conf.py is not read; give its settings as options or a pool file")
    config = Config(
        GlobalSettings(**drafts[0].values),
        pools,
        tuple(notices),
        {draft.section.name: draft.origins for draft in drafts},
    )
    check_addresses(config)
    return config


def _read_options(sources: Sources) -> list[Assignment]:
    options: list[Assignment] = []
    for key, text, origin in sources.overrides:
        with blame(origin):
            if not key:
                raise ValueError(f"expected KEY=VALUE, not {text!r}")
            options.append(Assignment(*parse_key(key), text, origin))
        if origin == "--workers":
            # It goes first, so that `-o pm=ondemand` beside it still counts.
            options.insert(0, Assignment("pm", None, "static", origin))
    return options


def _check_names(sections: list[Section], options: list[Assignment]) -> list[str]:
    """Refuse unknown and misplaced directives, and return the names of those to ignore."""
    everything = [*(each for section in sections for each in section.assignments), *options]
    for each in everything:
        if each.name in REFUSED:
            raise ConfigError(f"{each.origin}: {each.name}: {REFUSED[each.name]}")
        if each.name == "include":
            raise ConfigError(f"{each.origin}: include: write 'include = pattern', in a file")
        if each.name not in ALL_DIRECTIVES and each.name not in IGNORED:
            nearest = nearest_directive(each.name)
            hint = f"; did you mean {nearest!r}?" if nearest else ""
            raise ConfigError(f"{each.origin}: unknown directive {each.name!r}{hint}")
    for section in sections:
        is_global = section.name == GLOBAL
        allowed = GLOBAL_DIRECTIVES if is_global else POOL_DIRECTIVES
        for each in section.assignments:
            if each.name not in allowed and each.name not in IGNORED:
                home = "a pool's section, such as [www]" if is_global else "[global]"
                raise ConfigError(f"{each.origin}: {each.name} belongs in {home}")
    return sorted({each.name for each in everything if each.name in IGNORED})
