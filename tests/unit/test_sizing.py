"""The default worker count and the advice of `fpm size`."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fpm.config.load import Sources, load_config
from fpm.config.settings import PoolSettings
from fpm.policy.sizing import Machine, Measurement, default_workers, recommend, render_advice
from tests.unit.pool_simulator import Simulation

MIB = 1 << 20
MACHINE = Machine(cpus=4, available_memory=8192 * MIB)
APP = Measurement("wsgi", 60 * MIB, 20 * MIB, cpu_share=0.5, request_seconds=0.02)


@pytest.mark.parametrize(
    ("interface", "cpus", "memory", "count", "words"),
    [
        ("wsgi", 2, 8192, 5, "2 x 2 CPUs + 1"),
        ("asgi", 2, 8192, 2, "one per CPU"),
        ("wsgi", 4, 8192, 8, "the most by default"),
        ("asgi", 64, 8192, 8, "the most by default"),
        ("wsgi", 4, 512, 3, "memory"),
        ("wsgi", 4, 0, 1, "memory"),
    ],
)
def test_default_workers(interface, cpus, memory, count, words):
    workers, reason = default_workers(interface, cpus, memory * MIB, 100 * MIB)
    assert workers == count
    assert words in reason


def test_an_unknown_worker_size_does_not_limit_the_default():
    assert default_workers("wsgi", 1, 0, 0)[0] == 3


@pytest.mark.parametrize(
    ("changes", "threads", "workers"),
    [
        ({"cpu_share": 0.98}, 1, 5),
        ({"cpu_share": 1.3}, 1, 5),
        ({"cpu_share": None, "request_seconds": None}, 1, 9),
        ({"cpu_share": 0.1}, 1, 46),
        ({"cpu_share": 0.1}, 4, 12),
        ({"cpu_share": 0.1}, 64, 5),
        ({"cpu_share": 0.1, "interface": "asgi"}, 1, 5),
    ],
)
def test_workers_grow_with_waiting(changes, threads, workers):
    assert recommend(replace(APP, **changes), MACHINE, threads).workers == workers


@pytest.mark.parametrize("cpus", [1, 2, 8])
@pytest.mark.parametrize("share", [1, 0.8, 0.5, 0.2, 0.05])
def test_the_advice_keeps_simulated_cpus_90_percent_busy(share, cpus):
    workers = recommend(replace(APP, cpu_share=share), replace(MACHINE, cpus=cpus)).workers
    pool = Simulation(
        PoolSettings(pm="static", pm_max_children=workers),
        rate=150 * cpus,
        cpu_seconds=0.01,
        io_seconds=0.01 / share - 0.01,
        cpus=cpus,
    )
    warming_up = pool.run(5).cpu.seconds_used()
    assert pool.run(20).cpu.seconds_used() - warming_up > 0.9 * 15 * cpus


def test_memory_caps_the_workers():
    advice = recommend(replace(APP, cpu_share=0), Machine(4, 400 * MIB))
    assert (advice.workers, advice.max_draining, advice.fits) == (9, 1, True)


def test_no_size_fits_in_memory():
    advice = recommend(APP, Machine(4, 150 * MIB), db_max_connections=100)
    assert not advice.fits
    assert "No size fits" in " ".join(advice.reasons)


def test_a_low_database_limit_cuts_draining_before_workers():
    sizes = [recommend(APP, MACHINE, 1, limit) for limit in (100, 15, 10)]
    assert [(a.workers, a.max_draining) for a in sizes] == [(10, 2), (10, 1), (5, 1)]
    assert "cuts the workers from 10 to 5" in " ".join(sizes[2].reasons)


@settings(derandomize=True)
@given(st.sampled_from(["wsgi", "asgi"]), st.integers(1, 8), st.integers(1, 300), st.integers(1, 9))
def test_database_advice_survives_a_reload_or_says_that_nothing_fits(kind, threads, limit, hosts):
    advice = recommend(replace(APP, interface=kind), MACHINE, threads, limit, hosts)
    assert advice.fits == (hosts * 3 * advice.threads + 3 <= limit)
    if advice.fits:
        processes = advice.workers + advice.max_draining + 1
        assert hosts * processes * advice.db_pool_size + 3 <= limit
        assert advice.db_pool_size >= advice.threads
    else:
        assert advice.db_pool_size is None
        assert "no size fits" in render_advice(advice)


def test_the_rendered_advice_is_a_valid_pool_section(tmp_path):
    advice = recommend(APP, MACHINE, 2, 100, 2)
    path = tmp_path / "www.conf"
    path.write_text(render_advice(advice) + "listen = 127.0.0.1:8000\nuser = nobody\n")
    (pool,) = load_config(Sources(config=str(path), app="app:app")).pools
    assert (pool.pm, pool.threads) == ("static", 2)
    assert (pool.pm_max_children, pool.pm_max_draining) == (advice.workers, advice.max_draining)
