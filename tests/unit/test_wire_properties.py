"""Seeded properties of the wire protocols. FPM_EXAMPLES=5000 makes a longer run."""

import os
import random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.fuzz.reading import Reader, read_proxied, split
from tests.fuzz.targets import CHUNKED_HEAD, TARGETS, assert_same_reading, reader
from tests.harness.clients import CLIENTS

EXAMPLES = int(os.environ.get("FPM_EXAMPLES", 60))
seeded = settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=EXAMPLES,
    suppress_health_check=list(HealthCheck),
)
WIRES = [("http", "httptools"), ("http", "h11"), ("fastcgi",), ("uwsgi",)]
every_wire = pytest.mark.parametrize("wire", WIRES, ids="-".join)

DELIMITERS = b"\0\t\n\x0b\r ,:;%?#/_-0aA\x7f\x80\xff"
BROWSER = {
    "Host": "a.test",
    "Connection": "keep-alive",
    "Cookie": "id=1",
    "X-Forwarded-For": "192.0.2.1",
    "X-Forwarded-Proto": "https",
    "Accept": "*/*",
}

cuts = st.lists(st.integers(0, 5000), max_size=8)
words = st.text("ab1%2F.~\xe9", max_size=8)
requests = st.tuples(
    st.sampled_from(["GET", "POST", "HEAD", "PROPFIND", "MADE-UP"]),
    st.builds("/{}?{}".format, words, words),
    st.binary(max_size=40) | st.just(b"\r\n0\r\n\r\nGET / HTTP/1.1\r\n\r\n"),
    st.lists(st.tuples(st.sampled_from(["A", "a", "X_B", "X-B", "Cookie"]), words), max_size=4),
)
odd_lines = st.builds(
    "{}{}{}{}{}".format,
    st.sampled_from(["Host", "Content-Length", "Transfer-Encoding", "Connection", "Upgrade", "X"]),
    st.sampled_from([":", ": ", ":\t ", " :"]),
    st.sampled_from(["", "0", "1", "01", "1,1", "chunked", "CHUNKED", "a, chunked", "upgrade"]),
    st.sampled_from(["", "", " ", "\t", ",", "\x0c", "\xa0"]),
    st.sampled_from(["\r\n", "\r\n", "\r\n", "\n", "\r\n "]),
)


@every_wire
@seeded
@given(sent=st.lists(requests, min_size=1, max_size=3), cuts=cuts)
def test_requests_read_the_same_wherever_they_are_split(wire, sent, cuts):
    data = b"".join(CLIENTS[wire[0]].encode(*request) for request in sent)
    whole = reader(*wire).read([data])

    assert [(view["scope"]["method"], view["body"]) for view in whole] == [
        (method, body) for method, _, body, _ in sent
    ]
    assert reader(*wire).read(split(data, cuts)) == whole


@every_wire
def test_the_fuzz_seeds_read_the_same_split_at_any_byte_or_at_all(wire):
    for data in TARGETS[wire[0]].seeds:
        whole = reader(*wire).read([data])
        assert isinstance(whole[-1], dict)
        for cuts in [range(len(data)), *([cut] for cut in range(len(data)))]:
            assert reader(*wire).read(split(data, cuts)) == whole


@seeded
@given(pieces=st.lists(st.binary(min_size=1, max_size=40), max_size=5), cuts=cuts)
def test_chunks_read_the_same_wherever_they_are_split(pieces, cuts):
    body = b"".join(b"%X;a=b\r\n%b\r\n" % (len(piece), piece) for piece in pieces)
    data = (CHUNKED_HEAD + body + b"0\r\nA: b\r\n\r\n") * 2
    views = reader("http").read(split(data, cuts))
    assert [view["body"] for view in views] == [b"".join(pieces)] * 2


def test_a_proxy_header_reads_the_same_split_at_any_byte():
    for data in TARGETS["proxy"].seeds:
        whole = read_proxied([data])
        assert isinstance(whole, tuple)
        assert read_proxied(split(data, range(len(data)))) == whole


@settings(seeded, max_examples=EXAMPLES * 8)
@given(version=st.sampled_from(["1.0", "1.1"]), lines=st.lists(odd_lines, max_size=3), cuts=cuts)
def test_the_parsers_agree_on_odd_framing(version, lines, cuts):
    data = f"POST / HTTP/{version}\r\nHost: a\r\n{''.join(lines)}\r\n0\r\n\r\n".encode("latin-1")
    expected = reader("http", "h11").read([data])
    assert reader("http").read([data]) == expected
    assert_same_reading(reader("http").read(split(data, cuts)), expected)


def variants(data, alphabet):
    """The data with each byte in turn changed, dropped, or given a neighbour."""
    for at in range(len(data)):
        yield data[:at] + data[at + 1 :]
        for byte in alphabet:
            yield data[:at] + bytes([byte]) + data[at + 1 :]
            yield data[:at] + bytes([byte]) + data[at:]


@pytest.mark.parametrize("body", [b"", b"body"], ids=["GET", "POST"])
@pytest.mark.parametrize("protocol", CLIENTS)
def test_what_a_wire_has_read_before_changes_nothing(protocol, body):
    """Whatever it caches or predicts, it agrees with a new wire, which for HTTP uses h11."""

    def usual(number):
        headers = BROWSER | {"Cookie": f"id={number % 3}"}
        target = f"/a/{number % 2}?q={number % 5}"
        return CLIENTS[protocol].encode("POST" if body else "GET", target, body, headers)

    veteran = Reader(protocol)
    expected = [Reader(protocol, "h11").read([usual(number)]) for number in range(30)]
    for number in range(600):
        assert veteran.read([usual(number)]) == expected[number % 30]

    odd = list(variants(usual(0), DELIMITERS))
    chosen = random.Random(0).sample(
        odd, min(len(odd), EXAMPLES * (40 if protocol == "http" else 15))
    )
    for number, data in enumerate(chosen):
        fresh = Reader(protocol, "h11").read([data])
        assert veteran.read([usual(0)]) == expected[0]
        assert veteran.read([data]) == fresh, data
        assert veteran.read([data]) == fresh, data
        assert veteran.read([usual(number)]) == expected[number % 30], data


@pytest.mark.parametrize("parser", ["httptools", "h11"])
@pytest.mark.parametrize("start", [b"\nGET", b"\rGET", b" GET", b"get", b"GeT"])
def test_only_a_token_in_capitals_is_a_method(parser, start):
    assert Reader("http", parser).read([start + b" / HTTP/1.1\r\nHost: a\r\n\r\n"]) == [400]


def test_the_parsers_agree_on_the_case_of_chunked():
    data = CHUNKED_HEAD.replace(b"chunked", b"chunkeD") + b"0\r\n\r\n"
    assert Reader("http").read([data]) == Reader("http", "h11").read([data]) != [400]


def test_a_head_with_two_faults_is_refused_for_either():
    data = b"POST / HTTP/1.1\r\nHost: a b\r\nTransfer-Encoding: , chunked\r\n\r\n"
    for parser in ("httptools", "h11"):
        assert Reader("http", parser).read([data]) in ([400], [501])


@pytest.mark.parametrize("name", TARGETS)
def test_the_fuzz_targets_pass_their_seeds_and_near_misses(name):
    check, seeds = TARGETS[name]
    chance = random.Random(0)
    for seed in seeds:
        odd = list(variants(seed, DELIMITERS))
        for data in [seed, *chance.sample(odd, min(len(odd), EXAMPLES))]:
            check(data)
