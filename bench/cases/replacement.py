"""What clients notice when workers are started, recycled and reloaded."""

import signal
import time
from dataclasses import replace

from bench import numbered, traffic
from bench.case import (
    LOST,
    MISCOUNTED,
    P99,
    SLOWEST,
    Case,
    Figures,
    Rounds,
    afresh,
    beside,
    faultless,
    limit,
    preloaded_gunicorn,
)
from bench.processes import wait_until
from bench.servers import Interface, Setup
from bench.site import Site, serve
from bench.traffic import steady

REPLACED = "workers replaced/s"
NEW_CODE = "new code alone after s"
ALIVE = "good code serves on"
SLOW_IMPORT = Setup(app="work", workers=4, prelude="import time; time.sleep(1)")


def replacements(site: Site) -> int:
    return max(0, len({entry.pid for entry in site.ledger()}) - (site.setup.workers or 0))


def recycle_under_load(site: Site, seconds: float) -> Figures:
    site.settle()
    is_fpm = site.setup.server == "fpm"
    before = site.pool()["requests_total"] if is_fpm else 0
    replies = traffic.send(site.port, steady(1000, seconds, numbered.post), patience=3)
    figures = numbered.audit(site, replies) | {REPLACED: replacements(site) / seconds}
    if is_fpm:
        figures[MISCOUNTED] = abs(site.pool()["requests_total"] - before - len(replies))
    return figures


def recycling(interface: Interface, peer: str) -> Case:
    direct = replace(SLOW_IMPORT, interface=interface, max_requests=50)
    ours = {
        "fpm": direct,
        "fpm-proxied": replace(direct, nginx="http"),
        "fpm-fastcgi": replace(direct, nginx="fastcgi"),
    }
    return Case(
        f"recycle-{interface}",
        "4 workers, a 1 s import and 1,000 POSTs a second on kept connections. fpm recycles "
        f"after 50 requests and {peer} after 200. Clients give up after 3 s.",
        ours | {peer: replace(direct, server=peer, max_requests=200)},
        afresh(recycle_under_load),
        [
            faultless(*ours),
            *(limit(REPLACED, "≥", 10, row) for row in ours),
            *(limit(P99, "<", 15, row) for row in ours),
        ],
        seconds=4,
    )


def good_then_broken_reload(site: Site, _: float) -> Figures:
    site.settle()
    with traffic.sending(site.port, steady(300, 7, numbered.post)) as replies:
        time.sleep(0.5)
        site.process.send_signal(signal.SIGHUP)
        time.sleep(3.5)
        site.break_app()
        site.process.send_signal(signal.SIGHUP)
    last = max(replies)
    return numbered.audit(site, replies) | {ALIVE: last.status == 200}


def reload_time(site: Site, _: float) -> Figures:
    site.settle()
    with traffic.sending(site.port, steady(300, 3, numbered.post), None) as replies:
        time.sleep(0.2)
        asked = time.monotonic()
        site.process.send_signal(signal.SIGHUP)
    ledger = site.ledger()
    old = [entry.began for entry in ledger if entry.code_loaded < asked]
    new = [entry.began for entry in ledger if entry.code_loaded > asked]
    switched = {NEW_CODE: max(*old, min(new)) - asked} if ledger[-1].code_loaded > asked else {}
    return numbered.audit(site, replies) | switched


def lone_worker(site: Site, _: float) -> Figures:
    with traffic.sending(site.port, steady(100, 12, numbered.post), 4) as replies:
        time.sleep(4)
        site.process.send_signal(signal.SIGHUP)
    return numbered.audit(site, replies) | {"workers replaced": replacements(site)}


def start_up(site: Site, _: float) -> Figures:
    answered = time.monotonic() - site.started
    site.settle()
    return {"first answer s": answered, "CPU s": site.cpu()}


def recycle_cost(setup: Setup, seconds: float) -> Rounds:
    """The CPU that a run takes beyond the same run with no recycling, for each recycle."""

    def run(max_requests: int) -> tuple[float, int, int]:
        with serve(replace(setup, max_requests=max_requests)) as site:
            before = site.cpu()
            replies = traffic.send(site.port, steady(300, seconds, numbered.post), 1, 30)
            wait_until(site.answers, "the last successor")
            site.settle()
            return site.cpu() - before, replacements(site), numbered.lost(replies)

    while True:
        (plain, _, _), (recycled, count, lost) = run(0), run(25)
        yield {"CPU ms/recycle": (recycled - plain) / count * 1e3, "recycles": count, LOST: lost}


LONE = Setup(app="work", max_requests=100, prelude="import time; time.sleep(3)")
WITH_FLASK = Setup(app="work", prelude="import flask")
DJANGO = Setup(app="django", workers=4)

CASES = [
    recycling("wsgi", "gunicorn"),
    recycling("asgi", "uvicorn"),
    Case(
        "reload-broken",
        "A good reload and then a broken one, under 300 POSTs a second: 4 workers, a 1 s import.",
        beside(SLOW_IMPORT, "gunicorn"),
        afresh(good_then_broken_reload),
        [faultless("fpm"), limit(SLOWEST, "<", 100), limit(ALIVE, "≥", 1)],
    ),
    Case(
        "reload-one-worker",
        "One worker and a 3 s import, through recycles and a reload, under 100 POSTs a second.",
        {
            "fpm": replace(LONE, directives={"preload": "yes"}),
            "fpm-no-preload": replace(LONE, directives={"preload": "no"}),
        },
        afresh(lone_worker),
        [
            faultless("fpm", "fpm-no-preload"),
            limit(SLOWEST, "≤", 500),
            limit(SLOWEST, "≤", 500, "fpm-no-preload"),
        ],
    ),
    Case(
        "reload-time",
        "From HUP until only new code answers: 4 workers that import Flask, 300 POSTs a second.",
        beside(replace(WITH_FLASK, workers=4), "gunicorn", "uwsgi"),
        afresh(reload_time),
        [faultless("fpm")],
    ),
    Case(
        "recycle-cost",
        "The CPU time of replacing a worker that imports Flask.",
        beside(WITH_FLASK, "gunicorn") | preloaded_gunicorn(WITH_FLASK),
        recycle_cost,
        [faultless("fpm")],
        seconds=2,
    ),
    Case(
        "start-up",
        "Starting 4 Django workers on one core.",
        beside(DJANGO, "gunicorn", "granian", "uwsgi") | preloaded_gunicorn(DJANGO),
        afresh(start_up),
        rounds=3,
    ),
]
