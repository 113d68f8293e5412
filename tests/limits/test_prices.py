"""Costs, held against the table that they come from."""

import json

import pytest

from rotator.model.usage import Usage
from rotator.providers.bundled import model_row, model_table
from rotator.providers.prices import listed_tariff
from tests.harness import HI
from tests.provider import completion, reply


@pytest.fixture(scope="module")
def table():
    return json.loads(model_table()[0])


def cost(target, *usage, **units):
    price = listed_tariff(*target.split("/", 1)).price
    return price and price.cost(Usage(*usage, **units))


def test_every_row_of_a_provider_is_found_and_read(table):
    rows = {name: row for name, row in table.items() if name.startswith(f"{row.get('litellm_provider')}/")}
    assert len(rows) > 1000
    priced = 0
    for name, row in list(rows.items())[::7]:
        provider, model = name.split("/", 1)
        assert model_row(provider, model) == row or provider.startswith("text-completion"), name
        if row.get("mode") == "chat" and row.get("input_cost_per_token") and "output_cost_per_token" in row:
            expected = 100 * row["input_cost_per_token"] + 10 * row["output_cost_per_token"]
            assert cost(name, 100, 10) == pytest.approx(expected) or "tiered_pricing" in row, name
            priced += 1
    assert priced > 100


def test_a_long_prompt_makes_the_whole_call_dearer():
    assert cost("gemini/gemini-2.5-pro", 400_000, 10_000) == pytest.approx(1.15)
    assert cost("gemini/gemini-2.5-pro", 200_000, 10_000) == pytest.approx(0.35)
    assert cost("dashscope/qwen-flash", 300_000) > 2 * cost("dashscope/qwen-flash", 200_000)


def test_cache_reads_and_writes_have_their_own_rates(table):
    row = table["claude-sonnet-4-5"]
    names = ["input_cost_per_token", "cache_read_input_token_cost", "cache_creation_input_token_cost"]
    fresh, read, written = (row[name] for name in names)
    assert read < fresh < written
    expected = 100 * fresh + 200 * read + 700 * written
    assert cost("anthropic/claude-sonnet-4-5", 1000, 0, 200, 700) == pytest.approx(expected)


@pytest.mark.parametrize(
    "target", ["bedrock/amazon.nova-pro-v1:0", "vertex_ai/gemini-2.5-pro", "cohere/command-a-03-2025"]
)
def test_rows_filed_under_a_family_belong_to_its_provider(target):
    assert cost(target, 1000, 1000) > 0


@pytest.mark.parametrize("target", ["openai/whisper-1", "openai/no-such-model", "openai/sample_spec", "groq/gpt-4o"])
def test_a_price_that_cannot_be_applied_is_unknown_and_not_zero(target):
    assert cost(target, 10, units=1) is None


async def test_images_speech_and_searches_are_priced_by_their_own_units(serve, provider):
    provider.script = {"*": reply({"data": [], "results": []})}
    proxy = await serve(**{f"{name}_API_BASE": provider.url for name in ("OPENAI", "XAI", "COHERE")})
    await proxy.post("/v1/images/generations", {"model": "xai/grok-imagine-image", "prompt": "a cat", "n": 3})
    await proxy.post("/v1/audio/speech", {"model": "openai/tts-1", "input": "x" * 1000})
    await proxy.post("/v1/rerank", {"model": "cohere/rerank-v3.5", "query": "q", "documents": ["d"] * 101})
    await proxy.post("/v1/images/generations", {"model": "openai/gpt-image-1", "prompt": "no usage comes back"})
    costs = {row["model"]: row["cost"] for row in (await proxy.get("/admin/usage")).json["usage"]}
    assert costs == {
        "xai/grok-imagine-image": pytest.approx(3 * 0.02),
        "openai/tts-1": pytest.approx(0.015),
        "cohere/rerank-v3.5": pytest.approx(2 * 0.002),
        "openai/gpt-image-1": None,
    }


async def test_the_users_price_overrides_the_table(serve, provider, tmp_path):
    usage = {"prompt_tokens": 1000, "completion_tokens": 100, "prompt_tokens_details": {"cached_tokens": 400}}
    provider.script = {"*": reply(completion({"content": "x"}, usage=usage))}
    (tmp_path / "rotator.toml").write_text(
        '[providers.openai.models."gpt-4o*"]\nprice = { input = 10, output = 50, cache_read = 1 }\n'
    )
    proxy = await serve(OPENAI_API_BASE=provider.url)
    await proxy.openai.chat.completions.create(model="openai/gpt-4o-mini", messages=HI)
    [row] = (await proxy.get("/admin/usage")).json["usage"]
    assert row["cost"] == pytest.approx((600 * 10 + 400 * 1 + 100 * 50) / 1e6)
