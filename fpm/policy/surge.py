"""Meeting a jump in arrivals at once, before any request has waited too long.

Growing in measured stages takes several request times. That care is needless while the queue is
explained by arrivals alone, and requests are known to be mostly waiting: Little's law gives the
size, and the rule stops as soon as requests slow down.
"""

from math import ceil, sqrt

from fpm.config.settings import PoolSettings
from fpm.policy.demand import Demand
from fpm.policy.growth import EFFICIENT, FIRST_SAMPLE, Experience, Span, with_margin

SURGE_FACTOR = 3  # times the earlier arrival rate; chance seldom explains that
SURGE_SECONDS = 1.0  # a queue that lasts longer is left to the stages
CLEARING_SECONDS = 0.5  # the time in which the pool aims to clear the queue


def plan_surge(
    span: Span, earlier_rate: float, demand: Demand, settings: PoolSettings, past: Experience
) -> tuple[int, str]:
    """The size to grow to and why, or 0. `span` began at about the time the queue did."""
    usual, target = past.usual_seconds, settings.pm_target_wait
    lanes_before = span.start.ready * demand.concurrency
    is_known = past.samples >= FIRST_SAMPLE and not past.trial and not past.plateau
    if not (is_known and usual and target and lanes_before) or span.seconds > SURGE_SECONDS:
        return 0, ""
    # The mean of n times is uncertain by about 1/sqrt(n) of itself.
    if span.finished and EFFICIENT * span.request_seconds > usual * (1 + 1 / sqrt(span.finished)):
        return 0, ""

    # Requests that come in one instant are spread over the time that they may wait.
    rate = span.arrival_rate * min(span.seconds / target, 1)
    if rate < SURGE_FACTOR * earlier_rate or rate * usual <= lanes_before:
        return 0, ""

    needed = with_margin(rate * usual, 1)
    # A wider margin and the backlog wait until new workers are seen to add throughput.
    if EFFICIENT * span.throughput * usual > lanes_before:
        needed = with_margin(rate * usual, 2) + demand.waiting * usual / CLEARING_SECONDS
    pressure = span.start.pressure
    if past.usual_cpu_seconds:
        needed = min(needed, pressure.cpus * usual / past.usual_cpu_seconds)
    goal = min(ceil(needed / demand.concurrency), demand.occupied + settings.pm_scale_step)
    if pressure.worker_memory:
        # One worker's worth stays free for the successor in a rolling replacement.
        goal = min(goal, span.start.ready + pressure.available_memory // pressure.worker_memory - 1)
    return goal, (
        f"a surge would take queue wait over {target * 1000:.0f}ms; {demand.waiting} waiting, "
        f"{rate:.0f} arriving a second, {usual * 1000:.0f}ms each"
    )
