import contextlib
import shutil
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.harness")

from tests.harness.nginx import Nginx  # noqa: E402
from tests.harness.server import Server  # noqa: E402


@pytest.fixture
def folder():
    """Unlike tmp_path, it is short enough for socket paths, and other users may enter it."""
    path = Path(tempfile.mkdtemp(prefix="fpm-"))
    path.chmod(0o755)
    yield path
    shutil.rmtree(path)


@pytest.fixture
def cleanup(folder):
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def serve(folder, cleanup):
    """Start `fpm serve` with the arguments of Server, and by default wait until it is ready."""

    def start(*arguments, wait=True, **options):
        server = Server(folder, *arguments, **options)
        cleanup.callback(server.finish)
        return server.wait_until_ready() if wait else server

    return start


@pytest.fixture
def nginx(folder, cleanup):
    """Start nginx with the arguments of Nginx."""

    def start(*arguments, **options):
        proxy = Nginx(folder, *arguments, **options)
        cleanup.callback(proxy.finish)
        return proxy

    return start
