import pytest

from rotator.dialects.rewrites import as_edits, stated_cap, unknown_fields

BODY = {
    "model": "m",
    "messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "reasoning_content": "Hmm."}],
    **{"store": True, "user": "ann", "top_k": 4, "temperature": 9, "max_tokens": 5, "n": 2, "stop": ["x"]},
    **{"reasoning_effort": "low", "tools": [{}], "documents": ["a"], "response_format": {"type": "json_object"}},
    "reasoning": {"effort": "low", "summary": "auto"},
    "generationConfig": {"frequencyPenalty": 1, "topP": 1},
}


@pytest.mark.parametrize(
    ("message", "cured"),
    [
        ("Unrecognized request argument supplied: top_k", ["top_k"]),
        ("property 'store' is unsupported", ["store"]),
        ("body.store: property 'body.store' is unsupported", ["store"]),
        ('{"detail":[{"type":"extra_forbidden","loc":["body","user"]},{"loc":["body","top_k"]}]}', ["user", "top_k"]),
        ("top_k: Extra inputs are not permitted", ["top_k"]),
        ("Unsupported parameter: 'stop' is not supported with this model.", ["stop"]),
        ("Unsupported parameter: 'reasoning.summary' is not supported with this model.", ["reasoning.summary"]),
        ("Unknown name \"top_p\" at 'generation_config': Cannot find field.", ["generationConfig.topP"]),
        ("Penalty is not enabled for models/m", ["generationConfig.frequencyPenalty"]),
        ('"m" does not support thinking', ["reasoning", "reasoning_effort"]),
        (
            "'messages.1' : for 'role:assistant', property 'reasoning_content' is unsupported",
            ["messages.reasoning_content"],
        ),
        ("Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.", ["max_tokens"]),
        ("Invalid 'temperature': decimal above maximum value.", []),
        ("Unexpected role 'user' after role 'tool'", []),
        ("This user is not allowed to store images.", []),
        ("'tools' and 'n' are not supported, nor 'documents', 'response_format' or 'max_tokens'", []),
    ],
)
def test_only_tuning_that_a_refusal_names_as_unknown_is_given_up(message, cured):
    assert sorted(rewrite.name for rewrite in unknown_fields(message, None, BODY)) == sorted(cured)


def test_a_refusal_of_one_value_or_of_a_combination_teaches_no_more_than_that():
    lessons = unknown_fields("'reasoning_effort' does not support 'low' with this model.", None, BODY)
    assert as_edits(lessons, BODY).drop == {"reasoning_effort"}
    assert not as_edits(lessons, BODY | {"reasoning_effort": "high"}).drop
    [rewrite] = unknown_fields("'stop' is not allowed when tools are given.", None, BODY)
    assert not rewrite.lasting


@pytest.mark.parametrize(
    ("message", "cap"),
    [
        ("Invalid max_tokens value, the valid range of max_tokens is [1, 8192]", 8192),
        ("`max_tokens` must be less than or equal to `16384`, which is less than the `context_window`", 16384),
        ("max_tokens: 32000 > 4096, which is the maximum allowed number of output tokens", 4096),
        ("'max_tokens' is too large: 32000. Your request has 20000 input tokens.", 32000),
        ("Request 1234 failed.", 32000),
    ],
)
def test_a_stated_cap_on_output_is_taken_unless_it_depends_on_the_prompt(message, cap):
    body = {"max_tokens": 32000}
    assert (body | as_edits(stated_cap(message, body), body).set)["max_tokens"] == cap
