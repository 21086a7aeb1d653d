"""The static, dynamic and ondemand process managers, and the bounds that hold for all four."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fpm.config.settings import PoolSettings
from fpm.ipc.snapshot import Histogram
from fpm.policy.scaling import Demand, Memo, Pressure, scale
from tests.unit.pool_simulator import Simulation, steps

STATIC = PoolSettings(pm="static", pm_max_children=50)
ONDEMAND = PoolSettings(pm="ondemand", pm_max_children=50, pm_process_idle_timeout=10)
DYNAMIC = PoolSettings(
    pm="dynamic",
    pm_max_children=50,
    pm_start_servers=2,
    pm_min_spare_servers=1,
    pm_max_spare_servers=3,
)
EMPTY = Demand(
    size=0,
    starting=0,
    idle={},
    draining=0,
    waiting=0,
    concurrency=1,
    inflight=0,
    floor=0,
    ceiling=50,
)


def decide(pool, now=100.0, memo=None, **demand):
    return scale(replace(EMPTY, **demand), pool, memo or Memo(), now)


def test_static_starts_every_worker_at_once_and_then_rests():
    assert decide(STATIC, floor=50).grow == 50
    at_rest = decide(STATIC, size=4, floor=4, inflight=4, waiting=99)
    assert (at_rest.grow, at_rest.retire, at_rest.recheck_at) == (0, (), None)
    assert at_rest.reason == ""


def test_shrinking_takes_the_longest_idle_and_then_busy_workers():
    demand = {"size": 5, "idle": {0: 90.0, 2: 80.0}, "inflight": 3, "slots": range(5)}
    assert decide(STATIC, floor=4, **demand).retire == (2,)
    assert decide(STATIC, floor=2, **demand).retire == (2, 0, 4)


def test_shrinking_takes_slots_with_no_ready_worker_first():
    demand = {"size": 4, "starting": 2, "idle": {3: 80.0}, "slots": range(4), "unserved": {0, 1}}
    assert decide(STATIC, floor=1, **demand).retire == (1, 0, 3)
    assert decide(ONDEMAND, ceiling=2, **demand).retire == (1, 0)
    assert decide(ONDEMAND, **demand).retire == (3,)  # for its own idle timeout


def test_the_ceiling_beats_the_floor():
    scaling = decide(STATIC, floor=8, ceiling=5)
    assert (scaling.grow, scaling.at_ceiling) == (5, True)


def test_a_lowered_ceiling_retires_workers():
    scaling = decide(DYNAMIC, size=4, inflight=4, ceiling=2, slots=range(4))
    assert (scaling.retire, scaling.reason) == ((3, 2), "the pool's maximum is 2")


def test_ondemand_forks_one_worker_for_each_waiting_request():
    assert decide(ONDEMAND).grow == 0
    assert decide(ONDEMAND, waiting=16).grow == 16
    assert decide(ONDEMAND, waiting=16, size=10, starting=10).grow == 6
    assert decide(ONDEMAND, waiting=16, concurrency=4).grow == 4


def test_one_worker_without_a_concurrency_limit_takes_the_whole_queue():
    assert decide(ONDEMAND, waiting=16, concurrency=0).grow == 1
    assert decide(ONDEMAND, waiting=16, concurrency=0, size=1, starting=1).grow == 0


def test_the_spawn_rate_bounds_how_many_are_starting():
    scaling = decide(ONDEMAND, waiting=99, size=30, starting=30)
    assert (scaling.grow, scaling.at_ceiling) == (2, True)


def test_each_ondemand_worker_retires_at_its_own_timeout():
    scaling = decide(ONDEMAND, size=4, idle={0: 95.0, 1: 90.0, 2: 85.0, 3: 99.0})
    assert (scaling.retire, scaling.recheck_at) == ((2, 1), 105.0)


def test_ondemand_keeps_the_floor_and_rests_there():
    assert decide(ONDEMAND, size=3, idle={0: 1.0, 1: 2.0, 2: 3.0}, floor=2).retire == (0,)
    assert decide(ONDEMAND, size=2, idle={1: 99.0, 2: 99.0}, floor=2).recheck_at is None


def test_ondemand_returns_to_no_workers_and_no_wakeups():
    pool = Simulation(ONDEMAND, steps((0, 200), (5, 0))).run(16)
    assert max(pool.sizes()) > 10
    assert (pool.slots, pool.ask_at) == (set(), None)


def test_dynamic_starts_with_start_servers_even_above_the_spawn_rate():
    pool = replace(DYNAMIC, pm_start_servers=9, pm_max_spare_servers=9, pm_max_spawn_rate=2)
    assert len(Simulation(pool, 0).run(1).slots) == 9


def test_dynamic_grows_for_the_queue_and_its_spares_at_once():
    assert decide(DYNAMIC, size=2, inflight=2).grow == 1
    assert decide(DYNAMIC, size=2, inflight=2, waiting=7).grow == 8
    assert decide(DYNAMIC, size=10, inflight=2, waiting=7, starting=8).grow == 0


def test_dynamic_counts_free_threads_as_spare():
    assert decide(DYNAMIC, size=3, inflight=3, concurrency=8).grow == 0


def test_dynamic_sheds_one_worker_a_second_after_a_delay():
    pool = Simulation(DYNAMIC, steps((0, 200), (5, 0))).run(60)
    shed = [d for d in pool.decisions if d.change < 0 and d.at > 5]
    assert {d.change for d in shed} == {-1}
    assert shed[-1].at - shed[0].at == pytest.approx(len(shed) - 1, abs=0.01)
    assert (len(pool.slots), pool.ask_at) == (3, None)


def test_dynamic_keeps_its_workers_through_short_lulls():
    idle = {"size": 9, "idle": dict.fromkeys(range(9), 0.0)}
    memo = Memo()
    for now in range(30):
        scaling = decide(DYNAMIC, now, memo, **(idle if now % 3 else {"size": 9, "inflight": 8}))
        assert (scaling.grow, scaling.retire) == (0, ())
        memo = scaling.memo


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.sampled_from(["static", "dynamic", "ondemand", "adaptive"]), st.randoms())
def test_any_history_of_demand_gives_orders_that_the_master_can_follow(pm, random):
    pool = replace(DYNAMIC, pm=pm, pm_cooldown=1, pm_target_latency=0.2)
    memo, now, latency = Memo(), 0.0, Histogram()
    concurrency, ceiling = random.choice([0, 1, 4]), random.randint(0, 12)
    for _ in range(15):
        now += random.choice([0, 0.005, 0.11, 6, 700])
        latency += Histogram()
        seconds = random.choice([0, 0.01, 3])
        for _ in range(random.choice([0, 1, 120])):
            latency.observe(seconds)
        size = random.randint(0, 12)
        starting = random.choice([0, 0, size // 2])
        idle = dict.fromkeys(range(random.choice([0, size - starting])), now / 2)
        waiting = random.choice([0, 1, 50])
        demand = Demand(
            size=size,
            starting=starting,
            idle=idle,
            draining=0,
            waiting=waiting,
            concurrency=concurrency,
            inflight=size - starting - len(idle),
            floor=random.choice([0, 3]),
            ceiling=ceiling,
            pressure=Pressure(Histogram(), latency, 0, now / 2, waiting, 2, 1 << 30, 1 << 20),
            slots=range(size),
        )
        scaling = scale(demand, pool, memo, now)
        memo = scaling.memo
        assert not (scaling.grow and scaling.retire)
        assert len(set(scaling.retire) & set(demand.slots)) == len(scaling.retire)
        assert min(demand.floor, ceiling) <= size + scaling.grow - len(scaling.retire) <= ceiling
        assert scaling.recheck_at is None or scaling.recheck_at > now
