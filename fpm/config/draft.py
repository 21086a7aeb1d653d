"""Works out a section's values from its assignments, the environment and the defaults."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from fpm.config.declaration import Directive
from fpm.config.errors import ConfigError, blame
from fpm.config.pool_files import Assignment, Section
from fpm.config.syntax import require_text


class Draft:
    """The values of one section so far, and where each came from."""

    def __init__(
        self,
        section: Section,
        options: Sequence[Assignment],
        environ: Mapping[str, str],
        working_folder: str,
    ) -> None:
        self.section = section
        self.values: dict[str, Any] = {}  # by attribute
        self.origins: dict[str, str] = {}  # by directive, and by `env[NAME]`
        self.notices: list[str] = []
        self._assignments = (*section.assignments, *options)
        self._environ = environ
        self._working_folder = working_folder

    def assignments_to(self, name: str) -> list[Assignment]:
        """In the order in which they apply: lines of files, then options."""
        return [each for each in self._assignments if each.name == name]

    def error(self, name: str, cause: str) -> ConfigError:
        origin = self.origins.get(name) or self.section.origin
        return ConfigError(": ".join(filter(None, (origin, name, cause))))

    def resolve(self, declared: Directive, folder: str, *, options_too: bool = False) -> Any:
        """Settle one directive, and return its value if anything sets it.

        Relative paths start from `folder` in files, and in options only with `options_too`.
        """
        previous = None
        for each in self.assignments_to(declared.name) or self._from_environment(declared):
            base = folder if each.in_file or options_too else self._working_folder
            with blame(each.origin, declared.name):
                self._assign(declared, each, previous, base)
            previous = each
        if previous is None and self.section.origin and declared.file_default is not None:
            self.values[declared.attribute] = declared.parse(declared.file_default)
        return self.values.get(declared.attribute)

    def assign_default(self, declared: Directive, text: str, origin: str) -> None:
        with blame(origin):
            self._assign(declared, Assignment(declared.name, None, text, origin), None, "/")

    def _from_environment(self, declared: Directive) -> list[Assignment]:
        if not (value := self._environ.get(declared.variable, "").strip()):
            return []
        text = declared.variable_text.format(value)
        return [Assignment(declared.name, None, text, f"${declared.variable}")]

    def _assign(
        self, declared: Directive, new: Assignment, previous: Assignment | None, folder: str
    ) -> None:
        require_text(new.text)
        if declared.kind.shape == "map":
            self._assign_item(declared, new)
            return
        if new.index or (new.index == "" and not declared.is_list):
            form = f"{declared.name}[]" if declared.is_list else declared.name
            raise ValueError(f"write '{form} = value'")
        value, origin = declared.parse(new.text, folder), new.origin
        if declared.is_list and previous and _adds_to(previous, new):
            value = self.values[declared.attribute] + value
            earlier = self.origins[declared.name]
            origin = earlier if origin == previous.origin else f"{earlier}, {origin}"
        self.values[declared.attribute] = value
        self.origins[declared.name] = origin

    def _assign_item(self, declared: Directive, new: Assignment) -> None:
        if not new.index or not re.fullmatch(r"[^\s=]+", new.index) or not new.index.isprintable():
            raise ValueError(f"write '{declared.name}[NAME] = value', with no space in NAME")
        items = self.values.setdefault(declared.attribute, {})
        key = f"{declared.name}[{new.index}]"
        if new.in_file and new.index in items:
            self.notices.append(
                f"{new.origin}: {key} is ignored; as in php-fpm, the first one counts "
                f"({self.origins[key]})"
            )
            return
        items[new.index] = new.text
        self.origins[key] = new.origin


def _adds_to(previous: Assignment, new: Assignment) -> bool:
    """In a file, `name[]` adds to a list. Options add to each other, but replace a file's."""
    return new.index == "" if new.in_file else not previous.in_file
