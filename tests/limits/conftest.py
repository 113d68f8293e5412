"""What the tests of money share. 1,000 tokens of the model `m` cost a cent."""

import pytest

from rotator.replication import link
from rotator.store import counters
from rotator.store import redis as redis_store


@pytest.fixture(params=["sqlite", "redis"])
def shared(request, tmp_path):
    """The variables of a store that every proxy of the test shares."""
    if request.param == "redis":
        return {"REDIS_URL": request.getfixturevalue("redis").url}
    return {"ROTATOR_STATE_DIR": tmp_path / "shared"}


@pytest.fixture
def metered(serve, shared):
    """Starts a proxy whose client `app` has these limits."""

    async def start(keys="a b", variables=(), **limits):
        client = {f"ROTATOR_CLIENTS__APP__{name.upper()}": value for name, value in {"key": "app", **limits}.items()}
        priced = {"ROTATOR_PROVIDERS": '{"mock": {"price": {"input": 10}}}', "ROTATOR_ADMIN_KEY": "admin"}
        proxy = await serve(keys, **priced | client | shared | dict(variables))
        proxy.key = "app"
        return proxy

    return start


@pytest.fixture
def quick_expiry(monkeypatch):
    for module in (counters, redis_store):
        monkeypatch.setattr(module, "RESERVATION_SECONDS", 2)
    monkeypatch.setattr(link, "RENEW_EVERY", 0.1)
