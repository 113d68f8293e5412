"""Handles every HTTP request: makes its context, checks its origin and key, runs its route and answers errors."""

import asyncio
import logging
import random
import re
from collections.abc import Callable, Mapping
from functools import partial

from aiohttp import web

from proxy.api.exchange import Exchange
from proxy.api.memory import Memory
from proxy.api.unserved import no_such_route
from proxy.auth import KeyRing, issued_key
from proxy.routes import Route, Routes
from rotator import BadRequestError, RotatorError
from rotator.hosting import VIA_HEADER, Context, Operations, Record, Services, StageBarrier

log = logging.getLogger("rotator")

CALLER_LEFT = 499
_REQUEST_ID = re.compile(r"[\w.:-]{1,64}", re.ASCII)
_FILE = re.compile(r"/[\w./-]*\.(ico|png|txt|json|xml|map|webmanifest)", re.ASCII)
_CORS = {"Access-Control-Allow-Origin": "*", "Access-Control-Expose-Headers": "*"}

Trace = Callable[[Record, Mapping[str, str]], None]  # called with a finished request's record and headers


class App:
    """The handler for aiohttp's low-level server."""

    def __init__(
        self,
        services: Services,
        operations: Operations,
        key_ring: KeyRing,
        routes: Routes,
        instance: str,
        trace: Trace | None = None,
    ) -> None:
        self._services, self._key_ring, self._routes, self._instance = services, key_ring, routes, instance
        self._clients = operations.clients
        self._memory, self._barrier, self._trace = Memory(), StageBarrier(), trace
        self.draining = False

    async def __call__(self, http: web.BaseRequest) -> web.StreamResponse:
        route, tail = self._routes.find(http.path)
        record = Record(_request_id(http), route=route.name if route else "unknown", caller="-")
        context = Context(self._services, record, partial(_hang_up, http))
        try:
            response = await self._answer(Exchange(http, context, tail, self._memory), route)
        finally:
            if record.status and _is_reported(http, route):  # a browser's preflight has no status
                context.close()
                if self._trace:
                    self._trace(record, http.headers)
        if self.draining or http.content.exception():  # a connection cannot be reused after a broken body
            response.force_close()
        await response.prepare(http)
        await self._barrier.wait()
        return response

    async def _answer(self, exchange: Exchange, route: Route | None) -> web.StreamResponse:
        """Runs the checks and the route's handler, and turns any error into a reply."""
        record = exchange.record
        if self._key_ring.settings is not exchange.settings:
            self._key_ring.configure(exchange.settings)
        try:
            if preflight := self._check_origin(exchange, route):
                return preflight
            route = await self._authorised(exchange, route)
            response = await route.handler(exchange)
        except RotatorError as error:
            response = exchange.error(error)
        except (asyncio.CancelledError, ConnectionError):
            record.status = record.status or CALLER_LEFT
            raise asyncio.CancelledError from None
        except Exception:
            log.exception("Request %s failed unexpectedly.", record.id)
            response = exchange.error(RotatorError(f"An internal error. The log has more, under {record.id}."))
            if exchange.started:
                _hang_up(exchange.http)
        finally:
            exchange.release()
        record.status = response.status
        return response

    def _check_origin(self, exchange: Exchange, route: Route | None) -> web.Response | None:
        """Rejects a request that has looped back to this proxy, or that is not local while no key is set.

        If a key is set, it adds the CORS headers. It returns the reply to a browser's preflight, and otherwise None.
        """
        http, key_ring = exchange.http, self._key_ring
        if self._instance in http.headers.get(VIA_HEADER, ""):
            raise RotatorError("This request came back to the proxy that sent it.", status=508, code="rotator_loop")
        if key_ring.is_open:
            key_ring.check_origin(http)
        elif "Origin" in http.headers and (route is None or route.access != "admin"):
            exchange.headers |= _CORS
            if http.method == "OPTIONS":
                asked = re.sub(r"[^\w, -]", "", http.headers.get("Access-Control-Request-Headers", ""), flags=re.ASCII)
                allowed = {"Access-Control-Allow-Methods": "GET, POST, DELETE", "Access-Control-Allow-Headers": asked}
                return web.Response(status=204, headers=exchange.headers | allowed | {"Access-Control-Max-Age": "7200"})
        return None

    async def _authorised(self, exchange: Exchange, route: Route | None) -> Route:
        """Authenticates the request, checks its method, and returns its route. Raises if it may not proceed."""
        http, key_ring = exchange.http, self._key_ring
        if route is None:
            raise no_such_route(http.path)
        if route.access == "caller":
            if name := key_ring.caller(http):
                exchange.context.identify(exchange.context.snapshot.callers[name])
            elif caller := await self._clients.holder(issued_key(http)):
                exchange.context.identify(caller)
            elif name := self._clients.former_holder(issued_key(http)):
                exchange.record.caller = name
                raise RotatorError("This client key was revoked.", status=401, code="invalid_api_key")
            else:
                raise RotatorError("This client key is unknown, or was revoked.", status=401, code="invalid_api_key")
        elif route.access == "admin":
            key_ring.admin(http)
            exchange.headers["Cache-Control"] = "no-store"
            if route.asks_model:
                exchange.context.identify(exchange.context.snapshot.callers["default"])
        if http.method != route.method and http.method.replace("HEAD", "GET") not in route.method.split(", "):
            exchange.headers["Allow"] = route.method
            raise BadRequestError(f"This route takes {route.method}.", status=405, code="method_not_allowed")
        return route


def _is_reported(http: web.BaseRequest, route: Route | None) -> bool:
    """Whether the request counts in the log, the metrics and usage.

    Admin and public routes do not count, except the dashboard's playground. Nor do requests for files that browsers
    look for, such as /favicon.ico.
    """
    if route:
        return route.access == "caller" or route.asks_model
    return not (http.method in ("GET", "HEAD") and _FILE.fullmatch(http.path))


def _request_id(http: web.BaseRequest) -> str:
    given = http.headers.get("x-request-id")
    return given if given and _REQUEST_ID.fullmatch(given) else f"req_{random.getrandbits(64):016x}"


def _hang_up(http: web.BaseRequest) -> None:
    if http.transport:
        http.transport.abort()
