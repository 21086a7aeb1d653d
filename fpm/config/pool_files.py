"""Reads pool files, and those that they include, into sections of assignments."""

import glob
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from fpm.config.errors import ConfigError, blame
from fpm.config.kinds import absolute
from fpm.config.syntax import Entry, Header, parse_line

GLOBAL = "global"

_DEEPEST_INCLUDE = 5


@dataclass(frozen=True)
class Assignment(Entry):
    origin: str  # `file:line`, or the option
    in_file: bool = False


@dataclass
class Section:
    name: str
    origin: str = ""  # where it was first opened; empty if no file has it
    assignments: list[Assignment] = field(default_factory=list)


class PoolFiles:
    """What has been read so far. Sections of the same name merge, whatever their case."""

    def __init__(self, environ: Mapping[str, str], prefix: str | None) -> None:
        self.global_section = Section(GLOBAL)
        self.notices: list[str] = []
        self._sections = {GLOBAL: self.global_section}
        self._current = self.global_section
        self._environ = environ
        self._prefix = prefix

    @property
    def pools(self) -> list[Section]:
        return [section for section in self._sections.values() if section.name != GLOBAL]

    def read(self, path: str) -> None:
        """Read a file, or a folder's `*.conf` in order of name."""
        files = _matching_files("*.conf", path) if os.path.isdir(path) else [path]
        if not files:
            raise ConfigError(f"{path}: this folder has no *.conf file")
        for file in files:
            self._current = self.global_section
            self._read_file(file, "--config", depth=0)

    def _read_file(self, path: str, wanted_by: str, depth: int) -> None:
        try:
            # Stray bytes are harmless in a comment, so they are refused line by line.
            text = Path(path).read_text(encoding="utf-8-sig", errors="surrogateescape")
        except OSError as error:
            raise ConfigError(f"{wanted_by}: cannot read {path}: {error.strerror}") from None
        for number, line in enumerate(text.split("\n"), start=1):
            origin = f"{path}:{number}"
            with blame(origin):
                match parse_line(line, partial(self._look_up, origin)):
                    case Header(name):
                        self._current = self._sections.setdefault(
                            name.lower(), Section(name, origin)
                        )
                    case Entry("include", None, pattern):
                        self._include(self._with_pool_name(pattern), path, origin, depth + 1)
                    case Entry(name, index, value):
                        value = self._with_pool_name(value)
                        self._current.assignments.append(
                            Assignment(name, index, value, origin, in_file=True)
                        )

    def _include(self, pattern: str, including: str, origin: str, depth: int) -> None:
        if depth > _DEEPEST_INCLUDE:
            raise ValueError(
                f"includes nest more than {_DEEPEST_INCLUDE} deep; does a file include itself?"
            )
        base = self._prefix or os.path.dirname(including)
        folder = os.path.dirname(pattern)
        if folder == glob.escape(folder):
            # A folder that cannot be listed would look empty, and a reload would drop its pools.
            try:
                os.listdir(absolute(folder, base))
            except OSError as error:
                raise ValueError(f"cannot read {error.filename}: {error.strerror}") from None
        files = _matching_files(pattern, base)
        if not files:
            self.notices.append(f"{origin}: no file matches {absolute(pattern, base)!r}")
        for file in files:
            self._read_file(file, origin, depth)

    def _with_pool_name(self, text: str) -> str:
        if "$pool" in text and self._current is self.global_section:
            raise ValueError("$pool has no meaning in [global]")
        return text.replace("$pool", self._current.name)

    def _look_up(self, origin: str, variable: str, fallback: str | None) -> str:
        if variable not in self._environ and fallback is None:
            self.notices.append(f"{origin}: the variable {variable!r} is not set, so it is empty")
        return self._environ.get(variable) or fallback or ""


def _matching_files(pattern: str, folder: str) -> list[str]:
    paths = (absolute(match, folder) for match in glob.glob(pattern, root_dir=folder))
    return sorted(path for path in paths if not os.path.isdir(path))
