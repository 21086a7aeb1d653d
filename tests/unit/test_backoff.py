from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from fpm.config.settings import PoolSettings
from fpm.policy.backoff import Backoff

DEFAULTS = PoolSettings()


def delays(step, count):
    backoff, found = Backoff(), []
    for _ in range(count):
        backoff = step(backoff)
        found.append(backoff.retry_at - 100)
    return found


def test_failed_starts_double_the_delay_up_to_the_limit():
    assert delays(lambda b: b.after_failed_start(DEFAULTS, 100), 7) == [0.5, 1, 2, 4, 8, 8, 8]


def test_only_repeated_crashes_are_delayed():
    assert delays(lambda b: b.after_crash(0.1, DEFAULTS, 100), 4) == [0, 0.5, 1, 2]


def test_a_healthy_run_starts_the_sequence_again():
    healed = Backoff(8.0).after_crash(9, DEFAULTS, 100)
    assert healed.retry_at == 100
    assert healed.after_crash(0.1, DEFAULTS, 100).delay == 0.5


def test_zero_turns_the_delay_or_its_limit_off():
    no_delay = replace(DEFAULTS, pm_restart_backoff=0)
    no_limit = replace(DEFAULTS, pm_restart_backoff_max=0)
    assert delays(lambda b: b.after_failed_start(no_delay, 100), 3) == [0, 0, 0]
    assert delays(lambda b: b.after_crash(0.1, no_limit, 100), 8)[-1] == 32


@settings(derandomize=True, database=None, deadline=None)
@given(
    first=st.floats(0.001, 20),
    limit=st.floats(0.001, 20),
    lifetimes=st.lists(st.none() | st.floats(0, 30), max_size=30),
)
def test_the_delay_is_bounded_and_falls_only_after_a_healthy_run(first, limit, lifetimes):
    pool = replace(DEFAULTS, pm_restart_backoff=first, pm_restart_backoff_max=limit)
    backoff = Backoff()
    for now, lifetime in enumerate(lifetimes):
        earlier = backoff.delay or 0
        if lifetime is None:
            backoff = backoff.after_failed_start(pool, now)
            assert backoff.delay > 0
        else:
            backoff = backoff.after_crash(lifetime, pool, now)
        assert backoff.retry_at == now + backoff.delay
        assert backoff.delay <= min(limit, max(first, 2 * earlier))
        assert backoff.delay >= earlier or lifetime > limit
