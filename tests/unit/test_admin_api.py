import asyncio
import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import httpx
import pytest

from fpm.master.admin import exchange
from fpm.master.admin.server import MAX_CONNECTIONS, AdminServer
from tests.unit.fake_master import HOSTILE_URI, TRACEBACK, FakeControls, fake_master, make_pool

TOKEN = {"Authorization": "Bearer secret"}


def client_of(master, headers=TOKEN):
    url = "http://{}:{}".format(*master.address)
    return httpx.Client(base_url=url, headers=headers, timeout=30, trust_env=False)


def status_of(address, request):
    with socket.create_connection(tuple(address), timeout=30) as sock, sock.makefile("rb") as file:
        sock.sendall(request)
        return int(file.readline().split()[1])


@pytest.fixture(scope="module")
def master():
    with fake_master() as master:
        yield master


@pytest.fixture(scope="module")
def api(master):
    with client_of(master) as client:
        yield client


def test_runtime_sums_up_each_pool(api):
    [pool] = api.get("/admin/runtime").json()["pools"]
    expected = {
        "name": "www",
        "state": "serving",
        "requests_total": 100,
        "starting": 1,
        "idle": 1,
        "busy": 1,
        "draining": 1,
        "utilisation": 0.25,
        "queue_depth": 3,
        "recycles_total": 5,
        "recycles": {"max_requests": 2, "memory": 3},
    }
    assert {key: pool[key] for key in expected} == expected
    assert 0.0025 < pool["latency_p50"] <= 0.005
    assert 0.1 < pool["latency_p95"] < pool["latency_p99"] <= 0.25
    assert 0.025 < pool["queue_wait_p50"] <= 0.05
    assert len(pool["latency"]["counts"]) == len(pool["bucket_bounds"]) + 1
    assert "/report" not in json.dumps(pool)


def test_workers_show_usage_and_only_running_requests(api):
    response = api.get("/admin/workers")
    idle, busy, _, gone = response.json()["workers"]
    assert (idle["pool"], idle["request"]) == ("www", None)
    assert idle["memory_bytes"] > 2**20 and idle["cpu_seconds"] > 0
    assert (busy["request"]["uri"], busy["request"]["seconds"]) == (HOSTILE_URI, 1.5)
    assert (gone["memory_bytes"], gone["cpu_seconds"]) == (None, None)
    assert response.text.isascii() and response.text.rstrip().isprintable()


@pytest.mark.parametrize("authorization", ["", "Bearer", "Bearer secre", "Basic secret"])
def test_tcp_needs_the_token(master, authorization):
    with client_of(master, {"Authorization": authorization}) as stranger:
        assert stranger.get("/admin/workers").status_code == 401
        assert stranger.post("/admin/stop").status_code == 401
        assert stranger.get("/readyz").status_code == 200


def test_without_a_token_only_probes_and_metrics_answer():
    with fake_master(token="") as master, client_of(master, {"Authorization": "Bearer"}) as api:
        assert api.get("/admin/runtime").status_code == 403
        assert api.get("/healthz").status_code == api.head("/readyz").status_code == 200
        metrics = api.get("/metrics").text
        assert 'fpm_queue_depth{pool="www"} 3' in metrics
        assert "/report" not in metrics


def test_a_unix_socket_takes_its_own_user_without_a_token(tmp_path):
    path = str(tmp_path / "s")
    with fake_master(unix_path=path), httpx.Client(transport=httpx.HTTPTransport(uds=path)) as api:
        assert api.get("http://fpm/admin/runtime").status_code == 200


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
@pytest.mark.parametrize(("token", "status"), [("wrong", b"401"), ("secret", b"200")])
def test_a_unix_socket_takes_another_user_only_with_the_token(tmp_path, token, status):
    script = f"""
import os, socket
os.setuid(65534)
sock = socket.socket(socket.AF_UNIX)
sock.connect("s")
sock.sendall(b"GET /admin/workers HTTP/1.0\\r\\nAuthorization: Bearer {token}\\r\\n\\r\\n")
print(sock.recv(12).decode())
"""
    tmp_path.chmod(0o755)
    with fake_master(unix_path=str(tmp_path / "s")):
        assert status in subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)


def test_orders_take_json_or_a_query():
    with fake_master() as master, client_of(master) as api:
        assert api.post("/admin/scale", json={"workers": 3}).json() == {"ok": True}
        assert master.next_order() == ["scale", None, 3]
        api.post("/admin/recycle?pool=www&slot=0")
        assert master.next_order() == ["recycle", "www", 0]
        api.post("/admin/stop")
        assert master.next_order() == ["stop", None]
        assert (api.get("/readyz").status_code, api.get("/healthz").status_code) == (503, 200)


@pytest.mark.parametrize(
    ("method", "target", "body", "status", "cause"),
    [
        ("POST", "/admin/scale", b"", 400, "workers"),
        ("POST", "/admin/scale?workers=0", b"", 400, ">= 1"),
        ("POST", "/admin/recycle", b'{"solt": 1}', 400, "solt"),
        ("POST", "/admin/recycle?slot=", b"", 400, "slot"),
        ("POST", "/admin/stop?pool=www", b"", 400, "pool"),
        ("POST", "/admin/recycle", b"[1]", 400, "object"),
        ("POST", "/admin/recycle", b'{"pool": "\xff"}', 400, "bad arguments"),
        pytest.param("POST", "/admin/recycle", b'{"a":' + b"[" * 8000, 400, "bad", id="deep"),
        pytest.param("POST", "/admin/recycle", b" " * 100_000, 413, "longer", id="long"),
        ("POST", "/admin/reload?pool=missing", b"", 409, "no pool is named missing"),
        ("GET", "/admin/stop", b"", 405, "POST"),
        ("GET", "/nothing", b"", 404, "path"),
    ],
)
def test_a_bad_request_is_told_its_fault(api, method, target, body, status, cause):
    response = api.request(method, target, content=body)
    assert response.status_code == status
    assert cause in response.json()["error"]


@pytest.mark.parametrize(
    ("target", "status", "outcome"),
    [
        ("/admin/reload", 200, {"ok": True}),
        ("/admin/reload?pool=broken", 500, {"ok": False, "error": TRACEBACK}),
        ("/admin/reload?pool=broken&stream=true", 200, {"ok": False, "error": TRACEBACK}),
    ],
)
def test_a_reload_ends_with_its_outcome(api, target, status, outcome):
    response = api.post(target)
    first, *_, last = map(json.loads, response.text.splitlines())
    assert (response.status_code, first, last) == (status, {"progress": "loading"}, outcome)


def test_malformed_heads_are_refused(master):
    assert status_of(master.address, b"\x16\x03\x01 nonsense\r\n\r\n") == 400
    assert status_of(master.address, b"GET / HTTP/1.1\r\nX: " + b"y" * 20_000) == 431


def test_silent_strangers_displace_only_each_other():
    with fake_master() as master, client_of(master) as api, ExitStack() as stack:
        reload = stack.enter_context(api.stream("POST", "/admin/reload?pool=slow&stream=true"))
        lines = reload.iter_lines()
        assert json.loads(next(lines)) == {"progress": "loading"}
        strangers = [
            stack.enter_context(socket.create_connection(tuple(master.address), timeout=30))
            for _ in range(MAX_CONNECTIONS * 3)
        ]
        assert strangers[0].recv(1) == b""
        assert api.get("/admin/runtime").status_code == 200
        master.proceed()
        assert json.loads(list(lines)[-1]) == {"ok": True}


def test_a_slow_client_is_cut_off_and_the_listener_can_be_replaced(monkeypatch):
    monkeypatch.setattr(exchange, "READ_TIMEOUT", 0.05)

    async def scenario():
        server = AdminServer(FakeControls(make_pool()))
        with socket.create_server(("127.0.0.1", 0)) as first:
            server.listen_on(first, "")
            old_address = first.getsockname()
        with socket.create_server(("127.0.0.1", 0)) as second:
            server.listen_on(second, "")
            server.listen_on(second, "")
            socket.create_server(old_address).close()  # the server has let go of it
            status = await asyncio.to_thread(status_of, second.getsockname(), b"GET /hea")
            server.close()
            assert second.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
        return status

    assert asyncio.run(scenario()) == 408


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("fpm.master.admin.server", {"prometheus_client", "rich"}),
        ("fpm.cli.control", {"h11", "rich", "msgspec", "asyncio", "fpm.master"}),
        ("fpm.cli.screen", {"asyncio", "fpm.master", "prometheus_client", "psutil"}),
    ],
)
def test_imports_stay_light(module, unwanted):
    script = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert unwanted.isdisjoint(loaded)
