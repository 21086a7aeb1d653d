"""`pm = adaptive`: grow while requests miss their targets, and shrink slowly once they do not."""

from dataclasses import dataclass, field, replace
from math import ceil

from fpm.config.settings import PoolSettings
from fpm.policy.demand import Demand, Wish
from fpm.policy.growth import FIRST_PATIENCE, Experience, Reading, Span, plan_growth
from fpm.policy.surge import plan_surge

WINDOW = 0.1  # the least time between two judgements
READING_PATIENCE = 0.01  # between asks for a reading that is overdue
LATE_SHARE = 0.05  # targets apply to the 95th percentile
CPU_SATURATED = 0.9
SMOOTHING = 1.0  # seconds; one window alone can fall between two bursts of a cgroup's quota
BACKLOG_TAIL = 1.0  # the load just after a queue clears says nothing about the load to come
SHRINK_INTERVAL = 1.0
SHRINK_SHARE = 0.1  # of the pool in one step, and kept spare above the peak


@dataclass(frozen=True, slots=True)
class AdaptiveMemo:
    last: Reading | None = None  # where the current window began
    latest: Reading | None = None
    # From just before the present queue formed, and just after. The first sees a burst whole,
    # but waters a step's rate down with the calm that came before.
    onsets: tuple[Reading, ...] = ()
    cpus_used: float = 0.0  # smoothed
    calm_rate: float = 0.0  # arrivals a second, smoothed over the times with no queue
    goal: int = 0  # the size that the pool is growing to
    held_by: str = ""  # the obstacle to growth that was last logged
    experience: Experience = field(default_factory=Experience)
    calm_since: float = 0.0  # the start of the current cooldown
    peak: int = 0  # the most workers occupied since then
    keep: int | None = None  # the size that the pool is shrinking to
    shrink_at: float = 0.0


def adapt(
    demand: Demand, settings: PoolSettings, memo: AdaptiveMemo, now: float
) -> tuple[Wish, AdaptiveMemo]:
    assert demand.pressure is not None
    least = min(max(settings.pm_min_children, demand.floor), demand.ceiling)
    ready = demand.size - demand.starting
    reading = Reading(now, demand.pressure, demand.waiting, demand.inflight, ready, demand.starting)
    wish = Wish(max(demand.size, memo.goal))

    if memo.last is None or memo.latest is None:
        memo = replace(memo, last=reading, latest=reading, calm_since=now)
    elif demand.pressure is not memo.latest.pressure and now > memo.latest.at:
        before = memo.latest if now - memo.latest.at <= WINDOW else _before_the_queue(reading)
        onsets = (memo.onsets or (before, reading)) if demand.waiting or demand.starting else ()
        if now >= memo.last.at + WINDOW:
            wish, memo = _judge(Span(memo.last, reading), demand, settings, memo, least)
        memo = replace(memo, latest=reading, onsets=onsets)
        for onset in onsets:
            if demand.waiting and onset.at < now:
                wish, memo = _in_surge(Span(onset, reading), wish, demand, settings, memo)

    if wish.size < least:
        wish = Wish(least, f"the pool's minimum is {least}")
    elif not wish.size and demand.waiting:
        wish = Wish(1, f"{demand.waiting} waiting, and no worker")
    if (recheck_at := _recheck_at(demand, settings, memo, least)) is not None and recheck_at <= now:
        recheck_at = now + READING_PATIENCE
    return replace(wish, recheck_at=recheck_at), memo


def _before_the_queue(reading: Reading) -> Reading:
    """Nobody reads an idle pool, so a burst can be there whole at the first look."""
    return replace(reading, at=reading.at - reading.pressure.oldest_wait, waiting=0)


def _judge(
    window: Span, demand: Demand, settings: PoolSettings, memo: AdaptiveMemo, least: int
) -> tuple[Wish, AdaptiveMemo]:
    weight = min(window.seconds / SMOOTHING, 1)
    cpus_used = memo.cpus_used + weight * (_cpus_used(window, memo) - memo.cpus_used)
    memo = replace(memo, last=window.end, cpus_used=cpus_used)
    if not memo.onsets:
        rate = memo.calm_rate + weight * (window.arrival_rate - memo.calm_rate)
        memo = replace(memo, calm_rate=rate)
    if not window.start.ready and (demand.size or demand.waiting):
        return Wish(max(demand.size, memo.goal)), memo  # those waits were for the app to load
    if missed := _missed_target(window, demand, settings):
        return _under_pressure(missed, window, demand, settings, memo)
    return _in_calm(window, demand, settings, memo, least)


def _cpus_used(window: Span, memo: AdaptiveMemo) -> float:
    """Starting workers can fill the CPUs for a moment, which says nothing about the load."""
    if not window.had_starts:
        return window.cpus_used
    return min(window.cpus_used, max(memo.cpus_used, window.workers_cpu_seconds / window.seconds))


def _in_surge(
    span: Span, wish: Wish, demand: Demand, settings: PoolSettings, memo: AdaptiveMemo
) -> tuple[Wish, AdaptiveMemo]:
    if memo.cpus_used >= CPU_SATURATED * span.end.pressure.cpus:
        return wish, memo
    goal, figures = plan_surge(span, memo.calm_rate, demand, settings, memo.experience)
    if goal < max(wish.size, demand.size) + settings.pm_scale_step:
        return wish, memo
    experience = replace(memo.experience, stage=None, patience=FIRST_PATIENCE)
    memo = replace(memo, goal=goal, held_by="", experience=experience)
    memo = replace(memo, calm_since=span.end.at, peak=0, keep=None)
    return Wish(goal, figures), memo


def _recheck_at(
    demand: Demand, settings: PoolSettings, memo: AdaptiveMemo, least: int
) -> float | None:
    assert memo.last is not None
    window_end = memo.last.at + WINDOW
    if demand.waiting or memo.goal:
        return window_end
    if demand.size <= least:
        return None
    due = memo.calm_since + settings.pm_cooldown if memo.keep is None else memo.shrink_at
    return max(due, window_end)


def _missed_target(window: Span, demand: Demand, settings: PoolSettings) -> str:
    """Say which target the window missed, if any."""
    before, after = window.start.pressure, window.end.pressure
    if window.refused:
        return f"{window.refused} refused"

    wait = after.oldest_wait
    waits = after.queue_wait - before.queue_wait
    if waited := sum(waits.counts):
        # Requests that never queued are not in the histogram, but count towards the percentile.
        late = LATE_SHARE * max(window.finished, waited)
        if late < waited:
            wait = max(wait, waits.quantile(1 - late / waited) or 0)
    if 0 < settings.pm_target_wait < wait:
        return f"queue wait {_ms(wait)} is over {_ms(settings.pm_target_wait)}"

    # Another worker cannot shorten a request while one is idle, nor can more event loops than CPUs.
    if not demand.idle and (demand.concurrency or demand.size < after.cpus):
        latency = window.latency.quantile(1 - LATE_SHARE) or 0
        if 0 < settings.pm_target_latency < latency:
            return f"p95 latency {_ms(latency)} is over {_ms(settings.pm_target_latency)}"
    return ""


def _under_pressure(
    missed: str, window: Span, demand: Demand, settings: PoolSettings, memo: AdaptiveMemo
) -> tuple[Wish, AdaptiveMemo]:
    now, size = window.end.at, demand.size
    memo = replace(memo, calm_since=now, peak=0, keep=None)
    if demand.starting or not size or size < min(memo.goal, demand.ceiling):
        memo = replace(memo, experience=replace(memo.experience, stage=None))
        return Wish(max(size, memo.goal)), memo

    room, obstacle, figures = _headroom(window, demand, settings, memo)
    if room:
        goal, figures, experience = plan_growth(window, demand, settings, memo.experience)
        goal = min(goal, size + room)
        memo = replace(memo, experience=experience)
        if plateau := experience.plateau:
            obstacle = "plateau"
            if size > plateau.size and now >= plateau.found_at + settings.pm_cooldown:
                reason = f"{plateau.size} workers served as much as more did"
                return _shrink(plateau.size, reason, demand, settings, replace(memo, goal=0), now)
        elif size >= demand.ceiling:
            return Wish(size + 1), replace(memo, goal=size + 1)
        elif goal > size:
            aim = min(goal, demand.ceiling)
            reason = f"{missed}; {demand.waiting} waiting, {figures}; aiming for {aim}"
            return Wish(goal, reason), replace(memo, goal=goal, held_by="")

    if obstacle and obstacle != memo.held_by:
        reason = f"{missed}, but {figures}"
        return Wish(size, reason), replace(memo, goal=0, held_by=obstacle)
    return Wish(size), replace(memo, goal=0)


def _headroom(
    window: Span, demand: Demand, settings: PoolSettings, memo: AdaptiveMemo
) -> tuple[int, str, str]:
    """How many more workers the machine can carry; if none, the obstacle and its figures."""
    pressure = window.end.pressure
    used = max(_cpus_used(window, memo), memo.cpus_used)
    if used >= CPU_SATURATED * pressure.cpus:
        return 0, "cpu", f"the CPUs are saturated ({used:.1f} of {pressure.cpus:g} in use)"
    room = max(demand.ceiling, 1)
    if used > 0:
        room = max(ceil(demand.size * (pressure.cpus / used - 1)), settings.pm_scale_step)
    if pressure.worker_memory:
        # One worker's worth stays free for the successor in a rolling replacement.
        room = min(room, pressure.available_memory // pressure.worker_memory - 1)
    if room > 0:
        return room, "", ""
    free, each = pressure.available_memory >> 20, pressure.worker_memory >> 20
    return 0, "memory", f"memory is short ({free} MiB available, {each} MiB a worker)"


def _in_calm(
    window: Span, demand: Demand, settings: PoolSettings, memo: AdaptiveMemo, least: int
) -> tuple[Wish, AdaptiveMemo]:
    now, cooldown = window.end.at, settings.pm_cooldown
    memo = replace(memo, goal=0, experience=memo.experience.after_calm(window))
    if now >= memo.calm_since + min(BACKLOG_TAIL, cooldown / 2):
        memo = replace(memo, peak=max(memo.peak, demand.occupied))
    needed = max(memo.peak + int(memo.peak * SHRINK_SHARE), least)

    if now >= memo.calm_since + cooldown:
        # A small surplus is noise, unless it is all that is left above the minimum.
        worthwhile = demand.size - needed > 2 * settings.pm_scale_step or needed == least
        memo = AdaptiveMemo(
            last=memo.last,
            latest=memo.latest,
            cpus_used=memo.cpus_used,
            calm_rate=memo.calm_rate,
            experience=replace(memo.experience, trial=None, plateau=None),
            calm_since=now,
            keep=needed if worthwhile else None,
            shrink_at=memo.shrink_at,
        )
    if memo.keep is None or (keep := max(memo.keep, needed)) >= demand.size:
        return Wish(demand.size), replace(memo, keep=None)
    reason = f"targets met for {cooldown:g}s, and the peak load needs {keep} of {demand.size}"
    return _shrink(keep, reason, demand, settings, memo, now)


def _shrink(
    keep: int, reason: str, demand: Demand, settings: PoolSettings, memo: AdaptiveMemo, now: float
) -> tuple[Wish, AdaptiveMemo]:
    if now < memo.shrink_at:
        return Wish(demand.size), memo
    memo = replace(memo, shrink_at=now + SHRINK_INTERVAL)
    if demand.draining:
        return Wish(demand.size), memo
    step = max(settings.pm_scale_step, int(demand.size * SHRINK_SHARE))
    return Wish(max(keep, demand.size - step), reason), memo


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:.0f}ms"
