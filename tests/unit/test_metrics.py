import re
import shutil
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families

from fpm.report.metrics import render_metrics
from fpm.report.runtime import Usage, utilisation
from tests.unit.fake_master import ROOT, make_pool, make_worker


def render(*pools):
    usage = {worker.pid: Usage(None, None) for pool in pools for worker in pool.workers}
    return b"".join(render_metrics(list(pools), usage | {1: Usage(10, 0), 2: Usage(30, 0)}))


def samples(*pools):
    families = text_string_to_metric_families(render(*pools).decode())
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def test_each_figure_lands_in_its_metric():
    odd = 'a "b"\n'
    found = samples(make_pool(), make_pool(name=odd, workers=[make_worker(1, pid=1)]))
    expected = {
        ("fpm_requests_total", "www", "2xx"): 97,
        ("fpm_requests_total", "www", "4xx"): 0,
        ("fpm_request_duration_seconds_bucket", "0.1", "www"): 90,
        ("fpm_request_duration_seconds_bucket", "+Inf", "www"): 100,
        ("fpm_request_duration_seconds_sum", "www"): pytest.approx(2.36),
        ("fpm_queue_wait_seconds_count", "www"): 1,
        ("fpm_requests_in_flight", "www"): 2,
        ("fpm_queue_waits_total", "www"): 11,
        ("fpm_queue_rejected_total", "www"): 12,
        ("fpm_queue_timeouts_total", "www"): 13,
        ("fpm_crashes_total", "www"): 14,
        ("fpm_request_timeouts_total", "www"): 15,
        ("fpm_slow_requests_total", "www"): 16,
        ("fpm_recycles_total", "www", "memory"): 3,
        ("fpm_workers", "www", "draining"): 1,
        ("fpm_workers", odd, "busy"): 0,
    }
    assert {key: found[key] for key in expected} == expected


def test_memory_skips_workers_that_have_gone():
    found = samples(make_pool(workers=[make_worker(pid, pid=pid) for pid in (1, 2, 3)]))
    assert found["fpm_resident_memory_bytes", "www"] == 40
    assert found["fpm_largest_worker_memory_bytes", "www"] == 30


@pytest.mark.parametrize(("concurrency", "share"), [(8, 0.125), (0, 0.25)])
def test_utilisation_counts_requests_where_a_worker_has_a_limit(concurrency, share):
    workers = [make_worker(0, "busy", inflight_requests=4), make_worker(1)]
    assert utilisation(make_pool(concurrency=concurrency, workers=workers)) == share


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
def test_promtool_accepts_the_metrics():
    text = render(make_pool(), make_pool(name="empty", workers=[], recycles={}))
    subprocess.run(["promtool", "check", "metrics"], input=text, check=True)


@pytest.mark.parametrize(
    "path", ["monitoring/alerts.yml", "monitoring/dashboard.json", "kubernetes/autoscaler.yaml"]
)
def test_the_examples_name_only_real_metrics(path):
    named = set(re.findall(r"\bfpm_\w+", (ROOT / "examples" / path).read_text()))
    assert named and named <= {name for name, *_ in samples(make_pool())}


def test_the_manual_lists_every_metric():
    listed = set(re.findall(r"`(fpm_\w+)`", (ROOT / "docs/operating.md").read_text()))
    assert listed == set(re.findall(r"# TYPE (\w+)", render(make_pool()).decode()))
