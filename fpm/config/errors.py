"""The error that bad settings raise."""

from collections.abc import Iterator
from contextlib import contextmanager


class ConfigError(Exception):
    """Bad settings. The text says where and why, and is fit to show to the user."""


@contextmanager
def blame(*place: str) -> Iterator[None]:
    """Turn a parser's ValueError, which knows the cause, into an error that also says where."""
    try:
        yield
    except ValueError as cause:
        raise ConfigError(": ".join((*place, str(cause)))) from None
