"""Seeded random conversations and replies in the neutral form, and ways to put them through a dialect."""

import base64
import json

from rotator.dialects.apis import BY_NAME
from rotator.dialects.events import (
    ArgumentsDelta,
    CallStart,
    Finish,
    ReasoningDelta,
    Start,
    TextDelta,
    Tokens,
    assemble,
)
from rotator.dialects.fitting import Fitting
from rotator.dialects.form import Media, Prompt, Text, Thinking, Tool, ToolResult, ToolUse
from rotator.dialects.writing import Recipient

NAMES = list(BY_NAME)
PAIRS = [(one, other) for one in NAMES for other in NAMES if one != other]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city"],
}
WORDS = [
    "Oslo",
    "naïve",
    "日本語",
    "🙂",
    '"quoted"',
    "back\\slash",
    "two\n\nlines",
    "data: [DONE]",
    "{",
    "}",
    "\u2028x",
]


def words(chance):
    return " ".join(chance.choices(WORDS, k=chance.randint(1, 5))) + "."


def arguments(chance):
    value = {"city": words(chance), "more": [{"n": chance.randint(0, 9)}]} if chance.random() < 0.8 else {}
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def picture(chance):
    return Media("image", "", "image/png", base64.b64encode(chance.randbytes(20)).decode())


def conversation(chance):
    prompt = Prompt(tools=[Tool("weather", "The weather.", SCHEMA), Tool("clock", "The time.", SCHEMA)])
    prompt.add("system", [Text(words(chance))])
    for turn in range(chance.randint(1, 4)):
        prompt.add("user", [Text(words(chance)), *(picture(chance) for _ in range(chance.randint(0, 2)))])
        calls = [
            ToolUse(f"call_{turn}_{number}", chance.choice(["weather", "clock"]), arguments(chance))
            for number in range(chance.randint(0, 3))
        ]
        prompt.add("assistant", [Text(words(chance)), *calls])
        prompt.add("user", [ToolResult(call.id, [Text(words(chance))]) for call in calls])
    prompt.add("user", [Text(words(chance))])
    return prompt


def in_pieces(chance, text):
    cuts = sorted(chance.sample(range(1, len(text)), min(chance.randint(0, 4), len(text) - 1)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


def reply_events(chance):
    events = [Start("id", "model")]
    if chance.random() < 0.5:
        events += map(ReasoningDelta, in_pieces(chance, words(chance)))
    events += map(TextDelta, in_pieces(chance, words(chance)))
    call_count = chance.randint(0, 3)
    for number in range(call_count):
        events += [CallStart(f"call_{number}", "weather"), *map(ArgumentsDelta, in_pieces(chance, arguments(chance)))]
    stop = "tool_calls" if call_count else chance.choice(["stop", "length", "filtered"])
    return [*events, Finish(stop, Tokens(chance.randint(50, 99), 30, cache_read=20, reasoning=10))]


def recipient():
    return Recipient({"stream_options": {"include_usage": True}}, Prompt(thinking=Thinking("")), "model", 0)


def as_request(prompt, dialect):
    return BY_NAME[dialect].write_request(prompt, Fitting("p", "model", prompt_caching=False))


def as_stream(events, dialect):
    writer = BY_NAME[dialect].stream_writer(recipient())
    return b"".join(map(writer.write, events))


def as_whole(events, dialect):
    return BY_NAME[dialect].write_reply(assemble(events), recipient())
