"""A worker's life, from the fork to the exit."""

import faulthandler
import os
import traceback
from collections.abc import Callable
from typing import NoReturn

from setproctitle import setproctitle

from fpm.gateway.loading import LoadError
from fpm.gateway.wsgi import WsgiGateway
from fpm.ipc.channel import DUMP_SIGNAL, Channel
from fpm.ipc.messages import Hello, Load
from fpm.system.descriptors import close_all
from fpm.system.processes import die_with_parent
from fpm.wire.protocols import Protocols
from fpm.worker import fork_safety
from fpm.worker.application import Application, check_hooks, run_hook
from fpm.worker.exiting import exit_process
from fpm.worker.inline import InlineWorker
from fpm.worker.post import Post
from fpm.worker.service import in_service
from fpm.worker.threaded import ThreadedWorker


def live(
    order: Load,
    app: Application | None,
    protocols: Protocols,
    row: int,
    descriptors: list[int],
    note_serving: Callable[[], None],
) -> NoReturn:
    channel_descriptor, stdout, stderr = descriptors
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    close_all((stdout, stderr))
    channel = Channel.adopt(channel_descriptor)
    channel.tell(Hello())
    settings = order.settings
    setproctitle(f"fpm: pool {settings.name}")
    os.environ["FPM_WORKER_ID"] = str(row)
    fork_safety.renew_after_fork()
    post = Post.receive(channel, order, protocols, row, note_serving)
    if post is None:
        exit_process(0)
    faulthandler.register(DUMP_SIGNAL, post.stack_dump)
    try:
        is_clean = _serve(post, app)
    except LoadError as error:
        channel.fail(str(error))
        exit_process(1)
    except BaseException:
        channel.log("error", f"the worker failed\n{traceback.format_exc()}")
        exit_process(1)
    try:
        run_hook("hook.before_exit", settings.hook_before_exit)
    except LoadError as error:
        channel.log("error", str(error))
    exit_process(0, wait_for_threads=is_clean)


def _serve(post: Post, app: Application | None) -> bool:
    """Say whether every request came to its own end."""
    settings = post.settings
    # Until the watchdog runs, nothing else would end a worker whose start hangs.
    die_with_parent(True)
    if app is None:
        app = Application.load(settings)
        check_hooks(settings)
    run_hook("hook.after_fork", settings.hook_after_fork)
    if app.interface == "asgi":
        from fpm.worker.asgi_life import serve_asgi  # WSGI workers do without asyncio

        return serve_asgi(post, app.callable)
    app.warm_up(settings, post.channel.log)
    gateway = WsgiGateway(app.callable, settings, post.channel.log)
    worker = (ThreadedWorker if settings.threads > 1 else InlineWorker)(post, gateway)
    with in_service(worker, "wsgi"):
        worker.run()
    return not worker.has_abandoned
