"""The routes, and what every request passes through: guards, auth, error shapes and its record."""

import asyncio
import logging
import random
import re
import time
from collections.abc import Awaitable, Callable
from typing import Literal, NamedTuple

from aiohttp import web

from proxy.admin.api import Admin
from proxy.admin.monitor import Monitor
from proxy.api.embeddings import embeddings
from proxy.api.models import models
from proxy.api.relay import FORM_ROUTES, JSON_ROUTES, relay
from proxy.api.visit import Visit
from proxy.auth import Gate
from rotator import BadRequestError, RotatingClient, RotatorError
from rotator.hosting import VIA_HEADER, Record

log = logging.getLogger("rotator")

CALLER_LEFT = 499
_REQUEST_ID = re.compile(r"[\w.:-]{1,64}", re.ASCII)
_CORS = {"Access-Control-Allow-Origin": "*", "Access-Control-Expose-Headers": "*"}


class Route(NamedTuple):
    name: str
    method: str
    access: Literal["open", "caller", "admin"]
    handler: Callable[[Visit], Awaitable[web.StreamResponse]]


def _routes(admin: Admin) -> dict[str, Route]:
    """By path. One that ends in a slash also takes whatever follows."""
    api = [
        *(Route(name, "POST", "caller", relay) for name in JSON_ROUTES + FORM_ROUTES),
        Route("embeddings", "POST", "caller", embeddings),
        Route("models", "GET", "caller", models),
    ]
    routes = {f"/{route.name}": route for route in api}
    routes |= {"/models/": routes["/models"], "/health": Route("health", "GET", "open", admin.health)}
    # Anthropic's SDK adds /v1 itself, so a base URL shared with OpenAI's has it twice.
    routes = {prefix + path: route for path, route in routes.items() for prefix in ("", "/v1", "/v1/v1")}
    return routes | {
        "/": Route("dashboard", "GET", "open", admin.page),
        "/static/": Route("dashboard", "GET", "open", admin.page),
        "/metrics": Route("metrics", "GET", "admin", admin.metrics),
        "/admin/overview": Route("admin", "GET", "admin", admin.overview),
        "/admin/usage": Route("admin", "GET", "admin", admin.usage),
        "/admin/keys": Route("admin", "GET", "admin", admin.keys),
        "/admin/keys/": Route("admin", "POST", "admin", admin.switch),
    }


class App:
    """A plain handler for aiohttp's low-level server: a dictionary routes faster than its router and middleware."""

    def __init__(self, client: RotatingClient, monitor: Monitor) -> None:
        self._client, self._monitor = client, monitor
        self._routes = _routes(Admin(monitor))
        self._prefixes = [path for path in self._routes if path.endswith("/") and path != "/"]
        self._bodies: dict[Visit, int] = {}
        self.gate = Gate(client.settings)
        self.active = 0
        self.draining = False

    async def __call__(self, request: web.BaseRequest) -> web.StreamResponse:
        given = request.headers.get("x-request-id")
        name = given if given and _REQUEST_ID.fullmatch(given) else f"req_{random.getrandbits(64):016x}"
        record = Record(name, route="unknown", caller="-")
        visit = Visit(request, self._client, record, {"x-request-id": record.id}, time.perf_counter(), self._bodies)
        route = self._routes.get(request.path) or self._find(visit)
        self.active += 1
        try:
            if route:
                record.route = route.name
            if preflight := self._admit(visit, route):
                return preflight
            assert route
            response = await route.handler(visit)
            record.status = response.status
        except RotatorError as error:
            response = visit.error(error)
            record.status = error.status
        except (asyncio.CancelledError, ConnectionError):
            record.status = record.status or CALLER_LEFT
            raise asyncio.CancelledError from None
        except Exception:
            log.exception("Request %s failed unexpectedly.", record.id)
            response = visit.error(RotatorError(f"An internal error. The log has more, under {record.id}."))
            record.status = 500
            if visit.started and request.transport:
                request.transport.abort()
        finally:
            self.active -= 1
            self._bodies.pop(visit, None)
            if record.status and (route is None or route.access == "caller"):
                record.seconds = time.perf_counter() - visit.began
                self._monitor.request(record)
        if self.draining or request.content.exception():  # after a broken body, the connection is of no use
            response.force_close()
        await response.prepare(request)
        await asyncio.sleep(0)  # see "Stages" in docs/architecture.md
        return response

    def _find(self, visit: Visit) -> Route | None:
        path = re.sub("//+", "/", visit.request.path).rstrip("/")
        for prefix in self._prefixes:
            if path.startswith(prefix):
                visit.tail = path.removeprefix(prefix)
                return self._routes[prefix]
        return self._routes.get(path)

    def _admit(self, visit: Visit, route: Route | None) -> web.Response | None:
        """Raises if the request may not go on. Returns the answer to a browser's preflight."""
        request, gate = visit.request, self.gate
        if self._client.instance in request.headers.get(VIA_HEADER, ""):
            raise RotatorError("This request came back to the proxy that sent it.", status=508, code="rotator_loop")
        if gate.is_open:
            gate.check_origin(request)
        elif "Origin" in request.headers and (route is None or route.access != "admin"):
            visit.headers |= _CORS
            if request.method == "OPTIONS":
                asked = re.sub(
                    r"[^\w, -]", "", request.headers.get("Access-Control-Request-Headers", ""), flags=re.ASCII
                )
                allowed = {"Access-Control-Allow-Methods": "GET, POST", "Access-Control-Allow-Headers": asked}
                return web.Response(status=204, headers=visit.headers | allowed | {"Access-Control-Max-Age": "7200"})
        if route is None:
            message = "No such route. The base URL ends in /v1, and has chat/completions, embeddings, models and more."
            raise BadRequestError(message, status=404, code="no_such_route")
        if route.access == "caller":
            visit.record.caller = gate.caller(request)
        elif route.access == "admin":
            gate.admin(request)
        if request.method != route.method and (request.method, route.method) != ("HEAD", "GET"):
            visit.headers["Allow"] = route.method
            raise BadRequestError(f"This route takes {route.method}.", status=405, code="method_not_allowed")
        return None
