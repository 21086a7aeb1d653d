import asyncio
import os
import re
import socket
import subprocess
import sys

import pytest

from fpm.master.logs import error_log
from fpm.master.logs.child_output import LONGEST_LINE, ChildOutput
from fpm.master.logs.error_log import close_error_log, configure_error_log, log, pool_log

TIMESTAMP = re.compile(r"^\[\d\d-[A-Z][a-z]{2}-\d{4} \d\d:\d\d:\d\d\] ")


def configure(target, level="notice", limit=1024):
    configure_error_log(str(target), level, limit, "fpm", "local3")


def entries(path):
    return [TIMESTAMP.sub("@ ", line) for line in path.read_text().splitlines()]


@pytest.fixture(autouse=True)
def path(tmp_path):
    configure(tmp_path / "error.log")
    yield tmp_path / "error.log"
    close_error_log()


def test_format_and_levels(path):
    log.info("hidden")
    log.notice("pid %d", 7)
    pool_log("100%s").critical("%s", "down")
    configure(path, "warn")
    pool_log("www").notice("hidden")
    log.warning("shown")
    assert entries(path) == ["@ NOTICE: pid 7", "@ ALERT: [pool 100%s] down", "@ WARNING: shown"]


def test_text_cannot_forge_an_entry(path):
    log.error("a\n[02-Jan-2027 17:55:05] NOTICE: b\r\x1b[2J\u2028\n")
    forged = r"    [02-Jan-2027 17:55:05] NOTICE: b\r\x1b[2J\u2028"
    assert entries(path) == ["@ ERROR: a", forged]


def test_a_traceback_is_indented(path):
    log.error("failed", exc_info=ValueError("why"))
    assert entries(path) == ["@ ERROR: failed", "    ValueError: why"]


@pytest.mark.parametrize(("limit", "longest"), [(512, 512), (0, 5030)])
def test_long_lines_wrap_and_lose_nothing(path, limit, longest):
    configure(path, limit=limit)
    log.error("0123456789" * 500)
    assert max(map(len, path.read_text().splitlines())) == longest
    assert "".join(map(str.lstrip, entries(path))) == "@ ERROR: " + "0123456789" * 500


def test_a_target_that_cannot_be_opened_changes_nothing(path):
    with pytest.raises(OSError):
        configure(path.parent / "missing/log", "error")
    log.notice("still here")
    assert entries(path) == ["@ NOTICE: still here"]


def test_configuring_again_follows_a_rotation_and_leaks_nothing(path):
    path.rename(path.with_suffix(".1"))
    before = len(os.listdir("/proc/self/fd"))
    for target in ("", path, path):
        configure(target)
    log.notice("fresh")
    assert entries(path) == ["@ NOTICE: fresh"]
    assert len(os.listdir("/proc/self/fd")) <= before


def test_syslog_gets_a_datagram_a_line_even_after_a_stall(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(error_log, "SYSLOG_SOCKET", "log.sock")

    async def log_then_receive(daemon):
        configure("syslog")
        for number in range(600):
            pool_log("www").error("%d\nmore", number)
        error_log.relay("stdout", b"raw\n")
        return [await asyncio.get_running_loop().sock_recv(daemon, 999) for _ in range(1201)]

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as daemon:
        daemon.bind("log.sock")
        daemon.setblocking(False)
        *_, first, second, raw = asyncio.run(log_then_receive(daemon))
    header = rb"<155>\w{3} [ \d]\d [\d:]{8} fpm\[%d\]: " % os.getpid()
    assert re.fullmatch(header + rb"\[ERROR\] \[pool www\] 599", first)
    assert re.fullmatch(header + b"    more", second)
    assert raw.endswith(b"]: raw")


async def run_child(script, decorate):
    output = ChildOutput("www", decorate)
    command = [sys.executable, "-c", f"import os\n{script}"]
    with subprocess.Popen(command, stdout=output.stdout, stderr=output.stderr) as child:
        output.pid = child.pid
        output.release_write_ends()
        while not output.closed:
            await asyncio.sleep(0.005)
    return child.pid


def test_decorated_output(path):
    pid = asyncio.run(run_child(r"os.write(2, b'one\n\x1b\xff\nlast')", decorate=True))
    said = f"@ WARNING: [pool www] child {pid} said into stderr: "
    assert entries(path) == [said + '"one"', said + r'"\x1b\xff"', said + '"last"']


def test_undecorated_output_keeps_its_stream(capfd):
    configure("")
    asyncio.run(run_child(r"os.write(1, b'\x1b[1mout\n'); os.write(2, b'err')", decorate=False))
    assert capfd.readouterr() == ("\x1b[1mout\n", "err\n")


def test_children_never_interleave(path):
    script = r"for _ in range(2000): os.write(1, b'%s' * 50); os.write(1, b'%s' * 50 + b'\n')"

    async def run_both():
        await asyncio.gather(*(run_child(script % (each, each), False) for each in "ab"))

    asyncio.run(run_both())
    assert sorted(entries(path)) == ["a" * 100] * 2000 + ["b" * 100] * 2000


def test_an_endless_line_is_broken(path):
    asyncio.run(run_child("print('x' * 500_000)", decorate=False))
    assert sum(map(len, entries(path))) == 500_000
    assert max(map(len, entries(path))) < 2 * LONGEST_LINE


def test_a_turn_of_the_loop_relays_a_part_and_flush_the_rest(path):
    async def chatter():
        output = ChildOutput("www", decorate=False)
        os.write(output.stdout, b"chatter\n" * 8000 + b"last words")
        while not entries(path):
            await asyncio.sleep(0)
        assert len(entries(path)) < 8000
        output.flush()
        assert entries(path) == ["chatter"] * 8000 + ["last words"]
        output.close()
        output.close()
        assert output.closed

    asyncio.run(chatter())
