"""A reload adds, changes and removes pools, and keeps the old settings if the new ones are bad."""

import signal
import socket

import psutil
import pytest

from tests.harness.clients import connect
from tests.harness.scripts import (
    SYNTAX_ERROR,
    begin_held_request,
    reload,
    wait_for_no_workers,
    wait_until_gone,
    wait_until_held,
    wait_until_settled,
    write_app,
)
from tests.harness.traffic import Traffic
from tests.harness.waiting import wait_until

SHOWS_ENVIRONMENT = "def get_who(): return os.environ['FPM_POOL'] + os.environ.get('EXTRA', '')"


class Site:
    def __init__(self, folder, serve):
        self.folder, self._serve = folder, serve
        write_app(folder, SHOWS_ENVIRONMENT)
        write_app(folder, SYNTAX_ERROR, name="broken")

    def configure(self, **pools):
        """Each pool is a dictionary of directives, and by default listens on NAME.sock."""
        text = ""
        for name, directives in pools.items():
            usual = {"app": "app:wsgi", "listen": self.socket(name), "pm.max_children": 1}
            text += f"[{name}]\n" + "".join(f"{k} = {v}\n" for k, v in (usual | directives).items())
        (self.folder / "pools.conf").write_text(text)

    def start(self, **pools):
        self.configure(**pools)
        self.server = self._serve("-y", "pools.conf", "-R", listen=None)
        return self.server

    def reload(self, only=None, **pools):
        self.configure(**pools)
        return reload(self.server, only)

    def socket(self, name):
        return self.folder / f"{name}.sock"

    def who(self, name):
        with connect(f"unix:{self.socket(name)}") as client:
            return client.get("/who").text

    def wait_for_pools(self, *names):
        def listed():
            return {pool["name"] for pool in self.server.admin.get("/admin/status")["pools"]}

        wait_until(lambda: listed() == set(names), f"pools {names}")
        wait_until_settled(self.server)


@pytest.fixture
def site(folder, serve):
    return Site(folder, serve)


def test_pools_are_added_changed_and_removed_beside_one_that_serves(site, folder, cleanup):
    server = site.start(gone={}, kept={}, changed={})
    inode = site.socket("kept").stat().st_ino
    slow = begin_held_request(server, "slow", cleanup)

    with Traffic(f"unix:{site.socket('kept')}", connections=4, rate=200) as traffic:
        changed = {"pm.max_children": 3, "env[EXTRA]": "!", "app": "app:asgi", "listen.mode": "600"}
        assert site.reload(kept={}, changed=changed, added={}) is None
        traffic.wait_for_more(20)

    traffic.assert_each_ran_once(folder)
    assert not site.socket("gone").exists()
    (folder / "slow").touch()
    assert slow.receive().status == 200
    site.wait_for_pools("kept", "changed", "added")
    assert site.socket("kept").stat().st_ino == inode
    assert site.socket("changed").stat().st_mode & 0o777 == 0o600
    assert (site.who("added"), site.who("changed")) == ("added", "changed!")
    assert len(server.workers("changed")) == 3


def test_bad_settings_change_nothing(site, folder):
    server = site.start(a={})
    workers = server.workers()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        mistakes = {
            "did you mean 'pm.max_children'": {"pm.max_childen": 2},
            "in use": {"listen": f"127.0.0.1:{taken.getsockname()[1]}"},
            "cannot open": {"access.log": folder / "missing" / "access.log"},
            "is not a folder": {"chdir": folder / "missing"},
        }
        for explanation, directives in mistakes.items():
            assert explanation in site.reload(b={}, a=directives)
            assert (server.workers("a"), site.who("a")) == (workers, "a")
            assert not site.socket("b").exists()
    (folder / "pools.conf").unlink()
    assert "pools.conf" in reload(server)
    assert site.who("a") == "a"


def test_a_broken_pool_keeps_its_old_settings_while_another_reloads(site):
    server = site.start(a={}, b={})
    broken = {"app": "broken:wsgi", "listen": site.socket("moved"), "pm.max_children": 3}

    error = site.reload(a={"env[EXTRA]": "!"}, b=broken, c={"app": "broken:wsgi"})

    assert "b: importing broken failed" in error
    assert "c: importing broken failed" in error
    site.wait_for_pools("a", "b")
    assert (site.who("a"), site.who("b"), len(server.workers("b"))) == ("a!", "b", 1)
    assert not site.socket("moved").exists()
    assert not site.socket("c").exists()


def test_a_pool_that_was_broken_at_the_start_is_mended_by_a_reload(site):
    site.start(a={}, b={"app": "broken:wsgi"})
    with connect(f"unix:{site.socket('b')}") as client:
        assert client.get().status == 503
    assert site.reload(a={}, b={}) is None
    assert (site.who("a"), site.who("b")) == ("a", "b")


def test_one_pool_can_be_reloaded_alone(site):
    server = site.start(a={}, b={})
    others = server.workers("b")
    assert site.reload("a", a={"env[EXTRA]": "!"}, b={"env[EXTRA]": "!"}) is None
    wait_until_settled(server)
    assert (site.who("a"), site.who("b"), server.workers("b")) == ("a!", "b", others)
    assert "no pool 'c'" in reload(server, "c")


@pytest.mark.parametrize("protocol", ["http", "fastcgi"])
def test_a_renamed_pool_takes_over_the_socket_and_its_connections(site, folder, cleanup, protocol):
    shared = {"listen": site.socket("shared")}
    server = site.start(old=shared)
    idle = cleanup.enter_context(server.connect(protocol))
    assert idle.get("/who").text == "old"

    with Traffic(server.address, protocol, connections=4, rate=300) as traffic:
        assert "SyntaxError" in site.reload(new=shared | {"app": "broken:wsgi"})
        site.wait_for_pools("old")
        traffic.wait_for_more(20)
        assert site.reload(new=shared) is None
        site.wait_for_pools("new")
        traffic.wait_for_more(20)

    traffic.assert_each_ran_once(folder)
    assert (site.who("shared"), idle.get("/who").text) == ("new", "new")


def test_two_pools_can_swap_their_sockets(site):
    server = site.start(a={}, b={})
    assert site.reload(a={"listen": site.socket("b")}, b={"listen": site.socket("a")}) is None
    wait_until_settled(server)
    assert (site.who("a"), site.who("b")) == ("b", "a")


@pytest.mark.parametrize("old", ["tcp", "unix"])
def test_a_changed_address_opens_the_new_socket_and_closes_the_old(site, folder, cleanup, old):
    pool = {"app": "app:asgi", "pm.max_children": 2}
    server = site.start(a=pool | ({"listen": "127.0.0.1:0"} if old == "tcp" else {}))
    kept = cleanup.enter_context(server.connect())
    assert kept.get().status == 200
    workers = server.workers()

    write_app(folder, f"{SHOWS_ENVIRONMENT}\ndef startup(): is_first('one') or hold('second')")
    site.configure(a=pool | {"listen": site.socket("moved")})
    server.signal(signal.SIGHUP)
    wait_until_held(folder, "second")

    assert site.who("moved") == "a"
    with pytest.raises((ConnectionRefusedError, FileNotFoundError)):
        server.connect()
    [remaining] = map(psutil.Process, server.workers() & workers)
    # A listener that has been shut down is always readable, so one that is kept makes it spin.
    wait_until(lambda: all(remaining.status() == "sleeping" for _ in range(2000)), "it to rest")
    (folder / "second").touch()
    wait_until_gone(server, workers)
    assert kept.get().status == 200


def test_an_idle_ondemand_pool_tries_the_new_code_before_it_accepts_it(site, folder):
    pool = {"app": "app:asgi", "pm": "ondemand"}
    server = site.start(a=pool)
    write_app(folder, "def startup(): raise OSError('no database')")
    assert "no database" in reload(server)
    write_app(folder, "def get_who(): return 'new'")
    assert reload(server) is None
    wait_for_no_workers(server)
    assert site.who("a") == "new"


def test_a_trial_that_hangs_keeps_no_request_from_the_old_code(site, folder):
    server = site.start(a={"app": "app:asgi", "pm": "ondemand"})
    wait_for_no_workers(server)
    write_app(folder, "def startup(): hold('trial')")
    server.signal(signal.SIGHUP)
    wait_until_held(folder, "trial")

    assert site.who("a") == "a"

    (folder / "trial").touch()
    server.wait_for_log("reloaded")


def test_a_pool_whose_successor_failed_outlasts_a_reload_of_another(site):
    shared = {"listen": site.socket("shared")}
    server = site.start(old=shared, other={})
    assert "SyntaxError" in site.reload(new=shared | {"app": "broken:wsgi"}, other={})

    assert reload(server, "other") is None

    site.wait_for_pools("old", "other")
    assert site.who("shared") == "old"


def test_a_refused_reload_leaves_the_pid_file_where_it_was(serve, folder):
    write_app(folder)
    pool = "[www]\napp = app:wsgi\npm.max_children = 1\n"
    (folder / "pool.conf").write_text(f"pid = old.pid\n{pool}")
    server = serve("-y", "pool.conf", "-R")
    (folder / "pool.conf").write_text(f"pid = new.pid\nerror_log = missing/log\n{pool}")

    assert "error_log: cannot open" in reload(server)

    assert [file.name for file in folder.glob("*.pid")] == ["old.pid"]


def test_reopening_the_logs_opens_none_for_a_pool_that_has_closed(site, folder):
    write_app(folder, "import atexit; atexit.register(hold, 'exit')", name="lingering")
    server = site.start(gone={"app": "lingering:wsgi", "slowlog": folder / "slow.log"}, kept={})
    assert site.reload(kept={}) is None
    wait_until_held(folder, "exit")

    server.signal(signal.SIGUSR1)
    server.wait_for_log("the logs have been reopened")
    (folder / "exit").touch()

    site.wait_for_pools("kept")
    assert str(folder / "slow.log") not in [f.path for f in psutil.Process(server.pid).open_files()]
