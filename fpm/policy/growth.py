"""How far an adaptive pool that misses its targets should grow, and whether growing helps at all.

A queue looks the same whether workers are short or the database behind them is. The two differ in
what a new worker does: it adds throughput, or it only makes every request slower. So the pool
grows in stages, and each stage is measured before the next.
"""

from dataclasses import dataclass, replace
from math import ceil, sqrt

from fpm.config.settings import PoolSettings
from fpm.ipc.snapshot import Histogram
from fpm.policy.demand import Demand, Pressure

UTILISATION = 0.85  # what a grown pool aims for
BACKLOG_SECONDS = 1.0  # the time in which it aims to clear its queue
EFFICIENT = 0.7  # the share of their usual speed that workers must keep for quick growth
SAMPLE = 100  # requests that make a fair average
TRIAL_SECONDS = 5.0  # how long a trial waits for that many
FIRST_SAMPLE = 20  # a pool that has never been calm learns a request's time from this many
FIRST_PATIENCE = 0.1
PLATEAU_STAGE = 30.0
PLATEAU_LIFETIME = 600.0  # a verdict can be wrong, or the database can change unseen


@dataclass(frozen=True, slots=True)
class Reading:
    at: float
    pressure: Pressure
    waiting: int
    inflight: int
    ready: int  # workers
    starting: int


class Span:
    """What happened between two readings."""

    def __init__(self, start: Reading, end: Reading) -> None:
        self.start, self.end = start, end
        self.seconds = end.at - start.at
        self.latency: Histogram = end.pressure.latency - start.pressure.latency
        self.finished = sum(self.latency.counts)
        self.refused = end.pressure.refused - start.pressure.refused
        self.throughput = self.finished / self.seconds
        self.request_seconds = self.latency.seconds / self.finished if self.finished else 0.0
        self.cpus_used = (end.pressure.cpu_seconds - start.pressure.cpu_seconds) / self.seconds
        self.workers_cpu_seconds = (
            end.pressure.workers_cpu_seconds - start.pressure.workers_cpu_seconds
        )
        self.had_starts = end.starting > 0 or end.ready > start.ready
        added = end.waiting + end.inflight - start.waiting - start.inflight
        self.arrival_rate = (self.finished + self.refused + added) / self.seconds


@dataclass(frozen=True, slots=True)
class Trial:
    """The pool before it doubled to find out whether that helps."""

    size: int
    request_seconds: float
    throughput: float


@dataclass(frozen=True, slots=True)
class Plateau:
    """A size beyond which more workers brought no more throughput."""

    size: int
    throughput: float
    found_at: float


@dataclass(frozen=True, slots=True)
class Experience:
    usual_seconds: float = 0.0  # a request's time when the pool's own size does not slow it
    usual_cpu_seconds: float = 0.0
    samples: int = 0  # requests behind those averages, up to SAMPLE
    stage: Reading | None = None  # since when the pool has been under pressure at this size
    patience: float = 0.0  # how long to wait for a request to finish; 0 before the first step
    trial: Trial | None = None
    plateau: Plateau | None = None

    def after_calm(self, window: Span) -> "Experience":
        calm = replace(self, stage=None, patience=0.0)
        # A pool that may be too large for its database would learn the delay that it causes.
        return calm if self.trial or self.plateau else calm.learn(window)

    def learn(self, window: Span) -> "Experience":
        if not window.finished:
            return self
        samples = self.samples + window.finished
        usual = (self.usual_seconds * self.samples + window.latency.seconds) / samples
        cpu = (self.usual_cpu_seconds * self.samples + window.workers_cpu_seconds) / samples
        return replace(
            self, usual_seconds=usual, usual_cpu_seconds=cpu, samples=min(samples, SAMPLE)
        )


def with_margin(requests: float, deviations: int) -> float:
    """Room for an average number of requests at once, which varies by about its square root."""
    return max(requests, 0) + deviations * sqrt(max(requests, 0))


def plan_growth(
    window: Span, demand: Demand, settings: PoolSettings, past: Experience
) -> tuple[int, str, Experience]:
    """Return the size to grow to, which may be the present one, and the figures behind it."""
    size, stepped = demand.size, demand.size + settings.pm_scale_step
    if past.samples < FIRST_SAMPLE:
        past = past.learn(window)
    if past.stage is None:
        if past.patience or past.trial or past.plateau:
            return size, "", replace(past, stage=window.end)
        return stepped, f"pool size {size}", replace(past, patience=FIRST_PATIENCE)

    stage = Span(past.stage, window.end)
    if past.plateau:
        return size, *_watch_plateau(past.plateau, stage, past)
    if not stage.finished:
        # Long requests or a hung database: there is no telling, so each step waits twice as long.
        patience = max(past.patience, past.usual_seconds, FIRST_PATIENCE)
        if stage.seconds < patience or demand.occupied <= size:
            return size, "", past
        figures = f"none finished in {stage.seconds:.1f}s"
        return stepped, figures, replace(past, stage=None, patience=2 * patience)

    # Requests in progress at once; without a limit, as many as there are.
    lanes = size * demand.concurrency or max(demand.inflight, 1)
    # A short stage gets the benefit of the doubt: a count is uncertain by its square root.
    throughput = (stage.finished + sqrt(stage.finished)) / stage.seconds
    efficiency = throughput * past.usual_seconds / lanes
    figures = (
        f"{stage.arrival_rate:.0f} arriving and {stage.throughput:.0f} served a second "
        f"by {size} workers, {stage.request_seconds * 1000:.0f}ms each"
    )
    slowed = EFFICIENT * stage.request_seconds > past.usual_seconds
    if past.trial is None and efficiency >= EFFICIENT and not slowed:
        if stage.seconds < past.usual_seconds / 2:
            return size, "", past
        goal = min(_needed(stage, demand, past), int(2 * size * min(efficiency, 1)))
        if goal <= size and demand.waiting < stage.start.waiting:
            return size, "", past  # the backlog is already clearing
        if past.samples < FIRST_SAMPLE:
            goal = stepped  # faster growth could slow the very requests that set the usual time
        if stage.throughput >= UTILISATION * stage.arrival_rate:
            # The pool about keeps up, so this step is the last, and leaves room for chance.
            # That reserve also serves the start of a surge, while new workers are forked.
            load = min(stage.arrival_rate * past.usual_seconds, lanes)
            goal = max(goal, ceil(with_margin(load, 3) / (lanes / size)))
        return max(goal, stepped), figures, replace(past, stage=None, patience=FIRST_PATIENCE)

    # Requests are slower than usual. Double the pool once to see whether its size is the cause.
    if stage.finished < 3 * lanes or (stage.finished < SAMPLE and stage.seconds < TRIAL_SECONDS):
        return size, "", past
    if past.trial is None:
        goal = max(min(2 * size, demand.occupied), stepped)
        trial = Trial(size, stage.request_seconds, stage.throughput)
        return goal, figures, replace(past, stage=None, trial=trial)
    return size, *_judge_trial(past.trial, stage, size, lanes, past)


def _needed(stage: Span, demand: Demand, past: Experience) -> int:
    """Workers for the arrivals and the backlog, by Little's law, but no more than have work."""
    rate = stage.arrival_rate / UTILISATION + demand.waiting / BACKLOG_SECONDS
    return min(ceil(rate * past.usual_seconds / max(demand.concurrency, 1)), demand.occupied)


def _judge_trial(
    trial: Trial, stage: Span, size: int, lanes: int, past: Experience
) -> tuple[str, Experience]:
    # Just after growth, counting requests understates the gain and timing them overstates it.
    growth = size / trial.size
    counted = stage.throughput / trial.throughput
    timed = growth * trial.request_seconds / (stage.request_seconds or 1e-9)
    # Their geometric mean must be at least half way, by ratio, from no gain to a full one.
    if growth <= 1 or counted * timed >= growth:
        return "", replace(past, usual_seconds=stage.request_seconds, trial=None)
    # Keep twice the workers that this throughput usually takes, so that a recovery shows.
    useful = size * stage.throughput * past.usual_seconds / lanes
    keep = min(max(trial.size, int(2 * useful)), size)
    plateau = Plateau(keep, stage.throughput, stage.end.at)
    figures = (
        f"more workers do not help: from {trial.size} to {size}, a request slowed from "
        f"{trial.request_seconds * 1000:.0f}ms to {stage.request_seconds * 1000:.0f}ms"
    )
    return figures, replace(past, stage=stage.end, trial=None, plateau=plateau)


def _watch_plateau(plateau: Plateau, stage: Span, past: Experience) -> tuple[str, Experience]:
    """Forget a plateau when it is old, or when throughput moves more than chance explains."""
    expected = plateau.throughput * stage.seconds
    if abs(stage.finished - expected) > expected / 3 + 4 * sqrt(expected) + 4:
        return "", replace(past, stage=None, patience=FIRST_PATIENCE, plateau=None)
    if stage.seconds >= PLATEAU_STAGE:
        if stage.end.at >= plateau.found_at + PLATEAU_LIFETIME:
            return "", replace(past, plateau=None)  # this long stage is the next trial's baseline
        past = replace(past, stage=stage.end)
    return f"more workers than {plateau.size} do not help", past
