"""Converts rerank calls between Cohere's shape, which clients use, and the shapes of TEI and Voyage."""

from typing import Any

import orjson

from rotator.dialects.fields import as_count, as_dict, dicts_in
from rotator.dialects.form import Json


def with_texts(body: Json) -> Json:
    """Converts a request from Cohere's shape to TEI's. The other providers take Cohere's."""
    documents = body.get("documents")
    if not isinstance(documents, list):
        return body
    texts = [item.get("text") if isinstance(item, dict) else item for item in documents]
    others = {name: value for name, value in body.items() if name not in ("documents", "return_documents", "top_n")}
    return others | {"texts": texts, "return_text": bool(body.get("return_documents"))}


def with_results(content: bytes, asked: Json) -> bytes:
    """Returns the reply with Cohere's `results` field.

    Voyage calls that field `data`, and TEI sends a bare list that ranks all the texts.
    """
    try:
        reply: Any = orjson.loads(content)
    except orjson.JSONDecodeError:
        return content
    if isinstance(reply, list) and "documents" in asked:
        results = [_ranked(row) for row in dicts_in(reply)]
        return orjson.dumps({"results": results[: as_count(asked.get("top_n")) or None]})
    if "results" not in as_dict(reply) and dicts_in(as_dict(reply).get("data")):
        return orjson.dumps(reply | {"results": reply["data"]})
    return content


def _ranked(row: Json) -> Json:
    document = {"document": {"text": row["text"]}} if row.get("text") else {}
    return {"index": row.get("index"), "relevance_score": row.get("score"), **document}
