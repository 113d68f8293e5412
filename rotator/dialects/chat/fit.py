"""Adapts a Chat Completions request, relayed or translated, to what its target accepts. Unknown fields are kept."""

import re
from typing import Any

from rotator.dialects import opaque
from rotator.dialects.chat.read_request import thought_signature
from rotator.dialects.chat.turns import alternating, with_instruction
from rotator.dialects.fields import as_dict, as_text, dicts_in
from rotator.dialects.fitting import CallIds, Fitting
from rotator.dialects.form import Json
from rotator.dialects.opaque import OpaqueState
from rotator.dialects.pairs import paired_chat, valid_arguments
from rotator.dialects.writing import call_instruction, json_instruction

_CALL_FIELDS = frozenset({"id", "type", "function", "custom"})
_OPAQUE_FIELDS = ("reasoning_details", "thinking_blocks")
_REASONING_MODELS = re.compile(r"o\d|gpt-([5-9]|\d\d)")
_BRIDGE = {"role": "assistant", "content": "Noted."}  # inserted where only the assistant may follow a tool


def fit(request: Json, fitting: Fitting) -> Json:
    """Returns a copy of the request that the target accepts, and records dropped fields on `fitting`."""
    body = {**request, "model": fitting.model}
    may_rename = fitting.rules.chat.renames_cap and "max_tokens" in body
    if may_rename and (fitting.facts.reasons or _REASONING_MODELS.match(fitting.model)):
        body.setdefault("max_completion_tokens", body.pop("max_tokens"))
    if fitting.facts.output or fitting.facts.context:
        fitting.cap_output(body, "max_tokens")
        fitting.cap_output(body, "max_completion_tokens")
    if not fitting.facts.sampling:
        fitting.remove(body, "temperature", "top_p", "top_k")
    if isinstance(messages := body.get("messages"), list):
        body["messages"] = messages if fitting.facts.unpaired_calls else paired_chat(messages)
        if "response_format" in body:
            _fit_schema(body, fitting)
        if "tool_choice" in body:
            _fit_tool_choice(body, fitting)
        if not fitting.facts.loose_turns:
            body["messages"] = alternating(body["messages"], has_system_role=fitting.facts.late_system)
        body["messages"] = _messages(body["messages"], fitting)
    return body


def _fit_schema(body: Json, fitting: Fitting) -> None:
    """Replaces a JSON schema with JSON mode and an instruction, if the target cannot enforce schemas."""
    asked = as_dict(body["response_format"])
    if asked.get("type") == "json_schema" and (not fitting.rules.chat.json_schema or fitting.facts.schemas is False):
        instruction = json_instruction(as_dict(asked.get("json_schema")).get("schema"))
        body |= {
            "response_format": {"type": "json_object"},
            "messages": with_instruction(body["messages"], instruction),
        }
        fitting.drop("response_format.json_schema")


def _fit_tool_choice(body: Json, fitting: Fitting) -> None:
    """Rewrites a forced `tool_choice` that the target does not support.

    If it cannot be forced to call a tool, an instruction asks for the call. If it only cannot be told which tool, it is
    offered just the named one.
    """
    name = as_text(as_dict(as_dict(body["tool_choice"]).get("function")).get("name"))
    if (name or body["tool_choice"] == "required") and not fitting.facts.forced_tools:
        body |= {"tool_choice": "auto", "messages": with_instruction(body["messages"], call_instruction(name))}
        fitting.drop("tool_choice")
    elif name and not (fitting.rules.chat.named_tools and fitting.facts.named_tools):
        named = [tool for tool in dicts_in(body.get("tools")) if as_dict(tool.get("function")).get("name") == name]
        body |= {"tool_choice": "required", "tools": named}


def _messages(messages: list[Any], fitting: Fitting) -> list[Any]:
    rules = fitting.rules.chat
    ids = CallIds(rules.call_ids)
    fitted: list[Any] = []
    for message in messages:
        if isinstance(message, dict):
            role = message.get("role")
            if role == "assistant":
                message = _assistant(message, ids, fitting)
            elif role == "tool" and isinstance(message.get("tool_call_id"), str):
                message = message | {"tool_call_id": ids.of_result(message["tool_call_id"])}
            elif role == "developer" and not (rules.developer_role and fitting.facts.developer_role):
                message = message | {"role": "system"}
            if rules.turn_fields is not None:
                message = _with_allowed_fields(message, rules.turn_fields, fitting)
        fitted.append(message)
    return _in_fixed_order(fitted) if rules.fixed_order else fitted


def _with_allowed_fields(message: Json, allowed: frozenset[str], fitting: Fitting) -> Json:
    if not allowed.issuperset(message):
        if message.get("name") and "name" not in allowed and message.get("role") != "tool":
            fitting.drop("messages.name")
        message = {name: value for name, value in message.items() if name in allowed}
    if isinstance(parts := message.get("content"), list):
        return message | {"content": [_part(part, fitting) if isinstance(part, dict) else part for part in parts]}
    return message


def _part(original: Json, fitting: Fitting) -> Json:
    part = dict(original)
    fitting.remove(part, "cache_control")
    if fitting.rules.chat.document_part == "document_url" and (address := as_dict(part.get("file")).get("file_data")):
        return {"type": "document_url", "document_url": address}
    return part


def _in_fixed_order(messages: list[Any]) -> list[Any]:
    """Returns the messages adjusted to the ordering rules described at `ChatRules.fixed_order`."""
    ordered: list[Any] = []
    previous_role = None
    for message in messages:
        role = as_dict(message).get("role")
        if previous_role == "tool" and role not in ("tool", "assistant"):
            ordered.append(_BRIDGE)
        is_misplaced = role == "system" and previous_role in ("assistant", "tool")
        ordered.append(message | {"role": "user"} if is_misplaced else message)
        previous_role = role
    if previous_role == "assistant" and ordered[-1].get("content") and not ordered[-1].get("tool_calls"):
        ordered[-1] = {"prefix": True} | ordered[-1]
    return ordered


def _assistant(original: Json, ids: CallIds, fitting: Fitting) -> Json:
    rules, message = fitting.rules.chat, dict(original)
    if rules.reasoning_field:
        thoughts = [message.pop(name, None) for name in ("reasoning_content", "reasoning")]
        if (any(thoughts) and fitting.facts.reasons is not False) or (
            rules.needs_reasoning and message.get("tool_calls")
        ):
            message[rules.reasoning_field] = next(filter(None, thoughts), "")
    for name in _OPAQUE_FIELDS:
        if name in message and not _may_send_back(message[name], fitting):
            del message[name]
    if not rules.opaque_reasoning:
        _remove_thinking_parts(message)
    if calls := dicts_in(message.get("tool_calls")):
        message["tool_calls"] = [_call(call, ids, fitting, is_first=call is calls[0]) for call in calls]
    return message


def _may_send_back(blocks: Any, fitting: Fitting) -> bool:
    """Returns whether the target accepts reasoning blocks, and may be sent all the opaque state in these."""
    states = (as_text(block.get("signature") or block.get("data")) for block in dicts_in(blocks))
    return fitting.rules.chat.opaque_reasoning and all(fitting.owns_state(state, "chat") for state in states if state)


def _remove_thinking_parts(message: Json) -> None:
    """Removes the reasoning parts from a message's `content`. Only Mistral puts reasoning there."""
    parts = dicts_in(message.get("content"))
    if any(part.get("type") == "thinking" for part in parts):
        message["content"] = [part for part in parts if part.get("type") != "thinking"] or ""


def _call(original: Json, ids: CallIds, fitting: Fitting, *, is_first: bool) -> Json:
    """Returns a past tool call with a valid id and arguments, and any thought signature where the target wants it."""
    rules, given = fitting.rules.chat, original.get("id")
    if not isinstance(given, str):
        return original
    call = original | {"id": ids.of_call(given)}
    if "arguments" in (function := as_dict(call.get("function"))):
        call["function"] = function | {"arguments": valid_arguments(function["arguments"])}
    if rules.turn_fields is not None and not _CALL_FIELDS.issuperset(call):
        call = {name: value for name, value in call.items() if name in _CALL_FIELDS}
    if not rules.signatures:
        if opaque.plain_id(given) != given:  # an id that carries a signature came from another provider
            call.pop("extra_content", None)
        return call
    found = opaque.split_id(given)[1] or [OpaqueState("gemini", thought_signature(original))]
    signature = next((opaque_state.data for opaque_state in found if fitting.owns(opaque_state, "gemini")), "")
    if rules.signatures == "provider_specific_fields":
        return call | {"provider_specific_fields": {"thought_signature": signature}} if signature else call
    call.pop("extra_content", None)
    if signature or is_first:
        call["extra_content"] = {"google": {"thought_signature": signature or opaque.NO_SIGNATURE}}
    return call
