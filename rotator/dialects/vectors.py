"""Vectors stay packed, as little-endian float32, from the provider's reply until ours is written."""

import base64
import re
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import orjson

from rotator.dialects.fields import as_count, as_dict, dicts_in

_VECTOR = re.compile(rb'"embedding"\s*:\s*(["\[])')
_SLICE = 50_000  # bytes handled in one turn of the event loop; another request needs a dozen turns


class BadVectors(ValueError):
    """A reply that does not hold one sound vector for each input."""

    def __init__(self, problem: str, *, fused: bool = False) -> None:
        super().__init__(problem)
        self.fused = fused  # a list of inputs came back as one vector


class Vectors(NamedTuple):
    """What a provider's reply holds, in input order."""

    packed: list[bytes]
    billed: int | None  # tokens
    counts: list[int] | None  # the tokens of each input, where the reply has them


def write_reply(vectors: list[bytes], counts: list[int]) -> bytes:
    """A reply in OpenAI's shape, with each input's tokens beside its vector."""
    rows = [
        {"index": index, "embedding": base64.b64encode(vector).decode(), "tokens": tokens}
        for index, (vector, tokens) in enumerate(zip(vectors, counts, strict=True))
    ]
    return orjson.dumps({"data": rows, "usage": {"total_tokens": sum(counts)}})


def read_reply(content: bytes, expected: int) -> Generator[None, None, Vectors]:
    """The checked vectors. It yields so that others can run.

    A reply can be tens of megabytes, so each vector is cut out and parsed alone, and then the rest.
    """
    packed: list[bytes] = []
    rest, position, paused = [], 0, 0
    try:
        while found := _VECTOR.search(content, position):
            start, is_list = found.start(1), found[1] == b"["
            end = content.index(b"]" if is_list else b'"', start + 1) + 1
            value = orjson.loads(content[start:end])
            with np.errstate(over="ignore"):
                vector = (
                    np.array(value, "<f4") if is_list else np.frombuffer(base64.b64decode(value, validate=True), "<f4")
                )
            if not vector.size or not np.isfinite(vector).all():
                raise BadVectors("a vector is empty or not finite")
            rest += [content[position:start], b"%d" % len(packed)]
            packed.append(vector.tobytes())
            position = end
            if position - paused > _SLICE:
                paused = position
                yield
        reply = as_dict(orjson.loads(b"".join([*rest, content[position:]])))
    except BadVectors:
        raise
    except (ValueError, TypeError):
        raise BadVectors("it is not a list of vectors") from None

    rows = dicts_in(reply.get("data"))
    if len(rows) != expected or len(packed) != expected:
        raise BadVectors(f"{len(packed)} vectors came for {expected} inputs", fused=len(packed) == 1)
    # Gemini leaves the index out when it is 0.
    numbered = any("index" in row for row in rows)
    indexes = [row.get("index", 0) if numbered else place for place, row in enumerate(rows)]
    if sorted(index for index in indexes if type(index) is int) != list(range(expected)):
        raise BadVectors("the indexes do not match the inputs")
    if [row.get("embedding") for row in rows] != list(range(expected)) or len({len(vector) for vector in packed}) > 1:
        raise BadVectors("the vectors are not all of one width")
    usage = as_dict(reply.get("usage"))
    billed = as_count(usage.get("total_tokens")) or as_count(usage.get("prompt_tokens")) or None
    order = sorted(range(expected), key=indexes.__getitem__)
    counts = [as_count(rows[place].get("tokens")) for place in order]
    return Vectors([packed[place] for place in order], billed, counts if all(counts) else None)


@dataclass(slots=True)
class Embeddings:
    """One caller's answer."""

    model: str
    provider: str
    vectors: list[bytes]
    tokens: int
    as_base64: bool

    def envelope(self) -> dict[str, Any]:
        usage = {"prompt_tokens": self.tokens, "total_tokens": self.tokens}
        return {"object": "list", "model": self.model, "usage": usage}

    def slices(self) -> Iterator[list[dict[str, Any]]]:
        """The rows of the reply, a few at a time. Floats are numpy arrays."""
        step = max(_SLICE // len(self.vectors[0]), 1)
        for start in range(0, len(self.vectors), step):
            yield [
                {
                    "object": "embedding",
                    "index": index,
                    "embedding": base64.b64encode(vector).decode() if self.as_base64 else np.frombuffer(vector, "<f4"),
                }
                for index, vector in enumerate(self.vectors[start : start + step], start)
            ]
