"""Prints the reference page: `python -m fpm.config.reference > docs/settings.md`."""

from fpm.config.catalogue import IGNORED, REFUSED
from fpm.config.declaration import Directive, directives_of
from fpm.config.settings import GlobalSettings, PoolSettings

_INTRODUCTION = """\
# Settings

<!-- Written by `python -m fpm.config.reference > docs/settings.md`. Edit fpm/config/directives. -->

Set a directive in a [pool file](pool-files.md) or with `-o directive=value`. Options beat files,
and apply to every pool. `fpm check --dump` prints each effective value and where it came from.

- Times take `ms`, `s`, `m`, `h` or `d`; a bare number is seconds. Sizes take `K`, `M` or `G`.
- 0 turns a limit off.
- A list, shown as `name[]`, grows with each `name[] = value` line or repeated option.
  A list shown with commas also takes several values at once.
- The directives of the master go in `[global]`, and all others in a pool's section.
"""


def reference() -> str:
    parts = [_INTRODUCTION]
    for group in (GlobalSettings, *reversed(PoolSettings.__bases__)):
        rows = "".join(_row(declared) for declared in directives_of(group).values())
        parts.append(
            f"## {group.__doc__}\n\n| Directive | Value | Default | Meaning |\n|-|-|-|-|\n{rows}"
        )
    refused = "".join(f"\n`{name}` is an error: {why}.\n" for name, why in REFUSED.items())
    parts.append(
        "## php-fpm directives that do not apply\n\n"
        f"These are accepted and ignored, with one notice: {_code(*IGNORED)}.\n{refused}"
    )
    return "\n".join(parts)


def _row(declared: Directive) -> str:
    kind = declared.kind
    suffix = {"single": "", "map": "[NAME]"}.get(kind.shape, "[]")
    name = _code(declared.name + suffix)
    if declared.flags:
        name += f" ({_code(*declared.flags)})"
    value = f"{kind.name}, ..." if kind.shape == "comma list" else kind.name
    return f"| {name} | {value} | {_default(declared)} | {declared.meaning} |\n"


def _default(declared: Directive) -> str:
    text = declared.shown_default or (_code(str(declared.default)) if declared.default else "none")
    if declared.variable:
        from_variable = declared.variable_text.format(f"${declared.variable}")
        text = f"{_code(from_variable)} if set, else {text}"
    if declared.file_default is not None:
        text += f"; {_code(declared.file_default)} in a pool file"
    return text


def _code(*words: str) -> str:
    return ", ".join(f"`{word}`" for word in words)


if __name__ == "__main__":
    print(reference(), end="")
