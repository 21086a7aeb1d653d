"""Which slots get a new worker now. One rule serves every reason for replacing one."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf

# The next turn begins when the last retiring worker has gone, or after this long.
TURN_SECONDS = 1.0


@dataclass(frozen=True, slots=True)
class SlotState:
    number: int
    is_served: bool  # it has a worker that is ready
    is_starting: bool  # a worker is on its way to it
    due_since: float | None = None
    is_urgent: bool = False  # for a reload or memory, which cannot wait behind long drains
    retry_at: float = 0.0


@dataclass(frozen=True, slots=True)
class Rollout:
    fill: tuple[int, ...]  # slots with no worker
    replace: int | None  # the slot whose turn it is
    hurry_oldest_drain: bool
    recheck_at: float


def plan_rollout(
    slots: Sequence[SlotState], draining_since: Sequence[float], max_draining: int, now: float
) -> Rollout:
    wanting = [
        s for s in slots if not s.is_starting and (not s.is_served or s.due_since is not None)
    ]
    recheck_at = min((slot.retry_at for slot in wanting if slot.retry_at > now), default=inf)
    fill = tuple(slot.number for slot in wanting if not slot.is_served and slot.retry_at <= now)
    due = [slot for slot in wanting if slot.is_served and slot.retry_at <= now]

    if not due or any(slot.is_served and slot.is_starting for slot in slots):
        return Rollout(fill, None, False, recheck_at)
    if len(draining_since) >= max_draining:
        return Rollout(fill, None, any(slot.is_urgent for slot in due), recheck_at)
    if (turn_at := max(draining_since, default=-inf) + TURN_SECONDS) > now:
        return Rollout(fill, None, False, min(recheck_at, turn_at))
    oldest = min(due, key=lambda slot: (slot.due_since, slot.number))
    return Rollout(fill, oldest.number, False, recheck_at)
