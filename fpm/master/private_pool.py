"""One real worker of a pool, on a socket of its own, beside whatever is serving.

It has none of the pool's sockets, logs or pid file, and control commands do not find it.
"""

import asyncio
import contextlib
import tempfile
from collections.abc import AsyncIterator
from dataclasses import replace
from urllib.parse import quote, urlsplit

import h11

from fpm.config.settings import Config, GlobalSettings, Listen, PoolSettings
from fpm.master.holdings import Holdings
from fpm.master.invocation import Invocation
from fpm.master.master import Master
from fpm.master.pool import Pool
from fpm.system.address import Address

_STOP_SECONDS = 5.0


@contextlib.asynccontextmanager
async def private_pool(invocation: Invocation, settings: PoolSettings) -> AsyncIterator[Pool]:
    """Yield it once it has started or failed. Warnings and errors go to stderr."""
    with (
        tempfile.TemporaryDirectory(prefix="fpm-size-") as folder,
        contextlib.closing(Holdings()) as holdings,
    ):
        settings = _isolated(settings, f"{folder}/socket")
        own = GlobalSettings(log_level="warning", process_control_timeout=_STOP_SECONDS)
        holdings.open_for_master(own)
        doors = holdings.open_for_pool(settings)
        master = Master(invocation, Config(own, (settings,)), holdings)
        master.start_pools([doors])
        pool = master.pools[settings.name]
        try:
            await master.until(lambda: pool.has_started or pool.is_failing)
            yield pool
        except asyncio.CancelledError:
            master.kill()
            raise
        finally:
            master.stop(delay=0)
            await master.until(lambda: master.has_ended)


def _isolated(settings: PoolSettings, socket_path: str) -> PoolSettings:
    return replace(
        settings,
        listen=(Listen(Address("unix", path=socket_path), "http"),),
        listen_proxy_protocol=False,
        listen_owner="",
        listen_group="",
        listen_mode=0o600,
        listen_acl_users=(),
        listen_acl_groups=(),
        pm="static",
        pm_max_children=1,
        threads=1,
        pm_max_requests=0,
        pm_max_memory=0,
        pm_max_lifetime=0,
        pm_status_listen=None,
        pm_status_path="",
        ping_path="",
        access_log="",
        slowlog="",
        request_slowlog_timeout=0,
        decorate_workers_output=True,  # so that what the app prints stays off stdout
    )


async def fetch_status(pool: Pool, url: str) -> int:
    """GET a path from the pool. A full URL only adds its host and scheme to the request.

    Raises OSError or h11.ProtocolError.
    """
    parts = urlsplit(url if not url.startswith("/") else f"http://localhost{url}")
    target = quote(f"{parts.path or '/'}?{parts.query}".removesuffix("?"), safe="!$%&'()*+,/:;=?@")
    headers = [("Host", parts.netloc), ("User-Agent", "fpm-size"), ("Connection", "close")]
    if parts.scheme == "https":
        headers.append(("X-Forwarded-Proto", "https"))
    http = h11.Connection(h11.CLIENT)
    head = http.send(h11.Request(method="GET", target=target, headers=headers))
    reader, writer = await asyncio.open_unix_connection(pool.settings.listen[0].address.path)
    with contextlib.closing(writer):
        writer.write(head)
        status = 0
        while not isinstance(event := http.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                http.receive_data(await reader.read(1 << 18))
            elif isinstance(event, h11.Response):
                status = event.status_code
        return status
