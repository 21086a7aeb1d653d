import itertools

import pytest

pytest.register_assert_rewrite("tests.integration.conformance.pairings")

from tests.integration.conformance.pairings import GATEWAYS, WIRES, Fleet  # noqa: E402


@pytest.fixture(scope="package")
def fleet():
    with Fleet() as fleet:
        yield fleet


@pytest.fixture(params=list(itertools.product(WIRES, GATEWAYS)), ids="-".join)
def pairing(request, fleet):
    return fleet.pairing(*request.param)


@pytest.fixture
def proxied(fleet, pairing):
    """The same pairing, reached through nginx."""
    return fleet.behind_nginx(pairing)
