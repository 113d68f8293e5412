"""Tells which requests may be sent twice: those in which the provider only computes an answer."""

from rotator.dialects.apis import INSPECTORS
from rotator.dialects.fields import as_dict, as_text, camel_keys, dicts_in
from rotator.dialects.form import Json
from rotator.model.request import Request

_OWN_TOOLS = ("function", "custom", "namespace", "local_shell", "apply_patch")
_OWN_TOOL_FAMILIES = ("bash_", "text_editor_", "computer", "memory_")
_PURE_ROUTES = frozenset({*INSPECTORS, "rerank", "moderations"})
# Fields by which the provider runs tools, works in the background, or adds to something that it stores.
_ACTING_FIELDS = ("background", "conversation", "thread", "container", "mcp_servers", "plugins", "preset")


def is_hosted(tool: Json) -> bool:
    """Returns whether the provider runs the tool itself, and so feeds its results to the model."""
    if kind := as_text(tool.get("type")):
        return kind not in _OWN_TOOLS and not kind.startswith(_OWN_TOOL_FAMILIES) and tool.get("execution") != "client"
    return "name" not in tool and camel_keys(tool).keys() != {"functionDeclarations"}


def has_side_effects(request: Request) -> bool:
    """Returns whether a request is unsafe to send twice.

    It is if the provider may act on it, or may make images or audio, which cost too much to repeat.
    """
    body = request.body
    if request.route not in _PURE_ROUTES or any(map(body.get, _ACTING_FIELDS)) or "web_search_options" in body:
        return True
    tools = body.get("tools")
    if any(map(is_hosted, [tools] if isinstance(tools, dict) else dicts_in(tools))):
        return True
    config = camel_keys(as_dict(camel_keys(body).get("generationConfig")))
    wanted = f"{body.get('modalities')} {config.get('responseModalities')}".lower()
    is_stored_prompt = isinstance(body.get("prompt"), dict)  # it may bring tools of its own
    return is_stored_prompt or "image" in wanted or "audio" in wanted or "image" in as_text(body.get("model"))
