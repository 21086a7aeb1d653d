"""The declarations, and the kinds of value that they take."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fpm.config.access_format import Placeholder, parse_access_format
from fpm.config.catalogue import ALL_DIRECTIVES
from fpm.config.declaration import directives_of
from fpm.config.kinds import SIZE, TIME
from fpm.config.listen import parse_listen
from fpm.config.reference import reference
from fpm.config.settings import GlobalSettings, Listen, PoolSettings
from fpm.system.address import Address

seeded = settings(derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize("group", [GlobalSettings, PoolSettings])
def test_attributes_are_named_after_their_directives(group):
    attributes = {field.name for field in dataclasses.fields(group)} - {"name", "from_file"}
    assert attributes == {declared.attribute for declared in directives_of(group).values()}


@pytest.mark.parametrize("group", [GlobalSettings, PoolSettings])
def test_defaults_survive_json(group):
    assert msgspec.json.decode(msgspec.json.encode(group()), type=group) == group()


def test_the_reference_page_is_current():
    page = Path(__file__).parents[2] / "docs" / "settings.md"
    assert page.read_text() == reference(), "run python -m fpm.config.reference > docs/settings.md"


def test_workers_load_neither_click_nor_the_grammar():
    code = "import sys, fpm.config.settings; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"click", "fpm.config.load", "fpm.config.syntax"} & set(loaded)


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("timeout", "90", 90.0),
        ("timeout", "500ms", 0.5),
        ("timeout", "1.5 M", 90.0),
        ("timeout", "1d", 86400.0),
        ("pm.max_memory", "512m", 512 << 20),
        ("pm.max_memory", "1.5GiB", 3 << 29),
        ("listen.mode", "0666", 0o666),
        ("listen.mode", "660", 0o660),
        ("rlimit_core", "unlimited", -1),
        ("rlimit_core", "0", 0),
        ("rlimit_files", "0", None),
        ("process.priority", "0", 0),
        ("process.priority", "-19", -19),
        ("log_level", "WARN", "warning"),
        ("preload", "off", "no"),
        ("lifespan", "yes", "on"),
        ("clear_env", "Off", False),
        ("user", "0", "0"),
        ("root_path", "/shop/", "/shop"),
        ("root_path", "/", ""),
        ("access.log", "-", "/dev/stdout"),
        ("access.log", "/dev/stderr", "/dev/stderr"),
        ("access.log", "off", ""),
        ("access.log", "./log//a", "/base/log/a"),
        ("access.log", "../a", "/base/../a"),
        ("error_log", "syslog", "syslog"),
        ("admin.token", "off", "off"),
        ("admin.listen", "http://127.0.0.1:9", Address("tcp", "127.0.0.1", 9)),
        ("trusted_proxies", "10.0.0.0/8, ::1,UNIX *", ("10.0.0.0/8", "::1", "unix", "*")),
        ("trusted_scheme_proxies", "none", ()),
        ("app", "src/my-site/main.py:make('a:b')", "src/my-site/main.py:make('a:b')"),
    ],
)
def test_good_values(name, text, value):
    assert ALL_DIRECTIVES[name].parse(text, "/base") == value


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("timeout", "1h30m", "a time such as"),
        ("timeout", "-1", "a time such as"),
        ("timeout", "nan", "a time such as"),
        ("timeout", "9999999999d", "at most"),
        ("pm.max_memory", "1.024", "a size such as"),
        ("pm.max_children", "0", "1 or more"),
        ("pm.max_requests", "1,000", "whole number"),
        ("pm.max_requests", "9" * 12, "from 0 to"),
        ("process.priority", "21", "from -19 to 20"),
        ("listen.mode", "0680", "octal"),
        ("pm", "dinamic", "static, dynamic, ondemand or adaptive"),
        ("clear_env", "maybe", "yes or no"),
        ("ping.path", "ping", "a path such as"),
        ("trusted_proxies", "10.0.0.1/8", "IP address"),
        ("listen.allowed_clients", "unix", "IP address"),
        ("hook.after_fork", "hooks", "module:function"),
        ("access.format", "common", "combined, json"),
        ("listen", "localhost", "host:port"),
        ("listen", "ftp://host:21", "host:port"),
        ("listen", "::1:80", "host:port"),
        ("listen", "70000", "0 to 65535"),
        ("listen", "127.0.0.256:80", "IPv4"),
        ("listen", "[nope]:80", "IPv6"),
        ("listen", "https://host:443", "TLS"),
        ("listen", "/" + "x" * 107, "107 bytes"),
    ],
)
def test_bad_values(name, text, cause):
    with pytest.raises(ValueError, match=cause):
        ALL_DIRECTIVES[name].parse(text)


@pytest.mark.parametrize(
    ("text", "listen"),
    [
        ("9000", Listen(Address("tcp", port=9000))),
        (":0", Listen(Address("tcp"))),
        ("*:80", Listen(Address("tcp", port=80))),
        ("localhost:80", Listen(Address("tcp", "localhost", 80))),
        ("[0::1]:80", Listen(Address("tcp", "::1", 80))),
        ("/run/a", Listen(Address("unix", path="/run/a"))),
        ("a.sock", Listen(Address("unix", path="a.sock"))),
        ("unix:a", Listen(Address("unix", path="a"))),
        ("unix:///run/a", Listen(Address("unix", path="/run/a"))),
        ("fd://3", Listen(Address("fd", fd=3))),
        ("fastcgi://0.0.0.0:9", Listen(Address("tcp", "0.0.0.0", 9), "fastcgi")),
        ("uwsgi:///run/a", Listen(Address("unix", path="/run/a"), "uwsgi")),
        ("http://fd://3", Listen(Address("fd", fd=3), "http")),
    ],
)
def test_addresses(text, listen):
    assert parse_listen(text) == listen
    assert parse_listen(str(listen)) == listen


@seeded
@given(st.integers(0, 10**9), st.integers(0, 1 << 45))
def test_times_and_sizes_read_back_as_shown(milliseconds, size):
    assert TIME.parse(TIME.show(milliseconds / 1000)) == milliseconds / 1000
    assert SIZE.parse(SIZE.show(size)) == size


def test_access_format_tokens():
    assert parse_access_format("100%% %{Milli}d%{%H:%M}t [%{HTTP_HOST}e]%s") == [
        "100% ",
        Placeholder("d", "milli"),
        Placeholder("t", "%H:%M"),
        " [",
        Placeholder("e", "HTTP_HOST"),
        "]",
        Placeholder("s"),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("%z", "unknown placeholder '%z'"),
        ("100%", "unknown placeholder"),
        ("%e", "needs a name"),
        ("%{x}s", "takes no argument"),
        ("%{hours}d", "unknown unit"),
        ("%{open", "no closing"),
    ],
)
def test_bad_access_formats(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_access_format(text)
