import asyncio
import contextlib
import json
import os
import re
import resource
import socket
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fpm.config.settings import GlobalSettings
from fpm.master.holdings import Holdings
from fpm.master.logs.error_log import close_error_log
from fpm.master.logs.event_log import EventLog
from fpm.master.logs.log_file import BUFFER_LIMIT, LogFile, replace_log
from fpm.system.logfiles import open_log, printable

LINE = b"x" * 999 + b"\n"
FLOOD = 3 * BUFFER_LIMIT // len(LINE)


@settings(derandomize=True, database=None, deadline=None)
@given(st.text(st.characters(exclude_categories=())))
def test_printable_text_is_one_harmless_line(text):
    safe = printable(text)
    assert not {unicodedata.category(each) for each in safe} & {"Cc", "Cs", "Zl", "Zp"}
    assert printable(safe) == safe


def test_printable_escapes_only_what_it_must():
    assert printable("zoë\n\x1b[2J\x9b\udc80 日本") == r"zoë\n\x1b[2J\x9b\udc80 日本"


def test_own_streams_are_duplicated(capfd):
    for target in ("/dev/stdout", "/dev/stderr", "/proc/self/fd/1"):
        descriptor = open_log(target)
        os.write(descriptor, b"x")
        os.close(descriptor)
    assert capfd.readouterr() == ("xx", "x")


def test_targets_that_cannot_be_written_fail_at_once(tmp_path):
    os.mkfifo(tmp_path / "unread")
    for target in (tmp_path / "unread", tmp_path / "missing/log", "/proc/self/fd/99999"):
        with pytest.raises(OSError, match=str(target)):
            open_log(str(target))


def test_reopening_follows_a_rotation_or_keeps_the_old_file(tmp_path):
    folder = tmp_path / "logs"
    folder.mkdir()
    (folder / "log").write_text("zero\n")
    log = LogFile(str(folder / "log"))
    log.write(b"one\n")
    folder.rename(tmp_path / "old")
    with pytest.raises(FileNotFoundError):
        replace_log(log, log.target)
    log.write(b"two\n")
    folder.mkdir()
    log = replace_log(log, log.target)
    log.write(b"three\n")
    log.close()
    assert (tmp_path / "old/log").read_text() == "zero\none\ntwo\n"
    assert (folder / "log").read_text() == "three\n"
    assert (folder / "log").stat().st_mode & 0o777 == 0o600


@pytest.fixture(params=["pipe", "socket"])
def stream(request):
    ends = os.pipe() if request.param == "pipe" else [end.detach() for end in socket.socketpair()]
    yield ends
    for end in ends:
        os.close(end)


@pytest.mark.parametrize("replaced", [False, True])
def test_a_stalled_reader_later_learns_what_it_missed(stream, replaced):
    reader, writer = stream

    async def flood_then_read():
        log = LogFile(f"/proc/self/fd/{writer}")
        for _ in range(FLOOD):
            log.write(LINE)
        if replaced:
            old, log = log, LogFile(log.target)
            old.hand_over(log)
        received = b""
        while not received.endswith(b"keep up\n"):
            received += await asyncio.to_thread(os.read, reader, 1 << 20)
        log.close()
        return received.splitlines(keepends=True)

    *kept, notice = asyncio.run(flood_then_read())
    assert set(kept) == {LINE}
    assert len(kept) + int(re.search(rb"dropped (\d+) lines", notice)[1]) == FLOOD
    assert os.get_blocking(writer)


def test_close_gives_up_on_a_stalled_reader(stream):
    log = LogFile(f"/proc/self/fd/{stream[1]}")
    log.write(LINE * FLOOD)
    log.close()
    log.write(LINE)
    assert os.read(stream[0], len(LINE)) == LINE


def test_a_full_disk_cuts_no_line(tmp_path):
    log = LogFile(str(tmp_path / "log"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1500, limits[1]))
    try:
        for _ in range(FLOOD):
            log.write(LINE)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    log.write(b"after\n")
    log.close()
    *kept, notice, last = (tmp_path / "log").read_bytes().splitlines(keepends=True)
    assert (set(kept), last) == ({LINE}, b"after\n")
    assert b"dropped %d lines" % (FLOOD - len(kept)) in notice
    assert b"File too large" in notice


def test_an_event_is_one_json_line(tmp_path):
    events = EventLog()
    events.open(str(tmp_path / "events"))
    events.record("crash", "www", 2, 77, "two\nlines \udc80")
    events.close()
    [event] = map(json.loads, (tmp_path / "events").read_text().splitlines())
    assert list(event) == ["ts", "type", "pool", "slot", "pid", "reason"]
    assert list(event.values())[1:] == ["crash", "www", 2, 77, "two\nlines \udc80"]


def test_a_reload_keeps_the_events_that_a_stalled_reader_has_yet_to_take(stream):
    reader, writer = stream
    settings = GlobalSettings(event_log=f"/proc/self/fd/{writer}")

    async def reload_then_read():
        with contextlib.closing(Holdings()) as holdings:
            holdings.open_for_master(settings)
            for _ in range(500):
                holdings.events.record("start", reason="x" * 1000)
            holdings.open_for_master(settings)
            holdings.events.record("stop")
            received = b""
            while b'"stop"' not in received:
                received += await asyncio.to_thread(os.read, reader, 1 << 20)
        return received

    try:
        assert asyncio.run(reload_then_read()).count(b'"start"') == 500
    finally:
        close_error_log()


def test_an_event_log_that_is_off_writes_nothing(capfd):
    events = EventLog()
    events.open("")
    events.record("start")
    events.close()
    assert capfd.readouterr() == ("", "")
