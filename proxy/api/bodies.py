"""Reading request bodies, within limits."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

import orjson
from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from proxy.api.exchange import Exchange
from rotator import BadRequestError, RateLimitError
from rotator.hosting import Request, Upload

DEEPEST = 254  # orjson writes nothing deeper
MOST_PARTS = 64
UPLOAD_SECONDS = 300
BODIES_HELD = 16  # times the body limit, over all large bodies
_LARGE = 2**20
# Each pass over a large body holds the loop, so other requests get time to finish in between.
_BREATH = 0.005


async def read_json(exchange: Exchange) -> Request:
    stream, limit = exchange.http.content, exchange.settings.max_body_mb * 2**20
    content: bytes | bytearray = stream.read_nowait() if stream.is_eof() and not stream.exception() else b""
    if not stream.at_eof() or len(content) > limit:
        async with _receiving(exchange):
            content = await _read(stream.readany, bytearray(content), limit, exchange)
    try:
        body = orjson.loads(content.removeprefix(b"\xef\xbb\xbf") if content[:1] == b"\xef" else content)
        if large := len(content) > _LARGE:
            await asyncio.sleep(_BREATH)
        if len(content) > 2 * DEEPEST and content.count(b"[") + content.count(b"{") > DEEPEST:
            orjson.dumps(body)
        if large:
            await asyncio.sleep(_BREATH)
    except orjson.JSONDecodeError as error:
        raise BadRequestError(f"The body is not valid JSON: {error}.", code="invalid_json") from None
    except orjson.JSONEncodeError:
        raise BadRequestError(f"The body is nested more than {DEEPEST} deep.") from None
    if not isinstance(body, dict):
        raise BadRequestError("The body must be a JSON object.")
    return exchange.request(body, len(content))


async def read_form(exchange: Exchange) -> Request:
    if exchange.http.content_type != "multipart/form-data":
        raise BadRequestError("The body must be multipart/form-data.")
    room, parts = exchange.settings.max_body_mb * 2**20, list[Upload]()
    async with _receiving(exchange):
        async for part in await exchange.http.multipart():
            if not isinstance(part, BodyPartReader) or not part.name or len(parts) == MOST_PARTS:
                raise BadRequestError(f"The form must have at most {MOST_PARTS} parts, each with a name.")
            content = await _read(lambda part=part: part.read_chunk(2**16), bytearray(), room, exchange)  # type: ignore[misc]
            room -= len(content)
            parts.append(Upload(part.name, bytes(content), part.filename, part.headers.get("Content-Type")))
            if not "".join(filter(None, (part.name, *parts[-1][2:]))).isprintable():
                raise BadRequestError("A part's name, file name or type has a control character.")
    model = next((part.content.decode(errors="replace") for part in parts if part.name == "model"), None)
    request = exchange.request({"model": model})
    request.form = parts
    return request


async def _read(
    more: Callable[[], Awaitable[bytes]], content: bytearray, limit: float, exchange: Exchange
) -> bytearray:
    """aiohttp decompresses as it goes, so the limit counts what comes out."""
    while len(content) <= limit and (piece := await more()):
        content += piece
        if len(content) > _LARGE:
            _hold(exchange, len(piece))
    if len(content) > limit:
        raise _too_large(exchange)
    return content


def _hold(exchange: Exchange, size: int) -> None:
    held = exchange.large_bodies
    held[exchange] = held.get(exchange, 0) + size
    if sum(held.values()) > BODIES_HELD * exchange.settings.max_body_mb * 2**20:
        raise RateLimitError("Too many large requests are under way.", code="queue_full", retry_after=1)


@contextlib.asynccontextmanager
async def _receiving(exchange: Exchange) -> AsyncIterator[None]:
    request = exchange.http
    if (request.content_length or 0) > exchange.settings.max_body_mb * 2**20:
        raise _too_large(exchange)
    if request.headers.get("Expect", "").lower() == "100-continue":
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        request.writer.output_size = 0
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            yield
    except TimeoutError:
        raise BadRequestError(f"The body did not arrive within {UPLOAD_SECONDS} s.", status=408) from None
    except (web.RequestPayloadError, HttpProcessingError, ValueError, AssertionError, RuntimeError, LookupError):
        raise BadRequestError("The body does not match its Content-Type or Content-Encoding.") from None


def _too_large(exchange: Exchange) -> BadRequestError:
    message = f"The body is larger than {exchange.settings.max_body_mb:g} MB (ROTATOR_MAX_BODY_MB)."
    return BadRequestError(message, status=413, code="request_too_large")
