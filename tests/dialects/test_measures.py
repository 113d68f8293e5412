"""What the pool learns of a request before it is sent."""

import pytest

from rotator.dialects import requests


@pytest.mark.parametrize(
    ("body", "level"),
    [
        ({"reasoning_effort": "max"}, 2),
        ({"reasoning": {"effort": "max"}}, 2),
        ({"reasoning": {"max_tokens": 100}}, 1),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}, 2),
        ({"generationConfig": {"thinkingConfig": {"thinkingBudget": 0}}}, 0),
    ],
)
def test_the_reasoning_that_a_request_asks_for_is_told_in_every_dialect(body, level):
    assert requests.reasoning_level(body) == level
