"""What each target is sent for the requests that are hardest to carry across."""

import base64
import json
import re
from dataclasses import replace

import pytest

from rotator.dialects import edits, opaque, schemas
from rotator.dialects.apis import BY_NAME
from rotator.dialects.reading import UnfitError
from rotator.providers.facts import UNKNOWN, ModelFacts, model_facts
from rotator.providers.rules import FieldEdits
from tests.dialects.samples import SCHEMA
from tests.harness import HI
from tests.replay.crossing import cross_request, fitting_for

PNG = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "iVBORw0KGgo="}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0x"}}
FUNCTION = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}


def sent(request, client, wire, provider=None, facts=UNKNOWN, **options):
    """The body, and the fields that were dropped."""
    fitting = replace(fitting_for(wire, provider), facts=facts, **options)
    if client == wire:
        return BY_NAME[wire].fit(request, fitting), fitting.dropped
    return cross_request(request, client, wire, fitting).body, fitting.dropped


def tool_turns(*call_ids, **fields):
    function = {"name": "weather", "arguments": "{}"}
    calls = [{"id": call_id, "type": "function", "function": function} for call_id in call_ids]
    results = [{"role": "tool", "tool_call_id": call_id, "content": "mild"} for call_id in call_ids]
    return [{"role": "assistant", "tool_calls": calls, **fields}, *results]


def with_result(*content, **fields):
    use = {"type": "tool_use", "id": "toolu_1", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": list(content), **fields}
    return {"messages": [*HI, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]}


def test_files_in_a_tools_result_follow_it_where_a_result_holds_only_text():
    body, _ = sent(with_result({"type": "text", "text": "Seen."}, PNG, PDF), "messages", "chat", "openai")
    result, attached = body["messages"][2:]
    assert result == {"role": "tool", "tool_call_id": "toolu_1", "content": "Seen."}
    assert (attached["role"], [part["type"] for part in attached["content"]]) == ("user", ["text", "image_url", "file"])
    assert attached["content"][2]["file"] == {
        "filename": "document.pdf",
        "file_data": "data:application/pdf;base64,JVBERi0x",
    }


@pytest.mark.parametrize("wire", ["chat", "responses", "gemini"])
def test_text_documents_failures_and_tool_references_arrive(wire):
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "The key fact."}}
    reference = {"type": "tool_reference", "tool_name": "exchange_rate"}
    text = json.dumps(sent(with_result(document, reference, is_error=True), "messages", wire)[0])
    assert all(words in text for words in ("Notes", "The key fact.", "exchange_rate")) and "error" in text.lower()


def user_says(part):
    return {"messages": [{"role": "user", "content": [{"type": "text", "text": "This:"}, part]}]}


@pytest.mark.parametrize(
    ("request_", "client", "wire", "part"),
    [
        (user_says({"type": "input_audio", "input_audio": {"data": "AA==", "format": "wav"}}), "chat", "messages", 1),
        (user_says({"type": "video_url", "video_url": {"url": "https://example.com/a.mp4"}}), "chat", "messages", 1),
        (user_says({"type": "file", "file": {"file_id": "file-1"}}), "chat", "gemini", 1),
        (user_says({"type": "hologram"}), "messages", "chat", 1),
        ({"messages": HI, "n": 2}, "chat", "messages", "n"),
        (
            {"messages": HI, "tools": [{"type": "web_search_20250305", "name": "web_search"}]},
            "messages",
            "chat",
            "tools[0]",
        ),
        ({"input": "hi", "tools": [{"type": "web_search"}]}, "responses", "chat", "tools[0]"),
        ({"input": "hi", "previous_response_id": "resp_1"}, "responses", "responses", "previous_response_id"),
        ({"contents": [], "cachedContent": "cachedContents/1"}, "gemini", "chat", "cachedContent"),
    ],
)
def test_content_that_cannot_arrive_is_refused_by_name(request_, client, wire, part):
    with pytest.raises(UnfitError) as raised:
        sent(request_, client, wire, "ollama" if wire in ("chat", "responses") else None)
    assert raised.value.param == (f"messages[0].content[{part}]" if isinstance(part, int) else part)


@pytest.mark.parametrize(
    ("wire", "provider", "expected"),
    [
        ("responses", "openai", '"web_search"'),
        ("gemini", "gemini", "googleSearch"),
        ("chat", "openrouter", "web_search_options"),
    ],
)
def test_a_web_search_goes_to_a_provider_that_can_run_one(wire, provider, expected):
    request = {"messages": HI, "tools": [{"type": "web_search_20250305", "name": "web_search"}]}
    assert expected in json.dumps(sent(request, "messages", wire, provider)[0])


def test_tuning_with_no_counterpart_is_named_and_tuning_that_asks_for_nothing_is_not():
    tuning = {"seed": 1, "logit_bias": {"1": 2}, "frequency_penalty": 0, "n": 1, "store": False, "stop": "END"}
    body, dropped = sent({"messages": HI, **tuning}, "chat", "messages")
    assert (sorted(dropped), body["stop_sequences"]) == (["logit_bias", "seed"], ["END"])
    assert "frequencyPenalty" not in sent({"messages": HI, **tuning}, "chat", "gemini")[0]["generationConfig"]


@pytest.mark.parametrize("wire", ["chat", "responses"])
def test_optional_properties_stay_optional(wire):
    output = {"format": {"type": "json_schema", "schema": SCHEMA | {"additionalProperties": False}}}
    request = {
        "messages": HI,
        "output_config": output,
        "tools": [{"name": "w", "input_schema": SCHEMA, "strict": True}],
    }
    text = json.dumps(sent(request, "messages", wire)[0])
    assert text.count('"required": ["city"]') == 2 and '"strict": true' not in text
    output["format"]["schema"]["required"] = ["city", "days"]
    assert '"strict": true' in json.dumps(sent(request, "messages", wire)[0])


def test_claude_is_held_to_a_schema_where_it_can_be_and_told_it_elsewhere():
    bounded = {"type": "object", "properties": {"minimum": {"type": "integer", "minimum": 1}}}
    request = {"messages": HI, "response_format": {"type": "json_schema", "json_schema": {"schema": bounded}}}
    fitted = sent(request, "chat", "messages")[0]["output_config"]["format"]["schema"]
    assert fitted["properties"] == {"minimum": {"type": "integer", "description": '{"minimum":1}'}}
    assert fitted["additionalProperties"] is False
    assert (
        '"minimum":1'
        in sent(request, "chat", "messages", facts=ModelFacts(output_schema=False))[0]["system"][0]["text"]
    )
    assert "JSON" in str(
        sent({"messages": HI, "response_format": {"type": "json_object"}}, "chat", "messages")[0]["system"]
    )


def test_geminis_own_schemas_snake_case_and_calls_without_ids_are_read():
    schema = {"type": "OBJECT", "properties": {"type": {"type": "STRING", "nullable": True, "max_length": "5"}}}
    calls = [{"function_call": {"name": name, "args": {}}} for name in ("a.b", "c")]
    results = [{"function_response": {"name": name, "response": {"from": name}}} for name in ("c", "a.b")]
    sound = {"inline_data": {"mime_type": "audio/mp3", "data": base64.urlsafe_b64encode(b"\xfb\xff").decode()}}
    contents = [{"parts": [sound]}, {"role": "model", "parts": calls}, {"role": "user", "parts": results}]
    tools = [{"function_declarations": [{"name": "a.b", "parameters": schema}]}]
    body, _ = sent({"contents": contents, "tools": tools}, "gemini", "chat")
    heard, asked, *answers = body["messages"]
    [function] = [tool["function"] for tool in body["tools"]]
    assert function["parameters"]["properties"] == {"type": {"type": ["string", "null"], "maxLength": 5}}
    assert re.fullmatch(r"\w+", function["name"]) and asked["tool_calls"][0]["function"]["name"] == function["name"]
    assert [answer["tool_call_id"] for answer in answers] == [call["id"] for call in reversed(asked["tool_calls"])]
    assert heard["content"][0]["input_audio"] == {"data": "+/8=", "format": "mp3"}


def test_a_history_for_mistral_has_its_ids_roles_and_order():
    opening = [{"role": "developer", "content": "Be brief."}, {"role": "user", "name": "ann", "content": "hi"}]
    history = [*opening, *tool_turns("call_0", "toolu_long_id"), *tool_turns("call_0", reasoning_content="Hmm."), *HI]
    messages = sent({"messages": history}, "chat", "chat", "mistral")[0]["messages"]
    called = [call["id"] for message in messages for call in message.get("tool_calls", ())]
    assert all(re.fullmatch("[A-Za-z0-9]{9}", call_id) for call_id in called) and len(set(called)) == 3
    assert [message["tool_call_id"] for message in messages if message["role"] == "tool"] == called
    assert [message["role"] for message in (messages[0], *messages[-3:])] == ["system", "tool", "assistant", "user"]
    assert not any("name" in message or "reasoning_content" in message for message in messages)


@pytest.mark.parametrize("provider", ["groq", "cerebras"])
def test_strict_providers_get_reasoning_in_their_one_field(provider):
    foreign = {"reasoning_content": "Hmm.", "thinking_blocks": [{"signature": "s"}], "provider_specific_fields": {}}
    turn = sent({"messages": [*HI, *tool_turns("c", **foreign)]}, "chat", "chat", provider)[0]["messages"][1]
    assert (set(turn), turn["reasoning"]) == ({"role", "tool_calls", "reasoning"}, "Hmm.")


@pytest.mark.parametrize("mark", ["__sig__" + base64.urlsafe_b64encode(b"S" * 99).decode(), "__thought__" + "S" * 99])
def test_ids_from_the_first_release_still_carry_their_signature_to_gemini_alone(mark):
    request = {"messages": [*HI, *tool_turns(f"call_1{mark}")]}
    for wire in ("chat", "gemini"):
        assert "S" * 99 in json.dumps(sent(request, "chat", wire, "gemini")[0])
    for wire in ("chat", "responses", "messages"):
        text = json.dumps(sent(request, "chat", wire)[0])
        assert text.count('"call_1"') == 2 and mark not in text and "SSS" not in text


def test_unsigned_thinking_is_kept_from_anthropic_and_thinking_waits_for_the_next_turn():
    request = with_result() | {"thinking": {"type": "enabled", "budget_tokens": 2000}, "max_tokens": 4000}
    request["messages"][1]["content"].insert(0, {"type": "thinking", "thinking": "Hmm.", "signature": ""})
    body, dropped = sent(request, "messages", "messages")
    assert "Hmm." not in json.dumps(body) and "thinking" not in body and dropped == ["thinking"]
    assert sent(request, "messages", "messages", "deepseek")[0] == request | {"model": "model"}


@pytest.mark.parametrize(
    ("fields", "thinking", "dropped"),
    [
        ({"max_tokens": 1000}, None, ["thinking"]),
        ({"max_tokens": 3000}, {"type": "enabled", "budget_tokens": 1500}, []),
        ({"temperature": 0.2}, {"type": "enabled", "budget_tokens": 4096}, ["temperature"]),
        ({"tools": [FUNCTION], "tool_choice": "required"}, None, ["thinking"]),
    ],
)
def test_claudes_thinking_gives_way_to_a_cap_or_a_forced_call_and_sampling_to_it(fields, thinking, dropped):
    body, named = sent({"messages": HI, "reasoning_effort": "high", **fields}, "chat", "messages")
    assert (body.get("thinking"), named) == (thinking, dropped)


def test_effort_and_the_output_cap_are_fitted_to_the_model():
    request = {
        "messages": HI,
        "max_tokens": 64000,
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "max"},
    }
    body, _ = sent(request, "messages", "chat", facts=ModelFacts(output=8000))
    assert (body["max_tokens"], body["reasoning_effort"]) == (8000, "high")
    body, dropped = sent(request, "messages", "chat", facts=ModelFacts(reasons=False))
    assert "reasoning_effort" not in body and dropped == ["thinking"]
    request = {"input": "hi", "reasoning": {"effort": "low"}}
    body, _ = sent(request, "responses", "messages", facts=ModelFacts(adaptive_thinking=True))
    assert (body["thinking"], body["output_config"]) == ({"type": "adaptive"}, {"effort": "low"})
    for model, config in (("gemini-3-pro", {"thinkingLevel": "LOW"}), ("gemini-2.5-pro", {"thinkingBudget": 1024})):
        assert sent(request, "responses", "gemini", model=model)[0]["generationConfig"]["thinkingConfig"] == config


def test_a_system_turn_between_a_call_and_its_result_moves_after_it():
    request = with_result({"type": "text", "text": "Done."})
    request["messages"].insert(2, {"role": "system", "content": "Mind the time."})
    for provider, role in (("openai", "system"), ("ollama", "user")):
        messages = sent(request, "messages", "chat", provider)[0]["messages"]
        assert [message["role"] for message in messages] == ["user", "assistant", "tool", role]


def test_a_conversation_is_marked_for_claudes_cache_unless_its_client_marked_it():
    request = {"messages": [{"role": "system", "content": "Rules."}, *HI, *tool_turns("a"), *tool_turns("b")]}
    body, _ = sent(request, "chat", "messages")
    marked = ["cache_control" in blocks[-1] for blocks in (body["system"], *(m["content"] for m in body["messages"]))]
    assert marked == [True, False, False, True, False, True]
    assert "cache_control" not in json.dumps(sent({"messages": HI}, "chat", "messages")[0])
    own = {"type": "text", "text": "Rules.", "cache_control": {"type": "ephemeral", "ttl": "1h"}}
    request["messages"][0]["content"] = [own]
    body, _ = sent(request, "chat", "messages")
    assert body["system"] == [own] and "cache_control" not in json.dumps(body["messages"])


def test_edits_reach_into_objects_and_lists_and_leave_the_original_alone():
    original = {"a": {"b": 1, "c": 2}, "messages": [{"x": 1, "y": 2}, "odd"], "top_k": 3}
    body, changes = (
        dict(original),
        FieldEdits({"a.b", "messages.x", "absent"}, {"messages.y": "messages.z", "top_k": "a.k"}, {"d.e": 4}),
    )
    assert edits.apply(changes, body) == ["a.b", "messages.x"]
    assert body == {"a": {"c": 2, "k": 3}, "messages": [{"z": 2}, "odd"], "d": {"e": 4}}
    assert original == {"a": {"b": 1, "c": 2}, "messages": [{"x": 1, "y": 2}, "odd"], "top_k": 3}


def test_facts_come_from_the_bundled_table_by_provider():
    facts = model_facts("openai", "gpt-4o")
    assert facts.images and facts.context > facts.output > 0 and not facts.reasons
    assert (
        model_facts("groq", "gpt-4o")
        is model_facts("openai", "sample_spec")
        is model_facts("openai", '": {')
        is UNKNOWN
    )


def test_a_relayed_history_has_the_order_and_the_parts_that_mistral_takes():
    file = {"type": "file", "file": {"file_data": "data:application/pdf;base64,JVBERi0x"}}
    marked = {"type": "text", "text": "Read.", "cache_control": {"type": "ephemeral"}}
    said = {"role": "assistant", "content": "Well,"}
    history = [{"role": "user", "content": [marked, file]}, said, {"role": "developer", "content": "Go on."}, said]
    body, dropped = sent({"messages": history}, "chat", "chat", "mistral")
    asked, _, reminder, begun = body["messages"]
    assert asked["content"] == [
        {"type": "text", "text": "Read."},
        {"type": "document_url", "document_url": file["file"]["file_data"]},
    ]
    assert (reminder["role"], begun["prefix"], dropped) == ("user", True, ["cache_control"])


def test_alternatives_at_the_top_of_a_tools_schema_are_described_and_their_properties_kept():
    either = [{"properties": {name: {"type": "string"}}, "required": [name]} for name in ("city", "airport")]
    tool = {"type": "function", "function": {"name": "weather", "parameters": {"oneOf": either}}}
    schema = sent({"messages": HI, "tools": [tool]}, "chat", "messages")[0]["tools"][0]["input_schema"]
    assert "oneOf" not in schema and set(schema["properties"]) == {"city", "airport"}
    assert json.loads(schema["description"]) == {"oneOf": either}


def test_the_tools_that_anthropic_defines_are_described_to_other_models():
    kinds = {"bash": "bash_20250124", "edit": "text_editor_20250728", "memory": "memory_20250818"}
    request = {"messages": HI, "tools": [{"type": kind, "name": name} for name, kind in kinds.items()]}
    functions = [tool["function"] for tool in sent(request, "messages", "chat")[0]["tools"]]
    assert [function["name"] for function in functions] == list(kinds)
    assert all(function["description"] and "command" in function["parameters"]["properties"] for function in functions)


def test_audio_crosses_to_responses_and_back():
    sound = [{"role": "user", "content": [{"type": "input_audio", "input_audio": {"data": "AA==", "format": "mp3"}}]}]
    body, _ = sent({"messages": sound}, "chat", "responses")
    assert body["input"][0]["content"] == [{"type": "input_audio", "audio_url": "data:audio/mpeg;base64,AA=="}]
    assert sent(body, "responses", "chat")[0]["messages"] == sound


@pytest.mark.parametrize(("wire", "has_detail"), [("responses", True), ("messages", False), ("gemini", False)])
def test_a_tools_strictness_and_an_images_detail_are_named_where_they_are_lost(wire, has_detail):
    image = {"type": "image_url", "image_url": {"url": "https://example.com/a.png", "detail": "low"}}
    tool = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}, "strict": True}}
    _, dropped = sent({"messages": [{"role": "user", "content": [image]}], "tools": [tool]}, "chat", wire)
    assert dropped == ([] if has_detail else ["messages[0].content[0].detail"]) + ["tools.strict"]


@pytest.mark.parametrize("config", ["generationConfig", "generation_config"])
@pytest.mark.parametrize("cap", ["maxOutputTokens", "max_output_tokens"])
def test_a_gemini_cap_is_lowered_in_either_spelling(config, cap):
    body, _ = sent({"contents": [], config: {cap: 999_999}}, "gemini", "gemini", facts=ModelFacts(output=100))
    assert body[config] == {cap: 100}


def test_a_bare_reference_keeps_its_id_when_the_reasoning_before_it_is_removed():
    foreign = {"type": "reasoning", "encrypted_content": opaque.pack([])}
    assert sent({"input": [foreign, {"id": "msg_abc"}]}, "responses", "responses")[0]["input"] == [{"id": "msg_abc"}]


def test_a_stray_result_does_not_cost_a_call_its_real_one():
    call, result = tool_turns("a")
    stray = {"role": "tool", "tool_call_id": "x", "content": "stray"}
    messages = sent({"messages": [*HI, call, stray, result]}, "chat", "chat", facts=ModelFacts(unpaired_calls=False))[
        0
    ]["messages"]
    assert messages[2] == result and messages[3]["role"] == "user" and "stray" in messages[3]["content"]


def test_a_schema_with_both_one_of_and_any_of_loses_neither():
    either = {"anyOf": [{"type": "string"}], "oneOf": [{"const": "only"}]}
    fitted = schemas.for_anthropic({"type": "object", "properties": {"a": either}})["properties"]["a"]
    assert fitted["anyOf"] == either["anyOf"] and "only" in fitted["description"]
