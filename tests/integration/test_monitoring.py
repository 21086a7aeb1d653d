"""Prometheus, the admin API on TCP, and an outside autoscaler, against a running server."""

import json
import re
import subprocess
import sys
import time
from urllib.parse import quote

import pytest

from tests.harness import accounts
from tests.harness.clients import connect
from tests.harness.server import ROOT
from tests.harness.traffic import Traffic
from tests.harness.waiting import PATIENCE, wait_until

PUPPET = "tests.apps.puppet:wsgi"
ADMIN = {"admin__listen": "127.0.0.1:0", "admin__token": "s3cret"}
MONITORING = ROOT / "examples/monitoring"


def admin_address(server):
    return server.wait_for_log(r"the admin API is on (\S+)")[1]


def ask(address, *arguments, **options):
    with connect(address) as client:
        return client.request(*arguments, **options)


def start(cleanup, command, **options):
    process = subprocess.Popen(command, **options)
    cleanup.callback(process.wait, PATIENCE)
    cleanup.callback(process.kill)
    return process


@pytest.fixture
def prometheus(folder, cleanup):
    """Start it on a target with the shipped job and rules, and get a way to query it."""

    def scrape(target):
        job = (MONITORING / "prometheus.yml").read_text().replace("127.0.0.1:9100", target)
        job = job.replace("alerts.yml", str(MONITORING / "alerts.yml"))
        job = job.replace("scrape_interval: 15s", "scrape_interval: 250ms")
        (folder / "prometheus.yml").write_text(job)
        command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        log = folder / "prometheus.log"
        with log.open("w") as output:
            start(
                cleanup, [*command, "--web.listen-address=127.0.0.1:0"], cwd=folder, stderr=output
            )
        wait_until(lambda: "ready to receive web requests" in log.read_text(), "Prometheus")
        address = re.search(r'"Listening on" address=(\S+)', log.read_text())[1]

        def query(text):
            answer = json.loads(ask(address, "GET", f"/api/v1/query?query={quote(text)}").body)
            return [float(series["value"][1]) for series in answer["data"]["result"]]

        return query

    return scrape


@accounts.needs("prometheus")
def test_prometheus_counts_what_the_client_did_through_recycles_and_a_reload(
    serve, folder, prometheus
):
    server = serve(PUPPET, "-w", 2, "--max-requests", 40, **ADMIN)
    query = prometheus(admin_address(server))

    def wait_for(text):
        wait_until(lambda: query(text) or time.sleep(0.1), text)

    wait_for("up == 1")
    with Traffic(server.address, connections=4, rate=400) as traffic:
        wait_for("sum(fpm_recycles_total) > 4")
        list(server.admin.reload(None))
        wait_for("fpm_generation == 2")
        traffic.wait_for_more(200)

    traffic.assert_each_ran_once(folder)
    wait_for(f"sum(fpm_requests_total) == {len(traffic.answered)}")
    assert query('fpm_requests_total{status="2xx"}') == [len(traffic.answered)]
    assert query("fpm_request_duration_seconds_count") == [len(traffic.answered)]
    text = ask(admin_address(server), "GET", "/metrics").text
    for counter in set(re.findall(r"(?m)^\w+_(?:total|count|bucket|sum)\b", text)):
        assert query(f"sum(resets({counter}[10m]))") == [0], counter

    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    for target in (target for panel in panels for target in panel["targets"]):
        expression = re.sub(r"\$(pool|instance)", ".*", target["expr"])
        assert query(expression.replace("$__rate_interval", "1m")), expression
    files = [*MONITORING.iterdir(), *(ROOT / "examples/kubernetes").iterdir()]
    for name in {name for path in files for name in re.findall(r"\bfpm_\w+", path.read_text())}:
        assert query(name), name


def test_the_admin_api_on_tcp_needs_the_token_and_the_rest_shows_no_uri(serve, folder, cleanup):
    server = serve(PUPPET, "-w", 1, **ADMIN)
    address = admin_address(server)
    cleanup.enter_context(server.connect()).send("GET", "/private?hold=go")
    cleanup.callback((folder / "go").touch)
    wait_until((folder / "go.held").exists)

    views = [("GET", name) for name in ("runtime", "workers", "status", "stacks")]
    orders = [("POST", name) for name in ("reload", "scale?workers=2", "recycle", "stop")]
    for token in ({}, {"Authorization": "Bearer s3cre"}, {"Authorization": "Bearer "}):
        for method, name in views + orders:
            assert ask(address, method, f"/admin/{name}", headers=token).status == 401
    assert {event["type"] for event in server.events()} <= {"start", "ready", "scale"}
    assert len(server.workers()) == 1
    for path in ("/metrics", "/healthz", "/readyz"):
        response = ask(address, "GET", path)
        assert response.status == 200 and "private" not in response.text
    workers = ask(address, "GET", "/admin/workers", headers={"Authorization": "Bearer s3cret"})
    assert json.loads(workers.body)["workers"][0]["request"]["uri"] == "/private?hold=go"


def test_the_example_autoscaler_grows_and_shrinks_a_pool(serve, folder, cleanup):
    server = serve(PUPPET, "-w", 1, **ADMIN)
    script = [sys.executable, ROOT / "examples/autoscale.py", f"http://{admin_address(server)}"]
    options = ["www", "--max", "4", "--interval", "0.2"]
    autoscaler = start(cleanup, [*script, *options], env={"FPM_ADMIN_TOKEN": "s3cret"})

    with Traffic(server.address, connections=6, query="sleep=0.03") as traffic:
        wait_until(lambda: len(server.workers()) == 4, "the pool to grow")
    wait_until(lambda: len(server.workers()) == 1, "the pool to shrink")

    traffic.assert_each_ran_once(folder)
    assert autoscaler.poll() is None
