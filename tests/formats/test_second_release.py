"""What release 0.2 stored opens whole. record_second_release.py says how the fixtures were made."""

import contextlib
import json
import sqlite3

import pytest
from redis import Redis

from tests.formats.record import FIXTURES
from tests.formats.record_second_release import variables
from tests.formats.support import as_if_just_written, load_redis
from tests.provider import REVOKED

RECORDED = json.loads((FIXTURES / "recorded-0.2.json").read_text())


@pytest.mark.parametrize("store", ["sqlite", "redis"])
async def test_cooldowns_clients_budgets_usage_and_history_carry_on(serve, provider, request, tmp_path, store):
    recorded, provider.script = RECORDED[store], {"b": REVOKED}
    if store == "sqlite":
        place = {"ROTATOR_STATE_DIR": tmp_path}
        with contextlib.closing(sqlite3.connect(tmp_path / "state.db")) as stored:
            stored.executescript(as_if_just_written("state-v1.sql", recorded["time"]))
            stored.execute("UPDATE store SET time = 0")
            stored.commit()
    else:
        place = {"REDIS_URL": request.getfixturevalue("redis").url}
        with Redis.from_url(place["REDIS_URL"]) as raw:
            load_redis(raw, as_if_just_written("redis-0.2.json", recorded["time"]))
    proxy = await serve("", **variables(provider), **place)
    await proxy.chat(key=recorded["app"], max_tokens=3)
    assert await proxy.states() == {"a": "cooling", "b": "set_aside", "c": "ready"}
    [client] = (await proxy.get("/admin/clients")).json["clients"]
    assert (client["name"], client["quota"][0]["left"]) == ("app", 0.02)
    [usage] = (await proxy.get("/admin/usage")).json["usage"]
    assert (usage["client"], usage["requests"], usage["cost"]) == ("app", 3, 0.03)
    *_, first = requests = (await proxy.get("/admin/requests")).json["requests"]
    assert [one["cost"] for one in requests] == [pytest.approx(0.01)] * 3
    assert [attempt["outcome"] for attempt in first["attempts"]] == ["rate_limit", "bad_key", "ok"]
    assert (await proxy.chat(key=recorded["gone"])).status == 401
