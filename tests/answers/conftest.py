import pytest

from tests.answers.callers import with_every_sdk
from tests.api.agents import WIRES


@pytest.fixture
def serve_wire(serve, stack):
    """A proxy whose provider `mock` speaks only one dialect."""

    async def start(wire, keys="a b", **variables):
        return with_every_sdk(await serve(keys, MOCK_WIRE=WIRES[wire], **variables), stack)

    return start
