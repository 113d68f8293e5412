"""The job that runs a file of requests, in the input and output formats of OpenAI's Batch API."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orjson

from rotator.embeddings.batcher import Coalescer
from rotator.errors import BadRequestError, RotatorError
from rotator.jobs.readers.lines import Line, json_object, read_json
from rotator.jobs.readers.streams import name_of, open_text
from rotator.jobs.rows import Finished, Row, Task, UnreadableRow, digest_of
from rotator.jobs.work import Answered, Work
from rotator.model.request import CHAT, COMPLETIONS, EMBEDDINGS, MESSAGES, RESPONSES, Reply, Request
from rotator.pipeline.context import Context
from rotator.pipeline.serve import serve

ROUTES = (CHAT, COMPLETIONS, RESPONSES, MESSAGES, EMBEDDINGS, "moderations", "rerank", "images/generations")
ID_PREFIX = "batch_req_"
REPEATED_ID = "an earlier line has the same 'custom_id'."


class BatchWork(Work):
    """Sends each row as the proxy would, and keeps the body of its reply."""

    def __init__(self, max_rows: int, max_wait: float) -> None:
        self.max_rows, self.max_wait = max_rows, max_wait

    async def send(self, context: Context, batcher: Coalescer, tasks: list[Task], answered: Answered) -> None:
        (task,) = tasks
        row = orjson.loads(task.payload)
        request = Request(row["route"], row["body"], size=len(task.payload))
        context.record.route = request.route
        if request.route == EMBEDDINGS:
            answer = await batcher.embed(context, request)
            data = [item for items in answer.slices() for item in items]
            answered(0, orjson.dumps(answer.envelope() | {"data": data}, option=orjson.OPT_SERIALIZE_NUMPY))
        else:
            reply = await serve(context, request)
            assert isinstance(reply, Reply)
            answered(0, bytes(reply.body))

    def is_refusal(self, error: RotatorError) -> bool:
        return isinstance(error, BadRequestError) and error.status != 402  # a 402 may pass once credit is added


def read_requests(path: Path, encoding: str, max_length: int) -> Iterator[Row]:
    with open_text(path, encoding) as file:
        yield from map(_row, read_json(file, name_of(path), max_length))


def read_answers(out: Path) -> Iterator[tuple[bytes, bytes]]:
    """Yields the digest and result of each answer in an earlier output. Raises ValueError for any other file."""
    with out.open("rb") as file:
        for line in map(orjson.loads, file):
            match line:
                case {"id": str(name), "error": None, "response": {"body": body}}:
                    yield bytes.fromhex(name.removeprefix(ID_PREFIX)), orjson.dumps(body)
                case {"id": str(name), "error": dict()} if name.startswith(ID_PREFIX):
                    pass
                case _:
                    raise ValueError("It is not the output of a batch.")


def output_line(row: Finished) -> dict[str, Any]:
    """Returns a row's line of the output. A failed row has an `error`, and also a `response` unless it was unreadable.

    An answer's id holds the digest of its request, which tells a later run that the request has not changed.
    """
    serial = digest_of(b"%d " % row.number + row.payload if row.error else row.payload).hex()
    response: dict[str, Any] | None = None
    error = None
    if row.error is None:
        response = {"status_code": 200, "request_id": f"req_{serial}", "body": _body(row.result or b"")}
    elif isinstance(row.error, UnreadableRow):
        error = {"code": row.error.code, "message": f"{row.place}: {row.error}"}
    else:
        response = {"status_code": row.error.status, "request_id": f"req_{serial}", "body": row.error.body()}
        error = {"code": row.error.code, "message": str(row.error)}
    return {"id": ID_PREFIX + serial, "custom_id": row.id, "response": response, "error": error}


def _row(line: Line) -> Row:
    custom_id = None
    try:
        record = json_object(line)
        custom_id = _custom_id(record)
        route, body = _route(record), _request_body(record)
        # The id is in the payload, so that a prompt which is listed twice is sampled twice.
        payload = orjson.dumps({"custom_id": custom_id, "route": route, "body": body})
    except (ValueError, orjson.JSONEncodeError) as error:
        return Row(line.place, custom_id, problem=str(error))
    return Row(line.place, custom_id, body["model"], payload)


def _custom_id(record: dict[str, Any]) -> str | int:
    given = record.get("custom_id")
    if (isinstance(given, str) and given) or (type(given) is int and abs(given) < 2**63):
        return given
    raise ValueError("it needs a 'custom_id', which is a string.")


def _route(record: dict[str, Any]) -> str:
    if str(record.get("method") or "POST").strip().upper() != "POST":
        raise ValueError("its 'method' must be POST.")
    route = str(record.get("url")).strip().strip("/").removeprefix("v1/")
    if route not in ROUTES:
        raise ValueError(f"its 'url' must be one of {', '.join(f'/v1/{route}' for route in ROUTES)}.")
    return route


def _request_body(record: dict[str, Any]) -> dict[str, Any]:
    body = record.get("body")
    if not isinstance(body, dict) or not isinstance(body.get("model"), str):
        raise ValueError("it needs a 'body', which is an object that names a 'model'.")
    return {name: value for name, value in body.items() if name not in ("stream", "stream_options")}


def _body(reply: bytes) -> Any:
    try:
        return orjson.loads(reply)
    except orjson.JSONDecodeError:  # a route without a dialect passes on whatever the provider sent
        return reply.decode(errors="replace")
