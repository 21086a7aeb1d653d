"""How a directive is declared: as a dataclass field that knows its name, kind and meaning."""

from dataclasses import dataclass, field, fields
from typing import Any

from fpm.config.kinds import NO_WORDS, Kind


@dataclass(frozen=True)
class Directive:
    name: str
    kind: Kind
    default: str | int | None  # text is read as if a user typed it; the rest mean "not given"
    meaning: str
    flags: tuple[str, ...] = ()  # its own command-line options
    file_default: str | None = None  # the default in a pool file, where that differs
    variable: str = ""  # the environment variable that supplies the default, where it is set
    variable_text: str = "{}"  # how that variable's value becomes the directive's
    shown_default: str = ""  # for people, where the default is worked out
    secret: bool = False

    @property
    def attribute(self) -> str:
        return self.name.replace(".", "_")

    @property
    def is_list(self) -> bool:
        return self.kind.shape in ("list", "comma list")

    def parse(self, text: str, folder: str = "/") -> Any:
        """The value that `text` stands for, with paths taken from `folder`."""
        if self.is_list:
            items = text.replace(",", " ").split() if self.kind.shape == "comma list" else [text]
            if _is_unset(text):
                items = []
            return tuple(self._parse_item(item, folder) for item in items)
        # A token that happens to read "off" must not leave the directive silently unset.
        if self.default in ("", None) and (not text if self.secret else _is_unset(text)):
            return self.default
        return self._parse_item(text, folder)

    def _parse_item(self, text: str, folder: str) -> Any:
        value = self.kind.parse(text)
        return self.kind.anchor(value, folder) if self.kind.anchor else value


def directive(
    name: str, kind: Kind, default: str | int | None, meaning: str, **details: Any
) -> Any:
    """A dataclass field for a directive. `details` are the other fields of Directive."""
    declared = Directive(name, kind, default, meaning, **details)
    metadata = {Directive: declared}
    if kind.shape == "map":
        return field(default_factory=dict, metadata=metadata)
    value = declared.parse(default) if isinstance(default, str) else default
    return field(default=value, metadata=metadata)


def directives_of(settings: type) -> dict[str, Directive]:
    declared = (item.metadata.get(Directive) for item in fields(settings))
    return {each.name: each for each in declared if each}


def _is_unset(text: str) -> bool:
    return text.lower() in NO_WORDS and text != "0"
