"""Costs, held against the table that they come from."""

import json

import pytest

from rotator import Settings
from rotator.dialects.bills import bill_in
from rotator.model.usage import Bill, Size, Usage
from rotator.providers.bundled import model_row, models_path
from rotator.providers.prices import table_tariff
from rotator.routing.price_book import PriceBook
from rotator.routing.snapshot import Snapshot
from tests.harness import HI, until
from tests.limits.support import billing, last_request, statuses
from tests.provider import completion, reply


@pytest.fixture(scope="module")
def table():
    return json.loads(models_path().read_bytes())


def cost(target, *usage, **units):
    price = table_tariff(*target.split("/", 1)).price
    return price and price.cost(Bill(Usage(*usage, **units)))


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


OPUS, ASTRA, FLASH = "claude-opus-5-5", "gpt-6-astra", "gemini/gemini-2.5-flash"
IN, OUT = "input_cost_per_token", "output_cost_per_token"
CHAT = {"prompt_tokens": 1000, "completion_tokens": 100}
CLAUDE = {"input_tokens": 1000, "output_tokens": 100}


def responses(tokens=1000, **details):
    return {"input_tokens": tokens, "output_tokens": 100, "input_tokens_details": details}


def gemini_usage(**fields):
    return {"usageMetadata": {"promptTokenCount": 1000, "candidatesTokenCount": 100, **fields}}


@pytest.mark.parametrize(
    ("row", "answer", "counts"),
    [
        *(
            (ASTRA, {"usage": CHAT, "service_tier": tier}, {f"{IN}{ending}": 1000, f"{OUT}{ending}": 100})
            for tier, ending in [("default", ""), ("flex", "_flex"), ("fast", "_priority"), ("ultrafast", "_ultrafast")]
        ),
        (
            ASTRA,
            {"usage": responses(300_000), "service_tier": "priority"},
            {f"{IN}_above_272k_tokens_priority": 300_000, f"{OUT}_above_272k_tokens_priority": 100},
        ),
        (
            "gpt-5.5",  # which has no rate for both at once
            {"usage": responses(300_000), "service_tier": "priority"},
            {f"{IN}_priority": 600_000, f"{OUT}_priority": 150},
        ),
        (
            ASTRA,
            {"usage": responses(cache_write_tokens=900, cache_write_tokens_details={"ttl_12h_tokens": 600})},
            {
                IN: 100,
                OUT: 100,
                "cache_creation_input_token_cost": 300,
                "cache_creation_input_token_cost_above_12hr": 600,
            },
        ),
        (
            "gpt-audio",
            {"usage": CHAT | {f"{side}_tokens_details": {"audio_tokens": 90} for side in ("prompt", "completion")}},
            {IN: 910, OUT: 10, "input_cost_per_audio_token": 90, "output_cost_per_audio_token": 90},
        ),
        (
            "gpt-image-1",
            {"usage": responses(image_tokens=800)},
            {IN: 200, "input_cost_per_image_token": 800, "output_cost_per_image_token": 100},
        ),
        (OPUS, {"usage": CLAUDE | {"speed": "fast", "inference_geo": "us"}}, {IN: 2200, OUT: 220}),
        (
            OPUS,
            {
                "usage": CLAUDE
                | {"cache_creation_input_tokens": 50, "cache_creation": {"ephemeral_1h_input_tokens": 50}}
            },
            {IN: 1000, OUT: 100, "cache_creation_input_token_cost_above_1hr": 50},
        ),
        (
            OPUS,
            {
                "usage": CLAUDE
                | {"iterations": [{"type": "compaction", "input_tokens": 180_000, "output_tokens": 7}, CLAUDE]}
            },
            {IN: 181_000, OUT: 107},
        ),
        (OPUS, {"usage": CLAUDE | {"iterations": [{"type": "compaction", "output_tokens": 7}]}}, {IN: 1000, OUT: 107}),
        (OPUS, {"usage": CLAUDE | {"server_tool_use": {"web_search_requests": 3}}}, {IN: 1000, OUT: 100, "search": 3}),
        (
            FLASH,
            gemini_usage(
                thoughtsTokenCount=50,
                serviceTier="PRIORITY",
                cachedContentTokenCount=100,
                promptTokensDetails=[{"modality": "AUDIO", "tokenCount": 700}],
                cacheTokensDetails=[{"modality": "AUDIO", "tokenCount": 100}],
            ),
            {
                f"{IN}_priority": 300,
                f"{OUT}_priority": 150,
                "input_cost_per_audio_token_priority": 600,
                "cache_read_input_audio_token_cost_priority": 100,
            },
        ),
        (
            FLASH,
            gemini_usage() | {"candidates": [{"groundingMetadata": {"webSearchQueries": ["a", "b"]}}]},
            {IN: 1000, OUT: 100, "search": 1},
        ),
    ],
)
def test_what_a_reply_says_it_used_is_priced_at_the_tables_rate_for_that(table, row, answer, counts):
    rates = table[row] | {
        "search": table[row].get("search_context_cost_per_query", {}).get("search_context_size_medium")
    }
    name = rates["litellm_provider"]
    provider = Snapshot(Settings(providers={name: {"api_keys": ["a"]}})).providers[name]
    dollars, is_estimate = PriceBook().cost(provider, row.removeprefix(f"{name}/"), Size(1, None), bill_in(answer))
    assert (dollars, is_estimate) == (
        pytest.approx(sum(rates[field] * count for field, count in counts.items())),
        False,
    )


LISTED = {"a/paid": {"prompt": "0.00001", "completion": "0.00002", "request": "0"}, "a/router": {"prompt": "-1"}}


@pytest.fixture
def openrouter(serve, provider):
    """Starts a proxy whose OpenRouter lists some prices, and answers every chat with `step`."""

    async def start(step, **variables):
        listing = reply({"data": [{"id": name, "pricing": pricing} for name, pricing in LISTED.items()]})
        provider.script = {"*": lambda call: (listing if call.path.endswith("/models") else step)(call)}
        return await serve(OPENROUTER_API_BASE=provider.url, **variables)

    return start


@pytest.mark.parametrize(
    ("model", "fields", "answer", "dollars"),
    [
        ("a/paid", {}, {}, 0.012),
        ("a/paid:nitro", {}, {"usage": {"cost": 0.5}}, 0.5),
        ("a/paid", {}, {"usage": {"cost": 0.1, "is_byok": True, "cost_details": {"upstream_inference_cost": 2}}}, 2.1),
        ("a/paid", {}, {"usage": {"cost": -1}}, 0.012),
        ("a/paid:free", {}, {"model": "a/paid"}, 0),
        ("b/c:free", {"models": ["a/paid"]}, {"model": "a/paid"}, 0.012),
        ("a/paid:free", {"models": ["a/paid"]}, {"model": "a/paid"}, 0.012),
        ("a/paid", {"models": ["b/c:free"]}, {"model": "b/c:free"}, 0),
        ("a/router", {}, {"model": "a/paid"}, 0.012),
    ],
)
async def test_the_cost_is_what_the_reply_states_or_else_what_is_listed_for_the_model_that_served(
    openrouter, model, fields, answer, dollars
):
    proxy = await openrouter(billing(1000, 100, **answer), OPENROUTER_USD_PER_DAY=5)
    await proxy.chat(f"openrouter/{model}", **fields)
    request = await last_request(proxy)
    assert (request["cost"], request["estimated"]) == (pytest.approx(dollars), False)


async def test_a_free_model_with_a_paid_fallback_needs_room_for_the_fallback(openrouter):
    proxy = await openrouter(billing(), OPENROUTER_USD_PER_DAY=0.01)
    answers = [
        await proxy.chat("openrouter/b/c:free", max_tokens=1000, **fields) for fields in ({}, {"models": ["a/paid"]})
    ]
    assert [answer.status for answer in answers] == [200, 413]


async def test_with_no_budget_the_list_is_fetched_only_once_a_price_was_lacking(openrouter, provider):
    proxy = await openrouter(billing(1000, 100))
    await proxy.chat("openrouter/a/paid")
    assert (await last_request(proxy))["estimated"]
    await until(
        lambda: (
            proxy.services.pool.state.prices.known(proxy.services.pool.snapshot.providers["openrouter"], "a/paid").price
        )
    )
    await proxy.chat("openrouter/a/paid")
    assert (await last_request(proxy))["cost"] == pytest.approx(0.012)


async def test_a_dearer_tier_is_reserved_for_and_charged_even_if_the_reply_does_not_name_it(serve, provider, table):
    provider.script, proxy = (
        {"*": billing(1, 1000)},
        await serve(OPENAI_API_BASE=provider.url, OPENAI_DIALECTS="messages", OPENAI_USD_PER_DAY=1),
    )
    await statuses(proxy.chat(f"openai/{ASTRA}", max_tokens=1000, service_tier="ultrafast") for _ in range(20))
    assert len(provider.calls) == int(1 / (1000 * table[ASTRA][f"{OUT}_ultrafast"]))


async def test_a_model_that_is_newer_than_the_table_is_charged_at_its_providers_dearest_price(serve, provider, table):
    proxy = await serve(ANTHROPIC_API_BASE=provider.url, ANTHROPIC_USD_PER_DAY=2)
    assert (await proxy.chat("anthropic/claude-of-next-year")).status == 200
    request, rows = (
        await last_request(proxy),
        [row for row in table.values() if row.get("litellm_provider") == "anthropic"],
    )
    assert request["estimated"] and request["cost"] == pytest.approx(max(7 * row[IN] + 3 * row[OUT] for row in rows))
