"""Reads JSON and multipart request bodies, and enforces the limits on their size, shape and upload time."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

import orjson
from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from proxy.api.exchange import Exchange
from proxy.api.json_size import JsonSize
from rotator import BadRequestError
from rotator.hosting import Request, Upload

MAX_JSON_DEPTH = 254  # orjson cannot serialise anything deeper
MAX_PARTS = 64
UPLOAD_SECONDS = 300
_SMALL = 2**18  # bytes; a body up to this size parses quickly, whatever it holds
_LARGE = 2**20
# Each pass over a large body blocks the event loop, so we pause after it to let other requests finish.
_PAUSE_SECONDS = 0.005
_BOM = b"\xef\xbb\xbf"


async def read_json(exchange: Exchange) -> Request:
    """Reads a JSON object from the body, and counts its parsed size against the memory for bodies."""
    stream, limit = exchange.http.content, _limit(exchange)
    content: bytes | bytearray
    if stream.is_eof() and not stream.exception() and stream.total_bytes <= min(_SMALL, limit):
        content = stream.read_nowait()
        json_size = JsonSize.at_most(content)
    else:
        content, json_size = bytearray(), JsonSize()
        async with _receiving(exchange):
            async for piece in _pieces(exchange, partial(stream.read, _SMALL), limit):
                json_size.add(piece)
                content += piece
    exchange.hold(json_size.parsed_size - exchange.held)
    body = await _parse(content, json_size)
    if not isinstance(body, dict):
        raise BadRequestError("The body must be a JSON object.")
    return exchange.request(body, len(content))


async def _parse(content: bytes | bytearray, json_size: JsonSize) -> Any:
    try:
        body = orjson.loads(content.removeprefix(_BOM) if content.startswith(_BOM) else content)
        if json_size.size > _LARGE:
            await asyncio.sleep(_PAUSE_SECONDS)
        if json_size.containers > MAX_JSON_DEPTH:
            orjson.dumps(body)  # raises if the body is nested too deeply
            if json_size.size > _LARGE:
                await asyncio.sleep(_PAUSE_SECONDS)
    except orjson.JSONDecodeError as error:
        raise BadRequestError(f"The body is not valid JSON: {error}.", code="invalid_json") from None
    except orjson.JSONEncodeError:
        raise BadRequestError(f"The body is nested more than {MAX_JSON_DEPTH} deep.") from None
    return body


async def read_form(exchange: Exchange) -> Request:
    """Reads a multipart form into memory. The request's `body` holds only the model; the parts are in `form`."""
    if exchange.http.content_type != "multipart/form-data":
        raise BadRequestError("The body must be multipart/form-data.")
    parts: list[Upload] = []
    async with _receiving(exchange):
        async for part in await exchange.http.multipart():
            if not isinstance(part, BodyPartReader) or not part.name or len(parts) == MAX_PARTS:
                raise BadRequestError(f"The form must have at most {MAX_PARTS} parts, each with a name.")
            content_type = part.headers.get("Content-Type")
            if not f"{part.name}{part.filename}{content_type}".isprintable():
                raise BadRequestError("A part's name, file name or type has a control character.")
            pieces = _pieces(exchange, partial(part.read_chunk, 2**16), _limit(exchange))
            parts.append(Upload(part.name, b"".join([piece async for piece in pieces]), part.filename, content_type))
    model = next((part.content.decode(errors="replace") for part in parts if part.name == "model"), None)
    request = exchange.request({"model": model})
    request.form = parts
    return request


def _limit(exchange: Exchange) -> float:
    return exchange.settings.max_body_mb * 2**20


async def _pieces(exchange: Exchange, more: Callable[[], Awaitable[bytes]], limit: float) -> AsyncIterator[bytes]:
    """Yields the body in pieces, and raises once it exceeds the limit.

    aiohttp decompresses as it reads, so the limit applies to the decompressed size.
    """
    while piece := await more():
        if exchange.held + len(piece) > limit:
            raise _too_large(exchange)
        exchange.hold(len(piece))
        yield piece
        await asyncio.sleep(0)  # let others run, since reading compressed data may never have to wait


@contextlib.asynccontextmanager
async def _receiving(exchange: Exchange) -> AsyncIterator[None]:
    """Wraps the reading of a body.

    It checks the declared length, answers `Expect: 100-continue`, sets the time limit, and turns aiohttp's errors into
    BadRequestError.
    """
    request = exchange.http
    if (request.content_length or 0) > _limit(exchange):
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
