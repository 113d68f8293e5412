"""Replies with providers' oddities, as each client receives them."""

import json

import pytest

from rotator.dialects.bills import bill_in
from rotator.dialects.chat.repair import ToolCallRepairer
from tests.dialects.samples import SCHEMA
from tests.harness import events_of
from tests.provider import DONE, chunk, completion, gemini
from tests.replay.crossing import cross_reply, cross_request
from tests.replay.replies import hear

CLIENTS = ["responses", "messages", "gemini"]


def stream_of(*events):
    return "".join(event if isinstance(event, str) else f"data: {json.dumps(event)}\n\n" for event in events)


def piece(index, arguments, name="", call_id=""):
    return chunk({"tool_calls": [{"index": index, "id": call_id, "function": {"name": name, "arguments": arguments}}]})


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize(
    "events",
    [
        [piece(0, "", "a", "1"), piece(1, "", "b", "2"), piece(0, '{"x":'), piece(1, '{"y":2}'), piece(0, "1}")],
        [piece(0, '{"x":', "a", "1"), chunk(" "), piece(0, "1}"), piece(1, '{"y":2}', "b", "2")],
        [piece(0, '{"x":1}', "a", "1"), piece(0, '{"y":2}', "b", "2")],
        [piece(None, '{"x":1}', "a"), piece(None, '{"y":', "b"), piece(None, "2}"), piece(5, "")],
        [piece(0, '{"x":', "a", "1"), piece(0, "1}", "a", "1"), piece(1, {"y": 2}, "b", "2")],
    ],
    ids=["interleaved", "text within", "all numbered 0", "no index or id", "name repeated"],
)
def test_calls_come_out_whole_and_in_order_with_no_finish_reason(client, events):
    heard = hear(client, cross_reply(stream_of(*events, DONE), "chat", client))
    assert (heard.calls, heard.stop) == ([["a", {"x": 1}], ["b", {"y": 2}]], "tool_calls")


@pytest.mark.parametrize("client", CLIENTS)
def test_mistrals_parts_and_a_run_of_equal_chunks_are_text(client):
    parts = [{"type": "thinking", "thinking": [{"type": "text", "text": "Hmm."}]}, {"type": "text", "text": "Four."}]
    assert hear(client, cross_reply(json.dumps(completion({"content": parts})), "chat", client)).text == "Four."
    streamed = stream_of(chunk({"content": parts}), *[chunk("ha")] * 200, DONE)
    assert hear(client, cross_reply(streamed, "chat", client)).text == "Four." + "ha" * 200


def test_reasoning_in_responses_has_each_of_its_events():
    streamed = stream_of(chunk({"reasoning": "Hm"}), chunk({"reasoning": "m."}), chunk("Yes.", "stop"))
    events = events_of(cross_reply(streamed, "chat", "responses"))
    assert [event["type"].removeprefix("response.") for event in events[2:9]] == [
        *("output_item.added", "reasoning_summary_part.added", *["reasoning_summary_text.delta"] * 2),
        *("reasoning_summary_text.done", "reasoning_summary_part.done", "output_item.done"),
    ]
    item, response = events[8]["item"], events[-1]["response"]
    assert item["summary"][0]["text"] == "Hmm." and item["encrypted_content"] and response["output"][0] == item
    assert [event["sequence_number"] for event in events] == list(range(len(events))) and response["model"] == "m"


@pytest.mark.parametrize("streamed", [False, True])
def test_custom_namespaced_and_search_tools_are_functions_only_on_the_way(streamed):
    patch = {"type": "custom", "name": "apply_patch", "format": {"type": "grammar", "definition": "start: PATCH"}}
    spaced = {"type": "namespace", "name": "mcp__docs__", "tools": [{"type": "function", "name": "find"}]}
    search = {"type": "tool_search", "execution": "client", "parameters": SCHEMA}
    request = {"input": [{"role": "user", "content": "hi"}], "tools": [patch, spaced, search]}
    translation = cross_request(request, "responses", "chat")
    functions = [tool["function"] for tool in translation.body["tools"]]
    assert "start: PATCH" in functions[0]["description"]
    given = ['{"input":"*** a\\n"}', "{}", '{"city":"Oslo"}']
    made = [{"name": function["name"], "arguments": text} for function, text in zip(functions, given, strict=True)]
    calls = [{"id": f"c{index}", "type": "function", "function": function} for index, function in enumerate(made)]
    body = (
        stream_of(*(chunk({"tool_calls": [call]}) for call in calls))
        if streamed
        else json.dumps(completion({"tool_calls": calls}))
    )
    written = cross_reply(body, "chat", "responses", translation)
    custom, function, found = output = (events_of(written)[-1]["response"] if streamed else json.loads(written))[
        "output"
    ]
    assert (custom["type"], custom["name"], custom["input"]) == ("custom_tool_call", "apply_patch", "*** a\n")
    assert (function["name"], function["namespace"]) == ("find", "mcp__docs__")
    assert (found["type"], found["arguments"]) == ("tool_search_call", {"city": "Oslo"})
    again = cross_request(request | {"input": request["input"] + output}, "responses", "chat")
    assert again.body["messages"][1]["tool_calls"] == calls


def test_a_signature_on_geminis_text_neither_splits_nor_ends_a_messages_answer():
    request = {"messages": [], "thinking": {"type": "adaptive"}}
    streamed = stream_of(
        gemini({"text": "One ", "thoughtSignature": "c2ln"}), gemini({"text": "two."}, finishReason="STOP")
    )
    events = events_of(cross_reply(streamed, "gemini", "messages", cross_request(request, "messages", "gemini")))
    assert [event["content_block"]["type"] for event in events if "content_block" in event] == ["text"]


@pytest.mark.parametrize("client", ["chat", "responses", "messages"])
def test_images_and_sources_in_a_reply_arrive(client):
    sources = {"groundingChunks": [{"web": {"uri": "https://example.com/a", "title": "A"}}]}
    parts = {"inlineData": {"mimeType": "image/png", "data": "iVBORw0KGgo="}}, {"text": "Look."}
    answer = gemini(*parts, finishReason="STOP", groundingMetadata=sources)
    for body in (json.dumps(answer), stream_of(answer)):
        written = cross_reply(body, "gemini", client)
        assert "iVBORw0KGgo=" in written and "https://example.com/a" in written


@pytest.mark.parametrize("streamed", [False, True])
def test_a_signature_after_the_text_costs_a_responses_message_neither_its_citations_nor_its_status(streamed):
    grounding = {"groundingChunks": [{"web": {"uri": "https://example.com/a", "title": "A"}}]}
    reply = gemini({"text": "Yes.", "thoughtSignature": "abc"}, finishReason="MAX_TOKENS", groundingMetadata=grounding)
    written = cross_reply(stream_of(reply) if streamed else json.dumps(reply), "gemini", "responses")
    message, reasoning = (events_of(written)[-1]["response"] if streamed else json.loads(written))["output"]
    assert [cited["url"] for cited in message["content"][0]["annotations"]] == ["https://example.com/a"]
    assert message["status"] == "incomplete" and reasoning["encrypted_content"]


@pytest.mark.parametrize(("client", "streamed"), [("responses", False), ("responses", True), ("messages", False)])
def test_text_keeps_its_citations_when_a_call_follows_it(client, streamed):
    grounding = {"groundingChunks": [{"web": {"uri": "https://example.com/a", "title": "A"}}]}
    reply = gemini({"text": "Yes."}, {"functionCall": {"name": "f"}}, finishReason="STOP", groundingMetadata=grounding)
    written = cross_reply(stream_of(reply) if streamed else json.dumps(reply), "gemini", client)
    final = events_of(written)[-1]["response"] if streamed else json.loads(written)
    text = final["output"][0]["content"][0] if client == "responses" else final["content"][0]
    assert [cited["url"] for cited in text.get("annotations") or text.get("citations") or ()] == [
        "https://example.com/a"
    ]


def test_a_bill_whose_iterations_hold_nothing_is_its_totals():
    assert bill_in({"usage": {"iterations": [None]}}).usage.total == 0


def test_arguments_that_come_as_an_object_survive_a_later_signature():
    signed = chunk({"tool_calls": [{"index": 0, "extra_content": {"google": {"thought_signature": "abc"}}}]})
    events = stream_of(piece(0, {"a": 1}, "f", "1"), signed, chunk(finish="stop"))
    [call] = events_of(ToolCallRepairer("gemini").feed(events.encode()).decode())[-1]["choices"][0]["delta"][
        "tool_calls"
    ]
    assert json.loads(call["function"]["arguments"]) == {"a": 1}
