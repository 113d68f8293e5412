"""Reads providers' embedding replies and writes ours. In between, vectors stay packed as little-endian float32."""

import base64
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import orjson

from rotator.dialects.fields import as_count, as_dict, dicts_in

FLOAT_BYTES = 4
QUERY, DOCUMENT = "query", "document"  # the two tasks that are translated into each provider's own terms
_PROMPT_NAMES = {QUERY: ("query",), DOCUMENT: ("document", "passage", "corpus")}  # as in sentence-transformers

_VECTOR = re.compile(rb'"embedding"\s*:\s*(["\[])')
_MAX_NAME_LENGTH = 256
_SLICE = 50_000  # bytes handled in one turn of the event loop; small, since any other request needs a dozen turns


class BadVectors(ValueError):
    """Raised for a reply that does not hold one valid vector for each input."""

    def __init__(self, problem: str, *, fused: bool = False) -> None:
        super().__init__(problem)
        self.fused = fused  # a list of inputs came back as one vector


class Vectors(NamedTuple):
    """What a provider's reply holds, in input order."""

    packed: list[bytes]
    billed: int | None  # tokens
    counts: list[int] | None  # the tokens of each input, where the reply has them
    model_name: str  # empty if the reply gives none


def is_zero(vector: bytes) -> bool:
    """Whether every number is zero. Only a faulty server sends such a vector."""
    return not np.count_nonzero(np.frombuffer(vector, "<f4"))


def prompt_for(task: str | None, prompts: Collection[str]) -> str | None:
    """Returns the name of the model's prompt for this task, or None if it has none."""
    return next((name for name in _PROMPT_NAMES.get(task or "", ()) if name in prompts), None)


def truncation_in(fields: Mapping[str, Any]) -> bool | None:
    """Whether a request lets a long text be cut, or None if it does not say.

    Depending on the provider, "no" is `truncate: false`, `truncate: "NONE"` or `truncation: false`.
    """
    said = fields.get("truncate", fields.get("truncation"))
    return None if said is None else str(said).lower() not in ("false", "none")


def write_reply(vectors: list[bytes], counts: list[int]) -> bytes:
    """Returns a reply in OpenAI's format, with each input's token count beside its vector."""
    rows = [
        {"index": index, "embedding": base64.b64encode(vector).decode(), "tokens": tokens}
        for index, (vector, tokens) in enumerate(zip(vectors, counts, strict=True))
    ]
    return orjson.dumps({"data": rows, "usage": {"total_tokens": sum(counts)}})


class VectorReader:
    """Reads a provider's reply a slice at a time, so that other tasks can run. Both methods may raise BadVectors.

    A reply can be tens of megabytes. So each vector is cut out, parsed alone and replaced by its position, and only the
    small remainder is parsed as a whole.
    """

    def __init__(self, content: bytes, expected: int) -> None:
        self._content, self._expected = content, expected
        self._position = 0
        self._packed: list[bytes] = []
        self._remainder: list[bytes] = []

    def read_some(self) -> bool:
        """Parses the vectors in the next slice of the reply, and returns whether there may be more."""
        content, pause_at = self._content, self._position + _SLICE
        while found := _VECTOR.search(content, self._position):
            start = found.start(1)
            end = content.find(b"]" if found[1] == b"[" else b'"', start + 1) + 1
            self._remainder += [content[self._position : start], b"%d" % len(self._packed)]
            self._packed.append(_pack(content[start:end]))
            self._position = end
            if end > pause_at:
                return True
        return False

    def vectors(self) -> Vectors:
        """Checks the reply and returns its vectors. Call it once `read_some` has returned False."""
        packed, expected = self._packed, self._expected
        try:
            reply = as_dict(orjson.loads(b"".join([*self._remainder, self._content[self._position :]])))
        except ValueError:
            raise BadVectors("it is not a list of vectors") from None
        rows = dicts_in(reply.get("data"))
        if len(rows) != expected or len(packed) != expected:
            raise BadVectors(f"{len(packed)} vectors came for {expected} inputs", fused=len(packed) == 1)
        if [row.get("embedding") for row in rows] != list(range(expected)):
            raise BadVectors("it is not a list of vectors")
        if len(set(map(len, packed))) > 1:
            raise BadVectors("the vectors are not all of one width")
        order = _input_order(rows)
        usage = as_dict(reply.get("usage"))
        billed = as_count(usage.get("total_tokens")) or as_count(usage.get("prompt_tokens")) or None
        counts = [as_count(rows[place].get("tokens")) for place in order]
        model_name = str(reply.get("model") or "")[:_MAX_NAME_LENGTH]
        return Vectors([packed[place] for place in order], billed, counts if all(counts) else None, model_name)


def _pack(json: bytes) -> bytes:
    """Returns the packed vector for a JSON list of numbers, or a JSON string of base64."""
    try:
        value = orjson.loads(json)
        if isinstance(value, str):
            vector = np.frombuffer(base64.b64decode(value, validate=True), "<f4")
        else:
            with np.errstate(over="ignore"):
                vector = np.array(value, "<f4")
    except (ValueError, TypeError):
        raise BadVectors("it is not a list of vectors") from None
    if not vector.size or not np.isfinite(vector).all():
        raise BadVectors("a vector is empty or not finite")
    if not vector.any():
        raise BadVectors("a vector is all zeros")
    return vector.tobytes()


def _input_order(rows: list[dict[str, Any]]) -> list[int]:
    """Returns the position of each input's row in the reply."""
    places = list(range(len(rows)))
    if not any("index" in row for row in rows):
        return places
    indexes = [row.get("index", 0) for row in rows]  # Gemini leaves the index out when it is 0
    if sorted(index for index in indexes if type(index) is int) != places:
        raise BadVectors("the indexes do not match the inputs")
    return sorted(places, key=lambda place: indexes[place])


@dataclass(slots=True)
class Embeddings:
    """The answer to one embedding request, ready to be written in OpenAI's format."""

    model: str
    provider: str
    vectors: list[bytes]
    tokens: int
    packing: str | None  # the numpy type in which the caller wants base64, or None for numbers

    @property
    def as_base64(self) -> bool:
        return self.packing is not None

    def envelope(self) -> dict[str, Any]:
        """Returns every field of the reply except `data`."""
        usage = {"prompt_tokens": self.tokens, "total_tokens": self.tokens}
        return {"object": "list", "model": self.model, "usage": usage}

    def slices(self) -> Iterator[list[dict[str, Any]]]:
        """Yields the rows of `data`, a few at a time. A vector is a numpy array, or a string of base64."""
        step = max(_SLICE // len(self.vectors[0]), 1)
        for start in range(0, len(self.vectors), step):
            some = enumerate(self.vectors[start : start + step], start)
            yield [
                {"object": "embedding", "index": index, "embedding": self._written(vector)} for index, vector in some
            ]

    def _written(self, vector: bytes) -> Any:
        if self.packing is None:
            return np.frombuffer(vector, "<f4")
        if self.packing != "<f4":
            vector = np.frombuffer(vector, "<f4").astype(self.packing).tobytes()
        return base64.b64encode(vector).decode()
