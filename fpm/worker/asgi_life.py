"""The part of an ASGI worker's life that runs on the event loop."""

import asyncio

import uvloop

from fpm.gateway.asgi import AsgiExchange
from fpm.gateway.lifespan import Lifespan
from fpm.gateway.loading import LoadError
from fpm.gateway.scope import AsgiApp, Scope, make_scope
from fpm.gateway.warmup import Rehearsal
from fpm.worker.evented import EventedWorker
from fpm.worker.post import Post
from fpm.worker.service import in_service

_UNWIND_SECONDS = 1.0


def serve_asgi(post: Post, app: AsgiApp) -> bool:
    """Say whether every request came to its own end."""
    loop = uvloop.new_event_loop()
    asyncio.set_event_loop(loop)
    return loop.run_until_complete(_serve(post, app))


async def _serve(post: Post, app: AsgiApp) -> bool:
    lifespan = Lifespan(app, post.settings.lifespan, post.channel.log)
    await lifespan.start()
    try:
        await _warm_up(app, lifespan.state, post)
    except LoadError:
        await lifespan.stop()
        raise
    worker = EventedWorker(post, app, lifespan.state)
    with in_service(worker, "asgi"):
        await worker.run()
    await lifespan.stop()
    if others := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in others:
            task.cancel()
        await asyncio.wait(others, timeout=_UNWIND_SECONDS)
    await asyncio.get_running_loop().shutdown_asyncgens()
    return not worker.has_abandoned


async def _warm_up(app: AsgiApp, state: Scope, post: Post) -> None:
    for url in post.settings.warmup:
        rehearsal = Rehearsal(url, post.settings)
        exchange = AsgiExchange(rehearsal.request, rehearsal, 0.0)
        scope = make_scope(rehearsal.request, state)
        await exchange.run(app, scope, rehearsal.report, lambda _: None)
        rehearsal.judge(exchange, post.channel.log)
