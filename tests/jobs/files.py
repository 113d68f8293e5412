"""Writing a job's input, reading its output, and counting what the provider was paid for."""

import json
from pathlib import Path

import numpy as np

from tests.provider import answer, completion, reply, vector


def texts(count):
    return [f"text {number}" for number in range(count)]


def write_lines(name, lines):
    Path(name).write_text("".join(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in lines))


def read_json_lines(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def assert_vectors(wanted, name="v.npy"):
    """None stands for a row that was skipped."""
    rows = [np.full(8, np.nan, "<f4") if text is None else vector(text) for text in wanted]
    np.testing.assert_array_equal(np.load(name), np.array(rows), strict=True)


def request(name, **fields):
    body = {"model": "mock/m", "messages": [{"role": "user", "content": name}], **fields}
    return {"custom_id": name, "method": "POST", "url": "/v1/chat/completions", "body": body}


def replies(name="out.jsonl"):
    """Each row's id, and what the model said or else None."""
    return [
        (row["custom_id"], None if row["error"] else row["response"]["body"]["choices"][0]["message"]["content"])
        for row in read_json_lines(name)
    ]


class Till:
    """A provider's step that echoes prompts and embeds texts, and lists all that it has charged for.

    `gate` sees a call's texts first, and may return a step that answers in its place.
    """

    def __init__(self, provider, gate=lambda texts: None):
        self.paid, self.gate = [], gate
        provider.script["*"] = self

    async def __call__(self, call):
        asked = call.body.get("input") or [call.body["messages"][0]["content"]]
        if (step := self.gate(asked)) and (response := await step(call)) is not None:
            return response
        self.paid += asked
        return await (answer if "input" in call.body else reply(completion({"content": asked[0].upper()})))(call)
