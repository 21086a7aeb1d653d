"""Size a pool from outside, through the admin API, so that its workers are 70% busy.

Usage: FPM_ADMIN_TOKEN=secret python autoscale.py http://127.0.0.1:9100 www
"""

import argparse
import json
import math
import os
import time
from urllib.request import Request, urlopen

TARGET = 0.7


def call(url, body=None):
    headers = {"Authorization": f"Bearer {os.environ['FPM_ADMIN_TOKEN']}"}
    data = None if body is None else json.dumps(body).encode()
    with urlopen(Request(url, data, headers), timeout=10) as response:
        return json.load(response)


def read_pool(url, name):
    for pool in call(f"{url}/admin/runtime")["pools"]:
        if pool["name"] == name:
            return pool
    raise SystemExit(f"no pool is named {name}")


def size(pool):
    return pool["starting"] + pool["idle"] + pool["busy"]


def wanted_size(before, now):
    # Seconds of requests per second is the mean number that ran at once.
    worked = now["latency"]["seconds"] - before["latency"]["seconds"]
    running = worked / (now["uptime_seconds"] - before["uptime_seconds"])
    wanted = math.ceil(running / now["concurrency"] / TARGET)
    if now["queue_depth"]:  # requests that have not ended are missing from the mean
        return max(wanted, size(now) + 1)
    return max(wanted, size(now) - 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("pool")
    parser.add_argument("--min", type=int, default=1)
    parser.add_argument("--max", type=int, default=16)
    parser.add_argument("--interval", type=float, default=5, help="seconds")
    options = parser.parse_args()

    now = read_pool(options.url, options.pool)
    if not now["concurrency"]:
        raise SystemExit("an ASGI pool needs max_concurrency to have a known capacity")
    while True:
        time.sleep(options.interval)
        before, now = now, read_pool(options.url, options.pool)
        if now["state"] != "serving" or now["started_at"] != before["started_at"]:
            continue
        workers = min(max(wanted_size(before, now), options.min), options.max)
        if workers != size(now):
            call(f"{options.url}/admin/scale", {"pool": options.pool, "workers": workers})
            print(f"{size(now)} -> {workers} workers", flush=True)


if __name__ == "__main__":
    main()
