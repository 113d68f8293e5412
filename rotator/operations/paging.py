"""Filters and pages long lists for an operator, without blocking the event loop."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from typing import Annotated, TypeVar

from pydantic import BaseModel, BeforeValidator, Field

T = TypeVar("T")

MAX_PAGE = 1000
TURN = 0.001  # seconds for which `in_turns` runs before it yields to the event loop

Lower = BeforeValidator(str.lower)


class Paging(BaseModel):
    """Which part of a list is wanted."""

    start: Annotated[int, Field(ge=0, le=10**9)] = 0
    limit: Annotated[int, Field(ge=0, le=MAX_PAGE)] = 200
    q: Annotated[str, Field(max_length=200), Lower] = ""  # words, all of which must be found

    def finds(self, text: str) -> bool:
        text = text.lower()
        return all(word in text for word in self.q.split())

    def page(self, found: list[T]) -> list[T]:
        return found[self.start : self.start + self.limit]


async def in_turns(items: Iterable[T]) -> AsyncIterator[T]:
    """Yields the items, and lets other tasks run whenever the work on them has taken TURN seconds."""
    turn_ends = time.monotonic() + TURN
    for item in items:
        yield item
        if time.monotonic() > turn_ends:
            await asyncio.sleep(0)
            turn_ends = time.monotonic() + TURN
