"""Requests for the `work` app, and the audit of what became of them."""

from collections import Counter
from collections.abc import Sequence

from bench import browser
from bench.case import LOST, P99, SLOWEST, TWICE, Figures
from bench.site import Site
from bench.traffic import Reply, percentile


def post(number: int, wait: float = 0) -> bytes:
    return browser.request(query=f"id={number}&wait={wait}", body=100)


def job(wait: float = 0, cpu: float = 0, kept: bool = True) -> bytes:
    return browser.request(query=f"wait={wait}&cpu={cpu}", kept=kept)


def lost(replies: Sequence[Reply]) -> int:
    return sum(reply.status != 200 for reply in replies)


def audit(site: Site, replies: Sequence[Reply]) -> Figures:
    runs = Counter(entry.id for entry in site.ledger())
    latencies = [reply.latency * 1e3 for reply in replies]
    return {
        P99: percentile(latencies, 99),
        SLOWEST: max(latencies),
        LOST: lost(replies),
        TWICE: sum(count > 1 for count in runs.values()),
    }
