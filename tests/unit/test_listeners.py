import errno
import os
import resource
import select
import socket
import stat
import subprocess
import sys

import pytest

from fpm.system import acl
from fpm.system.address import Address
from fpm.system.listeners import ListenError, SocketAccess, open_listener

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
LOOPBACK = Address("tcp", "127.0.0.1")
READ_WRITE = os.R_OK | os.W_OK


@pytest.fixture
def unix(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # keeps the path short
    return Address("unix", path="app.sock")


@pytest.fixture(params=["tcp", "unix"])
def address(request, unix):
    return LOOPBACK if request.param == "tcp" else unix


@pytest.fixture
def listen():
    listeners = []

    def listen(*args, **options):
        listeners.append(open_listener(*args, **options))
        return listeners[-1]

    yield listen
    for listener in listeners:
        listener.close()


def connect(bound):
    if bound.kind == "tcp":
        return socket.create_connection((bound.host, bound.port), timeout=10)
    client = socket.socket(socket.AF_UNIX)
    client.connect(bound.path)
    return client


def await_backlog(listener, count):
    """A TCP client can see its connection a moment before the listener has queued it."""
    while not listener.is_unix and tcp_info(listener, 24) < count:
        os.sched_yield()


def tcp_info(listener, offset):
    info = listener.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 32)
    return int.from_bytes(info[offset : offset + 4], sys.byteorder)


def test_accepts_raw_non_blocking_descriptors(listen, address):
    listener = listen(address)
    assert listener.accept() is None
    assert not listener.socket.get_inheritable()
    with connect(listener.bound):
        await_backlog(listener, 1)
        descriptor = listener.accept()
        assert not os.get_blocking(descriptor)
        assert not os.get_inheritable(descriptor)
        with socket.socket(fileno=descriptor) as accepted:
            assert listener.is_unix or accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_running_out_of_descriptors_is_the_callers_to_handle(listen, unix):
    listener = listen(unix)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with connect(listener.bound), pytest.raises(OSError) as raised:
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            listener.accept()
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert raised.value.errno == errno.EMFILE


def test_shut_returns_the_backlog_and_refuses_the_rest(listen, address):
    listener = listen(address)
    clients = [connect(listener.bound) for _ in range(5)]
    for number, client in enumerate(clients):
        client.sendall(b"%d" % number)
    await_backlog(listener, 5)
    with listener.socket.dup():  # a worker's copy
        waiting = listener.shut()
        with pytest.raises(ConnectionRefusedError):
            connect(listener.bound)
    for descriptor in waiting:
        select.select([descriptor], [], [], 10)
        os.write(descriptor, os.read(descriptor, 1))
        os.close(descriptor)
    assert b"".join(client.recv(1) for client in clients) == b"01234"
    assert listener.accept() is None
    assert listener.shut() == []


def test_backlog_defaults_to_the_maximum_and_follows_a_reload(listen):
    listener = listen(LOOPBACK)
    with open("/proc/sys/net/core/somaxconn") as maximum:
        assert tcp_info(listener, 28) == int(maximum.read())
    listener.configure(7, SocketAccess())
    assert tcp_info(listener, 28) == 7


@pytest.mark.parametrize("has_ipv6", [True, False])
def test_all_interfaces_include_ipv4(listen, monkeypatch, has_ipv6):
    class WithoutIPv6(socket.socket):
        def __init__(self, family=-1, *args):
            if family == socket.AF_INET6:
                raise OSError(errno.EAFNOSUPPORT, "no IPv6")
            super().__init__(family, *args)

    if not has_ipv6:
        monkeypatch.setattr(socket, "socket", WithoutIPv6)
    bound = listen(Address("tcp")).bound
    assert bound.host in (("::", "0.0.0.0") if has_ipv6 else ("0.0.0.0",))
    connect(Address("tcp", "127.0.0.1", bound.port)).close()


def test_an_address_in_use_is_left_to_its_owner(listen, address):
    first = listen(address)
    with pytest.raises(ListenError, match="already in use"):
        listen(first.bound)
    assert first.accept() is None
    connect(first.bound).close()


def test_a_stale_socket_file_is_replaced(listen, unix):
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(unix.path)
    connect(listen(unix).bound).close()


def test_a_regular_file_is_left_alone(listen, unix, tmp_path):
    (tmp_path / unix.path).write_text("precious")
    with pytest.raises(ListenError, match="not a socket"):
        listen(unix)
    assert (tmp_path / unix.path).read_text() == "precious"


@pytest.mark.parametrize(
    ("path", "access", "cause"),
    [
        ("missing/app.sock", SocketAccess(), "folder .*missing does not exist"),
        ("x" * 200, SocketAccess(), "too long"),
        ("app.sock", SocketAccess(owner="no-such-user"), "no user 'no-such-user'"),
        ("app.sock", SocketAccess(acl_groups=("no-such-group",)), "no group 'no-such-group'"),
    ],
)
def test_a_failure_names_its_cause_and_leaves_nothing(listen, unix, path, access, cause):
    with pytest.raises(ListenError, match=cause):
        listen(Address("unix", path=path), access=access)
    assert os.listdir() == []


def test_close_removes_only_its_own_file(listen, unix):
    old = listen(unix)
    os.unlink(unix.path)
    new = listen(unix)
    old.close()
    assert os.path.exists(unix.path)
    new.close()
    new.close()
    assert not os.path.exists(unix.path)


def test_mode_is_set_and_follows_a_reload(listen, unix):
    listener = listen(unix, access=SocketAccess(mode=0o666))
    assert listener.describe().endswith("mode 0666)")
    listener.configure(-1, SocketAccess(mode=0o600))
    assert stat.S_IMODE(os.stat(unix.path).st_mode) == 0o600


def test_a_reload_does_not_follow_a_link_put_in_the_sockets_place(listen, unix, tmp_path):
    listener = listen(unix)
    (tmp_path / "private").touch(0o600)
    os.unlink(unix.path)
    os.symlink("private", unix.path)
    listener.configure(-1, SocketAccess(mode=0o666))
    assert stat.S_IMODE(os.stat("private").st_mode) == 0o600


@needs_root
def test_owner_is_set_and_taken_back(listen, unix):
    listener = listen(unix, access=SocketAccess(owner="54321", group="54322"))
    assert listener.describe() == "unix:app.sock (owner 54321:54322, mode 0660)"
    listener.configure(-1, SocketAccess())
    assert os.stat(unix.path).st_uid == 0


def test_acl_admits_those_named_until_it_is_removed(listen, unix):
    listener = listen(unix, access=SocketAccess(acl_users=("54321",), acl_groups=("54322",)))
    assert acl.allows(unix.path, 54321, set(), READ_WRITE)
    assert acl.allows(unix.path, 54323, {54322}, READ_WRITE)
    assert not acl.allows(unix.path, 54323, {54323}, READ_WRITE)
    listener.configure(-1, SocketAccess())
    assert "system.posix_acl_access" not in os.listxattr(unix.path)


def test_an_inherited_socket_outlives_its_listener(listen, address):
    maker = listen(address)
    maker.socket.set_inheritable(True)
    inherited = Address("fd", fd=maker.socket.fileno())
    for _ in range(2):  # a reload may drop it and a later one ask again
        listener = listen(inherited)
        assert listener.bound == maker.bound
        assert not maker.socket.get_inheritable()
        assert listener.shut() == []
        listener.close()
    connect(maker.bound).close()


def test_only_a_listening_socket_that_was_passed_in_is_adopted(listen, monkeypatch):
    monkeypatch.setattr("fpm.system.listeners._inherited", set())
    with socket.socket() as idle, open(os.devnull) as file:
        for each in (idle, file):
            os.set_inheritable(each.fileno(), True)
        causes = {
            idle.fileno(): "not a listening",
            file.fileno(): "not a socket",
            listen(LOOPBACK).socket.fileno(): "no such descriptor",
            999_999: "no such descriptor",
        }
        for descriptor, cause in causes.items():
            with pytest.raises(ListenError, match=cause):
                listen(Address("fd", fd=descriptor))


def test_a_socket_from_systemd_is_used_in_place_of_binding(listen, address):
    maker = listen(address)
    script = f"""
import os
from fpm.system.address import Address
from fpm.system.listeners import open_listener
os.dup2(0, 3)
os.environ.update(LISTEN_FDS="1", LISTEN_PID=str(os.getpid()))
for address in {maker.bound!r}, {LOOPBACK!r}:
    listener = open_listener(address)
    print(listener.inherited)
    listener.shut()
    listener.close()
"""
    output = subprocess.check_output([sys.executable, "-c", script], stdin=maker.socket)
    assert output.split() == [b"True", b"False"]
    connect(maker.bound).close()
