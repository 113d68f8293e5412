"""Tells whether a request went out on a kept connection, and drops the kept ones of a host that has closed one."""

from collections import Counter
from contextvars import ContextVar
from enum import Enum, auto
from typing import Any
from weakref import WeakKeyDictionary

import aiohttp
from aiohttp.connector import Connection


class Use(Enum):
    """How far the current task's request has got."""

    NONE = auto()
    CONNECTING = auto()
    NEW = auto()
    KEPT = auto()  # its connection has carried an earlier request


connection_use: ContextVar[Use] = ContextVar("connection_use")


class KeptConnections:
    """When a kept connection turns out to be dead, its host begins a new generation, and the old one is dropped."""

    def __init__(self) -> None:
        self._generations: Counter[str | None] = Counter()
        self._born_in: WeakKeyDictionary[object, int] = WeakKeyDictionary()

    def distrust(self, host: str | None) -> None:
        self._generations[host] += 1

    def watching(self, base: type[aiohttp.TCPConnector]) -> type[aiohttp.TCPConnector]:
        """Returns a kind of connector whose connections pass through here."""
        use_of = self._use_of

        class WatchedConnector(base):  # type: ignore[valid-type, misc]
            async def connect(self, req: aiohttp.ClientRequest, *args: Any, **options: Any) -> Connection:
                connection_use.set(Use.CONNECTING)
                while True:
                    connection: Connection = await super().connect(req, *args, **options)
                    if use := use_of(connection, req.url.host):
                        connection_use.set(use)
                        return connection
                    connection.close()

        return WatchedConnector

    def _use_of(self, connection: Connection, host: str | None) -> Use | None:
        """Returns None for a connection of an earlier generation."""
        if connection.transport is None:
            return Use.NEW
        protocol, generation = connection.transport.get_protocol(), self._generations[host]
        if (born_in := self._born_in.get(protocol)) is None:
            self._born_in[protocol] = generation
            return Use.NEW
        return Use.KEPT if born_in == generation else None
