import pytest
from websockets.sync.client import connect

from tests.harness.waiting import wait_until


def test_nothing_of_a_failed_request_or_a_closed_websocket_stays(serve):
    server = serve("tests.apps.aftermath:hoarder", "--workers", 1)
    server.allows_tracebacks = True

    for _ in range(3):
        assert server.get("/fail").status == 500
        with connect(f"ws://{server.address}/socket", proxy=None) as socket:
            socket.send("a")
            assert socket.recv() == "a"

    wait_until(lambda: server.get().text == "0", "the requests to be freed")


@pytest.mark.parametrize("path", ["/order", "/order?file=1", "/events"])
def test_starlette_runs_its_tasks_and_ends_its_streams_when_the_client_has_left(
    serve, folder, path
):
    server = serve("tests.apps.aftermath:starlette", "--workers", 1, listen="unix")

    with server.connect() as client:
        client.send("GET", path)
        wait_until((folder / "begun").exists)
    (folder / "left").touch()

    wait_until((folder / "done").exists)
