"""`fpm serve --reload`."""

import signal

from tests.harness.scripts import SYNTAX_ERROR, version_of, write_app
from tests.harness.waiting import wait_until


def test_a_save_reloads_and_a_syntax_error_is_survived(serve, folder):
    write_app(folder)
    server = serve("app:wsgi", "-w", 1, "--reload")
    server.wait_for_log("watching")

    write_app(folder, version="2")
    wait_until(lambda: version_of(server) == "2")
    write_app(folder, SYNTAX_ERROR, version="3")
    server.wait_for_events("rollback")
    assert "SyntaxError" in server.log
    assert version_of(server) == "2"
    write_app(folder, version="4")
    wait_until(lambda: version_of(server) == "4")


def test_a_syntax_error_at_the_first_start_is_survived(serve, folder):
    write_app(folder, SYNTAX_ERROR)
    server = serve("app:asgi", "-w", 1, "--reload", wait=False, pm__restart_backoff="8s")
    server.wait_for_log("watching")
    server.wait_for_log("SyntaxError")
    assert server.get().status == 503

    write_app(folder, version="2")
    server.wait_for_log("reloaded")
    assert version_of(server) == "2"


def test_an_app_file_outside_the_working_folder_is_watched(serve, folder):
    write_app(folder / "source")
    (folder / "elsewhere").mkdir()
    server = serve("../source/app.py:wsgi", "-w", 1, "--reload", "--chdir", "elsewhere")
    server.wait_for_log("watching")

    write_app(folder / "source", version="2")
    wait_until(lambda: version_of(server) == "2")
    server.signal(signal.SIGKILL)  # the teardown checks that the watcher goes too
    server.wait()
