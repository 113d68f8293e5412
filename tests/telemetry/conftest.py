import pytest

from rotator.alerts import watch, webhook
from tests.telemetry.receivers import Receiver


@pytest.fixture
async def hook(stack, monkeypatch):
    for name, seconds in {"LOOK_EVERY": 0.02, "LONGEST_PAUSE": 0.02, "STORE_GRACE": 0.1, "ELDER_SETTLES": 0.8}.items():
        monkeypatch.setattr(watch, name, seconds)
    monkeypatch.setattr(webhook, "PAUSES", (0.01, 0.01))
    return await Receiver().start(stack)


@pytest.fixture
async def collector(stack):
    return await Receiver().start(stack)
