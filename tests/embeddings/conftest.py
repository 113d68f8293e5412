import pytest

from rotator import RotatingClient
from tests.embeddings.checks import right, sent


@pytest.fixture
def file(tmp_path):
    return tmp_path / "state" / "vectors.db"


@pytest.fixture
def start(provider, file):
    def client(**settings):
        return RotatingClient({"mock": "a"}, api_bases={"mock": provider.url}, state_dir=file.parent, **settings)

    return client


@pytest.fixture
def run(start, provider):
    """Start, embed the texts in order, stop, and return those that were paid for."""

    async def run(texts, each=500, model="e", **settings):
        provider.calls.clear()
        async with start(**settings) as client:
            for first in range(0, len(texts), each):
                some = texts[first : first + each]
                assert right(await client.aembedding(model="mock/e", input=some), some, model=model)
        return sent(provider)

    return run
