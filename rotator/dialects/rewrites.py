"""Finds, in a provider's error, a rewrite of the request that would get it accepted."""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal

from rotator.dialects.fields import as_count, as_dict, camel_case, dicts_in
from rotator.dialects.form import Json
from rotator.dialects.overflow import room_stated
from rotator.dialects.tuning import only_tunes
from rotator.model.request import CHAT
from rotator.providers.facts import ModelFacts
from rotator.providers.rules import FieldEdits

_UNKNOWN = re.compile(
    r"unknown|unrecogni[sz]ed|unsupported|unexpected|not (\w+ )?(support|permit|allow|enabl|recogni|accept|availab)"
    r"|n't support|extra[_ ](inputs|fields|forbidden)|additional propert|cannot find field|deprecated|only supported"
    r"|must be verified|must be one of",
    re.IGNORECASE,
)
_REFUSED_STATE = re.compile(
    r"invalid\W+signature|(thought|thinking).?signature|signature.{0,60}thinking|encrypted.content|expected\W+thinking"
    r"|redacted_thinking|of type 'reasoning'|item with id 'rs_",
    re.IGNORECASE,
)
_OTHER_ROUTE = re.compile(r"only supported in v1/responses|not supported in the v1/chat|use /?v1/responses", re.I)
_NOT_THE_ROUTE = re.compile(r"model\b|previous.response|item\b|deployment|function|file", re.IGNORECASE)
_CONDITIONAL = re.compile(r"\b(when|unless|together|both|combination|at the same time|with (function )?tools)\b", re.I)
_NAMES_CAP = re.compile(r"max_?(completion_|output_?)?tokens", re.IGNORECASE)
_DEPENDS_ON_INPUT = re.compile(r"input|prompt|messages|budget|per min|afford", re.IGNORECASE)

_GROUPS = ("generationConfig", "reasoning", "text", "output_config")
_TURN_FIELDS = ("reasoning_content", "reasoning_details", "thinking_blocks", "provider_specific_fields", "reasoning")
MAX_FIELDS = 200
# How providers refer to a field without giving its name.
_DESCRIBED = {
    re.compile(r"\b(thinking|reasoning)\b", re.I): ("reasoning_effort", "reasoning", "thinking", "thinkingConfig"),
    re.compile(r"\bpenalty\b", re.I): ("frequencyPenalty", "presencePenalty"),
    re.compile(r"reasoning summar", re.I): ("summary",),
    re.compile(r"encrypted content is not supported", re.I): ("include",),
}
# Errors which show that a model lacks an ability, by the ability's name in ModelFacts. The request is then refitted.
_LACKS = {
    "adaptive_thinking": re.compile(r"\badaptive\W+(thinking )?is\s+not\s+supported", re.I),
    "thinking_budget": re.compile(r"\.enabled\W+is not supported", re.I),
    "takes_effort": re.compile(r"not support the effort parameter", re.I),
    "forced_tools": re.compile(
        r"tool_choice\W.{0,80}\bnot (\w+ )?support|support\w* (this |forced )?tool.(choice|use)", re.I
    ),
    "named_tools": re.compile(r"ignores a named tool_choice"),
    "schemas": re.compile(
        r"response_format type is unavailable|json_schema.{0,40}not support|not support.{0,40}json_schema", re.I
    ),
    "late_system": re.compile(r"\brole\b.{0,80}\bsystem\b|\bsystem\b.{0,20}\brole\b|messages\W+\d+\W+role", re.I),
    "developer_role": re.compile(
        r"\brole\b.{0,80}\bdeveloper\b|\bdeveloper\b.{0,20}\brole\b|messages\W+\d+\W+role", re.I
    ),
}
_OUTPUT_CAPS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "generationConfig.maxOutputTokens")
_OTHER_NAMES = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}


@dataclass(frozen=True, slots=True)
class Rewrite:
    """A change to a request for one target.

    It drops, renames or caps a field, marks an ability as lacking in the model, avoids a route, or leaves out all
    opaque state.
    """

    kind: Literal["drop", "rename", "cap", "lacks", "avoid", "stateless"]
    name: str = ""
    value: str | int = ""  # the new name; the cap; or the one value for which the field is dropped
    lasting: bool = True  # False if the error was specific to this request, so the rewrite is not remembered


AVOID_ROUTE = Rewrite("avoid")
STATELESS = Rewrite("stateless", lasting=False)
# Each chat template words these errors differently, so they are not matched by text. Both repairs are tried after
# any client error that might be about the history, if they would change the request.
HISTORY_REPAIRS = [[Rewrite("lacks", "unpaired_calls")], [Rewrite("lacks", "loose_turns")]]


def as_edits(rewrites: list[Rewrite], body: Json) -> FieldEdits:
    """Returns the field edits that carry out the drop, rename and cap rewrites on this request."""
    dropped, renamed, lowered = set(), {}, dict[str, int]()
    for rewrite in rewrites:
        name, held = rewrite.name, _value_at(body, rewrite.name)
        if rewrite.kind == "drop" and rewrite.value in ("", held) and _may_drop(name, held, body):
            dropped.add(name)
        elif rewrite.kind == "rename":
            renamed[name] = str(rewrite.value)
        elif rewrite.kind == "cap":
            for path, asked in _caps_asked(body).items():
                lowered[path] = min(lowered.get(path, asked), int(rewrite.value))
    return FieldEdits(frozenset(dropped), renamed, {renamed.get(name, name): cap for name, cap in lowered.items()})


def corrected(facts: ModelFacts, rewrites: list[Rewrite]) -> ModelFacts:
    """Returns the facts with each ability that a rewrite marks as lacking set to False."""
    lacked: dict[str, Any] = {rewrite.name: False for rewrite in rewrites if rewrite.kind == "lacks"}
    return replace(facts, **lacked)


def _value_at(body: Json, path: str) -> Any:
    group, _, name = path.rpartition(".")
    return (as_dict(body.get(group)) if group else body).get(name)


def _caps_asked(body: Json) -> dict[str, int]:
    return {path: asked for path in _OUTPUT_CAPS if (asked := as_count(_value_at(body, path)))}


def refuses_state(message: str) -> bool:
    """Returns whether an error message rejects the request's opaque state."""
    return bool(_REFUSED_STATE.search(message))


def lacks_route(route: str, status: int, message: str) -> bool:
    """Returns whether an error means that the server lacks the route, entirely or for this model.

    A 404, 405 or 501 alone does not count for chat, where it means that the base URL is wrong.
    """
    is_missing = route != CHAT and status in (404, 405, 501) and not _NOT_THE_ROUTE.search(message)
    return is_missing or bool(_OTHER_ROUTE.search(message))


def lacking(message: str) -> list[Rewrite]:
    """Returns a rewrite for each ability that an error message says the model lacks."""
    return [Rewrite("lacks", ability) for ability, pattern in _LACKS.items() if pattern.search(message)]


def stated_cap(message: str, body: Json) -> list[Rewrite]:
    """Returns a rewrite that lowers the output cap to the maximum that the error states, if it states one.

    Agents often ask for more output than a model can give.
    """
    asked = max(_caps_asked(body).values(), default=0)
    if not _NAMES_CAP.search(message) or _DEPENDS_ON_INPUT.search(message):
        return []
    allowed = [number for number in map(int, re.findall(r"\b\d{4,7}\b", message)) if number < asked]
    return [Rewrite("cap", value=max(allowed))] if allowed else []


def cap_that_fits(message: str, body: Json, tokens: int) -> list[Rewrite]:
    """Returns a lower cap, if the error says that the cap and a prompt of about `tokens` overflow the context."""
    asked = max(_caps_asked(body).values(), default=0)
    room = room_stated(message, tokens, asked) if asked else None
    return [Rewrite("cap", value=room, lasting=False)] if room else []


def unknown_fields(message: str, param: str | None, body: Json) -> list[Rewrite]:
    """Returns rewrites that drop or rename the tuning fields of `body` that an error names as unknown."""
    if "stream_options" in body and re.search("stream_options|include_usage", f"{message} {param}"):
        return [Rewrite("drop", "stream_options")]  # mostly our own addition, so any complaint about it will do
    if not _UNKNOWN.search(message):
        return []
    words = set(re.findall(r"\w+", f"{message} {param or ''}"))
    if "messages" in words and (named := [name for name in _TURN_FIELDS if name in words]):
        held = {name for turn in dicts_in(body.get("messages")) for name in turn}
        if refused := [Rewrite("drop", f"messages.{name}") for name in named if name in held]:
            return refused
    for old, new in _OTHER_NAMES.items():
        if old in words and old in body and "messages" in body and (new in words or old != "max_tokens"):
            return [Rewrite("rename", old, new)]
    paths = _tuning_paths(body)
    found = [path for path in paths if path == param] or [path for path in paths if _is_named(path, message, words)]
    if not found:
        described = [names for pattern, names in _DESCRIBED.items() if pattern.search(message)]
        found = [path for path in paths if described and path.rpartition(".")[2] in described[-1]]
    # If both `reasoning` and `reasoning.summary` match, only the narrower is dropped.
    narrowest = [path for path in found if not any(other.startswith(f"{path}.") for other in found)]
    return [_dropping(path, _value_at(body, path), message, words) for path in narrowest]


def _dropping(path: str, value: object, message: str, words: set[str]) -> Rewrite:
    """Returns the rewrite that drops a field.

    If the error names the field's value, only that value is dropped. If it objects to a combination of fields, the
    rewrite is not remembered.
    """
    refused_value = value if isinstance(value, str) and value in words else ""
    return Rewrite("drop", path, refused_value, lasting=not _CONDITIONAL.search(message))


def _tuning_paths(body: Json) -> list[str]:
    groups = [("", body), *((f"{name}.", as_dict(body.get(name))) for name in _GROUPS)]
    held = ((prefix + name, value) for prefix, fields in groups for name, value in fields.items() if "." not in name)
    return [path for path, value in held if _may_drop(path, value, body)][:MAX_FIELDS]


def _may_drop(path: str, value: object, body: Json) -> bool:
    """Returns whether a field may be dropped. In chat, `store` always may, since chat stores nothing by default."""
    group, _, name = path.rpartition(".")
    return group == "messages" or only_tunes(name, value) or (path == "store" and "messages" in body)


def _is_named(path: str, message: str, words: set[str]) -> bool:
    """Returns whether an error message names the field.

    A name that is also an ordinary word, such as `user`, counts only where quotes or wording mark it as a name.
    """
    name = path.rpartition(".")[2]
    if not name.isalpha() or not name.islower():
        return any(name in (word, camel_case(word)) for word in words)
    quoted = rf"""(?<!role )(?<!role: )[`'"]([\w.]+\.)?{name}\\?[`'"]"""
    introduced = rf"\b(field|parameter|argument|property|supplied)s?:? {name}\b"
    leading = rf"(^|[.:] ){name}(:| is| not)|\.{name}\b"
    return bool(re.search(f"{quoted}|{introduced}|{leading}", message, re.IGNORECASE))
