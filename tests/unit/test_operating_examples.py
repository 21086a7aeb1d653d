import json
import runpy
import shutil
import subprocess
import sys

import kubernetes_validate
import pytest
import yaml

from tests.unit.fake_master import ROOT, fake_master

EXAMPLES = ROOT / "examples"
needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is missing")


def manifests(name):
    return list(yaml.safe_load_all((EXAMPLES / "kubernetes" / name).read_text()))


def test_the_manifests_fit_their_schema():
    documents = manifests("deployment.yaml") + manifests("autoscaler.yaml")
    kinds = [kubernetes_validate.validate(document, "1.32", strict=True) for document in documents]
    assert len(kinds) == 3


def test_the_grace_period_outlasts_a_stop():
    pod = manifests("deployment.yaml")[0]["spec"]["template"]["spec"]
    settings = dict(word.split("=") for word in pod["containers"][0]["args"] if "=" in word)
    waits = [int(settings[name].rstrip("s")) for name in ("stop_delay", "process_control_timeout")]
    assert pod["terminationGracePeriodSeconds"] > sum(waits)


@needs_promtool
def test_promtool_accepts_the_scrape_job_and_its_rules():
    command = ["promtool", "check", "config", EXAMPLES / "monitoring/prometheus.yml"]
    assert "rules found" in subprocess.check_output(command, text=True)


@needs_promtool
def test_the_dashboards_queries_parse(tmp_path):
    panels = json.loads((EXAMPLES / "monitoring/dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    rules = [
        {"record": f"query{number}", "expr": query.replace("$__rate_interval", "1m")}
        for number, query in enumerate(queries)
    ]
    path = tmp_path / "rules.yml"
    path.write_text(yaml.safe_dump({"groups": [{"name": "dashboard", "rules": rules}]}))
    subprocess.run(["promtool", "check", "rules", path], check=True)


def test_the_autoscaler_grows_a_pool_through_the_api():
    with fake_master() as master:  # three workers, and a queue
        url = "http://{}:{}".format(*master.address)
        command = [sys.executable, EXAMPLES / "autoscale.py", url, "www", "--interval", "0.05"]
        with subprocess.Popen(command, env={"FPM_ADMIN_TOKEN": "secret"}) as autoscaler:
            try:
                assert master.next_order() == ["scale", "www", 4]
            finally:
                autoscaler.kill()


@pytest.mark.parametrize(("worked", "wanted"), [(69, 10), (27, 4), (0, 3)])
def test_the_autoscaler_follows_recent_work_and_shrinks_slowly(worked, wanted):
    pool = {"starting": 0, "idle": 4, "busy": 0, "concurrency": 1, "queue_depth": 0}
    before = pool | {"uptime_seconds": 100, "latency": {"seconds": 500}}
    now = pool | {"uptime_seconds": 110, "latency": {"seconds": 500 + worked}}
    assert runpy.run_path(str(EXAMPLES / "autoscale.py"))["wanted_size"](before, now) == wanted
