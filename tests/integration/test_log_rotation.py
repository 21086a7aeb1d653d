"""Rotating the logs and polling the status, while workers come and go under load."""

import contextlib
import gzip
import json
import re
import subprocess
from collections import Counter

import psutil
import pytest

from tests.harness import accounts
from tests.harness.server import ROOT
from tests.harness.traffic import Traffic
from tests.harness.waiting import wait_until

# It stands in for systemctl, for the two calls that the logrotate file makes.
SYSTEMCTL = """#!/bin/sh
case "$*" in
    "kill --kill-who=main --signal=USR1 fpm.service") kill -USR1 {pid} ;;
    "--quiet is-active fpm.service") ;;
    *) exit 1 ;;
esac
"""


@accounts.needs("logrotate")
@pytest.mark.parametrize("gateway", ["wsgi", "asgi"])
def test_rotation_under_load_leaves_one_whole_line_for_each_request(serve, folder, gateway):
    logs = folder / "logs"
    logs.mkdir(0o755)
    server = serve(
        *(f"tests.apps.puppet:{gateway}", "-w", 3, "--max-requests", 200),
        *("--access-log", logs / "access.log"),
        access__format="%p %m %r %s",
    )
    (folder / "systemctl").write_text(SYSTEMCTL.format(pid=server.pid))
    (folder / "systemctl").chmod(0o755)
    rules = (ROOT / "examples/logrotate/fpm").read_text().replace("/var/log/fpm", str(logs))
    (folder / "rules").write_text(rules)
    (folder / "rules").chmod(0o644)
    logrotate = [accounts.find_program("logrotate"), "--force", "--state", "state", "rules"]

    def holds_rotated_file(process):
        with contextlib.suppress(psutil.Error):
            return any(file.path.endswith(".log.1") for file in process.open_files())

    with Traffic(server.address, connections=6, rate=1500) as traffic:
        for rotation in range(1, 6):
            traffic.wait_for_more(300)
            wait_until(lambda: (logs / "access.log").stat().st_size)
            subprocess.run(logrotate, cwd=folder, env={"PATH": f"{folder}:/bin"}, check=True)
            server.wait_for_log("the logs have been reopened", rotation)
            wait_until(lambda: not any(map(holds_rotated_file, server.descendants())))
    server.stop()

    traffic.assert_each_ran_once(folder)
    assert len(list(logs.iterdir())) == 6
    lines = Counter()
    for path in logs.iterdir():
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
            lines.update(file)
    answers = traffic.answered.values()
    assert lines == Counter(f"{answer.header('x-pid')} POST /count 200\n" for answer in answers)


@pytest.mark.timeout(600)  # each hundred has its own deadline
def test_a_thousand_recycles_while_the_status_is_polled(serve, folder):
    server = serve(
        *("tests.apps.puppet:wsgi", "-w", 4, "--max-requests", 1),
        pm__status_path="/status",
        listen="unix",
    )
    accepted = [0]

    def poll():
        page = json.loads(server.get("/status?json&full").body)
        assert page["total processes"] == len(page["processes"]) >= 4
        assert page["accepted conn"] >= accepted[-1]
        accepted.append(page["accepted conn"])
        return server.status()

    with Traffic(server.address, connections=2, rate=200) as traffic:
        for goal in range(100, 1001, 100):
            wait_until(lambda goal=goal: poll()["recycles_total"] >= goal or traffic.failures)

    traffic.assert_each_ran_once(folder)
    wait_until(lambda: [w["state"] for w in poll()["workers"]] == ["idle"] * 4, "a quiet pool")
    assert poll()["crashes_total"] == 0
    assert accepted[-1] == len(traffic.answered)
    assert not re.search("WARNING|ERROR", server.log)
