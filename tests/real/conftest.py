import pytest

from tests.provider import REVOKED, Provider
from tests.real.programs import running_proxy


@pytest.fixture
async def provider():
    provider = await Provider().start()
    yield provider
    await provider.stop()


@pytest.fixture
async def pool(provider, tmp_path):
    """A proxy whose providers each have a revoked key and a good one. Every test must meet both."""
    provider.script["gone"] = REVOKED
    variables = {"PROXY_API_KEY": "the-key-that-clients-send"}
    for name in ("MOCK", "GEMINI", "OPENAI"):
        variables |= {f"{name}_API_BASE": provider.url, f"{name}_API_KEY_1": "gone", f"{name}_API_KEY_2": "works"}
    async with running_proxy(tmp_path, **variables) as proxy:
        yield proxy
    keys = [call.key for call in provider.calls if not call.path.endswith("/models")]
    assert keys[0] == "gone" and set(keys[1:]) == {"works"}, keys
