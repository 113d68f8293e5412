import pytest

from rotator import RotatingClient
from tests.threaded import threaded_provider


@pytest.fixture
def upstream():
    with threaded_provider() as provider:
        yield provider


@pytest.fixture
def client(upstream):
    with RotatingClient(api_keys={"mock": "a"}, api_bases={"mock": upstream.url}) as client:
        yield client
