"""No 16 characters of a key in a row pass, wherever the run begins and ends, and however it is spelled."""

import base64
import json
import random
import string
from urllib.parse import quote, unquote

import pytest

from rotator.dialects import sse
from rotator.dialects.inspector import IN_DELTA
from rotator.model.redaction import StreamScrubber, redact, scrub
from tests.harness import HI, events_of, until
from tests.provider import chunk, completion, error, reply, stream

ALPHANUMERIC = string.ascii_letters + string.digits
ALPHABETS = [ALPHANUMERIC, ALPHANUMERIC + "-_", "0123456789abcdef", "abcXYZ019+/=", ALPHANUMERIC + '"\\!&<']
AROUND = ["", " ", "\n", "é", "中", "\\", '"', "100% ", "\t", "word", "{}"]
JSON_SPELLINGS = [
    lambda text: json.dumps(text),
    lambda text: json.dumps(text, ensure_ascii=False).replace("/", "\\/").replace("+", "\\u002B"),
    lambda text: '"' + "".join(f"\\u{ord(character):04x}" for character in text) + '"',
]


def new_key(chance):
    prefix = chance.choice(["", "sk-", "sk-ant-api03-"])
    return prefix + "".join(chance.choices(chance.choice(ALPHABETS), k=chance.choice([16, 19, 20, 39, 49, 156])))


def cases(seed, count=600):
    """Yields a source of chance, a key, a run of it, and a text that holds the run."""
    chance = random.Random(seed)
    for _ in range(count):
        key = new_key(chance)
        start = chance.randint(0, len(key) - 16)
        run = key[start : chance.choice([start + 16, chance.randint(start + 16, len(key))])]
        before, after = ("".join(chance.choices(AROUND, k=chance.randint(0, 9))) for _ in range(2))
        yield chance, key, run, f"({before}{run}{after})"


def leaks(text, key):
    return any(key[start : start + 16] in text for start in range(len(key) - 15))


def test_no_run_passes_in_a_reply_or_an_error():
    for chance, key, _, text in cases(1):
        said = json.loads(scrub(chance.choice(JSON_SPELLINGS)(text).encode(), (key,)))
        assert not leaks(said, key) and said.count("[redacted]") == 1 and said[0] + said[-1] == "()"
        assert not leaks(redact(text, (key,)), key)
        assert not leaks(scrub(b"\0\xff" + text.encode(), (key,)).decode("latin-1"), key)


def test_no_run_passes_in_a_long_reply():
    for chance, key, _, text in cases(5, count=200):
        said = scrub((" " * chance.randint(5000, 5008) + text).encode(), (key,)).decode()
        assert not leaks(said, key) and said.count("[redacted]") == 1


def test_no_run_passes_in_a_url_or_in_base64():
    for chance, key, run, text in cases(2):
        assert not leaks(unquote(scrub(quote(text, safe="").encode(), (key,)).decode()), key)
        encode = chance.choice([base64.b64encode, base64.urlsafe_b64encode])
        left = scrub(encode(text.encode()), (key,)).split(b"[redacted]")
        assert len(left) == 2 and sum(map(len, left)) * 3 / 4 < len(text.encode()) - len(run) + 8


def test_no_run_passes_in_a_stream_however_it_is_split():
    for chance, key, _, text in cases(3):
        cuts = sorted(chance.sample(range(1, len(text)), chance.randint(0, len(text) - 1)))
        events = [sse.encode(chunk(text[start:end])) for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        size, scrubber = chance.randint(1, 4), StreamScrubber((key,), IN_DELTA)
        blocks = [b"".join(events[start : start + size]) for start in range(0, len(events), size)]
        sent = b"".join(scrubber.scrub(block, b"".join(IN_DELTA.findall(block))) for block in blocks)
        said = "".join(event["choices"][0]["delta"]["content"] for event in events_of(sent.decode()))
        assert not leaks(said, key) and said[0] + said[-1] == "()"


def test_a_reply_with_no_long_run_is_unchanged():
    for chance, key, run, text in cases(4):
        body = chance.choice(JSON_SPELLINGS)(text.replace(run, f" {run[:11]} ")).encode()
        assert scrub(body, (key,)) == body


@pytest.mark.parametrize("part", [slice(3, -1), slice(17, 33)])
async def test_no_run_reaches_a_caller_or_the_debug_log(spawn, provider, part):
    key, unsent = ("".join(random.Random(seed).choices(ALPHANUMERIC, k=52)) for seed in (5, 6))
    echo, proxy = key[part], await spawn("", ["--debug"], MOCK_API_KEY=key, ROTATOR_CLIENTS__APP__KEY=unsent)
    steps = [
        reply(completion({"content": echo}), headers={"x-request-id": echo}),
        stream(chunk(echo[:9], id=echo), chunk(echo[9:], "stop")),
        stream(chunk("Well"), 0.01, {"error": {"message": echo, "code": echo}}),
        error(400, f"Not with {echo}"),
    ]
    answers = []
    for step, streamed in zip(steps, (False, True, True, False), strict=True):
        provider.script = {"*": step}
        messages = [*HI, {"role": "user", "content": unsent[part]}]
        answers.append(await proxy.chat(key=unsent, stream=streamed, messages=messages))
    await until(lambda: "Not with [redacted]" in proxy.command.output)
    assert all("[redacted]" in answer.text for answer in answers)
    shown = "".join(f"{answer.headers}{answer.text}" for answer in answers) + proxy.command.output
    assert not leaks(shown, key) and not leaks(shown, unsent)
