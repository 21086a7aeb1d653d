"""`--reload`: reloading when a source or pool file is saved.

watchfiles needs a thread, which the master may not have, so it runs in a process of its own.
"""

import asyncio
import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator

from fpm.master.logs.error_log import log
from fpm.master.master import Master


@contextlib.contextmanager
def reloading_on_changes(master: Master) -> Iterator[None]:
    sources = master.invocation.sources
    paths = {path for pool in master.config.pools for path in (pool.chdir, *pool.pythonpath)}
    for pool in master.config.pools:
        if "/" in (source := pool.app.partition(":")[0]):
            paths.add(os.path.dirname(os.path.normpath(os.path.join(pool.chdir, source))))
    if sources.config:
        # Editors replace a file, so watch its folder.
        config = os.path.join(sources.cwd, sources.config)
        paths.add(config if os.path.isdir(config) else os.path.dirname(config))
    watcher = subprocess.Popen(
        [sys.executable, "-P", "-m", "fpm.system.file_watcher", *filter(os.path.isdir, paths)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        start_new_session=True,
    )
    assert watcher.stdout is not None
    news = watcher.stdout.fileno()
    loop = asyncio.get_running_loop()

    def on_news() -> None:
        lines = os.fsdecode(os.read(news, 65536))
        if not lines:
            loop.remove_reader(news)
            log.error("the file watcher has ended, so changes are no longer noticed")
        elif not lines.strip():
            log.notice("watching %s for changes", ", ".join(sorted(paths)))
        elif not master.is_stopping:
            log.notice("%s has changed", lines.strip().splitlines()[-1])
            master.reload(None)

    loop.add_reader(news, on_news)
    with watcher:
        try:
            yield
        finally:
            loop.remove_reader(news)
            watcher.kill()
