"""The dashboard's files, the admin API, /metrics and /health."""

from importlib.resources import files

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from proxy.admin.monitor import KEYS_SHOWN, Monitor
from proxy.api.visit import Visit
from rotator import BadRequestError
from rotator.hosting import USAGE_DAYS

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
# A Space's own page shows the app in a frame.
_POLICY = "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'self' https://huggingface.co"


class Admin:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._files = {file.name: file.read_bytes() for file in (files(__package__) / "static").iterdir()}

    async def page(self, visit: Visit) -> web.Response:
        name = visit.tail or "index.html"
        if name not in self._files:
            raise BadRequestError("No such file.", status=404)
        visit.headers |= {
            "Content-Security-Policy": _POLICY,
            "X-Content-Type-Options": "nosniff",
            "Cache-Control": "no-cache",
        }
        return visit.reply(self._files[name], f"{_TYPES[name.rpartition('.')[2]]}; charset=utf-8")

    async def health(self, visit: Visit) -> web.Response:
        return visit.json({"status": "degraded" if visit.client.operations.store.degraded else "ok"})

    async def metrics(self, visit: Visit) -> web.Response:
        return visit.reply(await self._monitor.render_metrics(), CONTENT_TYPE_LATEST)

    async def overview(self, visit: Visit) -> web.Response:
        return visit.json(await self._monitor.overview())

    async def keys(self, visit: Visit) -> web.Response:
        start, limit = _number(visit, "start", 0, 10**9), _number(visit, "limit", KEYS_SHOWN, 1000)
        return visit.json(await self._monitor.keys(start, limit))

    async def switch(self, visit: Visit) -> web.Response:
        label, _, action = visit.tail.rpartition("/")
        return visit.json(visit.client.operations.switch(label, action))

    async def usage(self, visit: Visit) -> web.Response:
        return visit.json({"usage": await visit.client.operations.usage(_number(visit, "days", 1, USAGE_DAYS))})


def _number(visit: Visit, name: str, default: int, most: int) -> int:
    text = visit.request.query.get(name, str(default))
    if not (text.isascii() and text.isdigit() and len(text) < 12 and int(text) <= most):
        raise BadRequestError(f"'{name}' must be a whole number up to {most}.", param=name)
    return int(text)
