"""Keeps responses in Redis, where every replica finds them. lua/responses.lua describes the keys."""

import contextlib
from collections.abc import Awaitable
from importlib.resources import files
from typing import Any, TypeVar

from redis.asyncio import Redis
from redis.exceptions import RedisError

from rotator.store.base import StoreError, within
from rotator.store.redis import PREFIX
from rotator.store.responses.base import KEPT_SECONDS, EncryptedResponse, ResponseStore

T = TypeVar("T")

WAIT = 3.0  # seconds for one command, which may carry megabytes
KEY_OVERHEAD = 350  # bytes that Redis spends on a response beside its content
_PREFIX = f"{PREFIX}responses:v1:"


class RedisResponses(ResponseStore):
    """Stores responses in Redis, on separate connections so that a large response delays no reservation."""

    default_mb = 32  # a hosted Redis is small, and the state needs room too

    def __init__(self, client: Redis) -> None:
        self._redis: Any = client
        self._script = self._redis.register_script((files("rotator.store") / "lua/responses.lua").read_text())

    async def put(self, encrypted: EncryptedResponse, capacity: float, now: float) -> None:
        name, owner, content = encrypted
        arguments: list[Any] = [_PREFIX, owner, name.hex(), content, capacity, now, KEPT_SECONDS, KEY_OVERHEAD]
        await self._ask(self._script(args=arguments))

    async def get(self, owner: str, names: list[bytes], now: float) -> dict[bytes, bytes]:
        contents = await self._ask(self._redis.mget([f"{_PREFIX}text:{name.hex()}" for name in names]))
        return {name: content for name, content in zip(names, contents, strict=True) if content}

    async def renew(self, owner: str, names: list[bytes], now: float) -> None:
        commands = self._redis.pipeline(transaction=False)
        for name in names:
            commands.expire(f"{_PREFIX}text:{name.hex()}", KEPT_SECONDS)
        commands.zadd(f"{_PREFIX}used:{owner}", {name.hex(): now for name in names}, xx=True)
        await self._ask(commands.execute())

    async def delete(self, owner: str, name: bytes) -> None:
        await self.put(EncryptedResponse(name, owner, b""), 0, 0)

    async def aclose(self) -> None:
        with contextlib.suppress(StoreError):
            await self._ask(self._redis.aclose())

    async def _ask(self, command: Awaitable[T]) -> T:
        try:
            return await within(WAIT, command)
        except (RedisError, OSError) as error:
            raise StoreError(str(error).rstrip(".") or type(error).__name__) from error
