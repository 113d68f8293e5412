"""A relayed Messages request is fitted to whichever of Claude's generations gets it."""

import pytest

from rotator.dialects.reading import UnfitError
from rotator.providers.facts import UNKNOWN, ModelFacts
from tests.dialects.test_requests import sent, with_result
from tests.harness import HI

OLDER = ModelFacts(adaptive_thinking=False, takes_effort=False, late_system=False)
NEWER = ModelFacts(adaptive_thinking=True, thinking_budget=False, always_thinks=True)
ADAPTIVE = {"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}
BUDGET = {"thinking": {"type": "enabled", "budget_tokens": 16384}}
FORMAT = {"format": {"type": "json_schema", "schema": {}}}


@pytest.mark.parametrize(
    ("facts", "given", "expected", "dropped"),
    [
        (OLDER, ADAPTIVE, BUDGET, []),
        (OLDER, BUDGET, BUDGET, []),
        (OLDER, {"output_config": {"effort": "low", **FORMAT}}, {"output_config": FORMAT}, ["output_config.effort"]),
        (
            NEWER,
            BUDGET,
            {"thinking": {"type": "adaptive", "display": "summarized"}, "output_config": {"effort": "high"}},
            [],
        ),
        (NEWER, ADAPTIVE, ADAPTIVE | {"output_config": {"effort": "high"}}, []),
        (NEWER, {"thinking": {"type": "disabled"}}, {}, ["thinking"]),
        (UNKNOWN, ADAPTIVE, ADAPTIVE, []),
        (UNKNOWN, BUDGET, BUDGET, []),
    ],
)
def test_thinking_takes_the_form_that_the_model_knows(facts, given, expected, dropped):
    request = {"model": "model", "messages": HI, "max_tokens": 32000}
    assert sent(request | given, "messages", "messages", facts=facts) == (request | expected, dropped)


def test_a_system_message_joins_the_users_turn_for_an_older_model():
    request = with_result({"type": "text", "text": "Done."})
    request["messages"].append({"role": "system", "content": "Mind the time."})
    assert sent(request, "messages", "messages", facts=NEWER)[0]["messages"] == request["messages"]
    last = sent(request, "messages", "messages", facts=OLDER)[0]["messages"][-1]
    assert (last["role"], [block["type"] for block in last["content"]]) == ("user", ["tool_result", "text"])
    request["messages"][-1]["content"] = [{"type": "tool_addition", "tool": {"name": "look"}}]
    with pytest.raises(UnfitError, match=r"messages\[3\]"):
        sent(request, "messages", "messages", facts=OLDER)
