"""Several instances behind one load balancer, restarted in turn."""

import signal
import socket

import pytest

from tests.harness.clients import connect
from tests.harness.traffic import Traffic
from tests.harness.waiting import wait_until

PUPPET = "tests.apps.puppet:wsgi"
# Unlike the harness's own, these leave nginx's *_next_upstream at its default.
LOCATIONS = {
    "http": 'proxy_pass http://app; proxy_http_version 1.1; proxy_set_header Connection "";',
    "fastcgi": "fastcgi_pass app; include /etc/nginx/fastcgi_params; fastcgi_keep_conn on;",
}


def reserve_address(cleanup):
    """Bound and never listening, it keeps the port while its server is down."""
    reservation = cleanup.enter_context(socket.socket())
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    return "{}:{}".format(*reservation.getsockname())


@pytest.mark.parametrize(
    ("protocol", "keepalive"), [("http", True), ("http", False), ("fastcgi", True)]
)
def test_restarting_each_instance_in_turn_loses_no_post(
    serve, nginx, folder, cleanup, protocol, keepalive
):
    def start(address):
        return serve(PUPPET, "-w", 2, listen=f"{protocol}://{address}")

    addresses = [reserve_address(cleanup) for _ in range(3)]
    servers = list(map(start, addresses))
    proxy = nginx(
        [f"{address} fail_timeout=1s" for address in addresses],
        keepalive=keepalive,
        site=f"location / {{ {LOCATIONS[protocol]} }}",
    )

    with Traffic(proxy.address, connections=8, rate=400) as traffic:
        for address, server in zip(addresses, servers, strict=True):
            traffic.wait_for_more(100)
            assert server.status()["requests_total"]
            assert server.stop() == 0
            successor = start(address)
            while not successor.status()["requests_total"] and not traffic.failures:
                traffic.wait_for_more(40)  # until nginx's fail_timeout has passed

    traffic.assert_each_ran_once(folder)


def test_stop_delay_fails_the_probe_and_serves_on(serve):
    server = serve(PUPPET, "-w", 1, stop_delay="1h", admin__listen="127.0.0.1:0")

    def probe(path):
        with connect(server.wait_for_log(r"the admin API is on (\S+)")[1]) as client:
            return client.get(path).status

    assert probe("/readyz") == 200
    server.signal(signal.SIGTERM)
    wait_until(lambda: probe("/readyz") == 503, "the probe to fail")
    assert (probe("/healthz"), server.get("/").status) == (200, 200)
    server.signal(signal.SIGINT)
    server.wait()


def test_the_stop_follows_when_stop_delay_has_passed(serve):
    server = serve(PUPPET, "-w", 1, stop_delay="500ms")
    assert server.stop() == 0
    assert server.events("exit")[0]["ts"] - server.events("stop")[0]["ts"] >= 0.5
