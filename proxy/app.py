"""What every HTTP request passes through: its context, the guards, its route's handler and the error shapes."""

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

Trace = Callable[[Record, Mapping[str, str]], None]  # hears of a request that has ended, with its headers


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
        if self.draining or http.content.exception():  # after a broken body, the connection is of no use
            response.force_close()
        await response.prepare(http)
        await self._barrier.wait()
        return response

    async def _answer(self, exchange: Exchange, route: Route | None) -> web.StreamResponse:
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
            exchange.let_go()
        record.status = response.status
        return response

    def _check_origin(self, exchange: Exchange, route: Route | None) -> web.Response | None:
        """Raises if the request comes from where it should not. Returns the answer to a browser's preflight."""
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
        """Identifies the caller. Raises if the request may not go on."""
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
    """The dashboard's traffic is not, its playground aside, nor files that browsers look for, such as /favicon.ico."""
    if route:
        return route.access == "caller" or route.asks_model
    return not (http.method in ("GET", "HEAD") and _FILE.fullmatch(http.path))


def _request_id(http: web.BaseRequest) -> str:
    given = http.headers.get("x-request-id")
    return given if given and _REQUEST_ID.fullmatch(given) else f"req_{random.getrandbits(64):016x}"


def _hang_up(http: web.BaseRequest) -> None:
    if http.transport:
        http.transport.abort()
