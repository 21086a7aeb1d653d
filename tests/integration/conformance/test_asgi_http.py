"""What ASGI's HTTP spec (2.5) asks of a server, beyond the rules that WSGI shares."""

import pytest

from tests.harness.clients import CutResponse, connect
from tests.integration.conformance.pairings import act, answer, notes_in, over, read_until

pytestmark = over(gateways=["asgi"])

START = {"type": "http.response.start", "status": 200}
MORE = {"type": "http.response.body", "body": b"more", "more_body": True}
END = {"type": "http.response.body"}
RECEIVE = None


def test_the_scope_has_what_is_required(pairing):
    scope = pairing.sees("GET", "/a%2Fb?c=%2F", headers={"X-Mixed-Case": "Value"})["native"]

    assert (scope["type"], scope["http_version"]) == ("http", "1.1")
    assert scope["asgi"] == {"version": "3.0", "spec_version": "2.3"}
    assert (scope["path"], scope["raw_path"]) == ("/a/b", b"/a%2Fb")
    assert (scope["query_string"], scope["root_path"]) == (b"c=%2F", "")
    assert [*map(tuple, scope["headers"])] == [(b"host", b"localhost"), (b"x-mixed-case", b"Value")]
    for end in (scope["client"], scope["server"]):
        assert [type(part) for part in end] == [str, int]


def test_a_unix_socket_has_a_path_and_no_client(pairing):
    with connect(pairing.server.address) as client:
        scope = answer(client.get())["native"]
    assert scope["client"] is None
    assert tuple(scope["server"]) == (pairing.server.address.removeprefix("unix:"), None)


def test_repeated_headers_stay_apart(proxied, pairing):
    scope = proxied.sees(headers=[("X-A", "1"), ("X-B", "2"), ("X-A", "3")])["native"]
    assert [value for name, value in scope["headers"] if name == b"x-a"] == [b"1", b"3"]


def test_optional_keys_may_be_missing_and_unknown_ones_present(pairing):
    response = pairing.do("events", events=[START | {"unknown": 1}, END | {"unknown": 1}])
    assert (response.status, response.body) == (200, b"")


def test_the_body_streams_in_while_the_response_streams_out(pairing):
    with pairing.connect() as client:
        request = client.encode("POST", "/", b"first" + bytes(100_000) + b"last", act("echo"))
        client.socket.sendall(request[:-1000])
        client.unread = read_until(client, b"first")
        client.socket.sendall(request[-1000:])
        assert client.receive().body == b"first" + bytes(100_000) + b"last"


def test_receive_gives_a_disconnect_after_the_response(pairing):
    notes = pairing.file()
    with pairing.connect() as client:
        client.get(headers=act("events", events=[RECEIVE, START, END, RECEIVE], notes=notes.name))
        assert notes_in(notes, 4) == ["http.request", "sent", "sent", "http.disconnect"]


@pytest.mark.parametrize("route", ["direct", "nginx"])
@pytest.mark.parametrize("begun", [[], [START, MORE]], ids=["waiting", "streaming"])
def test_a_client_that_leaves_gives_a_disconnect_and_then_an_oserror(
    pairing, proxied, route, begun
):
    notes = pairing.file()
    events = [RECEIVE, *begun, RECEIVE, MORE if begun else START]
    with pairing.logging_no_failure():
        with (pairing if route == "direct" else proxied).connect() as client:
            client.send(headers=act("events", events=events, notes=notes.name))
            assert notes_in(notes, 1 + len(begun)) == ["http.request", *["sent"] * len(begun)]
        assert notes_in(notes, len(events))[-2:] == ["http.disconnect", "OSError"]


def test_events_after_the_last_are_ignored(pairing):
    notes = pairing.file()
    with pairing.connect() as client:
        headers = act("events", events=[START, MORE, END, MORE, END], notes=notes.name)
        assert client.get(headers=headers).body == b"more"
        assert notes_in(notes, 4)[3] == "sent"
        if client.is_reusable:
            assert answer(client.get("/next"))["path"] == "/next"


def test_an_invalid_event_raises_in_the_app(pairing):
    for events in (
        [MORE],
        [START, START],
        [{"type": "websocket.accept"}],
        [{"type": "http.response.start"}],
        [START | {"status": "200"}],
        [START | {"headers": [("x-a", "text")]}],
        [START, END | {"body": "text"}],
    ):
        notes = pairing.file()
        assert pairing.do("events", events=events, notes=notes.name).status == 500, events
        assert notes_in(notes, len(events))[-1] == "error"


def test_returning_mid_body_looks_cut(pairing):
    with pairing.logging("returned before its response"), pytest.raises(CutResponse):
        pairing.do("events", events=[START, MORE])


def test_pathsend_of_a_missing_file_gives_500(pairing):
    with pairing.logging("FileNotFoundError"):
        assert pairing.do("send_file", name="missing").status == 500
