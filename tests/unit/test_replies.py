import asyncio
import socket
from math import inf

from fpm.config.settings import PoolSettings
from fpm.ipc.handoff import Handoff, Parcel
from fpm.master.replies import Replies
from tests.unit.fake_master import make_pool


def test_a_flood_of_status_requests_takes_one_snapshot_in_a_turn_of_the_loop():
    turns = []
    turn = 0

    def snapshot():
        turns.append(turn)
        return make_pool()

    async def flood():
        nonlocal turn
        replies = Replies(PoolSettings(pm_status_path="/status"), snapshot)
        clients = []
        for _ in range(20):
            client, far_end = socket.socketpair()
            client.sendall(b"GET /status HTTP/1.0\r\n\r\n")
            client.shutdown(socket.SHUT_WR)
            clients.append(client)
            replies.serve_page(Handoff(Parcel("http", False, ("",) * 4, inf), far_end.detach()))
        while replies.tasks:
            turn += 1
            await asyncio.sleep(0)
        return clients

    for client in asyncio.run(flood()):
        with client:
            assert client.recv(12) == b"HTTP/1.1 200"
    assert len(set(turns)) == 20


def test_a_silent_client_is_dropped_soon_after_the_close(monkeypatch):
    monkeypatch.setattr("fpm.master.replies._PAGE_SECONDS", 3600)
    client, far_end = socket.socketpair()

    async def close():
        replies = Replies(PoolSettings(), make_pool)
        replies.serve_page(Handoff(Parcel("http", False, ("",) * 4, inf), far_end.detach()))
        replies.close()
        _, still_talking = await asyncio.wait(replies.tasks, timeout=30)
        assert not still_talking

    with client:
        asyncio.run(close())
        assert client.recv(1) == b""
