"""How many workers a pool should have, under each of the four process managers."""

from dataclasses import dataclass, field, replace
from heapq import nlargest, nsmallest

from fpm.config.settings import PoolSettings
from fpm.policy.adaptive import AdaptiveMemo, adapt
from fpm.policy.demand import Demand, Pressure, Wish

__all__ = ["Demand", "Memo", "Pressure", "Scaling", "scale"]

# A dynamic pool sheds only a surplus that lasts, so that a lull does not undo its growth.
SHED_DELAY = 3.0
SHED_INTERVAL = 1.0


@dataclass(frozen=True, slots=True)
class Memo:
    """What the policy remembers between calls. Opaque to the master."""

    started: bool = False  # a dynamic pool has had its pm.start_servers
    shed_at: float | None = None
    adaptive: AdaptiveMemo = field(default_factory=AdaptiveMemo)


@dataclass(frozen=True, slots=True)
class Scaling:
    grow: int
    retire: tuple[int, ...]
    reason: str  # empty unless there is something new to log
    at_ceiling: bool
    recheck_at: float | None  # None while the pool is at rest
    memo: Memo


def scale(demand: Demand, settings: PoolSettings, memo: Memo, now: float) -> Scaling:
    """Decide what to do now. The caller carries it out and passes the new memo next time."""
    match settings.pm:
        case "static":
            wish = Wish(demand.floor, f"the pool's size is {demand.floor}")
        case "dynamic":
            wish, memo = _dynamic(demand, settings, memo, now)
        case "ondemand":
            wish = _ondemand(demand, settings, now)
        case "adaptive":
            wish, adaptive = adapt(demand, settings, memo.adaptive, now)
            memo = replace(memo, adaptive=adaptive)

    wanted = max(wish.size, demand.floor)
    change = min(wanted, demand.ceiling) - demand.size
    grow = max(change, 0)
    if settings.pm != "static":
        grow = min(grow, max(settings.pm_max_spawn_rate - demand.starting, 0))
    is_idle_timeout = settings.pm == "ondemand" and demand.size <= demand.ceiling
    retire = _least_needed(demand, -change, is_idle_timeout) if change < 0 else ()

    if retire and demand.size > demand.ceiling:
        reason = f"the pool's maximum is {demand.ceiling}"
    elif grow and wish.size < demand.floor:
        reason = f"the pool's minimum is {demand.floor}"
    elif grow or retire or (settings.pm == "adaptive" and wish.size == demand.size):
        reason = wish.reason
    else:
        reason = ""
    return Scaling(grow, retire, reason, wanted > demand.ceiling, wish.recheck_at, memo)


def _least_needed(demand: Demand, count: int, only_idle: bool) -> tuple[int, ...]:
    """Slots whose worker may never be ready, then the longest idle, then the highest."""
    unserved = [] if only_idle else nlargest(count, demand.unserved)
    idle = nsmallest(count - len(unserved), demand.idle, key=demand.idle.__getitem__)
    taken = {*unserved, *idle}
    others = (slot for slot in demand.slots if slot not in taken)
    return (*unserved, *idle, *nlargest(count - len(taken), others))


def _dynamic(demand: Demand, settings: PoolSettings, memo: Memo, now: float) -> tuple[Wish, Memo]:
    least, most = settings.pm_min_spare_servers, settings.pm_max_spare_servers
    needed = demand.occupied + least
    start = settings.pm_start_servers
    if not memo.started and demand.size < min(start, demand.ceiling) and needed <= start:
        return Wish(start, f"pm.start_servers is {start}"), memo

    spare = demand.size - demand.occupied
    if spare < least:
        reason = f"{_load(demand)}; pm.min_spare_servers is {least}"
        return Wish(needed, reason), Memo(started=True)
    if spare <= most or demand.size <= demand.floor or not demand.idle:
        return Wish(demand.size), Memo(started=True)

    if memo.shed_at is not None and now >= memo.shed_at:
        shed_at = now + SHED_INTERVAL
        wish = Wish(demand.size - 1, f"{spare} spare; pm.max_spare_servers is {most}", shed_at)
    else:
        shed_at = now + SHED_DELAY if memo.shed_at is None else memo.shed_at
        wish = Wish(demand.size, recheck_at=shed_at)
    return wish, Memo(started=True, shed_at=shed_at)


def _ondemand(demand: Demand, settings: PoolSettings, now: float) -> Wish:
    if demand.waiting:
        return Wish(max(demand.occupied, demand.size), _load(demand))
    timeout = settings.pm_process_idle_timeout
    if demand.size <= demand.floor or not timeout:
        return Wish(demand.size)
    pending = [since + timeout for since in demand.idle.values() if since + timeout > now]
    expired = len(demand.idle) - len(pending)
    return Wish(demand.size - expired, f"idle for {timeout:g}s", min(pending, default=None))


def _load(demand: Demand) -> str:
    return (
        f"{demand.waiting} waiting, {demand.inflight} running, "
        f"{len(demand.idle)} idle, {demand.starting} starting"
    )
