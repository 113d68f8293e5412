"""Fits a Responses request, relayed or translated, to its target. Unknown fields stay."""

from typing import Any

from rotator.dialects.fields import as_text, dicts_in
from rotator.dialects.fitting import CallIds, Fitting
from rotator.dialects.form import Json
from rotator.dialects.reading import UnfitError
from rotator.dialects.responses.read_request import refuse_stored_state
from rotator.dialects.responses.write_reply import ITEM_MARK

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
    """Whether a provider that only imitates the API takes all of the request. It may ignore what it does not know."""
    kinds = (as_text(tool.get("type")) for tool in dicts_in(request.get("tools")))
    if any(kind.startswith(("custom", "namespace", "web_search", "tool_search")) for kind in kinds):
        return False
    return all(item.get("type") in _PLAIN_ITEMS for item in dicts_in(request.get("input")))


def fit(request: Json, fitting: Fitting) -> Json:
    body = {**request, "model": fitting.model}
    if not fitting.rules.stores_responses:
        refuse_stored_state(body)
        fitting.remove(body, "background")  # the response then comes finished
    fitting.cap_output(body, "max_output_tokens")
    if not fitting.facts.sampling:
        fitting.remove(body, "temperature", "top_p")
    if isinstance(items := body.get("input"), list):
        body["input"] = _items(items, fitting)
    return body


def _items(items: list[Any], fitting: Fitting) -> list[Any]:
    ids = CallIds(CALL_IDS)
    fitted = []
    orphaned = False  # an item that has an id is refused without the reasoning that led to it
    for position, item in enumerate(items):
        if isinstance(item, dict):
            kind = as_text(item.get("type"))
            if kind == "reasoning":
                if orphaned := not _may_return(item, fitting):
                    continue
            elif kind == "compaction" and fitting.is_foreign(as_text(item.get("encrypted_content"))):
                raise UnfitError(f"input[{position}]", "a history that another provider has compacted")
            elif "id" in item and (ITEM_MARK in as_text(item["id"]) or (orphaned and kind != "item_reference")):
                item = {name: value for name, value in item.items() if name != "id"}
            if isinstance(call_id := item.get("call_id"), str):
                item = item | {"call_id": ids.of_result(call_id) if kind.endswith("_output") else ids.of_call(call_id)}
        fitted.append(item)
    return fitted


def _may_return(item: Json, fitting: Fitting) -> bool:
    if state := item.get("encrypted_content") or item.get("id"):
        return ITEM_MARK not in as_text(item.get("id")) and fitting.owns_state(state, "responses")
    return fitting.rules.imitates and not fitting.stateless
