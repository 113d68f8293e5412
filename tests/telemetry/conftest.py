import pytest

from rotator.alerts import watch, webhook
from tests.telemetry.receivers import Receiver


@pytest.fixture
async def hook(stack, monkeypatch):
    waits = {"STORE_GRACE": 0.1, "PROVISIONAL_WAIT": 0.1, "LEADER_GRACE_SECONDS": 0.8}
    for name, seconds in {"LOOK_EVERY": 0.02, "MAX_PAUSE_SECONDS": 0.02, **waits}.items():
        monkeypatch.setattr(watch, name, seconds)
    monkeypatch.setattr(webhook, "PAUSES", (0.01, 0.01))
    return await Receiver().start(stack)


@pytest.fixture
async def collector(stack):
    return await Receiver().start(stack)
