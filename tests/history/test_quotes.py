"""What is kept of a provider's reason."""

import json
from urllib.parse import quote

import orjson
import pytest

from rotator.failures.echo import MAX_SEARCHED, Echo


def kept(message, prompt):
    request = orjson.dumps({"model": "p/big-model", "top_k": 1, "messages": [{"role": "user", "content": prompt}]})
    return Echo(lambda: request).without_quotes(message, harmless="big-model")


@pytest.mark.parametrize("spell", [str, str.upper, repr, ascii, json.dumps, quote, lambda text: text[2:-2]])
@pytest.mark.parametrize("padding", [0, 2 * MAX_SEARCHED])
def test_no_telling_word_of_a_prompt_is_kept_however_it_is_quoted(spell, padding):
    for prompt in ("swordfish", "Zelda has\ndiabetes, PIN: 48213", "x9k2m7q4w1", "我的密码是芝麻开门", "mot de Noël"):
        reason = kept(f"Invalid value: {spell(prompt)}", " " * padding + prompt + " " * padding).lower()
        assert reason.startswith("invalid value: ")
        for word in ("ordfi", "elda", "diabet", "482", "k2m7", "芝麻", "829d", "%e8", "noë"):
            assert word not in reason


@pytest.mark.parametrize(
    "message",
    ["Rate limit reached for big-model. Try again in 20s.", "Unsupported parameter: 'top_k'", "rate_limit_exceeded"],
)
def test_an_ordinary_reason_is_kept_whole_beside_a_prompt_with_the_same_words(message):
    assert kept(message, "Is my limit reached, at this rate? Again, in 20 words: what parameter?") == message
