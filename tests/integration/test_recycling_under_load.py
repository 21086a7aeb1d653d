import pytest

from tests.harness.traffic import Traffic
from tests.harness.waiting import wait_until


@pytest.mark.parametrize("route", ["direct", "proxy_pass", "fastcgi_pass"])
@pytest.mark.parametrize("gateway", ["wsgi", "asgi"])
def test_recycling_loses_and_repeats_no_post(serve, nginx, folder, gateway, route):
    server = serve(
        f"tests.apps.puppet:{gateway}",
        *("--workers", 4, "--max-requests", 50),
        listen="tcp" if route == "direct" else "unix",
        environ={"TEST_IMPORT_SECONDS": "1"},
    )
    protocol = "fastcgi" if route == "fastcgi_pass" else "http"
    front = server if route == "direct" else nginx(server.address, protocol)

    with Traffic(front.address, connections=16, total=2000, rate=1000) as traffic:
        pass

    traffic.assert_each_ran_once(folder)
    assert len({response.header("x-pid") for response in traffic.answered.values()}) > 4
    wait_until(lambda: server.status()["requests_total"] >= 2000)
    assert server.status()["requests_total"] == 2000
    assert server.status()["crashes_total"] == 0
