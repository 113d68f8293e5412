"""What the first release stored opens whole. record.py says how the fixtures were made."""

import json
import shutil

import numpy as np
import pytest
from redis import Redis

from rotator import RotatingClient
from tests import tiny_model
from tests.formats.record import CLIENT_KEY, EMBED, EMBED_LOCALLY, FIXTURES, TEXTS, configure, variables
from tests.formats.support import as_if_just_written, load_redis
from tests.provider import REVOKED, vector

RECORDED = json.loads((FIXTURES / "recorded.json").read_text())


@pytest.fixture(autouse=True)
def still_revoked(provider):
    provider.script = {"b": REVOKED}


async def assert_carries_on(proxy, provider):
    # `d` has made the three requests that it may make in a day.
    assert await proxy.states() == {"a": "cooling", "b": "set_aside", "c": "paused", "d": "cooling"}
    usage = (await proxy.get("/admin/usage")).json["usage"]
    counts = [
        (row["client"], row["model"], row["requests"], row["input_tokens"], row["output_tokens"]) for row in usage
    ]
    assert counts == [("app", "mock/m", 2, 14, 6), ("default", "mock/m", 1, 7, 3)]
    assert set(provider.keys()) <= {"b"}  # it may have been due for a probe
    # The client has used 20 of its 45 tokens for the day, which leaves room for one request's estimate.
    assert [(await proxy.chat("mock/other", key=CLIENT_KEY)).status for _ in range(2)] == [200, 429]


async def test_state_json(serve, provider, tmp_path):
    (tmp_path / "state.json").write_text(written := as_if_just_written("state.json", RECORDED["time"]))
    proxy = await serve("", **variables(provider), ROTATOR_STATE_DIR=tmp_path)
    assert (await proxy.chat()).status == 429
    await assert_carries_on(proxy, provider)
    assert (tmp_path / "state.json").read_text() == written


async def test_redis_keys(serve, provider, redis):
    with Redis.from_url(redis.url) as raw:
        load_redis(raw, as_if_just_written("redis.json", RECORDED["time"]))
    proxy = await serve("", **variables(provider), REDIS_URL=redis.url)
    overview = (await proxy.get("/admin/overview")).json
    assert sum(point["requests"] for point in overview["series"]) == 3
    assert (await proxy.chat()).status == 429
    await assert_carries_on(proxy, provider)
    follow_up = {"model": "mock/third", "input": "more", "previous_response_id": RECORDED["response"]}
    for _ in range(2):  # `a` is free for this model too
        assert (await proxy.post("/v1/responses", follow_up)).headers["x-rotator-key"] == "mock-d"


def test_rotator_toml_and_variables(tmp_path):
    def assert_holds(ours, theirs):
        """Settings may have been added since."""
        if not isinstance(theirs, dict):
            assert ours == theirs
            return
        for name, value in theirs.items():
            assert_holds(ours[name], value)

    def plain(value):
        return value.get_secret_value() if hasattr(value, "get_secret_value") else str(value)

    configure(tmp_path)
    settings = json.loads(json.dumps(RotatingClient.from_env().settings.model_dump(), default=plain))
    assert_holds(settings, json.loads((FIXTURES / "settings.json").read_text()))


async def test_an_unfinished_embedding_job(command, provider, tmp_path):
    for name in ("v.npy.partial", "v.npy.progress"):
        shutil.copy(FIXTURES / name, tmp_path)
    (tmp_path / "in.txt").write_text("\n".join(TEXTS) + "\n")
    job = await command(*EMBED, MOCK_API_BASE=provider.url, MOCK_API_KEY="a")
    assert await job.wait() == 0, job.output
    np.testing.assert_array_equal(np.load(tmp_path / "v.npy"), [vector(text, 4) for text in TEXTS])
    assert sorted(text for call in provider.calls for text in call.inputs) == TEXTS[32:]


async def test_a_models_listing(command, provider, tmp_path):
    home = tmp_path / "hub/models--org--tiny"
    tiny_model.build(home / "snapshots" / ("a" * 40), pooling={})
    shutil.copy(FIXTURES / "rotator-listing-v1.json", home)
    (tmp_path / "in.txt").write_text("red cat\n")
    job = await command(*EMBED_LOCALLY, HF_HOME=tmp_path, HF_ENDPOINT=provider.root, ROTATOR_LOCAL_MODELS="org/tiny")
    assert await job.wait() == 0, job.output
    np.testing.assert_allclose(np.load(tmp_path / "v.npy"), [tiny_model.expected("red cat")], atol=1e-5)
    assert [call.path for call in provider.calls if "org/tiny" in call.path] == []  # the hub was not asked
