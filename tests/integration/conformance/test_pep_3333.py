"""What PEP 3333 asks of a server, beyond the rules that ASGI shares."""

import gzip
import random

import pytest

from tests.apps.specimen import SECRET
from tests.harness.clients import CutResponse, connect
from tests.integration.conformance.pairings import WSGI, act, answer, notes_in, over, read_until

pytestmark = over(gateways=WSGI)

CONTENT = random.Random(0).randbytes(200_000)


def test_the_environ_has_what_is_required(pairing):
    seen = pairing.sees("POST", "/%FF?\xff", b"x", {"Content-Type": "a/b", "Proxy": "elsewhere"})
    environ = seen["native"]

    assert seen["is_plain_dict"]
    for key, value in environ.items():
        assert "." in key or (type(value) is str and value.encode("latin-1") is not None)
    assert environ["SERVER_NAME"] and environ["SERVER_PORT"].isdigit()
    assert environ["SERVER_PROTOCOL"] == "HTTP/1.1"
    assert (environ["CONTENT_TYPE"], environ["CONTENT_LENGTH"]) == ("a/b", "1")
    assert not {"HTTP_CONTENT_TYPE", "HTTP_CONTENT_LENGTH", "HTTP_PROXY"} & set(environ)
    assert environ["wsgi.version"] == (1, 0)
    assert environ["wsgi.multithread"] is (pairing.gateway == "threads")
    assert (environ["wsgi.multiprocess"], environ["wsgi.run_once"]) == (True, False)


def test_a_unix_socket_takes_its_server_name_from_the_host(pairing):
    with connect(pairing.server.address) as client:
        for host, named in [("a.test:81", ("a.test", "81")), ("", ("localhost", "80"))]:
            environ = answer(client.get(headers={"Host": host}))["native"]
            assert (environ["SERVER_NAME"], environ["SERVER_PORT"]) == named


def test_wsgiref_validate_finds_nothing(pairing, proxied):
    with pairing.logging_no_failure():
        for way in (pairing, proxied):
            for body in (b"", b"small", bytes(300_000)):
                headers = act("validated", act="digest")
                assert way.sees("POST", "/a%20b?c", body, headers)[0] == len(body)
            for method in ("GET", "HEAD"):
                assert way.do("validated", method, act="respond", steps=[b"a", b"b"]).status == 200
    assert "garbage collected without being closed" not in pairing.server.log


@pytest.mark.parametrize("tail", [b"", b"x" * 300_000], ids=["memory", "disk"])
def test_the_input_reads_as_a_file_does(pairing, tail):
    reads = pairing.sees("POST", "/", b"one\ntwo\nthree\nfour" + tail, act("read_in_ways"))
    assert reads == [b"on", b"e\n", b"tw", b"o\n", [b"three\n"], b"four" + tail, b"", b""]


def test_the_error_stream_goes_to_the_log(pairing):
    word = pairing.file().name
    assert pairing.do("write_errors", word=word).status == 200
    pairing.server.wait_for_log(f"(?s){word} one .*{word} two")


def test_write_sends_at_once_and_before_the_iterable(pairing):
    gate = pairing.file()
    with pairing.connect() as client:
        client.send(headers=act("use_write", wait=gate.name))
        try:
            client.unread = read_until(client, b"written,")
        finally:
            gate.touch()
        assert client.receive().body == b"written,returned"


def test_start_response_may_come_in_an_iteration(pairing):
    response = pairing.do("start_late")
    assert (response.status, response.body) == (201, b"late")


def test_exc_info_replaces_a_head_that_has_not_gone(pairing):
    response = pairing.do("change_mind", first=b"")
    assert (response.status, response.header("x-first"), response.body) == (503, None, b"sorry")


def test_exc_info_is_raised_again_once_the_head_has_gone(pairing):
    with pairing.logging(f"RuntimeError: {SECRET}"), pytest.raises(CutResponse):
        pairing.do("change_mind", first=b"begun")


def test_a_second_start_response_is_fatal(pairing):
    with pairing.logging("start_response was called twice"):
        assert pairing.do("start_twice").status == 500


def test_text_in_the_wrong_type_is_fatal(pairing):
    for way in (
        {"whole": "text"},
        {"steps": ["text"]},
        {"status": b"200 OK"},
        {"headers": [("X-A", "\N{SNOWMAN}")]},
        {"headers": [("X-A", 1)]},
        {"headers": [(b"X-A", b"1")]},
    ):
        assert pairing.do("respond", **way).status == 500, way


def test_what_other_servers_put_up_with_is_served(pairing):
    assert pairing.do("respond", headers=[["X-A", "list"]]).header("x-a") == "list"
    assert pairing.do("respond", status="404").status == 404


@pytest.mark.parametrize("steps", [[], [b"body"], [("fail",)], ["text"]], ids=repr)
def test_close_is_called_once_however_the_response_ends(pairing, steps):
    notes = pairing.file()
    pairing.do("respond", steps=steps, notes=notes.name)
    notes_in(notes)
    pairing.request()
    assert notes_in(notes) == ["over"]


@pytest.mark.parametrize("kind", ["plain", "gzip", "memory"])
def test_file_wrapper_sends_from_the_position_up_to_the_length(pairing, kind):
    file = pairing.file(gzip.compress(CONTENT, 1) if kind == "gzip" else CONTENT)
    with pairing.logging_no_failure():
        assert pairing.do("send_file", name=file.name, kind=kind, offset=7).body == CONTENT[7:]
        for length in (0, 10, 100_000):
            headers = [("Content-Length", str(length))]
            response = pairing.do("send_file", name=file.name, kind=kind, offset=7, headers=headers)
            assert response.body == CONTENT[7 : 7 + length]


def test_file_wrapper_closes_the_file(pairing):
    notes = pairing.file()
    assert pairing.do("send_file", name=pairing.file(CONTENT).name, notes=notes.name).body
    assert notes_in(notes) == ["closed"]
