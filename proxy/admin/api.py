"""The dashboard's files, the admin API, /metrics and /health."""

from importlib.resources import files

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from proxy.admin.overview import KEYS_SHOWN, Overview
from proxy.api.exchange import Exchange
from proxy.telemetry.metrics import Metrics
from rotator import BadRequestError
from rotator.hosting import USAGE_DAYS, Operations

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
# A Space's own page shows the app in a frame.
_POLICY = "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'self' https://huggingface.co"


class Admin:
    """The handlers of the routes that are for operators."""

    def __init__(self, operations: Operations, overview: Overview, metrics: Metrics) -> None:
        self._operations, self._overview, self._metrics = operations, overview, metrics
        self._files = {file.name: file.read_bytes() for file in (files(__package__) / "static").iterdir()}

    async def page(self, exchange: Exchange) -> web.Response:
        name = exchange.tail or "index.html"
        if name not in self._files:
            raise BadRequestError("No such file.", status=404)
        exchange.headers |= {
            "Content-Security-Policy": _POLICY,
            "X-Content-Type-Options": "nosniff",
            "Cache-Control": "no-cache",
        }
        return exchange.reply(self._files[name], f"{_TYPES[name.rpartition('.')[2]]}; charset=utf-8")

    async def health(self, exchange: Exchange) -> web.Response:
        return exchange.json({"status": "degraded" if self._operations.store.degraded else "ok"})

    async def metrics(self, exchange: Exchange) -> web.Response:
        return exchange.reply(await self._metrics.render(self._operations), CONTENT_TYPE_LATEST)

    async def overview(self, exchange: Exchange) -> web.Response:
        return exchange.json(await self._overview.overview())

    async def keys(self, exchange: Exchange) -> web.Response:
        start, limit = _number(exchange, "start", 0, 10**9), _number(exchange, "limit", KEYS_SHOWN, 1000)
        return exchange.json(await self._overview.keys(start, limit))

    async def switch(self, exchange: Exchange) -> web.Response:
        label, _, action = exchange.tail.rpartition("/")
        return exchange.json(self._operations.switch(label, action))

    async def usage(self, exchange: Exchange) -> web.Response:
        return exchange.json({"usage": await self._operations.usage(_number(exchange, "days", 1, USAGE_DAYS))})


def _number(exchange: Exchange, name: str, default: int, most: int) -> int:
    text = exchange.http.query.get(name, str(default))
    if not (text.isascii() and text.isdigit() and len(text) < 12 and int(text) <= most):
        raise BadRequestError(f"'{name}' must be a whole number up to {most}.", param=name)
    return int(text)
