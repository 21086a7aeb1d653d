"""A root master with several pools: who each runs as, and what it cannot reach."""

import contextlib
import grp
import json
import os
import pwd
import re
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from tests.harness import accounts
from tests.harness.clients import connect
from tests.harness.server import ROOT, Server, run_fpm

pytestmark = accounts.needs_root
installation = accounts.installation

POOLS = """
[shop]
app = insider:wsgi
python = shop-venv
user = www-data
listen = $pool.sock
listen.owner = www-data
access.log = $pool.log
pm.max_children = 1
process.priority = 19
rlimit_files = 700
rlimit_core = 0
env[SHOP_SECRET] = one

[chat]
app = insider:asgi
python = chat-venv
user = nobody
listen = $pool.sock
listen.owner = nobody
access.log = $pool.log
pm.max_children = 1
clear_env = no

[broken]
app = absent:app
python = shop-venv
user = daemon
listen = $pool.sock
pm.restart_backoff = 1h
pm.restart_backoff_max = 1h
"""
USERS = {"shop": "www-data", "chat": "nobody"}
PAIRS = [("shop", "chat"), ("chat", "shop")]


@pytest.fixture(scope="module")
def server(installation):
    with accounts.public_folder() as name:
        folder = Path(name)
        shutil.copy(ROOT / "tests/apps/insider.py", folder)
        for pool in USERS:
            installation.virtualenv(folder / f"{pool}-venv", **{f"{pool}_only": "NAME = 'found'"})
        (folder / "pools.conf").write_text(POOLS)
        server = Server(
            folder,
            *("--config", "pools.conf"),
            listen=None,
            environ={"MASTERS_OWN": "two"},
            command=installation.command,
            popen={"extra_groups": [grp.getgrnam("adm").gr_gid]},
            admin__listen=folder / "admin.sock",
        )
        server.allows_tracebacks = True
        try:
            yield server.wait_until_ready()
        finally:
            server.finish()


def ask(server, pool, target="/"):
    with connect(f"unix:{server.folder}/{pool}.sock") as client:
        return json.loads(client.get(target).body)


def processes_of(server, pool):
    worker = psutil.Process(ask(server, pool)["pid"])
    return worker.pid, worker.ppid()


def files_of(pid):
    """What it has open or mapped, but for /dev/null and the kernel's files with no identity."""
    maps = map(str.split, Path(f"/proc/{pid}/maps").read_text().splitlines())
    inodes = {int(m[4]) for m in maps if m[1] == "rw-s"}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # a client's connection has just closed
            if not re.match("anon_inode|/dev/null", os.readlink(link)):
                inodes.add(link.stat().st_ino)
    return inodes


@pytest.mark.parametrize(("pool", "other"), PAIRS)
def test_each_pool_has_its_own_user_and_virtualenv(server, pool, other):
    account, facts = pwd.getpwnam(USERS[pool]), ask(server, pool)
    assert facts["uids"] == [account.pw_uid] * 3
    assert facts["gids"] == [account.pw_gid] * 3
    assert set(facts["groups"]) == set(os.getgrouplist(account.pw_name, account.pw_gid))
    assert facts["prefix"] == f"{server.folder}/{pool}-venv"
    assert ask(server, pool, f"/import?{pool}_only") == "found"
    assert ask(server, pool, f"/import?{other}_only") == "missing"
    assert server.status(pool)["interface"] == {"shop": "wsgi", "chat": "asgi"}[pool]


def test_limits_and_environment_are_the_pools_own(server):
    shop, chat = ask(server, "shop"), ask(server, "chat")
    assert (shop["priority"], shop["files"], shop["core"]) == (19, [700, 700], [0, 0])
    assert chat["priority"] == os.getpriority(os.PRIO_PROCESS, 0)
    assert chat["files"][0] > 700
    from_fpm = {"USER", "HOME", "FPM_POOL", "FPM_WORKER_ID", "LC_CTYPE"}  # the last is Python's
    assert shop["environ"].keys() - from_fpm == {"SHOP_SECRET"}
    assert chat["environ"]["MASTERS_OWN"] == "two"
    assert chat["environ"]["USER"] == "nobody"
    assert "SHOP_SECRET" not in chat["environ"]


@pytest.mark.parametrize(("pool", "other"), PAIRS)
def test_a_pool_cannot_reach_the_other(server, pool, other):
    assert ask(server, pool, f"/connect?{server.folder}/{pool}.sock") == "allowed"
    assert ask(server, pool, f"/connect?{server.folder}/{other}.sock") == "EACCES"
    assert ask(server, pool, f"/open?{server.folder}/{other}.log") == "EACCES"
    for pid in (*processes_of(server, other), server.pid):
        assert ask(server, pool, f"/signal?{pid}") == "EPERM"
        for entry in ("mem", "environ", "fd", "fd/1"):
            assert ask(server, pool, f"/open?/proc/{pid}/{entry}") == "EACCES"


def test_the_pools_share_no_descriptor_or_memory(server):
    try:
        shop, chat = (set().union(*map(files_of, processes_of(server, pool))) for pool in USERS)
    except PermissionError:
        pytest.skip("needs a root that may inspect other users' processes")
    assert len(shop) > 5
    assert not shop & chat


def test_a_pool_cannot_command_the_master(server):
    [name] = set(re.findall(rf"@(fpm/\d+/{server.pid}/\w+)", Path("/proc/net/unix").read_text()))
    for pool in USERS:
        assert ask(server, pool, f"/command?{name}") == "no answer"
        assert ask(server, pool, f"/connect?{server.folder}/admin.sock") == "EACCES"
    assert not server.events("drain")


def test_a_broken_pool_fails_alone(server):
    states = {pool: server.status(pool)["state"] for pool in (*USERS, "broken")}
    assert states == {"shop": "serving", "chat": "serving", "broken": "failing"}
    assert re.search(r"ERROR: \[pool broken\] .*absent", server.log)
    with connect(f"unix:{server.folder}/broken.sock") as client:
        assert client.get("/").status == 503


def write_pool(folder, *lines):
    shutil.copy(ROOT / "tests/apps/insider.py", folder)
    common = ["[www]", "app = insider:wsgi", "listen = www.sock", "pm.max_children = 1"]
    (folder / "pool.conf").write_text("\n".join([*common, *lines]))
    return "--config", folder / "pool.conf"


def test_a_pool_files_app_runs_as_root_only_with_a_flag(serve, folder):
    refused = run_fpm("serve", *write_pool(folder), cwd=folder)
    assert refused.returncode == 78
    assert "set `user`, or allow it with -R" in refused.stderr
    assert ask(serve(*write_pool(folder), "-R", listen=None), "www")["uids"] == [0, 0, 0]


@pytest.mark.parametrize(
    ("hidden", "complaint"),
    [("home", "cannot run the interpreter"), ("site", "cannot read the app")],
)
def test_the_error_says_what_the_user_may_not_enter(installation, folder, hidden, complaint):
    installation.virtualenv(folder / "home/venv")
    (folder / "site").mkdir()
    options = write_pool(folder / "site", "user = nobody", f"python = {folder}/home/venv")
    (folder / hidden).chmod(0o700)

    result = run_fpm("serve", *options, cwd=folder / "site")

    assert result.returncode == 1
    assert f"{complaint}: user nobody may not enter {folder / hidden}" in result.stderr


def test_a_chroot_without_an_interpreter_is_named_as_the_cause(folder):
    result = run_fpm("serve", *write_pool(folder, "user = nobody", "chroot = ."), cwd=folder)
    assert result.returncode == 78
    assert re.search("no interpreter at .* inside the chroot", result.stderr)


def test_a_pool_runs_inside_its_chroot(installation, serve, folder):
    jail = folder / "jail"
    installation.virtualenv(jail / "srv/venv")
    shutil.copy(ROOT / "tests/apps/insider.py", jail / "srv")
    for name in ("bin", "lib", "lib64"):
        (jail / name).symlink_to(f"usr/{name}")
    # The mounts exist only in fpm's namespace, so removing the folder cannot reach through them.
    script = ""
    for shared in ("/usr", installation.packages):
        Path(f"{jail}{shared}").mkdir(parents=True)
        script += f"mount --bind -o ro {shared} {jail}{shared} && "
    command = (*accounts.unshare("--mount"), "sh", "-c", script + 'exec "$@"', "sh")
    options = write_pool(folder, "user = nobody", "chroot = jail", "chdir = /srv", "python = venv")

    server = serve(*options, listen=None, command=(*command, *installation.command))

    facts = ask(server, "www")
    assert facts["root"] == sorted(os.listdir(jail))
    assert (facts["cwd"], facts["prefix"]) == ("/srv", "/srv/venv")


def test_a_pool_cannot_have_root_open_another_file_as_its_log(installation, serve, folder):
    """The pool's user owns the folder, as is usual for a site's logs."""
    (folder / "logs").mkdir()
    shutil.chown(folder / "logs", "nobody")
    options = write_pool(folder, "user = nobody", "access.log = logs/access.log")
    server = serve(*options, listen=None, command=installation.command)
    (folder / "roots").touch(0o600)
    (folder / "logs/access.log").unlink()
    (folder / "logs/access.log").symlink_to(folder / "roots")
    os.lchown(folder / "logs/access.log", pwd.getpwnam("nobody").pw_uid, -1)

    server.signal(signal.SIGUSR1)
    server.wait_for_log("the logs have been reopened")
    ask(server, "www")
    server.stop()

    assert (folder / "roots").read_text() == ""
    assert re.search("ERROR: access.log: cannot open .* a link of another user", server.log)
