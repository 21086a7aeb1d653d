"""What the admin API may ask of the master."""

from collections.abc import AsyncIterator
from typing import Protocol

from fpm.ipc.snapshot import PoolSnapshot, WorkerStacks


class ControlError(Exception):
    """An order that was refused or that failed. The text is for the operator."""


class Controls(Protocol):
    """A `pool` of None means every pool or, for `scale`, the only one."""

    def snapshot(self) -> list[PoolSnapshot]: ...

    def is_ready(self) -> bool:
        """Whether every pool can serve, and no stop has been ordered."""

    def reload(self, pool: str | None) -> AsyncIterator[str]:
        """Begin at once, and yield lines of progress until every worker runs the new code.

        Iterating raises ControlError, with the traceback, if the old code stayed.
        The reload goes on whether or not anyone iterates.
        """

    def scale(self, pool: str | None, workers: int) -> None: ...

    def recycle(self, pool: str | None, slot: int | None) -> None: ...

    def stop(self) -> None: ...

    async def stacks(self) -> list[WorkerStacks]: ...
