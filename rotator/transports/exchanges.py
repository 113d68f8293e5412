"""Sending a request on a connection, and reading as far as its reply's headers."""

import asyncio
from collections.abc import Mapping

import aiohttp
from aiohttp.connector import Connection
from aiohttp.http import RawResponseMessage, StreamWriter

SMALL = 2**16  # bytes that a transport takes without making its writer wait


class BareResponse:
    """As much of a ClientResponse as is needed. Like one, it gives its connection back once the body has come."""

    def __init__(self, message: RawResponseMessage, content: aiohttp.StreamReader, connection: Connection) -> None:
        self.status, self.headers, self.content, self._connection = message.code, message.headers, content, connection
        content.on_eof(connection.release)

    def close(self) -> None:
        self.content.set_exception(aiohttp.ClientConnectionError("Connection closed"))
        self._connection.close()


Response = aiohttp.ClientResponse | BareResponse


async def exchange(request: aiohttp.ClientRequest, connection: Connection) -> Response:
    """Any request. The caller closes the connection if this raises."""
    assert connection.protocol is not None
    connection.protocol.set_response_params(read_until_eof=True, read_bufsize=2**16)
    response = await request.send(connection)
    try:
        return await response.start(connection)
    except BaseException:
        response.close()  # which stops the writing of the body
        raise


async def post_small(
    model: aiohttp.ClientRequest, headers: Mapping[str, str], content: bytes, connection: Connection
) -> Response:
    """As `exchange`, for a request that is like `model` but for some headers and a SMALL body.

    A ClientRequest, its ClientResponse and the task that writes its body take a tenth of a fast call's time.
    """
    protocol = connection.protocol
    assert protocol is not None
    protocol.set_response_params(read_until_eof=True, read_bufsize=2**16)
    fields = model.headers.copy()
    fields.update(headers)
    fields["Content-Length"] = str(len(content))
    writer = StreamWriter(protocol, asyncio.get_running_loop())
    await writer.write_headers(f"POST {model.url.raw_path_qs} HTTP/1.1", fields)
    await writer.write_eof(content)
    while True:
        message, body = await protocol.read()
        if message.code >= 200 or message.code == 101:  # the others come before the reply itself
            return BareResponse(message, body, connection)
