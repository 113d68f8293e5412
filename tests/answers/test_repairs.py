"""Tool calls go out whole, and a fumbled reply is repaired or asked for again where there is no doubt."""

import asyncio
import json

import pytest

from rotator.dialects.printed_calls import printed_calls
from tests.answers.callers import CALLERS
from tests.answers.scripted import Said, events_on
from tests.api.agents import SCHEMA, WIRES
from tests.harness import HI, TEXT, events_of
from tests.provider import completion, error, gemini, reply, stream

OSLO, BERGEN = '{"city": "Oslo"}', '{"city": "Bergen"}'
PRINTED = f'<tool_call>\n{{"name": "weather", "arguments": {OSLO}}}\n</tool_call>'
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
WANTS_JSON = {
    "chat": {"response_format": {"type": "json_object"}},
    "responses": {"text": {"format": {"type": "json_object"}}},
    "messages": {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
    "gemini": {"response_mime_type": "application/json"},
}


@pytest.mark.parametrize("wire", WIRES)
@pytest.mark.parametrize("client", CALLERS)
async def test_each_repair_is_made_in_each_crossing_however_the_text_is_split(serve_wire, provider, client, wire):
    proxy = await serve_wire(wire)

    async def heard(*replies, size=3, **fields):
        provider.calls, provider.script = [], {"*": [stream(*events_on(wire, said, size)) for said in replies]}
        answer = await CALLERS[client](proxy, "mock/m", **fields)
        assert len(provider.calls) == len(replies) and len(answer.ids) == 1
        return answer.said

    for size in (1, 500):
        assert await heard(Said("Hmm.", f"\n{PRINTED}\n{PRINTED}"), size=size) == Said("Hmm.", "", (OSLO, OSLO))
        thinking = Said(text=f"<think>\nA < b.\n</think>\n\n{PRINTED}")
        expected = Said(text="<think>\nA < b.\n</think>") if client == wire else Said("A < b.")
        said = await heard(thinking, size=size)
        assert said._replace(text=said.text.strip()) == expected._replace(calls=(OSLO,))
    assert await heard(Said(text=f"```json\n{OSLO}\n```\n"), **WANTS_JSON[client]) == Said(text=OSLO)
    assert await heard(Said(), Said(text="Hello")) == Said(text="Hello")
    assert await heard(Said(), Said()) == Said()
    if wire != "gemini":  # whose arguments are always JSON
        assert await heard(Said(calls=(OSLO, BERGEN[:-3])), Said(calls=(OSLO, BERGEN))) == Said(calls=(OSLO, BERGEN))
        assert await heard(Said("", "Well.", ("{city}",)), Said("", "Well.", (OSLO,))) == Said("", "Well.", (OSLO,))


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        (f"You would write {PRINTED}", {}),
        (f"```\n{PRINTED}\n```", {}),
        (f"{PRINTED} is how a call looks.", {}),
        (PRINTED.replace("weather", "launch"), {}),
        (PRINTED.replace(OSLO, '"Oslo"'), {}),
        (PRINTED, {"tool_choice": "none"}),
        (PRINTED, {"tools": None}),
        ('{"name": "weather", "arguments": {}}', WANTS_JSON["chat"]),
        ('{"name": "weather", "age": 3}', {}),
        (f"```json\n{OSLO}\n```", {}),
        (f"```json\n{OSLO}\n```\nThere it is.", WANTS_JSON["chat"]),
        ("```json\n{city}\n```", WANTS_JSON["chat"]),
        ("<think>Hmm.</think>Hello", {}),
    ],
)
async def test_in_any_doubt_a_relayed_reply_stays_the_providers_bytes(serve, provider, text, fields):
    events, whole = events_on("chat", Said(text=text), size=2), completion({"content": text})
    proxy, provider.script = await serve(), {"*": [stream(*events), reply(whole)]}
    streamed = await proxy.chat(stream=True, stream_options={"include_usage": True}, **{"tools": TOOLS} | fields)
    assert streamed.text == "".join(f"data: {json.dumps(event)}\n\n" for event in events[:-1]) + events[-1]
    assert (await proxy.chat(**{"tools": TOOLS} | fields)).text == json.dumps(whole)


async def test_a_think_tag_later_in_a_translated_reply_stays_text(serve_wire, provider):
    said = Said(text="<thinking> of <think>tags</think>")
    proxy, provider.script = await serve_wire("chat"), {"*": stream(*events_on("chat", said, size=2))}
    assert (await CALLERS["messages"](proxy, "mock/m")).said == said


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>{"name": "f", "arguments": {"a": "</tool_call>", "n": 2}}',
        '<tool_call>{"name": "f", "arguments": "{\\"a\\": \\"</tool_call>\\", \\"n\\": 2}"}</tool_call>',
        "<tool_call>\n<function=f>\n<parameter=a>\n</tool_call>\n</parameter>\n<parameter=n>\n2\n</parameter>\n</function>\n"
        "</tool_call>",
        "<tool_call>f\n<arg_key>a</arg_key>\n<arg_value></tool_call></arg_value>\n<arg_key>n</arg_key><arg_value>2"
        "</arg_value>\n</tool_call>",
        "<function=f>ARGUMENTS</function>",
        '<|python_tag|>{"name": "f", "parameters": ARGUMENTS}',
        '{"name": "f", "parameters": ARGUMENTS}',
        '[TOOL_CALLS] [{"name": "f", "arguments": ARGUMENTS, "id": "abcdefghi"}]',
        "[TOOL_CALLS]f[ARGS]ARGUMENTS",
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>ARGUMENTS"
        "<|tool_call_end|><|tool_calls_section_end|>",
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>ARGUMENTS<｜tool▁call▁end｜><｜tool▁calls▁end｜>",  # noqa: RUF001
    ],
)
def test_each_templates_form_is_read(text):
    arguments, schema = (
        '{"a": "</tool_call>", "n": 2}',
        {"properties": {"a": {"type": "string"}, "n": {"type": "integer"}}},
    )
    assert printed_calls(text.replace("ARGUMENTS", arguments), {"f": schema}) == [("f", arguments)]


async def test_whole_replies_are_repaired_and_asked_for_again_alike(serve, provider):
    def calling(arguments):
        call = {"id": "c", "type": "function", "function": {"name": "weather", "arguments": arguments}}
        return reply(completion({"tool_calls": [call]}, "tool_calls"))

    proxy = await serve()
    for steps in ([reply(completion({"content": PRINTED}))], [calling("{"), calling("{"), calling(OSLO)]):
        provider.script = {"*": steps}
        choice = (await proxy.chat(tools=TOOLS)).json["choices"][0]
        assert (choice["message"]["tool_calls"][0]["function"]["arguments"], choice["finish_reason"]) == (
            OSLO,
            "tool_calls",
        )
    provider.calls, provider.script = [], {"*": calling("{")}
    assert (await proxy.chat(tools=TOOLS)).status == 200 and len(provider.calls) == 3  # the agent can tell its model
    provider.script = {"*": reply(completion({"content": f"<think>Hmm.</think>```json\n{OSLO}\n```"}))}
    answer = await proxy.post("/v1/messages", {"model": "mock/m", "messages": HI} | WANTS_JSON["messages"])
    assert [block.get("thinking") or block["text"] for block in answer.json["content"]] == ["Hmm.", OSLO]


async def test_an_empty_answer_is_asked_for_once_more_and_is_still_better_than_an_error(serve_wire, provider):
    empty = reply(gemini(finishReason="STOP") | {"usageMetadata": {"promptTokenCount": 7}})
    proxy = await serve_wire("gemini")
    for steps, text in (([empty], TEXT), ([empty, empty], ""), ([empty, error(400, "Invalid value for role")], "")):
        provider.calls, provider.script = [], {"*": steps}
        assert (await proxy.chat()).json["choices"][0]["message"]["content"] == text and len(provider.calls) == 2
    attempts = (await proxy.get("/admin/requests")).json["requests"][-1]["attempts"]
    assert [(one["outcome"], one["purpose"], one["input_tokens"]) for one in attempts] == [
        ("bad_reply", None, 7),
        ("ok", "repeat", 7),
    ]


@pytest.mark.parametrize("wire", ["messages", "chat"])
@pytest.mark.parametrize("is_eager", [False, True])
async def test_text_goes_out_at_once_and_a_call_when_whole_unless_the_client_wants_it_sooner(
    serve_wire, provider, wire, is_eager
):
    events, goes_on = events_on(wire, Said(text="Well.", calls=(OSLO,))), asyncio.Event()
    at = next(number for number, event in enumerate(events) if "city" in str(event)) + 1
    proxy, provider.script = (
        await serve_wire(wire, ROTATOR_KEEPALIVE=0.05),
        {"*": stream(*events[:at], goes_on, *events[at:])},
    )
    tools = [{"name": "weather", "input_schema": SCHEMA, "eager_input_streaming": is_eager}]
    body = {"model": "mock/m", "messages": HI, "tools": tools, "stream": True}
    async with proxy.session.post(f"{proxy.url}/messages", json=body) as response:
        early = b""
        while b"Well." not in early or not early.endswith(b": keep-alive\n\n"):
            early += await response.content.readany()
        goes_on.set()
        deltas = [event.get("delta", {}) for event in events_of((early + await response.read()).decode())]
    assert (b"city" in early) is is_eager and "".join(delta.get("partial_json", "") for delta in deltas) == OSLO


async def test_a_server_that_is_loading_its_model_is_waited_for(serve, provider):
    proxy, provider.script = await serve("a"), {"*": [error(503, "Loading model", type="unavailable_error")] * 3}
    assert (await proxy.chat()).status == 200
    proxy, provider.script = await serve("a", ROTATOR_MAX_WAIT=0.2), {"*": error(503, "Loading model")}
    answer = await proxy.chat()
    assert (answer.status, answer.json["error"]["code"], answer.headers["Retry-After"]) == (503, "loading", "5")
    assert await proxy.states() == {"a": "ready"}
