"""Adapts a Responses request, relayed or translated, to what its target accepts. Unknown fields are kept."""

from typing import Any

from rotator.dialects.fields import as_dict, as_text, dicts_in
from rotator.dialects.fitting import CallIds, Fitting
from rotator.dialects.form import Json
from rotator.dialects.pairs import paired_items, valid_arguments
from rotator.dialects.reading import UnfitError
from rotator.dialects.responses.ids import ITEM_MARK, original_id
from rotator.dialects.responses.read_request import NEEDS_STORAGE, is_mislabelled_as_encrypted, refuse_stored_state
from rotator.dialects.state import is_reference

CALL_IDS = r".{1,64}"
_PLAIN_ITEMS = (
    None,
    "message",
    "reasoning",
    "function_call",
    "function_call_output",
    "mcp_call",
    "mcp_list_tools",
    "mcp_approval_request",
    "mcp_approval_response",
)


def is_plain(request: Json) -> bool:
    """Returns whether the request can be relayed to a provider that only emulates this API on top of chat.

    Such a provider may silently ignore the features that it does not know.
    """
    if as_dict(as_dict(request.get("text")).get("format")).get("type") == "json_schema":
        return False
    kinds = (as_text(tool.get("type")) for tool in dicts_in(request.get("tools")))
    if any(kind.startswith(("custom", "namespace", "web_search", "tool_search")) for kind in kinds):
        return False
    return all(item.get("type") in _PLAIN_ITEMS for item in dicts_in(request.get("input")))


def fit(request: Json, fitting: Fitting) -> Json:
    """Returns a copy of the request that the target accepts, and records dropped fields on `fitting`."""
    body = {**request, "model": fitting.model}
    if not fitting.rules.stores_responses:
        refuse_stored_state(body)
        fitting.remove(body, "background")  # the caller then gets a finished response, with nothing to poll
    fitting.cap_output(body, "max_output_tokens")
    if not fitting.facts.sampling:
        fitting.remove(body, "temperature", "top_p")
    if isinstance(items := body.get("input"), list):
        is_whole_history = not any(map(body.get, NEEDS_STORAGE))
        body["input"] = _items(
            paired_items(items) if is_whole_history and not fitting.facts.unpaired_calls else items, fitting
        )
    return body


def _items(items: list[Any], fitting: Fitting) -> list[Any]:
    ids = CallIds(CALL_IDS)
    fitted = []
    # True after a reasoning item is removed. The items that follow it lose their ids, because OpenAI rejects an item
    # that has an id but lacks the reasoning that led to it.
    orphaned = False
    for position, item in enumerate(items):
        if isinstance(item, dict):
            item = _repaired(item)
            kind = as_text(item.get("type"))
            if kind == "reasoning":
                if orphaned := not _may_send_back(item, fitting):
                    continue
            elif kind == "compaction" and fitting.is_foreign(as_text(item.get("encrypted_content"))):
                raise UnfitError(f"input[{position}]", "a history that another provider has compacted")
            elif "id" in item and (ITEM_MARK in as_text(item["id"]) or (orphaned and not is_reference(item))):
                item = {name: value for name, value in item.items() if name != "id"}
            if isinstance(call_id := item.get("call_id"), str):
                item = item | {"call_id": ids.of_result(call_id) if kind.endswith("_output") else ids.of_call(call_id)}
        fitted.append(item)
    return fitted


def _repaired(item: Json) -> Json:
    """Returns the item with cut arguments, mislabelled plain text or a replaced reasoning id put right."""
    match item.get("type"):
        case "function_call" if "arguments" in item:
            return item | {"arguments": valid_arguments(item["arguments"])}
        case "agent_message" if any(map(is_mislabelled_as_encrypted, parts := dicts_in(item.get("content")))):
            texts = (
                {"type": "input_text", "text": one["encrypted_content"]} if is_mislabelled_as_encrypted(one) else one
                for one in parts
            )
            return item | {"content": list(texts)}
        case "reasoning" if original := original_id(as_text(item.get("id"))):
            return item | {"id": original}
    return item


def _may_send_back(item: Json, fitting: Fitting) -> bool:
    """Returns whether a reasoning item from the history may be sent to this target."""
    if state := item.get("encrypted_content") or item.get("id"):
        return ITEM_MARK not in as_text(item.get("id")) and fitting.owns_state(state, "responses")
    return fitting.rules.emulates_dialects and not fitting.stateless
