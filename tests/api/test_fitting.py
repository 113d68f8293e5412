"""Which target takes a request, on which route, and what is changed for it."""

import json

import pytest

from rotator.catalog import choices
from rotator.planning.overrides import REMEMBERED
from rotator.providers.facts import ModelFacts
from tests.harness import HI
from tests.provider import error, reply

PICTURE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}]}]
SOUND = [{"role": "user", "content": [{"type": "input_audio", "input_audio": {"data": "AA==", "format": "wav"}}]}]
REMINDER = {"role": "system", "content": "Hurry."}
TOOLS = [{"type": "function", "function": {"name": "weather"}}]
FACTS = {
    "text": ModelFacts(images=False),
    "small": ModelFacts(context=100),
    "plain": ModelFacts(tools=False),
    "thinker": ModelFacts(reasons=True),
    "pro": ModelFacts(reasons=True, responses_only=True),
}


@pytest.fixture
def serve_as(serve, provider, monkeypatch):
    """Known providers at the scripted one's address, with a table of models that no upgrade changes."""
    monkeypatch.setattr(choices, "model_facts", lambda provider, model: FACTS.get(model, ModelFacts()))

    def start(*names, **more):
        known = {"API_BASE": provider.url, "API_KEY": "k"}
        return serve(**{f"{name}_{part}".upper(): value for name in names for part, value in known.items()}, **more)

    return start


def refusing(field):
    async def step(call):
        return await error(400, f"Unknown parameter: '{field}'.")(call) if field in call.body else None

    return step


@pytest.mark.parametrize(
    ("first", "fields"),
    [
        ("anthropic/m", {"messages": SOUND}),
        ("groq/m", {"messages": SOUND}),
        ("groq/text", {"messages": PICTURE}),
        ("groq/small", {"messages": [{"role": "user", "content": "word " * 200}]}),
        ("groq/plain", {"tools": TOOLS}),
    ],
)
async def test_a_target_that_cannot_take_a_request_is_passed_over(serve_as, provider, first, fields):
    proxy = await serve_as("anthropic", "groq", ROTATOR_ALIASES=json.dumps({"any": [first, "mock/m"]}))
    answers = await proxy.chat("any", **fields), await proxy.chat("any")
    assert [answer.headers["x-rotator-provider"] for answer in answers] == ["mock", first.split("/")[0]]
    assert len([call for call in provider.calls if call.body]) == 2


async def test_with_no_target_left_the_part_is_named_and_no_call_is_made(serve_as, provider):
    proxy = await serve_as("anthropic", "groq", ROTATOR_ALIASES='{"any": ["groq/text", "anthropic/text"]}')
    for answer in (await proxy.chat("anthropic/m", messages=SOUND), await proxy.chat("any", messages=PICTURE)):
        assert (answer.status, answer.json["error"]["param"]) == (400, "messages[0].content[0]")
    assert not provider.calls


@pytest.mark.parametrize("streamed", [False, True])
async def test_what_is_dropped_is_named_in_a_header_whatever_its_name(serve_as, streamed):
    proxy = await serve_as("anthropic", ANTHROPIC_WIRE="litellm")
    answer = await proxy.chat("anthropic/m", stream=streamed, min_p=1, **{"é\r\nx: y": None})
    assert answer.headers["x-rotator-dropped"] == "min_p, %C3%A9%0D%0Ax%3A%20y"
    assert "x-rotator-dropped" not in (await proxy.chat("anthropic/m", stream=streamed)).headers


@pytest.mark.parametrize(
    ("model", "route", "path"),
    [
        ("openai/m", "messages", "/v1/chat/completions"),
        ("openai/thinker", "messages", "/v1/responses"),
        ("openai/thinker", "chat/completions", "/v1/chat/completions"),
        ("openai/pro", "chat/completions", "/v1/responses"),
        ("gemini/m", "messages", "/v1/models/m:generateContent"),
        ("gemini/m", "chat/completions", "/v1/chat/completions"),
        ("deepseek/m", "messages", "/anthropic/v1/messages"),
        *((f"{name}/m", "responses", "/v1/responses") for name in ("groq", "deepseek", "mistral")),
        *((f"{name}/m", "messages", "/v1/messages") for name in ("huggingface", "fireworks")),
    ],
)
async def test_a_request_takes_the_shortest_way_and_else_the_fullest(serve_as, provider, model, route, path):
    proxy = await serve_as(model.split("/")[0])
    asked = {"input": "hi"} if route == "responses" else {"messages": HI}
    assert (await proxy.post(f"/v1/{route}", {"model": model, **asked})).status == 200
    assert [call.path for call in provider.calls] == [path]


async def test_an_imitation_of_responses_gets_no_custom_tools_and_no_follow_ups(serve_as, provider):
    proxy, request = await serve_as("deepseek"), {"model": "deepseek/m", "input": "hi"}
    await proxy.post(
        "/v1/responses", request | {"tools": [{"type": "custom", "name": "patch"}], "max_output_tokens": 9}
    )
    follow_up = await proxy.post("/v1/responses", request | {"previous_response_id": "resp_1"})
    assert (follow_up.status, follow_up.json["error"]["param"]) == (400, "previous_response_id")
    assert [(call.path, call.body["max_tokens"]) for call in provider.calls] == [("/v1/chat/completions", 9)]


async def test_a_server_that_lacks_a_route_is_reached_through_chat(serve_as, provider):
    proxy, provider.script = await serve_as("fireworks"), {"*": [reply("404 page not found", 404)]}
    for _ in range(2):
        assert (await proxy.post("/v1/messages", {"model": "fireworks/m", "messages": HI})).status == 200
    assert [call.path for call in provider.calls] == ["/v1/messages", *["/v1/chat/completions"] * 2]


@pytest.mark.parametrize(
    ("model", "fields", "expected"),
    [
        ("openai/gpt-5", {"max_tokens": 9}, {"max_completion_tokens": 9}),
        ("azure/deployment", {"max_tokens": 9}, {"max_completion_tokens": 9}),
        ("deepseek/m", {"max_completion_tokens": 9}, {"max_tokens": 9}),
        ("gemini/m", {"frequency_penalty": 0}, {}),
        ("cerebras/m", {"store": False}, {}),
        ("cohere/m", {"parallel_tool_calls": True}, {}),
        ("mistral/m", {"prompt_cache_key": "k", "user": "ann"}, {"prompt_cache_key": "k"}),
    ],
)
async def test_a_relayed_request_is_fitted_to_its_provider(serve_as, provider, model, fields, expected):
    await (await serve_as(model.split("/")[0])).chat(model, **fields)
    assert provider.calls[0].body == {"model": model.split("/")[1], "messages": HI, **expected}


async def test_a_user_can_drop_rename_and_set_fields(serve, provider):
    for_model = json.dumps({"mock": {"models": {"big*": {"set_fields": {"options.n": 2}, "drop_fields": ["seed"]}}}})
    own = {
        "MOCK_DROP_FIELDS": "user",
        "MOCK_RENAME_FIELDS": '{"max_tokens": "cap"}',
        "MOCK_SET_FIELDS": '{"options.n": 1}',
    }
    proxy = await serve(**own, ROTATOR_PROVIDERS=for_model)
    assert (await proxy.chat("mock/big", user="ann", seed=1)).headers["x-rotator-dropped"] == "seed, user"
    await proxy.post("/v1/messages", {"model": "mock/m", "messages": HI, "max_tokens": 9})
    assert [call.body for call in provider.calls] == [
        {"model": "big", "messages": HI, "options": {"n": 2}},
        {"model": "m", "messages": HI, "cap": 9, "options": {"n": 1}},
    ]


async def test_a_field_that_is_named_as_unknown_is_left_out_for_a_while(serve, provider):
    proxy, provider.script = await serve(), {"*": refusing("top_k")}
    answers = [await proxy.chat(top_k=4, seed=1) for _ in range(2)]
    proxy.skip(REMEMBERED + 1)
    answers.append(await proxy.chat(top_k=4, seed=1))
    assert [answer.headers["x-rotator-attempts"] for answer in answers] == ["2", "1", "2"]
    assert {answer.headers["x-rotator-dropped"] for answer in answers} == {"top_k"}
    assert all(call.body["seed"] for call in provider.calls) and set((await proxy.states()).values()) == {"ready"}


async def test_one_client_alone_cannot_have_a_field_dropped_for_others(serve, provider):
    clients = {name: {"key": name} for name in ("ann", "bo", "cy")}
    proxy, provider.script = await serve(ROTATOR_CLIENTS=json.dumps(clients)), {"*": refusing("top_k")}
    attempts = [
        (await proxy.chat(top_k=4, key=name)).headers["x-rotator-attempts"] for name in ("ann", "ann", "bo", "cy")
    ]
    assert attempts == ["2", "1", "2", "1"]


async def test_nothing_is_learned_from_a_repeat_that_fails_and_repeats_are_few(serve, provider):
    async def refusing_all(call):
        return await error(400, f"Unknown parameter: '{list(call.body)[-1]}'.")(call)

    names = "temperature top_p top_k top_a min_p typical_p seed frequency_penalty presence_penalty min_tokens"
    proxy, provider.script, knobs = await serve("a"), {"*": refusing_all}, dict.fromkeys(names.split(), 1)
    assert (await proxy.chat(**knobs)).status == 400 and len(provider.calls) == 7
    provider.script = {}
    assert "x-rotator-dropped" not in (await proxy.chat(**knobs)).headers


@pytest.mark.parametrize(("setting", "marked"), [("", True), ("false", False)])
async def test_prompt_caching_is_on_unless_turned_off(serve_as, provider, setting, marked):
    proxy = await serve_as("anthropic", ROTATOR_PROMPT_CACHING=setting)
    request = {"model": "anthropic/m", "instructions": "Rules.", "input": "hi"}
    await proxy.post("/v1/responses", request, headers={"anthropic-beta": "x-1"})
    [call] = provider.calls
    assert ("cache_control" in call.body["system"][0], call.headers["anthropic-beta"]) == (marked, "x-1")


@pytest.mark.parametrize(
    ("wire", "path", "header"),
    [
        ("anthropic", "/api/v1/messages", "x-api-key"),
        ("gemini", "/api/v1beta/models/m:generateContent", "x-goog-api-key"),
    ],
)
async def test_a_base_url_may_be_given_as_its_sdk_takes_it(serve, provider, wire, path, header):
    await (await serve("a", MOCK_API_BASE=f"{provider.root}/api", MOCK_WIRE=wire)).chat()
    assert [(call.path, call.headers[header]) for call in provider.calls] == [(path, "a")]


async def test_a_large_request_can_still_be_amended(serve_as, provider):
    proxy, provider.script = await serve_as("fireworks"), {"*": [reply("", 404)]}
    long = [{"role": "user", "content": "word " * 300_000}]
    assert (await proxy.post("/v1/messages", {"model": "fireworks/m", "messages": long})).status == 200
    assert [call.body["messages"] == long for call in provider.calls] == [True, True]


async def test_a_cap_on_output_that_a_refusal_states_is_kept_to(serve, provider):
    proxy, provider.script = await serve(), {"*": [error(400, "The valid range of max_tokens is [1, 8192]")]}
    for asked in (32000, 32000, 100):
        assert (await proxy.post("/v1/messages", {"model": "m", "messages": HI, "max_tokens": asked})).status == 200
    assert [call.body["max_tokens"] for call in provider.calls] == [32000, 8192, 8192, 100]


async def test_tokens_are_estimated_for_a_server_that_turns_out_not_to_count_them(serve, provider):
    proxy, provider.script = await serve(MOCK_WIRE="anthropic"), {"*": reply("Not Found", 404)}
    assert (await proxy.post("/v1/messages/count_tokens", {"model": "m", "messages": HI})).json["input_tokens"] > 0


@pytest.mark.parametrize(
    ("wire", "fields", "refused", "complaint", "instead"),
    [
        ("anthropic", {"thinking": {"type": "adaptive"}}, "adaptive", "adaptive thinking is not supported", "enabled"),
        (
            "anthropic",
            {"thinking": {"type": "enabled", "budget_tokens": 2000}},
            "enabled",
            '"thinking.type.enabled" is not supported for this model.',
            "adaptive",
        ),
        ("anthropic", {"messages": [*HI, REMINDER]}, "system", 'messages: Unexpected role "system".', "Hurry."),
        (
            "openai",
            {"messages": [REMINDER | {"role": "developer"}, *HI]},
            "developer",
            "'messages[0].role' does not support 'developer' with this model.",
            "system",
        ),
    ],
)
async def test_a_form_that_a_model_refuses_is_changed_for_one_that_it_takes(
    serve, provider, wire, fields, refused, complaint, instead
):
    async def step(call):
        return await error(400, complaint)(call) if refused in str(call.body) else None

    proxy, provider.script = await serve(MOCK_WIRE=wire), {"*": step}
    path = "/v1/messages" if wire == "anthropic" else "/v1/chat/completions"
    answers = [await proxy.post(path, {"model": "mock/m", "messages": HI, **fields}) for _ in range(2)]
    assert [(answer.status, answer.headers["x-rotator-attempts"]) for answer in answers] == [(200, "2"), (200, "1")]
    assert instead in str(provider.calls[-1].body)


@pytest.mark.parametrize(
    "refusal",
    [
        error(
            413,
            "Request too large on tokens per minute (TPM): Limit 12000, Requested 13000",
            code="rate_limit_exceeded",
        ),
        error(400, "Please reduce the length of the messages or completion.", code="context_length_exceeded"),
        error(400, "messages[0].content must be a string", type="invalid_request_error", param="messages[0].content"),
        error(400, "This model does not support image input.", type="invalid_request_error"),
        error(400, "`tool calling` is not supported with this model", type="invalid_request_error"),
    ],
)
async def test_a_target_that_turns_out_not_to_take_a_request_is_passed_over(serve_as, provider, refusal):
    proxy = await serve_as("groq", ROTATOR_ALIASES='{"any": ["groq/m", "mock/m"]}')
    provider.script = {"k": refusal}
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
    messages = [{"role": "user", "content": [{"type": "text", "text": "word " * 10_000}, image]}]
    answer = await proxy.post("/v1/messages", {"model": "any", "messages": messages})
    assert (answer.status, answer.headers["x-rotator-provider"], len(provider.calls)) == (200, "mock", 2)
    provider.script = {}
    assert (await proxy.chat("any")).headers["x-rotator-provider"] == "groq"
