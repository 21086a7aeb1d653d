import os

import pytest

from fpm.system.resources import available_memory, cpu_count, cpu_seconds_used, oom_kills

MIB = 1 << 20
HOST = {
    "proc/meminfo": "MemTotal: 16777216 kB\nMemAvailable: 8388608 kB\n",
    "proc/vmstat": "pgfault 5\noom_kill 9\n",
    "proc/stat": "".join(f"cpu{cpu} 100 0 100 9000 500 0 0 0 0 0\n" for cpu in range(64)),
}
VERSION_2 = {
    "proc/self/cgroup": "0::/pod/app\n",
    "proc/self/mountinfo": "30 20 0:26 / /cg rw shared:4 - cgroup2 cgroup2 rw\n",
    "cg/pod/app/cpu.max": "max 100000\n",
    "cg/pod/app/memory.max": "max\n",
}
# A container without a cgroup namespace, which is shown only its own part of each tree.
VERSION_1 = {
    "proc/self/cgroup": "3:memory:/box/1\n2:cpuacct:/box/1\n1:cpu:/box/1\n0::/\n",
    "proc/self/mountinfo": (
        "30 20 0:26 /box/1 /cg/cpuset rw - cgroup cgroup rw,cpuset\n"
        "31 20 0:27 /box/1 /cg/cpu rw - cgroup cgroup rw,cpu\n"
        "32 20 0:28 /box/1 /cg/cpuacct rw - cgroup cgroup rw,cpuacct\n"
        "33 20 0:29 /box/1 /cg/the\\040memory rw - cgroup cgroup rw,memory\n"
        "34 20 0:30 / /cg/unified rw - cgroup2 cgroup2 rw\n"
    ),
    "cg/cpu/cpu.cfs_quota_us": "-1\n",
    "cg/cpu/cpu.cfs_period_us": "100000\n",
    "cg/the memory/memory.limit_in_bytes": "9223372036854771712\n",
}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def machine(files, cpus=64):
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(cpus)))
        for name, content in (HOST | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(content))
        return tmp_path

    return machine


@pytest.mark.parametrize("files", [{}, VERSION_1, VERSION_2])
def test_without_limits_the_host_counts(machine, files):
    root = machine(files, cpus=4)
    assert cpu_count(root) == 4
    assert cpu_seconds_used(root) == 4 * 200 / os.sysconf("SC_CLK_TCK")
    assert available_memory(root) == 8192 * MIB
    assert oom_kills(root) == 9


def test_version_2_limits_of_an_ancestor(machine):
    limits = {
        "cg/pod/app/cpu.max": "800000 100000\n",
        "cg/pod/app/cpu.stat": "usage_usec 1000000\n",
        "cg/pod/app/memory.events": "oom 3\noom_kill 2\n",
        "cg/pod/cpu.max": "200000 100000\n",
        "cg/pod/cpu.stat": "usage_usec 5000000\n",
        "cg/pod/memory.max": 512 * MIB,
        "cg/pod/memory.current": 500 * MIB,
        "cg/pod/memory.stat": f"anon 1\nactive_file {100 * MIB}\ninactive_file {200 * MIB}\n",
    }
    root = machine(VERSION_2 | limits)
    assert (cpu_count(root), cpu_seconds_used(root), oom_kills(root)) == (2, 5, 2)
    assert available_memory(root) == 312 * MIB


def test_version_1_limits(machine):
    limits = {
        "cg/cpu/cpu.cfs_quota_us": "200000\n",
        "cg/cpuacct/cpuacct.usage": 7 * 10**9,
        "cg/the memory/memory.limit_in_bytes": 512 * MIB,
        "cg/the memory/memory.usage_in_bytes": 400 * MIB,
        "cg/the memory/memory.stat": f"total_inactive_file {100 * MIB}\n",
        "cg/the memory/memory.oom_control": "oom_kill_disable 0\noom_kill 0\n",
    }
    root = machine(VERSION_1 | limits)
    assert (cpu_count(root), cpu_seconds_used(root), oom_kills(root)) == (2, 7, 0)
    assert available_memory(root) == 212 * MIB


def test_half_a_cpu_spent_for_ten_seconds_is_saturation(machine):
    limits = {"cg/pod/cpu.max": "50000 100000", "cg/pod/cpu.stat": "usage_usec 5000000"}
    root = machine(VERSION_2 | limits)
    assert cpu_count(root) == 1
    assert cpu_seconds_used(root) / 10 == 1


def test_affinity_below_the_quota_wins(machine):
    assert cpu_count(machine(VERSION_2 | {"cg/pod/cpu.max": "800000 100000"}, cpus=3)) == 3


def test_usage_above_the_high_mark_leaves_nothing(machine):
    limits = {"cg/pod/app/memory.high": MIB, "cg/pod/app/memory.current": 2 * MIB}
    assert available_memory(machine(VERSION_2 | limits)) == 0


def test_this_machine_can_be_read():
    assert 1 <= cpu_count() <= os.cpu_count()
    assert 0 < cpu_seconds_used() <= cpu_seconds_used()
    assert available_memory() > 0
    assert oom_kills() >= 0
