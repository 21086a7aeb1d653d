"""The access log, what workers print, syslog and the event log, on a running server."""

import base64
import json
import os
import re
import signal
import socket
from pathlib import Path

import psutil
import pytest

from tests.harness import accounts
from tests.harness.clients import connect
from tests.harness.server import FPM, Server
from tests.harness.traffic import Traffic
from tests.harness.waiting import PATIENCE, wait_until

APP = r"""
import os, sys
from urllib.parse import unquote

def application(environ, start_response):
    if environ["PATH_INFO"] == "/say":
        print(unquote(environ["QUERY_STRING"]))
        environ["wsgi.errors"].write("to stderr\n")
    if environ["PATH_INFO"] == "/chatter":
        for _ in range(100):
            for piece in (str(os.getpid()), "-" * 500, f"{os.getpid()}\n"):
                os.write(1, piece.encode())
    if environ["PATH_INFO"].startswith("/fail"):
        raise ValueError("failed")
    status = "500 Bad" if environ.get("HTTP_X_FAIL") else "201 Created"
    start_response(status, [("X-Pid", str(os.getpid()))])
    return [b"hello"]
"""
TIME = r"\d\d/\w{3}/\d{4}:\d\d:\d\d:\d\d [+-]\d{4}"
PLACEHOLDERS = {
    "%%": "%",
    **dict.fromkeys(["%C", "%{total}C", "%{user}C", "%{system}C"], r"\d+\.\d\d"),
    **dict.fromkeys(["%d", "%{seconds}d", "%{milli}d", "%{mili}d"], r"\d+\.\d{3}"),
    **dict.fromkeys(["%{micro}d", "%{microseconds}d", "%P"], r"\d+"),
    "%M": r"\d{7,9}",
    "%{bytes}M": r"\d{7,9}",
    "%{kilo}M": r"\d{4,6}",
    "%{mega}M": r"\d{1,3}",
    "%{HTTP_HOST}e": "localhost",
    "%{SITE}e": "blue",
    "%{ABSENT}e": "-",
    "%f": "/srv/index.php",
    "%l": "3",
    "%m": "POST",
    "%n": "custom",
    "%s": "201",
    "%u": "bob",
    "%R": r"127\.0\.0\.1",
    "%p": "PID",
    "%{X-Pid}o": "PID",
    "%{Absent}o": "-",
    "%r": "/a b",
    "%Q": r"\?",
    "%q": "c=1",
    "%t": TIME,
    "%T": TIME,
    "%{%Y}t": r"\d{4}",
    "%{%H:%M}T": r"\d\d:\d\d",
}
FORMATS = {"custom": "|".join(PLACEHOLDERS), "combined": "combined", "json": "json"}
MORE = {
    "combined": "access.suppress_path[] = /health",
    "json": "decorate_workers_output = no",
    "custom": "catch_workers_output = no",
}
CROWD = "[crowd]\nlisten = $pool.sock\npm.max_children = 2\ndecorate_workers_output = no\n"
BOB = {"Authorization": "Basic " + base64.b64encode(b"bob:secret").decode()}


@pytest.fixture(scope="module")
def server():
    with accounts.public_folder() as name:
        folder = Path(name)
        (folder / "talker.py").write_text(APP)
        (folder / "pools.conf").write_text(
            "".join(
                f"[{pool}]\nlisten = $pool.sock\npm.max_children = 1\naccess.log = $pool.log\n"
                f"access.format = '{text}'\n{MORE[pool]}\n"
                for pool, text in FORMATS.items()
            )
            + CROWD
        )
        server = Server(folder, "talker", "-R", "-y", "pools.conf", listen=None)
        server.allows_tracebacks = True
        try:
            yield server.wait_until_ready()
        finally:
            server.finish()


def send(server, pool, *arguments, protocol="fastcgi", **options):
    with connect(server.addresses(pool)[0], protocol) as client:
        return client.request(*arguments, **options)


def logged(server, pool, *requests):
    """The lines that these requests, each the keywords of `send`, add to the pool's log."""
    path = server.folder / f"{pool}.log"

    mark = f"/mark{os.urandom(4).hex()}"
    for request in ({"target": mark}, *requests, {"target": mark}):
        send(server, pool, **request)
    between_marks = re.compile(rf"{mark}.*\n((?s:.*?)).*{mark}")
    return wait_until(lambda: between_marks.search(path.read_text()))[1].split("\n")[:-1]


def test_every_placeholder(server):
    variables = {"SITE": "blue", "SCRIPT_FILENAME": "/srv/index.php"}
    request = {"method": "POST", "target": "/a%20b?c=1", "body": b"abc", "headers": BOB}
    [line] = logged(server, "custom", request | {"variables": variables})
    [pid] = server.workers("custom")
    for (name, form), text in zip(PLACEHOLDERS.items(), line.split("|"), strict=True):
        assert re.fullmatch(form.replace("PID", str(pid)), text), name


def test_combined(server):
    headers = BOB | {"Referer": "http://r/", "User-Agent": "Agent 1"}
    [line] = logged(server, "combined", {"target": "/a%20b?c", "headers": headers})
    rest = re.escape('"GET /a%20b?c HTTP/1.1" 201 5 "http://r/" "Agent 1"')
    assert re.fullmatch(rf"127\.0\.0\.1 - bob \[{TIME}\] {rest}", line)


def test_json(server):
    [entry] = map(json.loads, logged(server, "json", {"target": "/a?b", "protocol": "http"}))
    assert entry.pop("pid") in server.workers("json")
    assert entry.pop("ts") > entry.pop("seconds") >= 0
    assert entry == {
        "pool": "json",
        "client": "",
        "method": "GET",
        "uri": "/a?b",
        "protocol": "HTTP/1.1",
        "host": "localhost",
        "referer": "",
        "user_agent": "",
        "status": 201,
        "bytes": 5,
    }


def test_only_a_plain_success_of_a_suppressed_path_is_left_out(server):
    kinds = [{}, {"method": "HEAD"}, {"method": "POST"}, {"headers": {"X-Fail": "1"}}]
    requests = [{"target": "/health"} | kind for kind in [*kinds, {"target": "/health?a"}]]
    lines = logged(server, "combined", *requests)
    assert [re.search(r'"(.*) HTTP/1.1" (\d+)', line).groups() for line in lines] == [
        ("POST /health", "201"),
        ("GET /health", "500"),
        ("GET /health?a", "201"),
    ]


@pytest.mark.parametrize("pool", FORMATS)
@pytest.mark.parametrize("padding", [0, 9000])
def test_a_request_cannot_forge_a_line(server, pool, padding):
    hostile = 'x\r\nFORGED" \x1b[2J\x85' + "\xff" * padding
    names = ("REQUEST_URI", "QUERY_STRING", "SCRIPT_FILENAME", "REMOTE_ADDR", "SITE")
    variables = dict.fromkeys(names, hostile) | {"SCRIPT_NAME": f"/fail{hostile}"}
    user = base64.b64encode(hostile[:30].encode("latin-1") + b":").decode()
    request = {"variables": variables, "headers": {"Authorization": f"Basic {user}"}}

    [line] = logged(server, pool, request)

    assert "FORGED" in line
    assert line.isascii() and line.isprintable() and not re.search(r'[^\\]" \\', line)
    assert pool != "json" or json.loads(line)["status"] == 500
    server.wait_for_log(rf"ERROR: \[pool {pool}\]")
    assert not re.search("(?m)^FORGED|\x1b", server.log)


def test_what_a_worker_prints_is_decorated_passed_on_or_discarded(server):
    for pool in FORMATS:
        send(server, pool, "GET", f"/say?from-{pool}")
    [pid] = server.workers("combined")
    for stream, text in (("stdout", "from-combined"), ("stderr", "to stderr")):
        server.wait_for_log(rf'WARNING: \[pool combined\] child {pid} said into {stream}: "{text}"')
    server.wait_for_log("(?m)^from-json$")
    assert "from-custom" not in server.log


def test_lines_of_different_workers_never_mix(server, cleanup):
    address = server.addresses("crowd")[0]
    clients = [cleanup.enter_context(connect(address)) for _ in range(6)]
    for client in clients:
        client.send("GET", "/chatter")
    for client in clients:
        client.receive()
    wait_until(lambda: len(re.findall(r"(?m)^(\d+)-{500}\1$", server.log)) == 600)


@accounts.needs_root
def test_a_full_disk_stops_no_request_and_the_logs_go_on_afterwards(serve, folder):
    (folder / "disk").mkdir()
    script = 'mount -t tmpfs -o size=256k none disk && exec "$@"'
    server = serve(
        *("tests.apps.puppet:wsgi", "-w", 2, "--max-requests", 20, "--access-log", "disk/access"),
        command=(*accounts.unshare("--mount"), "sh", "-c", script, "sh", *FPM),
        listen=str(folder / "www.sock"),
        error_log="disk/error",
        event_log="disk/events",
        wait=False,
    )
    disk = Path(f"/proc/{server.pid}/cwd/disk")
    wait_until(lambda: (disk / "error").exists() and "ready to" in (disk / "error").read_text())
    with pytest.raises(OSError, match="No space"):
        (disk / "filler").write_bytes(bytes(1 << 20))

    with Traffic(f"unix:{folder}/www.sock", connections=4) as traffic:
        wait_until(lambda: server.status()["recycles_total"] > 50 or traffic.failures)
    traffic.assert_each_ran_once(folder)

    (disk / "filler").unlink()
    with connect(f"unix:{folder}/www.sock") as client:
        client.get("/afterwards")
    whole_line = r'(?m)^- - - \[[^]]*\] "GET /afterwards HTTP/1.1" 200'
    wait_until(lambda: re.search(whole_line, (disk / "access").read_text()), "the access log")
    complaint = "cannot write the access log: No space left"
    wait_until(lambda: complaint in (disk / "error").read_text(), "the error log")


@accounts.needs_root
def test_syslog(serve, folder, cleanup):
    daemon = cleanup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    daemon.bind(str(folder / "log"))
    daemon.settimeout(PATIENCE)
    (folder / "null").touch()
    script = 'mount --bind /dev/null null && mount --rbind . /dev && exec "$@"'
    server = serve(
        *("tests.apps.puppet:wsgi", "-w", 1),
        command=(*accounts.unshare("--mount"), "sh", "-c", script, "sh", *FPM),
        error_log="syslog",
        syslog__ident="shop",
        syslog__facility="local3",
        wait=False,
    )
    while b"ready to" not in (message := daemon.recv(9000)):
        pass
    assert re.fullmatch(
        rf"<157>.{{15}} shop\[{server.pid}\]: \[NOTICE\] ready .*", message.decode()
    )


def test_the_event_log_tells_each_kind_of_event_with_its_reason(serve, folder, cleanup):
    (folder / "app.py").write_text("from tests.apps.puppet import wsgi as application")
    server = serve("app", "-w", 1, queue__capacity=1, pm__restart_backoff="10ms")
    server.allows_tracebacks = True

    clients = [cleanup.enter_context(server.connect()) for _ in range(3)]
    for client in clients:
        client.send("GET", "/?hold=go")
    server.wait_for_events("overload")
    (folder / "go").touch()
    server.admin.order("/admin/scale", workers=2)
    wait_until(lambda: len(server.workers()) == 2)
    list(server.admin.reload(None))
    while not server.events("backoff"):
        crashes = len(server.events("crash"))
        psutil.Process(wait_until(server.workers).pop()).kill()
        server.wait_for_events("crash", crashes + 1)
        wait_until(lambda: len(server.workers()) == 2)
    (folder / "app.py").write_text("1 / 0")
    server.signal(signal.SIGHUP)
    server.wait_for_events("rollback")
    server.stop()

    of_workers = {"start", "ready", "drain", "exit", "crash"}
    of_pools = {"backoff", "reload", "rollback", "scale", "overload"}
    assert {event["type"] for event in server.events()} >= of_workers | of_pools | {"stop"}
    for event in server.events():
        assert list(event) == ["ts", "type", "pool", "slot", "pid", "reason"]
        assert event["type"] == "stop" or (event["reason"] and event["pool"] == "www")
        assert event["type"] not in of_workers or (event["pid"] and event["slot"] is not None)
    assert "ZeroDivisionError" in server.events("rollback")[0]["reason"]
