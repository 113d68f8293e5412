"""Aliases that are globs, name one another or have weights."""

import json
from collections import Counter

import pytest

from rotator import ConfigError, RotatingClient
from rotator.routing.snapshot import Snapshot
from tests.provider import error


@pytest.fixture
def with_aliases(serve):
    return lambda aliases, **variables: serve(ROTATOR_ALIASES=json.dumps(aliases), **variables)


async def served_by(proxy, provider, model, **options):
    answer = await proxy.chat(model, **options)
    return provider.calls[-1].body["model"] if answer.status == 200 else answer.status


async def test_a_name_goes_to_the_closest_alias_and_the_star_takes_only_what_is_left(with_aliases, provider):
    aliases = {
        "*": "mock/rest",
        "claude-*": "big",
        "claude-haiku-*": "mock/small",
        "claude-x": "mock/x",
        "big": "mock/b",
    }
    proxy = await with_aliases(aliases)
    expected = {
        "claude-opus-5": "b",
        "claude-haiku-5": "small",
        "claude-x": "x",
        "mock/claude-y": "claude-y",
        "m": "m",  # which the provider lists
        "gpt-9": "rest",
        "openai/gpt-9": "rest",
    }
    assert {model: await served_by(proxy, provider, model) for model in expected} == expected
    assert [row["id"] for row in (await proxy.get("/v1/models")).json["data"][:3]] == ["claude-x", "big", "mock/m"]
    assert (await proxy.get("/v1/models/claude-opus-5")).json["owned_by"] == "rotator"
    await proxy.embed("x", "other-embedder")
    assert provider.calls[-1].body["model"] == "other-embedder"


async def test_a_glob_opens_nothing_that_a_client_may_not_use(with_aliases, provider):
    clients = {"app": {"key": "k", "models": ["*-mini", "claude-haiku-*"]}}
    proxy = await with_aliases({"*": "mock/dear", "claude-*": "mock/c"}, ROTATOR_CLIENTS=json.dumps(clients))
    expected = {"claude-haiku-5": "c", "claude-mini": 403, "x-mini": 403}
    assert {model: await served_by(proxy, provider, model, key="k") for model in expected} == expected
    assert (await proxy.get("/v1/models/x-mini", key="k")).status == 404


async def test_the_default_model_header_takes_built_in_names_only(with_aliases, provider):
    proxy, header = await with_aliases({"fast": "mock/f"}), {"x-rotator-default-model": "fast"}
    assert [await served_by(proxy, provider, model, headers=header) for model in ("m", "mock/m")] == ["f", "m"]


def test_weights_share_out_conversations_and_each_stays_where_it_is():
    written = {"mix": {"pair": 3, "a/light": 1, "a/spare": 0}, "pair": ["a/first", "a/second"]}
    client = RotatingClient(api_bases={"a": "http://a.test"}, aliases=written)
    aliases = Snapshot(client.settings).aliases

    def order(seed):
        return " ".join(entry.removeprefix("a/") for entry in aliases.drawn(aliases.by_name["mix"], str(seed)))

    counts = Counter(map(order, range(4000)))
    assert set(counts) == {"first second light spare", "light first second spare"}
    assert counts["light first second spare"] == pytest.approx(1000, abs=80)


async def test_a_weighted_alias_spreads_requests_and_still_fails_over(with_aliases, provider):
    proxy = await with_aliases({"mix": {"mock/x": 1, "mock/y": 1, "mock/spare": 0}})
    asked = [[{"role": "user", "content": str(number)}] for number in range(30)]
    assert {await served_by(proxy, provider, "mix", messages=messages) for messages in asked} == {"x", "y"}

    async def only_spare(call):
        return None if call.body["model"] == "spare" else await error(404, "No model", code="model_not_found")(call)

    provider.script["*"] = only_spare
    assert await served_by(proxy, provider, "mix") == "spare"


@pytest.mark.parametrize(
    ("aliases", "said"),
    [
        ({"a": ["b"], "b": ["x/m", "c"], "c": {"a": 1}}, "cycle: 'a' > 'b' > 'c' > 'a'"),
        ({"a": ["a"]}, "cycle: 'a' > 'a'"),
        ({"a": ["typo"]}, "or name another alias"),
        ({"a": {"x/m": -1}}, "greater than or equal to 0"),
        ({str(n): [str(n + 1)] for n in range(2000)} | {"2000": ["x/m"]}, "at most 16"),
    ],
)
def test_an_alias_that_leads_nowhere_is_a_clear_error(aliases, said):
    with pytest.raises(ConfigError, match=said):
        RotatingClient(aliases=aliases)
