"""`pm = adaptive` on simulated traces. All times are simulated."""

from dataclasses import replace
from math import cos, tau

import pytest

from fpm.config.settings import PoolSettings
from fpm.ipc.snapshot import Histogram
from fpm.policy.scaling import Demand, Memo, Pressure, scale
from tests.unit.pool_simulator import WORKER_MEMORY, Simulation, steps

seeds = pytest.mark.parametrize("seed", range(3))


def adaptive(**changes):
    return replace(PoolSettings(pm="adaptive", pm_max_children=200), **changes)


@seeds
@pytest.mark.parametrize("seconds", [0.02, 0.05, 0.1])
def test_a_tenfold_step_is_absorbed_without_wild_overshoot(seconds, seed):
    rate = steps((0, 3 / seconds), (5, 30 / seconds))
    pool = Simulation(adaptive(pm_min_children=4), rate, seconds, seed=seed).run(15)
    assert pool.late_share(9) < 0.05
    assert max(pool.sizes()) <= 70
    assert pool.reversals() == 0
    assert pool.logged("arriving")


def test_a_tenfold_step_in_even_load_is_met_sooner_than_by_dynamic():
    def last_late_start(settings):
        pool = Simulation(settings, steps((0, 30), (3, 300)), 0.1, seed=None).run(6)
        return max(at for at, wait in pool.waits if wait > settings.pm_target_wait)

    dynamic = adaptive(pm="dynamic", pm_min_spare_servers=1, pm_max_spare_servers=3)
    assert last_late_start(adaptive()) < last_late_start(dynamic) < 4


@pytest.mark.parametrize("at", [3, 3.02, 3.04, 3.06, 3.08])
def test_a_step_is_sized_by_its_own_rate_wherever_it_falls_between_readings(at):
    pool = Simulation(adaptive(), steps((0, 30), (at, 300)), 0.1, seed=None).run(4)
    assert min(pool.sizes(at + 0.15)) > 30


@seeds
def test_a_tenfold_step_in_random_load_is_met_as_fast_as_workers_can_be_forked(seed):
    pool = Simulation(adaptive(), steps((0, 30), (5, 300)), 0.1, seed=seed).run(7)
    assert min(pool.sizes(5.4)) >= 30
    assert pool.late_share(5.9) < 0.05


@seeds
def test_a_surge_of_cpu_bound_requests_is_not_met_with_workers(seed):
    rate = steps((0, 5), (20, 2000))
    pool = Simulation(adaptive(), rate, io_seconds=0, cpu_seconds=0.05, seed=seed).run(23)
    assert max(pool.sizes()) <= 7


def test_a_surge_leaves_memory_for_a_successor():
    rate = steps((0, 20), (5, 2000))
    pool = Simulation(adaptive(), rate, 0.1, memory=20 * WORKER_MEMORY).run(7)
    assert pool.logged("surge")
    assert max(pool.sizes()) == 19


@seeds
def test_steady_load_settles_near_its_need(seed):
    pool = Simulation(adaptive(), 100, 0.2, seed=seed).run(500)
    assert 20 < min(pool.sizes(200)) <= max(pool.sizes(200)) <= 45
    assert max(pool.sizes(200)) - min(pool.sizes(200)) <= 4
    assert pool.reversals(200) == 0
    assert pool.late_share(20) < 0.01


@seeds
def test_after_a_spike_the_pool_waits_then_shrinks_slowly_and_rests(seed):
    pool = Simulation(adaptive(), steps((0, 10), (5, 500), (10, 0)), seed=seed).run(200)
    shrinks = [d for d in pool.decisions if d.change < 0]
    assert shrinks[0].at > 65
    assert all(-d.change <= max(2, (d.size - d.change) // 10) for d in shrinks)
    assert pool.reversals() == 1
    assert (len(pool.slots), pool.ask_at) == (1, None)


@seeds
def test_the_pool_follows_a_daily_wave(seed):
    def rate(now):
        return 55 - 50 * cos(now / 1200 * tau)

    pool = Simulation(adaptive(), rate, 0.5, seed=seed).run(1200)
    assert min(pool.sizes(550, 650)) > 52
    assert len(pool.slots) < 25
    assert pool.reversals() <= 5
    assert pool.late_share(5) < 0.02


def test_a_pool_of_a_thousand_settles():
    settings = adaptive(pm_max_children=1000, pm_min_children=80, pm_cooldown=20)
    pool = Simulation(settings, steps((0, 70), (5, 700)), 1).run(150)
    assert 700 < min(pool.sizes(100)) <= max(pool.sizes(100)) < 900
    assert pool.reversals() == 1
    assert pool.late_share(45) == 0


@seeds
def test_a_cpu_bound_app_stops_growing_and_says_so_once(seed):
    pool = Simulation(adaptive(), 200, io_seconds=0, cpu_seconds=0.02, seed=seed).run(60)
    assert max(pool.sizes()) <= 5
    assert pool.throughput(10, 60) > 95
    assert pool.logged("CPUs are saturated") == 1


def test_growth_leaves_memory_for_a_successor_and_says_so_once():
    pool = Simulation(adaptive(), 500, memory=10 * WORKER_MEMORY).run(10)
    assert max(pool.sizes()) == 9
    assert pool.logged("memory is short") == 1


@seeds
def test_a_saturated_database_gets_no_more_workers(seed):
    pool = Simulation(adaptive(), steps((0, 40), (5, 200)), 0.1, db_capacity=10, seed=seed).run(300)
    assert max(pool.sizes()) <= 60
    assert max(pool.sizes(120)) == min(pool.sizes(120)) <= 30
    assert pool.throughput(120, 300) > 95
    assert pool.logged("do not help") == 1


@seeds
def test_bursts_against_a_saturated_database_do_not_ratchet_the_pool_up(seed):
    def rate(now):
        return 35 if now % 20 < 5 else 5

    pool = Simulation(adaptive(), rate, 0.2, db_capacity=4, seed=seed).run(1200)
    assert max(pool.sizes(300)) <= max(pool.sizes(0, 300)) <= 50


@seeds
def test_growth_resumes_when_the_database_recovers(seed):
    capacity = steps((0, 5), (100, 1000))
    pool = Simulation(adaptive(), 150, 0.1, db_capacity=capacity, seed=seed).run(140)
    assert pool.logged("do not help")
    assert pool.late_share(125) < 0.05


@seeds
def test_a_backend_that_slows_but_has_room_gets_more_workers(seed):
    pool = Simulation(adaptive(), 150, steps((0, 0.02), (5, 0.2)), seed=seed).run(30)
    assert pool.late_share(17) < 0.05


def test_while_nothing_finishes_growth_gets_ever_slower():
    pool = Simulation(adaptive(), 20, io_seconds=10**9).run(300)
    assert max(pool.sizes(0, 3)) >= 9
    assert len(pool.slots) < 30


def judge(settings, seconds=0.11, gauges=(), **changes):
    """The decision for four busy workers after one window, with the given differences."""
    before = Pressure(Histogram(), Histogram(), 0, 0.0, 0.0, 8, 1 << 40, WORKER_MEMORY)
    demand = replace(Demand(4, 0, {}, 0, 0, 1, 4, 0, 200, before, range(4)), **changes)
    memo = scale(demand, settings, Memo(), 0.0).memo
    return scale(replace(demand, pressure=replace(before, **dict(gauges))), settings, memo, seconds)


def histogram(seconds, count):
    result = Histogram()
    for _ in range(count):
        result.observe(seconds)
    return result


def test_refusals_grow_the_pool_by_a_step():
    scaling = judge(adaptive(pm_scale_step=3), gauges={"refused": 7})
    assert scaling.grow == 3
    assert "7 refused" in scaling.reason


def test_a_pool_that_would_grow_past_its_maximum_reports_it():
    assert judge(adaptive(), gauges={"refused": 1}, ceiling=4).at_ceiling
    assert not judge(adaptive(), ceiling=4).at_ceiling


@pytest.mark.parametrize(("late", "grow"), [(4, 0), (6, 2)])
def test_the_wait_target_is_for_the_95th_percentile_of_all_requests(late, grow):
    gauges = {"queue_wait": histogram(0.2, late), "latency": histogram(0.004, 100)}
    assert judge(adaptive(), gauges=gauges).grow == grow


def test_latency_counts_only_with_a_target_and_no_idle_worker():
    slow, settings = {"latency": histogram(0.4, 10)}, adaptive(pm_target_latency=0.1)
    assert judge(settings, gauges=slow).grow == 2
    assert judge(settings, gauges=slow, concurrency=0).grow == 2
    assert judge(settings, gauges=slow | {"cpus": 4}, concurrency=0).grow == 0
    assert judge(settings, gauges=slow, idle={0: 0.0}, inflight=3).grow == 0
    assert judge(adaptive(), gauges=slow).grow == 0


def test_waiting_for_the_app_to_load_is_no_pressure():
    waited = {"oldest_wait": 3.0}
    assert judge(adaptive(), gauges=waited, waiting=1).grow == 2
    before = Pressure(Histogram(), Histogram(), 0, 0.0, 0.0, 8, 1 << 40, WORKER_MEMORY)
    loading = Demand(1, 1, {}, 0, 1, 1, 0, 0, 200, before, range(1))
    memo = scale(loading, adaptive(), Memo(), 0.0).memo
    loaded = replace(loading, starting=0, pressure=replace(before, **waited))
    assert scale(loaded, adaptive(), memo, 3.0).grow == 0


def test_a_burst_that_wakes_an_idle_pool_is_met_at_the_first_look():
    pool = Simulation(adaptive(pm_min_children=4), steps((0, 10), (5, 0)), 0.1).run(20)
    idle = pool.demand()
    pressure = replace(idle.pressure, oldest_wait=0.005)
    burst = replace(idle, idle={}, inflight=idle.size, waiting=20, pressure=pressure)
    assert 20 <= idle.size + scale(burst, pool.settings, pool.memo, 20).grow <= idle.size + 22


def test_shrinking_waits_for_earlier_draining():
    idle = {"seconds": 61, "idle": dict.fromkeys(range(4), 0.0), "inflight": 0}
    assert len(judge(adaptive(), **idle).retire) == 2
    waiting = judge(adaptive(), draining=1, **idle)
    assert (waiting.retire, waiting.recheck_at) == ((), 62)
