import os
import resource
import signal
import subprocess
import sys

import pytest

from fpm.system import usage
from fpm.system.processes import describe_exit


def run(script):
    command = [
        sys.executable,
        "-c",
        f"import ctypes, os\nfrom fpm.system.processes import *\n{script}",
    ]
    return subprocess.check_output(command, text=True, timeout=60).strip()


@pytest.mark.parametrize(
    ("status", "text"),
    [
        (3 << 8, "exited with code 3"),
        (signal.SIGSEGV, "was killed by signal 11 (SIGSEGV)"),
        (signal.SIGABRT | 0x80, "was killed by signal 6 (SIGABRT) and dumped core"),
        (40, "was killed by signal 40"),
    ],
)
def test_describe_exit(status, text):
    assert describe_exit(status) == text


@pytest.mark.parametrize(
    ("enabled", "fate"),
    [(True, "was killed by signal 9 (SIGKILL)"), (False, "exited with code 7")],
)
def test_an_orphan_comes_to_the_subreaper_dead_or_alive(enabled, fate):
    script = f"""
become_subreaper()
armed, released = os.pipe(), os.pipe()
if not os.fork():
    if not os.fork():
        die_with_parent(True)
        die_with_parent({enabled})
        os.write(armed[1], b"x")
        os.read(released[0], 1)
        os._exit(7)
    os.read(armed[0], 1)
    os._exit(0)
os.wait()
os.write(released[1], b"x")
print(describe_exit(os.wait()[1]))
"""
    assert run(script) == fate


def test_set_dumpable():
    script = """
for enabled in False, True:
    set_dumpable(enabled)
    print(ctypes.CDLL(None).prctl(3, 0, 0, 0, 0))  # PR_GET_DUMPABLE
"""
    assert run(script).split() == ["0", "1"]


def test_the_descriptor_limit_rises_to_the_hard_one():
    hard = min(512, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    script = f"resource.setrlimit(resource.RLIMIT_NOFILE, (64, {hard}))"
    assert run(f"{script}\nprint(raise_descriptor_limit())") == str(hard)


def test_modules_for_workers_do_not_load_psutil():
    imports = "import sys, fpm.system.listeners, fpm.system.logfiles"
    assert run(f"{imports}\nprint('psutil' in sys.modules)") == "False"


def test_usage_of_a_live_process():
    ballast = b"x" * (32 << 20)
    for measure in (usage.private_memory, usage.resident_memory):
        assert measure(os.getpid()) > len(ballast)
    before = os.times()
    assert usage.cpu_seconds(os.getpid()) >= before.user + before.system - 0.03


def test_usage_of_a_process_that_has_gone_is_none():
    measures = [usage.private_memory, usage.resident_memory, usage.cpu_seconds]
    with subprocess.Popen(["true"]) as child:
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        assert [measure(child.pid) for measure in measures] == [None] * 3
    assert [measure(child.pid) for measure in measures] == [None] * 3
