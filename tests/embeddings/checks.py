import asyncio
import base64

import numpy as np

from tests.provider import embedded, error, reply, vector

SPOT = 3  # texts in a spot check


def vectors_in(answer):
    assert [row["index"] for row in answer["data"]] == list(range(len(answer["data"])))
    given = [row["embedding"] for row in answer["data"]]
    return [
        (np.frombuffer(base64.b64decode(v), "<f4") if isinstance(v, str) else np.float32(v)).tolist() for v in given
    ]


def right(answer, texts, width=8, model="e"):
    """Takes the library's answer or the proxy's."""
    data = answer if isinstance(answer, dict) else answer.json
    assert "data" in data, data
    return vectors_in(data) == [vector(text, width, model).tolist() for text in texts]


def capped(most, said="Too many inputs"):
    async def step(call):
        return await error(400, said)(call) if len(call.inputs) > most else None

    return step


def as_model(name, *, says_so=False):
    """Answer with another model's vectors, and under the name that was asked for unless it `says_so`."""

    async def step(call):
        return await reply(embedded(call.body | {"model": name}) | {"model": name if says_so else "e"})(call)

    return step


def together(client, inputs, **parameters):
    asked = (client.aembedding(model="mock/e", input=given, **parameters) for given in inputs)
    return asyncio.gather(*asked, return_exceptions=True)


def numbered(count, word="text"):
    return [f"{word} {number}" for number in range(count)]


def sent(provider):
    """Every input that has gone upstream."""
    return [text for call in provider.calls for text in call.inputs]
