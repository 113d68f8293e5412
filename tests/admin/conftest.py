from pathlib import Path

import pytest


@pytest.fixture
def serve_file(serve, provider, tmp_path):
    """A proxy in this process that is configured by keys.env, so that a reload finds what the start did."""

    async def start(text=None, key=None):
        if text is not None:
            Path("keys.env").write_text(f"MOCK_API_BASE={provider.url}\nROTATOR_LOG_FORMAT=off\n{text}")
        proxy = await serve("", MOCK_API_BASE="", ROTATOR_STATE_DIR="")
        proxy.key = key
        return proxy

    return start


@pytest.fixture(params=["sqlite", "redis"])
def shared_store(request, tmp_path):
    """The variables that put proxies on one store."""
    if request.param == "redis":
        return {"REDIS_URL": request.getfixturevalue("redis").url}
    return {"ROTATOR_STATE_DIR": tmp_path / "shared"}
