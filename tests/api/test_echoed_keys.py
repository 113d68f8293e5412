"""A provider that repeats the key that it was sent."""

import base64
import json
import random
from urllib.parse import quote, unquote

import pytest

from rotator.dialects import sse
from rotator.dialects.inspector import IN_DELTA
from rotator.model.redaction import STRETCH, StreamScrubber, scrub
from tests.harness import HI, events_of
from tests.provider import DONE, anthropic_events, chunk, completion, error, reply, stream

KEY = "Zq7/mT2+xW9_kLp4Rv8=nB3/cY6-hJ1+dF5sG0aE"
ECHOES = {
    "plain": KEY,
    "URL-encoded": quote(KEY, safe=""),
    "slashes escaped": KEY.replace("/", "\\/"),
    "signs escaped": KEY.replace("+", "\\u002B").replace("=", "\\u003d"),
    "end cut": KEY[:-4],
    "start cut": KEY[9:],
    **{f"base64 after {before!r}": base64.b64encode(f"{before}{KEY}".encode()).decode() for before in ("", ":", "a:")},
}


def scrubbed(scrubber, block):
    return scrubber.scrub(block, b"".join(IN_DELTA.findall(block)))


def shows(text, echo):
    return any(echo[start : start + STRETCH] in text for start in range(len(echo) - STRETCH + 1))


@pytest.mark.parametrize("echo", ECHOES.values(), ids=ECHOES)
async def test_no_spelling_of_the_key_reaches_the_caller_or_the_pool(serve, provider, echo):
    def echoing(value):
        return json.dumps(value).replace("ECHO", echo)

    refusal = reply(echoing({"error": {"message": "Incorrect API key: ECHO"}}), 401)
    streamed = stream(f"data: {echoing(chunk('ECHO, you said', 'stop', id='ECHO'))}\n\n")
    provider.script = {"*": [reply(echoing(completion({"content": "ECHO, you said"}))), streamed, refusal]}
    proxy = await serve("", MOCK_API_KEY=KEY)
    answers = [await proxy.chat(), await proxy.chat(stream=True), await proxy.chat(), await proxy.get("/admin/keys")]
    assert not any(shows(answer.text, echo) or shows(answer.text, KEY) for answer in answers)
    assert all("[redacted]" in answer.text for answer in answers)
    assert answers[0].json["choices"][0]["message"]["content"].endswith(", you said")
    assert events_of(answers[1].text)[0]["choices"][0]["delta"]["content"].endswith(", you said")


async def test_a_credential_in_a_header_is_hidden_like_a_key_and_other_headers_are_not(serve, provider):
    site = "https://an-app.example/about"
    said = f"{KEY} from {site}"
    steps = [reply(completion({"content": said})), stream(chunk(said, "stop"), DONE), error(401, said)]
    provider.script, headers = {"*": steps}, {"Gateway-Authorization": f"Bearer {KEY}", "HTTP-Referer": site}
    proxy = await serve("a", MOCK_HEADERS=json.dumps(headers))
    answers = [await proxy.chat(), await proxy.chat(stream=True), await proxy.chat()]
    assert [f"[redacted] from {site}" in answer.text for answer in answers] == [True] * 3
    assert not any(shows(answer.text, KEY) for answer in [*answers, await proxy.get("/admin/keys")])


@pytest.mark.parametrize("route", ["chat/completions", "messages"])
async def test_a_key_spread_over_events_is_cut_off(serve, provider, route):
    pieces = ["It is ", KEY[:5], KEY[5:22], KEY[22:30], KEY[30:] + ", I think."]
    events = anthropic_events(pieces) if route == "messages" else [*map(chunk, pieces), DONE]
    provider.script = {"*": stream(*(step for event in events for step in (event, 0.005)))}
    proxy = await serve("", MOCK_API_KEY=KEY, MOCK_DIALECTS="messages")
    answer = await proxy.post(f"/v1/{route}", {"model": "m", "messages": HI, "stream": True})
    deltas = [event.get("choices", [event])[0].get("delta", {}) for event in events_of(answer.text)]
    text = "".join(delta.get("text") or delta.get("content") or "" for delta in deltas)
    assert text in (f"It is {KEY[:5]}[redacted], I think.", "It is [redacted], I think.")


@pytest.mark.parametrize("echo", [KEY, quote(KEY, safe=""), base64.b64encode(KEY.encode()).decode()])
def test_any_split_of_a_key_is_hidden_and_the_text_around_it_stays(echo):
    chance, text = random.Random(2), f'Before "é"\n{echo} and after.'
    for _ in range(100):
        cuts = sorted(chance.sample(range(1, len(text)), chance.randint(1, 40)))
        events = [sse.encode(chunk(text[start:end])) for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        size, scrubber = chance.randint(1, 4), StreamScrubber((KEY,), IN_DELTA)
        blocks = [scrubbed(scrubber, b"".join(events[start : start + size])) for start in range(0, len(events), size)]
        said = "".join(event["choices"][0]["delta"]["content"] for event in events_of(b"".join(blocks).decode()))
        assert said.startswith('Before "é"\n') and said.endswith(" and after.") and "[redacted]" in said
        assert not shows(unquote(said), unquote(echo))


def test_what_only_resembles_the_key_passes_at_once_and_unchanged():
    key = "sk-ant-api03-" + KEY
    block = sse.encode(chunk("Keys begin with sk-ant-api03-"))
    assert scrubbed(StreamScrubber((key,), IN_DELTA), block) == scrub(block, (key,)) == block
