"""How WebSockets end when their worker goes, or their client falls silent."""

import signal

import psutil
import pytest
from websockets.frames import Opcode

from tests.harness.server import is_alive
from tests.harness.waiting import wait_until
from tests.websocket_client import APP, Notes, RawSocket, ask, closing_of, frame, websocket


def recycle(server):
    """Return once a new worker has taken over, given pm.max_requests = 1."""
    assert server.get().status == 200
    server.wait_for_events("drain")


def pid_of_a_new_socket(server):
    with websocket(server, "/echo") as client:
        return ask(client, "pid")


@pytest.mark.parametrize(
    ("number", "code"),
    [(signal.SIGHUP, 1012), (signal.SIGTERM, 1001), (signal.SIGKILL, 1001)],
    ids=["reload", "stop", "master killed"],
)
def test_every_kind_of_socket_is_told_that_its_worker_goes(serve, cleanup, number, code):
    server = serve(APP, "-w", 1)
    idle, talking, deaf, flooded, late = notes = [Notes(server) for _ in range(5)]
    clients = [
        cleanup.enter_context(websocket(server, f"/echo?{idle}")),
        cleanup.enter_context(websocket(server, f"/talk?{talking}", max_queue=None)),
    ]
    raw_clients = [
        cleanup.enter_context(RawSocket(server, f"/echo?{deaf}")),
        cleanup.enter_context(RawSocket(server, f"/flood?{flooded}")),
        cleanup.enter_context(RawSocket(server, f"/accept_late?{late}&until=go", waits=False)),
    ]
    late.wait_for(1)
    worker = psutil.Process(int(ask(clients[0], "pid")))

    server.signal(number)

    assert [closing_of(client)[0] for client in clients] == [code] * 2
    (server.folder / "go").touch()
    raw_clients[-1].read_acceptance()
    assert [each.ending()[0] for each in notes] == [code] * 5
    for client in raw_clients:
        assert client.read_close_code() == code
        client.close()
    wait_until(lambda: not is_alive(worker), "the worker to exit")
    assert "at the deadline" not in server.log
    if number != signal.SIGHUP:
        server.wait()


def test_a_recycled_worker_keeps_its_sockets_until_they_close(serve):
    server = serve(APP, "-w", 1, "--max-requests", 1)
    notes = Notes(server)
    with websocket(server, f"/echo?{notes}") as client:
        old = psutil.Process(int(ask(client, "pid")))
        recycle(server)
        wait_until(lambda: int(pid_of_a_new_socket(server)) != old.pid, "the old worker to drain")
        assert int(ask(client, "pid")) == old.pid
    assert notes.ending() == (1000, "")
    wait_until(lambda: not is_alive(old), "the old worker to exit")


def test_at_the_drain_timeout_sockets_close_with_1012(serve):
    server = serve(APP, "-w", 1, "--max-requests", 1, pm__drain_timeout="1500ms")
    polite, deaf = Notes(server), Notes(server)
    with websocket(server, f"/echo?{polite}") as client, RawSocket(server, f"/echo?{deaf}") as raw:
        recycle(server)
        assert closing_of(client)[0] == raw.read_close_code() == 1012
    assert polite.ending()[0] == deaf.ending()[0] == 1012


@pytest.mark.parametrize(("number", "code"), [(signal.SIGHUP, 1012), (signal.SIGTERM, 1001)])
def test_a_reload_or_stop_also_closes_sockets_kept_from_a_recycle(serve, number, code):
    server = serve(APP, "-w", 1, "--max-requests", 1, pm__max_draining=4)
    notes = Notes(server)
    with websocket(server, f"/echo?{notes}") as client:
        recycle(server)
        server.signal(number)
        assert closing_of(client)[0] == code
    assert notes.ending()[0] == code
    if number == signal.SIGTERM:
        assert server.wait() == 0


def test_sockets_of_a_worker_whose_loop_is_stuck_get_1012(serve):
    server = serve(APP, "-w", 1, timeout="1s")
    server.allows_tracebacks = True
    with websocket(server, "/echo") as bystander, websocket(server, "/echo?seconds=60") as culprit:
        culprit.send("block")
        assert closing_of(bystander)[0] == closing_of(culprit)[0] == 1012


def test_pings_end_a_silent_socket_and_request_limits_end_none(serve):
    limits = {"request_terminate_timeout": "1s", "keepalive_timeout": "1s"}
    pings = {"websocket__ping_interval": "100ms", "websocket__ping_timeout": "2s"}
    server = serve(APP, "-w", 1, websocket__compression="no", **pings, **limits)
    notes = Notes(server)
    with websocket(server, "/echo") as lively, RawSocket(server, f"/echo?{notes}") as silent:
        assert not lively.protocol.extensions
        assert silent.read_frame()[0] is Opcode.PING
        silent.socket.sendall(frame(Opcode.PONG))
        assert silent.read_frame()[0] is Opcode.PING
        assert silent.read_close_code() == 1011
        assert notes.ending() == (1011, "no answer to a ping")
        assert ask(lively, "still here") == "still here"
