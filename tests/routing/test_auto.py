"""`auto` and the other aliases that have globs: what they stand for, and which model each request gets."""

import asyncio
import json

import anthropic
import pytest

from tests.harness import HI
from tests.provider import REVOKED, after, error, limited
from tests.routing.providers import (
    FLASH,
    LISTS,
    OSS,
    TOO_LARGE,
    Pool,
    anthropic_model,
    gemini_model,
    groq_model,
    mistral_model,
    openai_model,
    openrouter_model,
)

GEMINI, GROQ, CEREBRAS = f"gemini/{FLASH}", f"groq/{OSS}", "cerebras/gpt-oss-120b"
SONNET, OPUS = "anthropic/claude-sonnet-5-5", "anthropic/claude-opus-5-5"
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}]


def said(*parts):
    return [{"role": "user", "content": list(parts)}]


def text_of(tokens):
    return [{"role": "user", "content": "word" * tokens}]


async def served(proxy, model="auto", **fields):
    answer = await proxy.chat(model, **fields)
    return answer.headers["x-rotator-model"] if answer.status == 200 else answer.status


async def stands_for(proxy, alias):
    return (await proxy.get(f"/v1/models/{alias}")).json.get("stands_for", [])


async def test_each_built_in_alias_has_its_order_and_choosing_calls_no_model(pool_of):
    proxy, pool = await pool_of(
        "anthropic",
        "groq",
        "gemini",
        ollama=[openai_model("qwen3:32b"), openai_model("nomic-embed-text:latest")],
        cerebras=[openai_model("zeta-1", 2_000_000_000), openai_model("llama-3.1-8b")],
        openai=[openai_model("gpt-6.2-astra"), openai_model("gpt-9-quasar"), openai_model("gpt-5.6-sol")],
    )
    free, own = [GEMINI, GROQ, "cerebras/llama-3.1-8b", "cerebras/zeta-1"], "ollama/qwen3:32b"
    assert await stands_for(proxy, "auto") == [*free, SONNET, own]
    assert await stands_for(proxy, "auto:free") == [*free, own]
    best = await stands_for(proxy, "auto:best")
    assert best[:3] == ["openai/gpt-6.2-astra", OPUS, "gemini/gemini-3.1-pro-preview"]
    assert best[-2:] == ["cerebras/zeta-1", "openai/gpt-9-quasar"] and len(best) == 11
    assert pool.called == []


async def test_it_goes_on_with_the_others_and_passes_a_spent_model_over_with_no_call(pool_of):
    proxy, pool = await pool_of("gemini", "groq", "cerebras", "anthropic")
    assert await served(proxy) == GEMINI
    pool.spend("gemini", "groq", "cerebras")
    assert [await served(proxy), await served(proxy), await served(proxy, "auto:free")] == [SONNET, SONNET, 429]
    assert sorted(pool.called) == sorted([GEMINI, GEMINI, GROQ, CEREBRAS, SONNET, SONNET])


async def test_nothing_is_paid_for_while_a_free_model_can_serve_however_far_down_it_is(pool_of):
    free = [openrouter_model(f"lab/novel-{number}:free", created=100 - number) for number in range(12)]
    proxy, pool = await pool_of(openrouter=[openrouter_model("anthropic/claude-sonnet-5.5", 10, 200), *free])
    pool.steps = {f"openrouter/{model['id']}": limited(30) for model in free[:-1]}
    assert await served(proxy) == "openrouter/lab/novel-11:free"
    assert pool.called == [f"openrouter/{model['id']}" for model in free]


async def test_openrouters_free_models_run_out_together_and_no_caller_can_fake_that(pool_of):
    free = [openrouter_model(f"lab/novel-{number}:free") for number in range(9)]
    proxy, pool = await pool_of(openrouter=free)
    pool.steps["openrouter/*:free"] = error(404, "No such model", code="model_not_found")
    assert [await served(proxy, "openrouter/*:free"), await served(proxy)] == [404, "openrouter/lab/novel-8:free"]
    pool.spend("openrouter")
    assert await served(proxy) == 429 and len(pool.called) == 3


async def test_a_glob_stands_for_the_listed_models_that_match_and_the_newest_is_first(pool_of):
    names = ["gemini-3-flash", "gemini-3.10-flash", "gemini-3.8-flash", "gemini-3.9-flash-lite"]
    models = [
        openrouter_model("a/old:free", 0, 1),
        openrouter_model("a/paid", 1, 3),
        openrouter_model("a/new:free", 0, 2),
    ]
    aliases = {"mine": ["gemini/gemini-*-flash", "openrouter/*:free", "groq/written", "auto:free"]}
    proxy, pool = await pool_of("groq", gemini=[*map(gemini_model, names)], openrouter=models, aliases=aliases)
    assert [name.partition("/")[2] for name in await stands_for(proxy, "mine")] == [
        *("gemini-3.10-flash", "gemini-3.8-flash", "gemini-3-flash", "a/new:free", "a/old:free", "written"),
        *(OSS, "gemini-3.9-flash-lite"),
    ]
    pool.spend("gemini")
    assert await served(proxy, "mine") == "openrouter/a/new:free"


async def test_a_users_own_alias_wins_and_a_client_gets_only_what_it_may_use(pool_of):
    clients = json.dumps({"app": {"key": "k", "models": ["groq/*"]}, "none": {"key": "n", "models": ["x/*"]}})
    settings = {"ROTATOR_CLIENTS": clients, "PROXY_API_KEY": "p"}
    proxy, _ = await pool_of("gemini", "groq", aliases={"auto": ["groq/own"]}, settings=settings)
    assert [await served(proxy), await served(proxy, "auto:free")] == ["groq/own", GEMINI]
    assert [await served(proxy, "auto:free", key=key) for key in "kn"] == [GROQ, 403]


async def test_models_that_are_retired_or_not_for_chat_are_never_used_and_auto_never_embeds(pool_of):
    proxy, pool = await pool_of(
        groq=[groq_model("gone", active=False), groq_model("canopylabs/orpheus-v1-english"), *LISTS["groq"][:2]],
        mistral=[
            mistral_model("reader", chats=False),
            mistral_model("mistral-old", deprecation="2025-01-01T00:00:00Z"),
        ],
        anthropic=[anthropic_model("claude-sonnet-3", lifecycle="retired")],
        openai=[openai_model("gpt-4.1-mini", shutdown_date="2026-01-01"), openai_model("text-embedding-3-small")],
        openrouter=[openrouter_model("a/painter:free", outputs=("image", "text"))],
        together=[openai_model("intfloat/unusual", type="embedding")],
        aliases={"vectors": ["openai/text-embedding-*"]},
    )
    refused = await proxy.chat("auto:best")
    assert refused.status == 404 and "not for chat: 7" in refused.text and "retired: 4" in refused.text
    assert [(await proxy.embed("x", model)).status for model in ("auto", "vectors")] == [400, 400]
    assert (await proxy.post("/v1/audio/speech", {"model": "auto", "input": "x"})).status == 400
    assert pool.called == []


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
FILE = {"type": "file", "file": {"filename": "a.pdf", "file_data": "data:application/pdf;base64,AAAA"}}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "object"}}}


async def test_each_request_gets_a_model_that_can_serve_it(pool_of):
    able = {
        "plain": ({}, {}),
        "tools": ({"takes": ["tools"]}, {"tools": TOOLS}),
        "eyes": ({"inputs": ["text", "image"]}, {"messages": said(IMAGE)}),
        "files": ({"inputs": ["text", "file"]}, {"messages": said(FILE)}),
        "schemas": ({"takes": ["structured_outputs"]}, {"response_format": SCHEMA}),
        "long": ({"context": 100_000}, {"messages": text_of(8000)}),
    }
    models = [
        openrouter_model(f"a/{name}:free", **{"created": 9 - place, "takes": [], "context": 8000} | facts)
        for place, (name, (facts, _)) in enumerate(able.items())
    ]
    proxy, pool = await pool_of(openrouter=models)
    assert [await served(proxy, **asked) for _, asked in able.values()] == [f"openrouter/a/{one}:free" for one in able]
    refused = await proxy.chat("auto", messages=said(IMAGE), tools=TOOLS)
    assert refused.status == 400 and "tools together with images" in refused.text and len(pool.called) == len(able)
    # The estimate of a prompt's size is rough, so the largest model is left to judge.
    assert await served(proxy, messages=text_of(110_000)) == "openrouter/a/long:free"


async def test_a_model_whose_keys_allow_too_few_tokens_a_minute_is_passed_over(pool_of):
    proxy, pool = await pool_of("gemini", "groq", "anthropic", settings={"GEMINI_TPM": 5000})
    pool.steps["groq"] = TOO_LARGE
    assert [await served(proxy, messages=text_of(size)) for size in (20_000, 21_000, 9000)] == [SONNET] * 3
    assert pool.called == [GROQ, SONNET, SONNET, SONNET]
    del pool.steps["groq"]
    assert [await served(proxy, messages=text_of(size)) for size in (6000, 10)] == [GROQ, GEMINI]


async def test_a_conversation_stays_on_its_model_but_not_on_a_paid_one(pool_of):
    proxy, pool = await pool_of("gemini", "groq", "anthropic")

    async def turn(opening, number):
        later = [{"role": "assistant", "content": "Yes"}, *HI] * number
        return await served(proxy, messages=[{"role": "user", "content": opening}, *later])

    pool.steps["gemini"] = limited(30)
    assert await turn("one", 0) == GROQ
    pool.steps["groq"] = limited(30)
    assert await turn("two", 0) == SONNET
    pool.steps.clear()
    proxy.skip(60)
    assert [await turn("one", 1), await turn("one", 2), await turn("two", 1)] == [GROQ, GROQ, GEMINI]
    assert await turn("one", 0) == GEMINI  # the same words open a new conversation


@pytest.mark.parametrize("fault", [REVOKED, error(500), error(404, "No such model", code="model_not_found")])
async def test_a_provider_that_fails_with_many_models_costs_few_calls(pool_of, fault):
    proxy, pool = await pool_of("anthropic", groq=[groq_model(f"novel-{number}") for number in range(100)])
    pool.steps["groq"] = fault
    assert await served(proxy) == SONNET and len(pool.called) <= 11


async def test_every_dialect_streams_from_auto_and_says_which_model_served(pool_of):
    proxy, pool = await pool_of("gemini", "groq")
    pool.spend("gemini")
    bodies = {
        "/v1/chat/completions": {"messages": HI, "stream": True},
        "/v1/responses": {"input": "hi", "stream": True},
        "/v1/messages": {"messages": HI, "max_tokens": 9, "stream": True},
        "/v1beta/models/auto:free:streamGenerateContent?alt=sse": {"contents": [{"parts": [{"text": "hi"}]}]},
    }
    for path, body in bodies.items():
        answer = await proxy.post(path, {"model": "auto", **body})
        assert answer.headers["x-rotator-model"] == GROQ and "upstream" in answer.text
    assert (await proxy.post("/v1/messages/count_tokens", {"model": "auto", "messages": HI})).json["input_tokens"]


async def test_what_the_provider_lists_outranks_the_table_and_what_the_user_declares_outranks_both(pool_of):
    models = [
        anthropic_model("claude-sonnet-9", max_tokens=128_000),
        anthropic_model("claude-haiku-4-5", max_tokens=999),
    ]
    assert all(anthropic.types.ModelInfo.model_validate(model) for model in models)
    own = {"anthropic": {"models": {"claude-own": {"max_output_tokens": 555, "input_modalities": "Text"}}}}
    proxy, pool = await pool_of(
        anthropic=[*models, anthropic_model("claude-own")], settings={"ROTATOR_PROVIDERS": json.dumps(own)}
    )
    for name in ("claude-haiku-4-5", "claude-sonnet-9", "claude-own"):
        await proxy.chat(f"anthropic/{name}", stream=True, max_tokens=None if "9" in name else 200_000)
    assert [body["max_tokens"] for body in pool.bodies] == [999, 128_000, 555]
    assert await served(proxy, "anthropic/claude-own", messages=said(IMAGE)) == 400


async def test_one_slow_list_holds_up_no_request(serve, provider):
    pool, never = Pool(provider, {"acme": [], "groq": LISTS["groq"]}), asyncio.Event()
    pool.list_steps["acme"] = after(never)
    proxy = await serve("", **pool.variables)
    assert [await served(proxy), await served(proxy, OSS)] == [GROQ, GROQ]
    assert provider.open["acme"] == 1  # its list is still awaited


async def test_the_last_good_list_outlives_a_restart_and_without_one_the_table_stands_in(serve, provider, tmp_path):
    pool = Pool(provider, {"groq": [groq_model("novel", context=5000)]})
    assert await served(await serve("", **pool.variables, ROTATOR_STATE_DIR=tmp_path / "kept")) == "groq/novel"
    pool.list_steps["groq"] = error(500)
    restarted = await serve("", **pool.variables, ROTATOR_STATE_DIR=tmp_path / "kept")
    assert await served(restarted) == "groq/novel"
    assert (await restarted.get("/v1/models/auto")).json["context_length"] == 5000
    for file in (tmp_path / "kept/models").iterdir():
        file.write_text('{"version": 1, "rows": [{"id": "cut sh')
    assert GROQ in await stands_for(await serve("", **pool.variables, ROTATOR_STATE_DIR=tmp_path / "kept"), "auto")


async def test_without_a_list_the_models_that_the_user_names_replace_the_table(serve, provider):
    pool = Pool(provider, {"groq": []})
    pool.list_steps["groq"] = error(500)
    proxy = await serve("", **pool.variables, GROQ_MODELS="llama-3.3-70b-tuned")
    assert await stands_for(proxy, "auto") == ["groq/llama-3.3-70b-tuned"]


AGENTS = {
    "codex": ("/v1/responses", {"input": "hi"}, {"originator": "codex_exec"}),
    "claude": ("/v1/messages", {"messages": HI, "max_tokens": 9}, {"user-agent": "claude-cli/2.1"}),
    "opencode": ("/v1/chat/completions", {"messages": HI}, {"user-agent": "opencode/1.19"}),
}


async def asked_by(proxy, agent):
    path, body, headers = AGENTS[agent]
    return await proxy.post(path, {"model": "auto", "stream": True, **body}, headers=headers)


async def test_when_all_is_spent_each_agent_is_told_when_to_come_back(pool_of):
    proxy, pool = await pool_of("groq")
    pool.spend("groq")
    answers = {agent: await asked_by(proxy, agent) for agent in AGENTS}
    for answer in answers.values():
        assert " in 4 h 3" in answer.text and " min, at " in answer.text and answer.headers["x-should-retry"] == "false"
    told = answers["codex"].json["error"]
    assert told["type"] == "usage_limit_reached"
    assert told["resets_at"] - proxy.services.clock.now() == pytest.approx(4.6 * 3600, abs=30)
    assert [answer.status for answer in answers.values()] == [429, 429, 402] and len(pool.called) == 1


@pytest.mark.parametrize("is_declared", [True, False])
async def test_no_agent_is_told_that_a_limit_on_tokens_is_one_on_bytes(pool_of, is_declared):
    proxy, pool = await pool_of("groq", settings={"GROQ_TPM": 2 if is_declared else ""})
    pool.steps["groq"] = TOO_LARGE
    for agent in AGENTS:
        answer = await asked_by(proxy, agent)
        assert answer.status == 400 and "token" in answer.text and "too_large" not in answer.text
