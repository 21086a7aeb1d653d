"""Each target takes any bytes, and raises only if fpm is at fault."""

import contextlib
import ipaddress
import re
import struct
import tempfile
import zlib
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from fpm.config.errors import ConfigError
from fpm.config.load import Sources, dump, load_config
from tests.fuzz.reading import Reader, read_proxied, split
from tests.harness.clients import FastCgiClient, HttpClient, UwsgiClient, fastcgi_record

# As in a worker, a wire outlives its inputs, so a fault may need those before it to show.
reader = cache(Reader)


class Target(NamedTuple):
    check: Callable[[bytes], None]
    seeds: list[bytes]


def _in_pieces(data):
    checksum = zlib.crc32(data)
    return split(data, [checksum, checksum >> 8, checksum >> 16, len(data) - 1])


def assert_same_reading(one, other):
    """A refusal may have either status where a request has two faults."""
    assert [each if type(each) is not int else "refused" for each in one] == [
        each if type(each) is not int else "refused" for each in other
    ]


@cache
def _veterans(protocol):
    """For each seed, a wire that has read it often enough to expect it."""
    veterans = [(Reader(protocol), seed) for seed in TARGETS[protocol].seeds]
    for veteran, seed in veterans:
        veteran.read([seed] * 600)
    return veterans


def check_wire(protocol, data):
    expected = Reader(protocol, "h11").read([data])
    assert_same_reading(reader(protocol).read(_in_pieces(data)), expected)
    veteran, seed = min(_veterans(protocol), key=lambda each: abs(len(each[1]) - len(data)))
    veteran.read([seed])
    assert_same_reading(veteran.read([data]), expected)
    _check_next_clients(protocol)


def _check_next_clients(protocol):
    """No input may leave the wire, which all connections share, in a state that harms others."""
    for request in (TARGETS[protocol].seeds[2], TARGETS[protocol].seeds[0]):
        assert reader(protocol).read([request]) == _first_reading(protocol, request)


@cache
def _first_reading(protocol, request):
    return Reader(protocol).read([request])


def check_chunks(data):
    check_wire("http", CHUNKED_HEAD + data)


def check_proxy(data):
    outcome = read_proxied(split(data, []))
    assert outcome == read_proxied(_in_pieces(data))
    if isinstance(outcome, tuple):
        origin, size = outcome
        assert 0 < size <= len(data)
        assert ipaddress.ip_address(origin.client_host) and int(origin.client_port) < 65536


@cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="fpm-fuzz-")


def check_pool_file(data):
    if re.search(rb"(?is)include.*(/|\.\.)", data):
        return  # which keeps it from reading the machine's files
    folder = _folder().name
    Path(folder, "fpm.conf").write_bytes(data)
    with contextlib.suppress(ConfigError):
        dump(load_config(Sources("fpm.conf", "app", environ={"SET": "1"}, cwd=folder)))


def _requests(encode):
    browser = {"Cookie": "a=1", "Accept": "*/*", "X-Forwarded-For": "192.0.2.1, [::1]:80"}
    return [
        encode(),
        encode("GET", "/a/%C3%B6?b=c", headers=browser | {"X-Forwarded-Proto": "https"}),
        encode("POST", "/form", b"a=b", {"Content-Type": "a/b", "Expect": "100-continue"}),
        encode("PUT", "/", b"body", {"X": "x" * 200}) + encode("HEAD"),
    ]


CHUNKED_HEAD = b"POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n"
_CHUNKS = [b"0\r\n\r\n", b'1;a="b"\r\nx\r\n0A\r\n0123456789\r\n0\r\nTrailer: 1\r\n\r\n']
_PHP = {"SCRIPT_NAME": "/a/index.php", "PATH_INFO": "", "DOCUMENT_URI": "/a/", "HTTPS": "on"}
_PROXY_2 = b"\r\n\r\n\0\r\nQUIT\n"
_POOL = b"""[global]
log_level = warning ; a comment
[a]
listen = unix:$pool.sock
listen.allowed_clients = 127.0.0.1, ::1/128
pm = dynamic
pm.max_children = ${SET:-5}
pm.min_spare_servers = 1
pm.max_spare_servers = 1
env[A] = "a \\" ${B}" 'c'
access.log = log
access.format = "%R %{mili}d %{X}e"
request.max_body = 1M
warmup[] = http://a/b
include = *.inc
"""

TARGETS = {
    "http": Target(
        partial(check_wire, "http"),
        [
            *_requests(HttpClient.encode),
            CHUNKED_HEAD + _CHUNKS[1],
            b"\r\nOPTIONS * HTTP/1.0\r\nConnection: keep-alive\r\n\r\n",
            b"GET http://a:1/b HTTP/1.1\r\nHost: c\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n\r\n",
        ],
    ),
    "chunks": Target(check_chunks, _CHUNKS),
    "fastcgi": Target(
        partial(check_wire, "fastcgi"),
        [
            *_requests(FastCgiClient.encode),
            FastCgiClient.encode("GET", "/a/../b//%41", variables=_PHP),
            fastcgi_record(9, b"\x0f\x00FCGI_MPXS_CONNS", 0) + FastCgiClient.encode(),
        ],
    ),
    "uwsgi": Target(
        partial(check_wire, "uwsgi"),
        [*_requests(UwsgiClient.encode), UwsgiClient.encode("GET", "/a/b", variables=_PHP)],
    ),
    "proxy": Target(
        check_proxy,
        [
            b"PROXY TCP4 192.0.2.1 192.0.2.2 1 65535\r\nGET",
            b"PROXY TCP6 2001:db8::1 ::ffff:192.0.2.2 1 2\r\n",
            b"PROXY UNKNOWN a\r\n",
            _PROXY_2 + b"\x20\0\0\0",
            _PROXY_2 + struct.pack("!BBH", 0x21, 0x11, 15) + bytes(range(16)),
            _PROXY_2 + struct.pack("!BBH", 0x21, 0x21, 36) + bytes(range(36)),
        ],
    ),
    "pool_files": Target(
        check_pool_file, [_POOL, b"[www]\nlisten=[::1]:9000\npm=static\npm.max_children=2\n"]
    ),
}
