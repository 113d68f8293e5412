"""Adapts a Messages request, relayed or translated, to what its target accepts. Unknown fields are kept."""

from typing import Any

from rotator.dialects.effort import MIN_BUDGET
from rotator.dialects.fields import as_count, as_dict, as_text, dicts_in
from rotator.dialects.fitting import CallIds, Fitting
from rotator.dialects.form import Json
from rotator.dialects.messages.generations import convert_thinking, without_system_turns
from rotator.dialects.messages.read_request import needs_anthropic, without_billing_header
from rotator.dialects.messages.write_reply import SEARCH_MARK
from rotator.dialects.pairs import paired_messages
from rotator.dialects.writing import call_instruction

CALL_IDS = r"[A-Za-z0-9_-]+"
_THINKING_BLOCKS = ("thinking", "redacted_thinking")
_SEARCH_BLOCKS = ("server_tool_use", "web_search_tool_result")
_PLAIN_BLOCKS = ("text", "image", "tool_use", "tool_result", *_THINKING_BLOCKS)


def is_plain(request: Json) -> bool:
    """Returns whether the request can be relayed to a provider that only emulates this API on top of chat.

    Such a provider may silently ignore the features that it does not know.
    """
    if needs_anthropic(request) or as_dict(request.get("output_config")).get("format") or request.get("output_format"):
        return False
    blocks = [block for message in dicts_in(request.get("messages")) for block in dicts_in(message.get("content"))]
    blocks += [inner for block in blocks for inner in dicts_in(block.get("content"))]
    if any(block.get("type") not in _PLAIN_BLOCKS for block in blocks):
        return False
    if any(tool.get("type") not in (None, "custom") for tool in dicts_in(request.get("tools"))):
        return False
    return all(message.get("role") != "system" for message in dicts_in(request.get("messages")))


def fit(request: Json, fitting: Fitting) -> Json:
    """Returns a copy of the request that the target accepts, and records dropped fields on `fitting`."""
    body = {**request, "model": fitting.model}
    fitting.cap_output(body, "max_tokens")
    if isinstance(messages := body.get("messages"), list):
        if not fitting.facts.late_system:
            messages = without_system_turns(messages)
        if not fitting.facts.unpaired_calls:
            messages = paired_messages(messages)
        ids = CallIds(CALL_IDS)
        fitted = (_message(message, ids, fitting) for message in messages)
        body["messages"] = [message for message in fitted if message is not None]
        if not fitting.facts.forced_tools:
            _ask_for_call(body, fitting)
    if "system" in body and not fitting.rules.signs_thinking:  # the target is not Anthropic itself
        body["system"] = without_billing_header(body["system"])
    if "thinking" in body or "output_config" in body:
        convert_thinking(body, fitting)
    if as_dict(body.get("thinking")).get("type") in ("enabled", "adaptive"):
        _fit_thinking(body, fitting)
    if not fitting.facts.sampling:
        fitting.remove(body, "temperature", "top_p", "top_k")
    has_both = body.get("temperature") is not None and "top_p" in body  # Claude takes only one of the two
    if has_both and not fitting.rules.emulates_dialects and body.pop("top_p") != 1:
        fitting.drop("top_p")
    return body


def _ask_for_call(body: Json, fitting: Fitting) -> None:
    """Replaces a forced `tool_choice` with an instruction, placed last so that the cached prefix still matches."""
    choice, messages = dict(as_dict(body.get("tool_choice"))), body["messages"]
    if choice.get("type") not in ("any", "tool"):
        return
    instruction = {"role": "system", "content": call_instruction(as_text(choice.pop("name", "")))}
    body |= {
        "tool_choice": choice | {"type": "auto"},
        "messages": messages[:-1] + without_system_turns([*messages[-1:], instruction]),
    }
    fitting.drop("tool_choice")


def _message(message: Any, ids: CallIds, fitting: Fitting) -> Any:
    """Returns the message with valid call ids and without other providers' blocks, or None if nothing is left."""
    if not isinstance(message, dict) or not isinstance(content := message.get("content"), list) or not content:
        return message
    blocks = []
    for block in content:
        kind = block.get("type") if isinstance(block, dict) else None
        if kind == "tool_use" and isinstance(block.get("id"), str):
            block = block | {"id": ids.of_call(block["id"])}
        elif kind == "tool_result" and isinstance(block.get("tool_use_id"), str):
            block = block | {"tool_use_id": ids.of_result(block["tool_use_id"])}
        elif kind in _THINKING_BLOCKS and not _may_send_back(block, fitting):
            continue
        elif kind in _SEARCH_BLOCKS and SEARCH_MARK in as_text(block.get("id") or block.get("tool_use_id")):
            continue  # written by `write_reply` to represent another provider's search
        elif kind == "text" and any(cited.get("encrypted_index") == "" for cited in dicts_in(block.get("citations"))):
            block = block | {"citations": None}  # the citations came from another provider's search
        blocks.append(block)
    return message | {"content": blocks} if blocks else None


def _may_send_back(block: Json, fitting: Fitting) -> bool:
    """Returns whether a thinking block from the history may be sent to this target."""
    if state := block.get("signature") or block.get("data"):
        return fitting.owns_state(state, "messages")
    return not (fitting.rules.signs_thinking or fitting.stateless)


def _fit_thinking(body: Json, fitting: Fitting) -> None:
    """Resolves conflicts with thinking: turns it off, or else lowers its budget and drops sampling settings."""
    thinking, cap = body["thinking"], as_count(body.get("max_tokens"))
    has_budget = thinking["type"] == "enabled"
    forces_a_call = as_dict(body.get("tool_choice")).get("type") in ("any", "tool")
    no_room = has_budget and 0 < cap <= MIN_BUDGET
    unsigned = (has_budget or fitting.stateless) and _continues_without_thinking(dicts_in(body.get("messages")))
    if (no_room or unsigned or (forces_a_call and has_budget)) and not fitting.rules.emulates_dialects:
        fitting.remove(body, "thinking")
        _keep_context_edits_valid(body)
        return
    if has_budget and 0 < cap <= as_count(thinking.get("budget_tokens")):
        body["thinking"] = thinking | {"budget_tokens": max(cap // 2, MIN_BUDGET)}
    if body.get("temperature") != 1:
        fitting.remove(body, "temperature")
    if isinstance(top_p := body.get("top_p"), int | float) and top_p < 0.95:
        fitting.remove(body, "top_p")
    fitting.remove(body, "top_k")


def _continues_without_thinking(messages: list[Json]) -> bool:
    """Returns whether the request continues an assistant turn, tool calls included, that began without thinking."""
    opening = None
    for message in reversed(messages):
        blocks = dicts_in(message.get("content"))
        if message.get("role") == "assistant":
            opening = blocks[0].get("type") if blocks else "text"
        elif message.get("role") == "user" and all(block.get("type") != "tool_result" for block in blocks):
            break
    return opening is not None and opening not in _THINKING_BLOCKS


def _keep_context_edits_valid(body: Json) -> None:
    """Removes the context edits that clear old thinking, which Anthropic rejects when thinking is off."""
    management = as_dict(body.get("context_management"))
    if edits := dicts_in(management.get("edits")):
        kept = [edit for edit in edits if not str(edit.get("type")).startswith("clear_thinking")]
        body["context_management"] = management | {"edits": kept}
