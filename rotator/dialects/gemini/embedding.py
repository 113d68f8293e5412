"""Converts Gemini's embedding requests into OpenAI's form."""

from rotator.dialects.fields import camel_keys
from rotator.dialects.form import Json
from rotator.dialects.reading import UnfitError, malformed, member, objects, string

_PARAMETERS = {"outputDimensionality": "dimensions", "taskType": "input_type"}


def embedding_request(body: Json, *, is_batch: bool) -> Json:
    """Returns the OpenAI request body, without `model`, for `embedContent` or `batchEmbedContents`."""
    items = list(objects(body.get("requests"), "requests")) if is_batch else [(body, "")]
    if not items:
        raise malformed("requests", "a list that is not empty")
    texts, shared = [], None
    for given, where in items:
        item = camel_keys(given)
        item |= camel_keys(member(item, "embedContentConfig", where))
        parameters = {name: item[theirs] for theirs, name in _PARAMETERS.items() if item.get(theirs) is not None}
        if shared not in (None, parameters):
            raise malformed(where, "of the same taskType and outputDimensionality as the others")
        shared = parameters
        texts.append(_text(item, where))
    return {"input": texts, **(shared or {})}


def _text(item: Json, where: str) -> str:
    """Returns the text to embed for one item. Any title is put first, since no other provider has a field for it."""
    place = f"{where}.content.parts".removeprefix(".")
    pieces = []
    for part, inner in objects(member(item, "content", where).get("parts"), place):
        if "text" not in part:
            raise UnfitError(inner, "only text can be embedded")
        pieces.append(string(part, "text", inner))
    if not pieces:
        raise malformed(place, "a list that is not empty")
    title = string(item, "title", where)
    return "\n".join([title, *pieces] if title else pieces)
