import pytest

from fpm.config.settings import PoolSettings
from fpm.wire.protocols import Protocols
from fpm.wire.request import Origin
from fpm.wire.stencil import SIGHTINGS_TO_COMPILE, no_stencil
from tests.harness.clients import CLIENTS

HEADERS = {"Accept": "*/*", "X-Role": "guest"}


def practised(protocol, **settings):
    """A reader that has seen one layout often enough to expect it."""
    wire = Protocols(PoolSettings(**settings)).choose(protocol, b" ")

    def read(**request):
        return wire.parse(CLIENTS[protocol].encode(**request), Origin("", "", "", ""))

    for number in range(SIGHTINGS_TO_COMPILE):
        read(target=f"/{number}", headers=HEADERS)
    return read


@pytest.mark.parametrize("protocol", CLIENTS)
@pytest.mark.parametrize("accept", ["a", "a" * 127, "a" * 128, "é" * 600])
def test_a_recurring_layout_no_longer_goes_to_the_parser(protocol, accept):
    read = practised(protocol)
    layout = read(target="/", headers=HEADERS).layout
    sightings = layout.sightings

    request = read(target="/new", headers=HEADERS | {"Accept": accept})

    assert layout.stencil is not no_stencil
    assert (request.layout, layout.sightings) == (layout, sightings)
    assert (request.path, request.header("accept")) == ("/new", accept)


def test_h11_reads_every_head():
    assert practised("http", http_parser="h11")(headers=HEADERS).layout.stencil is no_stencil


@pytest.mark.parametrize(
    ("protocol", "pair"),
    [("fastcgi", "\x0b\x05HTTP_X_ROLEadmin"), ("uwsgi", "\x0b\x00HTTP_X_ROLE\x05\x00admin")],
)
def test_a_value_cannot_pass_for_the_next_variable(protocol, pair):
    request = practised(protocol)(target="/", headers={"Accept": f"*/*{pair}"})

    assert request.header("x-role") is None
    assert request.header("accept") == f"*/*{pair}"


@pytest.mark.parametrize("protocol", ["fastcgi", "uwsgi"])
def test_a_variable_that_seemed_constant_may_change(protocol):
    read = practised(protocol)

    for number in range(3 * SIGHTINGS_TO_COMPILE):
        client = f"192.0.2.{number % 3}"
        request = read(target="/", headers=HEADERS, variables={"REMOTE_ADDR": client})
        assert request.origin.client_host == client
