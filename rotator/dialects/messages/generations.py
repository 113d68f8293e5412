"""Converts a Messages request between the forms that older and newer Claude models take.

An older model thinks within a budget. A newer one thinks adaptively, takes an effort, and allows a system message
in mid-conversation. A client that knows its model only by an alias may send either form.
"""

from typing import Any

from rotator.dialects import effort
from rotator.dialects.fields import as_count, as_dict, as_text, dicts_in, present
from rotator.dialects.fitting import Fitting
from rotator.dialects.form import Json, Thinking
from rotator.dialects.reading import UnfitError


def convert_thinking(body: Json, fitting: Fitting) -> None:
    """Rewrites `thinking` and `output_config.effort` in place, into the form that the target model takes."""
    facts, thinking = fitting.facts, dict(as_dict(body.get("thinking")))
    config = dict(as_dict(body.get("output_config")))
    asked = Thinking("output_config.effort", as_text(config.get("effort")), as_count(thinking.pop("budget_tokens", 0)))
    kind, level = thinking.get("type"), asked.effort
    if kind == "adaptive" and facts.adaptive_thinking is False:
        body["thinking"] = thinking | {"type": "enabled", "budget_tokens": effort.budget(asked)}
    elif kind == "enabled" and not facts.thinking_budget:
        body["thinking"] = {"display": "summarized"} | thinking | {"type": "adaptive"}
        level = fitting.effort(asked)
    elif kind in ("disabled", "between_tools") and facts.always_thinks and facts.between_tools:
        body["thinking"] = {"type": "between_tools"}
    elif kind in ("disabled", "between_tools") and facts.always_thinks:
        fitting.remove(body, "thinking")
    elif kind == "between_tools" and not facts.between_tools and (facts.context or fitting.rules.emulates_dialects):
        body["thinking"] = {"type": "disabled"}

    if level and not facts.takes_effort:
        level = ""
        if kind != "adaptive":  # with adaptive thinking the effort became a budget, so it is not lost
            fitting.drop(asked.where)
    elif level and facts.adaptive_thinking is not None:  # the accepted levels are known only for Claude
        level = fitting.effort(asked)
    if level != asked.effort:
        config.pop("effort", None)
        body.pop("output_config", None)
        body |= present(output_config=config | present(effort=level))


def without_system_turns(messages: list[Any]) -> list[Any]:
    """Returns the messages with each system message merged into the user turn before it, or made a user turn."""
    fitted: list[Any] = []
    for position, message in enumerate(messages):
        if as_dict(message).get("role") != "system":
            fitted.append(message)
            continue
        blocks = _blocks(message)
        if any(block.get("type") != "text" for block in blocks):
            raise UnfitError(f"messages[{position}]", "a system message that holds more than text")
        if fitted and as_dict(fitted[-1]).get("role") == "user":
            fitted[-1] = fitted[-1] | {"content": _blocks(fitted[-1]) + blocks}
        elif blocks:
            fitted.append({"role": "user", "content": blocks})
    return fitted


def _blocks(message: Json) -> list[Json]:
    content = message.get("content")
    return [{"type": "text", "text": content}] if content and isinstance(content, str) else dicts_in(content)
