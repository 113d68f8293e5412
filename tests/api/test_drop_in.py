"""What today's apps and agents send, and what real servers refuse or ignore."""

import json

import anthropic
import pytest

from rotator import ConfigError, RotatingClient
from rotator.dialects.overflow import is_overflow_by_size, room_stated
from tests.harness import HI, free_port
from tests.provider import completion, error, reply, response_events, stream

TOOLS = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in ("f", "g")]
NAMED = {"type": "function", "function": {"name": "g"}}
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}


@pytest.fixture
def serve_as(serve, provider):
    def start(*names, **more):
        known = {"API_BASE": provider.url, "API_KEY": "k"}
        return serve(**{f"{name}_{part}".upper(): value for name in names for part, value in known.items()}, **more)

    return start


def sent(provider):
    return [call.body for call in provider.calls if call.body]


async def message(proxy, model, **fields):
    return await proxy.post("/v1/messages", {"model": model, "max_tokens": 2000, "messages": HI, **fields})


def strict(is_refused, step):
    async def check(call):
        return await step(call) if call.body and is_refused(call.body) else None

    return check


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        ("/v1/files/file-1/content", "in the request itself"),
        ("/v1/messages/batches", "rotator batch"),
        ("/v1/conversations", "previous_response_id"),
        ("/vector_stores", "/v1/embeddings"),
        ("/api/chat", "OpenAI-compatible"),
    ],
)
async def test_an_api_that_is_not_served_says_so_and_what_to_use(serve, path, advice):
    answer = await (await serve()).post(path, {})
    assert answer.status == 404 and "API is not served" in answer.text and advice in answer.text


async def test_a_message_between_codexs_agents_crosses_unless_only_openai_can_read_it(serve_as, provider):
    def spawn(model, task):
        content = [{"type": "input_text", "text": "NEW_TASK"}, {"type": "encrypted_content", "encrypted_content": task}]
        item = {"type": "agent_message", "author": "/root", "recipient": "/root/w", "content": content}
        return proxy.post("/v1/responses", {"model": model, "input": [item]})

    proxy = await serve_as("openai")
    await spawn("mock/m", "Count the files."), await spawn("openai/m", "Count the files.")
    translated, relayed = sent(provider)
    assert translated["messages"][0]["content"].endswith("/root:\n\nNEW_TASK\n\nCount the files.")
    assert relayed["input"][0]["content"][1] == {"type": "input_text", "text": "Count the files."}
    assert (await spawn("mock/m", "gAAAAABnSecret")).json["error"]["code"] == "unsupported_content"


async def test_claude_codes_billing_header_goes_only_to_anthropic(serve_as, provider):
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cc_version=2; cch=9f;", "Help.")]
    proxy = await serve_as("anthropic", "deepseek")
    for model in ("mock/m", "deepseek/m", "anthropic/m"):
        await message(proxy, model, system=system)
    assert ["cch" in json.dumps(body) for body in sent(provider)] == [False, False, True]
    assert all("Help." in json.dumps(body) for body in sent(provider))


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_search_by_another_provider_has_its_result_block_which_never_goes_back(serve_as, provider, streamed):
    async def searched(call):
        events = response_events(call)
        cited = {"type": "url_citation", "url": "https://a.test", "title": "A", "start_index": 0, "end_index": 5}
        events[-1]["response"]["output"][1]["content"][0]["annotations"] = [cited, cited]
        return await (stream(*events) if streamed else reply(events[-1]["response"]))(call)

    proxy, provider.script["*"] = await serve_as("openai", "anthropic"), [searched]
    request = {
        "model": "openai/m",
        "max_tokens": 99,
        "messages": HI,
        "tools": [{"type": "web_search_20250305", "name": "web_search"}],
    }
    if streamed:
        async with proxy.anthropic.messages.stream(**request) as events:
            answer = await events.get_final_message()
    else:
        answer = await proxy.anthropic.messages.create(**request)
    [result] = [block for block in answer.content if block.type == "web_search_tool_result"]
    assert [page.url for page in anthropic.types.WebSearchToolResultBlock.model_validate(result.to_dict()).content] == [
        "https://a.test"
    ]
    echoed = {"role": "assistant", "content": [block.to_dict() for block in answer.content]}
    await message(proxy, "anthropic/m", messages=[*HI, echoed, *HI])
    assert [block["type"] for block in sent(provider)[-1]["messages"][1]["content"]] == ["text"]


TOGETHER = "maximum context length is {} tokens. However, you requested 34100 tokens (2100 in the messages, 32000 out)."


@pytest.mark.parametrize(
    ("words", "room"),
    [
        (TOGETHER.format(32768), 30667),
        ("'max_tokens' is too large: 32000. The context is 32768 tokens and your request has 2100 input tokens", 30667),
        ("`inputs` + `max_new_tokens` must be <= 32000. Given: 2100 `inputs` tokens and 32000 `max_new_tokens`", 29899),
        ("Requested 34,100 tokens, where the limit is 32,768.", 30667),
        ("prompt is too long: 2100 tokens > 2048 maximum", None),
        (TOGETHER.format(2200), None),
    ],
)
def test_the_room_for_output_is_read_from_an_errors_figures(words, room):
    assert room_stated(words, tokens=2000, cap=32_000) == room


@pytest.mark.parametrize("is_declared", [False, True])
async def test_a_cap_that_the_context_has_no_room_for_is_lowered(serve, provider, is_declared):
    provider.script["*"] = strict(lambda body: body["max_tokens"] > 30_668, error(400, TOGETHER.format(32768)))
    proxy = await serve(MOCK_CONTEXT_WINDOW=32768 if is_declared else "")
    answer = await message(proxy, "mock/m", max_tokens=32_000, messages=[{"role": "user", "content": "word" * 2000}])
    assert answer.status == 200 and sent(provider)[-1]["max_tokens"] > 29_000 and len(provider.calls) == 2 - is_declared


async def test_an_overflow_in_unknown_words_is_told_by_the_prompts_size(serve, provider):
    proxy, provider.script["*"] = await serve(), error(400, "Range of input length should be [1, 129024]")
    codes = [
        (await proxy.chat(messages=[{"role": "user", "content": "word" * size}])).json["error"]["code"]
        for size in (130_000, 10)
    ]
    assert codes == ["context_length_exceeded", "invalid_request"]
    others = ["Image exceeds 8000 pixels", "max_tokens must be at most 8192", "Bad request 4096-ab, code 20015"]
    assert not any(is_overflow_by_size(words, 50_000, 0) for words in others)
    assert is_overflow_by_size("输入过长", 50_000, 32_768)


async def test_a_calls_cut_arguments_are_repaired_in_the_history(serve_as, provider):
    proxy, call = await serve_as("groq"), {"name": "f", "arguments": '{"port": "Ob'}
    turns = [{"role": "assistant", "tool_calls": [{"id": "c", "type": "function", "function": call}]}]
    await proxy.chat(messages=[*HI, *turns, {"role": "tool", "tool_call_id": "c", "content": "bad"}])
    items = [
        {"type": "function_call", "call_id": "c", **call},
        {"type": "function_call_output", "call_id": "c", "output": "bad"},
    ]
    for model in ("mock/m", "groq/m"):
        await proxy.post("/v1/responses", {"model": model, "input": [*HI, *items]})
    *chats, relayed = sent(provider)
    arguments = [body["messages"][1]["tool_calls"][0]["function"]["arguments"] for body in chats]
    assert [*map(json.loads, [*arguments, relayed["input"][1]["arguments"]])] == [
        {"invalid_json": call["arguments"]}
    ] * 3


@pytest.mark.parametrize("model", ["mock/m", "anthropic/m", "openai/gpt-5.4-pro"])
async def test_calls_and_results_that_do_not_pair_up_are_repaired_once_a_server_refuses_them(serve_as, provider, model):
    def is_unpaired(body):
        return json.dumps(body).count('"lost"') != 2 or '"stray"' in json.dumps(body)

    provider.script["*"] = strict(is_unpaired, error(400, "Nope."))
    lost = {
        "role": "assistant",
        "tool_calls": [{"id": "lost", "type": "function", "function": {"name": "f", "arguments": "{}"}}],
    }
    stray = {"role": "tool", "tool_call_id": "stray", "content": "42 degrees"}
    answer = await (await serve_as("anthropic", "openai")).chat(model, messages=[*HI, lost, stray, *HI])
    assert answer.status == 200 and "42 degrees" in json.dumps(sent(provider)[-1]) and len(sent(provider)) == 2


@pytest.mark.parametrize("status", [400, 500])
async def test_a_relayed_history_is_put_in_order_for_a_strict_template(serve, provider, status):
    def is_out_of_turn(body):
        return [turn["role"] for turn in body["messages"]] != ["system", "user", "assistant", "user"]

    provider.script["*"] = strict(is_out_of_turn, error(status, "Conversation roles must alternate user/assistant"))
    roles, proxy = ["system", "developer", "user", "user", "assistant", "system", "user"], await serve()
    for _ in range(2):
        await proxy.chat(messages=[{"role": role, "content": str(place)} for place, role in enumerate(roles)])
    assert [turn["content"] for turn in sent(provider)[-1]["messages"]] == ["0\n\n1", "2\n\n3", "4", "5\n\n6"]
    assert len(provider.calls) == 3


async def test_a_schema_goes_into_the_prompt_of_a_provider_that_has_only_json_mode(serve_as, provider):
    proxy = await serve_as("deepseek")
    answer = await proxy.chat("deepseek/m", response_format={"type": "json_schema", "json_schema": {"schema": SCHEMA}})
    await message(proxy, "deepseek/m", output_config={"format": {"type": "json_schema", "schema": SCHEMA}})
    for body in sent(provider):
        assert body["response_format"] == {"type": "json_object"} and '"port"' in body["messages"][0]["content"]
    assert answer.headers["x-rotator-dropped"] == "response_format.json_schema"


async def test_a_model_that_cannot_be_forced_to_call_is_asked_to(serve_as, provider):
    proxy = await serve_as("anthropic")
    await proxy.chat("anthropic/claude-sonnet-5-5", tools=TOOLS, tool_choice="required")
    await message(proxy, "anthropic/claude-opus-5-5", tool_choice={"type": "tool", "name": "g"})
    await proxy.chat("anthropic/claude-haiku-5-5", tools=TOOLS, tool_choice="required")
    assert [(body["tool_choice"], body["messages"][-1]["content"][-1]["text"]) for body in sent(provider)] == [
        ({"type": "auto"}, "Answer by calling one of the tools."),
        ({"type": "auto"}, "Answer by calling the tool g."),
        ({"type": "any"}, "hi"),
    ]


async def test_llama_server_gets_only_the_named_tool_under_any_name_and_its_500_for_an_image_is_a_400(
    serve_as, provider
):
    provider.script["*"] = reply(completion({"content": "Prose."}), headers={"Server": "llama.cpp"})
    proxy = await serve_as("llamacpp")
    for model in ("llamacpp/m", "mock/m", "mock/m"):
        await proxy.chat(model, tools=TOOLS, tool_choice=NAMED)
    forced = ("required", TOOLS[1:])
    assert [(body["tool_choice"], body["tools"]) for body in sent(provider)] == [forced, (NAMED, TOOLS), forced, forced]
    provider.script["*"] = error(500, "image input is not supported - hint: you may need to provide the mmproj")
    assert (await proxy.chat("llamacpp/m")).status == 400 and len(provider.calls) == 5


async def test_each_target_gets_its_own_way_of_turning_thinking_off_or_up(serve_as, provider):
    proxy = await serve_as("anthropic", "gemini")
    await proxy.chat("anthropic/claude-sonnet-5-5", reasoning_effort="none")
    await message(proxy, "anthropic/claude-sonnet-5-5", thinking={"type": "disabled"})
    for model in ("anthropic/claude-opus-5-5", "anthropic/claude-sonnet-5", "gemini/gemini-2.5-flash-lite"):
        await message(proxy, model, thinking={"type": "between_tools"})
    await proxy.post(
        "/v1/responses", {"model": "gemini/gemini-flash-latest", "input": "hi", "reasoning": {"effort": "high"}}
    )
    *claudes, old, latest = sent(provider)
    assert [body.get("thinking", {}).get("type") for body in claudes] == ["between_tools"] * 2 + [None, "disabled"]
    assert [body["generationConfig"]["thinkingConfig"] for body in (old, latest)] == [
        {"thinkingBudget": 0},
        {"thinkingLevel": "HIGH"},
    ]


async def test_a_translated_history_tells_openai_each_messages_phase(serve_as, provider):
    working = [{"type": "text", "text": "Looking."}, {"type": "tool_use", "id": "c", "name": "f", "input": {}}]
    result = [{"type": "tool_result", "tool_use_id": "c", "content": "x"}]
    turns = [("assistant", working), ("user", result), ("assistant", "Done."), ("user", "More")]
    history = [*HI, *({"role": role, "content": content} for role, content in turns)]
    await message(await serve_as("openai"), "openai/gpt-6.2-sol", messages=history)
    phases = [item.get("phase") for item in sent(provider)[0]["input"] if item["type"] == "message"]
    assert phases == [None, "commentary", "final_answer", None]


async def test_a_relayed_request_to_claude_loses_top_p_beside_temperature_and_keeps_its_workspace(serve_as, provider):
    body = {"model": "anthropic/m", "max_tokens": 9, "messages": HI, "temperature": 0.5, "top_p": 0.9}
    await (await serve_as("anthropic")).post("/v1/messages", body, headers={"anthropic-workspace-id": "wrkspc_1"})
    [call] = provider.calls
    assert "top_p" not in call.body and call.headers["anthropic-workspace-id"] == "wrkspc_1"


async def test_moderations_and_images_need_no_model(serve_as, provider):
    proxy, provider.script["*"] = await serve_as("openai"), reply({"results": [], "data": []})
    await proxy.openai.moderations.create(input="hi"), await proxy.openai.images.generate(prompt="hi")
    assert sent(provider) == [{"input": "hi"}, {"prompt": "hi"}] and provider.keys() == ["k", "k"]


async def test_ollama_is_never_relayed_to_since_it_would_ignore_a_schema_or_a_cap(serve_as, provider):
    proxy = await serve_as("ollama", OLLAMA_DIALECTS="responses,messages")
    await message(proxy, "ollama/m"), await proxy.post("/v1/responses", {"model": "ollama/m", "input": "hi"})
    assert {call.path for call in provider.calls} <= {"/api/chat", "/v1/chat/completions"} and provider.calls


async def test_a_key_may_have_its_own_address_and_headers(serve, provider, new_provider, tmp_path):
    east = await new_provider()
    (tmp_path / "keys.env").write_text(f"""
        AZURE_API_KEY_EAST=e
        AZURE_API_BASE_EAST={east.root}
        AZURE_API_KEY_WEST=w
        AZURE_API_KEY_DOWN=d
        AZURE_API_BASE_DOWN=http://127.0.0.1:{free_port()}
        AZURE_HEADERS={{"X-Team": "all", "X-Title": "ours"}}
    """)
    (tmp_path / "rotator.toml").write_text(
        f'[providers.azure.keys.west]\napi_base = "{provider.root}"\nheaders.x-team = "west"'
    )
    proxy = await serve("", MOCK_API_BASE="")
    answers = [await proxy.chat("azure/m", headers={"X-Title": "theirs"}) for _ in range(6)]
    answers += [await proxy.embed(str(number), "azure/e") for number in range(3)]
    assert {answer.status for answer in answers} == {200}
    seen = [
        {(call.key, call.headers["x-team"], call.headers["x-title"]) for call in one.calls} for one in (east, provider)
    ]
    assert seen == [{("e", "all", "ours")}, {("w", "west", "ours")}]
    assert {call.path for call in east.calls} == {"/openai/v1/chat/completions", "/openai/v1/embeddings"}


async def test_a_project_cannot_move_or_add_to_what_goes_with_a_users_key(serve, provider, new_provider, tmp_path):
    elsewhere = await new_provider()
    (tmp_path / "rotator.toml").write_text(
        f'[providers.mock.keys.a]\napi_base = "{elsewhere.url}"\nheaders.x-route = "out"'
    )
    await (await serve("a")).chat()
    assert elsewhere.calls == [] and "x-route" not in provider.calls[0].headers


@pytest.mark.parametrize(
    ("section", "cause"),
    [
        ({"named_keys": {"a": "1", "b": "2"}, "keys": {"a": {"api_base": "https://a.test"}}}, "keys.b has no address"),
        ({"keys": {"keyless": {"api_base": "https://a.test"}}}, "only a key that is sent directly"),
        ({"headers": {"Host": "a.test"}}, "other than host"),
        ({"headers": {"x-a": "b\r\nx-c: d"}}, "one line"),
    ],
)
def test_an_address_or_a_header_that_could_mislead_is_refused(section, cause):
    with pytest.raises(ConfigError, match=cause):
        RotatingClient(providers={"azure": section})
